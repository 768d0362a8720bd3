"""Which column holds what."""

import functools
import re
import unicodedata
from collections.abc import Iterable

from workbench.data.records import BadRow, excerpt
from workbench.errors import InputError

GROUP = "_group"  # in a stored set, the log that a row came from
RESERVED = ("messages", "text", "prompt", "chosen", "rejected", "tools")  # these keys tell a canonical row's shape

FIELDS = {
    "prompt": "prompt prompts instruction instructions question questions query problem user human q",
    "response": "response responses completion answer answers output outputs reply assistant solution target targets a",
    "messages": "messages conversations conversation chat dialog dialogue turns contents",
    "context": "input inputs context",
    "reasoning": "reasoning reasoning_content thinking",
    "system": "system system_prompt system_message system_instruction",
    "history": "history",
    "tools": "tools functions",
    "images": "",  # found by what it holds
    "text": "text document",
    "chosen": "chosen preferred_output chosen_response response_chosen preferred",
    "rejected": "rejected non_preferred_output rejected_response response_rejected dispreferred",
}
_IMAGE_COLUMNS = "images image images image img file_name file_names image_path image_paths image_url image_urls"
_CAPTION_COLUMNS = "caption text label description"
_ASKING = ("system", "history", "prompt", "context", "tools")
# In order of precedence: the fields that a shape needs, and those that it may have.
_SHAPES = (
    (("chosen", "rejected"), (*_ASKING, "messages")),
    (("messages",), ("system", "tools")),
    (("prompt", "response"), (*_ASKING, "reasoning")),
    (("prompt",), _ASKING),
    (("text",), ()),
)
_MAP_THEM = "Say what they hold with --columns prompt=COLUMN --columns response=COLUMN, or --columns text=COLUMN."

Chosen = tuple[tuple[str, str], ...]  # fields, and the columns that the user named for them


@functools.lru_cache(maxsize=1024)
def simple(name: str) -> str:
    """A name without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


_FIELD_OF = {simple(alias): field for field, aliases in FIELDS.items() for alias in aliases.split()}
_IMAGES, _CAPTIONS = (list(map(simple, names.split())) for names in (_IMAGE_COLUMNS, _CAPTION_COLUMNS))


def parse_mapping(entries: Iterable[str]) -> Chosen:
    chosen = {}
    for entry in entries:
        for pair in re.split(r",(?=\s*\w+\s*=)", entry):
            field, equals, column = pair.partition("=")
            name = "images" if simple(field) in _IMAGES else _FIELD_OF.get(simple(field))
            if not equals or not name:
                raise InputError("--columns", f"{pair!r} is not FIELD=COLUMN", f"The fields are {', '.join(FIELDS)}.")
            chosen[name] = column.strip()
    return tuple(chosen.items())


def is_header(names: Iterable[str], chosen: Chosen) -> bool:
    known = {simple(name) for name in names if len(name) < 200}
    if named := {simple(column) for _, column in chosen if column}:
        return named <= known
    fields = {_FIELD_OF.get(name) for name in known}
    asks = bool(fields & {"prompt", "context"}) or (len(known) > 1 and not known.isdisjoint(_IMAGES))
    return asks or {"role", "content"} <= known or any(fields.issuperset(needed) for needed, _ in _SHAPES)


@functools.lru_cache(maxsize=256)
def assign(names: tuple[str, ...], chosen: Chosen, with_response: bool = True) -> dict[str, str]:
    """The column of each field that the row's shape uses."""
    named = {field: _find(column, names) for field, column in chosen if column}
    rivals: dict[str, list[str]] = {}
    for name in names:
        field = _FIELD_OF.get(simple(name))
        if field and field not in dict(chosen) and name not in named.values():
            rivals.setdefault(field, []).append(name)
    rivals |= {field: [name] for field, name in named.items()}
    if "prompt" not in rivals and "context" in rivals and "context" not in named:
        _promote_input(rivals)
    if not with_response and "prompt" in rivals:
        rivals.pop("response", None)
        named.pop("response", None)
    for needed, optional in _SHAPES:
        used = [field for field in (*needed, *optional) if field in rivals]
        if rivals.keys() >= set(needed) and named.keys() <= set(used):
            if needed == ("prompt",) and with_response and not named:
                _check_only_asks(rivals, names)
            for field in used:
                if len(rivals[field]) > 1:
                    what = f"the {field} could be any of the columns {_listed(rivals[field])}"
                    raise BadRow("ambiguous columns", what, f"Choose one, as in --columns {field}={rivals[field][0]}.")
            return {field: rivals[field][0] for field in used}
    raise BadRow("unknown columns", f"the columns ({_listed(names) or 'none'}) match no known shape", _MAP_THEM)


def answer_column(names: tuple[str, ...], chosen: Chosen) -> str | None:
    """The column that a prompt's replies are checked against."""
    if column := dict(chosen).get("response"):
        return _find(column, names)
    return next((name for name in names if _FIELD_OF.get(simple(name)) == "response"), None)


@functools.lru_cache(maxsize=256)
def image_columns(names: tuple[str, ...], chosen: Chosen) -> list[str]:
    """The columns whose names suggest images, the likeliest first."""
    if (column := dict(chosen).get("images")) is not None:
        return [_find(column, names)] if column else []
    free = [name for name in names if simple(name) not in {simple(column) for _, column in chosen}]
    return [name for alias in _IMAGES for name in free if simple(name) == alias]


def caption_column(names: tuple[str, ...], chosen: Chosen) -> str | None:
    """Where nothing is asked about an image, the column that holds the reply to it."""
    asked = {_FIELD_OF.get(simple(name)) for name in names} | {field for field, column in chosen if column}
    if not asked.isdisjoint(("messages", "prompt", "context", "chosen")):
        return None
    captions = (name for alias in _CAPTIONS for name in names if simple(name) == alias)
    return answer_column(names, chosen) or next(captions, None)


def _promote_input(rivals: dict[str, list[str]]) -> None:
    """Beside an instruction, `input` is what it works on. Alone, it is the prompt."""
    if inputs := [name for name in rivals["context"] if simple(name) != "context"]:
        rivals["prompt"] = inputs
        rivals["context"] = [name for name in rivals["context"] if name not in inputs]
        if not rivals["context"]:
            del rivals["context"]


def _check_only_asks(rivals: dict[str, list[str]], names: tuple[str, ...]) -> None:
    """Only a column called `prompt` makes a row of prompts. Beside any other, an answer is missing or unrecognized."""
    if simple(rivals["prompt"][0]) != "prompt" or rivals.keys() & {"text", "chosen", "rejected"}:
        raise BadRow(
            "unknown columns", f"none of the columns ({_listed(names)}) is known to hold the answer", _MAP_THEM
        )


def _find(column: str, names: tuple[str, ...]) -> str:
    if column in names:
        return column
    for name in names:
        if simple(name) == simple(column):
            return name
    raise BadRow("unknown columns", f"there is no column {column!r}", f"Give --columns one of {_listed(names)}.")


def _listed(names: Iterable[str]) -> str:
    shown = [excerpt(name) for name in names]
    return ", ".join(shown[:20]) + (", …" if len(shown) > 20 else "")
