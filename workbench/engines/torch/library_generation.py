"""Generation through transformers' forward pass and cache, for any model that it loads."""

import copy
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import DynamicCache, cache_utils
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer

from workbench.data.examples import TokenSequence
from workbench.engines.generation import Span, images_in_span
from workbench.engines.prompt_cache import KeysAndValues, Prefix, Snapshot
from workbench.engines.protocol import Sampling
from workbench.engines.torch import compat
from workbench.engines.torch.generation import Images, TorchDecoder, Weights, copy_tokens
from workbench.engines.torch.images import EncodedImages
from workbench.engines.torch.plain import with_images

# The kinds of cache layer whose rows `_merge` can join. A model with another kind answers one prompt at a time.
_MERGEABLE = (
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.DummyLayer,
)


class CacheProbe(NamedTuple):
    example: Any  # a cache that the model has made for itself, which shows its kinds of layer
    takes_chunks: bool  # whether it can go on from a cache with several tokens at once


@torch.no_grad()
def probe_cache(model: nn.Module) -> CacheProbe:
    """Some recurrent layers, such as Zamba's, start from an empty state whenever they get more than one token."""
    tokens = torch.arange(1, 7, device=model.device)[None]
    example = model(input_ids=tokens[:, :3], use_cache=True).cache
    states = [layer for layer in getattr(example, "layers", ()) if isinstance(layer, LinearAttentionLayer)]
    if not any(state is not None for layer in states for state in layer.recurrent_states.values()):
        return CacheProbe(example, True)
    kept, disturbed = copy.deepcopy(example), copy.deepcopy(example)
    for layer in disturbed.layers:
        for state in getattr(layer, "recurrent_states", {}).values():
            if state is not None:
                state += 1
    with compat.resuming_mamba_scan(model):
        logits = [model(input_ids=tokens[:, 3:], cache=cache, use_cache=True).logits for cache in (kept, disturbed)]
    return CacheProbe(example, not torch.equal(*logits))


