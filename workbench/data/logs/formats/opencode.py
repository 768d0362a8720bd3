"""OpenCode, as `opencode export` writes it: messages made of parts, where a tool part holds its call and its result."""

import datetime

from workbench.data.logs.log import Event, Format, Log, Turn, logged_call, nested, result, said
from workbench.data.schemas.cells import as_text

# OpenCode's own words, as its model reads them
_STAND_INS = {"compaction": "What did we do so far?", "subtask": "The following tool was executed by the user"}
_BOOKKEEPING = ("step-finish", "snapshot", "patch", "retry", "agent")


class OpenCode(Format):
    agent = "OpenCode"
    as_sent = True
    one_record = True

    def __init__(self) -> None:
        self.log = Log()
        self.messages: list[tuple[Event, list[Turn]]] = []  # since the last compaction

    @staticmethod
    def recognizes(event: Event) -> bool:
        messages = event.get("messages")
        first = messages[0] if isinstance(messages, list) and messages else None
        return "info" in event and isinstance(first, dict) and {"info", "parts"} <= first.keys()

    def add(self, event: Event) -> None:
        info, log = event["info"], self.log
        log.session, log.subagent = as_text(info.get("parentID") or info.get("id")), bool(info.get("parentID"))
        log.project = as_text(info.get("directory"))
        if created := nested(info, "time", "created"):
            log.started = datetime.datetime.fromtimestamp(float(created) / 1000, datetime.UTC).isoformat()
        reverted = False
        for message in event["messages"]:
            reverted = reverted or message["info"].get("id") == (nested(info, "revert", "messageID") or False)
            is_reply = {"user": False, "assistant": True}[message["info"]["role"]]
            turns = self._replies(message) if is_reply else [_request(message)]
            if reverted:
                log.left_out["replies that were reverted"] += sum(turn.role == "assistant" for turn in turns)
            elif is_reply and message["info"].get("summary"):
                self._compact(message, turns)
            else:
                self.messages.append((message, turns))
                log.add(*turns)

    def logs(self) -> list[Log]:
        return [self.log]

    def _compact(self, summary: Event, turns: list[Turn]) -> None:
        """The new context has the request for a summary, the summary, and any tail that the request keeps."""
        if summary["info"].get("error") or not self.messages:
            return
        *before, request = self.messages
        tail_start = next(
            (part.get("tail_start_id") for part in request[0]["parts"] if part["type"] == "compaction"), None
        )
        identifiers = [message["info"].get("id") for message, _ in before]
        tail = before[identifiers.index(tail_start) :] if tail_start and tail_start in identifiers else []
        for turn in turns:
            turn.context_only = True  # another prompt wrote it
        self.messages = [request, (summary, turns), *tail]
        self.log.contexts.append([turn for _, kept in self.messages for turn in kept])

    def _replies(self, message: Event) -> list[Turn]:
        """Each step is a reply of its own, followed by its results."""
        info, steps = message["info"], list[list[Turn]]()
        for part in message["parts"]:
            kind = part["type"]
            if kind == "step-start" or not steps:
                reply = Turn(
                    {"role": "assistant", "content": ""}, nested(info, "time", "created"), nested(info, "modelID")
                )
                steps.append([reply])
            if kind in ("text", "reasoning"):
                reply.extend({"content" if kind == "text" else "reasoning_content": as_text(part["text"])})
            elif kind == "tool":
                state = part["state"]
                reply.extend({"tool_calls": [logged_call(part["tool"], state.get("input"), part["callID"])]})
                if state["status"] in ("completed", "error"):
                    failed = state["status"] == "error" or nested(state, "metadata", "exit") not in ("", "0")
                    steps[-1].append(result(part["callID"], state.get("output", state.get("error")), failed))
                else:
                    reply.aborted = True
            elif kind not in ("step-start", *_BOOKKEEPING):
                self.log.left_out[f"items of type {kind}"] += 1
        if steps and (info.get("error") or info.get("finish") == "length"):
            steps[-1][0].aborted = True
        return [turn for step in steps for turn in step]


def _request(message: Event) -> Turn:
    return said("user", "\n".join(filter(None, map(_asked, message["parts"]))))


def _asked(part: Event) -> str:
    if part["type"] == "text":
        return "" if part.get("ignored") else as_text(part["text"])
    # A text file or a folder is followed by a text part with its content.
    if part["type"] == "file" and part.get("mime") not in ("text/plain", "application/x-directory"):
        return "[image]" if as_text(part.get("mime")).startswith("image") else "[file]"
    return _STAND_INS.get(part["type"], "")
