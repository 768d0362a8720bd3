"""One job has the device at a time, whichever process started it."""

import logging
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from workbench.paths import home

log = logging.getLogger(__name__)


@contextmanager
def holding_device() -> Iterator[None]:
    """Wait for the device, and keep the machine awake while it is held. It is freed however this process ends."""
    if device_is_held():
        log.info("Another job has the device. Waiting for it; `workbench runs` shows which.")
    with FileLock(_lock_file()), _awake():
        yield


def device_is_held() -> bool:
    return is_held(_lock_file())


def is_held(lock_file: Path) -> bool:
    if not lock_file.exists():
        return False
    try:
        with FileLock(lock_file, timeout=0.01, poll_interval=0.005):  # another look may hold it for an instant
            return False
    except Timeout:
        return True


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
