"""Logs → canonical rows: one for each context, with every reply trained once."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator

from workbench.config.source import LogConfig
from workbench.data.logs import definitions
from workbench.data.logs.log import Log, Turn
from workbench.data.records import notice
from workbench.data.rows import Problem, Row
from workbench.data.schemas.messages import Message


class RowMaker:
    """Remembers the replies of a source's earlier logs, since resuming or forking a session copies them."""

    def __init__(self, options: LogConfig) -> None:
        self.options = options
        self.given_tools = definitions.read_tools_file(options.tools_file) if options.tools_file else []
        self.group_of_reply: dict[bytes, str] = {}

    def rows(self, log: Log, where: str) -> Iterator[Row | Problem]:
        if reason := self._why_not(log, where):
            yield notice("log left out", where, *reason)
            return
        counts = Counter({f"{what}, left out": count for what, count in log.left_out.items()})
        group = self._group(log, where, counts)
        trained: set[Turn] = set()
        contexts = [self._messages(context, trained, counts) for context in log.contexts]
        contexts = [one for one in contexts if any(m["role"] == "assistant" and "weight" not in m for m in one)]
        calls = (call for messages in contexts for message in messages for call in message.get("tool_calls", ()))
        tools = definitions.completed(log.tools or self.given_tools, calls)
        for number, messages in enumerate(contexts, 1):
            place = f"{where}, context {number}" if len(contexts) > 1 else where
            yield Row({"messages": messages} | ({"tools": tools} if tools else {}), place, group)
        for what, count in (+counts).items():
            yield notice(what, where, f"{what}: {count}", "Nothing needs to be done.")
        if not contexts:
            yield notice("log left out", where, "the log has no reply to train", "Check the log and its filters.")

    def _why_not(self, log: Log, where: str) -> tuple[str, str] | None:
        options, day = self.options, day_of(log)
        if log.subagent and not options.subagents:
            return "a sub-agent's conversation is left out", "Add --subagents to read it."
        if not _matches(log.project or where, options.log_project):
            return f"its project is {log.project or 'not logged'}", "Change --log-project to read it."
        if (options.log_since or options.log_until) and not (
            day and (options.log_since or day) <= day <= (options.log_until or day)
        ):
            return f"its date is {day or 'not logged'}", "Change --log-since or --log-until to read it."
        if not any(_matches(model, options.log_model) for model in models_of(log) or [""]):
            return f"its model is {', '.join(models_of(log)) or 'not logged'}", "Change --log-model to read it."
        return None

    def _group(self, log: Log, where: str, counts: Counter[str]) -> str:
        """The log's own group, or that of the log which it copies. Marks the copied replies."""
        replies: dict[Turn, bytes] = {}
        for context in log.contexts:
            history = hashlib.blake2b(digest_size=12)
            for turn in (turn for turn in context if turn.role != "system"):
                history.update(json.dumps(turn.message).encode())
                if turn.role == "assistant" and turn.origin:
                    replies.setdefault(turn, history.digest() + turn.origin.encode())
        copied = [turn for turn, key in replies.items() if key in self.group_of_reply]
        for turn in copied:
            turn.context_only = True
        counts["replies that an earlier log holds too, not trained again"] += len(copied)
        own = "log-" + hashlib.blake2b((log.session or where).encode(errors="replace"), digest_size=8).hexdigest()
        group = self.group_of_reply[replies[copied[0]]] if copied else own
        self.group_of_reply.update(dict.fromkeys(replies.values(), group))
        return group

    def _messages(self, context: list[Turn], seen: set[Turn], counts: Counter[str]) -> list[Message]:
        messages: list[Message] = []
        for turn, results in _with_results(context, counts):
            if turn.role == "assistant":
                fresh = turn not in seen
                seen.add(turn)
                added = self._reply(turn, results, fresh, counts if fresh else Counter())
            else:  # most templates take a system message only at the start
                late = turn.role == "system" and any(message["role"] != "system" for message in messages[-1:])
                added = (
                    [turn.message | {"role": "user" if late else turn.role}] if turn.message["content"].strip() else []
                )
            if added and messages and _can_join(messages[-1], added[0]):
                Turn(messages[-1]).extend(added.pop(0))
            messages += added
        return messages

    def _reply(self, turn: Turn, results: list[Turn], fresh: bool, counts: Counter[str]) -> list[Message]:
        """A reply and its results, as the options want them."""
        message, options = dict(turn.message), self.options
        if not (message["content"].strip() or turn.calls):
            counts["replies without text or calls, left out"] += 1
            return []
        failed = {one.message["tool_call_id"] for one in results if one.failed}
        uses = {
            "aborted replies": options.aborted_turns if turn.aborted else "train",
            "replies with a failed call": options.failed_calls if failed else "train",
            "replies of other models": "train"
            if not turn.model or _matches(turn.model, options.log_model)
            else "context",
        }
        if failed and options.failed_calls == "drop" and any(call.get("id") not in failed for call in turn.calls):
            message["tool_calls"] = [call for call in turn.calls if call.get("id") not in failed]
            results = [one for one in results if not one.failed]
            counts["failed calls beside good ones, left out"] += len(failed)
            del uses["replies with a failed call"]
        for what, use in uses.items():
            counts[f"{what}, {'left out' if use == 'drop' else 'kept untrained'}"] += use != "train"
        if "drop" in uses.values():
            return []
        if "context" in uses.values() or turn.context_only or not fresh:
            message["weight"] = 0
        names = {call.get("id"): call["function"]["name"] for call in turn.calls}
        return [message, *(one.message | {"name": names[one.message["tool_call_id"]]} for one in results)]


def day_of(log: Log) -> str:
    return log.started[:10] if re.match(r"\d{4}-\d\d-\d\d", log.started) else ""


def models_of(log: Log) -> list[str]:
    return sorted({turn.model for context in log.contexts for turn in context if turn.model})


def _with_results(context: list[Turn], counts: Counter[str]) -> list[tuple[Turn, list[Turn]]]:
    """Each turn with the results of its calls, in the calls' order: templates that show no ids pair them by place."""
    paired: list[tuple[Turn, list[Turn]]] = []
    waiting: dict[str, list[Turn]] = {}
    for turn in context:
        if turn.role != "tool":
            paired.append((turn, []))
            waiting |= {call["id"]: paired[-1][1] for call in turn.calls if "id" in call}
        elif (results := waiting.get(turn.message.get("tool_call_id", ""))) is not None:
            results.append(turn)
        else:
            counts["results whose call is missing, left out"] += 1
    for turn, results in paired:
        place = {call.get("id"): index for index, call in enumerate(turn.calls)}
        results.sort(key=lambda one: place[one.message["tool_call_id"]])
    return paired


def _can_join(first: Message, second: Message) -> bool:
    """Many templates insist that roles alternate."""
    same = first["role"] == second["role"] != "tool" and first.get("weight") == second.get("weight")
    return same and "tool_calls" not in first


def _matches(text: str, wanted: tuple[str, ...]) -> bool:
    return not wanted or any(one.casefold() in text.casefold() for one in wanted)
