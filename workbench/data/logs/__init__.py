"""Coding agents' logs. Each file in `formats/` reads one agent's, and `to_rows` turns what it finds into rows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from workbench.data.logs.log import FORMATS, Format, Log
from workbench.data.records import BadRow, Record, import_all
from workbench.data.rows import Problem

import_all(f"{__name__}.formats")


@dataclass(frozen=True)
class Found:
    log: Log
    where: str


def format_of(first_records: Iterable[Record | Problem]) -> type[Format] | None:
    events = (record.value for record in first_records if isinstance(record, Record) and isinstance(record.value, dict))
    return next((form for event in events for form in FORMATS if form.recognizes(event)), None)


def read_logs(records: Iterable[Record | Problem], name: str, form: type[Format]) -> Iterator[Found | Problem]:
    reader = form()
    for record in records:
        problem = record if isinstance(record, Problem) else _add(reader, record)
        if problem:
            yield problem
        if form.one_record:
            yield from (Found(log, record.where) for log in ([] if problem else reader.logs()))
            reader = form()
    if not form.one_record:
        yield from (Found(log, name) for log in reader.logs() or [Log()])


def _add(reader: Format, record: Record) -> Problem | None:
    try:
        reader.add(record.value)
    except BadRow as bad:
        return bad.at(record.where)
    except (LookupError, TypeError, AttributeError, ValueError) as error:  # any field may be missing or of another type
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else "a field has an unexpected type"
        return Problem(
            "bad log entry", record.where, f"this is not what {reader.agent} logs: {cause}", "Repair or remove it."
        )
    return None
