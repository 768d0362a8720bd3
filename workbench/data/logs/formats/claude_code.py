"""Claude Code: a tree of lines, each with one block of a reply or one tool result."""

import itertools
import re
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
    said,
    text_of,
    turns_of,
    unknown_entry,
)
from workbench.data.schemas import tools
from workbench.data.schemas.cells import as_text

_BOOKKEEPING = ("summary", "file-history-snapshot", "queue-operation")
_LOCAL = ("<local-command-", "Caveat: The messages below")  # around commands such as /cost, which no model answers
_HELPER = re.compile(r"(?:^|agent-)a(compact|prompt_suggestion|side_question)-")
_CACHE_MARK = "__SYSTEM_PROMPT_DYNAMIC_BOUNDARY__"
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
    reminder: bool = False  # the prompt is text that Claude Code added
    snapshot: Event = field(default_factory=dict)  # what it logs of the system prompt and the tools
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
        is_line = event.get("type") in ("user", "assistant", "system", "attachment", "progress") and "uuid" in event
        return is_line and not event.keys().isdisjoint(("parentUuid", "sessionId"))

    def add(self, event: Event) -> None:
        identifier = as_text(event.get("uuid"))
        if not identifier or identifier in self.lines:  # resuming can write lines again
            return
        self.about = {
            key: self.about.get(key) or event.get(key) for key in ("sessionId", "cwd", "timestamp", "agentId")
        }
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
        elif event.get("type") == "attachment":
            _add_attachment(line, event)
        elif isinstance(event.get("message"), dict) and event.get("type") != "system":
            raise unknown_entry(event)

    def logs(self) -> list[Log]:
        main = [line for line in self.lines.values() if not line.sidechain]
        logs = [self._log(main)] if any(line.reply or line.prompt for line in main) else []
        roots: dict[str, str] = {}
        sidechains: dict[str, list[_Line]] = {}
        for line in self.lines.values():
            if line.sidechain:
                roots[line.id] = roots.get(line.parent or "", line.id)
                sidechains.setdefault(roots[line.id], []).append(line)
        logs += [self._log(lines) for lines in sidechains.values()]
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
        line.meta = bool(event.get("isMeta")) and not event.get("sourceToolUseID")
        line.summary = bool(event.get("isCompactSummary"))
        for turn in turns_of("user", event["message"]["content"]):
            if turn.role == "tool":
                line.results.append(turn)
                self.results[turn.message["tool_call_id"]] = turn
            else:
                line.prompt = turn

    def _log(self, tree: list[_Line]) -> Log:
        path = branch(tree, _leaf(tree))
        stretches: list[list[_Line]] = [[]]
        for previous, line in zip([None, *path], path, strict=False):
            if line.boundary or (line.summary and not (previous and previous.boundary)):
                stretches.append([])
            stretches[-1].append(line)
        prompts = _system_prompts(tree, stretches)
        for before, lines in itertools.pairwise(stretches):
            identifiers = [line.id for line in before]
            if lines[0].kept and set(lines[0].kept) <= set(identifiers):
                first, last = map(identifiers.index, lines[0].kept)
                at = 1 if lines[0].kept_first else 2
                lines[at:at] = before[first : last + 1]
        contexts = [[prompt, *self._turns(lines)] for prompt, lines in zip(prompts, stretches, strict=True)]
        session, project, started = (as_text(self.about[key]) for key in ("sessionId", "cwd", "timestamp"))
        log = Log(contexts, session, project, started, subagent=path[-1].sidechain)
        # A sub-agent's first line has a parent only where it goes on from a conversation that this file lacks.
        names = (as_text(self.about["agentId"]), self.name.rpartition("/")[2])
        log.helper = log.subagent and (path[0].parent not in (None, LINE_BEFORE) or any(map(_HELPER.search, names)))
        return log

    def _turns(self, lines: list[_Line]) -> list[Turn]:
        # The results of parallel calls hang on side twigs of the tree, so they are found by their call's id.
        on_branch = {turn.message.get("tool_call_id"): turn for line in lines for turn in line.results}
        turns: dict[Turn, None] = {}
        last_reply = None
        for is_reply, run in itertools.groupby(lines, lambda line: line.reply is not None):
            if not is_reply:
                prompts = _prompts(list(run))
                for prompt in prompts:
                    text = prompt.message["content"]
                    if last_reply and text.startswith("[Request interrupted by user"):
                        at_once = prompt is prompts[0] and next(reversed(turns)) is last_reply
                        last_reply.aborted |= "for tool use" in text or at_once
                if prompts:  # Claude Code sends them as the blocks of one message
                    turns[said("user", [prompt.message["content"] for prompt in prompts])] = None
                continue
            for last_reply in (line.reply for line in run if line.reply):
                turns[last_reply] = None
                for call in last_reply.calls:
                    if found := on_branch.get(call.get("id")) or self.results.get(call.get("id", "")):
                        turns[found] = None
        return list(turns)


