"""The fast path: a pack goes through the layers a chunk at a time, and back the same way.

Going backward by hand is what bounds memory. Only what `Plan.recomputed` allows is kept between the passes, at the
least each layer's input, and only one or two chunks' temporaries exist at a time.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from workbench.data.packing import Pack
from workbench.engines.memory import Plan, Recomputed
from workbench.engines.mlx.device import Pacer
from workbench.engines.mlx.fast.attention import TreeAttention, best_block_size
from workbench.engines.mlx.fast.head import Head
from workbench.engines.mlx.fast.layers import MIXER_INPUTS, Layer
from workbench.engines.mlx.fast.layout import Block, Chunk, cut
from workbench.engines.mlx.fast.linear_attention import TreeDeltaRule
from workbench.engines.mlx.fast.parts import Constants, take_apart
from workbench.engines.mlx.fast.stages import Arrays, Call, Stage
from workbench.engines.mlx.fast.tape import Tape
from workbench.engines.mlx.images import EncodedImages
from workbench.engines.mlx.model.corrections import expect_length
from workbench.engines.mlx.model.parameters import differentiate
from workbench.engines.mlx.optimizer import Optimizer
from workbench.engines.protocol import Scores, Weights
from workbench.models.architecture import Architecture

Mixer = TreeAttention | TreeDeltaRule


class StagedModel:
    def __init__(
        self, model: nn.Module, architecture: Architecture, optimizer: Optimizer, tape: Tape, compiled: bool
    ) -> None:
        self.model, self.optimizer, self.compiled = model, optimizer, compiled
        self.layers: list[tuple[Layer, Stage, Stage]] = []
        self.parts = take_apart(model, architecture, tape)
        traces: dict[Hashable, Stage] = {}
        for layer in self.parts.layers:
            project = Stage(layer.project, layer.project_parameters, optimizer, tape)
            finish = Stage(layer.finish, layer.finish_parameters, optimizer, tape)
            if compiled:
                project.compile(traces, ("project", layer.signature))
                finish.compile(traces, ("finish", layer.signature))
            self.layers.append((layer, project, finish))
        trained = (index for index, (_, *stages) in enumerate(self.layers) if any(stage.trained for stage in stages))
        self.first_trained = next(trained, len(self.layers))


@dataclass
class _Kept:
    """What one chunk's way through one layer leaves for the way back. What is empty is computed again."""

    x: mx.array
    dropout_key: mx.array | None
    projected: Arrays = field(default_factory=list)
    of_project: Arrays = field(default_factory=list)
    mixed: mx.array | None = None
    of_finish: Arrays = field(default_factory=list)


