"""Aider's chat history in Markdown: the user's lines start with "#### ", and Aider's own with "> "."""

import itertools
import re
from collections.abc import Iterator

from workbench.data.logs.log import Event, Format, Log, said

_START = "# aider chat started at "
_ASKS_THE_MODEL = re.compile(r"/(ask|code|architect|context) +(?=\S)")
_MODEL = re.compile(r"> (?:Main model|Models?): (\S+)")
_REASONING = re.compile(r"<(thinking-content-\w+)>(.*?)</\1>", re.DOTALL)
_INTERRUPTED = re.compile(r"> (\^C|Model .* has hit a token limit)")


class Aider(Format):
    agent = "Aider"

    def __init__(self) -> None:
        self.pieces: list[str] = []

    @staticmethod
    def recognizes(event: Event) -> bool:
        return event.keys() == {"text"} and str(event["text"]).lstrip().startswith(_START)

    def add(self, event: Event) -> None:
        self.pieces.append(str(event["text"]))

    def logs(self) -> list[Log]:
        return [_session(text) for text in re.split(f"(?m)^{_START}", "".join(self.pieces))[1:]]


def _session(text: str) -> Log:
    started, *lines = text.split("\n")
    log, model = Log(session=started, started=started), ""
    for speaker, run in itertools.groupby(_with_speakers(lines), lambda pair: pair[0]):
        spoken = [line for _, line in run]
        if speaker == "aider":
            model = next((found[1] for line in spoken if (found := _MODEL.match(line))), model)
            if any(map(_INTERRUPTED.match, spoken)):
                for turn in log.contexts[-1][-1:]:
                    turn.aborted = True
        elif speaker == "user":
            _add_request(log, "\n".join(line[5:].removesuffix("  ") for line in spoken))
        elif reply := "\n".join(spoken).strip():
            turn = said("assistant", _REASONING.sub("", reply).strip())
            turn.extend({"reasoning_content": "\n\n".join(thought.strip() for _, thought in _REASONING.findall(reply))})
            turn.model = model
            log.add(turn)
    return log


def _with_speakers(lines: list[str]) -> Iterator[tuple[str, str]]:
    """A reply's headings, quotes and code may start like another speaker's lines.

    Those end in two spaces. Where an editor has trimmed them, only fenced code is known to be the model's.
    """
    has_spaces = any(line.startswith(("> ", "#### ")) and line.endswith("  ") for line in lines[:10])
    speaker, fenced = "nobody", False
    for line in lines:
        is_marked = line.endswith("  ") if has_spaces else not fenced
        if is_marked and line.startswith("#### "):
            speaker = "user"
        elif is_marked and line.startswith(">") and line[1:2] in ("", " "):
            speaker = "aider"
        elif line.strip() and not (speaker == "aider" and has_spaces):  # Aider's notice may have several lines
            speaker = "model"
        elif not line.strip() and speaker != "model":
            speaker = "nobody"
        if speaker != "model":
            fenced = False
        elif line.startswith("```"):
            fenced = not fenced
        yield speaker, line


def _add_request(log: Log, text: str) -> None:
    if text.strip() in ("/clear", "/reset"):
        log.contexts.append([])
    elif asked := _ASKS_THE_MODEL.match(text):
        log.add(said("user", text[asked.end() :]))
    elif not text.startswith(("/", "!")) and text != "<blank>":  # other commands are Aider's own business
        log.add(said("user", text))
