"""Tool definitions and tool calls, in OpenAI's, Anthropic's and ShareGPT's spellings."""

import ast
import contextlib
import warnings
from typing import Any

from workbench.data.records import BadRow, excerpt, parse_json, plain

_OTHER_SPELLINGS = ("input_schema", "inputSchema", "type", "cache_control")


def decoded(value: Any) -> Any:
    """A list or object that was stored as a string: as JSON, or as pandas writes it to a CSV. Else the value itself."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    with contextlib.suppress(ValueError):
        return parse_json(value)
    if len(value) < 2**20:  # Python's parser takes a hundred times the memory of its input
        errors = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
        with contextlib.suppress(*errors), warnings.catch_warnings(action="ignore"):
            return plain(ast.literal_eval(value.strip()))
    return value


def as_list(value: Any) -> list[Any]:
    value = decoded(value)
    if value is None or value == "":
        return []
    return [decoded(one) for one in value] if isinstance(value, list) else [value]


def definitions(value: Any) -> list[dict[str, Any]]:
    tools = []
    for tool in as_list(value):
        given = _function(tool, "tool definition")
        schema = given.get("parameters", given.get("input_schema", given.get("inputSchema")))
        # Templates print a definition as it is, so the order of its keys is part of the prompt.
        function = {"name": given["name"], "description": given.get("description"), "parameters": decoded(schema)}
        function |= {key: one for key, one in given.items() if key not in (*function, *_OTHER_SPELLINGS)}
        function = {key: one for key, one in function.items() if one is not None}
        tools.append({"type": "function", "function": function})
    return tools


def calls(value: Any) -> list[dict[str, Any]]:
    found = []
    for given in as_list(value):
        function = _function(given, "tool call")
        spellings = ("arguments", "input", "parameters", "args")
        arguments = next((function[key] for key in spellings if function.get(key) is not None), None)
        found.append(call(function["name"], parse_arguments(arguments), given.get("id")))
    return found


def call(name: str, arguments: dict[str, Any], identifier: Any = None) -> dict[str, Any]:
    made = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"id": str(identifier), **made} if identifier else made


def parse_arguments(given: Any) -> dict[str, Any]:
    arguments = given
    with contextlib.suppress(ValueError):
        while isinstance(arguments, str) and arguments.strip():  # some exports encode them twice
            arguments = parse_json(arguments)
    arguments = decoded(arguments)
    if arguments is None or arguments == "":
        return {}
    if not isinstance(arguments, dict):
        what = f"a tool call's arguments are not a JSON object: {excerpt(given)}"
        raise BadRow("bad tool call", what, 'Write them as {"name": value}.')
    return arguments


def _function(value: Any, kind: str) -> dict[str, Any]:
    function = decoded(value.get("function") or value) if isinstance(value, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        fix = 'Write it as {"type": "function", "function": {"name": …}}.'
        raise BadRow(f"bad {kind}", f"a {kind} names no function: {excerpt(value)}", fix)
    return function
