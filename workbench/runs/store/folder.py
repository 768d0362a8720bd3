"""The run folder: the only contract between the process that trains and those that watch it."""

import dataclasses
import fcntl
import itertools
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from workbench import legacy
from workbench.config.train import TrainConfig
from workbench.errors import InputError, OutOfMemory
from workbench.macos import GPU_INTERRUPTED, is_empty, log_ends_in_gpu_interruption
from workbench.paths import home
from workbench.runs.store.checkpoints import Checkpoint, list_checkpoints
from workbench.runs.store.journal import Journal, Record
from workbench.storage import PARTIAL, read_versioned, write_versioned

FORMAT_VERSION = 1
State = Literal["new", "queued", "running", "finished", "stopped", "failed", "killed"]
Phase = Literal["download", "prepare", "load", "train"]
Cause = Literal["input", "memory"] | None


@legacy.old_fields
@dataclass(frozen=True)
class Status:
    """Where a run stands. `status.json` holds it."""

    state: State = "new"
    phase: Phase | None = None
    message: str = ""  # what is being done, or why the run ended
    fraction: float | None = None  # how much of that is done, where it is known
    step: int = 0
    steps: int | None = None
    seconds_left: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # the last value of each metric
    best_step: int | None = None
    best_val_loss: float | None = None
    result_step: int = 0  # the step at which the result folder was last written
    cause: Cause = None
    updated: float = 0.0  # seconds since the epoch


def cause_of(error: Exception) -> Cause:
    return "input" if isinstance(error, InputError) else "memory" if isinstance(error, OutOfMemory) else None


