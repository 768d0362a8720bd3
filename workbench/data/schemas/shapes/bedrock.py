"""Amazon Bedrock's Converse format: parts without a type, tools in `toolConfig`, and pairs as `candidates`."""

from workbench.data.records import Notes
from workbench.data.schemas.cells import as_text, decoded
from workbench.data.schemas.registry import Object, rewrites, without


@rewrites("record", "toolConfig", "messages")
def bedrock_row(record: Object, notes: Notes) -> list[Object] | None:
    row = record
    if config := decoded(record.get("toolConfig")):
        row = without(row, "toolConfig") | {"tools": config.get("tools")}
    messages = record.get("messages")
    if isinstance(messages, list) and messages and isinstance(messages[-1], dict) and "candidates" in messages[-1]:
        replies = {
            candidate["preferenceLabel"]: [{"role": "assistant", "content": candidate["content"]}]
            for candidate in messages[-1]["candidates"]
        }
        row = row | {"messages": messages[:-1], "chosen": replies["preferred"], "rejected": replies["non-preferred"]}
    return None if row is record else [row]


@rewrites("tool", "toolSpec")
def bedrock_tool(tool: Object, notes: Notes) -> list[Object]:
    spec = tool["toolSpec"]
    return [without(spec, "inputSchema") | {"parameters": spec.get("inputSchema", {}).get("json")}]


@rewrites("part", "toolUse")
def bedrock_call(part: Object, notes: Notes) -> list[Object]:
    call = part["toolUse"]
    return [{"type": "tool_use", "id": call.get("toolUseId"), "name": call["name"], "input": call.get("input")}]


@rewrites("part", "toolResult")
def bedrock_result(part: Object, notes: Notes) -> list[Object]:
    result = part["toolResult"]
    content = [_block(block) for block in result["content"]]
    return [{"type": "tool_result", "tool_use_id": result.get("toolUseId"), "content": content}]


def _block(block: Object) -> Object:
    if "image" in block:
        return {"type": "image", **block}
    return {"text": as_text(block.get("json", block.get("text", block)))}


@rewrites("part", "reasoningContent")
def bedrock_reasoning(part: Object, notes: Notes) -> list[Object]:
    return [{"type": "thinking", "thinking": part["reasoningContent"].get("reasoningText", {}).get("text")}]
