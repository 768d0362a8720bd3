"""A bounded queue of jobs that take turns."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from workbench.errors import Failure


class Line:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._thread = ThreadPoolExecutor(1)
        self._lock = threading.Lock()
        self._jobs: list[Future[None]] = []

    def join(self, job: Callable[[], None]) -> Future[None]:
        """Cancel the future to leave the line."""
        with self._lock:
            self._jobs = [earlier for earlier in self._jobs if not earlier.done()]
            if len(self._jobs) >= self._capacity:
                raise Failure(f"Sorry, all {self._capacity} places in the queue are taken. Please try again shortly.")
            self._jobs.append(self._thread.submit(job))
            return self._jobs[-1]

    def ahead_of(self, job: Future[None]) -> int:
        with self._lock:
            waiting = [earlier for earlier in self._jobs if not earlier.done()]
        return waiting.index(job) if job in waiting else 0

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
