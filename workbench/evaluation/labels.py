"""Which of a classifier's labels is taken for which."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from workbench.data.quality.labels import plain_label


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
