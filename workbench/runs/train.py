"""The way into training. Every command, the Python API and the queue come through here.

train_run                 waits for the device
  train_holding_device    starts the tracker; the queue and sweeps hold the device already, and enter here
    train_in_process      loads, trains and records, or
    train_on_ranks        starts a process for each of `--workers`, which calls `train_in_process`
"""

from collections.abc import Sequence
from contextlib import ExitStack

from workbench.errors import InputError
from workbench.runs import queue, tracking
from workbench.runs.execution.distributed import train_on_ranks
from workbench.runs.execution.in_process import train_in_process
from workbench.runs.execution.ranks import is_follower, launcher_rank
from workbench.runs.execution.stopping import StoppedEarly
from workbench.runs.queue.device_lock import device_is_held, holding_device
from workbench.runs.store.folder import Run
from workbench.training.data import TrainingData
from workbench.training.loop import Callback
from workbench.training.objectives.base import Objective


def train_run(
    run: Run, callbacks: Sequence[Callback] = (), data: TrainingData | None = None, objective: Objective | None = None
) -> None:
    """Train or resume a run, once the device is free. The other arguments are those of `train_in_process`."""
    if is_follower(run.config):  # under the user's own launcher, as on several hosts
        train_in_process(run, callbacks, data, objective)
        return
    if _needs_launcher(run) and (callbacks or data or objective):
        fix = "Start the script itself with torchrun or mlx.launch."
        raise InputError("workers", "a script's callbacks, examples and objective can't reach new processes", fix)
    with run.lock(), ExitStack() as device:
        queue.require_idle(run)
        run.clear_stop()
        if _wait_for_device(run, device):
            train_holding_device(run, callbacks, data, objective)


def train_holding_device(
    run: Run, callbacks: Sequence[Callback] = (), data: TrainingData | None = None, objective: Objective | None = None
) -> None:
    """For a caller that holds the device."""
    with run.lock(), tracking.following(run):
        if _needs_launcher(run):
            train_on_ranks(run)
        else:
            train_in_process(run, callbacks, data, objective)


def _wait_for_device(run: Run, holder: ExitStack) -> bool:
    """Whether `holder` now has the device. While the run waits, it reads as queued, and can be stopped."""

    def check_for_stop() -> None:
        if run.stop_requested():
            raise StoppedEarly

    before = run.status()
    if waits := device_is_held():
        run.update_status(state="queued", message="Waiting for the device")
    end = {"state": "finished" if before.state == "finished" else "stopped", "message": "Stopped while it waited."}
    try:
        holder.enter_context(holding_device(check_for_stop))
        end = {"state": before.state, "message": before.message}
        return True
    except StoppedEarly:
        return False
    finally:
        if waits:
            run.update_status(**end)


def _needs_launcher(run: Run) -> bool:
    return run.config.workers > 1 and launcher_rank() is None
