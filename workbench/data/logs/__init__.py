"""Coding agents' logs. Each file in `formats/` reads one agent's, and `to_rows` turns what it finds into rows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from workbench.data.logs.log import FORMATS, Format, Log
from workbench.data.logs.unread import refuse_unread
from workbench.data.records import BadRow, Record, import_all, malformed
from workbench.data.rows import Problem

import_all(f"{__name__}.formats")


@dataclass(frozen=True)
class Found:
    log: Log
    where: str


def format_of(first_records: Iterable[Record | Problem], name: str) -> type[Format] | None:
    """The format of a file that starts so, if it is a log. One that we know but don't read raises `InputError`."""
    events = [record.value for record in first_records if isinstance(record, Record) and isinstance(record.value, dict)]
    refuse_unread(events, name)
    return next((form for event in events for form in FORMATS if form.recognizes(event)), None)


def read_logs(records: Iterable[Record | Problem], name: str, form: type[Format]) -> Iterator[Found | Problem]:
    """The logs of one file, and a problem for each record that can't be read."""
    reader = form()
    for record in records:
        problem = record if isinstance(record, Problem) else _add(reader, record)
        if problem:
            yield problem
        if form.one_record:
            yield from [] if problem else _found(reader, record.where)
            reader = form()
    if not form.one_record:
        yield from _found(reader, name)


def _add(reader: Format, record: Record) -> Problem | None:
    try:
        with malformed("bad log entry", f"this is not what {reader.agent} logs"):
            reader.add(record.value)
    except BadRow as bad:
        return bad.at(record.where)
    return None


def _found(reader: Format, where: str) -> Iterator[Found]:
    reader.name = where
    for log in reader.logs() or [Log()]:
        log.agent, log.as_sent = reader.agent, reader.as_sent
        yield Found(log, where)
