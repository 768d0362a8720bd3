"""Which column holds what."""

import functools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from workbench.data.records import BadRow
from workbench.data.schemas.cells import decoded
from workbench.data.schemas.keys import listed, normalize
from workbench.errors import InputError

GROUP = "_group"  # in a stored dataset, the log that a row came from
WEIGHT = "_weight"  # and how often an epoch holds the row
TEMPLATE_KWARGS = "chat_template_kwargs"
RESERVED = ("messages", "text", "prompt", "chosen", "rejected", "tools")  # these keys tell a canonical row's kind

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
    "label": "label kto_tag",
    "chosen": "chosen preferred_output preferred chosen_response response_chosen chosen_messages chosen_conversation"
    " chosen_answer chosen_completion",
    "rejected": "rejected non_preferred_output dispreferred rejected_response response_rejected rejected_messages"
    " rejected_conversation rejected_answer rejected_completion",
}
_FIELD_OF = {normalize(alias): field for field, aliases in FIELDS.items() for alias in aliases.split()}


def _names(aliases: str) -> list[str]:
    return [normalize(alias) for alias in aliases.split()]


# These count only where no column in FIELDS does their job. Each list starts with its likeliest name.
_OTHER_RESPONSES = _names("ideal ideal_answer ideal_response expected_output expected_answer")
_CLASSES = _names("label_text label_name label labels intent category class sentiment emotion target")
_CLASSIFIED = _names("sentence utterance review tweet comment message sms content body")
_IMAGES = _names("images image pictures picture img file_name file_names image_path image_paths image_url image_urls")
_CAPTIONS = _names("caption text label description")

_ASKING = ("system", "history", "prompt", "context", "tools")
# In order of precedence: the fields that a kind of row needs, and those that it may have.
_LAYOUTS = (
    (("chosen", "rejected"), (*_ASKING, "messages")),
    (("messages", "rejected"), ("system", "tools")),
    (("prompt", "response", "rejected"), _ASKING),
    (("messages",), ("system", "tools", "label")),
    (("prompt", "response"), (*_ASKING, "reasoning", "label")),
    (("prompt",), _ASKING),
    (("text",), ()),
)
MAP_THEM = "Say what they hold with --columns prompt=COLUMN --columns response=COLUMN, or --columns text=COLUMN."

Chosen = tuple[tuple[str, str], ...]  # fields, and the columns that the user named for them; "" turns a field off


@dataclass(frozen=True)
class Mapping:
    """What `--columns` says."""

    chosen: Chosen = ()
    ignored: frozenset[str] = frozenset()  # normalized names

    @classmethod
    def parse(cls, entries: Iterable[str]) -> "Mapping":
        chosen, ignored = {}, set()
        for pair in (pair for entry in entries for pair in re.split(r",(?=\s*\w+\s*=)", entry)):
            name, equals, column = pair.partition("=")
            field = "images" if normalize(name) in _IMAGES else _FIELD_OF.get(normalize(name))
            if equals and normalize(name) == "ignore":
                ignored.add(normalize(column))
            elif equals and field:
                chosen[field] = column.strip()
            else:
                fix = f"The fields are {', '.join(FIELDS)} and ignore."
                raise InputError("--columns", f"{pair!r} is not FIELD=COLUMN", fix)
        return cls(tuple(chosen.items()), frozenset(ignored))

    def applied_to(self, record: dict[str, Any]) -> dict[str, Any]:
        """The record without its ignored columns, and with a column for each nested value that is named."""
        nested = [column for _, column in self.chosen if "." in column and column not in record]
        if not nested and not self.ignored:
            return record
        leaves = dict(dotted(record)) if nested else {}
        found = {column: leaves[column] for column in nested if column in leaves}
        opened = {column.partition(".")[0] for column in found}
        kept = {name: cell for name, cell in record.items() if name not in opened}
        for name, cell in leaves.items():  # the rest of an opened column is there to be reported
            beside = name.partition(".")[0] in opened and not isinstance(cell, dict | list)
            if beside and not any(name.startswith(column + ".") for column in found):
                kept[name] = cell
        return {name: cell for name, cell in (kept | found).items() if normalize(name) not in self.ignored}

    def names_any(self, columns: Iterable[str]) -> bool:
        return not {normalize(column) for _, column in self.chosen if column}.isdisjoint(map(normalize, columns))


def dotted(value: Any, prefix: str = "", depth: int = 4) -> Iterator[tuple[str, Any]]:
    """Every nested value under a name such as `translation.en` or `choices.0.text`."""
    value = decoded(value)
    if isinstance(value, dict | list) and depth:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value[:10]):
            yield f"{prefix}{key}", item
            yield from dotted(item, f"{prefix}{key}.", depth - 1)


def header_score(names: Iterable[str], chosen: Chosen) -> int:
    """0 if these names can't be a header that we know. Else the more we know of them, the higher."""
    given = {normalize(name) for name in names if len(name) < 200}
    if named := [column for _, column in chosen if column]:
        found = all(normalize(column) in given or normalize(column.partition(".")[0]) in given for column in named)
        return len(named) if found else 0
    fields = {_FIELD_OF[name] for name in given if name in _FIELD_OF}
    asks = bool(fields & {"prompt", "context"}) or (len(given) > 1 and not given.isdisjoint(_IMAGES))
    classifies = not given.isdisjoint(_CLASSES) and not given.isdisjoint(_CLASSIFIED)
    if asks or classifies or {"role", "content"} <= given or any(fields.issuperset(needed) for needed, _ in _LAYOUTS):
        return max(len(fields), 2 if {"role", "content"} <= given else 1)
    return 0


