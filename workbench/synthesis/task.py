"""What the tasks have in common."""

import abc
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np

from workbench.config.teacher import GenerateConfig
from workbench.data.rows import Row
from workbench.data.schemas.columns import TEMPLATE_KWARGS
from workbench.replies.parsing import Message
from workbench.synthesis.prompts import Prompts
from workbench.teacher import Teacher
from workbench.teacher.request import NOT_THE_FORM, TeacherRequest

T = TypeVar("T")
DUPLICATE, EMPTY = "it repeats another row", "the reply is empty"
# Chinese and Japanese have no spaces, so there each character counts as a word.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|\d+(?:[.,:]\d+)*|[^\W\d_\u3040-\u30ff\u3400-\u9fff]+")


class Task(abc.ABC):
    """Turns the items of a source into rows. It counts in `dropped` what it leaves out, by the reason."""

    reply_tokens: ClassVar[int]  # a guess at a reply's length, for the estimate

    def __init__(self, config: GenerateConfig) -> None:
        self.config, self.prompts = config, Prompts(config.prompts)
        self.random = np.random.default_rng(config.seed)
        self.dropped: Counter[str] = Counter()
        self.notices: list[str] = []

    @abc.abstractmethod
    def first_requests(self) -> list[TeacherRequest]:
        """Those that don't depend on an answer."""

    def later_requests(self) -> list[TeacherRequest]:
        """Stand-ins for the requests that follow from each of those, for the estimate."""
        return []

    @abc.abstractmethod
    def write(self, teacher: Teacher) -> dict[str, list[Row]]:
        """The rows by part: "train", and perhaps "validation"."""

    def within_limit(self, items: Sequence[T]) -> list[T]:
        """A seeded sample in the source's order. A larger limit takes the same items and more."""
        return [items[index] for index in sorted(self.random.permutation(len(items))[: self.config.limit])]

    def fill_forms(self, teacher: Teacher, requests: list[TeacherRequest], task: str) -> list[dict[str, str] | None]:
        forms: list[dict[str, str] | None] = []
        for request, answer in zip(requests, teacher.ask(requests, task), strict=True):
            if form := answer.filled(request):
                forms.append({name: form[name].strip() for name in request.fields or ()})
            else:
                forms.append(None)
                self.dropped[answer.fault or NOT_THE_FORM] += 1
        return forms

    def answered(self, teacher: Teacher, asked: list[tuple[str, TeacherRequest]]) -> Iterator[Row]:
        """A row for each request that gets a whole reply."""
        answers = teacher.ask([request for _, request in asked], "Writing answers")
        for (where, request), answer in zip(asked, answers, strict=True):
            reply = answer.message
            if answer.fault or not reply or not (reply.get("tool_calls") or (reply["content"] or "").strip()):
                self.dropped[answer.fault or EMPTY] += 1
            else:
                row = written_row([*request.messages, reply], teacher, where, request.tools)
                row.content.update({TEMPLATE_KWARGS: request.variables} if request.variables else {})
                yield row


def written_row(messages: list[Message], teacher: Teacher, where: str, tools: Any = None, **about: Any) -> Row:
    """A conversation that says which model wrote it, and from what."""
    content = {"messages": messages, "tools": tools} if tools else {"messages": messages}
    return Row(content, where, metadata={"model_written": True, "teacher": teacher.name, **about})


def words(text: str) -> tuple[str, ...]:
    """Two texts with the same words count as duplicates, whatever their case and punctuation."""
    return tuple(_WORD.findall(text.casefold()))
