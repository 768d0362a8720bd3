"""A JSON Lines file of records in step order, which one process appends to while others read."""

import json
import os
import threading
from pathlib import Path
from typing import Any

Record = dict[str, Any]


class Journal:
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
                self._records += json.loads(b"[" + b",".join(lines) + b"]")
                self._end, self._last_line = self._end + added.rindex(b"\n") + 1, lines[-1] + b"\n"
            return list(self._records)

    def append(self, record: Record) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def flush(self) -> None:
        """Make what was appended survive a power cut."""
        with self.path.open("ab") as file:
            os.fsync(file.fileno())

    def rewind(self, step: int) -> None:
        """Drop the records after `step`, and a line that a crash cut short."""
        if not self.path.exists():
            return
        end = 0
        with self.path.open("rb") as file:
            for line in file:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
                end += len(line)
        os.truncate(self.path, end)
