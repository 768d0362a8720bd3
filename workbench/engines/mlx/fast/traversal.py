"""The fast path: each piece of a step's tree goes through the layers, and back one stage at a time.

    x ── project ── mixer ── finish ── next layer's x
    └────────────────────────┘

`project` and `finish` treat each token alone, and the mixer (attention or a recurrence) follows the tree. `finish`
holds the MLP, so it runs in chunks. Going backward by hand is our gradient checkpointing, and what bounds memory:
only what `Plan.recomputed` allows is kept between the passes, at the least each layer's input. Between pieces, only
the mixers keep anything.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from workbench.data.packing import Pack, PackedImages
from workbench.engines.image_features import Features
from workbench.engines.memory import Plan, Recomputed
from workbench.engines.mlx.device import Pacer
from workbench.engines.mlx.fast import head
from workbench.engines.mlx.fast.attention import TreeAttention
from workbench.engines.mlx.fast.layers import MIXER_INPUTS, Layer
from workbench.engines.mlx.fast.layout import Block, Layout
from workbench.engines.mlx.fast.linear_attention import RECURRENCES, TreeRecurrence
from workbench.engines.mlx.fast.parts import ModelParts
from workbench.engines.mlx.fast.stages import Arrays, Call, Stage
from workbench.engines.mlx.fast.tape import Tape
from workbench.engines.mlx.fast.tiled_attention import Scoring
from workbench.engines.mlx.images import EncodedImages
from workbench.engines.mlx.model.parameters import differentiate
from workbench.engines.mlx.optimizer import Optimizer
from workbench.engines.protocol import Scores, Weights

Mixer = TreeAttention | TreeRecurrence


class StagedLayer(NamedTuple):
    layer: Layer
    project: Stage
    finish: Stage


class StagedModel:
    """A model's parts as stages. It lasts for the run, and with it the compiled traces."""

    def __init__(self, parts: ModelParts, optimizer: Optimizer, tape: Tape, compiled: bool) -> None:
        self.parts, self.optimizer, self.compiled = parts, optimizer, compiled
        self.fused = True  # whether the mixers may use the device's own kernels
        self.layers: list[StagedLayer] = []
        traces: dict[Hashable, Stage] = {}
        for layer in parts.layers:
            project = Stage(layer.project, layer.project_parameters, optimizer, tape)
            finish = Stage(layer.finish, layer.finish_parameters, optimizer, tape)
            if compiled:
                project.compile(traces, ("project", layer.signature))
                finish.compile(traces, ("finish", layer.signature))
            self.layers.append(StagedLayer(layer, project, finish))
        trained = (index for index, staged in enumerate(self.layers) if staged.project.trained or staged.finish.trained)
        self.first_trained = next(trained, len(self.layers))

    def new_mixer(self, layer: Layer, plan: Plan, pace: Pacer) -> Mixer:
        if layer.recurrent:
            recurrence = RECURRENCES[layer.kind](layer.mixing_module, self.compiled, self.fused)
            return TreeRecurrence(recurrence, plan, pace)
        if layer.sinks is not None and any(name.endswith(".sinks") for name in self.optimizer.parameters):
            raise NotImplementedError("tree attention gives no gradient for sinks")
        return TreeAttention(Scoring(layer.scale, layer.softcap, layer.sinks), layer.window, plan, pace, self.fused)


class Traversal:
    """One pack's way through the model, a piece at a time. See `protocol.Traversal`."""

    def __init__(
        self,
        staged: StagedModel,
        plan: Plan,
        weights_in_place: Callable[[], AbstractContextManager[None]],
        encode: Callable[[PackedImages | None], EncodedImages | None],
        trained_features: Features | None,
        dropout: bool,
    ) -> None:
        self._staged, self._plan, self._weights_in_place = staged, plan, weights_in_place
        self._encode, self._trained_features, self._dropout = encode, trained_features, dropout
        self._pace = Pacer(plan.overlaps_chunks)
        self._mixers = [staged.new_mixer(layer, plan, self._pace) for layer, _, _ in staged.layers]

    def forward(self, piece: Pack, seed: int | None) -> Callable[[], Scores]:
        with self._weights_in_place():
            hidden = self._pass(piece, seed).forward([None] * len(self._mixers), store=True)
        # The head runs only if the scores are wanted.
        return functools.partial(head.score, self._staged.parts, hidden, piece.target_tokens, self._plan)

    def backward(self, piece: Pack, weights: Weights, seed: int | None) -> Callable[[], np.ndarray]:
        staged, plan = self._staged, self._plan
        first = 0 if self._trained_features else staged.first_trained
        piece_pass = self._pass(piece, seed)
        modes = [None if index < first else mode for index, mode in enumerate(plan.recomputed(len(piece.tokens)))]
        hidden = piece_pass.forward(modes, store=False)
        if callable(weights):
            weights = weights(head.score(staged.parts, hidden, piece.target_tokens, plan).logprobs)
        logprobs, grad_hidden = head.backward(
            staged.parts, hidden, piece.target_tokens, weights, plan, staged.optimizer
        )
        del hidden
        grad_features = piece_pass.backward(grad_hidden, first)
        if self._trained_features and piece.packed_images and piece.packed_images.images:
            self._trained_features.backward(piece.packed_images.images, grad_features)
        return lambda: np.array(logprobs)

    def _pass(self, piece: Pack, seed: int | None) -> "_Pass":
        images = self._encode(piece.packed_images)
        return _Pass(self._staged, self._mixers, self._plan, self._pace, piece, images, seed if self._dropout else None)