@functools.lru_cache(maxsize=256)
def assign(names: tuple[str, ...], chosen: Chosen, with_response: bool = True) -> dict[str, str]:
    """The column of each field that the row uses."""
    named = {field: _find(column, names) for field, column in chosen if column}
    free = [name for name in names if name not in named.values() and _FIELD_OF.get(normalize(name)) not in dict(chosen)]
    candidates: dict[str, list[str]] = {}
    for name in free:
        if field := _FIELD_OF.get(normalize(name)):
            candidates.setdefault(field, []).append(name)
    candidates |= {field: [name] for field, name in named.items()}
    if "prompt" not in candidates and "context" in candidates and "context" not in named:
        _promote_input(candidates)
    if not with_response and "prompt" in candidates:
        candidates.pop("response", None)
        named.pop("response", None)
    elif "response" not in dict(chosen):
        _find_response(candidates, named, free)
    for needed, optional in _LAYOUTS:
        used = [field for field in (*needed, *optional) if field in candidates]
        if candidates.keys() >= set(needed) and named.keys() <= set(used):
            if needed == ("prompt",) and with_response and not named:
                _check_only_asks(candidates, names)
            for field in used:
                if len(candidates[field]) > 1:
                    what = f"the {field} could be any of the columns {listed(candidates[field])}"
                    fix = f"Choose one, as in --columns {field}={candidates[field][0]}."
                    raise BadRow("ambiguous columns", what, fix)
            return {field: candidates[field][0] for field in used}
    raise BadRow("unknown columns", f"the columns ({listed(names) or 'none'}) match no known shape", MAP_THEM)


def answer_column(names: tuple[str, ...], chosen: Chosen) -> str | None:
    """The column that a prompt's replies are checked against."""
    if column := dict(chosen).get("response"):
        return _find(column, names)
    return next((name for name in names if _FIELD_OF.get(normalize(name)) == "response"), None)


def classifies(names: Iterable[str]) -> bool:
    """Whether a class is all that these columns have for an answer."""
    known = set(map(normalize, names))
    return not known.isdisjoint(_CLASSES) and {"response", "messages"}.isdisjoint(map(_FIELD_OF.get, known))


def is_class_column(name: str) -> bool:
    return normalize(name) in _CLASSES


@functools.lru_cache(maxsize=256)
def image_columns(names: tuple[str, ...], chosen: Chosen) -> list[str]:
    """The columns whose names suggest images, the likeliest first."""
    if (column := dict(chosen).get("images")) is not None:
        return [_find(column, names)] if column else []
    taken = {normalize(column) for _, column in chosen}
    return _called(_IMAGES, [name for name in names if normalize(name) not in taken])


def caption_column(names: tuple[str, ...], chosen: Chosen) -> str | None:
    """Where nothing is asked about an image, the column that holds the reply to it."""
    asked = {_FIELD_OF.get(normalize(name)) for name in names} | {field for field, column in chosen if column}
    if not asked.isdisjoint(("messages", "prompt", "context", "chosen")):
        return None
    return answer_column(names, chosen) or next(iter(_called(_CAPTIONS, list(names))), None)


def _called(aliases: list[str], names: list[str]) -> list[str]:
    return [name for alias in aliases for name in names if normalize(name) == alias]


def _promote_input(candidates: dict[str, list[str]]) -> None:
    """Beside an instruction, `input` is what it works on. Alone, it is the prompt."""
    if inputs := [name for name in candidates["context"] if normalize(name) != "context"]:
        candidates["prompt"] = inputs
        candidates["context"] = [name for name in candidates["context"] if name not in inputs]
        if not candidates["context"]:
            del candidates["context"]


def _find_response(candidates: dict[str, list[str]], named: dict[str, str], free: list[str]) -> None:
    """Where nothing answers, a class does: the text is then a classifier's prompt."""
    has_answer = candidates.keys() & {"messages", "chosen", "rejected"} or {"prompt", "response"} <= candidates.keys()
    if has_answer or ("text" in named and "label" not in named):
        return
    responses = _called(_OTHER_RESPONSES, free) if "prompt" in candidates else []
    responses += [named["label"]] if "label" in named else _called(_CLASSES, free)
    prompts = candidates.get("prompt") or candidates.get("text") or _called(_CLASSIFIED, free)[:1]
    if responses and prompts:
        if "prompt" in candidates and "text" in candidates:  # an instruction, and the text that it is about
            candidates.setdefault("context", candidates["text"])
        candidates |= {"prompt": prompts, "response": responses[:1]}
        for field in ("text", "label"):
            candidates.pop(field, None)
            named.pop(field, None)


def _check_only_asks(candidates: dict[str, list[str]], names: tuple[str, ...]) -> None:
    """Only a column called `prompt` makes a row of prompts. Beside any other, an answer is missing or unknown."""
    if normalize(candidates["prompt"][0]) != "prompt" or candidates.keys() & {"text", "chosen", "rejected"}:
        raise BadRow("unknown columns", f"none of the columns ({listed(names)}) is known to hold the answer", MAP_THEM)


def _find(column: str, names: tuple[str, ...]) -> str:
    if column in names:
        return column
    for name in names:
        if normalize(name) == normalize(column):
            return name
    raise BadRow("unknown columns", f"there is no column {column!r}", f"Give --columns one of {listed(names)}.")
