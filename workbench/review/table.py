"""A dataset's rows in SQLite, so that searching them is quick, with the changes that are not yet saved.

The rows are only an index, which is built again when the dataset changes. Edits and scores are keyed by a row's
content rather than its number, so they outlast that.
"""

import json
import re
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from workbench import paths
from workbench.config.review import RowFilter
from workbench.config.source import SourceConfig
from workbench.data import sources
from workbench.data.quality import duplicates
from workbench.data.quality.balance import Balance
from workbench.data.rows import Problem, Row
from workbench.data.sources import library
from workbench.errors import Failure, InputError
from workbench.progress import OnProgress, ignore
from workbench.review.entries import Entry, describe

FORMAT_VERSION = 1
EDITED, DROPPED, BAD = "edited", "dropped", "bad row"

_SCHEMA = f"""
CREATE TABLE about (name TEXT PRIMARY KEY, value TEXT);
CREATE TABLE rows (
    number INTEGER PRIMARY KEY, key TEXT UNIQUE, part TEXT, digest TEXT, prompt TEXT, reply TEXT, length INTEGER,
    label TEXT, tools TEXT, findings TEXT, dropped INTEGER DEFAULT 0
);
CREATE TABLE texts (number INTEGER PRIMARY KEY, text TEXT);
CREATE TABLE originals (number INTEGER PRIMARY KEY, row TEXT, findings TEXT);
CREATE TABLE edits (change INTEGER, key TEXT, row TEXT, PRIMARY KEY (key, change));  -- a row of NULL is a drop
CREATE TABLE scores (digest TEXT PRIMARY KEY, loss REAL, score INTEGER, reason TEXT);
PRAGMA user_version = {FORMAT_VERSION};
"""
_CONDITIONS = {
    "search": "number IN (SELECT number FROM texts WHERE instr(text, :search))",
    "finding": "EXISTS (SELECT 1 FROM json_each(findings) WHERE value = :finding)",
    "tool": "EXISTS (SELECT 1 FROM json_each(tools) WHERE value = :tool)",
    "label": "label = :label",
    "shortest": "length >= :shortest",
    "longest": "length <= :longest",
    "least_loss": "loss >= :least_loss",
    "most_score": "score <= :most_score",
}
_ORDERS = {"row": "number", "length": "length DESC", "loss": "loss DESC", "score": "score NULLS LAST"}
_SCORED_ROWS = "rows LEFT JOIN scores USING (digest)"


