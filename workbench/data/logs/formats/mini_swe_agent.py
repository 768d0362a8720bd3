"""mini-swe-agent: one JSON object with the `messages` of a run, as chat messages or as the Responses API's items."""

from workbench.data.logs.log import Event, Format, Log, Turn, chat_reply, nested, result, said
from workbench.data.schemas.messages import conversation


class MiniSweAgent(Format):
    agent = "mini-swe-agent"
    one_record = True

    def __init__(self) -> None:
        self.log = Log()

    @staticmethod
    def recognizes(event: Event) -> bool:
        named = nested(event, "trajectory_format").startswith("mini-swe-agent") or nested(event, "info", "mini_version")
        return bool(named) and "messages" in event

    def add(self, event: Event) -> None:
        self.log.project = nested(event, "instance_id")
        for message in event["messages"]:
            if message.get("role") != "exit":  # the run's result, which no model reads
                turns = _turns(message)
                for turn in turns:
                    turn.model = nested(event, "info", "config", "model", "model_name")
                self.log.add(*turns)

    def logs(self) -> list[Log]:
        return [self.log]


def _turns(message: Event) -> list[Turn]:
    failed = nested(message, "extra", "returncode") not in ("", "0")
    if message.get("type") == "function_call_output":
        return [result(message["call_id"], message["output"], failed)]
    if "role" not in message:  # a whole response
        return [Turn(reply, aborted=message.get("status") == "incomplete") for reply in conversation(message["output"])]
    if message["role"] == "tool":
        return [result(message["tool_call_id"], message["content"], failed)]
    if message["role"] != "assistant":
        return [said({"system": "system", "user": "user"}[message["role"]], message["content"])]
    reply = chat_reply(message)
    choices = ((message.get("extra") or {}).get("response") or {}).get("choices") or [{}]
    reply.aborted = choices[0].get("finish_reason") == "length"
    return [reply]
