"""Another model's markup inside a row's text: tools, calls and results in tags, and end tokens.

Left as text, it would be learned as text, beside the markup that the chat template writes itself.
"""

import json
import re
from typing import Any

from workbench.data.images.parts import message_lists, messages_of
from workbench.data.records import BadRow, Notes, excerpt
from workbench.data.schemas import tools
from workbench.data.schemas.cells import as_list, as_text, decoded
from workbench.data.schemas.messages import Message

_END_TOKENS = (
    *("<|endoftext|>", "<|im_end|>", "<|eot_id|>", "<|end_of_text|>", "<end_of_turn>", "<|end|>", "</s>"),
    *("<eos>", "<|return|>", "<|eom_id|>", "<|end_of_turn|>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
)
_TOOL_LIST = re.compile(r"<tools>\s*([\[{].*?)</tools>", re.DOTALL)
_CALL = re.compile(r"<tool_call>((?:(?!<tool_call>).)*?)</tool_call>|<functioncall>(.*)", re.DOTALL)
_RESULT = re.compile(r"<tool_response>(.*?)</tool_response>", re.DOTALL)
_ARGUMENT = re.compile(
    r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>|<parameter=(.*?)>\n?(.*?)\n?</parameter>", re.DOTALL
)
_SENTENCE = re.compile(r"(?:[^.\n]|\.(?!\s|$))+\.?[ \t]*")
_ABOUT_THE_MARKUP = re.compile(
    r"</?tool(s|_call|_response)>|function.call|function signature|may call|into functions|available tools|^# Tools"
    r"|pydantic",
    re.IGNORECASE,
)


def remove_markup(content: dict[str, Any], notes: Notes) -> None:
    """Turn the markup in a canonical row into the row's own structure, in place."""
    lists = [content[key] for key in message_lists(content)]
    if not lists:
        return
    _lift_tool_list(content, lists[0], notes)
    names = {tool["function"]["name"] for tool in content.get("tools", ())}
    for messages in lists:
        messages[:] = [split for message in messages for split in _split_results(message)]
    messages = messages_of(content)
    for message, following in zip(messages, [*messages[1:], None], strict=True):
        if message["role"] == "assistant":
            _remove_end_token(message, notes)
            answered = following is not None and following["role"] == "tool"
            if "tool_calls" not in message and _lift_calls(message, names, answered):
                what = "tool calls that are written as text are read as calls"
                notes.add("calls in text", what, "The model's chat template writes them its own way.")


def _lift_tool_list(content: dict[str, Any], messages: list[Message], notes: Notes) -> None:
    """Hermes lists the tools in the system prompt, and explains its tags there."""
    system = messages[0]["content"] if messages and messages[0]["role"] == "system" else ""
    if not (found := _TOOL_LIST.search(system)):
        return
    listing = decoded(found[1].strip())
    try:
        listed = tools.definitions(listing if isinstance(listing, list | dict) else listing.splitlines())
    except BadRow:
        if "tools" not in content:
            return  # prose that has the same tags
        listed = []
    content["tools"] = content.get("tools") or listed
    text = _CALL.sub("<tool_call>", system.replace(found[0], "\n"))
    text = _SENTENCE.sub(lambda sentence: "" if _ABOUT_THE_MARKUP.search(sentence[0]) else sentence[0], text)
    text = re.sub(r"(?m)^\{.*\}$", "", text).strip()
    messages[:1] = [{"role": "system", "content": text}] if text else []
    what = "the system prompt loses its list of tools, and its sentences on how to call them"
    notes.add("tools in the system prompt", what, "The model's chat template writes both.")


def _split_results(message: Message) -> list[Message]:
    """A message that is nothing but `<tool_response>` blocks becomes a result for each."""
    text = message["content"]
    if message["role"] not in ("tool", "user") or not isinstance(text, str) or "<tool_response>" not in text[:40]:
        return [message]
    if _RESULT.sub("", text).replace("\\n", "").strip():
        return [message]
    results = []
    for block in _RESULT.findall(text):
        result = {"role": "tool", "content": _trimmed(block)}
        wrapped = decoded(result["content"])
        if isinstance(wrapped, dict) and wrapped.keys() == {"name", "content"}:
            result |= {"content": as_text(wrapped["content"]), "name": as_text(wrapped["name"])}
        results.append(result)
    return [message | results[0]] if len(results) == 1 else results


def _lift_calls(reply: Message, names: set[str], answered: bool) -> bool:
    """Calls count as such at the end of a reply: in tags, or as bare JSON that names one of the row's tools."""
    thought, closing, text = reply["content"].rpartition("</think>")
    first = _CALL.search(text)
    if first and not _trimmed(_CALL.sub("", text[first.start() :])):
        try:
            calls = [
                call for found in _CALL.finditer(text) for call in _parse_call(_trimmed(found[1] or found[2] or ""))
            ]
        except BadRow:
            if names or answered:
                raise
            return False
        text = text[: first.start()]
    elif (names or answered) and text.lstrip().startswith(("[", "{")):
        given = as_list(text.strip())
        if not given or not all(tools.is_call(call) and (answered or call["name"] in names) for call in given):
            return False
        calls, text = tools.calls(given), ""
    else:
        return False
    reply |= {"content": (thought + closing + text).rstrip(), "tool_calls": calls}
    return True


def _parse_call(text: str) -> list[tools.Call]:
    if text.startswith(("{", "[")):
        # glaive puts the arguments' JSON between single quotes, without escaping those inside.
        return tools.calls(re.sub(r"""(?s)^(\{[^{]*"arguments": )'(\{.*\})'(\s*\})$""", r"\1\2\3", text))
    name = re.match(r"(?:<function=)?([\w.-]+)>?\s*(?:<|$)", text)  # GLM and Qwen3-Coder write XML
    if not name:
        raise BadRow("bad tool call", f"a tool call can't be read: {excerpt(text)}", "Write it as JSON.")
    pairs = ((found[1] or found[3], found[2] or found[4] or "") for found in _ARGUMENT.finditer(text))
    return [tools.call(name[1], {key: _json_or_text(value) for key, value in pairs})]


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        return text


def _trimmed(text: str) -> str:
    """Some datasets have a literal backslash and n where a line break should be."""
    return text.strip().removeprefix("\\n").removesuffix("\\n").strip()


def _remove_end_token(reply: Message, notes: Notes) -> None:
    text = reply["content"].rstrip()
    if not text.endswith(_END_TOKENS):
        return
    token = next(token for token in _END_TOKENS if text.endswith(token))
    if text.removesuffix(token).strip() and not (token == "</s>" and "<s>" in text):  # HTML's strike-through
        reply["content"] = text.removesuffix(token)
        what = f"the literal {token} is removed from the end of replies"
        notes.add("end mark removed", what, "The model's own end-of-turn token takes its place.")
