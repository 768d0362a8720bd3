"""OpenAI: preference pairs, and the items of the Responses API."""

from typing import Any

from workbench.data.records import Notes
from workbench.data.schemas.cells import as_list, as_text, decoded
from workbench.data.schemas.messages import conversation, untrained
from workbench.data.schemas.registry import Object, rewrites, standardize, without

_CALLS = ("function_call", "custom_tool_call")
_ITEMS = ("message", "reasoning", *_CALLS)


@rewrites("record", "preferred_output")
def openai_pair(record: Object, notes: Notes) -> list[Object] | None:
    request = decoded(record.get("input"))
    return [request | without(record, "input")] if isinstance(request, dict) else None


@rewrites("record", "input", "output")
def openai_response(record: Object, notes: Notes) -> list[Object] | None:
    """A request with its response. Only the output is trained; without one, the input is the conversation."""
    request, output = record.get("input"), record.get("output")
    if not (_has_items(output) or _has_items(request)) or "instruction" in record:
        return None
    rest = without(record, "instructions", "input", "output", "object")
    if record.get("instructions"):
        rest["system"] = record["instructions"]
    asked = as_list(request) if isinstance(decoded(request), list) else [{"role": "user", "content": request}]
    if not output:
        return [rest | {"messages": asked}]
    answered = as_list(output) if _has_items(output) else [{"role": "assistant", "content": output}]
    return [rest | {"messages": untrained(conversation(asked, notes)) + answered}]


def _has_items(cell: Any) -> bool:
    if isinstance(cell, str) and '"type"' not in cell:
        return False
    items = [item for item in as_list(cell) if isinstance(item, dict) and item.get("type") in _ITEMS]
    return any(not item.keys().isdisjoint(("role", "summary", "name")) for item in items)


@rewrites("message", "type")
def openai_item(item: Object, notes: Notes) -> list[Object] | None:
    kind = item["type"]
    if "role" in item or "from" in item:
        return None
    if kind == "reasoning":
        text = "\n\n".join(as_text(part["text"]) for part in item.get("content") or item.get("summary") or ())
        return [{"role": "assistant", "reasoning_content": text}] if text else []  # else it is only there encrypted
    if kind in _CALLS:
        arguments = item.get("arguments") if kind == "function_call" else {"input": item["input"]}
        call = {"name": item["name"], "arguments": arguments, "id": item.get("call_id")}
        return [without(item, "name", "namespace", "arguments", "input") | {"role": "tool_call", "content": call}]
    if kind in ("function_call_output", "custom_tool_call_output"):
        return [without(item, "output") | {"role": "tool", "content": item["output"]}]
    return None


@rewrites("tool", "tools")
def openai_namespace(tool: Object, notes: Notes) -> list[Object] | None:
    """A call names its namespace apart from its function, so the functions keep their own names."""
    if tool.get("type") != "namespace":
        return None
    return [member for given in tool["tools"] for member in standardize("tool", given, notes)]


@rewrites("tool", "type")
def openai_custom_tool(tool: Object, notes: Notes) -> list[Object] | None:
    """A tool that takes free text becomes a function of one string. Its grammar, if any, describes that string."""
    if tool["type"] != "custom" or "input_schema" in tool:  # Anthropic calls its ordinary tools so
        return None
    custom = tool.get("custom") or tool
    text_format = custom.get("format") or {}
    grammar = (text_format.get("grammar") or text_format).get("definition")
    described = f"Text in this grammar:\n{grammar}" if grammar else "Free text"
    schema = {"type": "object", "properties": {"input": {"type": "string", "description": described}}}
    return [without(custom, "type", "format") | {"parameters": schema | {"required": ["input"]}}]
