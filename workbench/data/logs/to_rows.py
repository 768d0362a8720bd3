"""Logs → canonical rows: one for each context, with every reply trained once."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator

from workbench.config.source import LogConfig
from workbench.data.logs import definitions
from workbench.data.logs.calls import unwanted_calls
from workbench.data.logs.captures import CAPTURABLE, Capture, read_captures, use_notice
from workbench.data.logs.log import Log, Turn
from workbench.data.records import notice, parse_json
from workbench.data.rows import Problem, Row
from workbench.data.schemas.messages import Message
from workbench.data.schemas.tools import Tool

GROUP_PREFIX = "log-"
_EMPTY = "replies without text or calls, left out"
_UNANSWERED = "calls whose result the log lacks"


class RowMaker:
    """Remembers the replies of a source's earlier logs, since resuming or forking a session copies them."""

    def __init__(self, options: LogConfig) -> None:
        self.options = options
        self.given_tools = definitions.read_tools_file(options.tools_file) if options.tools_file else []
        self.captures = read_captures(options.captures)
        self._real_tools: dict[str, Tool] = {}  # of the context that is being read
        self._group_of_reply: dict[bytes, str] = {}
        self._helpers: list[str] = []

    def rows(self, log: Log, where: str) -> Iterator[Row | Problem]:
        """A log's rows, and a notice for each kind of thing that they leave out."""
        if reason := self._reason_to_skip(log, where):
            yield notice("log left out", where, *reason, unit="logs")
            return
        if _is_helper(log):
            self._helpers.append(where)
            return
        counts = Counter({f"{what}, left out": count for what, count in log.left_out.items()})
        group = self._group(log, where, counts)
        seen: set[Turn] = set()
        capture = None if log.subagent else self.captures.get(log.agent)  # a sub-agent has a prompt of its own
        contexts, captured = [], False
        for context in log.contexts:
            logged = {tool["function"]["name"]: tool for turn in context for tool in turn.tools}
            known = list(logged.values()) or log.tools or self.given_tools
            if capture and not logged and not self.given_tools:
                known, captured = [*capture.tools, *(tool for tool in log.tools if tool not in capture.tools)], True
            self._real_tools = {tool["function"]["name"]: tool for tool in known}
            messages = self._messages(context, log.as_sent, seen, counts)
            if any(map(_is_trained, messages)):
                if capture and messages[0]["role"] != "system":
                    messages, captured = [*_captured_prompt(capture, log), *messages], True
                elif capture and capture.system and context[0].provisional and context[0].message["content"].strip():
                    messages[0], captured = _captured_prompt(capture, log)[0], True
                contexts.append((known, messages))
        calls = [call for _, messages in contexts for message in messages for call in message.get("tool_calls", ())]
        for number, (known, messages) in enumerate(contexts, 1):
            tools = definitions.completed(known, calls)
            place = f"{where}, context {number}" if len(contexts) > 1 else where
            yield Row({"messages": messages} | ({"tools": tools} if tools else {}), place, group)
        if captured and contexts:
            what = f"what it lacks of the system prompt and tools comes from the capture of {log.agent}"
            yield notice(use_notice(log.agent), where, what, "To do without, give --captures none.", unit="logs")
        elif not capture and any(not known or messages[0]["role"] != "system" for known, messages in contexts):
            yield from self._capture_advice(log, where)
        yield from _notices(log, where, counts, replies=len(seen))
        if not contexts:
            what = "the log has no reply to train"
            yield notice("log left out", where, what, "Check the log and its filters.", unit="logs")

    def last_notices(self) -> Iterator[Problem]:
        """What is said once for all of a source's logs."""
        if places := list(dict.fromkeys(self._helpers)):
            what = f"warm-ups and helpers, such as those that write summaries, are left out: {len(places)}"
            yield notice("helpers left out", places[0], what, "They are not sub-agents at work.", len(places), "logs")

    def _capture_advice(self, log: Log, where: str) -> Iterator[Problem]:
        name = CAPTURABLE.get(log.agent)
        if name and not log.subagent and self.options.captures != "none":
            what = f"it lacks the system prompt or the tools that {log.agent} sends, so training won't show them"
            fix = f"Capture them in the Data tab, or with `workbench agent capture {name}`."
            yield notice(f"no capture of {log.agent}", where, what, fix, unit="logs")

    def _reason_to_skip(self, log: Log, where: str) -> tuple[str, str] | None:
        options, day = self.options, day_of(log)
        if log.subagent and not options.subagents and not _is_helper(log):
            return "a sub-agent's conversation is left out", "Add --subagents to read it."
        if not _matches(log.project or where, options.log_project):
            return f"its project is {log.project or 'not logged'}", "Change --log-project to read it."
        in_span = day and (options.log_since or day) <= day <= (options.log_until or day)
        if (options.log_since or options.log_until) and not in_span:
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
        copied = [turn for turn, key in replies.items() if key in self._group_of_reply]
        for turn in copied:
            turn.context_only = True
        counts["replies that an earlier log holds too, not trained again"] += len(copied)
        session = hashlib.blake2b((log.session or where).encode(errors="replace"), digest_size=8).hexdigest()
        group = self._group_of_reply[replies[copied[0]]] if copied else GROUP_PREFIX + session
        self._group_of_reply.update(dict.fromkeys(replies.values(), group))
        return group

    def _messages(self, context: list[Turn], as_sent: bool, seen: set[Turn], counts: Counter[str]) -> list[Message]:
        messages: list[Message] = []
        paired = _with_results(context, counts)
        last_reply = next((turn for turn, _ in reversed(paired) if turn.role == "assistant"), None)
        begun = False  # whether anything but system prompts has been said
        for turn, results in paired:
            if turn.role == "assistant":
                fresh = turn not in seen
                seen.add(turn)
                added = self._reply(turn, results, fresh, counts if fresh else Counter())
                if added and not begun and _is_trained(added[0]):
                    added[0]["weight"] = 0
                    counts["replies that nothing prompted, kept untrained"] += 1
                if added and _is_trained(added[0]) and turn is not last_reply:
                    counts[_UNANSWERED] += max(len(turn.calls) - len(results), 0)
            elif turn.message["content"].strip():  # most templates take a system message only at the start
                added = [turn.message | {"role": "user" if begun and not as_sent else turn.role}]
            else:
                added = []
            begun = begun or any(message["role"] != "system" for message in added)
            if added and messages and _can_join(messages[-1], added[0], as_sent):
                Turn(messages[-1]).extend(added.pop(0))
            messages += added
        return messages

    def _reply(self, turn: Turn, results: list[Turn], fresh: bool, counts: Counter[str]) -> list[Message]:
        """A reply and its results, as the options want them."""
        message, options = dict(turn.message), self.options
        if not (message["content"].strip() or turn.calls):
            counts[_EMPTY] += 1
            return []
        uses: dict[str, str] = {}
        if turn.aborted or any(map(_is_cut_off, turn.calls)):
            uses["aborted replies"] = options.aborted_turns
        if turn.model and not _matches(turn.model, options.log_model):
            uses["replies of other models"] = "context"
        failed = {result.message["tool_call_id"] for result in results if result.failed}
        unwanted = unwanted_calls(turn, results, self._real_tools)
        for what in unwanted:
            uses[f"replies with {what}"] = "context" if options.failed_calls == "auto" else options.failed_calls
            if options.failed_calls == "train":
                counts[f"replies with {what}, trained"] += 1
        if failed and options.failed_calls == "drop" and any(call.get("id") not in failed for call in turn.calls):
            message["tool_calls"] = [call for call in turn.calls if call.get("id") not in failed]
            results = [result for result in results if not result.failed]
            counts["failed calls beside good ones, left out"] += len(failed)
        elif failed and options.failed_calls != "auto":
            uses["replies with a failed call"] = options.failed_calls
        counts.update(
            f"{what}, {'left out' if use == 'drop' else 'kept untrained'}"
            for what, use in uses.items()
            if use != "train"
        )
        if "drop" in uses.values():
            return []
        if "context" in uses.values() or turn.context_only or not fresh:
            message["weight"] = 0
        names = {call.get("id"): call["function"]["name"] for call in turn.calls}
        return [message, *(result.message | {"name": names[result.message["tool_call_id"]]} for result in results)]


