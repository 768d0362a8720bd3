"""Rows written as JSON Lines, or as a CSV whose cells stay text in a spreadsheet."""

import csv
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from workbench.errors import InputError

SUFFIXES = (".jsonl", ".csv")
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")  # noqa: RUF001
_SIGNED_NUMBER = re.compile(r"-\d+(\.\d+)?", re.ASCII)


@contextmanager
def writing_rows(path: Path, columns: Sequence[str]) -> Iterator[Callable[[dict[str, Any]], Any]]:
    """Yields a function that adds a row. Each row is in the file as soon as it has been added."""
    is_csv = path.suffix.lower() == ".csv"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Excel takes a CSV for UTF-8 only if it has a byte-order mark.
        with path.open("w", 1, "utf-8-sig" if is_csv else "utf-8", errors="backslashreplace", newline="") as file:
            if is_csv:
                writer = csv.writer(file)
                writer.writerow(map(_cell, columns))
                yield lambda row: writer.writerow(_cell(row.get(name)) for name in columns)
            else:
                yield lambda row: file.write(json.dumps(row, ensure_ascii=False) + "\n")
    except OSError as error:
        raise InputError(path, f"can't be written ({error.strerror})", "Check the folder and the disk.") from None


def _cell(value: Any) -> str:
    """A text that a spreadsheet would run as a formula gets an apostrophe before it."""
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return f"'{text}" if _FORMULA.match(text) and not _SIGNED_NUMBER.fullmatch(text) else text
