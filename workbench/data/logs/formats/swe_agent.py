"""SWE-agent: a `.traj` file, whose `history` holds the messages."""

from workbench.data.logs.log import Event, Format, Log, chat_reply, nested, result, said
from workbench.data.schemas.cells import as_text, decoded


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
            if entry["role"] == "assistant":
                turn = chat_reply(entry)
                turn.model, turn.context_only = model, bool(entry.get("is_demo"))
            else:
                turn = said("system" if entry["role"] == "system" else "user", entry.get("content"))
            log.add(turn)

    def logs(self) -> list[Log]:
        return list(self.by_agent.values())
