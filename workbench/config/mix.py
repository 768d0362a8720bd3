"""The options that one source of a mix has for itself. Each is written SOURCE:OPTION=VALUE."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from workbench.errors import InputError

# None of these opens a file or the network, so they need no check in a shared app.
PER_SOURCE = (
    *("columns", "subset", "split", "encoding", "log_project", "log_model", "log_since", "log_until"),
    *("aborted_turns", "failed_calls", "subagents"),
)
_ENTRY = re.compile(rf"(.+?): ?({'|'.join(PER_SOURCE).replace('_', '[_-]')}) ?= ?(.*)", re.DOTALL)


class SourceOption(NamedTuple):
    source: str
    name: str
    value: str

    @classmethod
    def parse(cls, entry: str) -> "SourceOption":
        if not (found := _ENTRY.fullmatch(entry)):
            fix = f"Write it as faq.csv:columns=prompt=Frage. The options are {', '.join(PER_SOURCE)}."
            raise InputError("--source-options", f"{entry!r} is not SOURCE:OPTION=VALUE", fix)
        return cls(found[1].strip(), found[2].replace("-", "_"), found[3].strip())

    def __str__(self) -> str:
        return f"{self.source}:{self.name}={self.value}"

    def is_for(self, source: str) -> bool:
        """The end of a path is enough, which still holds once a run has made the path absolute."""
        named = [part for part in Path(self.source).parts if part not in ("..", "~")]
        return bool(named) and list(Path(source).parts[-len(named) :]) == named


def options_for(source: str, entries: Iterable[str]) -> dict[str, list[str]]:
    """The values that are given for each of a source's options."""
    given: dict[str, list[str]] = {}
    for option in map(SourceOption.parse, entries):
        if option.is_for(source):
            given.setdefault(option.name, []).append(option.value)
    return given


def with_option(entries: Iterable[str], source: str, name: str, value: Any) -> list[str]:
    """The entries, with a new value or list of values for one option of one source."""
    kept = [
        option for option in map(SourceOption.parse, entries) if not (option.is_for(source) and option.name == name)
    ]
    values = value if isinstance(value, list | tuple) else [value]
    return list(map(str, [*kept, *(SourceOption(source, name, str(item)) for item in values)]))


def rechosen(values: Mapping[str, Any], data: list[str], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The changes to a form's settings when other sources are chosen: options stay with the source they were for."""
    before = list(values["data"])
    changes: dict[str, Any] = {"skip_bad_rows": False}
    chosen = [*data, values["val_data"] or ""]
    entries = [entry for entry in values["source_options"] if any(map(SourceOption.parse(entry).is_for, chosen))]
    for name in PER_SOURCE:
        if before and values[name] != defaults[name] and (len(before) == 1 or not set(before) & set(data)):
            changes[name] = defaults[name]
            if before[0] in data and name not in options_for(before[0], entries):
                entries = with_option(entries, before[0], name, values[name])
    weights = dict(zip(before, values["data_weights"], strict=False))
    changes["data_weights"] = [weights.get(source, 1) for source in data] if weights and len(data) > 1 else ()
    return changes | {"source_options": entries}


def columns_of(values: Mapping[str, Any], source: str) -> dict[str, list[str]]:
    """The columns that a form's settings name for each field of one source."""
    mapped: dict[str, list[str]] = {}
    for entry in options_for(source, values["source_options"]).get("columns", values["columns"]):
        field, _, column = entry.partition("=")
        mapped.setdefault(field.strip(), []).append(column.strip())
    return mapped


def with_columns(values: Mapping[str, Any], source: str, field: str, columns: list[str]) -> dict[str, Any]:
    """The changes to a form's settings that map one field of one source."""
    mapped = columns_of(values, source) | {field: columns}
    pairs = sorted(f"{field}={column}" for field, named in mapped.items() for column in named)
    if list(values["data"]) == [source] and "columns" not in options_for(source, values["source_options"]):
        return {"columns": pairs}
    return {"source_options": with_option(values["source_options"], source, "columns", pairs)}
