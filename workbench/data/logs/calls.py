"""Calls in a log that a model should not learn: those that the user stopped, and those that break their schema."""

import re
from collections.abc import Iterable, Mapping

from workbench.data.logs.log import Turn
from workbench.data.schemas.tools import Tool
from workbench.replies.answers import fits_tool

# How the agents' results begin when the user has said no, or has pressed Escape.
_STOPPED = re.compile(
    r"\s*(The user doesn't want to (proceed|take this action)|\[Request interrupted by user"
    r"|The user rejected permission|(Wall time: [\d.]+ seconds\s+)?aborted( by user|\Z)"
    r"|(exec command|patch) rejected by user|Operation aborted)"
)


def unwanted_calls(reply: Turn, results: Iterable[Turn], real_tools: Mapping[str, Tool]) -> dict[str, set[str | None]]:
    """The ids of such calls, by what is wrong with them. `real_tools` are the definitions that were not inferred."""
    stopped = {
        result.message["tool_call_id"]
        for result in results
        if _STOPPED.match(text := result.message["content"]) or (result.failed and text.endswith("Command aborted"))
    }
    invalid = {
        call.get("id")
        for call in reply.calls
        if (tool := real_tools.get(call["function"]["name"])) and not fits_tool(call["function"], tool["function"])
    }
    found = {"a call that the user refused or interrupted": stopped, "a call that doesn't fit its schema": invalid}
    return {what: ids for what, ids in found.items() if ids}
