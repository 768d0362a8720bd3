"""The run folder: the only contract between the process that trains and those that watch it."""

import dataclasses
import fcntl
import itertools
import logging
import os
import re
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from workbench import legacy
from workbench.checksums import read_checksums
from workbench.config.train import TrainConfig
from workbench.errors import Damaged, DiskError, InputError, OutOfMemory
from workbench.macos import GPU_INTERRUPTED, is_empty, log_ends_in_gpu_interruption
from workbench.paths import home
from workbench.runs.store.checkpoints import Checkpoint, damaged_result_files, list_checkpoints
from workbench.runs.store.journal import Journal, Record
from workbench.storage import PARTIAL, read_versioned, write_versioned, writing_to

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
State = Literal["new", "queued", "running", "finished", "stopped", "failed", "killed"]
Phase = Literal["download", "prepare", "load", "train"]
Cause = Literal["input", "memory", "disk"] | None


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
    """None where it is not known."""
    if isinstance(error, InputError):
        return "input"
    if isinstance(error, DiskError):
        return "disk"
    return "memory" if isinstance(error, OutOfMemory) else None


class Run:
    """A run is listed under its name in `runs_folder()`: as the folder itself, or as a link to one elsewhere."""

    def __init__(self, path: Path, name: str | None = None) -> None:
        self.path, self.name = path.resolve(), name or path.name
        self.log_path = self.path / "train.log"
        self.checkpoint_folder = self.path / "checkpoints"
        self.start_folder = self.path / "start"
        self.prepared_folder = self.path / "prepared"
        self._lock_holder: int | None = None  # a thread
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
            if is_run(folder):
                raise InputError(folder, "holds another run", "Choose another, or go on with `workbench resume`.")
            with writing_to(folder):
                folder.mkdir(parents=True, exist_ok=True)
                if not is_empty(folder):
                    raise InputError(folder, "is not empty", "Choose a new or empty folder.")
                (folder / "run.lock").touch(exist_ok=False)  # of two processes that get this far, one fails
            run = cls(folder)
            try:
                run.save_config(config.with_absolute_paths())
                run.update_status()
                run._add_to_list(name)
            except OSError:
                run.delete(keep_folder=bool(out))  # or what was written would block the next attempt
                raise
        except OSError as error:
            what = f"can't be written ({error.strerror})"
            raise InputError(error.filename or folder, what, "Make room there, or choose another folder.") from None
        return run

    @classmethod
    def find(cls, name_or_folder: str | Path) -> Self:
        folder = Path(name_or_folder).expanduser()
        if is_run(folder):
            return cls(folder.resolve(), _listed_name(folder.resolve()))
        if is_run(runs_folder() / name_or_folder):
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
        """What the run last wrote; or "killed", if that was "running" and its process is gone."""
        status = self._written_status()
        # Read again, since the run may have ended in good order between the first reading and the look at its lock.
        if status.state == "running" and not self.is_locked() and self._written_status() == status:
            message = "The process was killed before it could say why. Resume to go on."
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
        with suppress(Damaged):  # the next step writes them again
            return read_versioned(path, FORMAT_VERSION).get("rollouts", []) if path.exists() else []
        return []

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
        """The checkpoint of a step, or the "best" or the "last", checked to be fit to load."""
        checkpoints = self.checkpoints()
        if not checkpoints:
            raise InputError(self.name, "has saved nothing yet", "Let it train until its first checkpoint.")
        wanted = str(_best_step(checkpoints) if which == "best" else which)
        matching = [saved for saved in checkpoints if wanted in ("last", str(saved.step), saved.path.name)]
        if not matching:
            steps = ", ".join(str(checkpoint.step) for checkpoint in checkpoints)
            raise InputError(self.name, f"has no checkpoint {which!r}", f"Choose from {steps}.")
        return Checkpoint(_first_sound([checkpoint.path for checkpoint in reversed(matching)]))

    @property
    def result_folder(self) -> Path:
        return self.path / ("model" if self.config.method == "full" else "adapter")

    def result(self, checkpoint: int | str | None = None) -> Path:
        """A folder to load for inference: the checkpoint's, or the run's result, or so far its last checkpoint."""
        checkpoints = self.checkpoints()
        outdated = checkpoints and checkpoints[-1].step > self._written_status().result_step
        if checkpoint is not None or outdated or not self.result_folder.is_dir():
            return self.checkpoint("last" if checkpoint is None else checkpoint).path
        # If the result is damaged, the checkpoint that it was copied from holds the same.
        checksums = read_checksums(self.result_folder)
        originals = [saved.path for saved in checkpoints if checksums and read_checksums(saved.path) == checksums]
        return _first_sound([self.result_folder, *originals])

    def request_stop(self) -> None:
        """Ask the training process to save and stop after its current step."""
        with writing_to(self.path):
            (self.path / "stop").touch()

    def stop_requested(self) -> bool:
        return (self.path / "stop").exists()

    def clear_stop(self) -> None:
        (self.path / "stop").unlink(missing_ok=True)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Be the only process that writes the run. The system frees the lock however that process ends.

        The thread that holds it through this object may take it again.
        """
        if self._lock_holder == threading.get_ident():
            yield
            return
        with writing_to(self.path):
            file = (self.path / "run.lock").open("ab")
        with file:
            for _ in range(20):  # `is_locked` holds the lock for an instant
                with suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.05)
            else:
                raise InputError(self.name, "is in use by another process", "Wait for it, or use `workbench stop`.")
            self._lock_holder = threading.get_ident()
            try:
                yield
            finally:
                self._lock_holder = None

    def is_locked(self) -> bool:
        try:
            with (self.path / "run.lock").open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def runs_inside(self) -> list[Path]:
        """The folders of other runs that were made in this one's."""
        return [file.parent for file in self.path.glob("*/**/config.json") if is_run(file.parent)]

    def delete(self, keep_folder: bool = False) -> None:
        """Delete all that the folder holds, and take the run off the list."""
        if inside := self.runs_inside():
            raise InputError(self.name, f"its folder holds another run ({inside[0]})", "Delete or move that run first.")
        with self.lock(), writing_to(self.path):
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

    def _add_to_list(self, name: str | None) -> None:
        if self.path.parent != runs_folder().resolve():
            self.name = name or _listed_name(self.path) or _free_name(self.path.name)
            runs_folder().mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                (runs_folder() / self.name).symlink_to(self.path)

    def _written_status(self) -> Status:
        path = self.path / "status.json"
        with suppress(Damaged, TypeError):
            if path.exists() and (content := read_versioned(path, FORMAT_VERSION)):
                return Status(**content)
        return self._status_from_other_files()

    def _status_from_other_files(self) -> Status:
        checkpoints, records = self.checkpoints(), self.metrics() if self.metrics_journal.path.exists() else []
        if not (checkpoints or records):
            return Status()
        saved, result = checkpoints[-1:], self.result_folder
        is_current = saved and result.is_dir() and result.stat().st_ctime >= saved[0].path.stat().st_mtime
        result_step, steps = saved[0].step if is_current else 0, self.config.steps
        return Status(
            state="running" if self.is_locked() else "finished" if result_step == steps else "stopped",
            message="Its status.json was damaged or missing, so this is told from its other files.",
            step=records[-1]["step"] if records else saved[0].step,
            steps=steps,
            metrics={name: value for record in records for name, value in record.items()},
            result_step=result_step,
        )