class Run:
    """A run is listed under its name in `runs_folder()`: as the folder itself, or as a link to one elsewhere."""

    def __init__(self, path: Path, name: str | None = None) -> None:
        self.path, self.name = path.resolve(), name or path.name
        self.log_path = self.path / "train.log"
        self.checkpoint_folder = self.path / "checkpoints"
        self.start_folder = self.path / "start"
        self.metrics_journal = Journal(self.path / "metrics.jsonl")
        self.samples_journal = Journal(self.path / "samples.jsonl")

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @classmethod
    def create(cls, config: TrainConfig, out: str | Path | None = None, name: str | None = None) -> Self:
        """A new run in the folder `out`, or else in `runs_folder()`, under `name` or one made from its settings."""
        if name is not None:
            check_name(name)
        folder = Path(out).expanduser().absolute() if out else runs_folder() / (name or _free_name(_title(config)))
        try:
            if (folder / "config.json").exists() and (folder / "status.json").exists():
                raise InputError(folder, "holds another run", "Choose another, or go on with `workbench resume`.")
            folder.mkdir(parents=True, exist_ok=True)
            if not is_empty(folder):
                raise InputError(folder, "is not empty", "Choose a new or empty folder.")
            (folder / "run.lock").touch(exist_ok=False)  # of two processes that get this far, one fails
            run = cls(folder)
            run.save_config(config.with_absolute_paths())
            run.update_status()
            if run.path.parent != runs_folder().resolve():
                run.name = name or _listed_name(run.path) or _free_name(run.path.name)
                runs_folder().mkdir(parents=True, exist_ok=True)
                with suppress(FileExistsError):
                    (runs_folder() / run.name).symlink_to(run.path)
        except OSError as error:
            raise InputError(error.filename, f"can't be written ({error.strerror})", "Choose another folder.") from None
        return run

    @classmethod
    def find(cls, name_or_folder: str | Path) -> Self:
        folder = Path(name_or_folder).expanduser()
        if _is_run(folder):
            return cls(folder.resolve(), _listed_name(folder.resolve()))
        if _is_run(runs_folder() / name_or_folder):
            return cls(runs_folder() / name_or_folder)
        raise InputError(name_or_folder, "is not a run", "Give a run's folder, or a name that `workbench runs` lists.")

    @property
    def config(self) -> TrainConfig:
        return TrainConfig.load(self.path / "config.json")

    def save_config(self, config: TrainConfig) -> None:
        config.save(self.path / "config.json")

    def update_config(self, **changes: Any) -> None:
        self.save_config(self.config.replace(**changes))

    def status(self) -> Status:
        status = self._written_status()
        # Read again, since the run may have ended in good order between the first reading and the look at its lock.
        if status.state == "running" and not self.is_locked() and self._written_status() == status:
            message = "The process was killed, most likely for lack of memory or by a restart. Resume to go on."
            if log_ends_in_gpu_interruption(self.log_path):
                message = GPU_INTERRUPTED
            return dataclasses.replace(status, state="killed", message=message, seconds_left=None)
        return status

    def update_status(self, **changes: Any) -> None:
        status = dataclasses.replace(self._written_status(), **legacy.current_keys(changes), updated=time.time())
        write_versioned(self.path / "status.json", legacy.stored_keys(dataclasses.asdict(status)), FORMAT_VERSION)

    def metrics(self) -> list[Record]:
        """One record for each step. Keep the `Run`, and a later call reads only what is new."""
        return self.metrics_journal.read()

    def samples(self) -> list[Record]:
        """The replies to the sample prompts, each with `step`, `prompt` and `reply`."""
        return self.samples_journal.read()

    def rollouts(self) -> list[Record]:
        """GRPO's latest replies, each with `step`, `row`, `prompt`, `reply`, `reward`, `rewards` and `advantage`."""
        path = self.path / "rollouts.json"
        return read_versioned(path, FORMAT_VERSION)["rollouts"] if path.exists() else []

    def save_rollouts(self, rollouts: list[Record]) -> None:
        write_versioned(self.path / "rollouts.json", {"rollouts": rollouts}, FORMAT_VERSION)

    def log_tail(self, lines: int = 200) -> str:
        try:
            with self.log_path.open("rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - 400 * lines))
                text = file.read().decode(errors="replace")
        except FileNotFoundError:
            return ""
        # A progress bar redraws its line after a carriage return.
        return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.rstrip().split("\n")[-lines:])

    def checkpoints(self) -> list[Checkpoint]:
        """Oldest first."""
        return list_checkpoints(self.checkpoint_folder)

    def checkpoint(self, which: int | str) -> Checkpoint:
        """The checkpoint of a step, or the "best" or the "last"."""
        checkpoints = self.checkpoints()
        if not checkpoints:
            raise InputError(self.name, "has saved nothing yet", "Let it train until its first checkpoint.")
        named = {"last": checkpoints[-1].step, "best": checkpoints[-1].record()["best_step"]}
        wanted = str(named.get(str(which), which))
        for checkpoint in checkpoints:
            if wanted in (str(checkpoint.step), checkpoint.path.name):
                return checkpoint
        steps = ", ".join(str(checkpoint.step) for checkpoint in checkpoints)
        raise InputError(self.name, f"has no checkpoint {which!r}", f"Choose from {steps}.")

    @property
    def result_folder(self) -> Path:
        return self.path / ("model" if self.config.method == "full" else "adapter")

    def result(self, checkpoint: int | str | None = None) -> Path:
        """A folder to load for inference: the checkpoint's, or the run's result, or so far its last checkpoint."""
        outdated = any(saved.step > self._written_status().result_step for saved in self.checkpoints()[-1:])
        if checkpoint is None and self.result_folder.is_dir() and not outdated:
            return self.result_folder
        return self.checkpoint("last" if checkpoint is None else checkpoint).path

    def request_stop(self) -> None:
        """Ask the training process to save and stop after its current step."""
        (self.path / "stop").touch()

    def stop_requested(self) -> bool:
        return (self.path / "stop").exists()

    def clear_stop(self) -> None:
        (self.path / "stop").unlink(missing_ok=True)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Be the only process that writes the run. The system frees the lock however that process ends."""
        with (self.path / "run.lock").open("ab") as file:
            for _ in range(20):  # `is_locked` holds the lock for an instant
                with suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.05)
            else:
                raise InputError(self.name, "is in use by another process", "Wait for it, or use `workbench stop`.")
            yield

    def is_locked(self) -> bool:
        try:
            with (self.path / "run.lock").open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def delete(self, keep_folder: bool = False) -> None:
        with self.lock():
            link = runs_folder() / self.name
            if link.is_symlink() and link.resolve() == self.path:
                link.unlink()
            for path in list(self.path.iterdir()):
                _remove(path)
            if not keep_folder:
                self.path.rmdir()

    def remove_partial_files(self) -> None:
        """What a killed process was in the middle of writing."""
        for path in [*self.path.glob(f"{PARTIAL}*"), *self.checkpoint_folder.glob(f"{PARTIAL}*")]:
            _remove(path)

    def _written_status(self) -> Status:
        path = self.path / "status.json"
        return Status(**read_versioned(path, FORMAT_VERSION)) if path.exists() else Status()


def runs_folder() -> Path:
    return home() / "runs"


def all_runs() -> list[Run]:
    """Newest first."""
    found = []
    for path in filter(_is_run, runs_folder().glob("*")):
        with suppress(FileNotFoundError):  # deleted just now
            found.append(((path / "config.json").stat().st_mtime_ns, path))
    return [Run(path) for _, path in sorted(found, reverse=True)]


def check_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w .+-]{0,99}", name) or len(name.encode()) > 255:
        raise InputError(repr(name), "can't name a run", "Use up to 100 letters, digits, spaces, dots and dashes.")
    if os.path.lexists(runs_folder() / name):
        raise InputError(name, "is the name of another run", "Choose another name.")


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _is_run(folder: Path) -> bool:
    with suppress(OSError):  # such as a name that is too long
        return (folder / "config.json").is_file() and (folder / "status.json").is_file()
    return False


def _listed_name(folder: Path) -> str | None:
    links = (path for path in runs_folder().glob("*") if path.is_symlink())
    return next((link.name for link in links if link.readlink() == folder), None)


def _title(config: TrainConfig) -> str:
    data = Path(config.data[0]).stem if config.data else config.objective
    return re.sub(r"[^a-z0-9.]+", "-", f"{Path(config.model).name[:40]}-{data[:30]}".lower()).strip("-.") or "run"


def _free_name(title: str) -> str:
    names = (title if number == 1 else f"{title}-{number}" for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(runs_folder() / name))
