"""Files whose records are not their rows: all rows in one object, or a message in each record."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from workbench.data.records import Notes, Record, notice
from workbench.data.rows import Problem
from workbench.data.schemas import columns
from workbench.data.schemas.cells import as_text
from workbench.data.schemas.keys import ID_KEYS, PARENT_KEYS, Keys, listed, normalize
from workbench.data.schemas.messages import ROLE_KEYS, is_message
from workbench.data.schemas.registry import is_claimed

Records = Iterable[Record | Problem]

_CONVERSATION_IDS = ("conversationid", "conversation", "chatid", "threadid", "sessionid", "dialogueid", "dialogid")


def unwrapped(records: Records, chosen: columns.Chosen) -> Iterator[Record | Problem]:
    """The rows of a file that is one object: `{"data": [rows]}`, or a table stored column by column."""
    stream = iter(records)
    first = list(itertools.islice(stream, 2))
    only = first[0] if len(first) == 1 else None
    rows = _rows_in(only.value, chosen) if isinstance(only, Record) and isinstance(only.value, dict) else []
    if not isinstance(only, Record) or not rows:
        yield from itertools.chain(first, stream)
        return
    if any(value is rows for value in only.value.values()):
        beside = [key for key, value in only.value.items() if value and value is not rows and key != "version"]
        if beside:
            what = f"keys beside the list of rows are not used: {listed(beside)}"
            yield notice("unused keys", only.where, what, "If one of them should be, put it into each row.")
    yield from (Record(row, f"{only.where}, record {number}") for number, row in enumerate(rows, 1))


def _rows_in(whole: dict[str, Any], chosen: columns.Chosen) -> list[Any]:
    values = list(whole.values())
    if not (columns.header_score(whole, chosen) or columns.header_score(whole, ())):
        lists = [value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)]
        return lists[0] if len(lists) == 1 and not is_claimed(whole) else []
    if all(isinstance(value, dict) and value and all(map(str.isdigit, value)) for value in values):  # pandas' default
        return [{name: column.get(row) for name, column in whole.items()} for row in values[0]]
    by_column = all(isinstance(value, list) and len(value) == len(values[0]) for value in values)
    if by_column and any(isinstance(cell, str) for cell in values[0]):
        return [dict(zip(whole, cells, strict=True)) for cells in zip(*values, strict=True)]
    return []


def gathered(records: Records) -> Iterator[Record | Problem]:
    """Where each record is a message, those of one conversation or one tree become one record."""
    stream = iter(records)
    for first in stream:
        if isinstance(first, Record) and _is_lone_message(first.value):
            yield from _conversations(itertools.chain([first], stream))
        else:
            yield first
            if isinstance(first, Record):
                yield from stream


def _is_lone_message(value: Any) -> bool:
    return is_message(value) and not set(ROLE_KEYS[:2]).isdisjoint(map(normalize, value)) and "replies" not in value


def _conversations(records: Records) -> Iterator[Record | Problem]:
    by_conversation: dict[str, list[Record]] = {}
    for record in records:
        if isinstance(record, Problem):
            yield record
            continue
        message = record.value
        identifier = _key(message, _CONVERSATION_IDS)
        if identifier:
            message = {key: value for key, value in message.items() if normalize(key) not in _CONVERSATION_IDS}
        by_conversation.setdefault(identifier, []).append(Record(message, record.where))
    for messages in by_conversation.values():
        if any(_key(message.value, (*PARENT_KEYS, "messagetreeid")) for message in messages):
            yield from _trees(messages)
        else:
            yield Record([message.value for message in messages], messages[0].where)


def _trees(messages: list[Record]) -> Iterator[Record | Problem]:
    """Messages that name their parents, nested as OASST's trees are."""
    nodes: list[dict[str, Any]] = [
        message.value | {"replies": []} if isinstance(message.value, dict) else {} for message in messages
    ]
    by_id = {_key(node, ID_KEYS): node for node in nodes if node}
    roots = []
    for message, node in zip(messages, nodes, strict=True):
        parent = _key(node, PARENT_KEYS)
        if not parent:
            roots.append(Record({"prompt": node} if node else message.value, message.where))
        elif parent in by_id and by_id[parent] is not node:
            by_id[parent]["replies"].append(node)
        else:
            what = f"the message's parent {parent[:40]!r} is not in the file"
            yield Problem("missing parent", message.where, what, "Add the parent, or remove the message.")
    yield from roots


def _key(message: Any, names: tuple[str, ...]) -> str:
    """An id as text. A table that has empty ids may hold the others as 1.0, 2.0 and so on."""
    return as_text(Keys(message, Notes()).take(*names)).removesuffix(".0") if isinstance(message, dict) else ""
