"""Every answer is stored as it arrives, so that a job that was killed goes on without paying twice."""

import dataclasses
import hashlib
import json
import sqlite3
from pathlib import Path
from typing import Any

from workbench import paths
from workbench.errors import Failure
from workbench.teacher.request import Answer, TeacherRequest

FORMAT_VERSION = 1  # in the file's name


class AnswerRecord:
    """Requests are known only by their hashes, so the file holds neither a prompt nor an address."""

    def __init__(self, asked_of: Any) -> None:
        """`asked_of` is all that decides an answer besides its request, as a JSON value."""
        self._path: Path = paths.home() / "cache" / f"answers-v{FORMAT_VERSION}" / f"{_digest(asked_of)}.sqlite"
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._database = sqlite3.connect(self._path, timeout=60, isolation_level=None)
        self._execute("CREATE TABLE IF NOT EXISTS answers (request TEXT PRIMARY KEY, answer TEXT)")

    def get(self, request: TeacherRequest) -> Answer | None:
        found = self._execute("SELECT answer FROM answers WHERE request = ?", _digest(vars(request)))
        return Answer(**json.loads(found[0])) if found else None

    def put(self, request: TeacherRequest, answer: Answer) -> None:
        stored = json.dumps(dataclasses.asdict(answer))
        self._execute("INSERT OR REPLACE INTO answers VALUES (?, ?)", _digest(vars(request)), stored)

    def close(self) -> None:
        self._database.close()

    def delete(self) -> None:
        self._path.unlink(missing_ok=True)

    def _execute(self, statement: str, *values: str) -> Any:
        try:
            return self._database.execute(statement, values).fetchone()
        except sqlite3.Error as error:
            fix = "Make room on the disk. If the file is damaged, delete it: its requests are then made again."
            raise Failure(f"The record of answers in {self._path} can't be used ({error}). {fix}") from None


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
