"""One job has the device at a time, whichever process started it."""

import logging
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from workbench.paths import home
from workbench.storage import writing_to

log = logging.getLogger(__name__)


@contextmanager
def holding_device(while_waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Wait for the device, and keep the machine awake while it is held. It is freed however this process ends."""
    if device_is_held():
        log.info("Another job has the device. Waiting for it; `workbench runs` shows which.")
    lock = FileLock(_lock_file())
    while not lock.is_locked:
        try:
            with writing_to(_lock_file()):
                lock.acquire(timeout=0.2)
        except Timeout:
            while_waiting()
    try:
        with _awake():
            yield
    finally:
        lock.release()


def device_is_held() -> bool:
    """Whether any job has the device, one of this process included."""
    return is_held(_lock_file())


def is_held(lock_file: Path) -> bool:
    """Whether a process holds this lock."""
    if not lock_file.exists():
        return False
    try:
        with FileLock(lock_file, timeout=0.01, poll_interval=0.005):  # another look may hold it for an instant
            return False
    except Timeout:
        return True
    except OSError:  # nobody can hold a lock on a read-only disk
        return False


def _lock_file() -> Path:
    return home() / "device.lock"


@contextmanager
def _awake() -> Iterator[None]:
    if sys.platform != "darwin":
        yield
        return
    # With -w it also ends when this process is killed.
    with subprocess.Popen(["caffeinate", "-i", "-s", "-w", str(os.getpid())]) as caffeinate:
        try:
            yield
        finally:
            caffeinate.terminate()
