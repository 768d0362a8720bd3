"""One of mlx-lm's decoder layers, taken apart: `project` token by token, mix the tokens, `finish` token by token.

What a family does differently is read from the modules that its layers have.
"""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from workbench.engines.mlx import device
from workbench.engines.mlx.fast.attention import TreeAttention
from workbench.engines.mlx.fast.kernels import sigmoid_on_cpu, swiglu_on_cpu
from workbench.engines.mlx.fast.linear_attention import TreeDeltaRule
from workbench.engines.mlx.fast.tape import Tape

Mixer = TreeAttention | TreeDeltaRule
# The first outputs of `project` go to the mixer. Any more are gates, which go on to `finish`.
MIXER_INPUTS = 3


class Layer:
    def __init__(self, module: nn.Module, window: int | None, tape: Tape) -> None:
        self._module, self._window, self._tape = module, window, tape
        self._recurrent = "linear_attn" in module
        self._attention = module.linear_attn if self._recurrent else module.self_attn
        self.rope = self._attention.get("rope")

    @staticmethod
    def projects_with(name: str) -> bool:
        """Whether this weight of a layer belongs to `project` rather than to `finish`."""
        mixes = ".self_attn." in name or ".linear_attn." in name or ".input_layernorm." in name
        return mixes and not any(part in name for part in (".o_proj.", ".out_proj.", ".linear_attn.norm."))

    def mixer(self, length: int) -> Mixer:
        if self._recurrent:
            return TreeDeltaRule(self._attention)
        return TreeAttention(length, self._attention.scale, self._window)

    def project(self, x: mx.array, *turns: mx.array) -> list[mx.array]:
        """`turns` are the cosines and sines of the tokens' positions."""
        x = self._module.input_layernorm(x)
        if self._recurrent:
            return self._project_recurrent(x)
        if "kv_a_proj_with_mqa" in self._attention:
            return self._project_latent(x, turns)
        attention = self._attention
        heads = _first(attention, "n_heads", "num_attention_heads")
        key_heads = _first(attention, "n_kv_heads", "num_key_value_heads")
        if "qkv_proj" in attention:
            joined = mx.unflatten(attention.qkv_proj(x), -1, (heads + 2 * key_heads, -1))
            queries, keys, values = mx.split(joined, [heads, heads + key_heads], axis=1)
        else:
            queries = mx.unflatten(attention.q_proj(x), -1, (heads, -1))
            keys, values = (mx.unflatten(attention[name](x), -1, (key_heads, -1)) for name in ("k_proj", "v_proj"))
        gates = []
        if queries.shape[-1] == 2 * keys.shape[-1]:
            queries, *gates = mx.split(queries, 2, axis=-1)
        if "q_norm" in attention:
            queries, keys = attention.q_norm(queries), attention.k_norm(keys)
        return [self._rotate(queries, turns), self._rotate(keys, turns), values, *gates]

    def finish(self, x: mx.array, mixed: mx.array, *gates: mx.array) -> list[mx.array]:
        module, attention = self._module, self._attention
        if self._recurrent:
            attended = attention.out_proj(attention.norm(mixed, *gates).flatten(1))
        else:
            attended = attention.o_proj((mixed * mx.sigmoid(*gates) if gates else mixed).flatten(1))
        if "pre_feedforward_layernorm" in module:  # Gemma has a norm after each half, as well as before
            x = x + module.post_attention_layernorm(attended)
            return [x + module.post_feedforward_layernorm(module.mlp(module.pre_feedforward_layernorm(x)))]
        x = x + attended
        return [x + self._swiglu_mlp(module.post_attention_layernorm(x))]

    def _swiglu_mlp(self, x: mx.array) -> mx.array:
        mlp = self._module.mlp
        if device.KIND != "cpu" or "up_proj" not in mlp:
            return mlp(x)
        gate = mlp.gate_proj(x)
        sigmoid = self._tape.keep(sigmoid_on_cpu, mx.stop_gradient(gate))
        return mlp.down_proj(swiglu_on_cpu(gate, mlp.up_proj(x), sigmoid))

    def _project_latent(self, x: mx.array, turns: tuple[mx.array, ...]) -> list[mx.array]:
        """DeepSeek's keys and values, unfolded from their latent form into ordinary heads."""
        attention = self._attention
        if "q_proj" in attention:
            queries = attention.q_proj(x)
        else:
            queries = attention.q_b_proj(attention.q_a_layernorm(attention.q_a_proj(x)))
        queries = mx.unflatten(queries, -1, (attention.num_heads, -1))
        queries, turned_queries = mx.split(queries, [attention.qk_nope_head_dim], axis=-1)
        latent, turned_key = mx.split(attention.kv_a_proj_with_mqa(x), [attention.kv_lora_rank], axis=-1)
        latent = attention.kv_a_layernorm(latent)[None]
        keys, values = attention.embed_q(latent, transpose=False), attention.unembed_out(latent)
        turned_keys = mx.broadcast_to(self._rotate(turned_key[:, None], turns), turned_queries.shape)
        return [
            mx.concatenate([queries, self._rotate(turned_queries, turns)], axis=-1),
            mx.concatenate([keys.swapaxes(0, 1), turned_keys], axis=-1),
            values.swapaxes(0, 1),
        ]

    def _project_recurrent(self, x: mx.array) -> list[mx.array]:
        attention = self._attention
        step = nn.softplus(attention.in_proj_a(x).astype(mx.float32) + attention.dt_bias)
        log_decay = -mx.exp(attention.A_log.astype(mx.float32)) * step
        rates = mx.stack([log_decay, mx.sigmoid(attention.in_proj_b(x).astype(mx.float32))], axis=-1)
        gate = mx.unflatten(attention.in_proj_z(x), -1, (attention.num_v_heads, -1))
        # The convolution's weight passes through here so that its gradient comes back with the others.
        return [attention.in_proj_qkv(x), rates, attention.conv1d.weight.squeeze(-1), gate]

    def _rotate(self, heads: mx.array, turns: tuple[mx.array, ...]) -> mx.array:
        """Interleaved pairs come out as two halves, which changes no product of a query and a key."""
        size, (cos, sin) = self.rope.dims, turns
        heads, *rest = mx.split(heads, [size], axis=-1) if size < heads.shape[-1] else [heads]
        first, second = _pairs(heads, self.rope.traditional)
        turned = first * cos - second * sin, first * sin + second * cos
        return mx.concatenate([*(half.astype(heads.dtype) for half in turned), *rest], axis=-1)


def turns_at(rope: nn.Module, positions: mx.array, length: int) -> list[mx.array]:
    """The cosines and sines of a rotation at positions below `length`, read off the unit vectors that it turns."""
    pair = mx.array([1.0, 0.0])
    unit = mx.tile(pair, rope.dims // 2) if rope.traditional else mx.repeat(pair, rope.dims // 2)
    # On CUDA the result takes the input's layout, in which a broadcast's rows would overwrite each other.
    turned = rope(mx.contiguous(mx.broadcast_to(unit, (1, 1, length, rope.dims))))[0, 0][positions]
    if positions.ndim == 2:
        turned = rope.by_axis(turned)
    return [mx.contiguous(half) for half in _pairs(turned[:, None], rope.traditional)]


def _pairs(x: mx.array, interleaved: bool) -> list[mx.array]:
    return mx.unstack(mx.unflatten(x, -1, (-1, 2)), axis=-1) if interleaved else mx.split(x, 2, axis=-1)


def _first(module: nn.Module, *names: str) -> Any:
    return next(getattr(module, name) for name in names if hasattr(module, name))
