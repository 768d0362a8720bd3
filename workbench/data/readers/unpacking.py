"""Compressed files, and the one limit on how much any file may unpack to."""

import bz2
import gzip
import io
import lzma
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

from workbench.errors import InputError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_RATIO = 500  # of unpacked to packed size; real text stays under 50
ANY_RATIO_UP_TO = 16 * 2**20

PACKED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
_PACKINGS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd": zstd.open,
}


@dataclass(frozen=True)
class UnpackLimit:
    """How much may come out of a file, through however many layers of packing."""

    name: str
    packed: int  # the bytes that it takes on disk, inside its archive if it has one
    share: float = 1.0  # its part of that archive, whose members have one allowance between them

    def check(self, unpacked: int, progress: float = 1.0) -> None:
        """`progress` is the part of the file that gave this much."""
        if unpacked > max(ANY_RATIO_UP_TO * self.share, MAX_RATIO * self.packed * progress):
            what = f"unpacks to more than the limit of {MAX_RATIO} times its size"
            raise InputError(self.name, what, "If that is right, unpack it, or save it as JSON Lines.")


def is_compressed(start: bytes) -> bool:
    return any(re.match(magic, start) for magic in _PACKINGS)


def unpacked(raw: IO[bytes], size: int, limit: UnpackLimit) -> IO[bytes]:
    """The content of a file of `size` bytes that may be compressed, whatever its name says."""
    start = raw.read(10)
    raw.seek(0)
    for magic, open_packed in _PACKINGS.items():
        if re.match(magic, start):
            # Unpacking is far quicker than parsing, so it runs ahead, and finds a bomb before a line of it is parsed.
            return io.BufferedReader(_Counted(open_packed(raw), raw, size, limit), 2 * ANY_RATIO_UP_TO)
    return raw


class _Counted(io.RawIOBase):
    def __init__(self, content: IO[bytes], raw: IO[bytes], size: int, limit: UnpackLimit) -> None:
        self._content, self._raw, self._size, self._limit = content, raw, size, limit

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:  # the codec would unpack its way there uncounted
            while self.read(2**20):
                pass
        return self._content.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        count = self._content.readinto(buffer)  # type: ignore[attr-defined]
        self._limit.check(self._content.tell(), self._raw.tell() / (self._size or 1))
        return count
