"""A subprocess that holds a model for the page, for as long as no training needs the device."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from workbench.errors import Failure
from workbench.runs.queue import device_wanted
from workbench.subprocesses import Subprocess, SubprocessStopped

_BUSY = "Another job needs the device, so chat has no model loaded. Try again when it has ended."
_POLL_SECONDS = 0.5
_GRACE_SECONDS = 5  # a run that has just ended takes a moment to let go of the device
_IDLE_SECONDS = 900


class Host:
    """Lends the subprocess to one conversation at a time, first come, first served."""

    def __init__(self) -> None:
        self._subprocess = Subprocess()
        self._changed = threading.Condition()
        self._queue: list[object] = []  # the first one has the subprocess
        self._watching = False
        self._last_used = 0.0

    @contextmanager
    def subprocess(self, user: object, on_wait: Callable[[int], None]) -> Iterator[Subprocess]:
        """Waits for the turn of `user`. `on_wait` hears how many are ahead, and may raise to give up."""
        try:
            with self._changed:
                self._queue.append(user)
                while ahead := self._queue.index(user):
                    on_wait(ahead)
                    self._changed.wait(_POLL_SECONDS)
            on_wait(0)
            _wait_for_device()
            self._start_watching()
            yield self._subprocess
        except SubprocessStopped:
            if device_wanted():
                raise Failure(_BUSY) from None
            raise
        finally:
            with self._changed:
                self._queue.remove(user)
                self._last_used = time.monotonic()
                self._changed.notify_all()

    def cancel(self, user: object) -> None:
        """End the call that `user` is making, but nobody else's."""
        with self._changed:
            if self._queue and self._queue[0] is user:
                self.unload()

    def unload(self) -> None:
        """End the subprocess, which gives all its memory back and cancels a call."""
        self._subprocess.close()

    def _start_watching(self) -> None:
        with self._changed:
            if not self._watching:
                self._watching = True
                threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            with self._changed:
                if device_wanted() or (not self._queue and time.monotonic() - self._last_used > _IDLE_SECONDS):
                    self.unload()
                    if not self._queue:
                        self._watching = False
                        return


def _wait_for_device() -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    while device_wanted():
        if time.monotonic() > deadline:
            raise Failure(_BUSY)
        time.sleep(_POLL_SECONDS)


# One for all browser tabs, so that the page never holds two models for chat.
chat_host = Host()
