"""Train or resume a run in this process, and keep its status true however that ends."""

import logging
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from workbench.data.prepare import Prepared
from workbench.errors import Failure, InputError, as_disk_error
from workbench.macos import GPU_INTERRUPTED, reports_gpu_interruption
from workbench.models import hub
from workbench.progress import OnProgress, Progress
from workbench.runs.execution.console import Console
from workbench.runs.execution.loading import LoadedRun, load_run
from workbench.runs.execution.ranks import is_follower
from workbench.runs.execution.recorder import Recorder
from workbench.runs.execution.stopping import StoppedEarly, Stopping
from workbench.runs.starting_weights import keep_start, keep_versions_in_use
from workbench.runs.store import prepared_data
from workbench.runs.store.folder import Phase, Run, Status, cause_of
from workbench.storage import PARTIAL, write_text
from workbench.training.data import TrainingData
from workbench.training.loop import Callback, Trainer
from workbench.training.objectives.base import Objective

log = logging.getLogger(__name__)

_RESERVED_BYTES = 16_384  # freed at the end, so that even a full disk has room to say that it is full


def train_in_process(
    run: Run,
    callbacks: Sequence[Callback] = (),
    data: TrainingData | None = None,
    objective: Objective | None = None,
    take_lock: bool = True,
) -> None:
    """Every rank calls this, and only the first writes. SIGINT and SIGTERM save, and then raise `KeyboardInterrupt`.

    `data` and `objective` are a script's own. Without `take_lock`, the process that started this one holds the run.
    """
    stopping = Stopping(run)
    if is_follower(run.config):
        trainer = load_run(run, data, objective).trainer
        stopping.training_begins(trainer)
        with stopping.listening(to_requests=False):
            trainer.fit()
        return
    console, lock = Console(run.log_path), run.lock() if take_lock else nullcontext()
    with lock, console.capture(), _recording_the_end(run, console, stopping), stopping.listening():
        keep_start(run)
        keep_versions_in_use(run)
        loaded = load_run(run, data, objective, _reporter(run, console, "prepare"), _reporter(run, console, "load"))
        _accept(run, loaded)
        console.announce(_describe(loaded) + ".")
        if unused := loaded.trainer.config.unused():
            log.warning("These settings don't apply to this run, and have no effect: %s.", ", ".join(unused))
        recorder = Recorder(run, loaded, console)
        stopping.training_begins(loaded.trainer)
        try:
            loaded.trainer.fit([recorder, *callbacks])
        except InputError as error:  # from a reward or an environment, which leaves the weights sound
            recorder.save()
            if run.checkpoints():  # without one there is nothing to resume, and a new run is removed again
                raise InputError(error.where, error.what, f"{error.fix} Then resume {run.name}.") from error
            raise
        recorder.finish()


def _accept(run: Run, loaded: LoadedRun) -> None:
    """Nothing was refused, so the run's folder may now change."""
    given = run.config
    run.save_config(loaded.trainer.config.replace(model=given.model, start_from=given.start_from))
    for checkpoint in run.checkpoints():
        if checkpoint.step > loaded.trainer.step:
            checkpoint.set_aside()
    if isinstance(loaded.data, Prepared):
        prepared_data.keep(run, loaded.data)


def _describe(loaded: LoadedRun) -> str:
    trainer, config = loaded.trainer, loaded.trainer.config
    if trainer.finished:
        return "This run has nothing left to train. To extend it, resume with more --steps, --epochs or --patience"
    return (
        f"Training {trainer.steps - trainer.step:,} steps{f' after step {trainer.step}' if trainer.step else ''} on "
        f"{len(loaded.data.train):,} examples ({config.objective}, {config.method}, {config.engine} on "
        f"{trainer.engine.device}, {config.dtype}, packing {config.packing})"
    )


def _reporter(run: Run, console: Console, phase: Phase) -> OnProgress:
    last_task, last_time = "", 0.0

    def report(progress: Progress) -> None:
        nonlocal last_task, last_time
        console.bar(progress)
        if progress.task != last_task or time.monotonic() - last_time > 0.5:
            last_task, last_time = progress.task, time.monotonic()
            fraction = progress.done / progress.total if progress.total else None
            now = "download" if progress.task.startswith(hub.TASK) else phase
            run.update_status(phase=now, message=progress.task, fraction=fraction)
            if run.stop_requested():  # outside the main thread, no signal can say so
                raise StoppedEarly

    return report


@contextmanager
def _recording_the_end(run: Run, console: Console, stopping: Stopping) -> Iterator[None]:
    """Mark the run as running, and afterwards say how it ended."""
    before, reserve = run.status(), run.path / f"{PARTIAL}reserve"
    end: dict[str, Any] = {}
    try:
        run.remove_partial_files()
        write_text(reserve, " " * _RESERVED_BYTES)
        run.update_status(state="running", phase=None, message="", cause=None, seconds_left=None)
        yield
        assert stopping.trainer
        end = _outcome(stopping.trainer)
        log.info("%s", end["message"])
    except (KeyboardInterrupt, StoppedEarly) as stop:
        saved = run.checkpoints()[-1].step if run.checkpoints() else 0
        end = {"state": "stopped", "message": f"Stopped. {f'Step {saved} is saved' if saved else 'No step is saved'}."}
        log.info("%s", end["message"])
        if isinstance(stop, KeyboardInterrupt):
            raise
    except Exception as error:
        failure = _explained(run, error)
        has_saved = run.checkpoints() or run.result_folder.is_dir()
        end = _failed(failure, before if has_saved and not stopping.trainer else None)
        console.note(f"Error: {failure}" if isinstance(failure, InputError | Failure) else traceback.format_exc())
        if failure is error:
            raise
        raise failure from error
    finally:
        with suppress(OSError):  # on a disk that takes no writing at all, the run reads as killed
            reserve.unlink(missing_ok=True)
            run.clear_stop()
            run.update_status(**end, fraction=None, seconds_left=None)


def _outcome(trainer: Trainer) -> dict[str, Any]:
    if not trainer.finished:
        return {"state": "stopped", "message": f"{str(trainer.stop_reason).rstrip('.')}, at step {trainer.step}."}
    message = f"Finished after {trainer.step:,} steps."
    if trainer.step < trainer.steps:
        message = f"Finished early, after {trainer.step:,} steps, as validation had stopped improving."
    if trainer.config.patience:
        message += f" The result is the best checkpoint, step {trainer.best_step}."
    return {"state": "finished", "message": message}


def _failed(error: Exception, untouched: Status | None) -> dict[str, Any]:
    known, cause, state = isinstance(error, InputError | Failure), cause_of(error), "failed"
    if untouched and cause in ("input", "disk"):  # a resume that was refused leaves a good run good
        state = "finished" if untouched.state == "finished" else "stopped"
    return {"state": state, "message": str(error) if known else f"{type(error).__name__}: {error}", "cause": cause}


def _explained(run: Run, error: Exception) -> Exception:
    if reports_gpu_interruption(str(error)):
        return Failure(GPU_INTERRUPTED)
    return as_disk_error(error, run.path) or error
