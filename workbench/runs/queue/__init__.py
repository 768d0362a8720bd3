"""The queue: one ticket on disk for each waiting job, so that it outlives the app and a restart of the machine.

A job is a run or a sweep. The detached `dispatcher` gives each in turn a process, and ends when none is left.
"""

import logging
import shlex
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from workbench.config.train import TrainConfig
from workbench.errors import Damaged, DiskError, InputError
from workbench.macos import without_finder_files
from workbench.paths import home
from workbench.runs.queue.device_lock import device_is_held, is_held
from workbench.runs.queue.rights import Rights
from workbench.runs.store.folder import Run
from workbench.storage import read_versioned, write_versioned
from workbench.subprocesses import child_environment

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
ACTIVE = ("queued", "running")


@dataclass(frozen=True)
class Ticket:
    """A waiting job."""

    path: Path
    job: Path  # the folder of a run or a sweep
    after: Path | None  # a run that must finish first
    rights: Rights | None  # those of whoever queued it; the first release noted none

    @classmethod
    def read(cls, path: Path) -> Self:
        content = read_versioned(path, FORMAT_VERSION)
        try:
            rights = Rights(**content["rights"]) if "rights" in content else None
            return cls(path, Path(content["job"]), content["after"] and Path(content["after"]), rights)
        except (KeyError, TypeError):
            raise Damaged(path, "holds no ticket", "Delete it.") from None

    def take(self) -> bool:
        """Remove it. Of the process that starts the job and a user who cancels it, only one succeeds."""
        with suppress(FileNotFoundError):
            self.path.unlink()
            return True
        return False


def submit(run: Run, after: Run | None = None) -> None:
    """Train or resume a run in a process of its own, once the device is free.

    It starts from the result of `after`. Whenever a run starts from one that is still under way, it waits for it.
    """
    with run.lock():
        require_idle(run)
        if after:
            if after.status().state not in (*ACTIVE, "finished"):
                raise InputError(after.name, "is neither finished nor under way", "Resume it first.")
            run.update_config(start_from=after.path)
        earlier = _unfinished_origin(run)
        run.clear_stop()
        message = f"Waiting for {earlier.name}" if earlier else "Waiting for its turn"
        run.update_status(state="queued", phase=None, message=message, cause=None, fraction=None, seconds_left=None)
        add(run.path, earlier.path if earlier else None)
    wake()


def submit_new(config: TrainConfig, after: Run | None = None, name: str | None = None, out: str | None = None) -> Run:
    """Make a run and submit it. One that is refused leaves nothing behind."""
    run = Run.create(config, out, name)
    try:
        submit(run, after)
    except (InputError, DiskError):
        run.delete()
        raise
    return run


def stop(run: Run) -> None:
    """Take a run off the queue, or ask it to save and stop after its current step."""
    state = run.status().state
    if state not in ACTIVE:
        raise InputError(run.name, f"is not running (it is {state})", "See `workbench runs`.")
    if not cancel(run.path):
        run.request_stop()
    if state == "queued" and not run.is_locked():
        run.update_status(state="stopped", message="Taken off the queue.")


def require_idle(run: Run) -> None:
    """Refuse a run that trains or waits to."""
    with run.lock():
        if position(run):
            raise InputError(run.name, "is in the queue", "Wait for it, or take it off with `workbench stop`.")


def position(run: Run) -> int | None:
    """The run's place in the queue, from 1."""
    return next((place for place, ticket in enumerate(tickets(), 1) if ticket.job == run.path), None)


def device_wanted() -> bool:
    """Whether a job has the device or waits for it, so that a model that is only kept ready should make room."""
    return bool(tickets()) or device_is_held()


def add(job: Path, after: Path | None = None) -> None:
    """Queue a run's or a sweep's folder, with the rights of this process. `wake` then has it served."""
    content = {"job": str(job), "after": after and str(after), "rights": asdict(Rights.of_this_process())}
    write_versioned(queue_folder() / f"{time.time_ns()}.json", content, FORMAT_VERSION)


def cancel(job: Path) -> bool:
    """Whether the job was still waiting."""
    return any(ticket.job == job and ticket.take() for ticket in tickets())


def tickets() -> list[Ticket]:
    """Oldest first."""
    found = []
    for path in without_finder_files(queue_folder().glob("*.json")):
        try:
            found.append(Ticket.read(path))
        except Damaged as error:
            log.warning("%s %s, so its job has left the queue. Resume that run to queue it again.", path, error.what)
            with suppress(OSError):
                path.unlink()
        except InputError:
            if path.exists():  # otherwise it was taken just now
                raise
    return found


def wake() -> None:
    """Start the dispatcher if jobs wait and it isn't there, as after a restart of the machine."""
    if tickets() and not is_held(dispatcher_lock()):
        _start_dispatcher()


def _start_dispatcher() -> None:
    # The shell returns at once, which leaves the dispatcher no child of this process, in a session of its own.
    command = shlex.join([sys.executable, "-m", "workbench.runs.queue.dispatcher"]) + " &"
    with (queue_folder() / "dispatcher.log").open("ab") as output:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        subprocess.run(command, shell=True, check=True, env=child_environment(), start_new_session=True, **streams)


def queue_folder() -> Path:
    return home() / "queue"


def dispatcher_lock() -> Path:
    return queue_folder() / "dispatcher.lock"


def _unfinished_origin(run: Run) -> Run | None:
    if not (source := run.config.start_from):
        return None
    with suppress(InputError):  # an adapter's folder
        origin = Run.find(source)
        if origin.path != run.path and origin.status().state in ACTIVE:
            return origin
    return None
