"""A model taken apart for the fast path: its embedding, layers, final norm and head."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from workbench.engines.torch.fast import layers
from workbench.engines.torch.fast.gemma4_layer import Gemma4Layer
from workbench.engines.torch.fast.head import Head
from workbench.engines.torch.fast.layers import Layer, Positions, Stage, TunedLayer
from workbench.engines.torch.fast.library_layers import LibraryDecoderParts
from workbench.engines.torch.model.loading import decoder_layers
from workbench.engines.torch.model.lora import Adapters
from workbench.models.architecture import Architecture, LayerKind
from workbench.models.families.family import FINAL_NORMS, Family
from workbench.models.families.gemma4 import Gemma4


@dataclass(frozen=True)
class ModelParts:
    """Between the layers x is (tokens, width), and the width may be more than the hidden size."""

    embed: Callable[[Tensor, Tensor], Tensor]  # from tokens and positions
    layer_inputs: Callable[[Tensor, Tensor], Callable[[Layer], Any]]  # from the same, or from a VLM's axes
    layers: Sequence[Layer]
    final_norm: Stage  # with the multiplier of the logits folded in
    head: Head


def take_apart(model: nn.Module, architecture: Architecture, adapters: Adapters | None, triton: bool) -> ModelParts:
    """With `triton`, the MLPs and the head take our own kernels. Raises `NotImplementedError` for a model whose layers
    can't run on a tree."""
    decoder, family = model.get_decoder(), architecture.family
    body: _TunedDecoderParts | LibraryDecoderParts
    if family.path == "tuned":
        body = _TunedDecoderParts(decoder, architecture, adapters)
        for layer in body.layers if triton else ():
            layer.fuse_mlp()
        norm = layers.norm(getattr(decoder, family.modules.final_norm), family)
    else:
        body = LibraryDecoderParts(decoder, decoder_layers(model))
        norm = next((getattr(decoder, name) for name in FINAL_NORMS if hasattr(decoder, name)), nn.Identity())

    def final_norm(x: Tensor) -> Tensor:
        return _times(norm(x[:, : family.hidden] if x.shape[1] > family.hidden else x), family.logit_multiplier)

    head = Head(model.get_output_embeddings(), family.logit_softcap, triton)
    return ModelParts(body.embed, body.layer_inputs, body.layers, final_norm, head)


class _TunedDecoderParts:
    def __init__(self, decoder: nn.Module, architecture: Architecture, adapters: Adapters | None) -> None:
        self._decoder, self._family = decoder, architecture.family
        self.layers = [_tuned_layer(decoder, architecture, index, adapters) for index in range(len(decoder.layers))]

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return _times(self._decoder.embed_tokens(tokens), self._family.embedding_multiplier)

    def layer_inputs(self, tokens: Tensor, positions: Tensor) -> Callable[[Layer], Positions]:
        family, rotary = self._family, self._decoder.rotary_emb
        like = getattr(self._decoder, family.modules.final_norm).weight  # gives the tables their dtype and device
        query_scale = _query_scale(family, positions, like.dtype)

        @functools.cache
        def of_kind(kind: LayerKind) -> Positions:
            if rotary is None:
                return Positions(tokens, None, None, query_scale)
            by_kind = [f"{kind}_attention"] if family.rotary_by_kind else []
            cos, sin = rotary(like, positions.unsqueeze(-2), *by_kind)
            return Positions(tokens, cos[0], sin[0], query_scale)

        return lambda layer: of_kind(layer.kind)


def _tuned_layer(decoder: nn.Module, architecture: Architecture, index: int, adapters: Adapters | None) -> TunedLayer:
    if isinstance(architecture.family, Gemma4):
        return Gemma4Layer(decoder, architecture, index, adapters)
    attending = layers.LatentAttentionLayer if architecture.family.latent_attention else layers.AttentionLayer
    recurrent: dict[str, type[TunedLayer]] = {
        "linear": layers.LinearAttentionLayer,
        "conv": layers.ConvolutionLayer,
    }
    layer_class = recurrent.get(architecture.layers[index].kind, attending)
    return layer_class(decoder.layers[index], architecture, index, adapters)


def _query_scale(family: Family, positions: Tensor, dtype: torch.dtype) -> Tensor | None:
    if family.query_scaling is None:
        return None
    beta, period = family.query_scaling
    return (1 + beta * torch.log1p((positions // period).float())).to(dtype)[:, None, None]


def _times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor
