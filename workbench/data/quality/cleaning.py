"""Rows as the cleaning options leave them: bad rows stop or are skipped, secrets are redacted, duplicates go."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from workbench.config.data import DataConfig
from workbench.data import sources
from workbench.data.quality import duplicates, secrets
from workbench.data.records import notice
from workbench.data.rows import Problem, Row
from workbench.data.sources import library
from workbench.errors import InputError
from workbench.progress import OnProgress, ignore

OnProblem = Callable[[Problem], None]
Part = tuple[str, str]  # a source, and "train", "validation" or "test"

REDACTED, DUPLICATE = "redacted", "duplicate left out"  # kinds of notice
_LOOK_AHEAD = 2_000_000  # characters that are searched for accounts' names before the first row is redacted


def check(problems: Iterable[Problem], config: DataConfig) -> None:
    """Stop at the first bad row, unless bad rows are skipped."""
    bad = next((problem for problem in problems if problem.bad), None)
    if bad and not config.skip_bad_rows:
        raise InputError(bad.where, bad.what, f"{bad.fix} To leave bad rows out, add --skip-bad-rows.")


def read(config: DataConfig, part: Part, on_progress: OnProgress = ignore) -> Iterator[Row | Problem]:
    """A part's rows, redacted if so chosen, and the problems that don't stop the reading."""
    items = sources.read_rows(part[0], config, part[1], on_progress)
    for item in _redacted(items, part[0]) if config.redact else items:
        if isinstance(item, Problem):
            check([item], config)
        yield item


def _redacted(items: Iterator[Row | Problem], source: str) -> Iterator[Row | Problem]:
    scanner, ahead, size = secrets.Scanner(), [], 0
    while size < _LOOK_AHEAD and (item := next(items, None)):
        ahead.append(item)
        size += len(repr(item))
        if isinstance(item, Row):
            scanner.learn(item.content)
    counts: Counter[str] = Counter()
    for item in itertools.chain(ahead, items):
        if isinstance(item, Row):
            content, found = scanner.redact(item.content)
            item = replace(item, content=content)
            counts += found
        yield item
    if counts:
        what = "replaced " + ", ".join(f"{kind}: {count:,}" for kind, count in counts.most_common())
        yield notice(REDACTED, source, what, "A scan can miss some, so read the rows too.", counts.total(), "secrets")


class Deduplicator:
    """Finds the duplicates among rows, and says which of them `--dedupe` leaves out."""

    def __init__(self, config: DataConfig) -> None:
        self._mode, self._finder = config.dedupe, duplicates.Finder()
        self._places: list[str] = []

    def add(self, row: Row) -> tuple[duplicates.Duplicate | None, Problem | None]:
        """What the row repeats, if anything; and if it is left out for that, the notice."""
        found = self._finder.add(row.content)
        if self._mode == "off":
            return found, None
        self._places.append(row.where)
        if not found or (self._mode == "exact" and not found.exact):
            return found, None
        what = f"it {'repeats' if found.exact else 'nearly repeats'} {self._places[found.of]}, and is left out"
        return found, notice(DUPLICATE, row.where, what, "Keep it with --dedupe off.")


def gives_nothing(source: str, first: Problem | None) -> InputError:
    """The refusal of a source that would drop out unseen. `first` is the first thing that went wrong in it."""
    cause = f" (first, {first.where}: {first.what})" if first else ""
    fix = f"{first.fix} Or leave this source out." if first else "Leave this source out."
    return InputError(source, f"none of its rows can be used{cause}", fix)


def clean_rows(config: DataConfig, part: str, on_problem: OnProblem, on_progress: OnProgress = ignore) -> Iterator[Row]:
    """The rows that the options keep, for use outside a run. Each one that they don't keep is reported."""
    deduplicator = Deduplicator(config)
    for problem in unmatched_options(config) if part == "train" else ():
        on_problem(problem)
    for source, weight in zip(config.data, config.data_weights or itertools.repeat(1.0), strict=False):
        if part != "train" and part not in sources.parts(source, config):
            continue
        usable, first_bad = False, None
        for item in read(config, (source, part), on_progress):
            if isinstance(item, Problem):
                first_bad = first_bad or (item if item.bad else None)
                on_problem(item)
                continue
            usable = True
            if config.dedupe != "off" and (left_out := deduplicator.add(item)[1]):
                on_problem(left_out)
                continue
            if opening := opening_reply(item):
                on_problem(opening)
            yield replace(item, weight=item.weight * weight) if part == "train" else item
        if not usable and part == "train":
            raise gives_nothing(source, first_bad)


def opening_reply(row: Row) -> Problem | None:
    """The notice for a conversation whose first reply answers nothing, which is a sign of a lost message."""
    messages = row.content.get("messages", [])
    first = next((message for message in messages if message["role"] != "system"), None)
    if not first or first["role"] != "assistant" or first.get("weight") == 0:
        return None
    fate = "which is not trained" if first is messages[0] else "which is trained on the system prompt alone"
    return notice("reply without a prompt", row.where, f"it opens with a reply, {fate}", "Put a message first.")


def unmatched_options(config: DataConfig) -> list[Problem]:
    """A notice for each source that `--source-options` names and the data lacks."""
    names = config.unmatched_source_names([*config.data, config.val_data or ""])
    fix = "Name a source as it is given, or by its file's name."
    return [
        notice("options not used", "--source-options", f"{name!r} is not among the sources", fix, unit="sources")
        for name in names
    ]


def keep(
    config: DataConfig, name: str | None, replace: bool = False, on_progress: OnProgress = ignore
) -> tuple[str, list[Problem]]:
    """Keep the rows of every part, with a mix's weights, as a dataset. Returns its name, and the problems met."""
    problems: list[Problem] = []
    parts = dict.fromkeys(part for source in config.data for part in sources.parts(source, config)) or ["train"]
    rows = {part: clean_rows(config, part, problems.append, on_progress) for part in parts}
    origin = ", ".join(Path(source).name if Path(source).expanduser().exists() else source for source in config.data)
    return library.add_rows(name or library.free_name(Path(config.data[0]).stem), rows, origin, replace).name, problems
