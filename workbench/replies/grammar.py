"""Grammars for llguidance that admit only well-formed calls of the given tools, or only JSON that fits a schema.

No model family is named here. The chat template writes calls whose names, keys and values are marker words, and the
text between those markers is the syntax.
"""

import json
import logging
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from llguidance import LLMatcher

from workbench.replies.call_formats import CALL_FORMATS, Message, Tools, functions_by_name, make_call, takes_text
from workbench.replies.literals import GEMMA_QUOTE

log = logging.getLogger(__name__)

Schema = dict[str, Any]
_NAME = "Qzname"
_OPENINGS = (*CALL_FORMATS, "to=functions.", "<|content_invoke_tool_json|>")
_MOST_PARAMETERS = 64  # the bits of a parametric rule
_PYTHON_STRING = r"/'(?:[^'\\\x00]|\\['\"\\nrt])*'/"
_ON_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# JSON may be indented, but a weak model must not write white space without end.
_INDENTED = {"whitespace_flexible": True, "whitespace_pattern": r"\n? {1,24}|\n"}


@dataclass(frozen=True)
class CallSyntax:
    """How a template writes calls. The tool's name stands as a marker word.

    reply = lead opening first call (between call)… end
    call  = head key value (separator key value)… tail, or else `empty`
    """

    lead: str
    opening: str  # the text that tells that calls have begun
    first: str
    head: str
    before_text: str  # between a key and a string's quote
    before_value: str  # between a key and any other value
    quote: str
    separator: str
    tail: str
    empty: str
    between: str | None  # None where the template writes only one call
    end: str

    @classmethod
    def learn(cls, write: Callable[[list[Message]], str], parallel: bool) -> Self:
        """`write` gives the answer that makes these calls, without its stop token."""
        call = make_call(_NAME, {"Qza": "Qztext", "Qzb": 7771, "Qzc": "Qztext"})
        pieces = re.split("Qz[abc]|Qztext|7771", write([call]))
        start, before_text, after_text, before_value, separator, _, finish = pieces
        quote = after_text.removesuffix(separator)
        untagged = start.partition(_NAME)[0].strip()
        opening = min((tag for tag in _OPENINGS if tag in start), key=start.index, default=untagged)
        lead, _, first_head = start.partition(opening)
        head, tail, between = first_head, finish.removeprefix(quote), None
        if parallel:
            # From one call's last value to the next call's first key: a tail, what stands between, and a head.
            joint = re.split("Qztext|Qza", write([call, call]))[3].removeprefix(quote)
            head = _shared_start(first_head[::-1], joint[::-1])[::-1]
            tail = _shared_start(tail, joint.removesuffix(head))
            between = joint.removesuffix(head).removeprefix(tail)
        first, end = first_head.removesuffix(head), finish.removeprefix(quote + tail)
        empty = write([make_call(_NAME, {})]).partition(opening)[2].removeprefix(first).removesuffix(end)
        before_text = before_text.removesuffix(quote)
        return cls(lead, opening, first, head, before_text, before_value, quote, separator, tail, empty, between, end)

    @property
    def value_end(self) -> str:
        """The tag after every value, where values have no quotes."""
        shared = _shared_start(self.separator, self.tail)
        return shared[: shared.rfind(">") + 1]


