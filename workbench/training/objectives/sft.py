"""Supervised fine-tuning: learn to write the trained tokens of each example."""

import numpy as np

from workbench.data.examples import Example
from workbench.training.batch import Batch
from workbench.training.objectives.base import Objective, Term


class Sft(Objective):
    """The mean negative log-probability of the step's trained tokens, however they fall into packs and ranks."""

    name, title, learns_from = "sft", "SFT", "examples"

    linear = True
    whole = False

    def term(self, example: Example, logprobs: list[np.ndarray], batch: Batch) -> Term:
        # loss = -Σ log p / N, over the step's N trained tokens, so -∂loss/∂log p = 1 / N.
        weight = 1 / batch.trained_tokens
        return Term(-weight * sum(values.sum() for values in logprobs), [weight] * len(logprobs))
