"""How the conversations of a run's data begin. A model shows what it has learnt best when it is asked alike."""

from dataclasses import dataclass

from workbench.data import images
from workbench.data.quality import secrets
from workbench.data.rows import Row
from workbench.data.schemas.messages import text_of
from workbench.data.sources import read_rows
from workbench.errors import InputError
from workbench.inference.source import find_source
from workbench.replies.parsing import Tools


@dataclass(frozen=True)
class Opening:
    system: str = ""
    tools: Tools = None
    question: str = ""
    images: tuple[str, ...] = ()  # the question's


def opening_of(source: str) -> Opening:
    """From the first row of the data that the run was trained on."""
    if not (run := find_source(source).run):
        raise InputError(source, "is not a run, so it has no data", "Give the system prompt and the tools yourself.")
    config = run.config
    row = next((row for data in config.data for row in read_rows(data, config) if isinstance(row, Row)), None)
    content = {} if row is None else secrets.redact(row.content) if config.redact else row.content
    messages = content.get("messages") or content.get("prompt")
    if not messages:
        raise InputError(run.name, "was not trained on conversations", "Give the system prompt and the tools yourself.")
    system, asked = ([message for message in messages if message["role"] == role][:1] for role in ("system", "user"))
    prompt, question = (text_of(first[0]["content"]) if first else "" for first in (system, asked))
    return Opening(prompt, content.get("tools"), question, tuple(images.sources(asked)))
