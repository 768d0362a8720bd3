"""Whether a reply is right. Evaluation and the built-in rewards share these checks.

An answer is a model's text with its tags, an assistant message, a list that ends in one, or any JSON value from a
column. Reasoning never counts.
"""

import json
import re
from decimal import Decimal
from fractions import Fraction
from typing import Any

from workbench.replies.parsing import Message, Tools, parse_reply, strict_json

# A sign counts only where it can't be a dash or a subtraction, and a comma only between groups of three digits.
_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}(?!\w))?"
_NUMBER = re.compile(rf"((?<![\w)\-])-\$?)?({_DECIMAL})(?:/({_DECIMAL}))?", re.ASCII)
_TEX_FRACTION = re.compile(r"\\[dt]?frac\s*\{\s*(-?[\d.,]+)\s*\}\s*\{\s*([\d.,]+)\s*\}", re.ASCII)
_ANSWER_MARK = re.compile(r"(?:(?<!#)(####)|\\boxed\{)[\s$\\]*(?=-?\$?\.?\d)", re.ASCII)
_NUMBERED_TITLE = re.compile(r"\d+(?:\.\d+)*(?:[.):]|\s[-–])[ \t]+\S")  # as in "#### 2. Multiply"
_WORD = re.compile(r"[^\W\d_]")
_LAST_NUMBER = re.compile(r"(?<!\w)\d+[%*$]*(?:\s[a-zA-Z]+)?[\s.!*$]*$", re.ASCII)


def as_message(answer: Any, tools: Tools = None) -> Message:
    if isinstance(answer, list) and answer and _is_message(answer[-1]):
        answer = answer[-1]
    if not _is_message(answer):
        return parse_reply(answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False), tools)
    # Data often holds reasoning and calls as tags inside the content.
    content = answer.get("content") or ""
    if isinstance(content, str) and "</think>\n" in content and "<think>" not in content:
        content = "<think>" + content  # written by a model whose prompt opened the reasoning; training reads it so too
    parsed = as_message(content, tools)
    return parsed | {key: answer[key] for key in ("reasoning_content", "tool_calls") if answer.get(key)}


def exact_match(reply: Any, reference: Any, tools: Tools = None) -> bool:
    """The same words, whatever the spaces between them, and the same tool calls."""
    first, second = as_message(reply, tools), as_message(reference, tools)
    return first["content"].split() == second["content"].split() and _calls(first) == _calls(second)


def final_number(answer: Any) -> Fraction | None:
    r"""The number or fraction after the last `####` or `\boxed{`, or else the last one in the text."""
    text = _with_plain_numbers(answer)
    marks = _answer_marks(text)
    numbers = _NUMBER.findall(text, marks[-1].end())[:1] if marks else _NUMBER.findall(text)
    if not numbers:
        return None
    sign, *parts = numbers[-1]
    above, below = (Fraction(Decimal(part.replace(",", "") or 1)) for part in parts)
    return (-above if sign else above) / below if below else None


def ends_in_number(answer: Any) -> bool:
    """Whether the answer is a number: one that is marked, or that at most a unit or a word follows."""
    text = _with_plain_numbers(answer)
    return bool(_answer_marks(text) or _LAST_NUMBER.search(text[-60:]))


def same_final_number(reply: Any, reference: Any) -> bool:
    wanted = final_number(reference)
    return wanted is not None and final_number(reply) == wanted


def valid_json(reply: Any, schema: dict[str, Any] | None = None) -> bool:
    """The whole content is a JSON object or array, or with a `schema`, any value that fits it."""
    try:
        value = strict_json(as_message(reply)["content"])
    except ValueError:
        return False
    if schema is None:
        return isinstance(value, dict | list)
    import jsonschema
    import referencing

    # With an empty registry, a `$ref` to another address is never fetched.
    return jsonschema.validators.validator_for(schema)(schema, registry=referencing.Registry()).is_valid(value)


def same_tool_names(reply: Any, reference: Any, tools: Tools = None) -> bool:
    """The same tools are called as often, in any order. That includes calling none."""
    first, second = ([name for name, _ in _calls(as_message(answer, tools))] for answer in (reply, reference))
    return first == second


def same_tool_calls(reply: Any, reference: Any, tools: Tools = None) -> bool:
    """As `same_tool_names`, and with equal arguments."""
    return _calls(as_message(reply, tools)) == _calls(as_message(reference, tools))


def _answer_marks(text: str) -> list[re.Match[str]]:
    """GSM8K's `####` is also a Markdown heading. That numbers a title, or has words and more numbers below it."""

    def is_heading(mark: re.Match[str]) -> bool:
        line, _, below = text[mark.end() :].partition("\n")
        return bool(_NUMBERED_TITLE.match(line) or (_WORD.search(line) and _NUMBER.search(below)))

    return [mark for mark in _ANSWER_MARK.finditer(text) if not (mark[1] and is_heading(mark))]


def _with_plain_numbers(answer: Any) -> str:
    return _TEX_FRACTION.sub(r"\1/\2", as_message(answer)["content"].replace("−", "-"))


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and value.get("role") == "assistant"


def _calls(message: Message) -> list[tuple[str, str]]:
    functions = [call.get("function", call) for call in message.get("tool_calls") or ()]
    return sorted((function["name"], _comparable(function.get("arguments") or {})) for function in functions)


def _comparable(arguments: Any) -> str:
    """JSON that is the same for equal arguments: the order of keys doesn't matter, and 2.0 is 2, but true is not 1."""

    def number(word: str) -> float:
        return int(value) if (value := float(word)).is_integer() else value

    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    try:
        return json.dumps(json.loads(text, parse_float=number), sort_keys=True)
    except ValueError:
        return text


def fits_tool(call: Message, tool: Message) -> bool:
    """Whether a function's `arguments` fit the tool's `parameters`. A schema that is itself broken refuses nothing."""
    import jsonschema
    import referencing.exceptions

    schema = tool.get("parameters") or {}
    try:
        validator = jsonschema.validators.validator_for(schema)(schema, registry=referencing.Registry())
        return validator.is_valid(call["arguments"])
    except (
        jsonschema.exceptions.UnknownType,
        referencing.exceptions.Unresolvable,
        re.error,
        TypeError,
        AttributeError,
    ):
        return True
