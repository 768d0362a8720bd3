"""What is minimized: a sum of terms, one for each example, each a function of its tokens' log-probabilities."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from workbench.data.examples import Example
from workbench.data.packing import Pack
from workbench.engines.protocol import Arrays, Weights
from workbench.training.batch import Batch


@dataclass(frozen=True)
class Term:
    """One example's part of a step's loss and figures. Parts are summed, so each is already divided by the step's size.

    `weights` is minus the derivative of `loss` by the log-probabilities: for each sequence a number, or one for each
    trained token.
    """

    loss: float
    weights: Sequence[np.ndarray | float]
    figures: Mapping[str, float] = field(default_factory=dict)


class Objective:
    """Subclass this and write `term`."""

    figures: tuple[str, ...] = ()  # the names of the terms' figures, which go into the metrics
    linear = False  # the weights don't depend on the log-probabilities, so the backward pass needn't wait for them
    whole = True  # a term needs all of its example's sequences at once
    updates = 1  # optimizer steps on each prepared batch

    def term(self, example: Example, logprobs: list[np.ndarray], batch: Batch) -> Term:
        """`logprobs` has an array for each sequence, with a value for each trained token."""
        raise NotImplementedError

    def preview(self, batches: Iterable[Batch]) -> None:
        """See the run's batches while the model is still as it was at the start."""

    def prepare(self, batch: Batch, step: int) -> Batch:
        """Do what needs the model before the update. May return other examples than it was given."""
        return batch

    def validate(self, batch: Batch) -> dict[str, float]:
        """The loss, and other figures, of held-out examples."""
        batch = self.prepare(batch, 0)
        return self.totals(batch, batch.over_packs(lambda packs: [batch.engine.score(p).logprobs for p in packs]))

    def state(self) -> Arrays:
        """What a checkpoint must hold for the objective to go on exactly."""
        return {}

    def load_state(self, state: Arrays) -> None:
        pass

    def weights(self, batch: Batch, pack: Pack) -> Weights:
        weigh = partial(self._weigh, batch, pack)
        return weigh(np.zeros(len(pack.target_nodes))) if self.linear else weigh

    def totals(self, batch: Batch, logprobs: Sequence[np.ndarray]) -> dict[str, float]:
        """The loss and the figures, summed over all workers, from the log-probabilities of each of this one's packs."""
        sums = np.zeros(1 + len(self.figures))
        for pack, values in zip(batch.packs, logprobs, strict=True):
            for term in self._terms(batch, pack, values):
                sums += [term.loss, *(term.figures[name] for name in self.figures)]
        summed = batch.engine.sum_over_workers(sums).round(12)  # ten tenths are to make one
        return dict(zip(("loss", *self.figures), summed.tolist(), strict=True))

    def _weigh(self, batch: Batch, pack: Pack, logprobs: np.ndarray) -> np.ndarray:
        weights: list[np.ndarray | float] = []
        for example, found in by_example(pack, logprobs):
            if any(np.isnan(values).any() for values in found):  # it lies in a piece that the engine has yet to reach
                weights += [0.0] * len(found)
            else:
                with np.errstate(over="ignore", invalid="ignore"):
                    weights += self.term(example, found, batch).weights
        return pack.collect(weights)

    def _terms(self, batch: Batch, pack: Pack, logprobs: np.ndarray) -> Iterator[Term]:
        for example, own in by_example(pack, logprobs):
            with np.errstate(over="ignore", invalid="ignore"):  # the loop reports a loss that is not finite
                term = self.term(example, own, batch)
            yield term


class Sft(Objective):
    """The mean negative log-probability of the step's trained tokens, however they fall into packs and workers."""

    linear = True
    whole = False

    def term(self, example: Example, logprobs: list[np.ndarray], batch: Batch) -> Term:
        weight = 1 / batch.trained_tokens
        return Term(-weight * sum(values.sum() for values in logprobs), [weight] * len(logprobs))


def by_example(pack: Pack, logprobs: np.ndarray) -> Iterator[tuple[Example, list[np.ndarray]]]:
    """Each of the pack's examples, with the log-probabilities of each of its sequences."""
    spread = iter(pack.spread(np.asarray(logprobs, np.float64)))
    for example in pack.examples:
        yield example, [next(spread) for _ in example.sequences]


def score_examples(batch: Batch, reference: bool) -> dict[Example, list[np.ndarray]]:
    """The log-probabilities of this worker's examples."""

    def score(packs: list[Pack]) -> dict[Example, list[np.ndarray]]:
        return dict(pair for pack in packs for pair in by_example(pack, batch.engine.score(pack, reference).logprobs))

    return batch.over_packs(score)
