"""Stopping a run in any phase: on Ctrl-C or SIGTERM, and on request from another process.

Once there is a step to lose, the trainer ends its present step and saves. Until then, whatever the run is doing
(downloading, preparing data, loading, validating) is interrupted.
"""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from workbench.runs.store.folder import Run
from workbench.training.loop import Trainer

ON_REQUEST = "Stopped on request."
_POLL_SECONDS = 0.2


class StoppedEarly(BaseException):
    """A stop was requested before the first step. No library in between may take this for a failure of its own."""


class Stopping:
    def __init__(self, run: Run) -> None:
        self.trainer: Trainer | None = None
        self._run, self._first_step = run, 0
        self._interrupts: list[float] = []  # their times
        self._over = threading.Event()

    def training_begins(self, trainer: Trainer) -> None:
        self._first_step, self.trainer = trainer.step, trainer

    @contextmanager
    def listening(self, to_requests: bool = True) -> Iterator[None]:
        """After SIGINT or SIGTERM, the block ends in `KeyboardInterrupt`, even if the run was saved."""
        handlers = {signal.SIGINT: self._interrupt, signal.SIGTERM: self._interrupt, signal.SIGUSR1: self._request}
        has_signals = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, handler) for number, handler in handlers.items() if has_signals}
        watcher = threading.Thread(target=self._watch, args=(to_requests, has_signals), daemon=True)
        try:
            watcher.start()
            yield
        finally:
            self._over.set()
            watcher.join()
            for number, handler in before.items():
                signal.signal(number, handler)
        if self._interrupts and not (self.trainer and self.trainer.finished):
            raise KeyboardInterrupt

    def _trainer_that_must_save(self) -> Trainer | None:
        """Several ranks must leave together, so they always end their step."""
        trainer = self.trainer
        return trainer if trainer and (trainer.step > self._first_step or trainer.config.workers > 1) else None

    def _watch(self, to_requests: bool, has_signals: bool) -> None:
        while to_requests and not self._over.wait(_POLL_SECONDS):
            if self._run.stop_requested():
                if self.trainer:
                    self.trainer.stop(ON_REQUEST)
                if has_signals and not self._trainer_that_must_save():  # only a signal ends a blocked call
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)
                return

    def _request(self, number: int, frame: object) -> None:
        if not (self._over.is_set() or self._trainer_that_must_save()):
            raise StoppedEarly

    def _interrupt(self, number: int, frame: object) -> None:
        self._interrupts.append(time.monotonic())
        # A wrapper such as `timeout` passes one signal on twice.
        is_second = number == signal.SIGINT and self._interrupts[-1] - self._interrupts[0] > 0.5
        if is_second or not (trainer := self._trainer_that_must_save()):
            raise KeyboardInterrupt
        if len(self._interrupts) == 1:
            os.write(2, b"\nSaving after this step. Press Ctrl-C again to leave without.\n")
        trainer.stop("Interrupted.")
