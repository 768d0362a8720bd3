"""The device that MLX runs on, and its memory."""

from typing import Any

import mlx.core as mx

from workbench.config.engine import EngineConfig

DEVICE = "cpu" if mx.default_device() == mx.cpu else "metal" if mx.metal.is_available() else "cuda"

# Freed buffers are kept for reuse, up to this share of the memory limit. On a CPU the C library reuses them better.
CACHE_SHARE = 0.0 if DEVICE == "cpu" else 0.1


def compiles(config: EngineConfig) -> bool:
    """On a CPU, compiling calls g++ for every kernel and gains next to nothing."""
    return config.compile and DEVICE != "cpu"


def limit_memory(limit: int) -> None:
    mx.set_memory_limit(limit)
    mx.set_cache_limit(int(limit * CACHE_SHARE))
    if DEVICE == "metal":  # macOS pages out whatever is not wired
        mx.set_wired_limit(min(limit, mx.device_info()["max_recommended_working_set_size"]))


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "outofmemory", "insufficient memory", "unable to allocate", "malloc]")
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs)


class Pacer:
    """Evaluates work piece by piece. Left to itself, MLX holds the temporaries of a whole pass at once."""

    def __init__(self) -> None:
        self._running: Any = ()

    def __call__(self, *arrays: Any) -> None:
        """Start on these arrays and wait for those before, so that a GPU has work while Python builds the next."""
        mx.async_eval(arrays)
        mx.eval(arrays if DEVICE == "cpu" else self._running)
        self._running = () if DEVICE == "cpu" else arrays
