"""Train or resume a run in this process."""

import logging
import os
import signal
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from workbench.config.train import TrainConfig
from workbench.errors import Failure, InputError
from workbench.macos import GPU_INTERRUPTED, reports_gpu_interruption
from workbench.progress import OnProgress, Progress, ignore
from workbench.runs.create import with_start_copy
from workbench.runs.execution.console import Console
from workbench.runs.execution.ranks import check_agreement, is_follower
from workbench.runs.execution.recorder import Recorder
from workbench.runs.store.folder import Phase, Run, Status, cause_of
from workbench.training.data import TrainingData, load_data
from workbench.training.loop import Callback, Trainer, make_objective
from workbench.training.objectives.base import Objective
from workbench.training.schedule import resolve, total_steps

log = logging.getLogger(__name__)


class _StoppedEarly(BaseException):
    """A stop was requested before the first step. No library in between may take this for a failure of its own."""


def train_in_process(
    run: Run, callbacks: Sequence[Callback] = (), data: TrainingData | None = None, objective: Objective | None = None
) -> None:
    """SIGINT and SIGTERM save the run, and then raise `KeyboardInterrupt`.

    Every worker of a run calls this. Only the first writes.
    """
    if is_follower(run.config):
        trainer, _ = _load(run, with_start_copy(run, write=False), ignore, ignore, data, objective)
        with _signals([trainer]):
            trainer.fit()
        return
    console, loaded = Console(run.log_path), list[Trainer]()
    with run.lock(), console.capture(), _ending(run, console, loaded), _signals(loaded):
        run.remove_partial_files()
        preparing, loading = _reporter(run, console, "prepare"), _reporter(run, console, "load")
        trainer, data = _load(run, with_start_copy(run), preparing, loading, data, objective)
        run.save_config(trainer.config.replace(start_from=run.config.start_from))
        console.announce(_describe(trainer, data) + ".")
        if unused := trainer.config.unused():
            log.warning("These settings don't apply to this run, and have no effect: %s.", ", ".join(unused))
        recorder = Recorder(run, trainer, data, console)
        loaded.append(trainer)
        try:
            trainer.fit([recorder, *callbacks])
        except InputError:  # from a reward, which leaves the weights sound
            recorder.save()
            raise
        recorder.finish()


def _load(
    run: Run,
    config: TrainConfig,
    preparing: OnProgress,
    loading: OnProgress,
    data: TrainingData | None,
    objective: Objective | None,
) -> tuple[Trainer, TrainingData]:
    preparing(Progress("Preparing the data"))
    data = data or load_data(config, preparing)
    objective = objective or make_objective(resolve(config, len(data.train)), data)
    last = run.checkpoint("last") if run.checkpoints() else None
    if last:
        _check_same_run(run, last.record(), data, objective)
    elif run.result_folder.is_dir():  # which starting afresh would overwrite
        raise InputError(run.name, "has a result but no checkpoint", "Start a new run from it with --start-from.")
    trainer = Trainer.load(config, loading, data, objective)
    check_agreement(trainer.engine, trainer.config, last.step if last else 0, data.fingerprint)
    if last:
        trainer.load_state(last.record(), last.state())
    return trainer, data


def _check_same_run(run: Run, record: dict[str, Any], data: TrainingData, objective: Objective) -> None:
    if record["data"] != data.fingerprint:
        fix = "Restore it, or start a new run from this one with --start-from."
        raise InputError(run.name, "its data, tokenizer or chat template has changed since the checkpoint", fix)
    if record["objective"] != type(objective).__name__:
        fix = "Resume it from Python, and pass that objective."
        raise InputError(run.name, f"was trained with the objective {record['objective']}", fix)
    if total_steps(run.config, len(data.train), objective.updates) < record["step"]:
        raise InputError(run.name, f"has already taken {record['step']} steps", "Give more --steps or --epochs.")


def _describe(trainer: Trainer, data: TrainingData) -> str:
    config = trainer.config
    if trainer.finished:
        return "This run has nothing left to train. To extend it, resume with more --steps, --epochs or --patience"
    return (
        f"Training {trainer.steps - trainer.step:,} steps{f' after step {trainer.step}' if trainer.step else ''} on "
        f"{len(data.train):,} examples ({config.objective}, {config.method}, {config.engine} on "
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
            now = "download" if progress.task.startswith("Downloading") else phase
            run.update_status(phase=now, message=progress.task, fraction=fraction)
            if run.stop_requested():
                raise _StoppedEarly

    return report


@contextmanager
def _ending(run: Run, console: Console, loaded: list[Trainer]) -> Iterator[None]:
    """Mark the run as running, and afterwards say how it ended."""
    before = run.status()
    run.update_status(state="running", phase=None, message="", cause=None, seconds_left=None)
    end: dict[str, Any] = {}
    try:
        yield
        end = _outcome(loaded[0])
        log.info("%s", end["message"])
    except (KeyboardInterrupt, _StoppedEarly) as stop:
        saved = run.checkpoints()[-1].step if run.checkpoints() else 0
        end = {"state": "stopped", "message": f"Stopped. {f'Step {saved} is saved' if saved else 'No step is saved'}."}
        log.info("%s", end["message"])
        if isinstance(stop, KeyboardInterrupt):
            raise
    except Exception as error:
        failure = _explained(run, error)
        has_saved = run.checkpoints() or run.result_folder.is_dir()
        end = _failed(failure, before if has_saved and not loaded else None)
        console.note(f"Error: {failure}" if isinstance(failure, InputError | Failure) else traceback.format_exc())
        if failure is error:
            raise
        raise failure from error
    finally:
        run.clear_stop()
        with suppress(OSError):  # with no room even for this, the run reads as killed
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
    if untouched and cause == "input":  # a resume that was refused leaves a good run good
        state = "finished" if untouched.state == "finished" else "stopped"
    return {"state": state, "message": str(error) if known else f"{type(error).__name__}: {error}", "cause": cause}


def _explained(run: Run, error: Exception) -> Exception:
    # Each library has its own kind of exception for this.
    if any(words in str(error) for words in ("No space left on device", "Disk quota exceeded", "File too large")):
        return Failure(f"{run.path}: the disk is full. Earlier checkpoints are unharmed: free some space, then resume.")
    if reports_gpu_interruption(str(error)):
        return Failure(GPU_INTERRUPTED)
    return error


@contextmanager
def _signals(loaded: list[Trainer]) -> Iterator[None]:
    """The first signal lets a trainer end its step and save. A second Ctrl-C, or any before training, does not wait."""
    received: list[float] = []

    def handle(number: int, frame: object) -> None:
        received.append(time.monotonic())
        # A wrapper such as `timeout` passes one signal on twice.
        if not loaded or (number == signal.SIGINT and received[-1] - received[0] > 0.5):
            raise KeyboardInterrupt
        if len(received) == 1:
            os.write(2, b"\nSaving after this step. Press Ctrl-C again to leave without.\n")
        loaded[0].stop("Interrupted.")

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if received and not loaded[0].finished:
        raise KeyboardInterrupt
