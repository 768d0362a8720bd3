"""The fast path: a pack through the layers, and back one stage at a time.

Each stage is a small autograd graph of its own, kept or made again as the plan says. A plain loop goes back through
them, so recomputation never re-enters autograd, and a recomputed MLP holds one chunk at a time.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from workbench.data.packing import Pack
from workbench.engines.memory import Plan, Recomputed
from workbench.engines.torch.fast import head
from workbench.engines.torch.fast.layers import Context, Layer, Stage
from workbench.engines.torch.fast.linear_attention import mix_recurrently
from workbench.engines.torch.fast.parts import take_apart
from workbench.engines.torch.images import EncodedImages
from workbench.engines.torch.model.lora import Adapters
from workbench.models.architecture import Architecture

Attention = Callable[[Tensor, Tensor, Tensor, float, int | None], Tensor]


@dataclass(frozen=True)
class PackTensors:
    """A pack on the device."""

    pack: Pack
    tokens: Tensor
    positions: Tensor
    target_nodes: Tensor
    target_tokens: Tensor
    attention: Attention
    seen: EncodedImages | None = None


class Stack:
    def __init__(self, model: nn.Module, architecture: Architecture, adapters: Adapters | None, full: bool) -> None:
        self.parts = take_apart(model, architecture, adapters)
        self.layers, self.final_norm, self.head = self.parts.layers, self.parts.final_norm, self.parts.head
        self._full = full
        self._random = bool(adapters and adapters.dropout)
        adapted = [bool(adapters and adapters.by_layer.keys() & set(layer.module.modules())) for layer in self.layers]
        self._first_trained = adapted.index(True) if any(adapted) else 0

    def layer_inputs(self, tokens: Tensor, positions: Tensor, seen: EncodedImages | None) -> Callable[[Layer], Any]:
        return self.parts.layer_inputs(tokens, positions if seen is None or seen.axes is None else seen.axes)

    @torch.no_grad()
    def hidden(
        self,
        tokens: Tensor,
        positions: Tensor,
        context: Context,
        wanted: Tensor | None,
        chunk: int,
        seen: EncodedImages | None,
    ) -> Tensor:
        """The final hidden states of the `wanted` tokens, with no gradient."""
        x = self.parts.embed(tokens, positions)
        for index, layer in enumerate(self.layers):
            x = layer.mix(seen.show(x, index) if seen else x, context, wanted if layer is self.layers[-1] else None)
            x = torch.cat([layer.feed(part) for part in x.split(chunk)]) if len(x) > chunk else layer.feed(x)
        return self.final_norm(x)

    @torch.no_grad()
    def score(self, batch: PackTensors, plan: Plan) -> tuple[Tensor, Tensor]:
        hidden = self.hidden(
            batch.tokens, batch.positions, _Tree(self, batch, plan), batch.target_nodes, plan.chunk_size, batch.seen
        )
        return head.score(hidden, self.parts, batch.target_tokens, plan.loss_chunk)

    @torch.no_grad()
    def forward(self, batch: PackTensors, plan: Plan, seed: int) -> tuple[Tensor, Callable[[Tensor], None]]:
        """The targets' log-probabilities, and the backward pass, which takes a weight for each."""
        context, modes = _Tree(self, batch, plan), plan.recomputed(len(batch.tokens))
        with torch.set_grad_enabled(self._full):
            embedded = self.parts.embed(batch.tokens, batch.positions)
        x, tape = embedded.detach(), []
        if not self._full:
            del embedded
        for index, layer in enumerate(self.layers):
            wanted = batch.target_nodes if layer is self.layers[-1] else None
            mix = functools.partial(layer.mix, context=context, wanted=wanted)
            trained = index >= self._first_trained or bool(batch.seen and batch.seen.features.requires_grad)
            if batch.seen and index < len(batch.seen.features):
                x, back = _run(functools.partial(batch.seen.show, level=index), x, trained, None)
                tape += [back] if trained else []
            seeds = seed + (index << 20) if self._random else None
            x, back = _run_layer(mix, layer, x, modes[index] if trained else "all", plan.chunk_size, seeds)
            if trained:
                tape.append(back)
        hidden, back = _run(self.final_norm, x, True, None)
        tape.append(back)
        logprobs, slopes = head.score_with_slopes(hidden, self.parts, batch.target_tokens, plan.loss_chunk)
        unspent = [slopes, hidden]

        @torch.no_grad()
        def backward(weights: Tensor) -> None:
            if self._full:
                head.add_gradient(unspent[1], self.parts, batch.target_tokens, weights, plan.loss_chunk)
            gradient = unspent[0].mul_(weights[:, None])
            unspent.clear()
            while tape:
                gradient = tape.pop()(gradient)
            if self._full:
                embedded.backward(gradient)

        return logprobs, backward


