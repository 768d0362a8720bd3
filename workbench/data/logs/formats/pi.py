"""pi: a tree of entries, or in its first format a list."""

from dataclasses import dataclass

from workbench.data.logs.log import (
    ABANDONED,
    LINE_BEFORE,
    Event,
    Format,
    Log,
    Turn,
    branch,
    messages_of,
    result,
    said,
    unknown_entry,
)
from workbench.data.schemas.messages import as_text

# pi's own words, as its model reads them
_SUMMARIES = {
    "compaction": "The conversation history before this point was compacted into the following summary:"
    "\n\n<summary>\n{}\n</summary>",
    "branch_summary": "The following is a summary of a branch that this conversation came back from:"
    "\n\n<summary>\n{}</summary>",
}


@dataclass
class _Entry:
    id: str
    parent: str | None
    turn: Turn | None = None
    first_kept: str | None = None  # set on a compaction


class Pi(Format):
    agent = "pi"

    def __init__(self) -> None:
        self.log = Log()
        self.entries: list[_Entry] = []

    @staticmethod
    def recognizes(event: Event) -> bool:
        if event.get("type") == "session":
            return "id" in event and ("cwd" in event or "version" in event)
        return event.get("type") == "message" and isinstance(event.get("message"), dict) and "uuid" not in event

    def add(self, event: Event) -> None:
        kind = event.get("type")
        if kind == "session":
            self.log.session, self.log.project = as_text(event.get("id")), as_text(event.get("cwd"))
            self.log.started = as_text(event.get("timestamp"))
            return
        # The first format has no ids, and names an entry by its line, where the header is 0.
        identifier = as_text(event.get("id")) or f"line {len(self.entries) + 1}"
        entry = _Entry(identifier, as_text(event.get("parentId", LINE_BEFORE)) or None)
        self.entries.append(entry)
        if kind == "message":
            entry.turn = _turn(event["message"])
        elif kind == "custom_message":
            entry.turn = said("user", event["content"])
        elif kind in ("compaction", "branch_summary"):
            entry.turn = said("user", _SUMMARIES[kind].format(as_text(event["summary"])))
        elif isinstance(event.get("message"), dict):
            raise unknown_entry(event)
        if kind == "compaction":
            entry.first_kept = as_text(event.get("firstKeptEntryId")) or f"line {event.get('firstKeptEntryIndex')}"
        if entry.turn:
            entry.turn.origin = as_text(event.get("timestamp")) + identifier

    def logs(self) -> list[Log]:
        path = branch(self.entries, self.entries[-1]) if self.entries else []
        position = {entry.id: index for index, entry in enumerate(path)}
        for index, entry in enumerate(path):
            if entry.turn and entry.first_kept:
                kept = path[position.get(entry.first_kept, index) : index]
                self.log.contexts.append([entry.turn, *(one.turn for one in kept if one.turn and not one.first_kept)])
            elif entry.turn:
                self.log.add(entry.turn)
        abandoned = (entry.turn for entry in self.entries if entry.turn and entry.id not in position)
        self.log.left_out[ABANDONED] += sum(turn.role == "assistant" for turn in abandoned)
        return [self.log]


def _turn(message: Event) -> Turn | None:
    role = message["role"]
    if role == "assistant":
        reply = messages_of("assistant", message["content"])[-1]
        aborted = message.get("stopReason") in ("aborted", "error", "length")
        return Turn(reply, model=as_text(message.get("model")), aborted=aborted)
    if role == "toolResult":
        return result(message["toolCallId"], message.get("content") or "", bool(message.get("isError")))
    if role == "bashExecution":  # a command that the user ran
        output = f"```\n{message['output']}\n```" if message.get("output") else "(no output)"
        return None if message.get("excludeFromContext") else said("user", f"Ran `{message['command']}`\n{output}")
    return said("system" if role == "system" else "user", message["content"])
