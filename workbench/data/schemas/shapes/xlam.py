"""xLAM and ChatGLM3: a tool's parameters listed by name with Python's types, in place of a JSON Schema.

xLAM's answers, which are lists of calls, are read by `markup`.
"""

import re

from workbench.data.records import Notes
from workbench.data.schemas.cells import decoded
from workbench.data.schemas.registry import Object, rewrites, without

_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object"}
_TYPES |= dict.fromkeys(("list", "tuple", "set"), "array")
_TYPES |= {name: name for name in _TYPES.values()}


@rewrites("tool", "parameters")
def xlam_tool(tool: Object, notes: Notes) -> list[Object] | None:
    given = decoded(tool["parameters"])
    if isinstance(given, list):
        given = {parameter["name"]: without(parameter, "name") for parameter in given}
    if not isinstance(given, dict) or not given or "properties" in given:
        return None
    if not all(isinstance(about, dict) and isinstance(about.get("type"), str) for about in given.values()):
        return None
    properties = {name: _schema(about["type"]) | without(about, "type", "required") for name, about in given.items()}
    required = [name for name, about in given.items() if _is_required(about)]
    return [tool | {"parameters": {"type": "object", "properties": properties, "required": required}}]


def _is_required(about: Object) -> bool:
    return bool(about.get("required", "optional" not in about["type"].lower() and "default" not in about))


def _schema(annotation: str) -> Object:
    """`List[int], optional` → an array of integers. A type that JSON lacks is a string."""
    outer, *inner = [word for word in re.findall(r"\w+", annotation.lower()) if word not in ("optional", "union")] or [
        ""
    ]
    schema: Object = {"type": _TYPES.get(outer, "string")}
    if schema["type"] == "array" and inner and inner[0] in _TYPES:
        schema["items"] = _schema(" ".join(inner))
    return schema