def _add_attachment(line: _Line, event: Event) -> None:
    attachment = event["attachment"]
    if attachment.get("type") == "prompt_snapshot":
        sections = attachment.get("systemPrompt") or []
        sections = [sections] if isinstance(sections, str) else [text_of(section) for section in sections]
        logged = {
            "prefix": as_text(attachment.get("cliPrefix")),
            "prompt": "\n\n".join(section for section in sections if section != _CACHE_MARK),
            "tools": tools.definitions([_tool(tool) for tool in attachment.get("tools") or ()]),
        }
        line.snapshot = {key: value for key, value in logged.items() if value}
    elif event.get("rendered"):  # newer versions log the text that the model got
        line.prompt, line.reminder = said("user", [text_of(piece["content"]) for piece in event["rendered"]]), True
    elif attachment.get("type") == "queued_command":
        line.prompt = said("user", attachment.get("prompt"))  # typed while the agent was at work


def _tool(tool: Event) -> Event:
    """`schema` is the whole definition as it was sent, or only its parameters."""
    schema = tool.get("schema") or {}
    rest = {key: value for key, value in tool.items() if key in ("name", "description", "input_schema")}
    return rest | (schema if "input_schema" in schema or not schema else {"input_schema": schema})


def _leaf(tree: list[_Line]) -> _Line:
    """The end of the last reply's branch. A shell command that the user ran after it may hang on another."""
    last_reply = next((line for line in reversed(tree) if line.reply), None)
    if last_reply is None:
        return tree[-1]
    known, descendants, leaf = {line.id for line in tree}, {last_reply.id}, last_reply
    start = next(index for index, line in enumerate(tree) if line is last_reply)
    for previous, line in itertools.pairwise(tree[start:]):
        if (line.parent if line.parent in known or line.parent is None else previous.id) in descendants:
            descendants.add(line.id)
            leaf = line if line.prompt or line.results else leaf
    return leaf


def _system_prompts(tree: list[_Line], stretches: list[list[_Line]]) -> list[Turn]:
    """One for each stretch. The first snapshot of a session lacks the tools, which follow the first reply."""
    logged: Event = {}
    for line in tree:
        logged = line.snapshot | logged
    prompts = []
    for lines in stretches:
        for line in lines:
            logged |= line.snapshot
        blocks = [logged[key] for key in ("prefix", "prompt") if key in logged]
        prompts.append(replace(said("system", blocks), tools=logged.get("tools", [])))
    return prompts


def _prompts(lines: list[_Line]) -> list[Turn]:
    """What was said between two replies. A meta line counts only where it is what the model answers."""
    prompts = [(line.prompt, line.meta, line.prompt.message["content"].lstrip()) for line in lines if line.prompt]
    reminders = {line.prompt for line in lines if line.reminder}
    typed = any(
        not (meta or prompt in reminders or text.startswith(_LOCAL + _COMMAND)) for prompt, meta, text in prompts
    )
    kept: list[Turn] = []
    after_command = False
    for prompt, meta, text in prompts:
        if text.startswith("<local-command-std") and after_command:
            kept.pop()
        elif not text.startswith(_LOCAL) and (not meta or after_command or not typed):
            kept.append(prompt)
        after_command = bool(kept) and kept[-1] is prompt and text.startswith(_COMMAND)
    return kept
