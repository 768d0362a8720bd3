"""More rows like a few examples. The teacher writes one new message at a time, and then the reply to it."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from workbench.config.teacher import GenerateConfig
from workbench.data import sources
from workbench.data.quality.labels import find_labels, plain_label
from workbench.data.rows import Row
from workbench.errors import InputError
from workbench.replies.parsing import Message
from workbench.synthesis.task import DUPLICATE, Task, words, written_row
from workbench.teacher import Teacher
from workbench.teacher.request import TeacherRequest, text_field

_USUAL_COUNT = 100
_SHOWN = 3  # examples in each request


class _Example(NamedTuple):
    """The first exchange of a conversation."""

    system: list[Message]
    question: str
    reply: Message
    tools: Any
    where: str


class Examples(Task):
    reply_tokens = 150

    def __init__(self, config: GenerateConfig) -> None:
        super().__init__(config)
        self._examples = list(self._read_examples())
        if not self._examples:
            what = "holds no conversation that begins with a text and its reply"
            raise InputError(", ".join(config.data), what, "Give a few such examples, or choose another --task.")
        # A classifier's new text is modelled on the examples of one label, and gets that label.
        self._labels = find_labels(example.reply for example in self._examples)
        groups = [
            [example for example in self._examples if plain_label(example.reply) == plain_label(label)]
            for label in self._labels
        ] or [self._examples]
        self._shown = [self._sample(groups[number % len(groups)]) for number in range(config.limit or _USUAL_COUNT)]

    def first_requests(self) -> list[TeacherRequest]:
        requests = []
        for number, shown in enumerate(self._shown):
            listed = "\n\n".join(f"Message: {example.question}" for example in shown)
            form = {"message": text_field(max(200, 2 * max(len(example.question) for example in shown)))}
            requests.append(
                TeacherRequest.form(self.prompts.fill("example", examples=listed), form, 0.9, self.config.seed + number)
            )
        return requests

    def later_requests(self) -> list[TeacherRequest]:
        return [] if self._labels else [_answer_request(self._shown[0], self._examples[0].question)]

    def write(self, teacher: Teacher) -> dict[str, list[Row]]:
        seen, new = {words(example.question) for example in self._examples}, []
        forms = self.fill_forms(teacher, self.first_requests(), "Writing new messages")
        for shown, form in zip(self._shown, forms, strict=True):
            if form and words(form["message"]) in seen:
                self.dropped[DUPLICATE] += 1
            elif form:
                seen.add(words(form["message"]))
                new.append((shown, form["message"]))
        if self._labels:
            return {"train": [_labelled_row(shown[0], text, teacher) for shown, text in new]}
        rows = self.answered(teacher, [(shown[0].where, _answer_request(shown, text)) for shown, text in new])
        return {"train": list(map(_without_shown_examples, rows))}

    def _read_examples(self) -> Iterator[_Example]:
        for item in (item for source in self.config.data for item in sources.read_rows(source, self.config)):
            if not isinstance(item, Row):
                if item.bad:
                    raise InputError(item.where, item.what, item.fix)
                self.notices += [str(item)] if item.unit == "files" else []
                continue
            messages = item.content.get("messages", [])
            system = [message for message in messages[:1] if message["role"] == "system"]
            exchange = messages[len(system) :][:2]
            if [message["role"] for message in exchange] == ["user", "assistant"] and isinstance(
                exchange[0]["content"], str
            ):
                yield _Example(system, exchange[0]["content"], exchange[1], item.content.get("tools"), item.where)
            else:
                self.dropped["an example doesn't begin with a text and its reply"] += 1

    def _sample(self, examples: list[_Example]) -> list[_Example]:
        return [examples[index] for index in self.random.permutation(len(examples))[:_SHOWN]]


def _answer_request(shown: list[_Example], question: str) -> TeacherRequest:
    """The examples stand before the question as earlier turns, so that the reply takes on their style."""
    messages = list(shown[0].system)
    for example in shown:
        if not example.reply.get("tool_calls"):  # a call would need its result
            messages += [{"role": "user", "content": example.question}, example.reply]
    return TeacherRequest([*messages, {"role": "user", "content": question}], shown[0].tools)


def _without_shown_examples(row: Row) -> Row:
    messages = row.content["messages"]
    system = [message for message in messages[:1] if message["role"] == "system"]
    return dataclasses.replace(row, content=row.content | {"messages": [*system, *messages[-2:]]})


def _labelled_row(example: _Example, text: str, teacher: Teacher) -> Row:
    return written_row([*example.system, {"role": "user", "content": text}, example.reply], teacher, example.where)
