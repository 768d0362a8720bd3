"""Coding agents' logs. A format is a class that follows `log.Format`, listed here."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from workbench.data.logs.claude_code import ClaudeCode
from workbench.data.logs.codex import Codex
from workbench.data.logs.log import Format, Log
from workbench.data.logs.openhands import OpenHands, OpenHandsResult
from workbench.data.logs.pi import Pi
from workbench.data.logs.trajectories import Atif, SweAgent
from workbench.data.records import BadRow, Record
from workbench.data.rows import Problem

FORMATS: tuple[type[Format], ...] = (ClaudeCode, Codex, Pi, OpenHands, OpenHandsResult, Atif, SweAgent)


@dataclass(frozen=True)
class Found:
    log: Log
    where: str


def format_of(first_records: Iterable[Record | Problem]) -> type[Format] | None:
    events = (one.value for one in first_records if isinstance(one, Record) and isinstance(one.value, dict))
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
