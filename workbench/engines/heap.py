"""What glibc does with freed memory. With any other C library, nothing here has an effect."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from workbench.machine import MIB

_TRIM_THRESHOLD, _MAPPING_THRESHOLD, _MOST_MAPPINGS = -1, -3, -4


def keep_freed_memory() -> None:
    """Large blocks would go back to the system at once, and each step would fault all its pages in again."""
    _set({_MOST_MAPPINGS: 0, _TRIM_THRESHOLD: 2**31 - 1})


@contextmanager
def returning_freed_memory() -> Iterator[None]:
    """For loading, whose temporaries would leave holes between the weights, larger than the model itself."""
    _set({_MAPPING_THRESHOLD: MIB // 8, _MOST_MAPPINGS: 65536, _TRIM_THRESHOLD: MIB // 8})
    try:
        yield
    finally:
        _set({_MAPPING_THRESHOLD: 32 * MIB, _TRIM_THRESHOLD: 64 * MIB})  # where glibc settles by itself


def return_freed_memory() -> None:
    """After a reply. What the prompt cache keeps comes to lie between the freed keys and values, whose holes then don't
    take those of the next request. Without this, each request would add a whole conversation's memory."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def _set(options: dict[int, int]) -> None:
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        for option, value in options.items():
            libc.mallopt(option, value)
