"""Records: the plain JSON values that a file holds, before their shape is known. And the limits on them."""

import base64
import importlib
import json
import math
import pkgutil
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from workbench.data.rows import Problem

MAX_ROW = 64 * 2**20  # characters
MAX_DEPTH = 100

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_IMAGE = re.compile(
    rb"(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF....WEBP)|(?P<bmp>BM....\0)"
    rb"|(?P<tiff>II\*\0|MM\0\*)",
    re.DOTALL,
)


@dataclass(frozen=True)
class Record:
    """One value of a file, such as a line of JSON or a row of a table, and its place."""

    value: Any
    where: str


class BadRow(Exception):
    """Why a record can't be used. Whoever knows its place turns it into a `Problem`."""

    def __init__(self, kind: str, what: str, fix: str) -> None:
        super().__init__(what)
        self.kind, self.what, self.fix = kind, what, fix

    def at(self, where: str) -> Problem:
        return Problem(self.kind, where, self.what, self.fix)


@dataclass
class Notes:
    """Collects what is worth knowing about one record, while it becomes a row."""

    ignored: frozenset[str] = frozenset()  # keys that the user wants left out, normalized
    found: dict[tuple[str, str, str], None] = field(default_factory=dict)  # an ordered set
    unused: dict[str, list[str]] = field(default_factory=dict)  # the names of "columns" and of "message keys"

    def add(self, kind: str, what: str, fix: str) -> None:
        self.found[kind, what, fix] = None


def notice(kind: str, where: str, what: str, fix: str, count: int = 1, unit: str = "rows") -> Problem:
    return Problem(kind, where, what, fix, False, count, unit)


@contextmanager
def malformed(kind: str, what: str) -> Iterator[None]:
    """Lets a format's reader assume its format: a field that is missing or of another type makes a bad row."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError, RecursionError) as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else "a field has an unexpected value"
        raise BadRow(kind, f"{what}: {cause}", "Repair or remove it.") from None


def too_large() -> BadRow:
    return BadRow("row too large", f"the row is larger than the limit of {MAX_ROW >> 20} MiB", "Split it.")


def too_deep() -> BadRow:
    return BadRow("nested too deeply", f"the row is nested more than {MAX_DEPTH} levels deep", "Flatten it.")


def record(value: Any, where: str, drop_nulls: bool = False) -> Record | Problem:
    try:
        return Record(plain(value, drop_nulls), where)
    except BadRow as bad:
        return bad.at(where)


def plain(value: Any, drop_nulls: bool = False, depth: int = 0) -> Any:
    """The value as strict JSON can hold it, and as a tokenizer can take it. `drop_nulls` spares the columns."""
    if isinstance(value, str):
        if len(value) > MAX_ROW:
            raise too_large()
        # JavaScript programs cut strings in the middle of an emoji, and log the half.
        return value if value.isascii() else _LONE_SURROGATE.sub("\ufffd", value)
    if depth > MAX_DEPTH:
        raise too_deep()
    if isinstance(value, dict):
        return {
            plain(str(key)): plain(item, drop_nulls, depth + 1)
            for key, item in value.items()
            if item is not None or not (drop_nulls and depth)
        }
    if isinstance(value, list | tuple):
        return [plain(item, drop_nulls, depth + 1) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None  # pandas writes NaN for a missing value
    if isinstance(value, bytes):
        try:
            return plain(data_url(value) if image_format(value) else value.decode())
        except UnicodeDecodeError:
            return None
    return value if value is None or isinstance(value, int) else str(value)


def image_format(data: bytes) -> str | None:
    return found.lastgroup if (found := _IMAGE.match(data)) else None


def data_url(image: bytes) -> str:
    return f"data:image/{image_format(image) or 'png'};base64,{base64.b64encode(image).decode()}"


def parse_json(text: str) -> Any:
    """JSON that lies inside a string. Raises ValueError if there is none."""
    try:
        return plain(json.loads(text, strict=False))
    except RecursionError:
        raise too_deep() from None


def excerpt(value: Any, length: int = 40) -> str:
    """A value, short enough for a message and with its control characters escaped."""
    text = repr(value[: length + 1] if isinstance(value, str) else value)
    return text if len(text) <= length else text[:length] + "…"


def import_all(package: str) -> None:
    """Import every module of a package, so that each can register itself."""
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        importlib.import_module(f"{package}.{module.name}")
