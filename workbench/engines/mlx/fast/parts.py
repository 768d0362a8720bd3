"""A model taken apart for the fast path: its embedding, layers and head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn

from workbench.engines.mlx.fast import layers
from workbench.engines.mlx.fast.gemma4_layer import Gemma4Layer
from workbench.engines.mlx.fast.layers import Layer, TunedLayer, times
from workbench.engines.mlx.fast.library_layers import LibraryDecoderParts
from workbench.engines.mlx.fast.tape import Tape
from workbench.engines.mlx.model.corrections import expect_length
from workbench.engines.mlx.model.lora import multiply
from workbench.engines.mlx.model.parameters import Parameter, parameters_in
from workbench.models.architecture import Architecture, LayerKind
from workbench.models.families.family import FINAL_NORMS
from workbench.models.families.gemma4 import Gemma4

Constants = Callable[[Layer], list[mx.array]]


@dataclass(frozen=True)
class ModelParts:
    """Between the layers x is (tokens, width), and the width may be more than the hidden size."""

    embed: Callable[[mx.array, mx.array], mx.array]  # from tokens and positions
    embedding_parameters: list[Parameter]
    # From the tokens, their positions (or a VLM's axes) and a length above those: what `Layer.project` takes after x.
    constants: Callable[[mx.array, mx.array, int], Constants]
    layers: Sequence[Layer]
    logits: Callable[[mx.array], mx.array]  # from the last layer's output
    head_parameters: list[Parameter]


def take_apart(model: nn.Module, architecture: Architecture, tape: Tape) -> ModelParts:
    """Raises `NotImplementedError` for a model whose layers can't run on a tree."""
    family = architecture.family
    body: _TunedDecoderParts | LibraryDecoderParts
    body = _TunedDecoderParts(model, architecture, tape) if family.path == "tuned" else LibraryDecoderParts(model, tape)

    in_layers = {id(module) for layer in model.layers for module in layer.modules()}
    outside = {
        path.rpartition(".")[2]: module
        for path, module in model.named_modules()
        if id(module) not in in_layers and not path.startswith("vision")
    }

    def find(*names: str) -> list[nn.Module]:
        return [outside[name] for name in names if name in outside]

    embeddings = find("embed_tokens", "wte", "embed_in", "wpe")
    norm, head = find(*FINAL_NORMS)[0], (find("lm_head", "embed_out") + embeddings)[0]

    def logits(x: mx.array) -> mx.array:
        hidden = times(norm(x[:, : family.hidden] if x.shape[1] > family.hidden else x), family.logit_multiplier)
        out = multiply(head, hidden, head.weight)
        out = out + head.bias if "bias" in head else out
        return family.logit_softcap * mx.tanh(out / family.logit_softcap) if family.logit_softcap else out

    of_embedding, of_head = parameters_in(model, embeddings), parameters_in(model, [norm, head])
    return ModelParts(body.embed, of_embedding, body.constants, body.layers, logits, of_head)


class _TunedDecoderParts:
    def __init__(self, model: nn.Module, architecture: Architecture, tape: Tape) -> None:
        self._model, self._family = model, architecture.family
        self.layers = [_tuned_layer(model, architecture, index, tape) for index in range(len(model.layers))]
        self._embedding_scale = self._family.embedding_scale * self._family.embedding_multiplier
        if self._family.mlx_rounds_embedding_scale:  # which `corrections` has made up for in the embedding
            self._embedding_scale = mx.array(self._embedding_scale, mx.bfloat16).item()

    def embed(self, tokens: mx.array, positions: mx.array) -> mx.array:
        return times(self._model.model.embed_tokens(tokens), self._embedding_scale)

    def constants(self, tokens: mx.array, positions: mx.array, length: int) -> Constants:
        tables: dict[LayerKind, list[mx.array]] = {}
        query_scale = []
        if self._family.query_scaling:
            beta, period = self._family.query_scaling
            query_scale = [1 + beta * mx.log1p((positions // period).astype(mx.float32))[:, None, None]]

        def of_layer(layer: Layer) -> list[mx.array]:
            assert isinstance(layer, TunedLayer)
            if layer.rope is None:
                return query_scale
            if layer.kind not in tables:
                expect_length(self._model, length)
                tables[layer.kind] = layers.cos_and_sin(layer.rope, positions, length)
            further = [tokens, layer.input_columns] if isinstance(layer, Gemma4Layer) else query_scale
            return tables[layer.kind] + further

        return of_layer


def _tuned_layer(model: nn.Module, architecture: Architecture, index: int, tape: Tape) -> Layer:
    attending: type[TunedLayer] = layers.AttentionLayer
    if isinstance(architecture.family, Gemma4):
        attending = Gemma4Layer
    elif architecture.family.latent_attention:
        attending = layers.LatentAttentionLayer
    recurrent: dict[str, type[TunedLayer]] = {"linear": layers.LinearAttentionLayer, "conv": layers.ConvolutionLayer}
    return recurrent.get(architecture.layers[index].kind, attending)(model, architecture, index, tape)
