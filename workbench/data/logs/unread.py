"""Logs that we know but don't read. Some look much like one that we do, and would be misread as that."""

from collections.abc import Callable

from workbench.data.logs.log import Event, nested
from workbench.errors import InputError

_CONVERT = 'Convert it to ATIF, or to rows of {"messages": […]}.'


def _is_qwen_code(event: Event) -> bool:
    return {"uuid", "sessionId"} <= event.keys() and (
        bool(nested(event, "message", "parts")) or "systemPayload" in event
    )


def _is_iflow(event: Event) -> bool:
    named = nested(event, "sessionId").startswith("session-") and "userType" in event
    return "parentUuid" in event and (named or bool(nested(event, "toolUseResult", "toolName")))


# For each: what tells it, and what to do.
_UNREAD: dict[str, tuple[Callable[[Event], bool], str]] = {
    "a log of Qwen Code": (_is_qwen_code, _CONVERT),
    "a log of iFlow": (_is_iflow, _CONVERT),
    "a log of GitHub Copilot CLI": (lambda event: event.get("type") == "session.start" and "data" in event, _CONVERT),
    "a log of Kimi CLI": (lambda event: event.get("role") in ("_checkpoint", "_system_prompt"), _CONVERT),
    "an event of OpenHands' SDK": (
        lambda event: event.get("kind") in ("SystemPromptEvent", "MessageEvent", "ActionEvent") and "source" in event,
        _CONVERT,
    ),
    "Cline's record of its screen": (
        lambda event: "ts" in event and event.get("type") in ("say", "ask"),
        "Give api_conversation_history.json from the same folder.",
    ),
    "an agent's stream-json output, which lacks its prompts": (
        lambda event: (event.get("type"), event.get("subtype")) == ("system", "init") and "session_id" in event,
        "Give the agent's session file.",
    ),
    "the output of `codex exec --json`, which lacks its prompts": (
        lambda event: event.get("type") == "thread.started",
        "Give the rollout file in ~/.codex/sessions.",
    ),
}


def refuse_unread(events: list[Event], name: str) -> None:
    """Raise `InputError` if a file's first records are those of such a log."""
    known = [(what, fix) for what, (tells, fix) in _UNREAD.items() if any(map(tells, events))]
    if known:
        raise InputError(name, f"is {known[0][0]}, and can't be read", known[0][1])
