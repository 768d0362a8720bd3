"""From the text that a model wrote back to a canonical assistant message: reasoning, content and tool calls.

A call that is broken or cut off stays in the content as it was written, so nothing that the model said is lost.
"""

import json
import re
from collections.abc import Iterable

from workbench.replies.call_formats import CALL_FORMATS, CallFormat, Message, Tools, functions_by_name, read_json_calls
from workbench.replies.literals import strict_json

__all__ = ["Message", "Tools", "parse_reply", "settled_part", "split_reasoning", "strict_json"]

REASONING_TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}

# gpt-oss, Muse and Inkling write a reply as several frames, each a header and a body.
_FRAMED_STARTS = ("to=", "<|channel|>", "<|content_")
_HEADER_END = re.compile(r"<\|message\|>|<\|content_(?:text|thinking|invoke_tool_json)\|>")
_BODY_ENDS = ("<|end|>", "<|eom|>", "<|call|>", "<|return|>", "<|end_message|>")
_BODY_END = re.compile("|".join(map(re.escape, _BODY_ENDS)))
_REASONING_HEADER = re.compile(r"<\|channel\|>analysis|to=self\b|<\|content_thinking\|>")
_RECIPIENT = re.compile(r"to=functions\.([^\s<]+)")


def parse_reply(text: str, tools: Tools = None) -> Message:
    """`tools` give their types to arguments written without any, and tell an untagged call from an answer in JSON."""
    reasoning, answer = split_reasoning(text)
    content, calls = _split_calls(answer, tools)
    message: Message = {"role": "assistant", "content": content.strip()}
    if reasoning.strip():
        message["reasoning_content"] = reasoning.strip()
    if calls:
        message["tool_calls"] = calls
    return message


def tagged_text(content: str, reasoning: str, calls: list[Message]) -> str:
    """A text that `parse_reply` reads as these parts."""
    written = [f"<tool_call>{json.dumps(call['function'], ensure_ascii=False)}</tool_call>" for call in calls]
    return (f"<think>{reasoning}</think>" if reasoning else "") + content + "".join(written)


def has_broken_call(message: Message) -> bool:
    """Whether a parsed reply began a call that could not be read."""
    return any(opening in message["content"] for opening in CALL_FORMATS)


def settled_part(text: str, tools: Tools = None) -> Message:
    """Of a reply that is still being written, the reasoning and content that further text can only add to."""
    start = text.lstrip()
    if any(mark.startswith(start) for mark in _FRAMED_STARTS) or (
        start.startswith(_FRAMED_STARTS) and not _HEADER_END.search(start)
    ):
        text = ""
    tags = [*REASONING_TAGS, *REASONING_TAGS.values(), *_BODY_ENDS]
    reasoning, answer = split_reasoning(without_partial_mark(text, tags))
    content = min((answer.partition(opening)[0] for opening in CALL_FORMATS), key=len)
    content = without_partial_mark(content, CALL_FORMATS).strip()
    if tools and content.startswith("{"):  # it may become an untagged call
        content = ""
    return {"role": "assistant", "content": content, "reasoning_content": reasoning.strip()}


def split_reasoning(text: str) -> tuple[str, str]:
    """The reasoning without its tags, and all that follows it. Reasoning that was cut off leaves no answer.

    Only a reply that starts with an opening tag has any. `Renderer.decode_reply` puts that tag there when the template
    wrote it into the prompt, so a closing tag by itself is just a mention.
    """
    start = text.lstrip()
    if start.startswith(_FRAMED_STARTS) and _HEADER_END.search(start):
        return _unframe(start)
    for opening, closing in REASONING_TAGS.items():
        if start.startswith(opening):
            reasoning, _, answer = start.removeprefix(opening).partition(closing)
            return reasoning, answer
    return "", text


def opened_reasoning(prompt: str) -> str:
    """The tag with which a prompt ends, where its template starts the reasoning for the model."""
    return next((tag for tag in REASONING_TAGS if prompt.rstrip().endswith(tag)), "")


def without_partial_mark(text: str, marks: Iterable[str]) -> str:
    """The text without an end that could be the start of one of the marks, which are short."""
    longest = max((n for mark in marks for n in range(1, len(mark)) if text.endswith(mark[:n])), default=0)
    return text[: len(text) - longest]


def _unframe(text: str) -> tuple[str, str]:
    """The reasoning and the answer of a framed reply. In the answer, calls stand in tags that `CALL_FORMATS` knows."""
    reasoning = answer = ""
    for frame in _BODY_END.split(text):
        if not (header_end := _HEADER_END.search(frame)):
            continue
        header, body = frame[: header_end.end()], frame[header_end.end() :]
        if recipient := _RECIPIENT.search(header):
            answer += f"[TOOL_CALLS]{recipient[1]}[ARGS]{body}"
        elif "invoke_tool" in header_end[0]:
            answer += f"<tool_call>{body}</tool_call>"
        elif _REASONING_HEADER.search(header):
            reasoning += body
        else:
            answer += body
    return reasoning, answer


def _split_calls(text: str, tools: Tools) -> tuple[str, list[Message]]:
    opening = min((tag for tag in CALL_FORMATS if tag in text), key=text.index, default=None)
    if opening is None:
        return _untagged_call(text, tools)
    call_format = CALL_FORMATS[opening]
    content, _, rest = text.partition(opening)
    calls: list[Message] = []
    while True:
        found, rest = _read_block(rest, opening, call_format, tools)
        calls += found
        between, another, rest = rest.partition(opening)
        content += between if found else opening + between
        if not another:
            return content, calls


def _read_block(text: str, opening: str, call_format: CallFormat, tools: Tools) -> tuple[list[Message], str]:
    """The calls at the start of the text, and what follows. An argument may itself contain the tag that ends them."""
    ends = [match.start() for match in re.finditer(re.escape(call_format.closing or opening), text)]
    for end in [*ends, len(text)]:
        try:
            return call_format.read(text[:end].strip(), tools), text[end:].removeprefix(call_format.closing)
        except (ValueError, RecursionError):
            continue
    return [], text


def _untagged_call(text: str, tools: Tools) -> tuple[str, list[Message]]:
    """Llama 3 writes a call as plain JSON."""
    try:
        calls = read_json_calls(text, tools)
    except ValueError:
        return text, []
    return ("", calls) if calls[0]["function"]["name"] in functions_by_name(tools) else (text, [])
