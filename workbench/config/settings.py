"""Typed, checked groups of settings. Flags, form fields and the saved file all derive from them."""

import dataclasses
import difflib
import inspect
import math
import os
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self, TypedDict, Unpack

from workbench import legacy
from workbench.errors import InputError

_KIND_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


class Facts(TypedDict, total=False):
    """What a declaration may say about a setting. `Setting` explains each."""

    choices: tuple[Any, ...]
    least: float
    above: float
    most: float
    path: bool | Callable[[str], str | None]
    free_text: bool
    cache_key: bool
    sweep: bool
    resume: bool
    adapter_only: bool


def setting(default: Any, help: str, **facts: Unpack[Facts]) -> Any:
    """Declare a field of a `Settings` class.

    Its type is bool, int, float, str or a Literal: alone, with `| None`, or as `tuple[..., ...]`.
    """
    return dataclasses.field(default=default, metadata={"help": help, **facts})


def flag(name: str) -> str:
    """A setting's spelling on the command line."""
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Setting:
    """All that is known about one field. Code that treats some settings specially asks here, and keeps no list."""

    name: str
    group: str  # the title of the class that declares it
    kind: type
    optional: bool
    repeated: bool
    default: Any
    help: str
    choices: tuple[Any, ...] = ()
    least: float | None = None
    above: float | None = None
    most: float | None = None
    # It may name a file or a folder, so a run stores it as absolute. A function finds the path within a longer text.
    path: bool | Callable[[str], str | None] = False
    # It is never opened. A shared app checks every other text as if it were a path.
    free_text: bool = False
    # For the settings of `DataConfig`: it changes the tokens, so each value has a cache of its own. Say False where it
    # doesn't, or where the cache's name already covers its effect, as it covers a chat template's text.
    cache_key: bool = True
    sweep: bool = False  # a sweep may vary it: it changes the result, but not what the validation loss means
    resume: bool = False  # it may change when a run is resumed
    adapter_only: bool = False  # full fine-tuning doesn't read it

    def each(self, value: Any) -> tuple[Any, ...]:
        """A checked value's entries: all those of a repeated setting, and otherwise the value alone, or none."""
        if self.repeated:
            return value
        return () if value is None else (value,)

    def path_in(self, text: str) -> str | None:
        """The part of a value that may name a file or a folder."""
        if callable(self.path):
            return self.path(text)
        return text if self.path else None

    def parse(self, value: Any) -> Any:
        """The checked value, from one that was typed, loaded from JSON or passed by a script."""
        if self.repeated and isinstance(value, list | tuple):
            return tuple(self._parse_entry(entry) for entry in value)
        is_empty = value in (None, "")
        if self.repeated:
            return () if is_empty else (self._parse_entry(value),)
        return None if self.optional and is_empty else self._parse_entry(value)

    def _parse_entry(self, given: Any) -> Any:
        value = _convert(given, self.kind)
        if self.choices and value not in self.choices:
            wanted = "one of " + ", ".join(map(str, self.choices))
        elif value is None:
            wanted = _KIND_NAMES[self.kind]
        elif self.least is not None and value < self.least:
            wanted = f"{self.least:g} or more"
        elif self.above is not None and value <= self.above:
            wanted = f"more than {self.above:g}"
        elif self.most is not None and value > self.most:
            wanted = f"{self.most:.10g} or less"
        else:
            return value
        raise InputError(flag(self.name), f"{given!r} is not allowed", f"Give {wanted}.")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Base of every group. A group with rules across fields extends `__post_init__`."""

    title: ClassVar[str] = ""  # of its section in the help and in a form
    shared_facts: ClassVar[Facts] = {}  # that hold for each setting which this very class declares

    def __post_init__(self) -> None:
        for name, described in describe(type(self)).items():
            object.__setattr__(self, name, described.parse(getattr(self, name)))

    @classmethod
    def from_dict(cls, values: Mapping[str, Any], where: object = "settings") -> Self:
        """From values by name. `where` they come from is named in the message about an unknown one."""
        known, values = describe(cls), legacy.current_keys(values)
        if unknown := [name for name in values if name not in known]:
            close = difflib.get_close_matches(unknown[0], known, n=1)
            fix = f"Did you mean {close[0]!r}?" if close else "Remove it."
            raise InputError(where, f"{unknown[0]!r} is not a setting", fix)
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        """All values, by name."""
        return legacy.OldKeysToo(dataclasses.asdict(self))

    def replace(self, **changes: Any) -> Self:
        """A checked copy with these changes."""
        return self.from_dict({**self.to_dict(), **changes})


_DESCRIBED: dict[type, dict[str, Setting]] = {}


def describe(group: type[Settings]) -> dict[str, Setting]:
    """Each setting of a group, by name."""
    if group not in _DESCRIBED:
        _DESCRIBED[group] = {field.name: _describe_field(group, field) for field in dataclasses.fields(group)}
    return _DESCRIBED[group]


def _describe_field(group: type, field: dataclasses.Field[Any]) -> Setting:
    # Not through the class's `__dict__`, where Python 3.14 no longer keeps annotations.
    owner: Any = next(base for base in group.__mro__ if field.name in inspect.get_annotations(base))
    facts = {**vars(owner).get("shared_facts", {}), **field.metadata}
    kind: Any = field.type
    optional = typing.get_origin(kind) in (typing.Union, types.UnionType)
    repeated = typing.get_origin(kind) is tuple
    if optional or repeated:
        kind = typing.get_args(kind)[0]
    if typing.get_origin(kind) is Literal:
        facts["choices"] = typing.get_args(kind)
        kind = type(facts["choices"][0])
    return Setting(field.name, owner.title, kind, optional, repeated, field.default, **facts)


def _convert(value: Any, kind: type) -> Any:
    """The value as `kind`, or None where that would lose or invent something."""
    if kind is str:
        return os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if kind is bool:
        return {"true": True, "false": False}.get(str(value).lower())
    if isinstance(value, bool):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        return None
    return kind(number)
