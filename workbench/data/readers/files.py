"""A data file, local or remote, opened as unpacked bytes or as text."""

import bz2
import codecs
import gzip
import io
import lzma
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

from workbench.data.images.finding import Locate, in_folder
from workbench.data.records import BadRow
from workbench.errors import InputError

MAX_RATIO = 500  # of unpacked to packed size; real text stays under 50
ANY_RATIO_UP_TO = 16 * 2**20
SAMPLE = 2**20  # the bytes that an encoding and a format are told from

PACKED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz")
_PACKINGS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_MARKS = {  # UTF-32's little-endian mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# Bytes that can't be decoded become this, so that only their row is lost. No decoder gives a lone surrogate.
_UNDECODED = "\udc80"
codecs.register_error("workbench.mark", lambda error: (_UNDECODED, error.end))


@dataclass(frozen=True)
class DataFile:
    name: str  # as messages show it
    size: int
    version: str  # changes when the content does
    open: Callable[[], IO[bytes]]
    beside: Locate  # finds an image that its rows name

    @classmethod
    def local(cls, path: Path, name: str, root: Path) -> "DataFile":
        status = path.stat()
        version = f"{path.resolve()} {status.st_mtime_ns}"
        return cls(name, status.st_size, version, lambda: path.open("rb"), in_folder(path.parent, root))

    @property
    def suffix(self) -> str:
        return suffix_of(self.name)


def suffix_of(name: str) -> str:
    """The suffix that tells the format: `.csv` for `FAQ.CSV.gz`."""
    path = PurePosixPath(name.lower())
    return PurePosixPath(path.stem).suffix if path.suffix in PACKED_SUFFIXES else path.suffix


def check_unpacked_size(name: str, unpacked: int, packed: int) -> None:
    if unpacked > max(ANY_RATIO_UP_TO, MAX_RATIO * packed):
        raise InputError(
            name, f"unpacks to more than the limit of {MAX_RATIO} times its size", "If that is right, unpack it first."
        )


def unpacked(raw: IO[bytes], name: str) -> IO[bytes]:
    """The content of a file that may be compressed, whatever its name says."""
    start = peek(raw, 10)
    for magic, open_packed in _PACKINGS.items():
        if re.match(magic, start):
            return io.BufferedReader(_Unpacking(open_packed(raw), raw, name))
    return raw


def peek(stream: IO[bytes], size: int) -> bytes:
    start = stream.read(size)
    stream.seek(0)
    return start


class _Unpacking(io.RawIOBase):
    """Stops a decompression bomb as it goes off."""

    def __init__(self, content: IO[bytes], raw: IO[bytes], name: str) -> None:
        self._content, self._raw, self._name = content, raw, name

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._content.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        data = self._content.read(min(len(buffer), SAMPLE))
        check_unpacked_size(self._name, self._content.tell(), self._raw.tell())
        buffer[: len(data)] = data
        return len(data)


def detect_encoding(sample: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if sample.startswith(mark):
            return encoding
    even, odd = sample[:4000:2].count(0), sample[1:4000:2].count(0)
    if max(even, odd) > max(len(sample[:4000]) / 8, 8 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    text = codecs.getincrementaldecoder("utf-8")("workbench.mark").decode(sample)
    undecoded = text.count(_UNDECODED)
    if 2 * undecoded <= len(text) - len(text.encode("ascii", "ignore")):
        return "utf-8"
    # Accents and curly quotes stand alone among ASCII letters; other scripts come in runs.
    runs = re.findall(rb"[\x80-\xff]+", sample)
    if len(runs) < 4 or sum(map(len, runs)) < 1.5 * len(runs):
        return "cp1252"
    import charset_normalizer

    guess = charset_normalizer.from_bytes(sample[: sample.rfind(b"\n") + 1] or sample).best()
    return guess.encoding if guess else "cp1252"


def as_text(stream: IO[bytes], encoding: str) -> IO[str]:
    """Text whose lines all end in a bare line feed."""
    return io.TextIOWrapper(stream, "utf-8-sig" if encoding == "utf-8" else encoding, errors="workbench.mark")


def check_decoded(text: str) -> None:
    if not text.isascii() and _UNDECODED in text:
        raise BadRow(
            "wrong encoding",
            "some bytes are no characters in the file's encoding",
            "Save the file as UTF-8, or name its encoding with --encoding.",
        )
