"""The held-out replies that are measured. A case holds text, not tokens, so any two models can be compared on it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.data.cache import Examples
from workbench.data.images import sources
from workbench.data.images.parts import is_labelled_reply
from workbench.data.render import Renderer
from workbench.data.render.layout import is_trained
from workbench.data.rows import Row
from workbench.data.schemas.columns import TEMPLATE_KWARGS
from workbench.data.schemas.messages import text_of
from workbench.data.tokenization.windows import last_reply_only
from workbench.errors import InputError
from workbench.replies.answers import as_message
from workbench.replies.parsing import Message, Tools

_ENDING = 40  # characters


@dataclass(frozen=True)
class Case:
    """One reply after what led to it, or one piece of plain text."""

    number: int  # of its row
    row: Row
    place: int = 0  # of the reply among a conversation's messages
    text: str | None = None

    @property
    def tools(self) -> Tools:
        return self.row.content.get("tools")

    @property
    def context(self) -> list[Message]:
        content = self.row.content
        return content["messages"][: self.place] if "messages" in content else content["prompt"]

    @property
    def reference(self) -> Message:
        content = self.row.content
        if "messages" in content or "chosen" in content:
            return content["messages"][self.place] if "messages" in content else content["chosen"][0]
        if is_labelled_reply(content):
            return content["completion"][0]
        return as_message(content["answer"], self.tools)

    @property
    def content(self) -> dict[str, Any]:
        """The canonical row in which only this reply is trained."""
        if "chosen" in self.row.content:
            return self.row.content
        messages = last_reply_only([*self.context, self.reference])
        return {"messages": messages, "tools": self.tools, TEMPLATE_KWARGS: self.row.content.get(TEMPLATE_KWARGS)}

    @property
    def first_call(self) -> Message | None:
        """The `name` and `arguments` of the reference's first call."""
        calls = as_message(self.reference, self.tools).get("tool_calls") if self.text is None else None
        return calls[0]["function"] if calls else None

    def halves(self) -> tuple[str, str]:
        """A text's start, and the last few words, which a model is asked to complete."""
        text = (self.text or "").rstrip()
        cut = max(len(text) - _ENDING, len(text) // 2, 1)
        space = text.rfind(" ", max(cut - _ENDING // 2, 1), cut + 1)
        cut = space if space > 0 else cut
        return text[:cut], text[cut:]

    def shown(self) -> tuple[str, str]:
        """The question and the right answer, for a reader."""
        if self.text is not None:
            return self.halves()
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in self.reference.get("tool_calls", [])]
        requests = [message for message in self.context if message["role"] == "user"] or self.context
        question = text_of(requests[-1]["content"]) if requests else ""
        return question, "\n".join(filter(None, [self.reference.get("content"), *calls]))

    def images(self) -> list[str]:
        """The files of the last ones that were shown before the reply."""
        shown = () if self.text is not None else (sources([message]) for message in reversed(self.context))
        return next(filter(None, shown), [])


def choose_cases(examples: Examples, renderer: Renderer, limit: int, seed: int) -> tuple[list[Case], bool]:
    """At most `limit` cases in the order of the data, and whether those are all."""
    random, rows = np.random.default_rng(seed), examples.column("row")
    numbers = np.unique(rows)
    cases = [
        case
        for number in np.sort(random.permutation(numbers)[:limit])
        for case in _cases(int(number), Examples(examples.cache, examples.indices[rows == number]), renderer)
    ]
    chosen = [cases[index] for index in np.sort(random.permutation(len(cases))[:limit])]
    return chosen, max(len(numbers), len(cases)) <= limit


def _cases(number: int, examples: Examples, renderer: Renderer) -> Iterator[Case]:
    row = examples.cache.row(number)
    if "messages" in row.content:
        yield from (
            Case(number, row, place) for place, message in enumerate(row.content["messages"]) if is_trained(message)
        )
    elif is_labelled_reply(row.content):
        if row.content["label"]:  # a bad reply is nothing to measure against
            yield Case(number, row)
    elif "prompt" in row.content:
        if "chosen" not in row.content and row.content.get("answer") in (None, ""):
            raise InputError(row.where, "has a prompt, but no answer to compare with", "Give --data with answers.")
        yield Case(number, row)
    elif np.count_nonzero(examples.cache.examples["row"] == number) == 1:
        yield Case(number, row, text=row.content["text"])
    else:
        ends = {*renderer.document("").tolist()}
        for example in examples:
            yield Case(number, row, text=renderer.decode(t for t in example.sequences[0].tokens if t not in ends))
