"""Lists and objects that were stored as text, and values that become text."""

import ast
import contextlib
import json
import re
import warnings
from typing import Any

from workbench.data.records import parse_json, plain

_MAX_LITERAL = 2**20  # Python's parser takes a hundred times the memory of its input
_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|dtype=(?:'[^']*'|\w+)|[\w.+-]+|\S""", re.DOTALL)
_TRUE = ("true", "1", "yes", "good", "desirable")
_FALSE = ("false", "0", "no", "bad", "undesirable")


def decoded(value: Any) -> Any:
    """The list or object in a string, written as JSON or as pandas and NumPy print it. Else the value itself."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    with contextlib.suppress(ValueError):
        return parse_json(value)
    if len(value) < _MAX_LITERAL:
        errors = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
        with contextlib.suppress(*errors), warnings.catch_warnings(action="ignore"):
            return plain(ast.literal_eval(_python_literal(value)))
    return value


def _python_literal(text: str) -> str:
    """NumPy prints no commas between items, and wraps a nested list in `array(…, dtype=…)`."""
    tokens: list[str] = []
    for token in _TOKEN.findall(text):
        if token == "...":
            raise ValueError("NumPy left out the middle of a long list")
        if token.startswith("dtype=") and tokens[-1] == ",":
            tokens.pop()
        elif token != "array":
            follows_item = bool(tokens) and tokens[-1] not in ("[", "{", "(", ",", ":")
            if follows_item and token not in ("]", "}", ")", ",", ":"):
                tokens.append(",")
            tokens.append("None" if token == "nan" else token)
    return " ".join(tokens)


def as_list(value: Any) -> list[Any]:
    value = decoded(value)
    if value is None or value == "":
        return []
    return [decoded(item) for item in value] if isinstance(value, list) else [value]


def as_text(value: Any) -> str:
    """A cell or a content as text. Numbers and structured answers are written as JSON."""
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def as_flag(value: Any) -> bool | None:
    """True or false in any common spelling, and None for any other value."""
    word = str(value).strip().lower().removesuffix(".0")
    if word in _TRUE:
        return True
    return False if word in _FALSE else None


def is_empty(value: Any) -> bool:
    return value in (None, "", [], {})
