"""Other tools' spellings of a record, message, part or tool definition. Each file in `shapes/` registers its own."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, Literal

from workbench.data.records import Notes, malformed

Level = Literal["record", "message", "part", "tool"]
Object = dict[str, Any]
Rewrite = Callable[[Object, Notes], list[Object] | None]

_REWRITES: dict[Level, dict[str, list[Rewrite]]] = defaultdict(lambda: defaultdict(list))


def rewrites(level: Level, *keys: str) -> Callable[[Rewrite], Rewrite]:
    """Register a function for the objects of a level that have one of the keys.

    It returns the objects that take the given one's place, in the standard spelling, or None if that is not of its
    shape after all. Keys that it passes on unused are reported.
    """

    def register(rewrite: Rewrite) -> Rewrite:
        for key in keys:
            _REWRITES[level][key].append(rewrite)
        return rewrite

    return register


def standardize(level: Level, value: Any, notes: Notes) -> list[Any]:
    """The value as the first shape that knows it rewrites it, or else as it is."""
    registered = _REWRITES[level]
    for key in value if isinstance(value, dict) else ():
        for rewrite in registered.get(key, ()):
            if value[key] is not None and (rewritten := _tried(rewrite, value, notes)) is not None:
                return rewritten
    return [value]


def is_claimed(record: Object) -> bool:
    """Whether a shape knows one of the record's keys."""
    return not record.keys().isdisjoint(_REWRITES["record"])


def _tried(rewrite: Rewrite, value: Object, notes: Notes) -> list[Object] | None:
    with malformed("bad shape", f"it is not a whole {rewrite.__name__}"):
        return rewrite(value, notes)


def without(value: Object, *keys: str) -> Object:
    return {key: item for key, item in value.items() if key not in keys}
