"""A decoder layer of transformers' as two stages over (tokens, width): `mix` the tokens, then `feed` each forward.

These are the tuned layers, which the model's family describes. `parts.py` chooses among them and the library's own.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from workbench.engines.torch.fast import kernels, linear_attention
from workbench.engines.torch.fast.projection import Projection
from workbench.engines.torch.model.lora import Adapters
from workbench.models.architecture import Architecture, LayerKind
from workbench.models.families.family import Family

Stage = Callable[[Tensor], Tensor]
State = tuple[Tensor, ...]  # what a recurrent layer carries from one token to the next


class Context(Protocol):
    """How tokens see each other: as a tree in training, or through a cache in generation."""

    def inputs(self, layer: "Layer") -> Any:
        """What `ModelParts.layer_inputs` makes of the tokens and their positions."""

    def attend(self, layer: "Layer", queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """All are (tokens, heads, head size)."""

    def recur(self, layer: "Layer", x: Tensor) -> Tensor:
        """`layer.advance` over each run of tokens, from the state that the token before it left."""


class Positions(NamedTuple):
    """A tuned layer's `Context.inputs`."""

    tokens: Tensor
    cos: Tensor | None  # (tokens, rotary size), as is `sin`
    sin: Tensor | None
    query_scale: Tensor | None  # (tokens, 1, 1)


class Layer:
    """All that the passes over a pack know of a layer."""

    module: nn.Module
    kind: LayerKind
    window: int | None = None
    scale = 1.0  # of attention's scores
    head_size = 0
    softcap: float | None = None  # on attention's scores
    sinks: Tensor | None = None  # for each head, a score that takes part in the softmax and has no value
    projections: tuple[Projection, ...] = ()
    replayable = False  # whether it launches the same kernels whatever the tokens

    @property
    def recurrent(self) -> bool:
        return self.kind in ("linear", "conv")

    def mix(self, x: Tensor, context: Context, wanted: Tensor | None = None) -> Tensor:
        """Attention or a recurrence. The result holds only the `wanted` tokens: the last layer needs no others."""
        raise NotImplementedError

    def feed(self, x: Tensor, again: bool = False) -> Tensor:
        """The MLP or mixture of experts. It treats each token alone, so it may run in chunks. Run `again` for the
        backward pass, it may skip its last product, whose values no gradient needs unless a norm follows."""
        raise NotImplementedError

    def advance(self, x: Tensor, state: State | None) -> tuple[Tensor, State]:
        """A recurrent layer over consecutive tokens. The state is None at the start of a sequence."""
        raise NotImplementedError


class TunedLayer(Layer):
    """The norms, the residuals and the MLP. A subclass says how tokens are mixed."""

    def __init__(self, module: nn.Module, architecture: Architecture, index: int, adapters: Adapters | None) -> None:
        shape, family = architecture.layers[index], architecture.family
        names = family.modules
        self.module, self.kind, self.window, self.head_size = module, shape.kind, shape.window, shape.head_size
        self._family, self._index, self._shape, self._adapters = family, index, shape, adapters
        self.mixing_module = getattr(module, names.recurrent if self.recurrent else names.attention)
        self._out = self._projection(self.mixing_module, ["out_proj" if self.recurrent else names.attention_out])

        self._mlp = getattr(module, names.mlp)
        self._fused_mlp: Callable[[Tensor, bool], Tensor] | None = None
        self._gated_mlp = not shape.experts and family.activation in kernels.ACTIVATIONS
        if self._gated_mlp:
            self._gate_up = self._projection(self._mlp, list(names.gate_up))
            self._down = self._projection(self._mlp, [names.down], family.activation)
        self.replayable = self._gated_mlp and not self.recurrent

        self._before_attention = self._norm(module, names.norm_before_attention)
        self._after_attention = self._norm(module, names.norm_after_attention)
        self._before_mlp = self._norm(module, names.norm_before_mlp)
        self._after_mlp = self._norm(module, names.norm_after_mlp)

    def mix(self, x: Tensor, context: Context, wanted: Tensor | None = None) -> Tensor:
        return self._add_mixed(x, self._mix_tokens(self._before_attention(x), context), wanted)

    def feed(self, x: Tensor, again: bool = False) -> Tensor:
        unread = again and not self._family.modules.norm_after_mlp
        out = self._after_mlp(self._run_mlp(self._before_mlp(x), unread))
        return x.add(out, alpha=self._family.residual_multiplier)

    def fuse_mlp(self) -> None:
        """Run the MLP through our Triton kernels, if it has plain LoRA throughout."""
        from workbench.engines.torch.fast.fused_mlp import MOST_RANK, FusedMlp

        if not (self._gated_mlp and self._adapters):
            return
        if (
            all(part.fused and part.low_ranks for part in (self._gate_up, self._down))
            and len(self._down.a) <= MOST_RANK
        ):
            self._fused_mlp = FusedMlp(self._gate_up, self._down, self._adapters, self._family.activation)

    def _mix_tokens(self, x: Tensor, context: Context) -> Tensor:
        return context.recur(self, x)

    def _add_mixed(self, x: Tensor, mixed: Tensor, wanted: Tensor | None) -> Tensor:
        if wanted is not None:
            x, mixed = x.index_select(0, wanted), mixed.index_select(0, wanted)
        return x.add(self._after_attention(self._out(mixed)), alpha=self._family.residual_multiplier)

    def _run_mlp(self, x: Tensor, unread: bool = False) -> Tensor:
        if self._fused_mlp:
            return self._fused_mlp(x, unread)
        return self._down(self._gate_up(x), unread) if self._gated_mlp else self._mlp(x[None])[0]

    def _projection(self, owner: nn.Module, names: list[str], activation: str | None = None) -> Projection:
        projection = Projection([getattr(owner, name) for name in names], self._adapters, activation)
        self.projections += (projection,)
        return projection

    def _norm(self, owner: nn.Module, name: str | None) -> Stage:
        return norm(getattr(owner, name), self._family) if name else nn.Identity()


