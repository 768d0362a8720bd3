"""The ways in which models write tool calls. A format is a reader and a line in `CALL_FORMATS`.

A reader gets the text between the format's tags, and raises `ValueError` unless all of it is whole calls.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from workbench.replies.literals import Scanner, read_literal, strict_json

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None

_NAME = re.compile(r"[\w.\-]+")
_FUNCTION = re.compile(r"<function=([^>\s]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>", re.DOTALL)
_KEY_AND_VALUE = re.compile(r"\s*<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>", re.DOTALL)
_DSML = "\uff5cDSML\uff5c "
_PREFIX = f"(?:atem:|{_DSML})"
_INVOKE = re.compile(rf'\s*<{_PREFIX}invoke name="([^"]+)">(.*?)</{_PREFIX}invoke>', re.DOTALL)
_NAMED_PARAMETER = re.compile(
    rf'\s*<{_PREFIX}parameter name="(?P<key>[^"]+)"(?: string="(?P<string>\w+)")?>(?P<value>.*?)</{_PREFIX}parameter>',
    re.DOTALL,
)


class CallFormat(NamedTuple):
    closing: str  # the tag after the calls, if there is one
    read: Callable[[str, Tools], list[Message]]


def functions_by_name(tools: Tools) -> dict[str, dict[str, Any]]:
    functions = [_member(tool, "function") or tool for tool in tools or ()]
    return {str(function.get("name")): function for function in functions}


def make_call(name: Any, arguments: Any) -> Message:
    """A canonical call. `arguments` are an object or its JSON text."""
    if isinstance(arguments, str):
        arguments = strict_json(arguments)
    if not isinstance(name, str) or not name.strip() or not isinstance(arguments, dict):
        raise ValueError("a call needs a name and arguments")
    return {"type": "function", "function": {"name": name.strip(), "arguments": arguments}}


def read_json_calls(body: str, tools: Tools) -> list[Message]:
    """`{"name": …, "arguments": {…}}`, or a list of those."""
    value = strict_json(body)
    calls = value if isinstance(value, list) else [value]
    if not calls or not all(isinstance(call, dict) for call in calls):
        raise ValueError("no call")
    spellings = ("arguments", "parameters", "args")
    return [make_call(call.get("name"), next((call[key] for key in spellings if key in call), {})) for call in calls]


def _read_tagged_call(body: str, tools: Tools) -> list[Message]:
    """JSON (Qwen2.5, Qwen3, Granite), `<function=…>` (Qwen3.5), or a name and `<arg_key>` pairs (GLM)."""
    if function := _FUNCTION.fullmatch(body):
        return [_call_with_tagged_arguments(function[1], function[2], _PARAMETER, tools)]
    if (name := _NAME.match(body)) and ("<arg_key>" in body or body in functions_by_name(tools)):
        return [_call_with_tagged_arguments(name[0], body[name.end() :], _KEY_AND_VALUE, tools)]
    return read_json_calls(body, tools)


def _read_invocations(body: str, tools: Tools) -> list[Message]:
    """`<invoke name="…">` around `<parameter name="…">` (DeepSeek-V4, Muse)."""
    invocations = _all_matches(_INVOKE, body)
    if not invocations:
        raise ValueError("no call")
    return [_call_with_tagged_arguments(found[1], found[2], _NAMED_PARAMETER, tools) for found in invocations]


def _read_python_calls(body: str, tools: Tools) -> list[Message]:
    """`name(key=value)`, in a list (LFM2) or one on each line (OLMo 3)."""
    scanner, calls = Scanner(body[1:-1] if body.startswith("[") and body.endswith("]") else body), list[Message]()
    while not scanner.at_end() or not calls:
        if not (name := scanner.match(_NAME)) or not scanner.take("("):
            return read_json_calls(body, tools)
        calls.append(make_call(name[0], scanner.members("=", ")")))
        scanner.take(",")
    return calls


def _read_gemma_call(body: str, tools: Tools) -> list[Message]:
    """`call:name{key:value}`"""
    name, brace, arguments = body.partition("{")
    if not name.startswith("call:"):
        raise ValueError("no call")
    return [make_call(name.removeprefix("call:"), read_literal(brace + arguments))]


def _read_mistral_calls(body: str, tools: Tools) -> list[Message]:
    name, separator, arguments = body.partition("[ARGS]")
    if body.startswith("[") or not separator:
        return read_json_calls(body, tools)
    return [make_call(name.partition("[CALL_ID]")[0], arguments)]


def _read_deepseek_calls(body: str, tools: Tools) -> list[Message]:
    calls = []
    for part in body.split(_deepseek_tag("call begin"))[1:]:
        name, _, arguments = part.strip().removesuffix(_deepseek_tag("call end")).partition(_deepseek_tag("sep"))
        if name == "function":
            name, _, arguments = arguments.strip().removesuffix("```").partition("```json")
        calls.append(make_call(name, arguments))
    if not calls:
        raise ValueError("no call")
    return calls


def _deepseek_tag(words: str) -> str:
    return "<\uff5c" + f"tool {words}".replace(" ", "\u2581") + "\uff5c>"


def _call_with_tagged_arguments(name: str, text: str, pattern: re.Pattern[str], tools: Tools) -> Message:
    schemas = _member(_member(functions_by_name(tools).get(name), "parameters"), "properties")
    arguments = {}
    for pair in _all_matches(pattern, text):
        declared = pair.groupdict().get("string")
        is_text = declared == "true" if declared else takes_text(_member(schemas, pair["key"]))
        arguments[pair["key"]] = pair["value"] if is_text else _value_or_text(pair["value"])
    return make_call(name, arguments)


def takes_text(schema: dict[str, Any]) -> bool:
    """Whether a parameter's JSON schema names the type `string`."""
    kinds = [option.get("type") for option in [schema, *schema.get("anyOf", [])] if isinstance(option, dict)]
    return any(kind == "string" or (isinstance(kind, list) and "string" in kind) for kind in kinds)


def _value_or_text(text: str) -> Any:
    try:
        return read_literal(text)
    except ValueError:
        return text


def _all_matches(pattern: re.Pattern[str], text: str) -> list[re.Match[str]]:
    """The matches that make up the text."""
    scanner, matches = Scanner(text), []
    while not scanner.at_end():
        if not (found := scanner.match(pattern)):
            raise ValueError("a broken call")
        matches.append(found)
    return matches


def _member(mapping: Any, key: str) -> dict[str, Any]:
    value = mapping.get(key) if isinstance(mapping, dict) else None
    return value if isinstance(value, dict) else {}


# By the tag that opens the calls.
CALL_FORMATS = {
    "<tool_call>": CallFormat("</tool_call>", _read_tagged_call),
    "<|python_tag|>": CallFormat("", read_json_calls),
    "[TOOL_CALLS]": CallFormat("", _read_mistral_calls),
    "<|tool_call>": CallFormat("<tool_call|>", _read_gemma_call),
    "<|tool_call_start|>": CallFormat("<|tool_call_end|>", _read_python_calls),
    "<function_calls>": CallFormat("</function_calls>", _read_python_calls),
    "<atem:function_calls>": CallFormat("</atem:function_calls>", _read_invocations),
    f"<{_DSML}calls>": CallFormat(f"</{_DSML}calls>", _read_invocations),
    _deepseek_tag("calls begin"): CallFormat(_deepseek_tag("calls end"), _read_deepseek_calls),
}
