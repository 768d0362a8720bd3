"""Messages in any common spelling → canonical messages."""

import json
from typing import Any

from workbench.data.records import BadRow, excerpt
from workbench.data.schemas import images, tools
from workbench.data.schemas.columns import simple

Message = dict[str, Any]

_ROLES = {
    simple(alias): role
    for role, aliases in {
        "system": "system developer",
        "user": "user human prompter",
        "assistant": "assistant gpt chatgpt model bot ai",
        "call": "function_call tool_call",
        "tool": "tool function observation ipython function_response tool_response tool_result",
    }.items()
    for alias in aliases.split()
}
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")


def is_message(value: Any) -> bool:
    keys = {simple(key) for key in value} if isinstance(value, dict) else set()
    if keys == {"role"} and simple(str(*value.values())) in _ROLES:  # one that has lost its content
        return True
    return not keys.isdisjoint(_ROLE_KEYS) and not keys.isdisjoint((*_CONTENT_KEYS, "toolcalls", "functioncall"))


def conversation(value: Any) -> list[Message]:
    given = tools.as_list(value)
    columns = list(given[0].values()) if len(given) == 1 and isinstance(given[0], dict) else []
    if len(columns) > 1 and all(isinstance(one, list) and len(one) == len(columns[0]) for one in columns):
        # Older `datasets` turn a list of objects into an object of lists.
        given = [dict(zip(given[0], values, strict=True)) for values in zip(*columns, strict=True)]
    messages: list[Message] = []
    for number, one in enumerate(given, 1):
        try:
            _add(messages, one)
        except BadRow as bad:
            raise BadRow(bad.kind, f"in message {number}, {bad.what}", bad.fix) from None
    return messages


def as_text(value: Any) -> str:
    """A cell or a content as text. Numbers and structured answers are written as JSON."""
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def text_of(content: str | list[Message]) -> str:
    """A canonical message's content without its images."""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def from_parts(role: str, content: Any, image: str | None = None) -> list[Message]:
    """The message that a content makes, after the tool results among its parts. `image` stands in for images."""
    texts: list[str] = []
    parts: list[Message] = []  # up to the last image
    thoughts, calls, results = [], [], []
    for part in content if _has_parts(role, content) else [as_text(content)]:
        if not isinstance(part, dict):
            texts.append(as_text(part))
            continue
        kind = simple(str(part.get("type") or ("image" if part.get("image") else "text")))
        if kind in ("text", "inputtext", "outputtext", "summarytext", "reasoningtext", "refusal"):
            if not any(key in part for key in _CONTENT_KEYS):
                raise BadRow("bad message", f"a part has no text: {excerpt(part)}", 'Give it a "text".')
            texts.append(as_text(_first(part, _CONTENT_KEYS)))
        elif kind in ("thinking", "reasoning", "redactedthinking"):
            thoughts.append(as_text(_first(part, ("thinking", "reasoning", *_CONTENT_KEYS))))
        elif kind in ("tooluse", "toolcall", "functioncall"):
            calls += tools.calls(part.get("value") or part)
        elif kind == "toolresult":
            result = from_parts("tool", part.get("content"), image)[-1]
            results.append(result | ({"tool_call_id": str(part["tool_use_id"])} if part.get("tool_use_id") else {}))
        elif image is not None:
            texts.append(image.format("image" if "image" in kind else kind))
        elif kind in ("image", "imageurl", "inputimage"):
            if role not in ("user", "tool"):
                raise BadRow("bad message", f"the {role} has an image", "Move it to a user's message.")
            parts += [*_text_part(texts), images.part_for(images.reference(part))]
            texts = []
        else:
            what = f"a part of type {excerpt(part.get('type'))} can't be trained"
            raise BadRow("not text", what, "Keep only text, images, reasoning, tool calls and results.")
    message: Message = {"role": role, "content": parts + _text_part(texts) if parts else _joined(texts)}
    if any(thoughts):
        message["reasoning_content"] = _joined(thoughts)
    if calls:
        message["tool_calls"] = calls
    return results if results and not (message["content"] or calls) else [*results, message]


def _add(messages: list[Message], given: Any) -> None:
    fields = {simple(key): value for key, value in given.items()} if isinstance(given, dict) else {}
    named, content = _first(fields, _ROLE_KEYS), _first(fields, _CONTENT_KEYS)
    if named is None:
        raise BadRow("bad message", f"there is no role: {excerpt(given)}", 'Write it as {"role": …, "content": …}.')
    role = _ROLES.get(simple(str(named)))
    if role is None:
        raise BadRow("unknown role", f"the role {excerpt(named)} is unknown", "Use system, user, assistant or tool.")
    if role == "call":
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        messages[-1].setdefault("tool_calls", []).extend(tools.calls(content or "?"))
    else:
        messages += from_parts(role, content)
    message = messages[-1]
    calls = tools.calls(_first(fields, ("toolcalls", "functioncall")))
    if message["role"] == "assistant":
        if reasoning := _first(fields, ("reasoningcontent", "reasoning", "thinking")):
            message["reasoning_content"] = as_text(reasoning)
        if calls:
            message["tool_calls"] = calls  # where parts hold calls too, they are the same ones
        if not _is_trained(_first(fields, ("weight", "loss", "train"))):
            message["weight"] = 0
        elif not (message["content"].strip() or "tool_calls" in message or "reasoning_content" in message):
            raise BadRow("empty reply", "the assistant's reply is empty", "Fill it in, or remove it.")
    elif calls or "tool_calls" in message or "reasoning_content" in message:
        raise BadRow("bad message", f"the {role} has tool calls or reasoning", "Only the assistant can have them.")
    elif content is None and role != "tool":
        raise BadRow("bad message", f"the {role}'s message has no content", 'Give it a "content".')
    elif role == "tool":
        kept = {"tool_call_id": fields.get("toolcallid"), "name": fields.get("name")}
        message |= {key: str(value) for key, value in kept.items() if value}


def _is_trained(weight: Any) -> bool:
    word = str(weight).strip().lower().removesuffix(".0")
    if word not in ("none", "", "1", "true", "0", "false"):
        raise BadRow("bad message", f"the weight is {excerpt(weight)}", "Give 0 (context only) or 1 (trained).")
    return word not in ("0", "false")


def _has_parts(role: str, content: Any) -> bool:
    """A tool may return a list that is data, even one whose objects have a `type`."""
    if not isinstance(content, list):
        return False
    if role != "tool":
        return True
    kinds = ("text", "input_text", "output_text", "image", "image_url", "input_image", "tool_result", "tool_reference")
    return bool(content) and all(isinstance(part, dict) and part.get("type") in kinds for part in content)


def _text_part(texts: list[str]) -> list[Message]:
    return [{"type": "text", "text": text}] if (text := _joined(texts)) else []


def _joined(texts: list[str]) -> str:
    """Parts with a line break between them, unless they bring their own white space."""
    pieces: list[str] = []
    for text in filter(None, texts):
        pieces.append("\n" + text if pieces and not (pieces[-1][-1].isspace() or text[0].isspace()) else text)
    return "".join(pieces)


def _first(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        if fields.get(key) is not None:
            return fields[key]
    return None
