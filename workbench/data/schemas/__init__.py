"""Records → canonical rows, whatever shape the records have.

`layouts` finds the records of a file, the files in `shapes/` rewrite other tools' spellings, `columns` says which
column holds what, and `canonical` builds the row.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from workbench.config.source import SourceConfig
from workbench.data.records import BadRow, Notes, Record, excerpt, import_all, notice
from workbench.data.rows import Problem, Row
from workbench.data.schemas import columns, images, layouts
from workbench.data.schemas.canonical import build_row
from workbench.data.schemas.cells import as_text
from workbench.data.schemas.keys import listed
from workbench.data.schemas.markup import remove_markup
from workbench.data.schemas.registry import standardize, without

import_all(f"{__name__}.shapes")

_UNUSED_FIXES = {
    "columns": "If one of them should be, name it with --columns.",
    "message keys": "They are not trained.",
}


def to_rows(
    records: Iterable[Record | Problem], options: SourceConfig, locate: Callable[[str], str]
) -> Iterator[Row | Problem]:
    """The rows of one file, and then what is worth knowing about them, said once. `locate` finds an image's file."""
    reader, tally = _RowReader(columns.Mapping.parse(options.columns), options, locate), _Tally()
    records = layouts.unwrapped(records, reader.mapping.chosen)
    for record in records if any(column for _, column in reader.mapping.chosen) else layouts.gathered(records):
        if isinstance(record, Problem):
            yield record
            continue
        notes = Notes(reader.mapping.ignored)
        rows = list(reader.rows(record, notes))
        yield from rows
        if usable := sum(isinstance(row, Row) for row in rows) if rows else 1:
            tally.add(notes, record.where, usable)
    yield from tally.notices()


class _Tally:
    """The notes on a file's rows: how many rows each one holds for, and the first of them."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, ...]] = Counter()
        self._first_places: dict[tuple[str, ...], str] = {}
        self._unused: dict[str, dict[str, None]] = {noun: {} for noun in _UNUSED_FIXES}

    def add(self, notes: Notes, where: str, rows: int) -> None:
        for noun, names in notes.unused.items():
            self._unused[noun] |= dict.fromkeys(names)
        for note in (*((noun,) for noun in notes.unused), *notes.found):
            self._counts[note] += rows
            self._first_places.setdefault(note, where)

    def notices(self) -> Iterator[Problem]:
        for note, count in self._counts.items():
            where = self._first_places[note]
            if (noun := note[0]) in self._unused:
                note = (f"unused {noun}", f"{noun} not used: {listed(list(self._unused[noun]))}", _UNUSED_FIXES[noun])
            kind, what, fix = note
            yield notice(kind, where, what, fix, count)


@dataclass(frozen=True)
class _RowReader:
    mapping: columns.Mapping
    options: SourceConfig
    locate: Callable[[str], str]

    def rows(self, record: Record, notes: Notes) -> Iterator[Row | Problem]:
        try:
            value = self.mapping.applied_to(_as_object(record.value))
            values = [value] if "text" in dict(self.mapping.chosen) else standardize("record", value, notes)
        except BadRow as bad:
            yield bad.at(record.where)
            return
        for number, value in enumerate(values, 1):
            where = f"{record.where}, entry {number}" if len(values) > 1 else record.where
            try:
                content = self._content(without(value, columns.GROUP, columns.WEIGHT), notes)
                yield Row(content, where, as_text(value.get(columns.GROUP)) or None, _weight(value), _provenance(value))
            except BadRow as bad:
                yield bad.at(where)

    def _content(self, value: dict[str, Any], notes: Notes) -> dict[str, Any]:
        chosen = self.mapping.chosen
        named = any(column for _, column in chosen)
        if named and not self.mapping.names_any(value) and (self.options.is_mix or "messages" in value):
            chosen = ()
            notes.add("mapping not used", "it has none of the columns that --columns names", "Its own are detected.")
        rest, chosen, image_cell = images.set_apart(value, chosen)
        content = build_row(rest, chosen, self.options.data_kind == "prompt", notes)
        remove_markup(content, notes)
        images.attach(content, image_cell, self.locate)
        return content


def _provenance(value: dict[str, Any]) -> dict[str, Any] | None:
    metadata = value.get("metadata")
    return metadata if isinstance(metadata, dict) and metadata.get("model_written") is True else None


def _as_object(value: Any) -> dict[str, Any]:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return {"messages": value}
    if not isinstance(value, dict):
        raise BadRow("not an object", f"the row is not a JSON object: {excerpt(value)}", 'Write it as {"text": …}.')
    return value


def _weight(value: dict[str, Any]) -> float:
    weight = value.get(columns.WEIGHT) or 1.0
    if not isinstance(weight, int | float) or not 0 < weight <= 1e6:
        raise BadRow("bad weight", f"{columns.WEIGHT} is {excerpt(weight)}", "Give a number above 0.")
    return float(weight)
