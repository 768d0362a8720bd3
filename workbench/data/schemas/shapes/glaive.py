"""glaive: a whole chat in one string, with the tools as JSON in the system prompt. `markup` reads its calls."""

import json
import re

from workbench.data.records import Notes, plain
from workbench.data.schemas.registry import Object, rewrites, without

_SPEAKER = re.compile(r"(?:^|\n)\s*(SYSTEM|USER|ASSISTANT|FUNCTION RESPONSE): ?")
_ROLES = {"SYSTEM": "system", "USER": "user", "ASSISTANT": "assistant", "FUNCTION RESPONSE": "tool"}


@rewrites("record", "chat", "sample")
def glaive_chat(record: Object, notes: Notes) -> list[Object] | None:
    column = "chat" if "chat" in record else "sample"
    if not isinstance(record[column], str) or not _SPEAKER.match(record[column]):
        return None
    system = (record.get("system") or "").removeprefix("SYSTEM:")
    pieces = _SPEAKER.split(f"SYSTEM: {system}\n{record[column]}")[1:]
    messages, tools = [], []
    for speaker, text in zip(pieces[::2], pieces[1::2], strict=True):
        text = text.strip().removesuffix("<|endoftext|>").rstrip()
        if speaker == "SYSTEM":
            text, found = _split_tools(text)
            tools += found
        if text or speaker != "SYSTEM":
            messages.append({"role": _ROLES[speaker], "content": text})
    return [without(record, column, "system") | {"messages": messages} | ({"tools": tools} if tools else {})]


def _split_tools(system: str) -> tuple[str, list[Object]]:
    """The prose, and the JSON objects that end it."""
    start = re.search(r'\{\s*"name"', system)
    if not start:
        return system, []
    rest, tools = system[start.start() :], []
    while rest.startswith("{"):
        tool, end = json.JSONDecoder(strict=False).raw_decode(rest)
        tools.append(plain(tool))
        rest = rest[end:].lstrip(", \n")
    return f"{system[: start.start()].rstrip().removesuffix('-').rstrip()}\n{rest}".strip(), tools
