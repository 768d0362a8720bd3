"""Logs that are one JSON object: SWE-agent's `.traj`, and the Agent Trajectory Interchange Format."""

from typing import Any

from workbench.data.logs.log import Event, Log, Turn, logged_call, result, said
from workbench.data.schemas import tools
from workbench.data.schemas.messages import as_text


class SweAgent:
    agent = "SWE-agent"
    one_record = True

    def __init__(self) -> None:
        self.by_agent: dict[str, Log] = {}

    @staticmethod
    def recognizes(event: Event) -> bool:
        return isinstance(event.get("history"), list) and not event.keys().isdisjoint(
            ("trajectory", "environment", "info")
        )

    def add(self, event: Event) -> None:
        config = tools.decoded(event.get("replay_config"))
        model = _nested(config, "agent", "model", "name")
        project = _nested(config, "problem_statement", "id") or as_text(event.get("environment"))
        for entry in event["history"]:
            fresh = Log(project=project, subagent=bool(self.by_agent))
            log = self.by_agent.setdefault(as_text(entry.get("agent") or next(iter(self.by_agent), "main")), fresh)
            if entry["role"] == "tool":
                log.add(result((entry.get("tool_call_ids") or [entry.get("tool_call_id")])[0], entry["content"]))
                continue
            turn = said(entry["role"] if entry["role"] in ("system", "assistant") else "user", entry.get("content"))
            if turn.role == "assistant":
                calls = [
                    logged_call(call["function"]["name"], call["function"].get("arguments"), call.get("id"))
                    for call in entry.get("tool_calls") or ()
                ]
                thoughts = [as_text(block.get("thinking")) for block in entry.get("thinking_blocks") or ()]
                reasoning = as_text(entry.get("reasoning_content")) or "\n\n".join(thoughts)
                turn.extend({"tool_calls": calls, "reasoning_content": reasoning})
                turn.model, turn.context_only = model, bool(entry.get("is_demo"))
            log.add(turn)

    def logs(self) -> list[Log]:
        return list(self.by_agent.values())


class Atif:
    agent = "ATIF"
    one_record = True

    def __init__(self) -> None:
        self.found: list[Log] = []

    @staticmethod
    def recognizes(event: Event) -> bool:
        return str(event.get("schema_version")).startswith("ATIF") and "steps" in event

    def add(self, event: Event) -> None:
        agent = event.get("agent") or {}
        log = Log(session=as_text(event.get("session_id")), tools=tools.definitions(agent.get("tool_definitions")))
        log.project = _nested(agent, "extra", "cwd")
        if self.found:
            log.subagent, log.session = True, self.found[0].session
        self.found.append(log)
        for step in event["steps"]:
            log.started = log.started or as_text(step.get("timestamp"))
            if step["source"] == "agent" and step.get("is_copied_context"):
                log.left_out["replies copied from an earlier trajectory"] += 1
            else:
                _add_step(log, step, as_text(step.get("model_name") or agent.get("model_name")))
        for embedded in event.get("subagent_trajectories") or ():
            self.add(embedded)

    def logs(self) -> list[Log]:
        return self.found


def _add_step(log: Log, step: Event, model: str) -> None:
    results = (step.get("observation") or {}).get("results") or ()
    if _nested(step, "extra", "context_management", "boundary") == "replace":
        instructions = [turn for turn in log.contexts[0][:1] if turn.role == "system"]
        summaries = [one["content"] for one in results if one.get("content")] or [step.get("message")]
        log.contexts.append([*instructions, *(said("user", summary) for summary in summaries)])
        return
    turn = said({"agent": "assistant", "user": "user", "system": "system"}[step["source"]], step.get("message"))
    if turn.role == "assistant":
        calls = [
            logged_call(call["function_name"], call.get("arguments"), call.get("tool_call_id"))
            for call in step.get("tool_calls") or ()
        ]
        turn.extend({"tool_calls": calls, "reasoning_content": as_text(step.get("reasoning_content"))})
        turn.model, turn.context_only = model, step.get("llm_call_count") == 0  # a rule made this step, not a model
    log.add(turn, *(_observed(turn, one) for one in results))


def _observed(step: Turn, observed: Event) -> Turn:
    call_id = observed.get("source_call_id") or (step.calls[0].get("id") if len(step.calls) == 1 else None)
    return result(call_id, observed.get("content")) if call_id else said("user", observed.get("content"))


def _nested(value: Any, *keys: str) -> str:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return as_text(value)
