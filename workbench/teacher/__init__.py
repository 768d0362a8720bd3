"""The one client for a model that writes or judges data: a local model on either engine, or an OpenAI-style address."""

import os
from collections.abc import Sequence
from contextlib import closing
from typing import Self
from urllib.parse import urlsplit

from workbench.config.chat import LoadSettings, ReplySettings
from workbench.config.teacher import TeacherSettings
from workbench.errors import InputError
from workbench.loopback import LOOPBACK
from workbench.progress import OnProgress, Progress, ignore
from workbench.teacher.record import AnswerRecord
from workbench.teacher.request import Answer, Backend, TeacherRequest


def is_address(teacher: str) -> bool:
    return "://" in teacher


def destination(teacher: str) -> str | None:
    """The host to which requests would leave this machine, if they do."""
    if not is_address(teacher):
        return None
    try:
        address = urlsplit(teacher.strip())
        is_valid = address.scheme in ("http", "https") and address.hostname and address.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InputError("The teacher's address", "is not valid", "Write it as http://127.0.0.1:11434/v1.")
    if address.username or address.query:  # an address is shown in messages, and a key must not be
        raise InputError("The teacher's address", "holds a login or a query", "Give a key in WORKBENCH_TEACHER_KEY.")
    return None if address.hostname in LOOPBACK else address.hostname


def open_teacher(
    teacher: str, settings: TeacherSettings, engine: str, key: str | None = None, on_progress: OnProgress = ignore
) -> "Teacher":
    """`teacher` is an address, a model or a run. The `key` for an address defaults to that of the environment."""
    backend: Backend
    if is_address(teacher):
        from workbench.teacher.remote import KEY_VARIABLE, RemoteTeacher

        destination(teacher)
        backend = RemoteTeacher(teacher.strip(), settings, (key or os.environ.get(KEY_VARIABLE, "")).strip())
    else:
        from workbench.teacher.local import LocalTeacher

        loading = LoadSettings.from_dict({"engine": engine, "thinking": "off"})
        replying = ReplySettings(max_tokens=settings.teacher_max_tokens, seed=0)
        backend = LocalTeacher(teacher, loading, replying, settings.teacher_requests, on_progress)
    return Teacher(backend, AnswerRecord(backend.identity), on_progress)


class Teacher:
    """Asks its backend only for the answers that its record lacks. Use it in a `with` block."""

    def __init__(self, backend: Backend, record: AnswerRecord, on_progress: OnProgress = ignore) -> None:
        self.name = backend.name
        self._backend, self._record, self._on_progress = backend, record, on_progress

    def ask(self, requests: Sequence[TeacherRequest], task: str) -> list[Answer]:
        """The answers in the order of the requests. Those that were given before come from the record."""
        answers = {index: known for index, request in enumerate(requests) if (known := self._record.get(request))}
        missing = [index for index in range(len(requests)) if index not in answers]
        self._on_progress(Progress(task, len(answers), len(requests)))
        with closing(self._backend.answer([requests[index] for index in missing])) as arriving:
            for place, answer in arriving:
                self._record.put(requests[missing[place]], answer)
                answers[missing[place]] = answer
                self._on_progress(Progress(task, len(answers), len(requests)))
        return [answers[index] for index in range(len(requests))]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._backend.close()
        self._record.close()
