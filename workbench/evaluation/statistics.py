"""Differences between two models, with paired bootstrap intervals."""

from collections.abc import Sequence

import numpy as np

from workbench.evaluation.labels import Confusion
from workbench.evaluation.result import METRICS, Measurement, Outcome

LEAST_FOR_INTERVAL = 5
_RESAMPLES = 2000


def compare(base: Sequence[Outcome], tuned: Sequence[Outcome], rows: Sequence[int]) -> dict[str, Measurement]:
    """A measurement for each metric that some case has. `rows` says which row of the data each case is from."""
    metrics = {}
    for name in METRICS:
        score = "loss" if name == "perplexity" else name
        cases = [index for index, outcome in enumerate(tuned) if score in outcome.scores]
        if cases:
            scores = np.array([[base[index].scores[score], tuned[index].scores[score]] for index in cases], float)
            means = _resampled_means(_by_row(scores, np.array(rows)[cases]))
            means = np.exp(np.minimum(means, 700)) if name == "perplexity" else means
            interval = _interval(means[1:, 1] - means[1:, 0], len(cases))
            metrics[name] = Measurement(float(means[0, 0]), float(means[0, 1]), interval, len(cases))
    return metrics


def compare_macro_f1(base: Confusion, tuned: Confusion) -> Measurement:
    """It is not a mean over the cases, so each resample is counted anew."""
    random, size = np.random.default_rng(0), len(tuned.right)
    resamples = (random.integers(size, size=size) for _ in range(_RESAMPLES))
    differences = [tuned.among(cases).macro_f1 - base.among(cases).macro_f1 for cases in resamples]
    return Measurement(base.macro_f1, tuned.macro_f1, _interval(differences, size), size)


def mean_difference_interval(base: Sequence[float], tuned: Sequence[float]) -> tuple[float, float] | None:
    """For two models' scores on the same questions."""
    scores = np.stack([np.array([base, tuned]).T, np.ones((len(base), 2))], axis=-1)  # (question, model, sum or count)
    means = _resampled_means(scores)
    return _interval(means[1:, 1] - means[1:, 0], len(base))


def _interval(differences: Sequence[float] | np.ndarray, cases: int) -> tuple[float, float] | None:
    low, high = np.quantile(differences, [0.025, 0.975])
    return (float(low), float(high)) if cases >= LEAST_FOR_INTERVAL else None


def _by_row(scores: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The replies of one conversation are not independent, so they are resampled together, if there are enough rows."""
    distinct, row_of = np.unique(rows, return_inverse=True)
    if len(distinct) < LEAST_FOR_INTERVAL:
        return scores
    summed = np.zeros((len(distinct), *scores.shape[1:]))
    np.add.at(summed, row_of, scores)
    return summed


def _resampled_means(scores: np.ndarray) -> np.ndarray:
    """From (unit, model, sum or count), both models' means: first over the units as they are, then over resamples."""
    random, size = np.random.default_rng(0), len(scores)
    totals = np.array([scores.sum(0), *(scores[random.integers(size, size=size)].sum(0) for _ in range(_RESAMPLES))])
    return totals[..., 0] / totals[..., 1]
