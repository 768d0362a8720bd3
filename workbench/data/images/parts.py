"""The images among a row's messages."""

from collections.abc import Callable, Iterable
from typing import Any

Part = dict[str, Any]


def is_labelled_reply(content: dict[str, Any]) -> bool:
    """Whether it is a row for KTO. A row of prompts may have columns of the same names."""
    return isinstance(content.get("completion"), list) and isinstance(content.get("label"), bool)


def message_lists(content: dict[str, Any]) -> list[str]:
    """The keys of a canonical row that hold messages."""
    keys: list[str] = [key for key in ("messages", "prompt", "chosen", "rejected") if key in content]
    return [*keys, "completion"] if is_labelled_reply(content) else keys


def messages_of(content: dict[str, Any]) -> list[dict[str, Any]]:
    return [message for key in message_lists(content) for message in content[key]]


def image_parts(messages: Iterable[dict[str, Any]]) -> list[Part]:
    lists = (message["content"] for message in messages if isinstance(message.get("content"), list))
    return [part for parts in lists for part in parts if part.get("type") == "image"]


def sources(messages: Iterable[dict[str, Any]]) -> list[str]:
    return [part["image"] for part in image_parts(messages)]


def written(content: dict[str, Any], keep: Callable[[str], str] = str) -> dict[str, Any]:
    """A row as files hold it: with bare placeholders, and in `images` what `keep` makes of each source."""

    def bare(message: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(message.get("content"), list):
            return message
        return message | {"content": [{"type": "image"} if "image" in part else part for part in message["content"]]}

    found = sources(messages_of(content))
    if not found:
        return content
    lists = {key: list(map(bare, content[key])) for key in message_lists(content)}
    return content | lists | {"images": list(map(keep, found))}
