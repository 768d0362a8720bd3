"""Gemini CLI: one JSON object, or lines that append a message, write one again, rewind, or set all of them."""

from typing import Any

from workbench.data.logs.log import Event, Format, Log, Turn, logged_call, messages_of, result, turns_of
from workbench.data.schemas.cells import as_text


class GeminiCli(Format):
    agent = "Gemini CLI"

    def __init__(self) -> None:
        self.found: list[Log] = []
        self.history: dict[str, list[Turn]] = {}  # by the message's id

    @staticmethod
    def recognizes(event: Event) -> bool:
        return {"sessionId", "projectHash"} <= event.keys()

    def add(self, event: Event) -> None:
        if not self.found or (self.recognizes(event) and event["sessionId"] != self.found[-1].session):
            self._close_context()
            self.history = {}
            log = Log([], as_text(event.get("sessionId")), started=as_text(event.get("startTime")))
            log.subagent = event.get("kind") == "subagent"
            self.found.append(log)
        if "$rewindTo" in event:
            self._rewind(event["$rewindTo"])
        elif "messages" in (whole := event.get("$set", event)):
            self._set(whole["messages"])
        elif "type" in event:
            self.history[as_text(event["id"])] = _turns(event)

    def logs(self) -> list[Log]:
        self._close_context()
        return self.found

    def _rewind(self, identifier: str) -> None:
        identifiers = list(self.history)
        for undone in identifiers[identifiers.index(identifier) if identifier in self.history else 0 :]:
            replies = [turn for turn in self.history.pop(undone) if turn.role == "assistant"]
            self.found[-1].left_out["replies that were rewound"] += len(replies)

    def _set(self, messages: list[Event]) -> None:
        """A list that lacks earlier messages is a compression, and begins a context."""
        history = {as_text(message.get("id", number)): _turns(message) for number, message in enumerate(messages)}
        if any(turns and identifier not in history for identifier, turns in self.history.items()):
            self._close_context()
            for turn in (turn for turns in history.values() for turn in turns):
                turn.context_only = True
        else:
            history |= self.history
        self.history = history

    def _close_context(self) -> None:
        if not self.found:
            return
        context: list[Turn] = []
        answered: set[str] = set()  # newer versions log a result with its call, and again as the user's next message
        for turn in (turn for turns in self.history.values() for turn in turns):
            call_id = turn.message.get("tool_call_id")
            if call_id not in answered:
                context.append(turn)
            answered = answered | {call_id} if call_id else set()
        self.found[-1].contexts.append(context)


def _turns(message: Event) -> list[Turn]:
    content = message.get("content")
    parts = [content] if isinstance(content, dict) else content
    if message["type"] == "user":
        *results, last = turns_of("user", parts)
        is_command = last.role == "user" and last.message["content"].startswith(("/", "?"))  # no model is sent these
        return results if is_command else [*results, last]
    if message["type"] != "gemini":
        return []  # a notice or an error on the screen
    reply = Turn(messages_of("assistant", parts)[-1], as_text(message.get("id")), as_text(message.get("model")))
    if thoughts := message.get("thoughts"):
        reply.message["reasoning_content"] = "\n\n".join(map(_thought, thoughts))
    calls = message.get("toolCalls") or ()
    if calls:
        reply.message["tool_calls"] = [logged_call(call["name"], call.get("args"), call["id"]) for call in calls]
    reply.aborted = any(call.get("status") == "cancelled" for call in calls)
    answered = (call for call in calls if call.get("result") is not None)
    return [reply, *(result(call["id"], _output(call["result"]), call.get("status") == "error") for call in answered)]


def _thought(thought: Event) -> str:
    subject = f"**{thought['subject']}**\n" if thought.get("subject") else ""
    return subject + as_text(thought.get("description"))


def _output(parts: Any) -> str:
    """A function's response is an object with its `output` or its `error`."""
    texts = []
    for part in parts if isinstance(parts, list) else [parts]:
        if isinstance(part, dict) and "functionResponse" in part:
            response = part["functionResponse"].get("response") or {}
            texts.append(as_text(response.get("output", response.get("error", response))))
        else:
            texts.append(messages_of("user", [part])[-1]["content"])
    return "\n".join(texts)
