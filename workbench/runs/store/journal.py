"""A JSON Lines file of records in step order, which one process appends to while others read."""

import json
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from workbench.storage import write_text

Record = dict[str, Any]


class Journal:
    """A line that is blank or damaged hides no other."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._records: list[Record] = []
        self._end, self._last_line = 0, b""
        self._reading = threading.Lock()

    def read(self) -> list[Record]:
        """Every whole record. Only what was added since the last call is parsed."""
        with self._reading:
            try:
                with self.path.open("rb") as file:
                    file.seek(self._end - len(self._last_line))
                    if file.read(len(self._last_line)) != self._last_line:  # a resumed run has rewound the file
                        self._records, self._end, self._last_line = [], 0, b""
                    file.seek(self._end)
                    added = file.read()
            except FileNotFoundError:
                return []
            if lines := added.split(b"\n")[:-1]:
                self._records += _parse(lines)
                whole = added[: added.rindex(b"\n") + 1]
                self._end, self._last_line = self._end + len(whole), whole[-1024:]
            return list(self._records)

    def append(self, record: Record) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def flush(self) -> None:
        """Make what was appended survive a power cut."""
        with self.path.open("ab") as file:
            os.fsync(file.fileno())

    def rewind(self, step: int) -> None:
        """Drop the records after `step`, and any line that is damaged or that a crash cut short."""
        if self.path.exists():
            records = _parse(self.path.read_bytes().split(b"\n"))
            write_text(self.path, "".join(json.dumps(record) + "\n" for record in records if record["step"] <= step))


def _parse(lines: list[bytes]) -> list[Record]:
    try:
        values = json.loads(b"[" + b",".join(lines) + b"]")  # several times faster than line by line
    except ValueError:
        values = []
        for line in lines:
            with suppress(ValueError):
                values.append(json.loads(line))
    return [value for value in values if isinstance(value, dict) and "step" in value]
