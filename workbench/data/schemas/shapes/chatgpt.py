"""ChatGPT's export: a conversation is a tree in `mapping`, and `current_node` ends the branch that the user saw."""

from workbench.data.records import Notes
from workbench.data.schemas.cells import as_text, decoded
from workbench.data.schemas.registry import Object, rewrites

_NOT_SAID = ("reasoning_recap", "model_editable_context")


@rewrites("record", "mapping")
def chatgpt_export(record: Object, notes: Notes) -> list[Object] | None:
    if not isinstance(record["mapping"], dict) or record.keys().isdisjoint(("current_node", "title")):
        return None
    nodes = dict(record["mapping"])
    path, identifier = [], record.get("current_node") or next(reversed(nodes), None)
    while node := nodes.pop(identifier, None):
        path.append(node)
        identifier = node.get("parent")
    if any(node.get("message") for node in nodes.values()):
        what = "messages that were edited or written again are left out"
        notes.add("other branches", what, "The branch that was last shown is read.")
    found = (_message(node["message"], notes) for node in reversed(path) if node.get("message"))
    messages = [message for message in found if message]
    if not any(message["role"] in ("assistant", "tool_call") for message in messages):
        notes.add("conversation left out", "a conversation has no reply", "Nothing needs to be done.")
        return []
    return [{"messages": messages}]


def _message(given: Object, notes: Notes) -> Object | None:
    role, content = given["author"]["role"], given["content"]
    kind, text = content.get("content_type"), _text(content, notes)
    if kind == "user_editable_context":  # custom instructions
        role, text = (
            "system",
            "\n\n".join(filter(None, (content.get("user_profile"), content.get("user_instructions")))),
        )
    elif kind == "thoughts":
        text = "\n\n".join(as_text(thought.get("content")) for thought in content["thoughts"])
    if kind in _NOT_SAID or not text.strip():
        return None
    if kind == "thoughts":
        return {"role": "assistant", "reasoning_content": text}
    if role == "tool":
        return {"role": "tool", "name": given["author"].get("name"), "content": text}
    if role == "assistant" and given.get("recipient", "all") != "all":
        arguments = decoded(text) if isinstance(decoded(text), dict) else {"input": text}
        return {"role": "tool_call", "content": {"name": given["recipient"], "arguments": arguments}}
    ending = ((given.get("metadata") or {}).get("finish_details") or {}).get("type")
    return {
        "role": role,
        "content": text,
        "finish_reason": "length" if ending in ("max_tokens", "interrupted") else None,
    }


def _text(content: Object, notes: Notes) -> str:
    texts = []
    for part in content.get("parts") or [content.get("text") or content.get("result")]:
        if isinstance(part, dict) and "text" not in part:
            what = "images and recordings are not in the export's JSON"
            notes.add("attachments left out", what, "Each is written as [attachment].")
            texts.append("[attachment]")
        else:
            texts.append(as_text(part["text"] if isinstance(part, dict) else part))
    return "\n".join(texts)