class _Tree:
    def __init__(self, stack: Stack, batch: PackTensors, plan: Plan) -> None:
        self.inputs = stack.layer_inputs(batch.tokens, batch.positions, batch.seen)
        self._batch, self._block_size = batch, plan.block_size

    def attend(self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if layer.softcap or layer.sinks is not None:
            raise NotImplementedError("tree attention has no soft cap and no sinks")
        return self._batch.attention(queries, keys, values, layer.scale, layer.window)

    def recur(self, layer: Layer, x: Tensor) -> Tensor:
        return mix_recurrently(layer.advance, x, self._batch.pack, self._block_size)


# Below, each function returns its output and the way back: from the output's gradient to the input's.


def _run_layer(
    mix: Stage, layer: Layer, x: Tensor, mode: Recomputed, chunk: int, seed: int | None
) -> tuple[Tensor, Stage]:
    mixed, back_mix = _run(mix, x, mode in ("none", "mlp"), seed)
    out, back_feed = _run_chunks(layer.feed, mixed, mode in ("none", "attention"), chunk, seed)
    feed = functools.partial(layer.feed, again=True)
    if mode == "mlp":
        back_feed = functools.partial(_back_again, feed, mixed, chunk, seed)
    if mode != "all":
        return out, lambda gradient: back_mix(back_feed(gradient))

    def back(gradient: Tensor) -> Tensor:  # holds the layer's input alone
        mixed, back_mix = _run(mix, x, True, seed)
        gradient = _back_again(feed, mixed, chunk, seed, gradient)
        del mixed
        return back_mix(gradient)

    return out, back


def _run_chunks(stage: Stage, x: Tensor, keep: bool, chunk: int, seed: int | None) -> tuple[Tensor, Stage]:
    if len(x) <= chunk:
        return _run(stage, x, keep, _chunk_seed(seed, 0))
    out, backs = torch.empty_like(x), []
    for index, (part, place) in enumerate(zip(x.split(chunk), out.split(chunk), strict=True)):
        result, back = _run(stage, part, keep, _chunk_seed(seed, index))
        place.copy_(result)
        backs.append(back)
    return out, functools.partial(_back_chunks, backs, chunk)


def _back_again(stage: Stage, x: Tensor, chunk: int, seed: int | None, gradient: Tensor) -> Tensor:
    backs = [_later(stage, part, _chunk_seed(seed, index)) for index, part in enumerate(x.split(chunk))]
    return _back_chunks(backs, chunk, gradient)


def _back_chunks(backs: list[Stage], chunk: int, gradient: Tensor) -> Tensor:
    if len(backs) == 1:
        return backs[0](gradient)
    for back, part in zip(backs, gradient.split(chunk), strict=True):
        part.copy_(back(part))
    return gradient


def _run(stage: Stage, x: Tensor, keep: bool, seed: int | None) -> tuple[Tensor, Stage]:
    if seed is not None:
        torch.manual_seed(seed)
    if not keep:
        return stage(x), _later(stage, x, seed)
    x = x.detach().requires_grad_()
    with torch.enable_grad():
        out = stage(x)
    edge = torch.autograd.graph.get_gradient_edge(out)  # unlike `out`, this holds no memory

    def back(gradient: Tensor) -> Tensor:
        torch.autograd.backward(edge, gradient)
        return x.grad

    return out.detach(), back


def _later(stage: Stage, x: Tensor, seed: int | None) -> Stage:
    return lambda gradient: _run(stage, x, True, seed)[1](gradient)


def _chunk_seed(seed: int | None, index: int) -> int | None:
    return None if seed is None else seed + 1 + index
