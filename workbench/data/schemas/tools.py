"""Tool definitions and tool calls → their canonical form."""

import contextlib
from typing import Any

from workbench.data.records import BadRow, Notes, excerpt, parse_json
from workbench.data.schemas.cells import as_list, decoded
from workbench.data.schemas.registry import standardize

Tool = dict[str, Any]
Call = dict[str, Any]

_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
_ARGUMENT_KEYS = ("arguments", "input", "parameters", "args")


def definitions(value: Any) -> list[Tool]:
    """Tools as chat templates take them, from any list of definitions that a shape knows."""
    return [_definition(tool) for given in as_list(value) for tool in standardize("tool", given, Notes())]


def _definition(tool: Any) -> Tool:
    given = _function(tool, "tool definition")
    schema = next((given[key] for key in _SCHEMA_KEYS if key in given), None)
    # Templates print a definition as it is, so the order of its keys is part of the prompt.
    function = {"name": given["name"], "description": given.get("description"), "parameters": decoded(schema)}
    spelled_otherwise = (*function, *_SCHEMA_KEYS, "type", "cache_control")
    function |= {key: item for key, item in given.items() if key not in spelled_otherwise}
    return {"type": "function", "function": {key: item for key, item in function.items() if item is not None}}


def calls(value: Any) -> list[Call]:
    """Canonical calls, with their arguments as an object."""
    found = []
    for given in as_list(value):
        function = _function(given, "tool call")
        arguments = next((function[key] for key in _ARGUMENT_KEYS if function.get(key) is not None), None)
        found.append(call(function["name"], parse_arguments(arguments), given.get("call_id") or given.get("id")))
    return found


def call(name: str, arguments: dict[str, Any], identifier: Any = None) -> Call:
    made = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"id": str(identifier), **made} if identifier else made


def is_call(value: Any) -> bool:
    """Whether a value is a call and nothing else: a name with its arguments."""
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return False
    return len(value.keys() & _ARGUMENT_KEYS) == 1 and value.keys() <= {"name", "id", "type", *_ARGUMENT_KEYS}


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