def runs_folder() -> Path:
    """Where runs are made and listed."""
    return home() / "runs"


def all_runs() -> list[Run]:
    """Newest first."""
    found = []
    for path in filter(is_run, runs_folder().glob("*")):
        with suppress(FileNotFoundError):  # deleted just now
            found.append(((path / "config.json").stat().st_mtime_ns, path))
    return [Run(path) for _, path in sorted(found, reverse=True)]


def check_name(name: str) -> None:
    """Refuse a name that is taken, or that can't be a folder's."""
    if not re.fullmatch(r"\w[\w .+-]{0,99}", name) or len(name.encode()) > 255:
        raise InputError(repr(name), "can't name a run", "Use up to 100 letters, digits, spaces, dots and dashes.")
    if os.path.lexists(runs_folder() / name):
        raise InputError(name, "is the name of another run", "Choose another name.")


def _best_step(checkpoints: list[Checkpoint]) -> int | None:
    for checkpoint in reversed(checkpoints):
        with suppress(Damaged):
            return checkpoint.record()["best_step"]
    return None


def _first_sound(results: list[Path]) -> Path:
    faults: list[Path] = []
    for folder in results:
        if not (damaged := damaged_result_files(folder)):
            for fault in faults:
                log.warning("%s is damaged, so %s is used instead.", fault, folder.name)
            return folder
        faults.append(folder / damaged[0])
    raise Damaged(faults[0], "is damaged or missing", "Restore it, use another checkpoint, or resume the run.")


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def is_run(folder: Path) -> bool:
    """A model's folder has a config.json too."""
    with suppress(OSError):  # such as a name that is too long
        has_state = (folder / "status.json").is_file() or (folder / "metrics.jsonl").is_file()
        return has_state and (folder / "config.json").is_file()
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