class Grammar:
    """Collects the rules of a grammar in llguidance's dialect of Lark. Each method returns an expression."""

    def __init__(self) -> None:
        self._rules: list[str] = []

    def source(self, start: str) -> str:
        # Without forcing, the model tokenizes fixed text in its own way.
        return "\n".join(['%llguidance {"no_forcing": true, "ignore_once": true}', f"start: {start}", *self._rules])

    def json(self, schema: Schema) -> str:
        """Raises `ValueError` for a schema that can't be enforced."""
        return self._rule(_json(schema, _INDENTED))

    def calls(self, syntax: CallSyntax, tools: Tools, parallel: bool, opened: bool) -> str:
        """One call or more. If `opened`, from just after the syntax's opening."""
        self._syntax = syntax
        schemas = {name: _as_schema(tool.get("parameters")) for name, tool in functions_by_name(tools).items()}
        arguments = {
            name: self._members(schema, schema, syntax.separator, syntax.tail) for name, schema in schemas.items()
        }

        def any_call(before: str) -> str:
            options = []
            for name, schema in schemas.items():
                if arguments[name]:
                    options.append(f"{literal((before + syntax.head).replace(_NAME, name))} {arguments[name]}")
                if not schema.get("required"):
                    options.append(literal((before + syntax.empty).replace(_NAME, name)))
            return self._rule(" | ".join(options))

        first = any_call(syntax.first if opened else (syntax.lead + syntax.opening + syntax.first).lstrip())
        more = f"{any_call(syntax.between)}*" if parallel and syntax.between is not None else ""
        return f"{first} {more} {literal(syntax.end)}"

    def _members(self, schema: Schema, root: Schema, separator: str, tail: str) -> str | None:
        """An object's members and its tail, or None if it can have none. They may come in any order, each once: held
        to the schema's order, a model would lose the arguments that it is used to writing later."""
        value_end = self._syntax.value_end
        separator, tail = literal(separator.removeprefix(value_end)), literal(tail.removeprefix(value_end))
        listed = schema.get("properties")
        if not isinstance(listed, dict) or len(listed) > _MOST_PARAMETERS:
            member = self._rule(rf"/[\w.-]+/ {self._value('', {}, root)}")
            return self._rule(f"{member} ({separator} {member})* {tail}") if schema else None
        required = [key for key in schema.get("required") or () if isinstance(key, str)]
        if not (keys := list(dict.fromkeys([*required, *listed]))):
            return None
        # The parameter of these two rules has a bit for each key that has been written. The required ones come first.
        values = [self._value(key, _as_schema(listed.get(key)), root) for key in keys]
        name, needed = f"members{len(self._rules)}", len(set(required))
        options = [f"{value} after_{name}::set_bit({bit}) %if bit_clear({bit})" for bit, value in enumerate(values)]
        complete = f"%if is_ones([0:{needed}])" if needed else ""
        self._rules.append(f"{name}::_ : " + " | ".join(options))
        self._rules.append(
            f"after_{name}::_ : {tail} {complete} | {separator} {name}::_ %if not(is_ones([0:{len(keys)}]))"
        )
        return f"{name}::0x0"

    def _value(self, key: str, schema: Schema, root: Schema) -> str:
        """A key and its value."""
        syntax, options = self._syntax, []
        is_text, untyped = takes_text(schema), not schema.keys() & {"type", "anyOf", "oneOf", "$ref", "enum", "const"}
        if syntax.quote != '"' and (is_text or untyped):
            options.append(f"{literal(key + syntax.before_text)} {self._text(schema)}")
        # Without quotes, every value reads as text.
        if not options or (syntax.quote and schema.get("type") != "string"):
            options.append(
                f"{literal(key + syntax.before_value)} {self._other(schema, root)} {literal(syntax.value_end)}"
            )
        return self._rule(" | ".join(options))

    def _text(self, schema: Schema) -> str:
        """A string in any quotes but JSON's."""
        quote, value_end = self._syntax.quote, self._syntax.value_end
        if choices := [choice for choice in schema.get("enum") or () if isinstance(choice, str)]:
            return self._rule(" | ".join(literal(quote + choice + quote + value_end) for choice in choices))
        if quote == "'":
            return _PYTHON_STRING
        return f"{literal(quote)} {self._rule(f'/(?s:.*)/ {literal(quote or value_end.strip())}', '[lazy]')}"

    def _other(self, schema: Schema, root: Schema) -> str:
        """A value that is written as JSON, or nearly so."""
        if self._syntax.quote == GEMMA_QUOTE and schema.get("type") == "array":
            items = _as_schema(schema.get("items"))
            item = self._text(items) if takes_text(items) else self._other(items, root)
            return self._rule(f'"[" ({item} ("," {item})*)? "]"')
        if self._syntax.quote == GEMMA_QUOTE and schema.get("type") == "object":
            members = self._members(schema, root, ",", "}")
            options = [f'"{{" {members}'] if members else []
            return self._rule(" | ".join(options if schema.get("required") and members else [*options, '"{}"']))
        if schema.get("type") == "boolean" and not self._syntax.before_value.startswith('":'):
            return '("true" | "false" | "True" | "False")'
        definitions = {name: root[name] for name in ("$defs", "definitions") if name in root}
        try:
            return self._rule(_json(schema | definitions, _ON_ONE_LINE | {"lenient": True}))
        except ValueError as error:
            log.warning("A tool's parameter may be any JSON value, since its schema can't be enforced: %s", error)
            return self._rule(_json({}, _ON_ONE_LINE))

    def _rule(self, body: str, options: str = "") -> str:
        self._rules.append(f"rule{len(self._rules)}{options}: {body}")
        return f"rule{len(self._rules) - 1}"


def literal(text: str) -> str:
    """The expression for exactly this text."""
    return json.dumps(text, ensure_ascii=False) if text else ""


def _json(schema: Schema, options: dict[str, Any]) -> str:
    expression = "%json " + json.dumps(schema | {"x-guidance": options | {"coerce_one_of": True}})
    failed, messages = LLMatcher.validate_grammar_with_warnings(f"start: {expression}")
    if failed:
        raise ValueError(messages[0].partition("\n")[0])
    return expression


def _shared_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071  (these are texts)


def _as_schema(value: Any) -> Schema:
    return value if isinstance(value, dict) else {}
