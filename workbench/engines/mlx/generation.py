"""Generation through mlx-lm's forward pass and caches."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import can_trim_prompt_cache, make_prompt_cache, trim_prompt_cache
from mlx_lm.sample_utils import apply_top_k, apply_top_p

from workbench.data.examples import TokenSequence
from workbench.data.packing import PackedImages, common_prefix
from workbench.engines.base import Decoding
from workbench.engines.mlx.images import EncodedImages, with_images
from workbench.engines.mlx.model.corrections import expect_length
from workbench.engines.protocol import Sampling

PREFILL = 1024  # tokens of a prompt that are read at once
RELEASE_EVERY = 256  # a growing cache outgrows its buffers, which MLX would otherwise hoard


class Decoder:
    """For one set of weights, which `weights()` puts in place. It keeps the cache of the last lone prompt."""

    def __init__(
        self,
        model: nn.Module,
        weights: Callable[[], AbstractContextManager[None]],
        see: Callable[[PackedImages | None], EncodedImages | None],
        long_from: int | None,
    ) -> None:
        self._model, self._weights, self._see = model, weights, see
        self._long_from = long_from  # past this length LongRoPE turns by other angles, which no cache has
        self._last: tuple[list[int], list[Any]] | None = None

    def forget(self) -> None:
        self._last = None

    def decode(self, prompts: Sequence[TokenSequence], sampling: Sampling) -> Decoding:
        length = max(map(len, prompts))
        cache = self._read_lone(prompts[0], length) if len(prompts) == 1 else self._read_batch(prompts, length)
        read, key = prompts[0].identities.tolist(), mx.random.key(sampling.seed)
        shifts = np.array([prompt.shift for prompt in prompts], np.int32)

        def following(tokens: mx.array) -> mx.array:
            nonlocal key
            key, own = mx.random.split(key) if sampling.temperature else (key, key)
            expect_length(self._model, length, shift=mx.array(shifts) if np.ptp(shifts) else int(shifts[0]))
            with self._weights():
                tokens = _choose(self._model(tokens[:, None], cache=cache)[:, -1], sampling, own)
            mx.async_eval(tokens)
            return tokens

        tokens = following(mx.array([int(prompt.tokens[-1]) for prompt in prompts], mx.uint32))
        try:
            for count in range(1, sampling.max_tokens + 1):
                # The device starts on the next token before Python looks at this one.
                chosen = tokens
                if count < sampling.max_tokens:
                    tokens = following(chosen)
                    read.append(chosen.tolist()[0])
                staying = yield chosen.tolist()
                if staying is not None:
                    tokens, shifts = tokens[mx.array(staying)], shifts[staying]
                    for layer in cache:
                        layer.filter(staying)
                if count % RELEASE_EVERY == 0:
                    mx.clear_cache()
        except GeneratorExit:  # how every reply ends, unless it fails halfway through a token
            self._last = (read, cache) if len(prompts) == 1 else None

    def _read_lone(self, prompt: TokenSequence, length: int) -> list[Any]:
        (known, cache), self._last = self._last or ([], []), None
        cached = len(known)
        shared = common_prefix(np.array(known), prompt.identities[:-1])
        if shared and shared < len(known) and can_trim_prompt_cache(cache):
            known = known[: len(known) - trim_prompt_cache(cache, len(known) - shared)]
        if not shared or shared < len(known) or max(length, cached) > (self._long_from or math.inf):
            shared, cache = 0, make_prompt_cache(self._model)
        return self._read(prompt, shared, cache, length)

    def _read_batch(self, prompts: Sequence[TokenSequence], length: int) -> list[Any]:
        heads = [tuple(prompt.identities[:-1].tolist()) for prompt in prompts]
        distinct = dict(zip(heads, prompts, strict=True))
        read = {head: self._read(one, 0, make_prompt_cache(self._model), length) for head, one in distinct.items()}
        return [layer[0].merge(layer) for layer in zip(*(read[head] for head in heads), strict=True)]

    def _read(self, prompt: TokenSequence, known: int, cache: list[Any], length: int) -> list[Any]:
        """All after the `known` tokens, but for the last."""
        tokens = mx.array(prompt.tokens[None, known:-1])
        expect_length(self._model, length)
        with self._weights():
            seen = self._see(PackedImages.in_prompts([prompt], known))
            for start in range(0, tokens.size, PREFILL):
                part = tokens[:, start : start + PREFILL]
                if seen:
                    with_images(self._model, part, seen, range(start, start + part.size), cache=cache)
                else:
                    self._model(part, cache=cache)
                mx.eval([layer.state for layer in cache])  # the logits are never evaluated
        return cache


def _choose(logits: mx.array, sampling: Sampling, key: mx.array) -> mx.array:
    if not sampling.temperature:
        return logits.argmax(-1)
    logits = logits.astype(mx.float32) / sampling.temperature
    if 0 < sampling.top_k < logits.shape[-1]:
        logits = apply_top_k(logits, sampling.top_k)
    if sampling.top_p < 1:
        logits = apply_top_p(logits - mx.logsumexp(logits, axis=-1, keepdims=True), sampling.top_p)
    return mx.random.categorical(logits, key=key)
