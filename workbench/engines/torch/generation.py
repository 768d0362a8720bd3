"""Generation: a batch of prompts continued one token at a time, with a key-value cache."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from workbench.data.examples import TokenSequence
from workbench.data.packing import PackedImages, common_prefix
from workbench.engines.protocol import Sampling
from workbench.engines.torch.fast.graphs import Recorder
from workbench.engines.torch.fast.kernels import multiply
from workbench.engines.torch.fast.layers import Layer
from workbench.engines.torch.fast.stack import Stack
from workbench.engines.torch.images import EncodedImages
from workbench.engines.torch.plain import with_images

_PREFILL = 512
# Not cuDNN's, which plans anew for every length.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
See = Callable[[PackedImages | None], EncodedImages | None]
_recorder = functools.cache(Recorder)  # a new one for each graph would take new memory each time


class Decoder(Protocol):
    def read(self, prompts: Sequence[TokenSequence]) -> Tensor:
        """Start a batch. Returns each row's logits."""

    def advance(self, tokens: list[int]) -> Tensor: ...

    def select(self, rows: list[int]) -> None:
        """Go on with these rows, which may repeat."""


def pick(logits: Tensor, sampling: Sampling, random: torch.Generator) -> Tensor:
    if sampling.temperature == 0:
        return logits.argmax(-1)
    logits, order = logits.float() / sampling.temperature, None
    if sampling.top_k or sampling.top_p < 1:
        logits, order = logits.topk(min(sampling.top_k or logits.shape[-1], logits.shape[-1]))
    shares = logits.softmax(-1)
    if sampling.top_p < 1:
        shares[:, 1:] *= shares.cumsum(-1)[:, :-1] < sampling.top_p
    chosen = _draw(shares, random)
    return chosen if order is None else order.gather(1, chosen[:, None])[:, 0]


def _draw(shares: Tensor, random: torch.Generator) -> Tensor:
    if shares.is_cpu:  # where a random number for every token would take a twentieth of a GRPO step
        sums = shares.cumsum(-1)
        points = (1 - torch.rand(len(sums), 1, generator=random)) * sums[:, -1:]
        return torch.searchsorted(sums, points)[:, 0].clamp_(max=sums.shape[1] - 1)
    # The winner of a race between exponential clocks; unlike multinomial, this doesn't wait for the device.
    return shares.div_(torch.empty_like(shares).exponential_(generator=random).clamp_(min=1e-30)).argmax(-1)


