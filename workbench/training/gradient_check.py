"""A test of an objective's hand-written derivative, since a wrong one trains without any sign of it."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from workbench.config.engine import EngineConfig
from workbench.data.examples import Example, TokenSequence
from workbench.data.packing import Pack, make_pack
from workbench.engines.protocol import Engine, Scores
from workbench.errors import InputError
from workbench.training.batch import Batch
from workbench.training.objectives.base import Objective, score_examples

_STEP = 2**-7  # of the central difference: wide enough for a loss that rounds to float32 on its way
_MOST_TOKENS = 16  # that are tried in each sequence
_FIX = "A weight must be minus the derivative of the term's loss by that token's log-probability."


def check_gradient(
    objective: Objective, examples: Sequence[Example] = (), engine: Engine | None = None, tolerance: float = 0.01
) -> float:
    """Compare the weights of `objective.term` with finite differences of its loss.

    Returns the largest error, as a share of the largest weight, and raises `InputError` if that is above `tolerance`.
    By default the examples (of two sequences each) and their log-probabilities are made up, so no model is needed.
    For real ones, pass a `Trainer`'s `examples(1)` and `engine`.
    """
    batch = Batch(engine or cast(Engine, _MadeUpModel()), examples or _made_up_examples(), objective.whole)
    batch = objective.prepare(batch, 1)
    found = []  # (where, the weight, the finite difference)
    for example, logprobs in score_examples(batch, reference=False).items():
        weights = _weights(objective, example, logprobs, batch)
        if objective.linear:
            _check_linear(objective, example, weights, batch)
        for sequence, values in enumerate(logprobs):
            for token in range(0, len(values), 1 + len(values) // _MOST_TOKENS):
                lower, higher = (_moved(logprobs, sequence, token, step) for step in (-_STEP, _STEP))
                fall = objective.term(example, lower, batch).loss - objective.term(example, higher, batch).loss
                where = f"trained token {token} of sequence {sequence} of row {example.row}"
                found.append((where, weights[sequence][token], fall / (2 * _STEP)))

    if not any(weight or wanted for _, weight, wanted in found):
        raise InputError(type(objective).__name__, "its loss has no gradient on these examples", "Give others.")
    errors = np.array([abs(weight - wanted) for _, weight, wanted in found])
    errors /= max(max(abs(weight), abs(wanted)) for _, weight, wanted in found)
    if not errors.max() <= tolerance:  # also if it is NaN
        where, weight, wanted = found[errors.argmax()]
        what = f"its weight for {where} is {weight:.4g}, but its loss gives {wanted:.4g}"
        raise InputError(type(objective).__name__, what, _FIX)
    return float(errors.max())


def _weights(objective: Objective, example: Example, logprobs: list[np.ndarray], batch: Batch) -> list[np.ndarray]:
    """For each sequence, a weight for each trained token."""
    weights = objective.term(example, logprobs, batch).weights
    try:
        return [np.broadcast_to(weight, values.shape) for weight, values in zip(weights, logprobs, strict=True)]
    except (TypeError, ValueError):
        fix = "Give a list with an entry for each sequence: a number, or an array like that sequence's logprobs."
        raise InputError(type(objective).__name__, "its weights don't have the shape of the logprobs", fix) from None


def _check_linear(objective: Objective, example: Example, weights: list[np.ndarray], batch: Batch) -> None:
    """The loop asks a linear objective for its weights before the log-probabilities are known, and passes zeros."""
    at_zero = _weights(objective, example, [np.zeros(len(values)) for values in weights], batch)
    if not all(map(np.allclose, weights, at_zero)):
        what = "it is marked as linear, but its weights depend on the log-probabilities"
        raise InputError(type(objective).__name__, what, "Remove `linear = True`.")


def _moved(logprobs: list[np.ndarray], sequence: int, token: int, step: float) -> list[np.ndarray]:
    moved = [values.copy() for values in logprobs]
    moved[sequence][token] += step
    return moved


def _made_up_examples() -> list[Example]:
    random, examples = np.random.default_rng(0), []
    for row in range(4):
        prompt = TokenSequence.prompt(random.integers(3, 100, 5))
        replies = [random.integers(3, 100, length) for length in (3 + row, 5)]
        examples.append(Example(tuple(map(prompt.followed_by, replies)), row))
    return examples


class _MadeUpModel:
    """As much of an engine as a `Batch` and `score_examples` need."""

    config, pack_tokens, worker, workers = EngineConfig(), 4096, 0, 1

    def make_packs(self, examples: Sequence[Example], whole: bool = True) -> list[Pack]:
        return [make_pack(examples)] if examples else []

    def score(self, pack: Pack, reference: bool = False) -> Scores:
        logprobs = np.random.default_rng(int(reference)).uniform(-4, -0.1, len(pack.target_nodes))
        return Scores(logprobs, np.zeros(len(logprobs), bool))

    def sum_over_workers(self, values: np.ndarray) -> np.ndarray:
        return values