class AttentionLayer(TunedLayer):
    def __init__(self, module: nn.Module, architecture: Architecture, index: int, adapters: Adapters | None) -> None:
        super().__init__(module, architecture, index, adapters)
        names = self._family.modules
        self.scale, self.softcap = self.mixing_module.scaling, self._family.attention_softcap
        self.replayable = self.replayable and not self.softcap  # which only the portable tiles apply
        self._qkv = self._projection(self.mixing_module, [name for name in names.qkv if name in self._shape.attention])

    def _mix_tokens(self, x: Tensor, context: Context) -> Tensor:
        key_heads, gates = self._shape.key_heads, None
        projected = self._qkv(x).unflatten(1, (-1, self.head_size))  # (tokens, heads of all three, head size)
        queries, keys, values = projected.split([projected.shape[1] - 2 * key_heads, key_heads, key_heads], dim=1)
        if self._family.gated_queries:
            queries, gates = queries.unflatten(1, (-1, 2)).unbind(2)
        if names := self._family.modules.query_key_norms:
            queries = self._norm(self.mixing_module, names[0])(queries)
            keys = self._norm(self.mixing_module, names[1])(keys)
        elif values.requires_grad:
            values = values.contiguous()  # a view would keep the unrotated queries and keys until the backward pass
        positions: Positions = context.inputs(self)
        if self._family.has_rotary(self._index):
            queries, keys = kernels.rotate(queries, keys, positions.cos, positions.sin)
        if positions.query_scale is not None:
            queries = queries * positions.query_scale
        out = context.attend(self, queries, keys, values)
        return (out if gates is None else out * gates.sigmoid()).flatten(1)


class LatentAttentionLayer(TunedLayer):
    """DeepSeek's keys and values, unfolded from their latent form into ordinary heads."""

    def __init__(self, module: nn.Module, architecture: Architecture, index: int, adapters: Adapters | None) -> None:
        super().__init__(module, architecture, index, adapters)
        self.scale = self.mixing_module.scaling

    def _mix_tokens(self, x: Tensor, context: Context) -> Tensor:
        module, rotary_size, positions = self.mixing_module, self._family.rotary_size, context.inputs(self)
        queries = module.q_proj(x) if module.q_proj else module.q_b_proj(module.q_a_layernorm(module.q_a_proj(x)))
        queries = queries.unflatten(1, (module.num_heads, -1))
        latent, shared_key = module.kv_a_proj_with_mqa(x).split([module.kv_lora_rank, rotary_size], dim=-1)
        expanded = module.kv_b_proj(module.kv_a_layernorm(latent)).unflatten(1, (module.num_heads, -1))
        keys, values = expanded.split([module.qk_nope_head_dim, module.v_head_dim], dim=-1)

        # Only the end of each query is rotated, and one key that all heads share.
        pair = [queries[..., -rotary_size:], shared_key[:, None]]
        if module.config.rope_interleave:
            pair = [torch.cat([part[..., 0::2], part[..., 1::2]], dim=-1) for part in pair]
        rotated_queries, rotated_key = kernels.rotate(pair[0].clone(), pair[1].clone(), positions.cos, positions.sin)
        queries = torch.cat([queries[..., :-rotary_size], rotated_queries], dim=-1)
        keys = torch.cat([keys, rotated_key.expand(-1, module.num_heads, -1)], dim=-1)
        # The kernels want values as wide as keys.
        values = functional.pad(values, (0, keys.shape[-1] - module.v_head_dim))
        return context.attend(self, queries, keys, values)[..., : module.v_head_dim].flatten(1)


class LinearAttentionLayer(TunedLayer):
    """Qwen3.5's gated delta rule."""

    def advance(self, x: Tensor, state: State | None) -> tuple[Tensor, State]:
        return linear_attention.advance(self.mixing_module, x, state)


class ConvolutionLayer(TunedLayer):
    """LFM2's short convolution: C · conv(B · x), where B, C and x are projections of the input."""

    def advance(self, x: Tensor, state: State | None) -> tuple[Tensor, State]:
        module = self.mixing_module
        gate_in, gate_out, x = module.in_proj(x).chunk(3, dim=-1)
        window = state[0] if state else x.new_zeros(module.conv_kernel_size - 1, x.shape[1])
        recent = torch.cat([window, gate_in * x])  # (kernel size - 1 + tokens, hidden)
        # A sum of shifted rows: a convolution kernel would plan anew for each length.
        taps = module.conv.weight[:, 0].float().unbind(1)
        mixed: Any = sum(recent[start : start + len(x)] * tap for start, tap in enumerate(taps))
        if module.conv.bias is not None:
            mixed = mixed + module.conv.bias
        return gate_out * mixed.to(x.dtype), (recent[len(x) :].clone(),)


def norm(module: nn.Module, family: Family) -> Stage:
    """An RMS norm, through our kernel unless it multiplies by 1 + weight."""
    if family.norms_add_one:
        return module
    return functools.partial(kernels.rms_norm, weight=module.weight, epsilon=module.variance_epsilon)
