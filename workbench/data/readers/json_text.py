"""JSON Lines, and JSON documents of any size, told apart by their content."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from workbench.data import records
from workbench.data.readers.files import check_decoded
from workbench.data.records import BadRow, Record, record
from workbench.data.rows import Problem

_CHUNK = 2**18
_DECODER = json.JSONDecoder(strict=False)  # a typed tab inside a string can mean only one thing
_FILLER = " \t\n\r\ufeff\x1a\x00"  # files joined with `cat` keep their byte-order marks
_GAP = re.compile(f"(?:[{_FILLER},]+|```\\w*|//.*\n)*+")  # JSON copied from a chat has fences and comments


def read_json(text: IO[str], sample: str, name: str) -> Iterator[Record | Problem]:
    return _read_lines(text, name) if _has_a_value_a_line(sample) else iter(_Document(text, name))


def looks_like_json(sample: str) -> bool:
    return re.match(r'(\[\s*){0,2}\{\s*"', sample[_skip_gap(sample, 0) :]) is not None


def _has_a_value_a_line(sample: str) -> bool:
    first, _, rest = sample[_skip_gap(sample, 0) :].partition("\n")
    rest = rest[_skip_gap(rest, 0) :]
    try:
        _DECODER.raw_decode(first)
    except (ValueError, RecursionError):
        # Either a value that goes on in the next line, or a broken first row.
        return not first.startswith("[") and (not first.startswith("{") or not rest or rest.startswith("{"))
    return not first.startswith("[") or bool(rest)


def _read_lines(text: IO[str], name: str) -> Iterator[Record | Problem]:
    number = 0
    while line := text.readline(records.MAX_ROW + 1):
        number += 1
        if line == "\n":
            continue
        where = f"{name}, line {number}"
        try:
            if len(line) > records.MAX_ROW:
                while line and not line.endswith("\n"):
                    line = text.readline(_CHUNK)
                raise records.too_large()
            check_decoded(line)
            position = _skip_gap(line, 0)
            while position < len(line):  # joining files can leave two rows in a line
                value, end = _decode(line, position)
                yield record(value, where)
                position = _skip_gap(line, end)
        except json.JSONDecodeError as error:
            yield _broken(error, error.pos + 1, cut_off=not line.endswith("\n") and _ran_out(error)).at(where)
        except BadRow as bad:
            yield bad.at(where)


class _Document:
    """The elements of an array, or values one after another, without holding more than one in memory."""

    def __init__(self, text: IO[str], name: str) -> None:
        self.text, self.name = text, name
        self.buffer, self.position, self.line = "", 0, 1
        self.indent = ""  # the white space before the value at hand, from its line break on

    def __iter__(self) -> Iterator[Record | Problem]:
        in_array, count, last_line = False, 0, 0
        while character := self._next_character():
            if character == ("]" if in_array else "["):
                in_array = not in_array
                self._advance(self.position + 1)
                continue
            count += 1
            shares_line = self.line == last_line or (in_array and not self.indent)
            where = f"{self.name}, line {self.line}" + (f", record {count}" if shares_line else "")
            last_line = self.line
            try:
                yield record(self._value(), where)
            except BadRow as bad:
                if self._skip_to_next_row():
                    yield bad.at(where)
                    continue
                yield Problem(bad.kind, where, f"{bad.what}, and nothing after it can be read", bad.fix)
                return
        if in_array:
            yield Problem(
                "cut off", f"{self.name}, line {self.line}", "the file ends before its array does", "Copy it again."
            )

    def _value(self) -> Any:
        while True:
            try:
                value, end = _decode(self.buffer, self.position)
            except json.JSONDecodeError as error:
                if _ran_out(error) and self._read_more():
                    continue
                line = self.line + error.doc.count("\n", self.position, error.pos)
                raise _broken(error, error.colno, _ran_out(error), f"line {line}, ") from None
            if end < len(self.buffer) or not self._read_more():  # a number may go on
                check_decoded(self.buffer[self.position : end])
                self._advance(end)
                return value

    def _next_character(self) -> str:
        gap = ""
        while True:
            end = _skip_gap(self.buffer, self.position)
            gap = (gap + self.buffer[self.position : end])[-200:]
            self._advance(end)
            if end < len(self.buffer) or not self._read_more():
                self.indent = gap[gap.rfind("\n") :] if "\n" in gap else ""
                return self.buffer[self.position : self.position + 1]

    def _skip_to_next_row(self) -> bool:
        """In a file that was laid out for reading, the next row begins at the same indentation."""
        start = re.compile(re.escape(self.indent or "\n") + r"[{\]]" if self.indent else r"\n\{")
        while not (found := start.search(self.buffer, self.position)):
            self._advance(max(self.position, len(self.buffer) - len(self.indent) - 1))
            if not self._read_more():
                return False
        self._advance(found.start())
        return True

    def _advance(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        held = len(self.buffer) - self.position
        if held > records.MAX_ROW:
            raise records.too_large()
        more = self.text.read(min(max(_CHUNK, held), records.MAX_ROW + 1 - held))
        if more:
            self.buffer, self.position = self.buffer[self.position :] + more, 0
        return bool(more)


def _skip_gap(text: str, position: int) -> int:
    return _GAP.match(text, position).end()  # type: ignore[union-attr]


def _decode(text: str, position: int) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, position)
    except RecursionError:
        raise records.too_deep() from None
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise BadRow("broken JSON", "a number has thousands of digits", "Put it in quotes.") from None


def _ran_out(error: json.JSONDecodeError) -> bool:
    """Whether more text could resolve the error. The slack is for a half-read word or escape."""
    return error.msg.startswith("Unterminated string") or error.pos >= len(error.doc) - 12


def _broken(error: json.JSONDecodeError, column: int, cut_off: bool, line: str = "") -> BadRow:
    cause = f"{error.msg.removesuffix(' at').removesuffix(' starting')} at {line}column {column}"
    if cut_off:
        return BadRow("cut off", f"the file ends in the middle of this row's JSON ({cause})", "Complete or remove it.")
    return BadRow("broken JSON", f"the row is not valid JSON ({cause})", "Repair or remove it.")
