"""What the review table holds of each row, and how a row is changed."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from workbench.config.source import SourceConfig
from workbench.data import images, schemas
from workbench.data.images.parts import is_labelled_reply, messages_of
from workbench.data.quality import secrets
from workbench.data.records import BadRow, Record
from workbench.data.rows import Problem, Row
from workbench.data.schemas.messages import text_of
from workbench.errors import InputError
from workbench.inference.transcript import spoken

HEADERS = ("Row", "Prompt", "Reply", "Characters", "Findings", "Loss", "Score")
_PREVIEW = 300  # characters


@dataclass(frozen=True)
class Entry:
    """A line of the table."""

    number: int  # from 0, through the training part and then the others
    part: str
    prompt: str  # the start of the last user message, or of a plain text
    reply: str
    length: int  # in characters
    findings: list[str]
    loss: float | None
    score: int | None

    def cells(self, width: int) -> list[str]:
        """For `HEADERS`, with texts cut to `width` characters."""
        texts = [text if len(text) <= width else text[: width - 1] + "…" for text in (self.prompt, self.reply)]
        loss = "" if self.loss is None else f"{self.loss:.3f}"
        findings = self.findings if self.part == "train" else [self.part, *self.findings]
        return [str(self.number), *texts, f"{self.length:,}", ", ".join(findings), loss, str(self.score or "")]


def pending_in_words(pending: dict[str, int]) -> str:
    """Such as "2 edited, 5 dropped"."""
    words = {"bad row": "bad (left out)"}
    return ", ".join(f"{count:,} {words.get(kind, kind)}" for kind, count in pending.items() if count) or "nothing"


def describe(row: Row) -> dict[str, Any]:
    """The columns that are searched, filtered and shown."""
    content = row.content
    messages = messages_of(content)
    prompt, reply = last_exchange(content)
    text = "\n".join(_texts(content))
    calls = (call["function"]["name"] for message in messages for call in message.get("tool_calls", ()))
    label = str(content["label"]).lower() if is_labelled_reply(content) else reply.strip()
    return {
        "digest": hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32],
        "text": _storable(text.casefold()),
        "prompt": _storable(prompt[:_PREVIEW]),
        "reply": _storable(reply[:_PREVIEW]),
        "length": len(text),
        "label": _storable(label[:_PREVIEW]),
        "tools": json.dumps(sorted(set(calls))),
        "findings": ["secret"] if secrets.kinds(content) else [],
    }


def last_exchange(content: dict[str, Any]) -> tuple[str, str]:
    """The last user message, or the text of a plain text, and the last reply."""
    asked, replied = (_last(content, role) for role in ("user", "assistant"))
    return text_of(asked["content"]) if asked else content.get("text", ""), spoken(replied) if replied else ""


def as_json(row: Row) -> str:
    """For editing. Images go by their file names, since a visitor should neither see nor give a path."""
    return json.dumps(images.written(row.content, os.path.basename), indent=2, ensure_ascii=False)


def from_json(text: str, row: Row) -> Row:
    """The row with other content, which may have any shape that a data file may have."""
    known = {os.path.basename(source): source for source in images.sources(messages_of(row.content))}  # noqa: PTH119

    def locate(name: str) -> str:
        if name not in known:
            raise BadRow("unknown image", f"the row has no image {name!r}", "Use only those that it had.")
        return known[name]

    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError("The edited row", f"is not valid JSON ({error})", "Repair it.") from None
    items = list(schemas.to_rows([Record(value, "The edited row")], SourceConfig(), locate))
    # A notice says that something would be left out, and an edit should lose nothing.
    if problem := next(
        (item for item in items if isinstance(item, Problem) and (item.bad or "unused" in item.kind)), None
    ):
        raise InputError(problem.where, problem.what, problem.fix)
    rows = [item for item in items if isinstance(item, Row)]
    if len(rows) != 1:
        raise InputError("The edited row", f"holds {len(rows)} rows", "Give one.")
    return dataclasses.replace(row, content=rows[0].content)


def with_texts(row: Row, prompt: str | None, reply: str | None) -> Row:
    """The row with another last user message (or plain text), another last reply, or both."""
    content = json.loads(as_json(row))
    if prompt is not None and "text" in content:
        content["text"], prompt = prompt, None
    for role, text in (("user", prompt), ("assistant", reply)):
        if text is None:
            continue
        message = _last(content, role)
        if not message or not isinstance(message["content"], str) or message.get("tool_calls"):
            raise InputError(row.where, f"its last {role} message is not plain text", "Edit the whole row as JSON.")
        if not text.strip():
            raise InputError(row.where, f"its last {role} message would be empty", "Give a text, or drop the row.")
        message["content"] = text
    return from_json(json.dumps(content), row)


def _last(content: dict[str, Any], role: str) -> dict[str, Any] | None:
    wanted = messages_of({key: value for key, value in content.items() if key != "rejected"})
    return next((message for message in reversed(wanted) if message["role"] == role), None)


def _texts(content: dict[str, Any]) -> Iterator[str]:
    yield from [content["text"]] if "text" in content else []
    for message in messages_of(content):
        yield from filter(None, [message.get("reasoning_content"), text_of(message.get("content") or "")])
        yield from (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ()))


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode()  # SQLite takes no lone surrogate
