"""Gemma 4's layer. What later layers share travels behind the hidden state, so a pass sees ordinary attention layers.

x is [hidden state | shared keys and values so far].
"""

import mlx.core as mx
import mlx.nn as nn

from workbench.engines.mlx.fast.layers import AttentionLayer
from workbench.engines.mlx.fast.tape import Tape
from workbench.engines.mlx.model.lora import unpacked
from workbench.engines.mlx.model.parameters import parameters_in
from workbench.models.architecture import Architecture
from workbench.models.families.gemma4 import Gemma4

_FOR_LAYER_INPUTS = "embed_tokens", "embed_tokens_per_layer", "per_layer_model_projection", "per_layer_projection_norm"


class Gemma4Layer(AttentionLayer):
    """After the cosines and sines, its constants are the tokens and `input_columns`."""

    _family: Gemma4

    def __init__(self, model: nn.Module, architecture: Architecture, index: int, tape: Tape) -> None:
        super().__init__(model, architecture, index, tape)
        family, shared = self._family, self._family.shared_columns()
        self._decoder, self._hidden = model.model, architecture.hidden
        self._reads = shared[source] if (source := family.key_source(index)) != index else None
        self._shares = index in shared
        self.signature = self.signature, self._shares, self._reads and self._reads.start
        # A constant and not a slice, so that the layers can share a compiled trace.
        self.input_columns = mx.arange(family.layer_input_width) + index * family.layer_input_width
        if family.layer_input_width:
            self.project_parameters += parameters_in(model, [self._decoder[name] for name in _FOR_LAYER_INPUTS])

    def project(self, x: mx.array, *constants: mx.array) -> list[mx.array]:
        attention, (cos, sin, tokens, columns) = self.mixing_module, constants
        normed = self.module.input_layernorm(x[:, : self._hidden])

        def as_heads(rows: mx.array) -> mx.array:
            return mx.unflatten(rows, -1, (-1, self._shape.head_size))

        queries = self._rotate(attention.q_norm(as_heads(attention.q_proj(normed))), cos, sin)
        if self._reads:
            keys, values = mx.split(as_heads(x[:, self._reads]), 2, axis=1)
        else:
            keys = as_heads(attention.k_proj(normed))
            values = as_heads(attention.v_proj(normed)) if "v_proj" in self._shape.attention else keys
            keys, values = self._rotate(attention.k_norm(keys), cos, sin), attention.v_norm(values)
        gates = [self._layer_input(tokens, columns)] if self._family.layer_input_width else []
        if self._shares:
            gates.append(mx.concatenate([keys, values], axis=1).flatten(1))
        return [queries, keys, values, *gates]

    def finish(self, x: mx.array, mixed: mx.array, *gates: mx.array) -> list[mx.array]:
        module, carried = self.module, []
        if x.shape[1] > self._hidden:
            x, *carried = mx.split(x, [self._hidden], axis=1)
        x = self._add_mixed(x, mixed)
        out = module.mlp(module.pre_feedforward_layernorm(x))
        if self._shape.experts:
            routed = module.experts(module.pre_feedforward_layernorm_2(x), *module.router(x))
            out = module.post_feedforward_layernorm_1(out) + module.post_feedforward_layernorm_2(routed)
        x = x + module.post_feedforward_layernorm(out)
        if self._family.layer_input_width:
            gated = nn.gelu_approx(module.per_layer_input_gate(x)) * gates[0]
            x = x + module.post_per_layer_input_norm(module.per_layer_projection(gated))
        if self._shares:
            carried.append(gates[-1])
        return [mx.concatenate([x * module.layer_scalar, *carried], axis=1)]

    def _layer_input(self, tokens: mx.array, columns: mx.array) -> mx.array:
        """(norm(embedding · W / √hidden) + second embedding) / √2, for this layer's columns alone."""
        decoder = self._decoder
        embedded = decoder.embed_tokens(tokens) * decoder.embed_scale
        projected = embedded @ unpacked(decoder.per_layer_model_projection)[columns].astype(embedded.dtype).T
        projected = decoder.per_layer_projection_norm(projected * decoder.per_layer_projection_scale)
        second = decoder.embed_tokens_per_layer(tokens)[:, columns] * decoder.embed_tokens_per_layer_scale
        return (projected + second) * decoder.per_layer_input_scale
