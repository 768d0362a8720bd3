"""pi: a tree of entries, or in its first format a list."""

from dataclasses import dataclass, field, replace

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
    text_of,
    unknown_entry,
)
from workbench.data.schemas.cells import as_text
from workbench.data.schemas.tools import Tool, definitions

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
    prompt: "_Prompt | None" = None  # a change to the system prompt; on a compaction, all of it
    first_kept: str | None = None  # set on a compaction
    tail: list[Turn] | None = None  # what a compaction keeps, where it holds that itself
    target: str = ""  # the entry that a `context_edit` removes, or whose content it replaces with `turn`'s


@dataclass
class _Prompt:
    """A system message. Later ones add text, set or remove sections by name, and add or remove tools."""

    texts: list[str] = field(default_factory=list)
    sections: dict[str, str | None] = field(default_factory=dict)
    tools: dict[str, Tool | None] = field(default_factory=dict)

    @classmethod
    def of(cls, message: Event) -> "_Prompt":
        sections = {name: text and as_text(text) for name, text in (message.get("sections") or {}).items()}
        removed = dict.fromkeys(as_text(tool["name"]) for tool in message.get("toolsRemoved") or ())
        added = {tool["function"]["name"]: tool for tool in definitions(message.get("toolsAdded"))}
        return cls([text_of(message.get("content") or "")], sections, removed | added)

    def then(self, change: "_Prompt") -> "_Prompt":
        return _Prompt(self.texts + change.texts, self.sections | change.sections, self.tools | change.tools)

    def turn(self, is_update: bool = False) -> Turn:
        sections = [
            f'Updated system prompt section "{name}":\n\n{text}' if text else f'Removed system prompt section "{name}".'
            for name, text in self.sections.items()
        ]
        texts = [*self.texts, *(sections if is_update else self.sections.values())]
        return replace(said("system", "\n\n".join(filter(None, texts))), tools=list(filter(None, self.tools.values())))


class Pi(Format):
    agent = "pi"
    as_sent = True

    def __init__(self) -> None:
        self.log = Log()
        self.entries: list[_Entry] = []

    @staticmethod
    def recognizes(event: Event) -> bool:
        if event.get("type") == "session":
            return "id" in event and ("cwd" in event or "version" in event)
        message = event.get("message") if event.get("type") == "message" else None
        return isinstance(message, dict) and not message.keys().isdisjoint(("stopReason", "toolCallId", "sections"))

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
        if kind == "message" and event["message"]["role"] == "system":
            entry.prompt = _Prompt.of(event["message"])
        elif kind == "message":
            entry.turn = _turn(event["message"])
        elif kind == "custom_message":
            entry.turn = said("user", event["content"])
        elif kind in _SUMMARIES:
            entry.turn = said("user", _SUMMARIES[kind].format(as_text(event["summary"])))
        elif kind == "context_edit":
            entry.target, entry.turn = as_text(event["targetId"]), _replacement(event["replacement"])
        elif isinstance(event.get("message"), dict):
            raise unknown_entry(event)
        if kind == "compaction":
            entry.first_kept = as_text(event.get("firstKeptEntryId")) or f"line {event.get('firstKeptEntryIndex')}"
            entry.prompt = _Prompt.of(event["systemMessage"]) if event.get("systemMessage") else None
            if "retainedTail" in event:
                kept = (_turn(message) for message in event["retainedTail"] if message["role"] != "system")
                entry.tail = [replace(turn, context_only=True) for turn in kept if turn]
        if entry.turn:
            entry.turn.origin = as_text(event.get("timestamp")) + identifier

    def logs(self) -> list[Log]:
        path = branch(self.entries, self.entries[-1]) if self.entries else []
        _Replay(self.log).run(path)
        on_path = {entry.id for entry in path}
        abandoned = (entry.turn for entry in self.entries if entry.turn and entry.id not in on_path)
        self.log.left_out[ABANDONED] += sum(turn.role == "assistant" for turn in abandoned)
        return [self.log]


class _Replay:
    """Builds the contexts that the model had along one branch."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self.prompt = _Prompt()
        self.turns: dict[str, Turn] = {}  # by entry, as last edited
        self.inherited = 0  # how many of the context's turns it had from its start

    def run(self, path: list[_Entry]) -> None:
        position = {entry.id: index for index, entry in enumerate(path)}
        for index, entry in enumerate(path):
            if entry.target:
                self._edit(entry)
            elif entry.turn and entry.first_kept:
                self.prompt = entry.prompt or self.prompt
                before = path[position.get(entry.first_kept, index) : index]
                kept = [self.turns[earlier.id] for earlier in before if earlier.id in self.turns]
                self._restart([self.prompt.turn(), entry.turn, *(kept if entry.tail is None else entry.tail)])
            elif entry.prompt:
                self._change_prompt(entry.prompt)
            elif entry.turn:
                self.turns[entry.id] = entry.turn
                self.log.add(entry.turn)

    def _change_prompt(self, change: _Prompt) -> None:
        """Before any reply, and in a session that began without one, the prompt leads. Later changes stand in place."""
        context, is_first = self.log.contexts[-1], self.prompt == _Prompt()
        self.prompt = self.prompt.then(change)
        if is_first or not self._has_new_reply(0):
            context[:] = [self.prompt.turn(), *(turn for turn in context if turn.role != "system")]
        else:
            context.append(change.turn(is_update=True))

    def _edit(self, edit: _Entry) -> None:
        if (target := self.turns.pop(edit.target, None)) is None:
            return
        edited = []
        if edit.turn:
            content = edit.turn.message if target.role == "assistant" else {"content": edit.turn.message["content"]}
            kept = {key: value for key, value in target.message.items() if key in ("role", "tool_call_id")}
            edited = [replace(target, message=content | kept, context_only=True)]
            self.turns[edit.target] = edited[0]
        if target not in self.log.contexts[-1]:
            return
        place = self.log.contexts[-1].index(target)
        if self._has_new_reply(place + 1):  # those replies saw it as it was
            self._restart(list(self.log.contexts[-1]))
        elif target.role == "assistant" and place >= self.inherited:
            self.log.left_out["replies that were edited out of the context"] += 1
        self.log.contexts[-1][place : place + 1] = edited
        if place < self.inherited and not edited:
            self.inherited -= 1

    def _has_new_reply(self, start: int) -> bool:
        return any(turn.role == "assistant" for turn in self.log.contexts[-1][max(start, self.inherited) :])

    def _restart(self, turns: list[Turn]) -> None:
        self.log.contexts.append(turns)
        self.inherited = len(turns)


def _replacement(given: object) -> Turn | None:
    content = given["content"] if isinstance(given, dict) else given
    return None if given is None else Turn(messages_of("assistant", content)[-1] | {"role": "user"})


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
    return said("user", message["summary"] if role.endswith("Summary") else message["content"])
