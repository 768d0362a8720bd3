"""The values in tool calls: JSON, Python's literals, and Gemma's, whose keys are bare and whose quotes are a token.

Every function raises `ValueError` for text that it can't read.
"""

import ast
import json
import math
import re
import warnings
from typing import Any

GEMMA_QUOTE = '<|"|>'
_WORDS = {"True": True, "False": False, "None": None}
_SPACE = re.compile(r"\s*")
_SCALAR = re.compile(r"[\w.+-]+")
_BARE_KEY = re.compile(r"[^\s:=,(){}\[\]]+")
_QUOTED = re.compile(r"""("(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')(?=\s*(?:[,:)\]}]|\Z))""", re.DOTALL)
# Some of LFM2's templates escape nothing. Such a string ends at the quote before the next argument or the call's end.
_UNESCAPED = re.compile(r"""(["'])(.*?)\1(?=, [\w-]+=|\)(?:, [\w.-]+\(|\]?\Z))""", re.DOTALL)


def strict_json(text: str) -> Any:
    """Like `json.loads`, but refuses all that other parsers refuse, such as NaN."""

    def finite(word: str) -> float:
        if not math.isfinite(number := float(word)):
            raise ValueError(f"{word} is not a finite number")
        return number

    try:
        return json.loads(text, parse_constant=finite, parse_float=finite)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def read_literal(text: str) -> Any:
    """The one value that the text holds."""
    scanner = Scanner(text)
    value = scanner.value()
    if not scanner.at_end():
        raise ValueError("text follows the value")
    return value


class Scanner:
    """Reads a text from left to right, passing over white space between its parts."""

    def __init__(self, text: str) -> None:
        self._text, self._position = text, 0

    def at_end(self) -> bool:
        self.match(_SPACE)
        return self._position == len(self._text)

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Pass what the pattern matches here, if it does."""
        if found := pattern.match(self._text, self._position):
            self._position = found.end()
        return found

    def take(self, mark: str) -> bool:
        """Pass the mark, if it comes next."""
        self.match(_SPACE)
        found = self._text.startswith(mark, self._position)
        if found:
            self._position += len(mark)
        return found

    def value(self) -> Any:
        if self.take("{"):
            return self.members(":", "}")
        if self.take("["):
            items = []
            while not self.take("]"):
                items.append(self.value())
                self.take(",")
            return items
        if (text := self._string()) is not None:
            return text
        if not (word := self.match(_SCALAR)):
            raise ValueError("a value is missing")
        return _WORDS[word[0]] if word[0] in _WORDS else strict_json(word[0])

    def members(self, assignment: str, end: str) -> dict[str, Any]:
        """Pairs such as `key: value` or `key=value`, through the bracket that ends them."""
        members = {}
        while not self.take(end):
            key = self._string()
            if key is None and (bare := self.match(_BARE_KEY)):
                key = bare[0]
            if key is None or not self.take(assignment):
                raise ValueError("a key is missing")
            members[key] = self.value()
            self.take(",")
        return members

    def _string(self) -> str | None:
        if self.take(GEMMA_QUOTE):
            start, end = self._position, self._text.index(GEMMA_QUOTE, self._position)
            self._position = end + len(GEMMA_QUOTE)
            return self._text[start:end]
        if quoted := self.match(_QUOTED):
            return _unescape(quoted[0])
        unescaped = self.match(_UNESCAPED)
        return unescaped[2] if unescaped else None


def _unescape(quoted: str) -> str:
    try:
        return json.loads(quoted, strict=False)
    except ValueError:
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # about an unknown escape, which stays as it is
            return ast.literal_eval(quoted.replace("\n", "\\n").replace("\r", "\\r"))
    except SyntaxError as error:
        raise ValueError(error.msg) from None
