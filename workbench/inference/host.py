"""A worker that holds a model for the page, for as long as no training needs the device."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from workbench.errors import Failure
from workbench.runs.queue import device_wanted
from workbench.subprocesses import Subprocess, SubprocessStopped

_BUSY = "Another job needs the device, so chat has no model loaded. Try again when it has ended."
_LOOK_EVERY = 0.5
_GRACE_SECONDS = 5  # a run that has just ended takes a moment to let go of the device
_IDLE_SECONDS = 900


class Host:
    def __init__(self) -> None:
        self._worker = Subprocess()
        self._changed = threading.Condition()
        self._line: list[object] = []  # the first one has the worker
        self._watching = False
        self._last_used = 0.0

    @contextmanager
    def worker(self, user: object, on_wait: Callable[[int], None]) -> Iterator[Subprocess]:
        """The worker, once it is the turn of `user`. `on_wait` hears how many are ahead, and may raise to give up."""
        try:
            with self._changed:
                self._line.append(user)
                while ahead := self._line.index(user):
                    on_wait(ahead)
                    self._changed.wait(_LOOK_EVERY)
            on_wait(0)
            _wait_for_device()
            self._start_watching()
            yield self._worker
        except SubprocessStopped:
            if device_wanted():
                raise Failure(_BUSY) from None
            raise
        finally:
            with self._changed:
                self._line.remove(user)
                self._last_used = time.monotonic()
                self._changed.notify_all()

    def cancel(self, user: object) -> None:
        """End the call that `user` is making, but nobody else's."""
        with self._changed:
            if self._line and self._line[0] is user:
                self.unload()

    def unload(self) -> None:
        """End the worker, which gives all its memory back and cancels a call."""
        self._worker.close()

    def _start_watching(self) -> None:
        with self._changed:
            if not self._watching:
                self._watching = True
                threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while True:
            time.sleep(_LOOK_EVERY)
            with self._changed:
                if device_wanted() or (not self._line and time.monotonic() - self._last_used > _IDLE_SECONDS):
                    self.unload()
                    if not self._line:
                        self._watching = False
                        return


def _wait_for_device() -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    while device_wanted():
        if time.monotonic() > deadline:
            raise Failure(_BUSY)
        time.sleep(_LOOK_EVERY)


# One for all browser tabs, so that the page never holds two models for chat.
chat_host = Host()
