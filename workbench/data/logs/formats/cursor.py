"""Cursor's agent transcripts: a line for each message. Most versions log calls without their ids and results."""

import re

from workbench.data.logs.log import Event, Format, Log, turns_of, unknown_entry
from workbench.data.schemas import tools
from workbench.data.schemas.cells import as_text

_HIDDEN_REASONING = re.compile(r"(?:^|\n+)\[REDACTED\]\s*\Z")


class Cursor(Format):
    agent = "Cursor"

    def __init__(self) -> None:
        self.log = Log()
        self.model = ""

    @staticmethod
    def recognizes(event: Event) -> bool:
        if event.get("type") == "cursor_session_meta":
            return True
        message = event.get("message")
        is_line = event.get("role") in ("user", "assistant") and "type" not in event
        return is_line and isinstance(message, dict) and "content" in message

    def add(self, event: Event) -> None:
        kind = event.get("type")
        if "role" in event:
            for turn in turns_of(event["role"], event["message"]["content"]):
                if turn.role == "assistant":
                    turn.message["content"], turn.model = _HIDDEN_REASONING.sub("", turn.message["content"]), self.model
                self.log.add(turn)
        elif kind == "turn_ended" and event.get("status") in ("aborted", "error"):
            for turn in self.log.contexts[-1][-1:]:
                turn.aborted = True
        elif kind == "cursor_session_meta":  # this line and the next are added by teich's export
            self.log.session, self.model = as_text(event.get("session_id")), as_text(event.get("model"))
        elif kind == "cursor_available_tools":
            self.log.tools = tools.definitions(event["tools"])
        elif isinstance(event.get("message"), dict):
            raise unknown_entry(event)

    def logs(self) -> list[Log]:
        self.log.subagent = "/subagents/" in self.name
        return [self.log]
