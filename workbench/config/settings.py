"""Typed, checked groups of settings. Flags, form fields and the saved file all derive from them."""

import dataclasses
import difflib
import math
import os
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from workbench import legacy
from workbench.errors import InputError

_KIND_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def setting(
    default: Any, help: str, *, least: float | None = None, above: float | None = None, most: float | None = None
) -> Any:
    """Declare a field of a `Settings` class. Its type is bool, int, float, str or a Literal, alone, optional or as
    `tuple[..., ...]`."""
    return dataclasses.field(default=default, metadata={"help": help, "least": least, "above": above, "most": most})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Setting:
    """All that a flag or a form field needs to know about one field."""

    name: str
    group: str  # the title of the class that declares it
    kind: type
    choices: tuple[Any, ...]
    optional: bool
    repeated: bool
    default: Any
    help: str
    least: float | None
    above: float | None
    most: float | None

    def parse(self, value: Any) -> Any:
        """The checked value, from one that was typed, loaded from JSON or passed by a script."""
        if self.repeated:
            values = value if isinstance(value, list | tuple) else [] if value in (None, "") else [value]
            return tuple(self._parse_one(one) for one in values)
        return None if self.optional and value in (None, "") else self._parse_one(value)

    def _parse_one(self, given: Any) -> Any:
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

    title: typing.ClassVar[str] = ""

    def __post_init__(self) -> None:
        for name, one in describe(type(self)).items():
            object.__setattr__(self, name, one.parse(getattr(self, name)))

    @classmethod
    def from_dict(cls, values: Mapping[str, Any], where: object = "settings") -> Self:
        known, values = describe(cls), legacy.current_keys(values)
        for name in values.keys() - known.keys():
            close = difflib.get_close_matches(name, known, n=1)
            raise InputError(
                where, f"{name!r} is not a setting", f"Did you mean {close[0]!r}?" if close else "Remove it."
            )
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        return legacy.OldKeysToo(dataclasses.asdict(self))

    def replace(self, **changes: Any) -> Self:
        return self.from_dict({**self.to_dict(), **changes})


_DESCRIBED: dict[type, dict[str, Setting]] = {}


def describe(group: type[Settings]) -> dict[str, Setting]:
    if group not in _DESCRIBED:
        _DESCRIBED[group] = _describe(group)
    return _DESCRIBED[group]


def _describe(group: type[Settings]) -> dict[str, Setting]:
    described = {}
    for field in dataclasses.fields(group):
        hint: Any = field.type
        optional = typing.get_origin(hint) in (typing.Union, types.UnionType)
        repeated = typing.get_origin(hint) is tuple
        if optional or repeated:
            hint = typing.get_args(hint)[0]
        choices = typing.get_args(hint) if typing.get_origin(hint) is Literal else ()
        owner = next(base for base in group.__mro__ if field.name in vars(base).get("__annotations__", {}))
        kind = type(choices[0]) if choices else hint
        title = typing.cast(type[Settings], owner).title
        described[field.name] = Setting(
            field.name, title, kind, choices, optional, repeated, field.default, **field.metadata
        )
    return described


def _convert(value: Any, kind: type) -> Any:
    """The value as `kind`, or None where that would lose or invent something."""
    if kind is str:
        return os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if kind is bool or isinstance(value, bool):
        return {"true": True, "false": False}.get(str(value).lower()) if kind is bool else None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        return None
    return kind(number)
