"""The fast path: a pack, or a piece of one, through the layers and back."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from workbench.data.packing import Pack
from workbench.data.pieces import Piece
from workbench.engines.memory import Plan
from workbench.engines.torch.fast import stages
from workbench.engines.torch.fast.attention import Tiling
from workbench.engines.torch.fast.layers import Context, Layer, Stage
from workbench.engines.torch.fast.offload import Offloader
from workbench.engines.torch.fast.parts import ModelParts
from workbench.engines.torch.fast.traversal import Place, TreeContext
from workbench.engines.torch.images import EncodedImages
from workbench.engines.torch.model.lora import Adapters
from workbench.engines.torch.model.overriding import overridden

# The targets' log-probabilities, and the backward pass, which takes a weight for each.
Forward = tuple[Tensor, Callable[[Tensor], None]]


@dataclass(frozen=True)
class PackTensors:
    """A pack on the device."""

    pack: Pack
    tokens: Tensor
    positions: Tensor
    target_nodes: Tensor
    target_tokens: Tensor
    tiling: Callable[[Layer], Tiling]
    images: EncodedImages | None = None
    place: Place | None = None  # of a piece


class Stack:
    """The model's parts, with the loops over its layers. `full` is full fine-tuning, and `long_rope` a rotary
    embedding whose frequencies depend on the length of the sequence."""

    def __init__(self, parts: ModelParts, adapters: Adapters | None, full: bool, long_rope: nn.Module | None) -> None:
        self._long_rope = long_rope
        self.parts, self.layers, self.head, self._full = parts, parts.layers, parts.head, full
        self._has_dropout = bool(adapters and adapters.dropout)
        adapted = [bool(adapters and adapters.by_layer.keys() & set(layer.module.modules())) for layer in self.layers]
        self._first_trained = adapted.index(True) if any(adapted) else 0

    def layer_inputs(
        self, tokens: Tensor, positions: Tensor, images: EncodedImages | None
    ) -> Callable[[Layer], object]:
        return self.parts.layer_inputs(tokens, positions if images is None or images.axes is None else images.axes)

    @torch.no_grad()
    def hidden(
        self,
        tokens: Tensor,
        positions: Tensor,
        context: Context,
        wanted: Tensor | None,
        chunk: int,
        images: EncodedImages | None,
        seed: int | None = None,
    ) -> Tensor:
        """The final hidden states of the `wanted` tokens, with no gradient."""
        x = self.parts.embed(tokens, positions)
        for index, layer in enumerate(self.layers):
            x = images.show(x, index) if images else x
            x = stages.skim_layer(self._mix(layer, context, wanted), layer, x, chunk, self._layer_seed(seed, index))
        return self.parts.final_norm(x)

    @torch.no_grad()
    def score(self, batch: PackTensors, plan: Plan, seed: int | None = None) -> tuple[Tensor, Tensor]:
        """As `Head.score`. With a seed, dropout is that of `forward`."""
        context = self._context(batch, plan)
        hidden = self.hidden(
            batch.tokens, batch.positions, context, batch.target_nodes, plan.chunk_size, batch.images, seed
        )
        return self.head.score(hidden, batch.target_tokens, plan.loss_chunk)

    @torch.no_grad()
    def forward(self, batch: PackTensors, plan: Plan, seed: int) -> Forward:
        """Keeps what the plan allows for the backward pass."""
        tape: list[Stage] = []
        hidden, back = stages.run(self.parts.final_norm, self._record_layers(batch, plan, seed, tape), True, None)
        tape.append(back)
        logprobs, grad_hidden = self.head.score_with_gradient(hidden, batch.target_tokens, plan.loss_chunk)
        unspent = [grad_hidden, hidden]  # in a list, so that the backward pass can let go of them

        @torch.no_grad()
        def backward(weights: Tensor) -> None:
            if self._full:
                self.head.add_gradient(unspent[1], batch.target_tokens, weights, plan.loss_chunk)
            gradient = unspent[0].mul_(weights[:, None])
            unspent.clear()
            while tape:
                gradient = tape.pop()(gradient)

        return logprobs, backward

    def _record_layers(self, batch: PackTensors, plan: Plan, seed: int, tape: list[Stage]) -> Tensor:
        """The last layer's output for each target. Each way back goes onto the tape."""
        context, images, chunk = self._context(batch, plan), batch.images, plan.chunk_size
        modes = plan.recomputed(len(batch.tokens))
        offloader = Offloader(self._copy_stream) if "offload" in modes else None
        first_trained = 0 if images and images.features.requires_grad else self._first_trained
        x = self._embed(batch, tape)
        for index, (layer, mode) in enumerate(zip(self.layers, modes, strict=True)):
            mix, layer_seed = self._mix(layer, context, batch.target_nodes), self._layer_seed(seed, index)
            if index < first_trained:
                x = stages.skim_layer(mix, layer, images.show(x, index) if images else x, chunk, layer_seed)
                continue
            if images and index < len(images.features):
                x, back = stages.run(functools.partial(images.show, level=index), x, True, None)
                tape.append(back)
            if offloader and mode == "offload":
                offloader.push(x)
                back = stages.recomputation(mix, layer, offloader.pop, chunk, layer_seed)
                x = stages.skim_layer(mix, layer, x, chunk, layer_seed)
            else:
                x, back = stages.run_layer(mix, layer, x, mode, chunk, layer_seed)
            tape.append(back)
        return x

    def _embed(self, batch: PackTensors, tape: list[Stage]) -> Tensor:
        with torch.set_grad_enabled(self._full):
            embedded = self.parts.embed(batch.tokens, batch.positions)
        if self._full:
            tape.append(embedded.backward)
        return embedded.detach()

    def _context(self, batch: PackTensors, plan: Plan) -> TreeContext:
        with self._rotating_as_in_whole(batch.pack):
            of_layer = self.layer_inputs(batch.tokens, batch.positions, batch.images)
            inputs = {layer: of_layer(layer) for layer in self.layers}
        return TreeContext(batch.pack, inputs.__getitem__, batch.tiling, plan.recurrent_block, batch.place)

    def _rotating_as_in_whole(self, pack: Pack) -> AbstractContextManager[None]:
        """LongRoPE goes by the greatest position that it is given, so a piece gives it that of its whole pack too."""
        if self._long_rope is None or not isinstance(pack, Piece):
            return nullcontext()
        rotary = self._long_rope.forward

        def with_greatest(x: Tensor, position_ids: Tensor, *more: object) -> list[Tensor]:
            tables = rotary(x, functional.pad(position_ids, (0, 1), value=pack.longest - 1), *more)
            return [table[:, :-1] for table in tables]

        return overridden({self._long_rope: with_greatest})

    def _mix(self, layer: Layer, context: Context, wanted: Tensor | None) -> Stage:
        return functools.partial(layer.mix, context=context, wanted=wanted if layer is self.layers[-1] else None)

    def _layer_seed(self, seed: int | None, index: int) -> int | None:
        return seed + (index << 20) if self._has_dropout and seed is not None else None

    @functools.cached_property
    def _copy_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()