def _captured_prompt(capture: Capture, log: Log) -> list[Message]:
    """An agent's prompt may name the folder that it works in."""
    folder = log.project or capture.folder
    return [{"role": "system", "content": text.replace(capture.folder, folder)} for text in capture.system]


def day_of(log: Log) -> str:
    return log.started[:10] if re.match(r"\d{4}-\d\d-\d\d", log.started) else ""


def models_of(log: Log) -> list[str]:
    return sorted({turn.model for context in log.contexts for turn in context if turn.model})


def _notices(log: Log, where: str, counts: Counter[str], replies: int) -> Iterator[Problem]:
    """Each thing that is counted names its unit, as in "aborted replies"."""
    for what, count in (+counts).items():
        unit = re.findall("replies|calls|results|items|summaries|$", what)[0] or "entries"
        fix = "The replies after them are trained without it." if what == _UNANSWERED else "Nothing needs to be done."
        yield notice(what, where, f"{what}: {count}", fix, count, unit)
    unread = sum(count for what, count in log.left_out.items() if what.startswith("replies"))
    lost, logged = unread + counts[_EMPTY], unread + replies
    if 2 * lost > logged > 2:
        fix = (
            "Unless most of the session was undone, the log is damaged or of a newer format: check it with `data show`."
        )
        yield notice("log loses most replies", where, f"{lost} of its {logged} replies are left out", fix, unit="logs")


def _is_helper(log: Log) -> bool:
    """Agents start sub-agents for their own upkeep too: to warm a cache, or to sum up another conversation."""
    if log.helper or not log.subagent:
        return log.helper
    first = next((turn for turn in log.contexts[0] if turn.role != "system"), None)
    return first is None or first.role != "user" or first.message["content"].strip() == "Warmup"


def _is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and "weight" not in message


def _is_cut_off(call: Message) -> bool:
    """Arguments that start as JSON and don't end as such are kept as `input`, by `logged_call`."""
    arguments = call["function"]["arguments"]
    if arguments.keys() != {"input"} or not re.match(r'\s*\{\s*"', str(arguments["input"])):
        return False
    try:
        parse_json(str(arguments["input"]))
    except ValueError:
        return True
    return False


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
        results.sort(key=lambda result: place[result.message["tool_call_id"]])
    return paired


def _can_join(first: Message, second: Message, as_sent: bool) -> bool:
    """Many templates insist that roles alternate. Prompts that a server would get apart are left to the renderer."""
    if as_sent and first["role"] != "assistant":
        return False
    same = first["role"] == second["role"] != "tool" and first.get("weight") == second.get("weight")
    return same and "tool_calls" not in first


def _matches(text: str, wanted: tuple[str, ...]) -> bool:
    return not wanted or any(part.casefold() in text.casefold() for part in wanted)
