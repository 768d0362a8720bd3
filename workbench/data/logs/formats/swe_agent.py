"""SWE-agent: a `.traj` file, whose `history` holds the messages."""

from workbench.data.logs.log import Event, Format, Log, logged_call, nested, result, said
from workbench.data.schemas.cells import decoded
from workbench.data.schemas.messages import as_text


class SweAgent(Format):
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
        config = decoded(event.get("replay_config"))
        model = nested(config, "agent", "model", "name")
        project = nested(config, "problem_statement", "id") or as_text(event.get("environment"))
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
