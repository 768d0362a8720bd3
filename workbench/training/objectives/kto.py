"""Kahneman-Tversky optimization (Ethayarajh et al. 2024): learn from single replies that are marked good or bad."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from workbench.config.common import ReferenceConfig
from workbench.config.settings import setting
from workbench.data.examples import Example, TokenSequence
from workbench.errors import InputError
from workbench.models import length_limit
from workbench.training.batch import Batch
from workbench.training.objectives.base import Objective, Term, Workload, by_example, score_examples, sigmoid

if TYPE_CHECKING:
    from workbench.training.data import TrainingData


@dataclass(frozen=True, kw_only=True)
class KtoConfig(ReferenceConfig):
    """The settings that KTO reads."""

    title = "KTO"

    desirable_weight: float = setting(1.0, "The weight of the good replies. Raise it if they are few.", above=0)
    undesirable_weight: float = setting(1.0, "The weight of the bad replies. Raise it if they are few.", above=0)


class Kto(Objective):
    """Make good replies likelier than the reference finds them, and bad ones less likely, each up to a point."""

    name, title, learns_from = "kto", "KTO", "good and bad replies"
    settings = KtoConfig
    data_kind = "unpaired"
    adapter_lr, full_lr = 5e-5, 1e-6
    defaults = {"beta": 0.1}
    presets = {"Thumbs: good and bad replies (KTO)": {}}
    loss_scaled_by = ("beta",)
    charts = {
        "Accuracy": {"training": "accuracy", "validation": "val_accuracy"},
        "Margin": {"good": "chosen_reward", "bad": "rejected_reward", "margin": "margin"},
        "KL from the start": {"KL": "kl"},
    }

    def __init__(self, config: KtoConfig, data: "TrainingData | None" = None) -> None:
        if data is None:
            raise InputError("data", "KTO needs rows, for their labels", "Pass what `prepare` returns.")
        self.config, self.beta, self._data = config, config.beta or 0.0, data
        # Of the current batch:
        self._good: dict[Example, bool] = {}
        self._reference: dict[Example, float] = {}  # Σ log p_reference, for this rank's examples
        self._kl = 0.0

    @classmethod
    def check_settings(cls, config: KtoConfig) -> None:
        if config.beta == 0:
            raise InputError("--beta", "KTO learns nothing at 0", "Give more than 0, such as 0.1.")
        if config.batch_size == 1:
            raise InputError("--batch-size", "KTO pairs each prompt with another row's reply", "Give 2 or more.")

    @classmethod
    def workload(cls, config: KtoConfig) -> Workload:
        return Workload(needs_reference=True)

    def prepare(self, batch: Batch, step: int) -> Batch:
        """Estimate the KL from the reference as TRL does, but over the whole step: from each prompt followed by the
        reply of the row before it. A last step of one row has no such pair, and counts its KL as 0."""
        engine, limit = batch.engine, length_limit(batch.engine.config)
        self._good = {example: bool(self._data.row(example).content["label"]) for example in batch.examples}
        replied = {example: example.sequences[0] for example in batch.examples}
        before = dict(zip(batch.examples, [batch.examples[-1], *batch.examples[:-1]], strict=True))
        rows = batch.computed if len(batch.examples) > 1 else []
        mismatched = [Example((_with_reply_of(replied[row], replied[before[row]]).truncated(limit),)) for row in rows]

        # One tree holds each prompt once for both of its replies.
        reference = _summed(
            score_examples(Batch(engine, [*batch.computed, *mismatched], shared_out=False), reference=True)
        )
        policy = _summed(score_examples(Batch(engine, mismatched, shared_out=False), reference=False))
        gap = np.array([sum(policy[example] - reference[example] for example in policy)], np.float32)
        self._reference, self._kl = reference, max(0.0, float(engine.sum_over_workers(gap)[0]) / len(batch.examples))
        return batch

    def term(self, example: Example, logprobs: list[np.ndarray], batch: Batch) -> Term:
        # With r = Σ log p - Σ log p_reference, s = 1 for a good reply and -1 for a bad one, and KL held constant:
        #   v = sigmoid(s · β · (r - KL))        loss = w · (1 - v)        -∂loss/∂log p = w · s · β · v · (1 - v)
        good = self._good[example]
        sign, weight = (1, self.config.desirable_weight) if good else (-1, self.config.undesirable_weight)
        value = sigmoid(sign * self.beta * (logprobs[0].sum() - self._reference[example] - self._kl))
        share = weight / len(batch.examples)
        return Term(share * (1 - value), [share * sign * self.beta * value * (1 - value)])

    def totals(self, batch: Batch, logprobs: Sequence[np.ndarray]) -> dict[str, float]:
        """Metrics that compare the good replies with the bad ones are left out of a step that lacks either."""
        found = {
            example: self.beta * (values[0].sum() - self._reference[example])
            for pack, pack_logprobs in zip(batch.packs, logprobs, strict=True)
            for example, values in by_example(pack, pack_logprobs)
        }
        rewards = batch.engine.sum_over_workers(np.array([found.get(row, 0) for row in batch.examples], np.float32))
        is_good = np.array([self._good[example] for example in batch.examples])
        good, bad = rewards[is_good], rewards[~is_good]
        metrics = super().totals(batch, logprobs) | {"kl": self._kl}
        if len(good):
            metrics["chosen_reward"] = float(good.mean())
        if len(bad):
            metrics["rejected_reward"] = float(bad.mean())
        if len(good) and len(bad):
            metrics["margin"] = float(good.mean() - bad.mean())
            # Over every pair of a good and a bad reply, with a tie as half: the area under the ROC curve.
            metrics["accuracy"] = float(np.mean(1 + np.sign(good[:, None] - bad)) / 2)
        return metrics


def _with_reply_of(sequence: TokenSequence, other: TokenSequence) -> TokenSequence:
    """The first one's prompt, followed by the other's reply."""
    prompt, start = sequence.truncated(int(sequence.trained.argmax())), int(other.trained.argmax())
    tokens, trained = np.append(prompt.tokens, other.tokens[start:]), np.append(prompt.trained, other.trained[start:])
    return TokenSequence(tokens, trained, prompt.images)


def _summed(scores: dict[Example, list[np.ndarray]]) -> dict[Example, float]:
    return {example: float(logprobs[0].sum()) for example, logprobs in scores.items()}
