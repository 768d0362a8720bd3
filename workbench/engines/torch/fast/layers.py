"""One of transformers' decoder layers, as two stages over (tokens, hidden). A family shows in the modules it has."""

import functools
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from workbench.engines.torch.fast import kernels
from workbench.engines.torch.fast.projection import Projection
from workbench.engines.torch.model.lora import Adapters
from workbench.models.architecture import LayerKind

Stage = Callable[[Tensor], Tensor]


class Context(Protocol):
    """How tokens see each other: as a tree in training, or through a cache in generation."""

    def rotation(self, kind: LayerKind) -> tuple[Tensor, Tensor]: ...

    def attend(self, layer: "Layer", queries: Tensor, keys: Tensor, values: Tensor) -> Tensor: ...

    def recur(self, module: nn.Module, x: Tensor) -> Tensor: ...


class Layer:
    def __init__(
        self, module: nn.Module, kind: LayerKind, window: int | None, activation: str, adapters: Adapters | None
    ) -> None:
        self.module, self.kind, self.window = module, kind, window if kind == "sliding" else None
        self.projections: list[Projection] = []

        def project(owner: nn.Module, *names: str, activation: str | None = None) -> Projection:
            layers = [getattr(owner, name) for name in names if getattr(owner, name, None) is not None]
            self.projections.append(Projection(layers, adapters, activation))
            return self.projections[-1]

        self.attention = module.linear_attn if kind == "linear" else module.self_attn
        self._latent = hasattr(self.attention, "kv_b_proj")
        if kind != "linear" and not self._latent:
            self._qkv = project(self.attention, "q_proj", "k_proj", "v_proj", "qkv_proj")
        self._out = project(self.attention, "o_proj", "out_proj")

        self.dense = hasattr(module.mlp, "down_proj") and activation in kernels.ACTIVATIONS
        if self.dense:
            self._up = project(module.mlp, "gate_proj", "up_proj", "gate_up_proj")
            self._down = project(module.mlp, "down_proj", activation=activation)

        # Gemma norms each stage's output too, and its "post attention" norm is one of those.
        self._norms = [norm(module.input_layernorm), _same, norm(module.post_attention_layernorm), _same]
        if hasattr(module, "pre_feedforward_layernorm"):
            names = "input", "post_attention", "pre_feedforward", "post_feedforward"
            self._norms = [norm(getattr(module, f"{name}_layernorm")) for name in names]

    def mix(self, x: Tensor, context: Context, wanted: Tensor | None = None) -> Tensor:
        """Attention. The result holds only the `wanted` tokens: the last layer needs no others."""
        normed = self._norms[0](x)
        if self.kind == "linear":
            mixed = context.recur(self.attention, normed)
        else:
            mixed = (self._attend_latently if self._latent else self._attend)(normed, context)
        if wanted is not None:
            x, mixed = x.index_select(0, wanted), mixed.index_select(0, wanted)
        return x + self._norms[1](self._out(mixed))

    def feed(self, x: Tensor, again: bool = False) -> Tensor:
        """The MLP or mixture of experts. It treats each token alone, so it may run in chunks. Run `again` for the
        backward pass, it may skip its last product, whose values no gradient needs unless a norm follows."""
        normed, unread = self._norms[2](x), again and self._norms[3] is _same
        out = self._down(self._up(normed), unread) if self.dense else self.module.mlp(normed[None])[0]
        return x + self._norms[3](out)

    def _attend(self, x: Tensor, context: Context) -> Tensor:
        module, size = self.attention, self.attention.head_dim
        heads, key_heads = module.config.num_attention_heads, module.config.num_key_value_heads
        projected = self._qkv(x).unflatten(1, (-1, size))
        queries, keys, values = projected.split([projected.shape[1] - 2 * key_heads, key_heads, key_heads], dim=1)
        gates = None
        if queries.shape[1] == 2 * heads:  # Qwen3.5 projects a gate beside each query
            queries, gates = queries.unflatten(1, (heads, 2)).unbind(2)
        if hasattr(module, "q_norm"):
            queries, keys = norm(module.q_norm)(queries), norm(module.k_norm)(keys)
        out = context.attend(self, *kernels.rotate(queries, keys, *context.rotation(self.kind)), values)
        return (out if gates is None else out * gates.sigmoid()).flatten(1)

    def _attend_latently(self, x: Tensor, context: Context) -> Tensor:
        module, turned = self.attention, self.attention.qk_rope_head_dim
        queries = module.q_proj(x) if module.q_proj else module.q_b_proj(module.q_a_layernorm(module.q_a_proj(x)))
        queries = queries.unflatten(1, (module.num_heads, -1))
        latent, shared_key = module.kv_a_proj_with_mqa(x).split([module.kv_lora_rank, turned], dim=-1)
        expanded = module.kv_b_proj(module.kv_a_layernorm(latent)).unflatten(1, (module.num_heads, -1))
        keys, values = expanded.split([module.qk_nope_head_dim, module.v_head_dim], dim=-1)

        pair = [queries[..., -turned:], shared_key[:, None]]
        if module.config.rope_interleave:
            pair = [torch.cat([part[..., 0::2], part[..., 1::2]], dim=-1) for part in pair]
        turned_queries, turned_key = kernels.rotate(pair[0].clone(), pair[1].clone(), *context.rotation(self.kind))
        queries = torch.cat([queries[..., :-turned], turned_queries], dim=-1)
        keys = torch.cat([keys, turned_key.expand(-1, module.num_heads, -1)], dim=-1)
        # The kernels want values as wide as keys.
        values = functional.pad(values, (0, keys.shape[-1] - module.v_head_dim))
        return context.attend(self, queries, keys, values)[..., : module.v_head_dim].flatten(1)


def norm(module: nn.Module) -> Stage:
    if hasattr(module, "variance_epsilon"):
        return functools.partial(kernels.rms_norm, weight=module.weight, epsilon=module.variance_epsilon)
    return module  # Gemma's and Qwen3.5's multiply by 1 + weight


def _same(x: Tensor) -> Tensor:
    return x