class Pass:
    """One pack's way through the model."""

    def __init__(self, staged: StagedModel, pack: Pack, plan: Plan, seen: EncodedImages | None) -> None:
        self._staged, self._pack, self._plan, self._seen, self._pace = staged, pack, plan, seen, Pacer()
        self._chunks, places = cut(pack, plan.chunk_size, best_block_size(plan), staged.compiled)
        self._places = mx.array(places)
        self._length = int(pack.positions.max()) + 1
        expect_length(staged.model, self._length)
        self._constants: dict[int, Constants] = {}
        self._kept: list[tuple[Mixer | None, list[_Kept]]] = []

    def score(self) -> Scores:
        return self._forward([None] * len(self._staged.layers), None).score()

    def train(self, weights: Weights, seed: int | None, to_features: bool) -> tuple[mx.array, mx.array | None]:
        """Adds the gradient. Returns the log-probabilities, and the features' gradient if that is asked for."""
        staged, first = self._staged, 0 if to_features else self._staged.first_trained
        modes = [*[None] * first, *self._plan.recomputed(len(self._pack.tokens))[first:]]
        head = self._forward(modes, None if seed is None else np.random.default_rng(seed))
        logprobs, of_targets = head.backward(
            weights(head.score().logprobs) if callable(weights) else weights, staged.optimizer
        )
        ends = np.cumsum([len(chunk.wanted) for chunk in self._chunks]).tolist()
        of_wanted = mx.zeros((ends[-1], of_targets.shape[1]), of_targets.dtype).at[self._places].add(of_targets)
        cotangents = mx.split(of_wanted, ends[:-1]) if len(ends) > 1 else [of_wanted]
        del head, of_targets, of_wanted
        self._pace(cotangents)  # or the head's temporaries would add to those of the last layer

        seen, of_features = self._seen, mx.array(0.0)
        for index in reversed(range(first, len(staged.layers))):
            self._backward_layer(index, cotangents)
            if seen and index < len(seen.features):
                for number, chunk in enumerate(self._chunks):
                    cotangents[number], own = seen.back(cotangents[number], index, chunk.nodes)
                    of_features = of_features + own  # evaluated only if it is used
        self._backward_embedding(cotangents)
        return logprobs, of_features.astype(seen.features.dtype) if seen and to_features else None

    def _forward(self, modes: list[Recomputed | None], random: np.random.Generator | None) -> Head:
        """A layer whose mode is None has no backward pass."""
        xs = [self._staged.parts.embed(chunk.tokens, chunk.positions) for chunk in self._chunks]
        for index, mode in enumerate(modes):
            layer, project, finish = self._staged.layers[index]
            keeps_attention, keeps_mlp = mode in ("none", "mlp"), mode in ("none", "attention")
            mixer, all_kept = self._mixer(layer), []
            for number, chunk in enumerate(self._chunks):
                x = self._seen.show(xs[number], index, chunk.nodes) if self._seen else xs[number]
                kept = _Kept(x, mx.random.key(int(random.integers(2**62))) if random else None)
                projected, kept.of_project = project.forward(self._project_call(layer, chunk, kept), keeps_attention)
                mixed = mixer.forward(chunk, self._blocks(index, chunk), projected[:MIXER_INPUTS])
                call = self._finish_call(index, chunk, kept, projected, mixed)
                (xs[number],), kept.of_finish = finish.forward(call, keeps_mlp)
                if keeps_attention:
                    kept.projected, kept.mixed = projected, mixed
                all_kept += [kept] if mode else []
                self._pace(xs[number], mixer.memory, kept.of_project, kept.of_finish)
            self._kept.append((mixer if keeps_attention else None, all_kept))
        hidden = mx.concatenate(xs)[self._places]
        return Head(self._staged.parts, hidden, self._pack.target_tokens, self._plan.loss_chunk)

    def _backward_layer(self, index: int, cotangents: Arrays) -> None:
        """Turns the gradients of the layer's output, one for each chunk, into those of its input."""
        layer, project, finish = self._staged.layers[index]
        mixer, all_kept = self._kept.pop()
        mixer = mixer or self._remember_again(index, all_kept)
        # A chunk's descendants all come after it, so by its turn its keys and values have their whole gradient.
        for number, chunk in reversed(list(enumerate(self._chunks))):
            kept, blocks = all_kept.pop(), self._blocks(index, chunk)
            call = self._project_call(layer, chunk, kept)
            if kept.mixed is None:
                kept.projected, kept.of_project = project.forward(call, True)
                kept.mixed = mixer.forward(chunk, blocks, kept.projected[:MIXER_INPUTS])
            finish_call = self._finish_call(index, chunk, kept, kept.projected, kept.mixed)
            found, finish_sums = finish.backward(finish_call, kept.of_finish, [cotangents[number]])
            if self._is_last(index):
                found = [_spread(rows, chunk) for rows in found]
            of_residual, of_mixed, *of_gates = found
            of_projected = mixer.backward(chunk, blocks, kept.projected[:MIXER_INPUTS], of_mixed)
            (of_x,), project_sums = project.backward(call, kept.of_project, of_projected + of_gates)
            cotangents[number] = of_residual + of_x
            self._pace(cotangents[number], mixer.gradients, finish_sums, project_sums)

    def _backward_embedding(self, cotangents: Arrays) -> None:
        staged = self._staged
        trained = [each for each in staged.parts.embedding_parameters if each.name in staged.optimizer.parameters]
        for chunk, cotangent in zip(self._chunks, cotangents, strict=True) if trained else ():
            *_, gradients = differentiate(
                lambda chunk=chunk: [staged.parts.embed(chunk.tokens, chunk.positions)], [], trained, [cotangent]
            )
            self._pace(staged.optimizer.add(trained, gradients))

    def _remember_again(self, index: int, all_kept: list[_Kept]) -> Mixer:
        """The layer's mixer as it was before the last chunk."""
        layer, project, _ = self._staged.layers[index]
        mixer = self._mixer(layer)
        for chunk, kept in zip(self._chunks[:-1], all_kept, strict=False):
            mixer.remember(chunk, project.forward(self._project_call(layer, chunk, kept), False)[0][:MIXER_INPUTS])
            self._pace(mixer.memory)
        return mixer

    def _project_call(self, layer: Layer, chunk: Chunk, kept: _Kept) -> Call:
        if chunk.nodes.start not in self._constants:
            self._constants[chunk.nodes.start] = self._staged.parts.constants(
                chunk.tokens, chunk.positions, self._length
            )
        return Call([kept.x], self._constants[chunk.nodes.start](layer), kept.dropout_key)

    def _mixer(self, layer: Layer) -> Mixer:
        if layer.kind == "conv":
            raise NotImplementedError("a convolution over a tree")
        if layer.recurrent:
            return TreeDeltaRule(layer.mixing_module)
        return TreeAttention(len(self._pack.tokens), layer.scale, layer.window)

    def _finish_call(self, index: int, chunk: Chunk, kept: _Kept, projected: Arrays, mixed: mx.array) -> Call:
        inputs = [kept.x, mixed, *projected[MIXER_INPUTS:]]
        return Call([rows[chunk.wanted] for rows in inputs] if self._is_last(index) else inputs, [], kept.dropout_key)

    def _blocks(self, index: int, chunk: Chunk) -> list[Block]:
        return chunk.wanted_blocks if self._is_last(index) else chunk.blocks

    def _is_last(self, index: int) -> bool:
        """Only the head reads the last layer's output, so a row without a target gives just its key and value."""
        return index == len(self._staged.layers) - 1


def _spread(wanted_rows: mx.array, chunk: Chunk) -> mx.array:
    return mx.zeros((len(chunk.tokens), *wanted_rows.shape[1:]), wanted_rows.dtype).at[chunk.wanted].add(wanted_rows)
