"""Telling a classifier's data from other data. Inspection, review, generation and evaluation all go by this rule."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from workbench.replies.answers import as_message

_LONGEST_LABEL = 80  # characters
_FEW_LABELS, _MOST_LABELS = 10, 1000
_EDGES = re.compile(r"^[\s*\"'`]+|[\s*\"'`.!。]+$")


def plain_label(reply: Any) -> str:
    """A reply as labels are compared: without its reasoning, case, quotes and full stop."""
    return _EDGES.sub("", as_message(reply)["content"]).casefold()


class LabelCounts:
    """Counts answers for as long as they could be labels."""

    def __init__(self) -> None:
        self.spellings: Counter[str] = Counter()
        self.possible = True  # so far, each is one short line, and they are not too many

    def add(self, answer: Any) -> None:
        if self.possible:
            message = as_message(answer)
            text = message["content"].strip()
            self.spellings[text] += 1
            is_short = 0 < len(text) <= _LONGEST_LABEL and "\n" not in text and not message.get("tool_calls")
            self.possible = is_short and len(self.spellings) <= _MOST_LABELS

    def classes(self) -> list[str]:
        """The most frequent first, each as it was first spelt. None, unless the answers recur."""
        counts, first = Counter[str](), dict[str, str]()
        for text, count in self.spellings.items() if self.possible else ():
            counts[plain_label(text)] += count
            first.setdefault(plain_label(text), text)
        # Many labels must recur more often, or a set of questions in several wordings would count as a classifier's.
        least_rows = len(counts) * (2 if len(counts) <= _FEW_LABELS else 8)
        if len(counts) < 2 or counts.total() < least_rows:
            return []
        return [first[label] for label, _ in counts.most_common()]


def find_labels(answers: Iterable[Any]) -> list[str]:
    """The classes, if the answers are a few short texts that recur."""
    counts = LabelCounts()
    for answer in answers:
        counts.add(answer)
    return counts.classes()
