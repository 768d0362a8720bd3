"""A data file, local or remote, and its bytes as text."""

import codecs
import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

import charset_normalizer
from charset_normalizer.utils import any_specified_encoding

from workbench.data.images.finding import Locate, in_folder
from workbench.data.readers.unpacking import PACKED_SUFFIXES, UnpackLimit
from workbench.data.records import BadRow

SAMPLE = 2**20  # the bytes that an encoding and a format are told from

_OTHERS = [
    *("utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be", "cp1251", "koi8_r", "cp1253", "cp1255", "cp1256"),
    *("euc_jp", "gb18030", "cp950", "cp949"),
]
# The candidates that the library is offered in turn, with the noise that it may accept. Among all at once, a short text
# with "£5" or one accent passes for Japanese or Thai. A price list is noisy in any encoding, hence the last rounds.
_ROUNDS = (
    *((candidates, noise) for noise in (0.01, 0.03) for candidates in (["cp1252"], _OTHERS)),
    *((candidates, 0.55) for candidates in (["cp1252"], [*_OTHERS, "cp874", "cp932"])),
)
# Bytes that can't be decoded become this, so that only their row is lost. No decoder gives a lone surrogate.
_UNDECODED = "\udc80"
codecs.register_error("workbench.mark", lambda error: (_UNDECODED, error.end))


@dataclass(frozen=True)
class DataFile:
    """A file of a source: on disk, in an archive or on the Hub."""

    name: str  # as messages show it
    size: int
    version: str  # changes when the content does
    open: Callable[[], IO[bytes]]
    beside: Locate  # finds an image that its rows name
    limit: UnpackLimit
    path: Path | None = None  # if it is a file of its own on this machine

    @classmethod
    def local(cls, path: Path, name: str, root: Path) -> "DataFile":
        status = path.stat()
        version = f"{path.resolve()} {status.st_mtime_ns}"
        beside, limit = in_folder(path.parent, root), UnpackLimit(name, status.st_size)
        return cls(name, status.st_size, version, lambda: path.open("rb"), beside, limit, path)

    @property
    def suffix(self) -> str:
        return suffix_of(self.name)


def suffix_of(name: str) -> str:
    """The suffix that tells the format: `.csv` for `FAQ.CSV.gz`."""
    path = PurePosixPath(name.lower())
    return PurePosixPath(path.stem).suffix if path.suffix in PACKED_SUFFIXES else path.suffix


def peek(stream: IO[bytes], size: int) -> bytes:
    start = stream.read(size)
    stream.seek(0)
    return start


def detect_encoding(sample: bytes, may_declare: bool = False) -> str:
    """UTF-8, or else charset-normalizer's guess. It is first offered the encoding that a web page declares."""
    if _is_utf8(sample):
        return "utf-8"
    whole_lines = sample if len(sample) < SAMPLE or b"\0" in sample else sample[: sample.rfind(b"\n") + 1]
    declared = any_specified_encoding(sample) if may_declare else None
    first = [([declared], 0.55)] if declared and declared != "latin_1" else []  # which on the web means cp1252
    for candidates, noise in (*first, *_ROUNDS):
        # As one chunk: the library's five small ones can miss all that is not ASCII.
        guesses = charset_normalizer.from_bytes(
            whole_lines or sample, steps=1, chunk_size=len(sample), threshold=noise, cp_isolation=candidates
        )
        if guess := guesses.best():
            return codecs.lookup(guess.encoding).name
    return "cp1252"


def _is_utf8(sample: bytes) -> bool:
    """A few damaged bytes cost their rows, and don't make it another encoding. UTF-16 has zero bytes."""
    text = codecs.getincrementaldecoder("utf-8")("workbench.mark").decode(sample)
    not_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return "\0" not in text[:4] and 2 * text.count(_UNDECODED) <= not_ascii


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
