"""Whole replies from the model that is being trained."""

import dataclasses
import itertools
import logging
from collections.abc import Sequence

import numpy as np

from workbench.config.train import TrainConfig
from workbench.data.examples import TokenSequence
from workbench.data.render import Renderer
from workbench.engines.protocol import Engine, Prompt, Sampling
from workbench.errors import InputError, OutOfMemory

log = logging.getLogger(__name__)


def generate(engine: Engine, prompts: Sequence[Prompt], sampling: Sampling, reference: bool = False) -> list[list[int]]:
    """Each prompt's reply, with its stop token if it reached one. A batch that doesn't fit is drawn in halves."""
    replies: list[list[int]] = [[] for _ in prompts]
    try:
        for row, token, _ in engine.sample(prompts, sampling, reference) if prompts else ():
            replies[row].append(token)
        return replies
    except OutOfMemory:
        if len(prompts) == 1:
            raise OutOfMemory("Out of memory while drawing one reply. Lower --max-new-tokens.") from None
    half = len(prompts) // 2
    log.warning("Out of memory; drawing %d replies in two halves.", len(prompts))
    # With the same seed, the second half of a group would repeat the first.
    other = dataclasses.replace(sampling, seed=draw_seed(sampling.seed, len(prompts)))
    return generate(engine, prompts[:half], sampling, reference) + generate(engine, prompts[half:], other, reference)


def sample_prompts(config: TrainConfig, renderer: Renderer) -> list[TokenSequence]:
    prompts = []
    for text, image in itertools.zip_longest(config.sample_prompt, config.sample_image):
        content = [{"type": "image", "image": image}, {"type": "text", "text": text}] if image else text
        try:
            prompts.append(renderer.prompt_sequence([{"role": "user", "content": content}]))
        except InputError as error:
            raise InputError("--sample-image" if image else "--sample-prompt", error.what, error.fix) from None
    return prompts


def draw_seed(*numbers: int) -> int:
    return int(np.random.default_rng(numbers).integers(2**31))


def without_stop(reply: list[int], stop_tokens: Sequence[int]) -> list[int]:
    return reply[:-1] if reply[-1] in stop_tokens else reply
