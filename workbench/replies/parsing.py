"""From the text that a model wrote back to a canonical assistant message: reasoning, content and tool calls.

A call that is broken or cut off stays in the content as it was written, so nothing that the model said is lost.
"""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None

_REASONING_TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]"}

_FUNCTION = re.compile(r"<function=([^>\s]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_KEY_AND_VALUE = re.compile(r"\s*<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)
_NAME = re.compile(r"[\w.\-]+")
_PYTHON_WORDS = {"True": True, "False": False, "None": None}


def parse_reply(text: str, tools: Tools = None) -> Message:
    """`tools` give their types to arguments written without any, and tell an untagged call from an answer in JSON."""
    reasoning, rest = split_reasoning(text)
    content, calls = _split_calls(rest, tools)
    message: Message = {"role": "assistant", "content": content.strip()}
    if reasoning.strip():
        message["reasoning_content"] = reasoning.strip()
    if calls:
        message["tool_calls"] = calls
    return message


def settled_part(text: str, tools: Tools = None) -> Message:
    """Of a reply that is still being written, the reasoning and content that further text can only add to."""
    reasoning, rest = split_reasoning(without_begun(text, [*_REASONING_TAGS, *_REASONING_TAGS.values()]))
    content = min((rest.partition(tag)[0] for tag in _CALL_FORMATS), key=len)
    content = without_begun(content, _CALL_FORMATS).strip()
    if tools and content.startswith("{"):
        content = ""
    return {"role": "assistant", "content": content, "reasoning_content": reasoning.strip()}


def split_reasoning(text: str) -> tuple[str, str]:
    """The reasoning without its tags, and all that follows it."""
    for opening, closing in _REASONING_TAGS.items():
        # Some templates put the opening tag into the prompt, so the closing one may stand alone.
        if text.lstrip().startswith(opening) or (closing in text and opening not in text.partition(closing)[0]):
            reasoning, _, rest = text.lstrip().removeprefix(opening).partition(closing)
            return reasoning, rest
    return "", text


def opened_reasoning(prompt: str) -> str:
    """The tag with which a prompt ends, where its template starts the reasoning for the model."""
    return next((tag for tag in _REASONING_TAGS if prompt.rstrip().endswith(tag)), "")


def without_begun(text: str, marks: Iterable[str]) -> str:
    """The text without an end that could be the start of one of the marks."""
    begun = max((n for mark in marks for n in range(1, len(mark)) if text.endswith(mark[:n])), default=0)
    return text[: len(text) - begun]


def strict_json(text: str) -> Any:
    """Like `json.loads`, but raises `ValueError` for all that other parsers refuse, such as NaN."""

    def finite(word: str) -> float:
        if not math.isfinite(number := float(word)):
            raise ValueError(f"{word} is not a finite number")
        return number

    try:
        return json.loads(text, parse_constant=finite, parse_float=finite)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def _split_calls(text: str, tools: Tools) -> tuple[str, list[Message]]:
    opening = min((tag for tag in _CALL_FORMATS if tag in text), key=text.index, default=None)
    if opening is None:
        return _untagged_call(text, tools)
    closing, read = _CALL_FORMATS[opening]
    content, _, rest = text.partition(opening)
    calls: list[Message] = []
    while True:
        body, found = next(_readings(rest, closing or opening, read, tools), ("", []))
        calls += found
        rest = rest[len(body) :].removeprefix(closing) if found else rest
        between, another, rest = rest.partition(opening)
        content += between if found else opening + between
        if not another:
            return content, calls


def _readings(
    text: str, end: str, read: Callable[[str, Tools], list[Message]], tools: Tools
) -> Iterator[tuple[str, list[Message]]]:
    """The starts of the text that hold whole calls. An argument may itself contain the tag that ends one."""
    for stop in [*(match.start() for match in re.finditer(re.escape(end), text)), len(text)]:
        try:
            yield text[:stop], read(text[:stop].strip(), tools)
        except ValueError:
            continue


