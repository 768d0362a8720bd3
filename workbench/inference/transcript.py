"""Conversations as plain text, for a judge or a reader."""

import json
from collections.abc import Sequence
from typing import Any

from workbench.data.schemas.messages import text_of
from workbench.replies.answers import as_message
from workbench.replies.parsing import Message

_LONGEST = 6000  # characters


def spoken(reply: Any) -> str:
    """A reply's words and tool calls, without its reasoning."""
    return _with_calls(as_message(reply))


def transcript(messages: Sequence[Message], longest: int = _LONGEST) -> str:
    """A long conversation loses its middle, and says so."""
    text = "\n\n".join(f"{message['role'].capitalize()}: {_with_calls(message)}" for message in messages)
    if len(text) <= longest:
        return text
    start = longest // 3
    return f"{text[:start]}\n[… {len(text) - longest:,} characters left out …]\n{text[start - longest :]}"


def _with_calls(message: Message) -> str:
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls") or ()]
    return "\n".join(filter(None, [text_of(message.get("content") or "").strip(), *calls]))
