"""Claude Code: a tree of lines, each with one block of a reply or one tool result."""

import itertools
from dataclasses import dataclass, field

from workbench.data.logs.log import (
    ABANDONED,
    LINE_BEFORE,
    Event,
    Format,
    Log,
    Turn,
    branch,
    messages_of,
    said,
    unknown_entry,
)
from workbench.data.schemas.messages import as_text

_BOOKKEEPING = ("summary", "file-history-snapshot", "queue-operation")
_LOCAL = ("<local-command-", "Caveat: The messages below")  # around commands such as /cost, which no model answers
_COMMAND = ("<command-name>", "<command-message>")


@dataclass
class _Line:
    id: str
    parent: str | None
    sidechain: bool
    reply: Turn | None = None  # shared by all lines of the reply
    results: list[Turn] = field(default_factory=list)
    prompt: Turn | None = None
    meta: bool = False
    boundary: bool = False
    summary: bool = False
    kept: tuple[str, str] | None = None  # the first and last line that a compaction keeps
    kept_first: bool = False  # before its summary


class ClaudeCode(Format):
    agent = "Claude Code"

    def __init__(self) -> None:
        self.lines: dict[str, _Line] = {}
        self.replies: dict[str, Turn] = {}
        self.results: dict[str, Turn] = {}
        self.about: Event = {}

    @staticmethod
    def recognizes(event: Event) -> bool:
        if event.get("type") in _BOOKKEEPING:
            return not event.keys().isdisjoint(("leafUuid", "messageId", "sessionId"))
        return "uuid" in event and "type" in event and not event.keys().isdisjoint(("parentUuid", "sessionId"))

    def add(self, event: Event) -> None:
        identifier = as_text(event.get("uuid"))
        if not identifier or identifier in self.lines:  # resuming can write lines again
            return
        self.about = {key: self.about.get(key) or event.get(key) for key in ("sessionId", "cwd", "timestamp")}
        boundary = event.get("subtype") == "compact_boundary"
        parent = event.get("parentUuid", LINE_BEFORE)
        if boundary or event.get("isCompactSummary"):  # the history goes on, though the context does not
            parent = event.get("logicalParentUuid") or parent or LINE_BEFORE
        line = _Line(identifier, as_text(parent) or None, bool(event.get("isSidechain")), boundary=boundary)
        self.lines[identifier] = line
        if boundary and (kept := (event.get("compactMetadata") or {}).get("preservedSegment")):
            line.kept = as_text(kept.get("headUuid")), as_text(kept.get("tailUuid"))
            line.kept_first = kept.get("anchorUuid") == identifier
        elif event.get("type") == "assistant":
            self._add_reply(line, event)
        elif event.get("type") == "user":
            self._add_prompt(line, event)
        elif event.get("type") == "attachment" and event["attachment"].get("type") == "queued_command":
            line.prompt = said("user", event["attachment"].get("prompt"))  # typed while the agent was at work
        elif isinstance(event.get("message"), dict) and event.get("type") != "system":
            raise unknown_entry(event)

    def logs(self) -> list[Log]:
        spoken = [line for line in self.lines.values() if line.reply or line.prompt or line.results]
        main = [line for line in self.lines.values() if not line.sidechain]
        leaf = next((line for line in reversed(spoken) if not line.sidechain), None)
        logs = [self._log(branch(main, leaf))] if leaf else []
        roots: dict[str, str] = {}
        sidechains: dict[str, list[_Line]] = {}
        for line in self.lines.values():
            if line.sidechain:
                roots[line.id] = roots.get(line.parent or "", line.id)
                sidechains.setdefault(roots[line.id], []).append(line)
        logs += [self._log(branch(lines, lines[-1])) for lines in sidechains.values()]
        read = {turn for log in logs for context in log.contexts for turn in context}
        for log in logs[:1]:
            log.left_out[ABANDONED] += len(set(self.replies.values()) - read)
        return logs

    def _add_reply(self, line: _Line, event: Event) -> None:
        message = event["message"]
        if event.get("isApiErrorMessage") or message.get("model") == "<synthetic>":
            return  # written by the program
        piece = messages_of("assistant", message["content"])[-1]
        fresh = Turn({"role": "assistant", "content": ""}, origin=line.id, model=as_text(message.get("model")))
        line.reply = self.replies.setdefault(as_text(message.get("id")) or line.id, fresh)
        line.reply.extend(piece)
        line.reply.aborted |= message.get("stop_reason") == "max_tokens"

    def _add_prompt(self, line: _Line, event: Event) -> None:
        content = event["message"]["content"]
        blocks = [block for block in content if isinstance(block, dict)] if isinstance(content, list) else []
        failed = {as_text(block.get("tool_use_id")) for block in blocks if block.get("is_error")}
        line.meta = bool(event.get("isMeta")) and not event.get("sourceToolUseID")
        line.summary = bool(event.get("isCompactSummary"))
        for message in messages_of("user", content):
            if message["role"] == "tool":
                line.results.append(Turn(message, failed=message.get("tool_call_id") in failed))
                self.results[message.get("tool_call_id", "")] = line.results[-1]
            else:
                line.prompt = said("user", message["content"])

    def _log(self, path: list[_Line]) -> Log:
        session, project, started = (as_text(self.about[key]) for key in ("sessionId", "cwd", "timestamp"))
        stretches: list[list[_Line]] = [[]]
        for previous, line in zip([None, *path], path, strict=False):
            if line.boundary or (line.summary and not (previous and previous.boundary)):
                stretches.append([])
            stretches[-1].append(line)
        for before, lines in itertools.pairwise(stretches):
            identifiers = [line.id for line in before]
            if lines[0].kept and set(lines[0].kept) <= set(identifiers):
                first, last = map(identifiers.index, lines[0].kept)
                at = 1 if lines[0].kept_first else 2
                lines[at:at] = before[first : last + 1]
        return Log([self._turns(lines) for lines in stretches], session, project, started, subagent=path[-1].sidechain)

    def _turns(self, lines: list[_Line]) -> list[Turn]:
        # The results of parallel calls hang on side twigs of the tree, so they are found by their call's id.
        on_branch = {turn.message.get("tool_call_id"): turn for line in lines for turn in line.results}
        turns: dict[Turn, None] = {}
        last_reply = None
        for is_reply, run in itertools.groupby(lines, lambda line: line.reply is not None):
            if not is_reply:
                for prompt in _prompts(list(run)):
                    text = prompt.message["content"]
                    if last_reply and text.startswith("[Request interrupted by user"):
                        last_reply.aborted |= "for tool use" in text or next(reversed(turns)) is last_reply
                    turns[prompt] = None
                continue
            for last_reply in (line.reply for line in run if line.reply):
                turns[last_reply] = None
                for call in last_reply.calls:
                    if found := on_branch.get(call.get("id")) or self.results.get(call.get("id", "")):
                        turns[found] = None
        return list(turns)


def _prompts(lines: list[_Line]) -> list[Turn]:
    """What was said between two replies. A meta line counts only where it is what the model answers."""
    prompts = [(line.prompt, line.meta, line.prompt.message["content"].lstrip()) for line in lines if line.prompt]
    typed = any(not meta and not text.startswith(_LOCAL + _COMMAND) for _, meta, text in prompts)
    kept: list[Turn] = []
    after_command = False
    for prompt, meta, text in prompts:
        if text.startswith("<local-command-std") and after_command:
            kept.pop()
        elif not text.startswith(_LOCAL) and (not meta or after_command or not typed):
            kept.append(prompt)
        after_command = bool(kept) and kept[-1] is prompt and text.startswith(_COMMAND)
    return kept
