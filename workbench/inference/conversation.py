"""Conversations as lists of canonical messages. Nothing here needs a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from workbench.data.images import embedded
from workbench.data.records import BadRow
from workbench.data.schemas.messages import untrained
from workbench.data.schemas.tools import definitions
from workbench.data.sources.library import append_row
from workbench.errors import InputError
from workbench.replies.parsing import Message, Tools, parse_reply, strict_json

_TOOL_EXAMPLE = '[{"name": "get_weather", "description": "…", "parameters": {"type": "object", "properties": {}}}]'


class TokenLogprob(NamedTuple):
    """Under the model itself, before temperature, penalties and constraints."""

    token: int
    logprob: float
    likeliest: list[tuple[int, float]]  # tokens with their log-probabilities, the likeliest first


@dataclass(frozen=True)
class Reply:
    """A reply, or as much of it as has been written."""

    text: str = ""  # with its tags
    finish: str | None = None  # "stop" or "length" once it has ended
    prompt_tokens: int = 0
    tokens: int = 0
    seconds: float = 0.0  # since its first token
    cached_tokens: int = 0  # of the prompt, which came from the prompt cache
    reasoning_tokens: int = 0  # of its `tokens`
    stop_text: str | None = None  # the one that ended it
    logprob: TokenLogprob | None = None  # of its last token, if that was asked for


def read_tools(given: Any, where: object = "Tools") -> Tools:
    """Tool definitions in the form that training gives them, from a list or its JSON text."""
    try:
        return definitions(strict_json(given.strip() or "[]") if isinstance(given, str) else given) or None
    except BadRow as bad:
        raise InputError(where, bad.what, bad.fix) from None
    except ValueError as error:
        raise InputError(where, f"is not valid JSON ({error})", f"It should look like {_TOOL_EXAMPLE}.") from None


def user_message(text: str, images: Sequence[str | Path | bytes] = ()) -> Message:
    """Each image is a file's path or its content. It is read at once, so a later change of the file is not seen."""
    if not images:
        return {"role": "user", "content": text}
    try:
        sources = [embedded(image if isinstance(image, bytes) else str(Path(image).expanduser())) for image in images]
    except BadRow as bad:
        raise InputError("Message", bad.what, bad.fix) from None
    parts = [{"type": "image", "image": source} for source in sources]
    if text:
        parts.append({"type": "text", "text": text})
    return {"role": "user", "content": parts}


def with_system(system: str | None, messages: list[Message]) -> list[Message]:
    return [{"role": "system", "content": system}, *messages] if system and system.strip() else messages


def open_calls(messages: list[Message]) -> list[Message]:
    """The functions that the last reply called and that have no result yet. Results answer calls in their order."""
    results = next((count for count, message in enumerate(reversed(messages)) if message["role"] != "tool"), None)
    if results is None:
        return []
    return [call["function"] for call in messages[-1 - results].get("tool_calls", [])[results:]]


def result_message(messages: list[Message], result: str) -> Message:
    """The message that answers the first open call."""
    if not (calls := open_calls(messages)):
        raise InputError("Tool result", "no call waits for one", "Send it as a message.")
    return {"role": "tool", "name": calls[0]["name"], "content": result}


def before_last_reply(messages: list[Message]) -> list[Message]:
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not replies:
        raise InputError("The conversation", "has no reply yet", "Send a message first.")
    return messages[: replies[-1]]


def save_correction(dataset: str, messages: list[Message], tools: Tools, corrected: str) -> Message:
    """Add the conversation to a dataset, with `corrected` in place of its last reply. Returns the new reply.

    Only that reply is trained: nobody has vouched for the earlier ones.
    """
    if not corrected.strip():
        raise InputError("Corrected reply", "is empty", "Write what the model should have said.")
    reply = parse_reply(corrected, tools)
    context = untrained(before_last_reply(messages))
    append_row(dataset, {"messages": [*context, reply]} | ({"tools": tools} if tools else {}))
    return reply
