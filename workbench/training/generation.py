"""Whole replies from the model that is being trained."""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np

from workbench.engines.protocol import Engine, Prompt, Sampling
from workbench.errors import OutOfMemory

log = logging.getLogger(__name__)


def generate(engine: Engine, prompts: Sequence[Prompt], sampling: Sampling, reference: bool = False) -> list[list[int]]:
    """Each prompt's reply, with its stop token if it reached one. A batch that doesn't fit is sampled in halves."""
    replies: list[list[int]] = [[] for _ in prompts]
    try:
        for row, token, _ in engine.sample(prompts, sampling, reference) if prompts else ():
            replies[row].append(token)
        return replies
    except OutOfMemory:
        if len(prompts) == 1:
            raise OutOfMemory("Out of memory while sampling one reply. Lower --max-new-tokens.") from None
    half = len(prompts) // 2
    log.warning("Out of memory; sampling %d replies in two halves.", len(prompts))
    # With the same seed, the second half of a group would repeat the first.
    other = dataclasses.replace(sampling, seed=sampling_seed(sampling.seed, len(prompts)))
    return generate(engine, prompts[:half], sampling, reference) + generate(engine, prompts[half:], other, reference)


def sampling_seed(*numbers: int) -> int:
    """A seed that follows from these numbers alone, such as a run's seed and its step."""
    return int(np.random.default_rng(numbers).integers(2**31))