class FastDecoder:
    """Our own layers over a cache of fixed size, which lets a GPU replay each step as one graph."""

    def __init__(self, stack: Stack, replay: bool, see: See) -> None:
        self._stack, self._replay, self._see, self._device = stack, replay, see, stack.head.device
        self._rows: list[list[int]] = []  # the identities of the tokens that each row's cache holds
        self._shifts: list[int] = []  # from a new token's place to its position
        self._cache: dict[Layer, Tensor] = {}  # (keys or values, rows, heads, places, size)
        self._slots: list[int] = []  # where in the cache each row is
        self._size = 0, 0  # rows and places
        self._graph: tuple[Any, Tensor, Tensor] | None = None
        self._steps = 0

    def read(self, prompts: Sequence[TokenSequence]) -> Tensor:
        known = 0
        if len(prompts) == 1 and self._size[0] == 1:
            known = common_prefix(np.array(self._rows[0]), prompts[0].identities[:-1])
        else:
            self._cache, self._size, self._graph = {}, (len(prompts), 0), None
        self._rows, self._slots = [one.identities[:known].tolist() for one in prompts], list(range(len(prompts)))
        self._shifts, longest = [prompt.shift for prompt in prompts], max(map(len, prompts))
        self._make_room(longest)
        seen, logits = self._see(PackedImages.in_prompts(prompts, known)), []
        for row, prompt in enumerate(prompts):
            for start in range(known, len(prompt), _PREFILL):
                stop, offset = min(start + _PREFILL, len(prompt)), (row + 1) * (longest - known) - len(prompt)
                inputs = np.array([prompt.tokens[start:stop], range(start, stop), range(start, stop)], np.int64)
                part = seen and seen.part(start + offset, stop + offset)
                last = self._forward(
                    torch.from_numpy(inputs[:, None]).to(self._device), slice(row, row + 1), stop, part
                )
            logits.append(last)
            self._rows[row] = prompt.identities.tolist()
        return torch.cat(logits)

    def advance(self, tokens: list[int]) -> Tensor:
        lengths = [len(row) for row in self._rows]
        self._make_room(max(lengths) + 1)
        columns = np.array([tokens, lengths, np.add(lengths, self._shifts)])
        inputs = torch.from_numpy(columns[:, np.argsort(self._slots), None]).to(self._device)
        self._steps += 1
        if self._replay and self._steps > 1:  # the first step warms the kernels up
            logits = self._replayed(inputs)
        else:
            logits = self._forward(inputs, slice(len(tokens)), max(lengths) + 1)
        for row, token in zip(self._rows, tokens, strict=True):
            row.append(token)
        return logits if self._slots == sorted(self._slots) else logits[self._slots]

    def select(self, rows: list[int]) -> None:
        count, slots = len(rows), [self._slots[row] for row in rows]
        self._rows, self._shifts = [list(self._rows[row]) for row in rows], [self._shifts[row] for row in rows]
        if len(set(slots)) < count or count <= self._size[0] // 2:
            index = torch.tensor(slots, device=self._device)
            for layer in self._cache:
                self._cache[layer] = self._cache[layer][:, index]
            self._slots, self._size, self._graph = list(range(count)), (count, self._size[1]), None
            return
        # Until half are gone, the last rows move into the gaps: little is copied, and a recorded graph stays valid.
        gaps = dict(zip([slot for slot in slots if slot >= count], set(range(count)) - set(slots), strict=True))
        for slot, gap in gaps.items():
            for cache in self._cache.values():
                cache[:, gap] = cache[:, slot]
        self._slots = [gaps.get(slot, slot) for slot in slots]

    def _make_room(self, length: int) -> None:
        rows, places = self._size
        if length > places:
            growth = 256 if self._replay or rows == 1 else 64  # each new size takes a copy, and a new graph
            more = (length - places) // growth * growth + growth
            for layer in self._cache:
                self._cache[layer] = functional.pad(self._cache[layer], (0, 0, 0, more))
            self._size, self._graph = (rows, places + more), None

    def _replayed(self, inputs: Tensor) -> Tensor:
        rows, places = self._size
        if self._graph is None:
            fixed = inputs.new_zeros(3, rows, 1)
            graph, logits = _recorder().record(lambda: self._forward(fixed, slice(rows), places))
            self._graph = graph, fixed, logits
        graph, fixed, logits = self._graph
        fixed[:, : inputs.shape[1]] = inputs
        graph.replay()
        return logits[: inputs.shape[1]]

    def _forward(self, inputs: Tensor, rows: slice, length: int, seen: EncodedImages | None = None) -> Tensor:
        """The logits after the last of each row's tokens, which are added to its cache."""
        tokens, places, positions = inputs
        count = tokens.shape[1]
        length = min(-(-length // 16) * 16, self._size[1])  # kernels like aligned masks
        rotation = self._stack.rotations(positions.flatten(), seen)
        context = _Cached(rotation, places, length, functools.partial(self._layer_cache, rows))
        wanted = torch.tensor([count - 1], device=self._device) if count > 1 else None
        with sdpa_kernel(_KERNELS):
            hidden = self._stack.hidden(tokens.flatten(), context, wanted, tokens.numel(), seen)
        return multiply(hidden, self._stack.head)

    def _layer_cache(self, rows: slice, layer: Layer, keys: Tensor) -> Tensor:
        if layer not in self._cache:
            self._cache[layer] = keys.new_zeros(2, self._size[0], keys.shape[1], self._size[1], keys.shape[2])
        return self._cache[layer][:, rows]


class _Cached:
    def __init__(self, rotation: Any, places: Tensor, length: int, cache: Callable[[Layer, Tensor], Tensor]) -> None:
        self.rotation, self._places, self._length, self._cache = rotation, places, length, cache
        self._rows = torch.arange(len(places), device=places.device)[:, None]
        self._biases: dict[int | None, Tensor] = {}

    def attend(self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        (rows, count), (heads, size) = self._places.shape, keys.shape[1:]
        cache = self._cache(layer, keys)
        new = torch.stack([keys, values], dim=1).view(rows, count, 2, heads, size)
        cache[:, self._rows, :, self._places] = new
        # The query heads that share a key head pass for more queries, so that no key is copied.
        grouped = queries.reshape(rows, count, heads, -1, size).transpose(1, 2).flatten(2, 3)
        bias = self._bias(layer.window, grouped.shape[2] // count, queries.dtype)
        seen = cache[..., : self._length, :]
        out = functional.scaled_dot_product_attention(grouped, *seen, attn_mask=bias, scale=layer.attention.scaling)
        return out.unflatten(2, (count, -1)).transpose(1, 2).reshape(queries.shape)

    def recur(self, module: nn.Module, x: Tensor) -> Tensor:
        raise NotImplementedError("recurrent layers generate through `LibraryDecoder`")

    def _bias(self, window: int | None, group: int, dtype: torch.dtype) -> Tensor:
        if window not in self._biases:
            distance = self._places[:, None, :, None] - torch.arange(self._length, device=self._places.device)
            unseen = (distance < 0) | (distance >= (window or self._length))
            bias = torch.zeros_like(unseen, dtype=dtype).masked_fill_(unseen, -torch.inf)
            self._biases[window] = bias[:, :, :, None].expand(-1, -1, -1, group, -1).flatten(2, 3)
        return self._biases[window]


class LibraryDecoder:
    """The library's own forward pass and cache, for every other model."""

    def __init__(self, model: nn.Module, see: See) -> None:
        self._model, self._see = model, see
        self._shifts = torch.empty(0)
        self._rows: list[list[int]] = []
        self._cache: Any = None
        self._mask = torch.empty(0)

    def read(self, prompts: Sequence[TokenSequence]) -> Tensor:
        # A recurrent state can't be wound back, so the cache serves only a prompt that goes on from it.
        known = len(self._rows[0]) if len(prompts) == len(self._rows) == 1 and self._mask.all() else 0
        if not known or prompts[0].identities[:-1][:known].tolist() != self._rows[0]:
            known, self._cache = 0, None
        longest = max(map(len, prompts))
        padded = [[0] * (longest - len(prompt)) + prompt.tokens.tolist() for prompt in prompts]
        marks = [[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        self._mask = torch.tensor(marks, device=self._model.device)
        self._shifts = self._mask.new_tensor([[prompt.shift] for prompt in prompts])
        rows = [prompt.identities.tolist() for prompt in prompts]
        return self._forward([row[known:] for row in padded], rows, self._see(PackedImages.in_prompts(prompts, known)))

    def advance(self, tokens: list[int]) -> Tensor:
        self._mask = functional.pad(self._mask, (0, 1), value=1)
        rows = [[*row, token] for row, token in zip(self._rows, tokens, strict=True)]
        return self._forward([[token] for token in tokens], rows)

    def select(self, rows: list[int]) -> None:
        index = torch.tensor(rows, device=self._model.device)
        self._cache.reorder_cache(index)
        self._mask, self._shifts = self._mask[index], self._shifts[index]
        self._rows = [self._rows[row] for row in rows]

    def _forward(self, tokens: list[list[int]], rows: list[list[int]], seen: EncodedImages | None = None) -> Tensor:
        self._rows = []  # a failure leaves the cache in no known state
        given = torch.tensor(tokens, device=self._model.device)
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -given.shape[1] :] + self._shifts
        options = {"attention_mask": self._mask, "position_ids": positions, "cache": self._cache, "use_cache": True}
        if seen:
            result = with_images(self._model, given, seen, **options)
            logits = self._model.lm_head(result.last_hidden_state[:, -1])
        else:
            result = self._model(input_ids=given, logits_to_keep=1, **options)
            logits = result.logits[:, -1]
        self._cache, self._rows = result.cache, rows
        return logits
