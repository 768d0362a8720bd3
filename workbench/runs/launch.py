"""All that surrounds the training of a run: the device, the disk, the tracker and several workers."""

from collections.abc import Sequence

from workbench.errors import InputError
from workbench.runs import queue, tracking
from workbench.runs.create import with_own_start
from workbench.runs.execution.distributed import execute_in_group
from workbench.runs.execution.in_process import execute
from workbench.runs.execution.ranks import follows, own_rank
from workbench.runs.preflight.fit_check import check_disk
from workbench.runs.queue.device_lock import holding_device
from workbench.runs.store.folder import Run
from workbench.training.data import TrainingData
from workbench.training.loop import Callback
from workbench.training.objectives.base import Objective


def run_in_foreground(
    run: Run, callbacks: Sequence[Callback] = (), data: TrainingData | None = None, objective: Objective | None = None
) -> None:
    """Train or resume a run, once the device is free. The other arguments are those of `execute`."""
    if follows(run.config):  # under the user's own launcher, as on several hosts
        execute(run, callbacks, data, objective)
        return
    if _needs_launcher(run) and (callbacks or data or objective):
        fix = "Start the script itself with torchrun or mlx.launch."
        raise InputError("workers", "a script's callbacks, examples and objective can't reach new processes", fix)
    queue.require_idle(run)
    run.clear_stop()
    with holding_device():
        train(run, callbacks, data, objective)


def train(
    run: Run, callbacks: Sequence[Callback] = (), data: TrainingData | None = None, objective: Objective | None = None
) -> None:
    """For a caller that holds the device."""
    try:
        check_disk(with_own_start(run, write=False), run.path)
    except InputError as error:
        run.update_status(state="stopped" if run.checkpoints() else "failed", message=str(error), cause="input")
        raise
    with tracking.following(run):
        if _needs_launcher(run):
            execute_in_group(run)
        else:
            execute(run, callbacks, data, objective)


def _needs_launcher(run: Run) -> bool:
    return run.config.workers > 1 and own_rank() is None
