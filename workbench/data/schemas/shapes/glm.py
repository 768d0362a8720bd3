"""GLM: tools on the system message, a call named in `metadata`, and ChatGLM3's call and result in one message."""

from workbench.data.records import Notes
from workbench.data.schemas.cells import as_list
from workbench.data.schemas.registry import Object, rewrites, without


@rewrites("record", "messages", "conversations")
def glm_tools(record: Object, notes: Notes) -> list[Object] | None:
    column = "messages" if "messages" in record else "conversations"
    if not isinstance(record[column], list) or not record[column]:
        return None
    first, *rest = record[column]
    if not isinstance(first, dict) or not first.get("tools") or record.get("tools"):
        return None
    kept = [without(first, "tools")] if first.get("content") else []
    return [record | {column: kept + rest, "tools": as_list(first["tools"])}]


@rewrites("message", "metadata")
def glm_call(message: Object, notes: Notes) -> list[Object] | None:
    name, content = message["metadata"], message.get("content")
    if message.get("role") != "assistant" or not isinstance(name, str) or not name.isidentifier():
        return None
    if not isinstance(content, str) or not content.lstrip().startswith("{"):
        return None
    return [without(message, "metadata") | {"role": "tool_call", "content": {"name": name, "arguments": content}}]


@rewrites("message", "observation")
def glm_exchange(message: Object, notes: Notes) -> list[Object] | None:
    if message.get("role") != "tool" or "parameters" not in message:
        return None
    call = {"name": message["name"], "arguments": message["parameters"]}
    return [
        without(message, "name", "parameters", "observation") | {"role": "tool_call", "content": call},
        {"role": "tool", "name": message["name"], "content": message["observation"]},
    ]
