"""What every agent's log is read into."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from workbench.data.logs.folder import LogFolder, Records
from workbench.data.readers.files import DataFile
from workbench.data.records import BadRow, excerpt
from workbench.data.schemas import tools
from workbench.data.schemas.cells import as_text
from workbench.data.schemas.messages import Message, from_parts
from workbench.data.schemas.tools import Tool

Event = dict[str, Any]
ABANDONED = "replies on abandoned branches"
LINE_BEFORE = "the line before"  # as a parent: no line has this id


@dataclass(eq=False)
class Turn:
    """A message. The same `Turn` stands in every context that holds it, and is trained in the first."""

    message: Message
    origin: str = ""  # the same in a resumed or forked log that copies this turn
    model: str = ""
    aborted: bool = False  # a reply that was cut short
    failed: bool = False  # the result of a call that failed
    context_only: bool = False
    provisional: bool = False  # a system prompt that gives way to the first one of a capture
    tools: list[Tool] = field(default_factory=list)  # those that a logged system prompt came with

    @property
    def role(self) -> str:
        return self.message["role"]

    @property
    def calls(self) -> list[dict[str, Any]]:
        return self.message.get("tool_calls", [])

    def extend(self, more: Message) -> None:
        """Add a further piece of the same message."""
        for key in ("content", "reasoning_content"):
            if more.get(key):
                self.message[key] = "\n\n".join(filter(None, (self.message.get(key), more[key])))
        if more.get("tool_calls"):
            self.message["tool_calls"] = self.calls + more["tool_calls"]


@dataclass
class Log:
    """One conversation of an agent, as the contexts that its model had."""

    contexts: list[list[Turn]] = field(default_factory=lambda: [[]])  # a compaction begins a new one
    session: str = ""
    project: str = ""
    started: str = ""  # an ISO time
    tools: list[dict[str, Any]] = field(default_factory=list)
    agent: str = ""
    as_sent: bool = False  # as `Format.as_sent`
    subagent: bool = False
    helper: bool = False  # a sub-agent that works for the agent itself, such as one that writes a summary
    left_out: Counter[str] = field(default_factory=Counter)  # each key starts with what it counts, such as "replies"

    def add(self, *turns: Turn) -> None:
        self.contexts[-1] += turns


FORMATS: list[type["Format"]] = []


class Format(ABC):
    """Reads one agent's logs. A subclass registers itself."""

    agent: str
    as_sent = False  # the agent sends each logged prompt as a message of its own, so none is joined or changes its role
    one_record = False  # a record is a whole log, not one of its events
    name = ""  # of the file, by the time that `logs` is called

    def __init_subclass__(cls) -> None:
        FORMATS.append(cls)

    @staticmethod
    @abstractmethod
    def recognizes(event: Event) -> bool:
        """Whether one of a file's first records has what only this format has."""

    @staticmethod
    def whole_session(file: DataFile, records: Records, folder: LogFolder) -> Records | None:
        """Override this if a session spans files: all its records, or None if another file stands for it."""
        return records

    @abstractmethod
    def add(self, event: Event) -> None:
        """Take the next record. This may raise on a malformed one, which is then reported and passed over."""

    @abstractmethod
    def logs(self) -> list[Log]:
        """The conversations that the records make."""


def nested(value: Any, *keys: str) -> str:
    """The text under a path of keys, or "" if one is missing."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return as_text(value)


def messages_of(role: str, content: Any) -> list[Message]:
    return from_parts(role, content, stand_in="[{}]")


def text_of(content: Any) -> str:
    """A tool's output as text. A list that is not made of parts is data, and is written as JSON."""
    return messages_of("tool", content)[-1]["content"]


def turns_of(role: str, content: Any) -> list[Turn]:
    """A message in Anthropic's blocks or Gemini's parts, after the tool results that it holds."""
    blocks = [block for block in content if isinstance(block, dict)] if isinstance(content, list) else []
    failed = {as_text(block.get("tool_use_id")) for block in blocks if block.get("is_error")}
    turns = []
    for message in messages_of({"user": "user", "assistant": "assistant", "system": "system"}[role], content):
        if message["role"] == "tool":
            turns.append(result(message.get("tool_call_id"), message["content"], message.get("tool_call_id") in failed))
        else:
            turns.append(Turn(message) if role == "assistant" else said(role, message["content"]))
    return turns


def chat_reply(message: Event) -> Turn:
    """A reply as the Chat Completions API and LiteLLM give it."""
    calls = [
        logged_call(call["function"]["name"], call["function"].get("arguments"), call.get("id"))
        for call in message.get("tool_calls") or ()
    ]
    thoughts = "\n\n".join(as_text(block.get("thinking")) for block in message.get("thinking_blocks") or ())
    turn = said("assistant", message.get("content"))
    turn.extend({"reasoning_content": as_text(message.get("reasoning_content")) or thoughts, "tool_calls": calls})
    return turn


def said(role: str, content: Any) -> Turn:
    """A message of text alone."""
    return Turn({"role": role, "content": "\n".join(message["content"] for message in messages_of("user", content))})


def result(call_id: Any, content: Any, failed: bool = False) -> Turn:
    return Turn({"role": "tool", "content": text_of(content), "tool_call_id": as_text(call_id)}, failed=failed)


def logged_call(name: Any, arguments: Any, call_id: Any) -> dict[str, Any]:
    """A call whose arguments are free text, or the model's broken JSON, has them as its `input`."""
    if not isinstance(name, str) or not name:
        raise BadRow("bad tool call", "a tool call names no function", "Repair or remove the line.")
    try:
        return tools.call(name, tools.parse_arguments(arguments), call_id)
    except BadRow:
        return tools.call(name, {"input": arguments}, call_id)


def unknown_entry(event: Event) -> BadRow:
    what = f"the entry holds a message, but its type {excerpt(event.get('type'))} is unknown"
    return BadRow("bad log entry", what, "Repair or remove it.")


class Node(Protocol):
    id: str
    parent: str | None


AnyNode = TypeVar("AnyNode", bound=Node)


def branch(nodes: Iterable[AnyNode], leaf: AnyNode) -> list[AnyNode]:
    """The path from the root to a leaf. Where a parent's line is lost, the line before takes its place."""
    ordered = list(nodes)
    position = {node.id: index for index, node in enumerate(ordered)}
    path: dict[int, AnyNode] = {}
    index = position[leaf.id]
    while index >= 0 and index not in path:
        node = path[index] = ordered[index]
        index = -1 if node.parent is None else position.get(node.parent, index - 1)
    return list(reversed(path.values()))