def _untagged_call(text: str, tools: Tools) -> tuple[str, list[Message]]:
    """Llama 3 writes a call as plain JSON."""
    try:
        calls = _json_calls(text, tools)
    except ValueError:
        return text, []
    return ("", calls) if calls[0]["function"]["name"] in _definitions(tools) else (text, [])


def _call(name: Any, arguments: Any) -> Message:
    if isinstance(arguments, str):
        arguments = strict_json(arguments)
    if not isinstance(name, str) or not name.strip() or not isinstance(arguments, dict):
        raise ValueError("a call needs a name and arguments")
    return {"type": "function", "function": {"name": name.strip(), "arguments": arguments}}


def _json_calls(body: str, tools: Tools) -> list[Message]:
    value = strict_json(body)
    calls = value if isinstance(value, list) else [value]
    if not calls or not all(isinstance(call, dict) for call in calls):
        raise ValueError("no call")
    return [_call(call.get("name"), call.get("arguments", call.get("parameters", {}))) for call in calls]


def _tagged_call(body: str, tools: Tools) -> list[Message]:
    """Inside <tool_call>: JSON (Qwen2.5, Qwen3), <function=…> (Qwen3.5), or a name and <arg_key> pairs (GLM)."""
    if function := _FUNCTION.fullmatch(body):
        name, rest, pattern = function[1], function[2].rstrip(), _PARAMETER
    elif (word := _NAME.match(body)) and ("<arg_key>" in body or body in _definitions(tools)):
        name, rest, pattern = word[0], body[word.end() :], _KEY_AND_VALUE
    else:
        return _json_calls(body, tools)
    schemas = _member(_member(_definitions(tools).get(name), "parameters"), "properties")
    arguments = {}
    while rest:
        if not (pair := pattern.match(rest)):
            raise ValueError("a broken argument")
        arguments[pair[1]] = _typed(pair[2], _member(schemas, pair[1]))
        rest = rest[pair.end() :]
    return [_call(name, arguments)]


def _mistral_calls(body: str, tools: Tools) -> list[Message]:
    name, separator, arguments = body.partition("[ARGS]")
    if body.startswith("[") or not separator:
        return _json_calls(body, tools)
    return [_call(name.partition("[CALL_ID]")[0], arguments)]


def _deepseek_calls(body: str, tools: Tools) -> list[Message]:
    calls = []
    for part in body.split(_deepseek_tag("call begin"))[1:]:
        name, _, arguments = part.strip().removesuffix(_deepseek_tag("call end")).partition(_deepseek_tag("sep"))
        if name == "function":
            name, _, arguments = arguments.strip().removesuffix("```").partition("```json")
        calls.append(_call(name, arguments))
    if not calls:
        raise ValueError("no call")
    return calls


def _deepseek_tag(words: str) -> str:
    return "<\uff5c" + f"tool {words}".replace(" ", "\u2581") + "\uff5c>"


def _typed(text: str, schema: dict[str, Any]) -> Any:
    """A value that was written without quotes: text where the tool asks for text, else JSON if it reads as that."""
    kinds = [option.get("type") for option in [schema, *schema.get("anyOf", [])] if isinstance(option, dict)]
    if any(kind == "string" or (isinstance(kind, list) and "string" in kind) for kind in kinds):
        return text
    try:
        return strict_json(text)
    except ValueError:
        return _PYTHON_WORDS.get(text, text)


def _definitions(tools: Tools) -> dict[str, dict[str, Any]]:
    functions = [_member(tool, "function") or tool for tool in tools or ()]
    return {str(function.get("name")): function for function in functions}


def _member(mapping: Any, key: str) -> dict[str, Any]:
    value = mapping.get(key) if isinstance(mapping, dict) else None
    return value if isinstance(value, dict) else {}


# By opening tag: the closing tag, if there is one, and the reader of what stands between them.
_CALL_FORMATS: dict[str, tuple[str, Callable[[str, Tools], list[Message]]]] = {
    "<tool_call>": ("</tool_call>", _tagged_call),
    "<|python_tag|>": ("", _json_calls),
    "[TOOL_CALLS]": ("", _mistral_calls),
    _deepseek_tag("calls begin"): (_deepseek_tag("calls end"), _deepseek_calls),
}
