"""Trackio. A run's metrics are copied from its folder, so the tracker is never in the way of a step."""

import functools
import hashlib
import logging
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from workbench.errors import Failure, InputError
from workbench.paths import home
from workbench.progress import OnProgress, Progress, ignore
from workbench.public_names import public_name
from workbench.runs.store.folder import Run, all_runs

log = logging.getLogger(__name__)

PROJECT = "workbench"
_EVERY, _PATIENCE = 5.0, 20.0  # seconds


@contextmanager
def following(run: Run) -> Iterator[None]:
    """Copy the run's metrics every few seconds while the block runs, and once more at its end."""
    done = threading.Event()

    def follow() -> None:
        try:
            while not done.wait(_EVERY):
                if run.status().phase == "train":  # until then, the main thread is importing what Trackio imports
                    record(run)
            record(run)
        except Exception as error:
            log.warning("Trackio failed, and the run goes on without it (%s: %s).", type(error).__name__, error)

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(_PATIENCE)


def record(run: Run) -> None:
    """Add the steps that Trackio lacks. Each is stored once, however often a resumed run takes it."""
    if not (metrics := run.metrics()):
        return
    storage, identity = _trackio().SQLiteStorage, _identity(run)
    known = storage.get_max_step_for_run(PROJECT, run_id=identity) or 0
    new = [line for line in metrics if line["step"] > known]
    storage.bulk_log(
        PROJECT,
        run.name,
        [{name: value for name, value in line.items() if name != "step"} for line in new],
        steps=[line["step"] for line in new],
        log_ids=[f"{identity}-{line['step']}" for line in new],
        config={name: _without_folders(value) for name, value in run.config.to_dict().items()},
        run_id=identity,
    )


def forget(run: Run) -> None:
    try:
        if run.metrics():
            _trackio().SQLiteStorage.delete_run(PROJECT, None, run_id=_identity(run))
    except Exception as error:
        log.warning("Trackio still lists %s (%s: %s).", run.name, type(error).__name__, error)


def dashboard() -> str:
    """Bring Trackio up to date with every run, serve its dashboard on loopback while this process lives, and return
    the address."""
    _record_all()
    return _serve()


def sync(space: str, public: bool = False, token: str | None = None, on_progress: OnProgress = ignore) -> str:
    """Upload every run's metrics and settings to a Trackio Space, and return its address.

    Trackio takes the token from the environment, so give one only in a process of its own.
    """
    from huggingface_hub import get_token

    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", space):
        raise InputError("Space", f"{space!r} is not a Space's name", "Give OWNER/NAME.")
    if token:
        os.environ["HF_TOKEN"] = token
    if not get_token():
        raise InputError("Hub token", "there is none", "Run `hf auth login`, set HF_TOKEN, or type it into the page.")
    if not any(run.metrics() for run in all_runs()):
        raise InputError("Trackio", "no run has taken a step yet", "Train first.")
    _record_all()
    on_progress(Progress(f"Uploading to {space}"))
    name = _explained(lambda: _trackio().sync(PROJECT, space, private=not public, force=True))
    return f"https://huggingface.co/spaces/{name}"


def _record_all() -> None:
    for run in all_runs():
        _explained(functools.partial(record, run))


@functools.cache
def _serve() -> str:
    options = {"host": "127.0.0.1", "share": False, "mcp_server": False, "open_browser": False, "block_thread": False}
    return f"{_explained(lambda: _trackio().show(PROJECT, **options))[1]}?project={PROJECT}"


def _explained(action: Callable[[], Any]) -> Any:
    try:
        with redirect_stdout(sys.stderr):
            return action()
    except Exception as error:
        raise Failure(f"Trackio failed ({type(error).__name__}: {error}). The runs' own metrics are intact.") from None


def _without_folders(value: Any) -> Any:
    """The settings may be synced, and a path tells whose machine this is."""
    if isinstance(value, tuple):
        return [_without_folders(item) for item in value]
    return public_name(value) if isinstance(value, str) else value


def _identity(run: Run) -> str:
    """The first step's timing tells a run from an earlier one of the same name."""
    return hashlib.sha256(f"{run.path} {run.metrics()[0]}".encode()).hexdigest()[:32]


@functools.cache
def _trackio() -> Any:
    """Trackio reads its folder from the environment when it is imported."""
    chosen = "TRACKIO_DIR" in os.environ
    os.environ.setdefault("TRACKIO_DIR", str(home() / "trackio"))
    try:
        import trackio
    finally:
        if not chosen:
            del os.environ["TRACKIO_DIR"]
    return trackio
