"""A row's images in any common spelling, matched to their places in its messages."""

import re
from collections.abc import Callable
from typing import Any

from workbench.data.images.files import is_image_name
from workbench.data.images.parts import Part, image_parts, messages_of
from workbench.data.records import BadRow, excerpt
from workbench.data.schemas import columns
from workbench.data.schemas.cells import as_list
from workbench.data.schemas.keys import normalize

PLACEHOLDER = "<image>"
_KEYS = ("image", "image_url", "source", "bytes", "data", "url", "path", "src", "value", "s3Location", "uri")
_MARKED = re.compile(r"""<image>|type['"]: ?['"]image""")
_BARE_BASE64 = re.compile(r"(iVBORw0KGg|/9j/|R0lGOD|UklGR)[\w+/=\s]{20}")


def reference(value: Any) -> str:
    """A path, a URL or a data URL; or nothing, for a bare placeholder."""
    if isinstance(value, dict):
        if isinstance(value.get("data"), str):  # Anthropic's base64 source
            return "data:;base64," + value["data"]
        return next((found for key in _KEYS if (found := reference(value.get(key)))), "")
    text = value.strip() if isinstance(value, str) else ""
    return "data:;base64," + text if _BARE_BASE64.match(text) else text


def part_for(given: str) -> Part:
    """Anyone may send messages, so a path or a URL is only `wanted` until `attach` has found it."""
    return {"type": "image"} | ({"image" if given.startswith("data:") else "wanted": given} if given else {})


def set_apart(value: dict[str, Any], chosen: columns.Chosen) -> tuple[dict[str, Any], columns.Chosen, Any]:
    """The record and the mapping without the column of images, and that column's cell, or None if there is none."""
    names = columns.image_columns(tuple(value), chosen)
    mapping = tuple(pair for pair in chosen if pair[0] != "images")
    column = next((name for name in names if _holds_images(value[name])), None)
    if names and not column:  # it is empty, or its names have no suffix, or it is about something else
        named = normalize(names[0]) in ("images", "image") and _MARKED.search(repr(value))
        column = names[0] if named or mapping != chosen else None
    if column is None:
        return value, mapping, None
    rest, cell = {name: cell for name, cell in value.items() if name != column}, value[column] or []
    if cell and (caption := columns.caption_column(tuple(rest), mapping)):
        rest |= {"prompt": PLACEHOLDER * len(as_list(cell))}
        mapping = (("response", caption),)
    return rest, mapping, cell


def _holds_images(cell: Any) -> bool:
    first = next(iter(as_list(cell)), None)
    found = reference(first)
    embedded = found.startswith("data:") or (isinstance(first, dict) and bool(found))
    return embedded or is_image_name(found.partition("?")[0])


def attach(content: dict[str, Any], cell: Any, locate: Callable[[str], str]) -> None:
    """Give each image part its source. `cell` is the row's column of images, or None if it has none."""
    messages = messages_of(content)
    if cell and "text" in content:
        raise BadRow("images don't match", "a plain text can't have images", "Give a question and an answer.")
    if cell is not None:
        _fill_places(messages, [image for image in as_list(cell) if image not in (None, "")])
    for part in image_parts(messages):
        if not (given := part.pop("wanted", None) or part.get("image")):
            raise _mismatch(len(image_parts(messages)), 0)
        part["image"] = locate(given)


def _fill_places(messages: list[dict[str, Any]], given: list[Any]) -> None:
    asking = [message for message in messages if message["role"] in ("user", "tool")]
    if not image_parts(asking):
        for message in asking:
            if PLACEHOLDER in message["content"]:
                pieces = filter(None, re.split(f"({PLACEHOLDER})", message["content"]))
                message["content"] = [{"type": "image"} if piece == PLACEHOLDER else _text(piece) for piece in pieces]
    if given and asking and not image_parts(asking):
        text = asking[0]["content"]
        asking[0]["content"] = [*({"type": "image"} for _ in given), *([_text(text)] if text else [])]
    places = image_parts(asking)
    if len(places) != len(given):  # parts may bring their own
        places = [part for part in places if len(part) == 1]
    if len(places) != len(given):
        raise _mismatch(len(places), len(given))
    for part, image in zip(places, given, strict=True):
        if not (found := reference(image)):
            raise BadRow("bad image", f"{excerpt(image)} is not an image", "Give a path, a data URL or its bytes.")
        part.pop("wanted", None)
        part |= part_for(found)


def _text(text: str) -> Part:
    return {"type": "text", "text": text}


def _mismatch(places: int, given: int) -> BadRow:
    what = f"its placeholders for images number {places}, but its images {given}"
    return BadRow("images don't match", what, f'Give one entry in "images" for each {PLACEHOLDER} or image part.')
