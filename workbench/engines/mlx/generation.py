"""Generation through mlx-lm's forward pass and caches."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import KVCache, make_prompt_cache
from mlx_lm.sample_utils import apply_top_k, apply_top_p

from workbench.data.examples import TokenSequence
from workbench.data.packing import PackedImages
from workbench.engines.generation import Decoder, Span, images_in_span
from workbench.engines.mlx.compat import delta_rule_replaced_by
from workbench.engines.mlx.fast.linear_attention import prefill_in_strides
from workbench.engines.mlx.images import EncodedImages, with_images
from workbench.engines.mlx.model.corrections import expect_length
from workbench.engines.prompt_cache import KeysAndValues, Prefix, Snapshot
from workbench.engines.protocol import Sampling

_RELEASE_EVERY = 256  # tokens; a growing cache outgrows its buffers, which MLX would otherwise hoard
LayerCaches = list[Any]


def copy_tokens(arrays: KeysAndValues, start: int, stop: int) -> KeysAndValues:
    copies = [mx.contiguous(array[..., start:stop, :]) for array in arrays]
    mx.eval(copies)  # until then they would keep the whole of their source alive
    return copies


class LibraryDecoder(Decoder):
    """Each row is prefilled alone, and the rows' caches are then merged into one batch, padded on the left.

    `weights()` puts the tuned or the reference's weights in place.
    """

    chunk_tokens = 1024

    def __init__(
        self,
        model: nn.Module,
        weights: Callable[[], AbstractContextManager[None]],
        images: Callable[[PackedImages | None], EncodedImages | None],
    ) -> None:
        self._model, self._weights, self._images = model, weights, images
        blank = make_prompt_cache(model)
        self._attention = [index for index, layer in enumerate(blank) if type(layer) is KVCache]
        self._stateful = [index for index in range(len(blank)) if index not in self._attention]
        self.needs_snapshots = bool(self._stateful)
        self.can_batch = all(hasattr(layer, "merge") for layer in blank)
        self._batch: LayerCaches = []
        self._logits: mx.array | None = None
        self._merged = self._ran_ahead = False

    def start(self, prompts: Sequence[TokenSequence], prefixes: Sequence[Prefix], sampling: Sampling) -> None:
        self._prompts, self._sampling, self._key = prompts, sampling, mx.random.key(sampling.seed)
        self._longest = max(map(len, prompts))
        self._shifts = np.array([prompt.shift for prompt in prompts], np.int32)
        self._rows = [self._restore(prefix) for prefix in prefixes]
        self.lengths = [prefix.length for prefix in prefixes]

    def prefill(self, spans: Sequence[Span]) -> None:
        for row, start, stop in spans:
            prompt, cache = self._prompts[row], self._rows[row]
            tokens = mx.array(prompt.tokens[None, start:stop])
            expect_length(self._model, self._longest)
            with self._weights(), delta_rule_replaced_by(prefill_in_strides):
                if images := self._images(images_in_span(prompt, start, stop)):
                    with_images(self._model, tokens, images, range(stop - start), cache=cache)
                else:
                    self._model(tokens, cache=cache)
                mx.eval([layer.state for layer in cache])  # the logits are never evaluated
            self.lengths[row] = stop
        mx.clear_cache()

    def select(self, rows: list[int]) -> None:
        if self._batch:
            for layer in self._batch:
                layer.filter(rows)
        elif len(rows) == 1:
            self._batch = self._rows[rows[0]]
        else:
            by_layer = zip(*(self._rows[row] for row in rows), strict=True)
            self._batch = [layers[0].merge(layers) for layers in by_layer]
            self._merged = True
        if self._logits is not None:
            self._logits = self._logits[mx.array(rows)]
        self._rows, self._shifts, self.lengths = [], self._shifts[rows], [self.lengths[row] for row in rows]

    def advance(self, tokens: list[int]) -> None:
        if not self._ran_ahead:
            self._forward(mx.array(tokens, mx.uint32))
        self._ran_ahead = False

    def sample(self) -> list[int]:
        self._key, key = mx.random.split(self._key) if self._sampling.temperature else (self._key, self._key)
        tokens = _choose(self._logits, self._sampling, key)
        mx.async_eval(tokens)
        # The device starts on the next token before Python looks at this one.
        self._forward(tokens)
        self._ran_ahead = True
        return tokens.tolist()

    def logits(self) -> np.ndarray:
        assert self._logits is not None
        return np.array(self._logits.astype(mx.float32))

    def export(self, row: int, start: int, stop: int) -> KeysAndValues:
        cache, place = (self._batch, row) if self._batch else (self._rows[row], 0)
        layers = [cache[index] for index in self._attention]
        padding = layers[0].size() - self.lengths[row] if layers else 0
        arrays = [array[place : place + 1] for layer in layers for array in (layer.keys, layer.values)]
        return copy_tokens(arrays, padding + start, padding + stop)

    def snapshot(self, row: int) -> Snapshot | None:
        if not self.needs_snapshots:
            return None
        layers = [(self._batch or self._rows[row])[index] for index in self._stateful]
        if self._merged:
            layers = [layer.extract(row) for layer in layers]
        layers = copy.deepcopy(layers)  # cheap: MLX copies an array only when it is written to
        mx.eval([layer.state for layer in layers])
        return Snapshot(layers, sum(layer.nbytes for layer in layers))

    def _restore(self, prefix: Prefix) -> LayerCaches:
        cache = make_prompt_cache(self._model)
        if not prefix.length:
            return cache
        joined = (mx.concatenate(pieces, axis=2) for pieces in zip(*prefix.pieces, strict=True))
        for index in self._attention:
            cache[index].update_and_fetch(next(joined)[:, :, : prefix.length], next(joined)[:, :, : prefix.length])
            mx.eval(cache[index].state)  # a layer at a time, which bounds the memory of the copies
        for index, layer in zip(self._stateful, copy.deepcopy(prefix.state) or (), strict=True):
            cache[index] = layer
        return cache

    def _forward(self, tokens: mx.array) -> None:
        shift = mx.array(self._shifts) if np.ptp(self._shifts) else int(self._shifts[0])
        expect_length(self._model, self._longest, shift=shift)
        with self._weights():
            self._logits = self._model(tokens[:, None], cache=self._batch)[:, -1]
        mx.async_eval(self._logits)
        self.lengths = [length + 1 for length in self.lengths]
        if self.lengths[0] % _RELEASE_EVERY == 0:
            mx.clear_cache()


def _choose(logits: mx.array, sampling: Sampling, key: mx.array) -> mx.array:
    if not sampling.temperature:
        return logits.argmax(-1)
    logits = logits.astype(mx.float32) / sampling.temperature
    if 0 < sampling.top_k < logits.shape[-1]:
        logits = apply_top_k(logits, sampling.top_k)
    if sampling.top_p < 1:
        logits = apply_top_p(logits - mx.logsumexp(logits, axis=-1, keepdims=True), sampling.top_p)
    return mx.random.categorical(logits, key=key)
