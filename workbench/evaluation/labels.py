"""A classifier's data: telling it from other data, and counting which label is taken for which."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from workbench.replies.answers import as_message

_LONGEST_LABEL = 80  # characters
_FEW_LABELS, _MOST_LABELS = 10, 300
_EDGES = re.compile(r"^[\s*\"'`]+|[\s*\"'`.!。]+$")


def plain_label(reply: Any) -> str:
    """A reply as labels are compared: without its reasoning, case, quotes and full stop."""
    return _EDGES.sub("", as_message(reply)["content"]).casefold()


def find_labels(answers: Iterable[Any]) -> list[str]:
    """The classes, the most frequent first, if the answers are a few short texts that recur. Otherwise none."""
    counts, spellings = Counter[str](), dict[str, str]()
    for message in map(as_message, answers):
        text = message["content"].strip()
        if message.get("tool_calls") or not text or len(text) > _LONGEST_LABEL or "\n" in text:
            return []
        counts[plain_label(message)] += 1
        spellings.setdefault(plain_label(message), text)
    # Many labels must recur more often, or a set of questions in several wordings would count as a classifier's.
    least_rows = len(counts) * (2 if len(counts) <= _FEW_LABELS else 8)
    if not 2 <= len(counts) <= _MOST_LABELS or counts.total() < least_rows:
        return []
    return [spellings[label] for label, _ in counts.most_common()]


@dataclass(frozen=True)
class Confusion:
    """For each case, the index of its right label and of the model's. A reply that is no label is `len(labels)`."""

    labels: Sequence[str]
    right: np.ndarray
    given: np.ndarray

    @classmethod
    def of(cls, labels: Sequence[str], references: Sequence[str], replies: Sequence[str]) -> Self:
        places = {plain_label(label): place for place, label in enumerate(labels)}
        right, given = (
            [places.get(plain_label(text), len(labels)) for text in texts] for texts in (references, replies)
        )
        return cls(labels, np.array(right, int), np.array(given, int))

    def among(self, cases: np.ndarray) -> "Confusion":
        return Confusion(self.labels, self.right[cases], self.given[cases])

    @property
    def counts(self) -> np.ndarray:
        """(right label, given label or none)"""
        size = len(self.labels) + 1
        return np.bincount(self.right * size + self.given, minlength=size * size).reshape(size, size)[:-1]

    @property
    def majority_share(self) -> float:
        """The accuracy of always answering with the most frequent label."""
        return float(np.bincount(self.right).max() / len(self.right))

    @property
    def macro_f1(self) -> float:
        """The mean of F1 = 2 · hits ÷ (cases of the label + replies with it), over the labels that occur."""
        size = len(self.labels) + 1
        hits = np.bincount(self.right[self.right == self.given], minlength=size)[:-1]
        occurrences = (np.bincount(self.right, minlength=size) + np.bincount(self.given, minlength=size))[:-1]
        occur = occurrences > 0
        return float(np.mean(2 * hits[occur] / occurrences[occur]))
