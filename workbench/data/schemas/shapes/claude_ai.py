"""Claude's export: `chat_messages`, in which a reply holds its own tool results."""

import itertools

from workbench.data.records import Notes
from workbench.data.schemas.cells import as_list, as_text
from workbench.data.schemas.registry import Object, rewrites


@rewrites("record", "chat_messages")
def claude_export(record: Object, notes: Notes) -> list[Object] | None:
    given = as_list(record["chat_messages"])
    if not all(isinstance(message, dict) and "sender" in message for message in given):
        return None
    messages = [split for message in _last_branch(given, notes) for split in _messages(message, notes)]
    if not any(message["role"] == "assistant" for message in messages):
        notes.add("conversation left out", "a conversation has no reply", "Nothing needs to be done.")
        return []
    return [{"messages": messages}]


def _last_branch(given: list[Object], notes: Notes) -> list[Object]:
    if not given or "parent_message_uuid" not in given[-1]:
        return given
    others, path = {message["uuid"]: message for message in given[:-1]}, [given[-1]]
    while parent := others.pop(path[-1].get("parent_message_uuid"), None):
        path.append(parent)
    if others:
        what = "messages that were edited or written again are left out"
        notes.add("other branches", what, "The branch of the last message is read.")
    return path[::-1]


def _messages(message: Object, notes: Notes) -> list[Object]:
    blocks = [{"type": "text", "text": file.get("extracted_content")} for file in message.get("attachments") or ()]
    if len(message.get("files") or ()) > len(blocks):
        notes.add("attachments left out", "images are not in the export's JSON", "Each is written as [attachment].")
        blocks.append({"type": "text", "text": "[attachment]"})
    blocks += message.get("content") or [{"type": "text", "text": message.get("text")}]
    parts = [part for block in blocks if (part := _part(block, notes))]
    return [
        {"role": "user" if are_results else message["sender"], "content": list(run)}
        for are_results, run in itertools.groupby(parts, lambda part: part["type"] == "tool_result")
    ]


def _part(block: Object, notes: Notes) -> Object | None:
    kind = block["type"]
    if kind in ("text", "voice_note"):
        return {"type": "text", "text": block["text"]} if as_text(block.get("text")).strip() else None
    if kind == "tool_result":
        texts = [
            as_text(item.get("text", item) if isinstance(item, dict) else item) for item in as_list(block["content"])
        ]
        return block | {"content": "\n".join(texts)}
    if kind in ("thinking", "tool_use"):
        return block
    if kind != "token_budget":
        notes.add("unused parts", f"parts of type {kind!r} are left out", "They are not trained.")
    return None
