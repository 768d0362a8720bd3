import numpy as np
import pytest

from workbench.evaluation.report import verdict
from workbench.evaluation.result import METRICS, Outcome
from workbench.evaluation.statistics import compare


def matches(base, tuned, rows=None):
    sides = [[Outcome({"exact_match": (float(right), 1)}) for right in side] for side in (base, tuned)]
    return compare(*sides, range(len(base)) if rows is None else rows)["exact_match"]


def test_loss_is_a_mean_over_tokens_and_perplexity_follows_it():
    base, tuned = ([Outcome({"loss": one}) for one in side] for side in ([(9, 9), (11, 1)], [(0, 9), (10, 1)]))
    metrics = compare(base, tuned, [0, 1])
    assert (metrics["loss"].base, metrics["loss"].tuned, metrics["loss"].interval) == (2, 1, None)
    assert metrics["perplexity"].difference == pytest.approx(np.e - np.e**2)
    assert set(metrics) == {"loss", "perplexity"}


def test_the_interval_is_that_of_the_paired_differences():
    random = np.random.default_rng(0)
    base = random.random(400) < 0.5
    tuned = base ^ (random.random(400) < np.where(base, 0.02, 0.2))
    measurement, differences = matches(base, tuned), tuned.astype(float) - base
    margin = 1.96 * differences.std() / 20
    assert measurement.interval == pytest.approx((differences.mean() - margin, differences.mean() + margin), abs=0.005)
    assert verdict(METRICS["exact_match"], measurement) == "better" and verdict(METRICS["loss"], measurement) == "worse"


def test_repeating_replies_within_a_row_adds_no_confidence():
    base, tuned = [0, 0, 0, 1, 1, 1, 0, 1], [1, 1, 0, 0, 1, 1, 0, 1]
    once, repeated = matches(base, tuned), matches(base * 50, tuned * 50, list(range(8)) * 50)
    assert repeated.interval == once.interval
    assert verdict(METRICS["exact_match"], repeated) == "unclear"
