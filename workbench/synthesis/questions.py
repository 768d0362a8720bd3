"""Questions and answers from documents. A small teacher copes, as it is asked about one sentence at a time."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath

from workbench.config.teacher import GenerateConfig
from workbench.data import documents
from workbench.data.documents import Passage
from workbench.data.rows import Problem, Row
from workbench.data.sources.passages import read_passages
from workbench.errors import InputError
from workbench.synthesis.task import DUPLICATE, Task, words, written_row
from workbench.teacher import Teacher
from workbench.teacher.request import TeacherRequest, text_field

UNSUPPORTED = "the passage doesn't support the answer"
GIVEN_AWAY = "the question holds its answer"
DRIFTED = "a paraphrase strays from its question"

_FEWEST_WORDS = 5  # of a sentence that is worth a question
_SUPPORTED_SHARE = 0.75
_KEPT_SHARE = 0.5  # of a question's longer words, in its paraphrase
_STEM = 5  # letters by which words are compared, so that "holds" matches "holding"
_NEGATIONS = {"no", "not", "never", "none", "cannot"}
_FILLERS = "a an the it they you is are was be has have of in on to for and yes"
_NAME = re.compile(r"(?<=[a-z] )[A-Z][a-z]+")
_QUESTION_FORM = {"question": text_field(250), "answer": text_field(250)}
_PARAPHRASE_FORM = {"question": text_field(250)}


@dataclass
class _Fact:
    passage: Passage
    wordings: list[str]  # the first question, and then its paraphrases
    answer: str


class Questions(Task):
    reply_tokens = 35

    def __init__(self, config: GenerateConfig) -> None:
        super().__init__(config)
        self._sentences = self.within_limit(list(self._read_sentences()))
        if not self._sentences:
            raise InputError(", ".join(config.data), "holds no sentence to ask about", "Give documents with text.")
        self._asked: set[tuple[str, ...]] = set()

    def first_requests(self) -> list[TeacherRequest]:
        prompts = [
            self.prompts.fill("question", title=_title(passage), passage=passage.text, sentence=sentence)
            for passage, sentence in self._sentences
        ]
        return [TeacherRequest.form(prompt, _QUESTION_FORM) for prompt in prompts]

    def later_requests(self) -> list[TeacherRequest]:
        return self._paraphrase_requests(self._sentences[0][1])

    def write(self, teacher: Teacher) -> dict[str, list[Row]]:
        facts = list(self._write_facts(teacher))
        self._add_paraphrases(teacher, facts)
        reworded = [index for index, fact in enumerate(facts) if len(fact.wordings) > 1]
        held_out = set(self.random.permutation(reworded)[: self.config.held_out].tolist())
        parts: dict[str, list[Row]] = {"train": [], "validation": []}
        for index, fact in enumerate(facts):
            unseen = self.random.integers(1, len(fact.wordings)) if index in held_out else None
            for place, question in enumerate(fact.wordings):
                parts["validation" if place == unseen else "train"].append(_row(fact, question, teacher))
        return parts

    def _read_sentences(self) -> Iterator[tuple[Passage, str]]:
        seen = set()
        for source in self.config.data:
            for item in read_passages(source, self.config):
                if isinstance(item, Problem):
                    self.notices.append(str(item))
                    continue
                for sentence in documents.sentences(item.text):
                    if len(words(sentence)) >= _FEWEST_WORDS and (item.headings, sentence) not in seen:
                        seen.add((item.headings, sentence))
                        yield item, sentence

    def _write_facts(self, teacher: Teacher) -> Iterator[_Fact]:
        forms = self.fill_forms(teacher, self.first_requests(), "Writing questions")
        for (passage, sentence), form in zip(self._sentences, forms, strict=True):
            if not form:
                continue
            if not is_supported(form["answer"], sentence, form["question"]):
                self.dropped[UNSUPPORTED] += 1
            elif self._is_usable(form["question"], form["answer"]):
                yield _Fact(passage, [form["question"]], form["answer"])

    def _add_paraphrases(self, teacher: Teacher, facts: list[_Fact]) -> None:
        asked = [(fact, request) for fact in facts for request in self._paraphrase_requests(fact.wordings[0])]
        forms = self.fill_forms(teacher, [request for _, request in asked], "Rewording the questions")
        for (fact, _), form in zip(asked, forms, strict=True):
            if not form:
                continue
            if not _asks_the_same(form["question"], fact.wordings[0]):
                self.dropped[DRIFTED] += 1
            elif self._is_usable(form["question"], fact.answer):
                fact.wordings.append(form["question"])

    def _paraphrase_requests(self, question: str) -> list[TeacherRequest]:
        styles = map(self.prompts.style, range(self.config.paraphrases))
        prompts = [self.prompts.fill("paraphrase", question=question, style=style) for style in styles]
        return [
            TeacherRequest.form(text, _PARAPHRASE_FORM, 0.8, self.config.seed + n) for n, text in enumerate(prompts)
        ]

    def _is_usable(self, question: str, answer: str) -> bool:
        """No wording is kept twice, so a held-out one is never among those that are trained."""
        if set(words(answer)) <= set(words(question)):
            self.dropped[GIVEN_AWAY] += 1
        elif words(question) in self._asked:
            self.dropped[DUPLICATE] += 1
        else:
            self._asked.add(words(question))
            return True
        return False


def is_supported(answer: str, sentence: str, question: str) -> bool:
    """What the answer adds to the question stands in the sentence: each number and negation, and most other words."""
    added, stated = _stems(answer) - _stems(question) - _stems(_FILLERS), _stems(sentence)
    if any(word[0].isdigit() or word in _NEGATIONS for word in added - stated):
        return False
    return len(added & stated) >= _SUPPORTED_SHARE * len(added)


def _asks_the_same(paraphrase: str, question: str) -> bool:
    """It keeps the question's numbers and enough of its longer words, and brings in no name of its own."""
    names = " ".join(_NAME.findall(paraphrase))
    if _stems(names) - _stems(question):  # small teachers take them from the prompt's examples
        return False
    new, old = _stems(paraphrase), _stems(question)
    telling = {word for word in old if len(word) > 3 or not word.isascii()}
    same_numbers = {word for word in new ^ old if word[0].isdigit()} == set()
    return same_numbers and len(telling & new) >= _KEPT_SHARE * len(telling)


def _stems(text: str) -> set[str]:
    return {
        word if word[0].isdigit() or word in _NEGATIONS else word.removesuffix("s")[:_STEM] or word
        for word in words(text)
    }


def _title(passage: Passage) -> str:
    return " / ".join(passage.headings) or PurePath(passage.file).stem


def _row(fact: _Fact, question: str, teacher: Teacher) -> Row:
    passage = fact.passage
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": fact.answer}]
    about = {"file": PurePath(passage.file).name, "page": passage.page, "headings": list(passage.headings)}
    return written_row(messages, teacher, passage.where, passage=passage.text, **about)