@dataclass
class _Kept:
    """What a layer's forward pass leaves for its backward pass. What is empty is computed again."""

    x: mx.array
    projected: Arrays = field(default_factory=list)
    project_tape: Arrays = field(default_factory=list)
    mixed: mx.array | None = None
    mixer_saved: Any = None
    finish_tapes: list[Arrays] = field(default_factory=list)  # one for each chunk


class _Pass:
    """One piece's way through the layers. `x` is (tokens, width), padded as its `Layout` is."""

    def __init__(
        self,
        staged: StagedModel,
        mixers: Sequence[Mixer],
        plan: Plan,
        pace: Pacer,
        piece: Pack,
        images: EncodedImages | None,
        seed: int | None,
    ) -> None:
        self._staged, self._mixers, self._images, self._seed = staged, mixers, images, seed
        self._layout, self._chunk_size = Layout(piece, plan.chunk_size, staged.compiled), plan.chunk_size
        self._constants = staged.parts.constants(self._layout.tokens, self._layout.positions, self._layout.longest)
        self._kept: list[_Kept] = []
        self._pace = pace
        self._is_long = len(piece.tokens) > plan.chunk_size or (piece.depth > 0 and not plan.overlaps_chunks)

    def forward(self, modes: Sequence[Recomputed | None], store: bool) -> mx.array:
        """The last layer's output for each target. A layer whose mode is None gets no backward pass. With `store`, the
        mixers keep what the pieces below this one need."""
        layout = self._layout
        x = self._staged.parts.embed(layout.tokens, layout.positions)
        for index, mode in enumerate(modes):
            kept = _Kept(self._images.insert(x, index, layout.nodes) if self._images else x)
            keeps_attention, keeps_mlp = mode in ("none", "mlp"), mode in ("none", "attention")
            self._mix(index, kept, keeps_attention)
            if store and layout.tip is not None:
                self._mixers[index].store(layout, kept.projected[:MIXER_INPUTS], kept.mixer_saved)
            self._pace_if_long(kept.projected, kept.project_tape, kept.mixed, self._mixers[index].stored)
            outputs = []
            for call in self._finish_calls(index, kept):
                (output,), tape = self._staged.layers[index].finish.forward(call, keeps_mlp)
                outputs.append(output)
                kept.finish_tapes.append(tape)
                saved = [kept.project_tape, kept.mixer_saved] if keeps_attention else []
                self._pace(output, tape, saved, self._mixers[index].stored)
            x = mx.concatenate(outputs)
            if mode is not None:
                self._kept.append(kept if keeps_attention else _Kept(kept.x, finish_tapes=kept.finish_tapes))
        hidden = x[layout.target_rows]
        mx.async_eval(hidden)
        return hidden

    def backward(self, grad_hidden: mx.array, first: int) -> mx.array | None:
        """Adds the gradients of the layers from `first` on. Returns that of the images' features, not yet evaluated."""
        layout, images = self._layout, self._images
        grad_x = _scatter(grad_hidden, layout.target_rows, len(layout.wanted))
        self._pace(grad_x)  # or the head's temporaries would add to those of the last layer
        grad_features = mx.array(0.0)
        for index in reversed(range(first, len(self._mixers))):
            grad_x = self._backward_layer(index, grad_x)
            if images and index < len(images.features):
                grad_x, grad_inserted = images.backward(grad_x, index, layout.nodes)
                grad_features = grad_features + grad_inserted
        self._backward_embedding(grad_x)
        return grad_features.astype(images.features.dtype) if images else None

    def _backward_layer(self, index: int, grad_output: mx.array) -> mx.array:
        """x reaches the output through `finish` and through `project`, so its gradient is the sum of the two."""
        project = self._staged.layers[index].project
        layout, mixer, kept = self._layout, self._mixers[index], self._kept.pop()
        if kept.mixed is None:
            self._mix(index, kept, record=True)
            self._pace_if_long(kept.projected, kept.project_tape, kept.mixed)

        grad_residual, grad_mixed, *grad_gates = self._backward_finish(index, kept, grad_output)
        grad_projected = mixer.backward(
            layout, self._blocks(index), kept.projected[:MIXER_INPUTS], kept.mixed, kept.mixer_saved, grad_mixed
        )
        kept.projected, kept.mixed, kept.mixer_saved = [], None, None
        del grad_mixed
        self._pace_if_long(grad_projected, grad_residual, grad_gates, mixer.gradients)
        (grad_x,), sums = project.backward(
            self._project_call(index, kept), kept.project_tape, [*grad_projected, *grad_gates]
        )
        grad_x = grad_residual + grad_x
        self._pace(grad_x, sums, mixer.gradients)
        return grad_x

    def _backward_finish(self, index: int, kept: _Kept, grad_output: mx.array) -> Arrays:
        """The gradients of x, of the mixer's output and of any gates, with a row for each of the piece's tokens."""
        finish, chunks = self._staged.layers[index].finish, []
        for call, grad_chunk in zip(self._finish_calls(index, kept), self._chunks(grad_output), strict=True):
            grad_inputs, sums = finish.backward(call, kept.finish_tapes.pop(0), [grad_chunk])
            chunks.append(grad_inputs)
            self._pace(grad_inputs, sums)
        joined = [mx.concatenate(list(parts)) for parts in zip(*chunks, strict=True)]
        if self._is_last(index):
            return [_scatter(grad, self._layout.wanted, len(kept.x)) for grad in joined]
        return joined

    def _backward_embedding(self, grad_x: mx.array) -> None:
        parts, optimizer = self._staged.parts, self._staged.optimizer
        if trained := optimizer.trained_among(parts.embedding_parameters):
            tokens, positions = self._layout.tokens, self._layout.positions
            *_, gradients = differentiate(lambda: [parts.embed(tokens, positions)], [], trained, [grad_x])
            self._pace(optimizer.add(trained, gradients))

    def _mix(self, index: int, kept: _Kept, record: bool) -> None:
        """`project` and the mixer, into `kept`."""
        project = self._staged.layers[index].project
        kept.projected, kept.project_tape = project.forward(self._project_call(index, kept), record)
        inputs = kept.projected[:MIXER_INPUTS]
        kept.mixed, kept.mixer_saved = self._mixers[index].forward(self._layout, self._blocks(index), inputs)

    def _pace_if_long(self, *arrays: Any) -> None:
        """Where the plan saves memory by chunks, the stages that take a whole piece don't overlap either. Elsewhere
        a short stage is evaluated with a long one, so that the GPU has work while Python builds the next."""
        if self._is_long:
            self._pace(*arrays)

    def _project_call(self, index: int, kept: _Kept) -> Call:
        return Call([kept.x], self._constants(self._staged.layers[index].layer), self._dropout_key(index, 0))

    def _finish_calls(self, index: int, kept: _Kept) -> list[Call]:
        assert kept.mixed is not None
        inputs = [kept.x, kept.mixed, *kept.projected[MIXER_INPUTS:]]
        if self._is_last(index):
            inputs = [rows[self._layout.wanted] for rows in inputs]
        chunks = zip(*map(self._chunks, inputs), strict=True)
        return [Call(list(chunk), [], self._dropout_key(index, number)) for number, chunk in enumerate(chunks, 1)]

    def _chunks(self, rows: mx.array) -> Arrays:
        if len(rows) <= self._chunk_size:
            return [rows]
        return mx.split(rows, list(range(self._chunk_size, len(rows), self._chunk_size)))

    def _dropout_key(self, index: int, call: int) -> mx.array | None:
        """The same whenever this call of this layer is computed."""
        if self._seed is None:
            return None
        return mx.array(np.random.SeedSequence([self._seed, index, call]).generate_state(2))

    def _blocks(self, index: int) -> list[Block]:
        return self._layout.wanted_blocks if self._is_last(index) else self._layout.blocks

    def _is_last(self, index: int) -> bool:
        """In the last layer, a token without a target gives just its key and value."""
        return index == len(self._mixers) - 1


def _scatter(rows: mx.array, places: mx.array, length: int) -> mx.array:
    """The gradient of `array[places]`."""
    return mx.zeros((length, *rows.shape[1:]), rows.dtype).at[places].add(rows)
