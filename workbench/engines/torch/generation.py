"""Generation through our own layers. Recurrent layers and the plain path use `library_generation.py`."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from workbench.data.examples import TokenSequence
from workbench.data.packing import PackedImages
from workbench.engines.generation import Decoder, Span, images_in_span
from workbench.engines.prompt_cache import KeysAndValues, Prefix
from workbench.engines.protocol import Sampling
from workbench.engines.torch.fast.graphs import Recorder
from workbench.engines.torch.fast.layers import Layer
from workbench.engines.torch.fast.stack import Stack
from workbench.engines.torch.images import EncodedImages

# Not cuDNN's, which plans anew for every length.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_GROUP_TOKENS = 2048  # short chunks of several rows share a forward pass of at most this size
_recorder = functools.cache(Recorder)  # a new one for each graph would take new memory each time

Weights = Callable[[], AbstractContextManager[None]]  # puts the tuned or the reference's weights in place
Images = Callable[[PackedImages | None], EncodedImages | None]


def copy_tokens(arrays: KeysAndValues, start: int, stop: int) -> KeysAndValues:
    return [array[..., start:stop, :].clone(memory_format=torch.contiguous_format) for array in arrays]


class TorchDecoder(Decoder):
    """What `FastDecoder` and `LibraryDecoder` share."""

    chunk_tokens = 512
    _logits: Tensor  # (rows, vocabulary)

    def __init__(self, device: torch.device, weights: Weights, images: Images) -> None:
        self._device, self._weights, self._images = device, weights, images

    def start(self, prompts: Sequence[TokenSequence], prefixes: Sequence[Prefix], sampling: Sampling) -> None:
        self._prompts, self._sampling = prompts, sampling
        self._random = torch.Generator(self._device).manual_seed(sampling.seed)
        self._shifts = [prompt.shift for prompt in prompts]  # from a new token's index to its position
        self.lengths = [prefix.length for prefix in prefixes]

    def select(self, rows: list[int]) -> None:
        self.lengths, self._shifts = [self.lengths[row] for row in rows], [self._shifts[row] for row in rows]

    def sample(self) -> list[int]:
        return _choose(self._logits, self._sampling, self._random).tolist()

    def logits(self) -> np.ndarray:
        return self._logits.float().cpu().numpy()

    @contextmanager
    def _running(self) -> Iterator[None]:
        # Entered anew for each token: the caller may run the other weights in between.
        with torch.no_grad(), self._weights():
            yield


class FastDecoder(TorchDecoder):
    """Our own layers over a cache of fixed size, which lets a GPU replay each step as one graph."""

    def __init__(self, stack: Stack, replay: bool, weights: Weights, images: Images) -> None:
        super().__init__(stack.head.device, weights, images)
        self._stack, self._replay = stack, replay
        self._cache: dict[Layer, Tensor] = {}  # (keys or values, slots, heads, capacity, head size)
        self._slots: list[int] = []  # where in the cache each row is
        self._slot_count = self._capacity = self._steps = 0
        self._graph: tuple[Any, Tensor, Tensor] | None = None

    def start(self, prompts: Sequence[TokenSequence], prefixes: Sequence[Prefix], sampling: Sampling) -> None:
        super().start(prompts, prefixes, sampling)
        self._slots, self._slot_count = list(range(len(prompts))), len(prompts)
        self._make_room(max(map(len, prompts)))
        for row, prefix in enumerate(prefixes):
            for layer, pieces in zip(self._stack.layers, zip(*prefix.pieces, strict=True), strict=False):
                joined = torch.cat(pieces, dim=2)[:, :, : prefix.length]  # (keys or values, heads, tokens, head size)
                self._layer_cache(layer, joined.shape[1], joined)[:, row, :, : prefix.length] = joined

    def prefill(self, spans: Sequence[Span]) -> None:
        for group in self._groups(spans):
            width = max(stop - start for _, start, stop in group)
            # Padding lands past a row's end, where nothing attends to it before it is overwritten.
            places = np.array([range(start, start + width) for _, start, _ in group])
            tokens = np.zeros_like(places)
            for padded, (row, start, stop) in zip(tokens, group, strict=True):
                padded[: stop - start] = self._prompts[row].tokens[start:stop]
                self.lengths[row] = stop
            first, length = group[0], int(places.max()) + 1
            self._make_room(length)
            inputs = torch.from_numpy(np.stack([tokens, places, places])).to(self._device)
            with self._running():
                images = self._images(images_in_span(self._prompts[first.row], first.start, first.stop))
                self._hidden(inputs, slice(first.row, first.row + len(group)), length, images)

    def advance(self, tokens: list[int]) -> None:
        length = max(self.lengths) + 1
        self._make_room(length)
        columns = np.array([tokens, self.lengths, np.add(self.lengths, self._shifts)])
        inputs = torch.from_numpy(columns[:, np.argsort(self._slots), None]).to(self._device)
        self._steps += 1
        with self._running():
            if self._replay and self._steps > 1:  # the first step warms the kernels up
                logits = self._replayed(inputs)
            else:
                logits = self._forward(inputs, slice(len(tokens)), length)
        self._logits = logits if self._slots == sorted(self._slots) else logits[self._slots]
        self.lengths = [held + 1 for held in self.lengths]

    def select(self, rows: list[int]) -> None:
        super().select(rows)
        count, slots = len(rows), [self._slots[row] for row in rows]
        if len(set(slots)) < count or count <= self._slot_count // 2:
            index = torch.tensor(slots, device=self._device)
            for layer in self._cache:
                self._cache[layer] = self._cache[layer][:, index]
            self._slots, self._slot_count, self._graph = list(range(count)), count, None
            return
        # Until half are gone, the last rows move into the gaps: little is copied, and a recorded graph stays valid.
        gaps = dict(zip([slot for slot in slots if slot >= count], set(range(count)) - set(slots), strict=True))
        for slot, gap in gaps.items():
            for cache in self._cache.values():
                cache[:, gap] = cache[:, slot]
        self._slots = [gaps.get(slot, slot) for slot in slots]

    def export(self, row: int, start: int, stop: int) -> KeysAndValues:
        return copy_tokens([self._cache[layer][:, self._slots[row]] for layer in self._stack.layers], start, stop)

    def _groups(self, spans: Sequence[Span]) -> list[list[Span]]:
        """Runs of neighboring rows. Padding costs a CPU its full price, while a GPU mostly waits for launches."""
        most_padding = 1.25 if self._device.type == "cpu" else 4
        groups: list[list[Span]] = []
        for span in spans:
            joined = [*groups[-1], span] if groups and groups[-1][-1].row == span.row - 1 else []
            sizes = [stop - start for _, start, stop in joined]
            fits = sizes and len(sizes) * max(sizes) <= min(_GROUP_TOKENS, most_padding * sum(sizes))
            if fits and not any(self._prompts[row].images for row, _, _ in joined):
                groups[-1] = joined
            else:
                groups.append([span])
        return groups

    def _make_room(self, length: int) -> None:
        if length > self._capacity:
            growth = 256 if self._replay or self._slot_count == 1 else 64  # each new size takes a copy, and a new graph
            more = (length - self._capacity) // growth * growth + growth
            for layer in self._cache:
                self._cache[layer] = functional.pad(self._cache[layer], (0, 0, 0, more))
            self._capacity, self._graph = self._capacity + more, None

    def _replayed(self, inputs: Tensor) -> Tensor:
        if self._graph is None:
            fixed = inputs.new_zeros(3, self._slot_count, 1)
            graph, logits = _recorder().record(lambda: self._forward(fixed, slice(self._slot_count), self._capacity))
            self._graph = graph, fixed, logits
        graph, fixed, logits = self._graph
        fixed[:, : inputs.shape[1]] = inputs
        graph.replay()
        return logits[: inputs.shape[1]]

    def _forward(self, inputs: Tensor, slots: slice, length: int) -> Tensor:
        return self._stack.head.logits(self._hidden(inputs, slots, length))

    def _hidden(self, inputs: Tensor, slots: slice, length: int, images: EncodedImages | None = None) -> Tensor:
        """Add tokens to the cache. `inputs` is (token, place in the cache or position; rows; tokens in each)."""
        tokens, places, positions = inputs
        length = min(-(-length // 16) * 16, self._capacity)  # kernels like aligned masks

        def cache(layer: Layer, keys: Tensor) -> Tensor:
            return self._layer_cache(layer, keys.shape[1], keys)[:, slots]

        context = _CachedAttention(
            self._stack.layer_inputs(tokens.flatten(), positions.flatten(), images), places, length, cache
        )
        # A prefill needs only keys and values, so the last layer finishes just one token.
        wanted = places.new_zeros(1) if tokens.shape[1] > 1 else None
        with sdpa_kernel(_KERNELS):
            return self._stack.hidden(tokens.flatten(), positions.flatten(), context, wanted, tokens.numel(), images)

    def _layer_cache(self, layer: Layer, heads: int, like: Tensor) -> Tensor:
        if layer not in self._cache:
            self._cache[layer] = like.new_zeros(2, self._slot_count, heads, self._capacity, like.shape[-1])
        return self._cache[layer]


class _CachedAttention:
    """The layers' `Context` in generation: new tokens go to their `places` in the cache, and attend to those before."""

    def __init__(self, inputs: Any, places: Tensor, length: int, cache: Callable[[Layer, Tensor], Tensor]) -> None:
        self.inputs, self._places, self._length, self._cache = inputs, places, length, cache
        self._rows = torch.arange(len(places), device=places.device)[:, None]
        self._biases: dict[tuple[int | None, int], Tensor] = {}

    def attend(self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        (rows, count), (heads, size) = self._places.shape, keys.shape[1:]
        cache = self._cache(layer, keys)
        cache[:, self._rows, :, self._places] = torch.stack([keys, values], dim=1).view(rows, count, 2, heads, size)
        # The query heads that share a key head pass for more queries, so that no key is copied.
        grouped = queries.reshape(rows, count, heads, -1, size).transpose(1, 2).flatten(2, 3)
        bias = self._bias(layer.window, grouped.shape[2] // count, queries.dtype)
        visible = cache[..., : self._length, :]
        if cap := layer.softcap:  # which no fused kernel applies
            scores = cap * torch.tanh(grouped @ visible[0].mT * (layer.scale / cap))
            out = (scores + bias).softmax(-1, dtype=torch.float32).to(queries.dtype) @ visible[1]
        else:
            out = functional.scaled_dot_product_attention(grouped, *visible, attn_mask=bias, scale=layer.scale)
        return out.unflatten(2, (count, -1)).transpose(1, 2).reshape(queries.shape)

    def recur(self, layer: Layer, x: Tensor) -> Tensor:
        raise NotImplementedError("recurrent layers generate through `LibraryDecoder`")

    def _bias(self, window: int | None, group: int, dtype: torch.dtype) -> Tensor:
        """(rows, 1, tokens × group, length): 0 where a query may attend, else minus infinity."""
        if (window, group) not in self._biases:
            distance = self._places[:, None, :, None] - torch.arange(self._length, device=self._places.device)
            hidden = (distance < 0) | (distance >= (window or self._length))
            bias = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
            self._biases[window, group] = bias[:, :, :, None].expand(-1, -1, -1, group, -1).flatten(2, 3)
        return self._biases[window, group]


def _choose(logits: Tensor, sampling: Sampling, random: torch.Generator) -> Tensor:
    if sampling.temperature == 0:
        return logits.argmax(-1)
    logits, order = logits.float() / sampling.temperature, None
    if sampling.top_k or sampling.top_p < 1:
        logits, order = logits.topk(min(sampling.top_k or logits.shape[-1], logits.shape[-1]))
    probabilities = logits.softmax(-1)
    if sampling.top_p < 1:
        probabilities[:, 1:] *= probabilities.cumsum(-1)[:, :-1] < sampling.top_p
    chosen = _categorical(probabilities, random)
    return chosen if order is None else order.gather(1, chosen[:, None])[:, 0]


def _categorical(weights: Tensor, random: torch.Generator) -> Tensor:
    if weights.is_cpu:  # where a random number for every token would take a twentieth of a GRPO step
        sums = weights.cumsum(-1)
        points = (1 - torch.rand(len(sums), 1, generator=random)) * sums[:, -1:]
        return torch.searchsorted(sums, points)[:, 0].clamp_(max=sums.shape[1] - 1)
    # The winner of a race between exponential clocks; unlike multinomial, this doesn't wait for the device.
    return weights.div_(torch.empty_like(weights).exponential_(generator=random).clamp_(min=1e-30)).argmax(-1)
