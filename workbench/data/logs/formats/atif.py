"""The Agent Trajectory Interchange Format: one JSON object with `steps`."""

from workbench.data.logs.log import Event, Format, Log, Turn, logged_call, nested, result, said
from workbench.data.schemas import tools
from workbench.data.schemas.cells import as_text


class Atif(Format):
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
        log.project = nested(agent, "extra", "cwd")
        if self.found:
            log.subagent, log.session = True, self.found[0].session
        self.found.append(log)
        for step in event["steps"]:
            log.started = log.started or as_text(step.get("timestamp"))
            _add_step(log, step, as_text(step.get("model_name") or agent.get("model_name")))
        for embedded in event.get("subagent_trajectories") or ():
            self.add(embedded)

    def logs(self) -> list[Log]:
        return self.found


def _add_step(log: Log, step: Event, model: str) -> None:
    results = (step.get("observation") or {}).get("results") or ()
    if nested(step, "extra", "context_management", "boundary") == "replace":
        instructions = [turn for turn in log.contexts[0][:1] if turn.role == "system"]
        summaries = [observed["content"] for observed in results if observed.get("content")] or [step.get("message")]
        log.contexts.append([*instructions, *(said("user", summary) for summary in summaries)])
        return
    turn = said({"agent": "assistant", "user": "user", "system": "system"}[step["source"]], step.get("message"))
    if turn.role == "assistant":
        calls = [
            logged_call(call["function_name"], call.get("arguments"), call.get("tool_call_id"))
            for call in step.get("tool_calls") or ()
        ]
        turn.extend({"tool_calls": calls, "reasoning_content": as_text(step.get("reasoning_content"))})
        by_rule = step.get("llm_call_count") == 0  # no model made this step
        turn.model, turn.context_only = model, by_rule or bool(step.get("is_copied_context"))
    log.add(turn, *(_observed(turn, observed) for observed in results))


def _observed(step: Turn, observed: Event) -> Turn:
    call_id = observed.get("source_call_id") or (step.calls[0].get("id") if len(step.calls) == 1 else None)
    return result(call_id, observed.get("content")) if call_id else said("user", observed.get("content"))
