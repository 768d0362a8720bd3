"""Factory's Droid: a line for each message, in Anthropic's blocks. Ids can repeat, so the file's order is followed."""

from workbench.data.logs.log import Event, Format, Log, Turn, nested, said, turns_of, unknown_entry
from workbench.data.schemas.cells import as_text


class Droid(Format):
    agent = "Droid"

    def __init__(self) -> None:
        self.log = Log()
        self.seen: set[str] = set()
        self.lines: list[tuple[str, list[Turn]]] = []  # since the last compaction

    @staticmethod
    def recognizes(event: Event) -> bool:
        return event.get("type") == "session_start" and not event.keys().isdisjoint(("title", "cwd", "owner"))

    def add(self, event: Event) -> None:
        kind = event.get("type")
        self.log.started = self.log.started or as_text(event.get("timestamp"))
        if kind == "session_start":
            self.log.session = as_text(event.get("callingSessionId") or event.get("id"))
            self.log.project, self.log.subagent = as_text(event.get("cwd")), bool(event.get("callingSessionId"))
        elif kind == "message":
            self._add_message(event)
        elif kind == "compaction_state":
            self._compact(event)
        elif isinstance(event.get("message"), dict):
            raise unknown_entry(event)

    def logs(self) -> list[Log]:
        return [self.log]

    def _add_message(self, event: Event) -> None:
        message, identifier = event["message"], as_text(event.get("id"))
        line = as_text([identifier, event.get("parentId"), event.get("timestamp"), message])
        if message.get("visibility") == "user_only" or (identifier and line in self.seen):
            return  # a hook's or an error's line, which no model read; or a line that was written again
        self.seen.add(line)
        turns = turns_of(message["role"], message["content"])
        for turn in turns:
            turn.origin, turn.model = identifier, as_text(message.get("modelId"))
        self.lines.append((identifier, turns))
        self.log.add(*turns)

    def _compact(self, event: Event) -> None:
        """The summary takes the place of all up to its anchor."""
        anchor, summary = nested(event, "anchorMessage", "id"), said("user", event["summaryText"])
        places = [index for index, (identifier, _) in enumerate(self.lines) if identifier == anchor]
        self.lines = self.lines[places[-1] + 1 :] if anchor and places else []
        self.log.contexts.append([summary, *(turn for _, turns in self.lines for turn in turns)])
