"""The files around a log, for a format whose sessions go on from one file into another."""

import glob
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from workbench.data.readers.files import DataFile
from workbench.data.records import Record
from workbench.data.rows import Problem
from workbench.errors import InputError

Records = Iterator[Record | Problem]


class LogFolder:
    """A source's files, and how to read one."""

    def __init__(self, files: list[DataFile], read: Callable[[DataFile], Records]) -> None:
        self.files, self.read = files, read

    @cached_property
    def first_values(self) -> list[tuple[DataFile, Any]]:
        """Each file with its first record. A file that can't be read is reported when its turn comes."""
        found = []
        for file in self.files:
            with suppress(InputError):
                if isinstance(first := next(self.read(file), None), Record):
                    found.append((file, first.value))
        return found

    def ending_in(self, stem_end: str, near: DataFile) -> DataFile | None:
        """A file whose name ends so, before its suffixes: in the source, or else on disk near one of its files."""
        files = self.files
        if near.path and not any(stem_of(file).endswith(stem_end) for file in files):
            path, pattern = near.path.absolute(), f"*{glob.escape(PurePosixPath(stem_end).name)}.jsonl*"
            by_day = len(path.parents) > 3 and all(parent.name.isdigit() for parent in path.parents[:3])  # 2026/01/31
            found = path.parents[3].glob(f"*/*/*/{pattern}") if by_day else path.parent.glob(pattern)
            files = [DataFile.local(other, str(other), other.parent) for other in found if other != path]
        return next((file for file in files if file is not near and stem_of(file).endswith(stem_end)), None)


def stem_of(file: DataFile) -> str:
    return PurePosixPath(file.name).name.partition(".json")[0]
