"""Sizes and checksums of a stored folder's files, so that damage is noticed. A folder without them is accepted."""

import functools
import zlib
from collections.abc import Collection, Iterable
from pathlib import Path

from workbench.errors import Damaged
from workbench.macos import without_finder_files
from workbench.storage import read_versioned, write_versioned

FILE, FORMAT_VERSION = "checksums.json", 1
Checksums = dict[str, list[int] | None]  # each file's size and CRC-32


def checksums_of(files: Iterable[Path]) -> Checksums:
    """For a format that stores them in a record of its own."""
    return {path.name: _measure(path) for path in without_finder_files(files) if path.is_file() and path.name != FILE}


def differing(folder: Path, recorded: Checksums) -> list[str]:
    """The names of the files that are missing, or no longer as they were written."""
    return [name for name in recorded if _measure(folder / name) != recorded[name]]


def write_checksums(folder: Path, only: Collection[str] | None = None) -> None:
    """Of all files, or after a change `only` of those, so that damage to the others stays visible."""
    if only is None:
        files = checksums_of(folder.iterdir())
    elif files := read_checksums(folder):
        files |= checksums_of(folder / name for name in only)
    if files:
        write_versioned(folder / FILE, {"files": files}, FORMAT_VERSION)


def read_checksums(folder: Path) -> Checksums:
    """Damage to this list alone must not block the files."""
    try:
        return read_versioned(folder / FILE, FORMAT_VERSION).get("files", {}) if (folder / FILE).is_file() else {}
    except Damaged:
        return {}


def changed_files(folder: Path, ignoring: Collection[str] = ()) -> list[str]:
    """As `differing`, against the folder's own list."""
    return differing(folder, {name: entry for name, entry in read_checksums(folder).items() if name not in ignoring})


def _measure(path: Path) -> list[int] | None:
    try:
        status = path.stat()
        return [status.st_size, _crc32(path, (status.st_ino, status.st_size, status.st_mtime_ns))]
    except (FileNotFoundError, IsADirectoryError):
        return None


@functools.lru_cache(maxsize=1024)
def _crc32(path: Path, version: tuple[int, ...]) -> int:
    """`version` is there for the cache, with which a process reads large weights only once."""
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(2**22):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
