"""Gemini: parts without a type, in camel or snake case, and tools in `functionDeclarations`."""

from typing import Any

from workbench.data.records import Notes
from workbench.data.schemas.registry import Object, rewrites, without


def _either(value: Object, camel: str, snake: str) -> Any:
    return value.get(camel) or value.get(snake)


@rewrites("part", "functionCall", "function_call")
def gemini_call(part: Object, notes: Notes) -> list[Object]:
    return [{"type": "tool_use", **_either(part, "functionCall", "function_call")}]


@rewrites("part", "functionResponse", "function_response")
def gemini_result(part: Object, notes: Notes) -> list[Object]:
    result = _either(part, "functionResponse", "function_response")
    links = {"tool_use_id": result.get("id"), "name": result.get("name")}
    return [{"type": "tool_result", "content": result.get("response"), **links}]


@rewrites("part", "thought")
def gemini_thought(part: Object, notes: Notes) -> list[Object] | None:
    if "type" in part:
        return None
    return [{"type": "thinking", "thinking": part.get("text")} if part["thought"] else without(part, "thought")]


@rewrites("part", "inlineData", "inline_data", "fileData", "file_data")
def gemini_media(part: Object, notes: Notes) -> list[Object] | None:
    if "type" in part:
        return None
    media = _either(part, "inlineData", "inline_data") or _either(part, "fileData", "file_data")
    kind = (_either(media, "mimeType", "mime_type") or "file").partition("/")[0]
    return [{"type": kind, "data": media.get("data"), "url": _either(media, "fileUri", "file_uri")}]


@rewrites("tool", "functionDeclarations", "function_declarations")
def gemini_tools(tool: Object, notes: Notes) -> list[Object]:
    return [
        without(function, "parametersJsonSchema")
        | {"parameters": _lower_types(function.get("parameters") or function.get("parametersJsonSchema"))}
        for function in _either(tool, "functionDeclarations", "function_declarations")
    ]


def _lower_types(schema: Any) -> Any:
    """Gemini writes OBJECT and STRING."""
    if isinstance(schema, list):
        return [_lower_types(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: item.lower() if key == "type" and isinstance(item, str) else _lower_types(item)
        for key, item in schema.items()
    }


@rewrites("record", "completions")
def gemini_pair(record: Object, notes: Notes) -> list[Object] | None:
    """Preference tuning has two completions, of which the preferred one has the higher score."""
    if "contents" not in record:
        return None
    rejected, chosen = sorted(record["completions"], key=lambda completion: completion["score"])
    return [without(record, "completions") | {"chosen": chosen["completion"], "rejected": rejected["completion"]}]
