"""The images among a row's messages."""

from collections.abc import Callable, Iterable
from typing import Any

Part = dict[str, Any]
_LISTS = ("messages", "prompt", "chosen", "rejected")


def messages_of(content: dict[str, Any]) -> list[dict[str, Any]]:
    return [message for key in _LISTS for message in content.get(key, ())]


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
    lists = {key: list(map(bare, content[key])) for key in _LISTS if key in content}
    return content | lists | {"images": list(map(keep, found))}
