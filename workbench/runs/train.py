"""All that surrounds the training of a run: the device, the disk, the tracker and several workers."""

from collections.abc import Sequence

from workbench.errors import InputError
from workbench.runs import queue, tracking
from workbench.runs.create import with_start_copy
from workbench.runs.execution.distributed import train_on_ranks
from workbench.runs.execution.in_process import train_in_process
from workbench.runs.execution.ranks import is_follower, launcher_rank
from workbench.runs.preflight.fit_check import check_disk
from workbench.runs.queue.device_lock import holding_device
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
    queue.require_idle(run)
    run.clear_stop()
    with holding_device():
        train_holding_device(run, callbacks, data, objective)


def train_holding_device(
    run: Run, callbacks: Sequence[Callback] = (), data: TrainingData | None = None, objective: Objective | None = None
) -> None:
    """For a caller that holds the device."""
    try:
        check_disk(with_start_copy(run, write=False), run.path)
    except InputError as error:
        run.update_status(state="stopped" if run.checkpoints() else "failed", message=str(error), cause="input")
        raise
    with tracking.following(run):
        if _needs_launcher(run):
            train_on_ranks(run)
        else:
            train_in_process(run, callbacks, data, objective)


def _needs_launcher(run: Run) -> bool:
    return run.config.workers > 1 and launcher_rank() is None
