"""Gemma 4's layer. What later layers share travels behind the hidden state, so a pass sees ordinary attention layers.

x is [hidden state | shared keys and values so far]. Between `mix` and `feed` the layer's own input follows too.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from workbench.engines.torch.fast import kernels
from workbench.engines.torch.fast.layers import AttentionLayer, Context, Positions
from workbench.engines.torch.model.loading import matrix
from workbench.engines.torch.model.lora import Adapters
from workbench.models.architecture import Architecture
from workbench.models.families.gemma4 import Gemma4


class Gemma4Layer(AttentionLayer):
    _family: Gemma4

    def __init__(self, decoder: nn.Module, architecture: Architecture, index: int, adapters: Adapters | None) -> None:
        super().__init__(decoder.layers[index], architecture, index, adapters)
        self._decoder, self._hidden = decoder, architecture.hidden
        self._source, self._columns = self._family.key_source(index), self._family.shared_columns()
        self.replayable = False  # flash attention takes no heads of its full layers' size
        earlier = [columns.stop for source, columns in self._columns.items() if source < index]
        self._incoming_width = max(earlier, default=self._hidden)

    def mix(self, x: Tensor, context: Context, wanted: Tensor | None = None) -> Tensor:
        hidden, positions = x[:, : self._hidden], context.inputs(self)
        queries, keys, values = self._project(self._before_attention(hidden), x, positions)
        carried = [x[:, self._hidden : self._incoming_width]]
        if self._index in self._columns:
            carried.append(torch.cat([keys, values], dim=1).flatten(1))
        if self._family.layer_input_width:
            carried.append(self._layer_input(positions.tokens))
        if wanted is not None:
            carried = [part.index_select(0, wanted) for part in carried]
        mixed = context.attend(self, queries, keys, values).flatten(1)
        return torch.cat([self._add_mixed(hidden, mixed, wanted), *carried], dim=1)

    def feed(self, x: Tensor, again: bool = False) -> Tensor:
        module, (hidden, carried) = self.module, x.tensor_split([self._hidden], dim=1)
        out = self._run_mlp(self._before_mlp(hidden))
        if self._shape.experts:
            _, weights, chosen = module.router(hidden)
            routed = module.experts(module.pre_feedforward_layernorm_2(hidden), chosen, weights)
            out = module.post_feedforward_layernorm_1(out) + module.post_feedforward_layernorm_2(routed)
        hidden = hidden + self._after_mlp(out)
        if width := self._family.layer_input_width:
            gated = module.act_fn(module.per_layer_input_gate(hidden)) * carried[:, -width:]
            hidden = hidden + module.post_per_layer_input_norm(module.per_layer_projection(gated))
        return torch.cat([hidden * module.layer_scalar.to(hidden.dtype), carried], dim=1)

    def _project(self, normed: Tensor, x: Tensor, positions: Positions) -> tuple[Tensor, Tensor, Tensor]:
        attention, heads, key_heads = self.mixing_module, self._family.heads, self._shape.key_heads
        projected = self._qkv(normed).unflatten(1, (-1, self.head_size))
        queries = self._norm(attention, "q_norm")(projected[:, :heads])
        if self._source != self._index:
            keys, values = x[:, self._columns[self._source]].unflatten(1, (-1, self.head_size)).chunk(2, dim=1)
            no_keys = queries.new_zeros(len(x), 1, self.head_size)  # the shared ones are rotated already
            return kernels.rotate(queries, no_keys, positions.cos, positions.sin)[0], keys, values
        keys = self._norm(attention, "k_norm")(projected[:, heads : heads + key_heads])
        values = attention.v_norm(projected[:, -key_heads:])  # which are the keys' columns where there is no v_proj
        return *kernels.rotate(queries, keys, positions.cos, positions.sin), values

    def _layer_input(self, tokens: Tensor) -> Tensor:
        """(norm(embedding · W / √hidden) + second embedding) / √2, for this layer's columns alone."""
        decoder, width = self._decoder, self._family.layer_input_width
        columns, second = slice(self._index * width, (self._index + 1) * width), decoder.embed_tokens_per_layer
        projected = functional.linear(decoder.embed_tokens(tokens), matrix(decoder.per_layer_model_projection)[columns])
        projected = decoder.per_layer_projection_norm(projected * decoder.per_layer_model_projection_scale)
        embedded = second.weight[:, columns][tokens] * second.embed_scale.to(projected.dtype)
        return (projected + embedded) * decoder.per_layer_input_scale
