"""Tool definitions for logs that hold none."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from workbench.data.records import MAX_ROW, BadRow, plain
from workbench.data.schemas import tools
from workbench.errors import InputError

Tool = dict[str, Any]
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


def read_tools_file(name: str) -> list[Tool]:
    """A list of definitions, or an object with one under `tools`, such as a request to an API."""
    fix = 'Give a JSON list of tools, each with a "name" and its "parameters".'
    try:
        with Path(name).expanduser().open("rb") as file:
            content = plain(json.loads(file.read(MAX_ROW)))
        found = tools.definitions(content.get("tools", content) if isinstance(content, dict) else content)
    except OSError as error:
        raise InputError(name, f"can't be read ({error.strerror})", "Check --tools-file.") from None
    except (ValueError, RuntimeError, BadRow) as error:
        raise InputError(name, f"holds no tool definitions ({error})", fix) from None
    if not found:
        raise InputError(name, "holds no tool definitions", fix)
    return found


def completed(known: list[Tool], calls: Iterable[dict[str, Any]]) -> list[Tool]:
    """The known definitions, and one inferred from its calls for each other tool."""
    names = {tool["function"]["name"] for tool in known}
    used: dict[str, list[dict[str, Any]]] = {}
    for function in (call["function"] for call in calls):
        if function["name"] not in names:
            used.setdefault(function["name"], []).append(function["arguments"])
    return known + [
        {"type": "function", "function": {"name": name, "description": "", "parameters": _schema(used[name])}}
        for name in sorted(used)  # the order of first use would tell the model what to call first
    ]


def _schema(values: list[Any]) -> dict[str, Any]:
    kinds = {_TYPES[type(value)] for value in values if value is not None} or {"string"}
    if "number" in kinds:
        kinds.discard("integer")
    if len(kinds) > 1:
        return {"type": sorted(kinds)}
    schema: dict[str, Any] = {"type": kinds.pop()}
    present = [value for value in values if value is not None]
    if schema["type"] == "array":
        schema["items"] = _schema([item for value in present for item in value])
    elif schema["type"] == "object":
        by_key: dict[str, list[Any]] = {}
        for key, item in (pair for value in present for pair in value.items()):
            by_key.setdefault(key, []).append(item)
        # Several chat templates can't render a parameter without a description.
        schema["properties"] = {key: _schema(found) | {"description": ""} for key, found in by_key.items()}
        schema["required"] = []  # that every call so far gave an argument doesn't show that it is required
    return schema
