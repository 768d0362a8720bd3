"""OpenHands: actions and observations, among changes of state."""

from workbench.data.logs.log import Event, Format, Log, Turn, chat_reply, logged_call, result, said, text_of
from workbench.data.schemas import tools
from workbench.data.schemas.cells import as_text

_UNSEEN = ("null", "agent_state_changed", "change_agent_state", "recall", "condensation_request")


class OpenHands(Format):
    agent = "OpenHands"

    def __init__(self) -> None:
        self.log = Log()
        self.view: list[tuple[int, Turn | None]] = []  # the events that the agent still remembers, by id
        self.summary: tuple[int, Turn] | None = None  # and where it stands among them
        self.responses: set[str] = set()
        self.call_ids: dict[int, str] = {}  # by the id of the action
        self.log.contexts.clear()

    @staticmethod
    def recognizes(event: Event) -> bool:
        kind = {"action", "args"} <= event.keys() or {"observation", "extras"} <= event.keys()
        return kind and event.get("source") in ("user", "agent", "environment")

    def add(self, event: Event) -> None:
        self.log.started = self.log.started or as_text(event.get("timestamp"))
        number = int(event.get("id", len(self.view)))
        if event.get("action") == "condensation":
            self._condense(event["args"])
        elif "action" in event:
            self.view.append((number, self._action(number, event)))
        else:
            self.view.append((number, self._observation(event)))

    def logs(self) -> list[Log]:
        self._close_context()
        return [self.log]

    def _action(self, number: int, event: Event) -> Turn | None:
        action, arguments = event["action"], event["args"]
        if action == "system":
            self.log.tools = tools.definitions(arguments.get("tools"))
            return said("system", arguments["content"])
        if action == "message":
            return said("assistant" if event["source"] == "agent" else "user", arguments["content"])
        if action in _UNSEEN or event["source"] != "agent":
            return None
        if not (metadata := event.get("tool_call_metadata")):  # an agent without function calling
            self.call_ids[number] = f"call_{number}"
            given = {key: value for key, value in arguments.items() if key != "thought"}
            turn = said("assistant", arguments.get("thought"))
            turn.extend({"tool_calls": [logged_call(action, given, self.call_ids[number])]})
            return turn
        self.call_ids[number] = as_text(metadata["tool_call_id"])
        response = metadata["model_response"]
        reply = response["choices"][0]["message"]
        identity = as_text([response.get("id"), reply])
        if identity in self.responses:  # each action of a reply with several calls repeats the whole reply
            return None
        self.responses.add(identity)
        turn = chat_reply(reply)
        turn.model = as_text(response.get("model"))
        turn.aborted = response["choices"][0].get("finish_reason") == "length"
        return turn

    def _observation(self, event: Event) -> Turn | None:
        kind, extras = event["observation"], event.get("extras") or {}
        if kind == "recall":
            self.log.project = self.log.project or as_text(extras.get("repo_name"))
            knowledge = [entry["content"] for entry in extras.get("microagent_knowledge") or ()]
            return said("user", "\n\n".join(filter(None, [extras.get("repo_instructions"), *knowledge])))
        if kind in _UNSEEN:
            return None
        call_id = (event.get("tool_call_metadata") or {}).get("tool_call_id") or self.call_ids.get(
            event.get("cause", -1)
        )
        if not call_id:
            return said("user", event["content"])
        exit_code = (extras.get("metadata") or extras).get("exit_code")
        failed = kind == "error" or exit_code not in (None, 0, -1) or text_of(event["content"]).startswith("ERROR:")
        return result(call_id, event["content"], failed)

    def _condense(self, arguments: Event) -> None:
        listed = set(arguments.get("forgotten_event_ids") or ())
        first, last = arguments.get("forgotten_events_start_id"), arguments.get("forgotten_events_end_id")
        span = range(0) if first is None else range(first, last + 1)  # type: ignore[operator]
        self._close_context()
        self.view = [(number, turn) for number, turn in self.view if number not in listed and number not in span]
        if arguments.get("summary") is not None:
            self.summary = int(arguments.get("summary_offset") or 0), said("user", arguments["summary"])

    def _close_context(self) -> None:
        turns = [turn for _, turn in self.view]
        if self.summary:
            turns.insert(min(max(self.summary[0], 0), len(turns)), self.summary[1])
        self.log.contexts.append([turn for turn in turns if turn])


class OpenHandsResult(OpenHands):
    """A line of an evaluation's `output.jsonl`, with all the events of one task."""

    one_record = True

    @staticmethod
    def recognizes(event: Event) -> bool:
        history = event.get("history")
        first = history[0] if isinstance(history, list) and history else None
        return isinstance(first, dict) and OpenHands.recognizes(first)

    def add(self, event: Event) -> None:
        self.log.project = as_text(event.get("instance_id"))
        for entry in event["history"]:
            super().add(entry)
