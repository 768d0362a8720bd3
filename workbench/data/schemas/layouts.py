"""Files whose records are not their rows: all rows in one object, or a message in each record."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from workbench.data.records import Record
from workbench.data.rows import Problem
from workbench.data.schemas import columns
from workbench.data.schemas.columns import simple
from workbench.data.schemas.messages import is_message

_CONVERSATION_IDS = ("conversationid", "conversation", "chatid", "threadid", "sessionid", "dialogueid", "dialogid")


def unwrapped(records: Iterable[Record | Problem], chosen: columns.Chosen) -> Iterator[Record | Problem]:
    """The rows of a file that is one object: `{"data": [rows]}`, or a table stored column by column."""
    stream = iter(records)
    first = list(itertools.islice(stream, 2))
    only = first[0] if len(first) == 1 else None
    if isinstance(only, Record) and isinstance(only.value, dict) and (rows := _rows_in(only.value, chosen)):
        return (Record(row, f"{only.where}, row {number}") for number, row in enumerate(rows, 1))
    return itertools.chain(first, stream)


def _rows_in(whole: dict[str, Any], chosen: columns.Chosen) -> list[Any]:
    values = list(whole.values())
    if not (columns.is_header(whole, chosen) or columns.is_header(whole, ())):
        lists = [value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)]
        return lists[0] if len(lists) == 1 else []
    if all(isinstance(value, dict) and value and all(map(str.isdigit, value)) for value in values):  # pandas' default
        return [{name: column.get(row) for name, column in whole.items()} for row in values[0]]
    by_column = all(isinstance(value, list) and len(value) == len(values[0]) for value in values)
    if by_column and any(isinstance(cell, str) for cell in values[0]):
        return [dict(zip(whole, cells, strict=True)) for cells in zip(*values, strict=True)]
    return []


def gathered(records: Iterable[Record | Problem]) -> Iterator[Record | Problem]:
    """Where each record is a message, a run of them with the same conversation id is one row."""
    stream = iter(records)
    for first in stream:
        if isinstance(first, Record) and _is_lone_message(first.value):
            yield from _conversations(itertools.chain([first], stream))
        else:
            yield first
            if isinstance(first, Record):
                yield from stream


def _conversations(records: Iterable[Record | Problem]) -> Iterator[Record | Problem]:
    held: list[Record] = []
    for record in records:
        if isinstance(record, Problem):
            yield record
            continue
        if held and _conversation_of(record.value) != _conversation_of(held[0].value):
            yield Record([one.value for one in held], held[0].where)
            held = []
        held.append(record)
    yield Record([one.value for one in held], held[0].where)


def _is_lone_message(value: Any) -> bool:
    return is_message(value) and not {"role", "from"}.isdisjoint(map(simple, value))


def _conversation_of(value: Any) -> list[Any]:
    return [one for key, one in value.items() if simple(key) in _CONVERSATION_IDS] if isinstance(value, dict) else []
