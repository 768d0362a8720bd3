"""Names from earlier releases. Scripts may still use them and stored files still hold them, but no help shows them.

The rest of the code uses only the current names, and calls this module where a name enters or leaves the program.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

# Current name → released name, for arguments, attributes, settings and keys.
OLD_NAMES = {
    "fetch_images": "fetch_pictures",
    "image_side": "picture_side",
    "image_tokens": "picture_tokens",
    "images": "pictures",
    "metrics": "figures",
    "quantization": "quantisation",
    "reduce_memory": "economise",
    "sample_image": "sample_picture",
}
_CURRENT_NAMES = {old: current for current, old in OLD_NAMES.items()}

# Released → current, for flags and for the commands of the terminal's chat.
FLAGS = {
    "--fetch-pictures": "--fetch-images",
    "--no-fetch-pictures": "--no-fetch-images",
    "--picture": "--image",
    "--sample-picture": "--sample-image",
}
CHAT_COMMANDS = {"/picture": "/image"}

# Stored values, which can't change without stranding the runs that hold them.
CACHED_IMAGES, CACHED_IMAGE_VERSIONS = "pictures.jsonl", "picture_files.json"
EXTRACTED_IMAGES = "pictures"  # the folder in WORKBENCH_HOME
IMAGE_INPUT_CLASS = "Picture"  # hashed into a dataset's fingerprint


def current_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    """What was read from a file or passed by a script, under the current names."""
    return {_CURRENT_NAMES.get(name, name): value for name, value in values.items()}


def stored_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    """What is about to be written to a file, under the names that its format was released with."""
    return {OLD_NAMES.get(name, name): value for name, value in values.items()}


def both_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    """What `--json` prints: each value under its current name, and under its old one if it has one."""
    return {**values, **stored_keys(values)}


class OldKeysToo(dict[str, Any]):
    """A dict that lists the current names, and answers to the old ones as well."""

    def __missing__(self, name: str) -> Any:
        if name not in _CURRENT_NAMES:
            raise KeyError(name)
        return self[_CURRENT_NAMES[name]]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or super().__contains__(_CURRENT_NAMES.get(str(name)))

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401  (this is `get`)


def current_flags(words: Sequence[str]) -> list[str]:
    """A command line with the current flags. What follows a bare `--` is not ours to change."""
    end = words.index("--") if "--" in words else len(words)
    parts = [word.partition("=") for word in words[:end]]
    return [FLAGS.get(flag, flag) + equals + value for flag, equals, value in parts] + list(words[end:])


def old_arguments(function: T) -> T:
    """Decorate a function, so that it takes its keyword arguments under their old names too."""
    call: Callable[..., Any] = function  # type: ignore[assignment]
    parameters = inspect.signature(call).parameters
    renamed = {old: current for old, current in _CURRENT_NAMES.items() if current in parameters}

    @functools.wraps(call)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        return call(*arguments, **{renamed.get(name, name): value for name, value in keywords.items()})

    return wrapper  # type: ignore[return-value]


def old_fields(dataclass: type[T]) -> type[T]:
    """Decorate a dataclass, so that its fields can be given, read and set under their old names too."""
    for name in inspect.signature(dataclass).parameters.keys() & OLD_NAMES.keys():
        setattr(dataclass, OLD_NAMES[name], _Alias(name))
    dataclass.__init__ = old_arguments(dataclass.__init__)  # type: ignore[method-assign]
    return dataclass


def old_methods(cls: type[T]) -> type[T]:
    """Decorate a class, so that its methods can be called under their old names too."""
    for name in vars(cls).keys() & OLD_NAMES.keys():
        setattr(cls, OLD_NAMES[name], _Alias(name))
    return cls


def old_attribute(current: str, old: str) -> Callable[[type[T]], type[T]]:
    """Decorate a class, so that an attribute can be read, set, and overridden in a subclass, under its old name too."""

    def move_override(subclass: type, **keywords: Any) -> None:
        if old in vars(subclass):
            setattr(subclass, current, vars(subclass)[old])
            delattr(subclass, old)

    def decorate(base: Any) -> type[T]:
        setattr(base, old, _Alias(current))
        base.__init_subclass__ = classmethod(move_override)
        return base

    return decorate


class _Alias:
    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> Any:
        return getattr(owner if instance is None else instance, self._name)

    def __set__(self, instance: object, value: Any) -> None:
        setattr(instance, self._name, value)