class Review:
    """Use it in a `with` block: what is done there is stored whole, or not at all. Call `index` first."""

    def __init__(self, name: str) -> None:
        if not (dataset := library.find(name)):
            raise InputError(name, "is not a kept dataset", "Keep it under a name first: `workbench data import`.")
        self.name, self._dataset = name, dataset
        # Inside the dataset's folder, it is removed with the dataset.
        self._path: Path = paths.home() / "reviews" / name if dataset.sample else dataset.path / ".review.sqlite"

    def __enter__(self) -> Self:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._database = sqlite3.connect(self._path, timeout=30)
            (version,) = self._database.execute("PRAGMA user_version").fetchone()
            if not version:
                self._database.executescript(f"BEGIN; {_SCHEMA} COMMIT;")
        except sqlite3.Error as error:
            raise self._failure(error) from None
        if version > FORMAT_VERSION:
            raise InputError(self._path, f"format version {version} is unknown", "Upgrade Fine-tune Workbench.")
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if not error:
                self._database.commit()
        finally:
            self._database.close()
        if isinstance(error, sqlite3.Error):
            raise self._failure(error) from None

    def index(self, options: SourceConfig, on_progress: OnProgress = ignore) -> None:
        """Read the dataset, unless it is as it was the last time."""
        fingerprint = sources.fingerprint(self.name, options)
        if self._about("fingerprint") == fingerprint:
            return
        for table in ("rows", "texts", "originals"):
            self._run(f"DELETE FROM {table}")
        finder, balance, copies = duplicates.Finder(), Balance(), Counter[str]()
        for number, (part, item) in enumerate(_read(self.name, options, on_progress)):
            row = item if isinstance(item, Row) else Row({"text": f"{item.where}: {item.what}"}, item.where)
            columns = describe(row)
            if isinstance(item, Problem):
                columns["findings"] = [BAD]
            else:
                balance.add(row.content)
                if repeated := finder.add(row.content):
                    columns["findings"].append("duplicate" if repeated.exact else "near duplicate")
            copies[key := f"{part} {columns['digest']}"] += 1
            self._run("INSERT INTO rows (number, key, part) VALUES (?, ?, ?)", number, f"{key} {copies[key]}", part)
            self._run("INSERT INTO originals VALUES (?, ?, ?)", number, _stored(row), json.dumps(columns["findings"]))
            self._show(number, columns)
        self._apply_edits(number for (number,) in self._run("SELECT DISTINCT number FROM edits JOIN rows USING (key)"))
        for name, value in {"fingerprint": fingerprint, "labels": list(balance.labels)}.items():
            self._run("INSERT OR REPLACE INTO about VALUES (?, ?)", name, json.dumps(value))

    def choices(self) -> dict[str, list[str]]:
        """The findings, tools and labels that there are to filter by."""
        listed = {
            name: sorted(
                {value for (values,) in self._run(f"SELECT DISTINCT {name}s FROM rows") for value in json.loads(values)}
            )
            for name in ("finding", "tool")
        }
        return listed | {"label": sorted(self._about("labels") or ())}

    def numbers(self, wanted: RowFilter) -> list[int]:
        """The rows that meet the filter, in its order. Dropped ones are listed only under that finding."""
        values = wanted.to_dict() | {"search": wanted.search.casefold(), "dropped": wanted.finding == DROPPED}
        conditions = [condition for name, condition in _CONDITIONS.items() if values[name] not in (None, "")]
        where = " AND ".join(["dropped = :dropped", *conditions])
        query = f"SELECT number FROM {_SCORED_ROWS} WHERE {where} ORDER BY {_ORDERS[wanted.sort]}, number"
        return [number for (number,) in self._database.execute(query, values)]

    def entry(self, number: int) -> Entry:
        columns = "number, part, prompt, reply, length, findings, loss, score"
        found = self._row(number, f"SELECT {columns} FROM {_SCORED_ROWS} WHERE number = ?")
        return Entry(*found[:5], json.loads(found[5]), *found[6:])  # type: ignore[call-arg]

    def row(self, number: int) -> Row:
        """With its last edit."""
        (original,) = self._row(number, "SELECT row FROM originals WHERE number = ?")
        edits = [row for row in self._edits(number) if row]
        return Row(**json.loads(edits[-1] if edits else original))

    def reason(self, number: int) -> str | None:
        """The judge's, for its score."""
        return self._row(number, f"SELECT reason FROM {_SCORED_ROWS} WHERE number = ?")[0]

    def edit(self, number: int, row: Row) -> None:
        """This also brings a dropped row back."""
        self._change([number], _stored(row))

    def drop(self, numbers: Sequence[int]) -> None:
        self._change(numbers, None)

    def undo(self) -> int:
        """Take back the last edit or drop. Returns how many rows it had changed."""
        if not (change := self._last_change()):
            raise InputError(self.name, "has no change to undo", "Saved changes are in its next version.")
        changed = self._run("SELECT number FROM edits JOIN rows USING (key) WHERE change = ?", change).fetchall()
        self._run("DELETE FROM edits WHERE change = ?", change)
        self._apply_edits(number for (number,) in changed)
        return len(changed)

    def pending(self) -> dict[str, int]:
        """How many rows are edited, dropped or bad. A new version holds neither of the last two."""
        counts = Counter[str]()
        for findings, count in self._run("SELECT findings, count(*) FROM rows GROUP BY findings"):
            counts.update(dict.fromkeys(json.loads(findings), count))
        return {finding: counts[finding] for finding in (EDITED, DROPPED, BAD)}

    def usable_rows(self, numbers: Iterable[int]) -> Iterator[tuple[int, Row]]:
        return ((number, self.row(number)) for number in numbers if BAD not in self.entry(number).findings)

    def set_scores(self, number: int, **scores: Any) -> None:
        """`loss`, or `score` and `reason`. They hold for the row's present content."""
        (digest,) = self._row(number, "SELECT digest FROM rows WHERE number = ?")
        self._run("INSERT OR IGNORE INTO scores (digest) VALUES (?)", digest)
        for column, value in scores.items():
            self._run(f"UPDATE scores SET {column} = ? WHERE digest = ?", value, digest)

    def save(self, name: str | None = None) -> str:
        """Keep the changed rows as a new dataset, with their scores, and return its name. This one is as it was."""
        if not self._last_change():
            raise InputError(self.name, "has no change to save", "Edit or drop a row first.")
        parts: dict[str, list[int]] = {}
        for number, part in self._run("SELECT number, part FROM rows WHERE NOT dropped ORDER BY number"):
            parts.setdefault(part, []).append(number)
        if "train" not in parts:
            raise InputError(self.name, "all of its training rows are dropped", "Undo a drop first.")
        rows = {part: (row for _, row in self.usable_rows(numbers)) for part, numbers in parts.items()}
        origin = self._dataset.origin.removesuffix(", reviewed") + ", reviewed"
        saved = library.add_rows(name or _next_version(self.name), rows, origin).name
        with Review(saved) as version:
            version._database.executemany("INSERT INTO scores VALUES (?, ?, ?, ?)", self._run("SELECT * FROM scores"))
        changed = self._run("SELECT DISTINCT number FROM edits JOIN rows USING (key)").fetchall()
        self._run("DELETE FROM edits")
        self._apply_edits(number for (number,) in changed)
        return saved

    def _change(self, numbers: Sequence[int], row: str | None) -> None:
        change = self._last_change() + 1
        for number in set(numbers):
            (key,) = self._row(number, "SELECT key FROM rows WHERE number = ?")
            self._run("INSERT INTO edits VALUES (?, ?, ?)", change, key, row)
        self._apply_edits(numbers)

    def _apply_edits(self, numbers: Iterable[int]) -> None:
        """Bring the rows' columns in line with their edits."""
        for number in list(numbers):
            edits, columns = self._edits(number), describe(self.row(number))
            if edits:
                columns["findings"] = [*columns["findings"], EDITED] if edits[-1] else [DROPPED]
            else:
                columns["findings"] = json.loads(
                    self._row(number, "SELECT findings FROM originals WHERE number = ?")[0]
                )
            self._show(number, columns)

    def _show(self, number: int, columns: dict[str, Any]) -> None:
        findings = columns["findings"]
        values = columns | {"number": number, "findings": json.dumps(findings), "dropped": DROPPED in findings}
        names = ("digest", "prompt", "reply", "length", "label", "tools", "findings", "dropped")
        self._database.execute(
            f"UPDATE rows SET {', '.join(f'{n} = :{n}' for n in names)} WHERE number = :number", values
        )
        self._run("INSERT OR REPLACE INTO texts VALUES (?, ?)", number, columns["text"])

    def _edits(self, number: int) -> list[str | None]:
        query = "SELECT row FROM edits JOIN rows USING (key) WHERE number = ? ORDER BY change"
        return [row for (row,) in self._run(query, number)]

    def _last_change(self) -> int:
        return self._run("SELECT max(change) FROM edits").fetchone()[0] or 0

    def _about(self, name: str) -> Any:
        found = self._run("SELECT value FROM about WHERE name = ?", name).fetchone()
        return json.loads(found[0]) if found else None

    def _row(self, number: int, query: str) -> Any:
        if not (0 <= number < 2**63 and (found := self._run(query, number).fetchone())):
            raise InputError(self.name, f"has no row {number}", "Give a number from its table.")
        return found

    def _run(self, statement: str, *values: Any) -> sqlite3.Cursor:
        return self._database.execute(statement, values)

    def _failure(self, error: sqlite3.Error) -> Failure:
        fix = "If another job is using it, wait. If the file is damaged, delete it: only unsaved changes are lost."
        return Failure(f"The review of {self.name} in {self._path} can't be used ({error}). {fix}")


def open_review(name: str, options: SourceConfig, on_progress: OnProgress = ignore) -> None:
    """Make the dataset ready for review. This takes a while the first time, and no time after that."""
    with Review(name) as review:
        review.index(options, on_progress)


def _read(name: str, options: SourceConfig, on_progress: OnProgress) -> Iterator[tuple[str, Row | Problem]]:
    for part in sources.parts(name, options):
        items = sources.read_rows(name, options, part, on_progress)
        yield from ((part, item) for item in items if isinstance(item, Row) or item.bad)


def _stored(row: Row) -> str:
    return json.dumps(vars(row))


def _next_version(name: str) -> str:
    stem, version = re.sub(r"-v\d+$", "", name)[:70], 2
    while library.find(f"{stem}-v{version}"):
        version += 1
    return f"{stem}-v{version}"
