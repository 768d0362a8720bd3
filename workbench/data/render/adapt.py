"""Put canonical messages in the form that a template expects, and notice what it would lose."""

import hashlib
import re

from workbench.data.render.encoder import Encoder, broken
from workbench.data.render.jinja import Refusal
from workbench.data.render.probes import ANSWER, CALL, QUESTION, RESULT, SYSTEM, TOOLS, Message
from workbench.data.render.template import Template
from workbench.data.schemas.messages import text_of

# Replies of a model whose prompt opens the reasoning have only the closing tag.
_INLINE_REASONING = re.compile(r"(?:\s*<think>(.*?)</think>|(?!.*<think>)(.*?)</think>\n)\s*(.*)", re.DOTALL)
_THINK_TAG = re.compile("</?think>")


class MessageAdapter:
    """Finds by probing which shapes of conversation a template keeps, and rewrites the others."""

    def __init__(self, template: Template, encoder: Encoder, keeps_reasoning: bool) -> None:
        self._as_text, self._keeps_reasoning = encoder.as_text, keeps_reasoning
        call = CALL["tool_calls"][0]
        other = call | {"id": "call00002", "function": {"name": "Qztool", "arguments": {"key": "Qzother"}}}
        asking = CALL | {"tool_calls": [call | {"id": "call_1"}]}
        long_id: list[Message] = [QUESTION, asking, RESULT | {"tool_call_id": "call_1"}]
        inline = ANSWER | {"content": "<think>Qzthought</think>Qzanswer"}
        self._any_ids = template.keeps(long_id, TOOLS)
        self.parallel_calls = template.keeps([QUESTION, CALL | {"tool_calls": [call, other]}], TOOLS)
        self._text_beside_calls = template.keeps([QUESTION, CALL | ANSWER], TOOLS)
        self._late_system = template.keeps([QUESTION, ANSWER, SYSTEM, QUESTION])
        self._users_in_a_row = template.keeps([QUESTION | {"content": "Qzfirst"}, QUESTION])
        self._inline_reasoning = (
            not template.reasoning_marks and "<think>" not in template.header and template.keeps([QUESTION, inline])
        )

    def adapt(self, messages: list[Message]) -> tuple[list[Message], set[str]]:
        """The messages for the template, and what had to be changed for it."""
        adapted: list[Message] = []
        changes = set()
        waiting: list[Message] = []  # calls without a result so far
        for index, given in enumerate(messages):
            message = {key: value for key, value in given.items() if value is not None}
            message["content"] = _content(message)
            if message["role"] == "assistant":
                if not self._keeps_reasoning and (message := separate_reasoning(message)).pop("reasoning_content", ""):
                    changes.add("reasoning is left out, since --thinking is off")
                message = self._reply(message, index)
                waiting = list(message.get("tool_calls", []))
                if waiting and message["content"].strip() and not self._text_beside_calls:
                    changes.add("the template drops the text beside a tool call")
            else:
                message = self._as_text(message)
            if message["role"] == "tool":
                self._link(message, waiting)
            if message["role"] == "system" and adapted and not self._late_system:
                changes.add("a later system message became a user message")
                message["role"] = "user"
            if not self._users_in_a_row and adapted and adapted[-1]["role"] == message["role"] == "user":
                changes.add("user messages in a row were joined")
                message["content"] = _joined(adapted.pop()["content"], "\n\n", message["content"])
            adapted.append(message)
        return adapted, changes

    def _reply(self, message: Message, index: int) -> Message:
        inline = self._inline_reasoning and message["content"].lstrip().startswith("<think>")
        if not inline and not message.get("reasoning_content"):
            message = separate_reasoning(message)
        reasoning, calls = message.pop("reasoning_content", ""), message.pop("tool_calls", [])
        message["content"] = self._as_text(message["content"], in_reply=True)
        if not inline:  # templates cut a reply at these tags, wherever they stand
            message["content"] = _THINK_TAG.sub(broken, message["content"])
        if reasoning.strip():
            message["reasoning_content"] = message["thinking"] = self._as_text(reasoning)
        if len(calls) > 1 and not self.parallel_calls:
            raise Refusal("it can't write several tool calls in one reply")
        if calls:
            message["tool_calls"] = [
                call | {"id": self._id(call.get("id") or f"call{index:03}{number:02}")}
                for number, call in enumerate(self._as_text(calls))
            ]
        return message

    def _link(self, result: Message, waiting: list[Message]) -> None:
        """Templates look a result's call up by id or by name, so it gets both."""
        if "tool_call_id" in result:
            result["tool_call_id"] = self._id(result["tool_call_id"])
        matching = [call for call in waiting if call["id"] == result.get("tool_call_id")] or waiting
        if matching:
            result.setdefault("tool_call_id", matching[0]["id"])
            result.setdefault("name", matching[0]["function"]["name"])
            waiting.remove(matching[0])

    def _id(self, given: str) -> str:
        # Mistral's templates take nine letters or digits, and nothing else.
        return given if self._any_ids else hashlib.sha256(str(given).encode()).hexdigest()[:9]


def separate_reasoning(reply: Message) -> Message:
    """Move reasoning that is written in <think> tags at the start of a reply to `reasoning_content`."""
    found = _INLINE_REASONING.match(text_of(reply.get("content") or ""))
    return reply | {"reasoning_content": (found[1] or found[2] or "").strip(), "content": found[3]} if found else reply


def _content(message: Message) -> str | list[Message]:
    """Text; or where there are images, parts that don't say where those come from."""
    content = message.get("content", "")
    kinds = {part.get("type") for part in content} - {"text"} if isinstance(content, list) else set()
    if not kinds:
        return text_of(content)
    if kinds != {"image"} or message["role"] not in ("user", "tool"):
        raise Refusal(f"the {message['role']}'s message holds a part that is not text")
    return [{"type": "image"} if part["type"] == "image" else part for part in content]


def _joined(*contents: str | list[Message]) -> str | list[Message]:
    parts: list[Message] = []
    for content in contents:
        parts += [{"type": "text", "text": content}] if isinstance(content, str) else content
    return _content({"role": "user", "content": parts})
