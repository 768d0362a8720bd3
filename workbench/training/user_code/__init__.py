"""Runs a user's rewards and environments in a subprocess, so that none of them can end or hang the run.

`child.py` is the side that imports and calls them. Before each piece it says what is about to run, and for how long
it may. This side ends the subprocess when that time is up.
"""

import logging
import sys
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from workbench.errors import Failure, InputError
from workbench.subprocesses import Subprocess, SubprocessStopped
from workbench.training.user_code import child
from workbench.training.user_code.child import Fault, Running

log = logging.getLogger(__name__)

_SLOW_SECONDS = 30  # after which the log names what is being waited for
_STOP_SECONDS = 5  # that a piece may still take once the run is to stop
_POLL_SECONDS = 0.05


class Lost(Fault):
    """The subprocess has ended, and with it all that the user's code held."""

    fix = "Repair it. If it is only slow, raise --reward-timeout."


class Abandoned(Failure):
    """The run was asked to stop while the user's code hung, and has given up waiting for it."""


class UserCode:
    """One subprocess, started at the first call."""

    def __init__(self) -> None:
        self.should_stop: Callable[[], bool] = lambda: False  # whether the run has been asked to stop
        self.running: Running | None = None  # the piece that the latest call started last
        self._subprocess, self._since = Subprocess(), 0.0
        weakref.finalize(self, self._subprocess.close)

    def load(self, spec: str, kind: str, seconds: float, choices: str) -> None:
        """Import the file of a `FILE.py:NAME`, and refuse it unless it has such a "function" or "class"."""
        file, _, name = spec.rpartition(":")
        if not (file.endswith(".py") and Path(file).is_file()):
            raise InputError(file, "is not a Python file", choices)
        try:
            found = self.call(child.load, spec, seconds)
        except Fault as fault:
            raise InputError(file, f"can't be imported: it {fault}", "Repair the file.") from None
        if not found:
            raise InputError(file, f"has no {kind} {name!r}", "Check the name after the colon.")

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run a function of `child.py`. Raises `Fault` if the user's code fails, and `Lost` if it hangs or crashes."""
        self.running, done, verdict = None, threading.Event(), list[Failure]()
        watcher = threading.Thread(target=self._watch, args=(done, verdict), daemon=True)
        watcher.start()
        try:
            return self._subprocess.call(function, *arguments, on_progress=self._hear)
        except SubprocessStopped:
            raise (verdict[0] if verdict else Lost("ended its process")) from None
        finally:
            done.set()
            watcher.join()

    def restart(self) -> None:
        """End the subprocess. The next call starts another."""
        self._subprocess.close()

    def _hear(self, message: Any) -> None:
        if isinstance(message, Running):
            self._since, self.running = time.monotonic(), message
        else:
            sys.stdout.write(message)  # from here it reaches the run's log

    def _watch(self, done: threading.Event, verdict: list[Failure]) -> None:
        named = None
        while not verdict and not done.wait(_POLL_SECONDS):
            if not (running := self.running):
                continue
            seconds = time.monotonic() - self._since
            if seconds > running.seconds:
                verdict.append(Lost(f"did not finish within {running.seconds:g} s"))
            elif seconds > _STOP_SECONDS and self.should_stop():
                verdict.append(Abandoned(f"Stopped after waiting {seconds:.0f} s for {running.what}."))
            elif seconds > _SLOW_SECONDS and named is not running:
                named = running
                log.warning("Still waiting for %s, after %d s.", running.what, seconds)
        if verdict:
            self._subprocess.close()
