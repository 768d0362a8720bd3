"""The device that MLX runs on, and its memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

import mlx.core as mx

from workbench.config.engine import EngineConfig
from workbench.errors import OutOfMemory
from workbench.units import size

# Read as `device.KIND` where it is needed, so that a test can take Metal's branches on a CPU.
KIND: Literal["cpu", "metal", "cuda"] = (
    "cpu" if mx.default_device() == mx.cpu else "metal" if mx.metal.is_available() else "cuda"
)
CACHE_SHARE = 0.1  # of the memory limit, for freed buffers that wait to be reused

_ceiling = ContextVar[int | None]("ceiling", default=None)  # bytes in use past which a `Pacer` raises


def compiles(config: EngineConfig) -> bool:
    """On a CPU, compiling calls g++ for every kernel and gains next to nothing."""
    return config.compile and KIND != "cpu"


def limit_memory(limit: int) -> None:
    """MLX's own limit only makes it wait for running work. `watching_memory` sets the one that raises."""
    mx.set_memory_limit(limit)
    mx.set_cache_limit(0 if KIND == "cpu" else int(limit * CACHE_SHARE))  # on a CPU the C library reuses buffers better
    if KIND == "metal":  # macOS pages out whatever is not wired
        mx.set_wired_limit(min(limit, granted_memory()))


def granted_memory() -> int:
    """What Metal lets a process use before the Mac swaps."""
    return int(mx.device_info()["max_recommended_working_set_size"])


@contextmanager
def watching_memory(ceiling: int | None) -> Iterator[None]:
    """While this lasts, work that takes more than `ceiling` bytes raises `OutOfMemory`, so that it is tried in less."""
    before = _ceiling.get()
    _ceiling.set(ceiling)
    try:
        yield
    finally:
        _ceiling.set(before)


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "outofmemory", "insufficient memory", "unable to allocate", "malloc]")
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs)


class Pacer:
    """Evaluates work bit by bit, and watches the memory that it takes. Left to itself, MLX holds the temporaries of a
    whole pass at once."""

    def __init__(self, overlap: bool = True) -> None:
        """With `overlap`, a GPU has work while Python builds the next, and holds the temporaries of both."""
        self._overlap = overlap and KIND != "cpu"
        self._running: list[mx.array] = []
        self._pending = 0.0
        self._earlier_peak = mx.get_peak_memory()

    def __call__(self, *arrays: Any) -> None:
        """Start on these arrays, and wait for them or, with overlap, for those before."""
        # All arrays of one evaluation become ready together. Holding on to the caller's would prevent updates in place.
        marker = mx.zeros(1)
        mx.async_eval(arrays, marker)
        mx.eval(self._running if self._overlap else marker)
        self._running = [marker]
        self._pending = 0
        self.check_memory()

    def after(self, share: float, *arrays: Any) -> None:
        """For work that comes in small shares: evaluate once they add up to 1."""
        self._pending += share
        if self._pending >= 1:
            self(*arrays)

    def check_memory(self) -> None:
        """MLX's peak counts only if it was reached since this pacer was made."""
        peak = mx.get_peak_memory()
        used = peak if peak > self._earlier_peak else mx.get_active_memory()
        if (ceiling := _ceiling.get()) is not None and used > ceiling:
            raise OutOfMemory(f"MLX took {size(used)} of the {size(ceiling)} that it may use")
