"""Codex: the items that the model saw and made, among events that repeat them or rewrite the history."""

import re

from workbench.data.logs import codex_history
from workbench.data.logs.log import Event, Format, Log, Turn, logged_call, nested, result, said, text_of
from workbench.data.schemas import tools
from workbench.data.schemas.cells import as_text
from workbench.data.schemas.messages import Message

_KINDS = ("session_meta", "response_item", "event_msg", "turn_context", "compacted")
_HELPERS = ("compact", "memory_consolidation")
# Codex tells the model these things in the user's name. They begin no turn.
_INJECTED = re.compile(
    r"\s*(<(environment_context|user_instructions|turn_aborted|user_shell_command|subagent_notification|skill)>"
    r"|# AGENTS\.md instructions)"
)
_FAILED = re.compile(
    r"^(Process exited with code|Exit code:) -?[1-9]|"
    r'"exit_code": ?-?[1-9]\d*,[^{]*\}\}$|\A(apply_patch verification )?failed',
    re.MULTILINE,
)


class Codex(Format):
    agent = "Codex"
    as_sent = True
    whole_session = staticmethod(codex_history.whole_session)

    def __init__(self) -> None:
        self.log = Log()
        self.model = self.root = ""
        self.instructions: list[Turn] = []
        self.turn_starts: list[tuple[int, int]] = []  # how many contexts there were, and turns in the last
        self.reply: Turn | None = None  # the one that further items belong to

    @staticmethod
    def recognizes(event: Event) -> bool:
        early = "record_type" in event or event.keys() - {"git"} == {"id", "timestamp", "instructions"}
        return early or (event.get("type") in _KINDS and "payload" in event)

    def add(self, event: Event) -> None:
        self.log.started = self.log.started or as_text(event.get("timestamp"))
        kind, payload = event.get("type"), event.get("payload", {})
        if kind == "response_item" or (kind and "payload" not in event):  # early releases log bare items
            self._add_item(payload or event)
        elif kind == "session_meta":
            self._begin(payload)
        elif kind == "inter_agent_communication":
            self._add_item({"type": "agent_message", "content": payload.get("content")})
        elif kind == "turn_context":
            self.model = as_text(payload.get("model")) or self.model
        elif kind == "compacted":
            self._compact(payload)
        elif kind == "event_msg" and payload.get("type") == "thread_rolled_back":
            self._roll_back(int(payload["num_turns"]))
        elif kind == "event_msg" and payload.get("type") == "turn_aborted":
            spoken = [turn for turn in self.log.contexts[-1] if turn.role == "assistant" or _is_typed(turn)]
            if spoken and spoken[-1].role == "assistant":
                spoken[-1].aborted = True

    def logs(self) -> list[Log]:
        return [self.log]

    def _begin(self, meta: Event) -> None:
        # A fork copies its parent's lines, these included, so the last one names the first session.
        self.root = as_text(meta.get("forked_from_id") or meta.get("id"))
        if not self.log.session:
            self.log.session, self.log.project = as_text(meta.get("id")), as_text(meta.get("cwd"))
            purpose = nested(meta, "source", "subagent")
            self.log.subagent = bool(purpose)
            self.log.helper = purpose in _HELPERS or bool(
                nested(meta, "source", "subagent", "other") or nested(meta, "source", "internal")
            )
        self.log.tools = self.log.tools or tools.definitions(meta.get("dynamic_tools"))
        if not self.instructions and (base := meta.get("base_instructions")):
            self.instructions = [said("system", base["text"] if isinstance(base, dict) else base)]
            # Codex has instructions for each model, and sends them without the sections on tools that are off.
            self.instructions[0].provisional = True
            self.log.add(*self.instructions)

    def _add_item(self, item: Event, copied: bool = False) -> None:
        kind = as_text(item.get("type") or "message")
        if piece := _piece_of_reply(kind, item):
            if self.reply is None:
                self.reply = Turn({"role": "assistant", "content": ""}, self.root, self.model, context_only=copied)
                self.log.add(self.reply)
            self.reply.extend(piece)
            return
        if kind == "message":
            turn = said("user" if item["role"] == "user" else "system", item["content"])
            if _is_typed(turn) and not copied:
                self.turn_starts.append((len(self.log.contexts), len(self.log.contexts[-1])))
        elif kind == "agent_message":  # from another agent
            parts = item["content"] if isinstance(item["content"], list) else [as_text(item["content"])]
            readable = [part for part in parts if part and nested(part, "type") != "encrypted_content"]
            turn = said("user", readable or "[Another agent sent a message.]")
            if len(readable) < len(parts):
                self.log.left_out["items from other agents that the log holds only in encrypted form"] += 1
            if not copied:
                self.turn_starts.append((len(self.log.contexts), len(self.log.contexts[-1])))
        elif kind.endswith("_output"):
            if kind == "tool_search_output":
                found = tools.definitions(item.get("tools"))
                self.log.tools += [tool for tool in found if tool not in self.log.tools]
            output = item.get("output", item.get("tools"))
            turn = result(item.get("call_id"), output.get("content", output) if isinstance(output, dict) else output)
            turn.failed = bool(_FAILED.search(turn.message["content"].partition("\nOutput:")[0]))
        elif kind in ("compaction", "compaction_summary", "context_compaction"):
            turn = said("user", "[The earlier conversation was summarized.]")
            self.log.left_out["summaries that the log holds only in encrypted form"] += 1
        else:
            if kind not in ("ghost_snapshot", "compaction_trigger"):
                self.log.left_out[f"items of type {kind}"] += 1
            return
        self.log.add(turn)
        self.reply = None

    def _compact(self, payload: Event) -> None:
        before, self.reply = self.log.contexts[-1], None
        if payload.get("replacement_history") is not None:
            self.log.contexts.append([*self.instructions])
            for item in payload["replacement_history"]:
                self._add_item(item, copied=True)
            self.reply = None
        else:  # Codex then keeps its instructions and all that the user said
            kept = [turn for turn in before if turn.role in ("system", "user") and not turn.context_only]
            summary = said("user", payload["message"])
            summary.context_only = True
            self.log.contexts.append([*kept, summary])

    def _roll_back(self, count: int) -> None:
        if count <= 0 or not self.turn_starts:
            return
        before, self.reply = self._replies(), None
        contexts, turns = self.turn_starts[-count:][0]
        del self.turn_starts[-count:], self.log.contexts[contexts:], self.log.contexts[-1][turns:]
        self.log.left_out["replies that were rolled back"] += before - self._replies()

    def _replies(self) -> int:
        return sum(turn.role == "assistant" and not turn.context_only for turns in self.log.contexts for turn in turns)


def _is_typed(turn: Turn) -> bool:
    return turn.role == "user" and not _INJECTED.match(turn.message["content"])


def _piece_of_reply(kind: str, item: Event) -> Message | None:
    if kind == "message" and item["role"] == "assistant":
        return {"content": text_of(item["content"])}
    if kind == "reasoning":
        parts = item.get("content") or item.get("summary") or []
        return {"reasoning_content": "\n\n".join(as_text(part.get("text")) for part in parts)}
    if kind == "custom_tool_call":
        return {"tool_calls": [logged_call(item["name"], {"input": item["input"]}, item.get("call_id"))]}
    if kind in ("function_call", "local_shell_call", "tool_search_call"):
        name = item["name"] if kind == "function_call" else kind.removesuffix("_call")
        return {"tool_calls": [logged_call(name, item.get("arguments", item.get("action")), item.get("call_id"))]}
    return None