class LibraryDecoder(TorchDecoder):
    """Each row is prefilled alone, and the rows' caches are then merged into one batch, padded on the left."""

    def __init__(self, model: nn.Module, probe: CacheProbe, weights: Weights, images: Images) -> None:
        super().__init__(model.device, weights, images)
        example = probe.example
        self._model, self._example = model, example
        if not probe.takes_chunks:
            self.chunk_tokens = 1
        layers = example.layers if type(example) is DynamicCache else [example]
        self._attention = [index for index, layer in enumerate(layers) if _is_full_attention(layer)]
        self.needs_snapshots = len(self._attention) < len(layers)
        self.can_batch = all(type(layer) in _MERGEABLE for layer in layers)
        self._batch: Any = None
        self._merged = self._padded = False
        self._has_keys = any(isinstance(layer, DynamicLayer) for layer in layers)

    def start(self, prompts: Sequence[TokenSequence], prefixes: Sequence[Prefix], sampling: Sampling) -> None:
        super().start(prompts, prefixes, sampling)
        self._rows = [self._restore(prefix) for prefix in prefixes]

    def prefill(self, spans: Sequence[Span]) -> None:
        for row, start, stop in spans:
            prompt = self._prompts[row]
            tokens = torch.tensor(prompt.tokens[None, start:stop], dtype=torch.long, device=self._device)
            positions = torch.arange(start, stop, device=self._device)[None]
            with self._running(), compat.resuming_mamba_scan(self._model):
                images = self._images(images_in_span(prompt, start, stop))
                self._rows[row] = self._forward(tokens, positions, None, self._rows[row], images)
            self.lengths[row] = stop

    def select(self, rows: list[int]) -> None:
        super().select(rows)
        if self._rows:
            caches, self._rows, self._merged = [self._rows[row] for row in rows], [], len(rows) > 1
            self._batch = self._merge(caches) if self._merged else caches[0]
            self._padded = self._has_keys and len(set(self.lengths)) > 1  # a recurrent state has no padding
            held = torch.tensor(self.lengths, device=self._device)[:, None]
            self._mask = (torch.arange(max(self.lengths), 0, -1, device=self._device) <= held).long()
        else:
            index = torch.tensor(rows, device=self._device)
            self._batch.reorder_cache(index)
            self._mask = self._mask[index]

    def advance(self, tokens: list[int]) -> None:
        self._mask = functional.pad(self._mask, (0, 1), value=1)
        given, held, shifts = self._mask.new_tensor([tokens, self.lengths, self._shifts])[:, :, None]
        with self._running():
            self._batch = self._forward(given, held + shifts, self._mask if self._padded else None, self._batch)
        self.lengths = [length + 1 for length in self.lengths]

    def export(self, row: int, start: int, stop: int) -> KeysAndValues:
        cache, place = (self._rows[row], 0) if self._rows else (self._batch, row)
        layers = [cache.layers[index] for index in self._attention]
        arrays = [array[place : place + 1] for layer in layers for array in (layer.keys, layer.values)]
        padding = arrays[0].shape[2] - self.lengths[row] if arrays else 0
        return copy_tokens(arrays, padding + start, padding + stop)

    def snapshot(self, row: int) -> Snapshot | None:
        if not self.needs_snapshots:
            return None
        cache = self._rows[row] if self._rows else self._batch
        if self._merged:
            cache = copy.copy(cache)
            cache.layers = [
                layer if index in self._attention else _row_of(layer, row, self.lengths[row])
                for index, layer in enumerate(cache.layers)
            ]
        return self._copy_state(cache)

    def _copy_state(self, cache: Any) -> Snapshot:
        """A copy of the cache without full attention's keys and values, which the prompt cache keeps by token."""
        layers = [cache.layers[index] for index in self._attention]
        copies: dict[int, Any] = {id(array): None for layer in layers for array in (layer.keys, layer.values)}
        state = copy.deepcopy(cache, copies)
        tensors = [value for value in copies.values() if isinstance(value, Tensor)]
        return Snapshot(state, sum(tensor.untyped_storage().nbytes() for tensor in tensors))

    def _restore(self, prefix: Prefix) -> Any:
        if not prefix.length:
            return None
        cache = self._copy_state(prefix.state or self._example).state
        joined = (torch.cat(pieces, dim=2)[:, :, : prefix.length] for pieces in zip(*prefix.pieces, strict=True))
        for index in self._attention:
            cache.layers[index].keys, cache.layers[index].values = next(joined), next(joined)
        return cache

    def _merge(self, caches: list[Any]) -> Any:
        """One cache with these rows. A row that holds no token yet has none, and gets zeros."""
        if not any(self.lengths):
            return None
        merged = copy.copy(caches[self.lengths.index(max(self.lengths))])
        by_layer = zip(*((cache.layers if cache else [None] * len(merged.layers)) for cache in caches), strict=True)
        merged.layers = [_merge_layer(longest, rows) for longest, rows in zip(merged.layers, by_layer, strict=True)]
        return merged

    def _forward(
        self, tokens: Tensor, positions: Tensor, mask: Tensor | None, cache: Any, images: EncodedImages | None = None
    ) -> Any:
        """Returns the cache with the tokens added."""
        options = {"attention_mask": mask, "position_ids": positions, "cache": cache, "use_cache": True}
        if images:
            return with_images(self._model, tokens, images, **options).cache
        result = self._model(input_ids=tokens, logits_to_keep=1, **options)
        self._logits = result.logits[:, -1]
        return result.cache


def _is_full_attention(layer: Any) -> bool:
    return type(layer) is DynamicLayer and layer.is_initialized


def _merge_layer(longest: Any, rows: Sequence[Any]) -> Any:
    """A layer like that of the longest row, which holds all rows."""

    def stack(get: Any) -> Tensor | None:
        like = get(longest)
        if like is None:
            return None
        arrays = [torch.zeros_like(like) if row is None else get(row) for row in rows]
        return torch.cat([functional.pad(array, (0, 0, like.shape[-2] - array.shape[-2], 0)) for array in arrays])

    merged = copy.copy(longest)
    if isinstance(longest, DynamicLayer):
        merged.keys, merged.values = stack(lambda layer: layer.keys), stack(lambda layer: layer.values)
    if isinstance(longest, LinearAttentionLayer):
        for name in ("conv_states", "recurrent_states"):
            states = {key: stack(functools.partial(_state, name, key)) for key in getattr(longest, name)}
            setattr(merged, name, states)
    return merged


def _state(name: str, key: int, layer: Any) -> Tensor | None:
    return getattr(layer, name)[key]


def _row_of(layer: Any, row: int, length: int) -> Any:
    """A view of one row of a merged layer, without its padding."""
    single = copy.copy(layer)
    if isinstance(layer, DynamicLayer) and layer.is_initialized:
        single.keys, single.values = (array[row : row + 1, :, -length:].clone() for array in (layer.keys, layer.values))
    if isinstance(layer, DynamicSlidingWindowLayer):
        single.cumulative_length = length
    if isinstance(layer, LinearAttentionLayer):
        for name in ("conv_states", "recurrent_states"):
            states = getattr(layer, name).items()
            setattr(single, name, {key: None if state is None else state[[row]] for key, state in states})
        single.cumulative_length_linear = torch.full_like(layer.cumulative_length_linear, length)
    return single
