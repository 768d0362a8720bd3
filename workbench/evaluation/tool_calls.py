"""Checks of an agent's turn: whether its calls parse, fit their schemas and could be applied, and whether it loops."""

import re
from collections.abc import Iterator
from typing import Any

from workbench.data.schemas.messages import text_of
from workbench.evaluation.cases import Case
from workbench.replies.answers import as_message, fits_tool
from workbench.replies.call_formats import functions_by_name
from workbench.replies.parsing import Message, has_broken_call

_OLD_TEXT_KEYS = ("old_string", "oldString", "oldText", "old_text", "old_str")
_PATH_KEYS = ("path", "file_path", "filePath")
_LINE_NUMBER = re.compile(r"^ *\d+(?:\t|→|\| |: )", re.MULTILINE)  # as the agents' tools for reading write them
_REPEATS, _TAIL = 4, 400  # a reply loops if its last characters are one piece, written at least so many times


def call_checks(case: Case, reply: str) -> dict[str, bool]:
    """Which checks apply depends on the reference alone, so that both models get the same."""
    message, wanted = as_message(reply, case.tools), _functions(as_message(case.reference, case.tools))
    calls, defined = _functions(message), functions_by_name(case.tools)
    checks = {"no_loop": not _loops(reply, calls, wanted, case.context)} if case.tools or wanted else {}
    if wanted:
        checks["call_parses"] = bool(calls) and not has_broken_call(message)
    if wanted and defined:
        fit = all(call["name"] in defined and fits_tool(call, defined[call["name"]]) for call in calls)
        checks["valid_call"] = checks["call_parses"] and fit
    # The context may have been compacted, and then not even the right edit could be checked.
    if _edits_apply(wanted, case.context):
        checks["edit_applies"] = _edits_apply(calls, case.context)
    return checks


def right_arguments(case: Case, reply: str) -> dict[str, bool]:
    """For each argument of the reference's first call, whether the reply's call of that tool has its value."""
    wanted = case.first_call
    if not wanted:
        return {}
    calls = _functions(as_message(reply, case.tools))
    given: Message = next((call["arguments"] for call in calls if call["name"] == wanted["name"]), {})
    return {key: key in given and given[key] == value for key, value in wanted["arguments"].items()}


def _functions(message: Message) -> list[Message]:
    return [call["function"] for call in message.get("tool_calls") or ()]


def _loops(reply: str, calls: list[Message], wanted: list[Message], context: list[Message]) -> bool:
    """It repeats itself within the reply, or makes the last turn's calls again where the reference goes on."""
    tail = reply[-_TAIL:]
    periods = range(1, _TAIL // _REPEATS + 1) if len(tail) == _TAIL else ()
    last_turn = next((_functions(message) for message in reversed(context) if message["role"] == "assistant"), [])
    return (
        any(tail[period:] == tail[:-period] for period in periods)
        or any(calls.count(call) > max(1, wanted.count(call)) for call in calls)
        or (bool(calls) and calls == last_turn != wanted)
    )


def _edits_apply(calls: list[Message], context: list[Message]) -> bool:
    """Whether there is an edit, and each one's old text is in what the context shows of its file."""
    edits = [edit for call in calls for edit in _edits(call["arguments"])]
    return bool(edits) and all(any(old in shown for shown in _views_of(path, context)) for path, old in edits)


def _edits(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Each edit's file and old text, from arguments or from a patch among them."""
    if isinstance(value, dict):
        path = next((value[key] for key in _PATH_KEYS if isinstance(value.get(key), str)), path)
        for key, item in value.items():
            if key in _OLD_TEXT_KEYS and isinstance(item, str) and item:
                yield path, item
            else:
                yield from _edits(item, path)
    elif isinstance(value, list):
        for item in value:
            yield from _edits(item, path)
    elif isinstance(value, str):
        for file, body in re.findall(r"^\*\*\* Update File: (.+)\n((?:(?!\*\*\* ).*\n)*)", value, re.MULTILINE):
            for hunk in re.split(r"^@@.*\n", body, flags=re.MULTILINE):
                if old := "\n".join(line[1:] for line in hunk.splitlines() if line.startswith((" ", "-"))):
                    yield file, old


def _views_of(path: str, context: list[Message]) -> Iterator[str]:
    """The results of earlier calls that name the file, and the texts that those calls wrote."""
    name, about_it = path.rpartition("/")[2], False
    for message in context:
        if message["role"] == "assistant":
            naming = [call["arguments"] for call in _functions(message) if name in str(call["arguments"])]
            about_it = bool(naming)
            yield from _written(naming)
        elif message["role"] == "tool" and about_it:
            yield (result := text_of(message["content"]))
            yield _LINE_NUMBER.sub("", result)


def _written(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _written([item for key, item in value.items() if key not in _OLD_TEXT_KEYS])
    elif isinstance(value, list):
        for item in value:
            yield from _written(item)
