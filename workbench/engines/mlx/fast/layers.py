"""A decoder layer of mlx-lm's in three stages: `project` token by token, mix the tokens, `finish` token by token.

These are the tuned layers, which the model's family describes. `parts.py` chooses among them and the library's own.
"""

from collections.abc import Hashable

import mlx.core as mx
import mlx.nn as nn

from workbench.engines.mlx import device
from workbench.engines.mlx.fast.kernels import sigmoid_on_cpu, swiglu_on_cpu
from workbench.engines.mlx.fast.tape import Tape
from workbench.engines.mlx.model.parameters import Parameter, parameters_in
from workbench.models.architecture import Architecture, LayerKind

# The first outputs of `project` are mixed: queries, keys and values, or a recurrence's inputs. Any more are gates,
# which go on to `finish`.
MIXER_INPUTS = 3


class Layer:
    """All that the passes over a pack know of a layer."""

    module: nn.Module
    mixing_module: nn.Module  # of a recurrent layer, for its sizes
    kind: LayerKind
    window: int | None = None
    scale = 1.0  # of attention's scores
    softcap: float | None = None  # on attention's scores
    sinks: mx.array | None = None  # for each head, a score that takes part in the softmax and has no value
    project_parameters: list[Parameter]
    finish_parameters: list[Parameter]
    signature: Hashable  # with the parameters' shapes, all that a compiled trace depends on

    @property
    def recurrent(self) -> bool:
        return self.kind in ("linear", "conv")

    def project(self, x: mx.array, *constants: mx.array) -> list[mx.array]:
        """x is (tokens, width), and the constants are `ModelParts.constants`."""
        raise NotImplementedError

    def finish(self, x: mx.array, mixed: mx.array, *gates: mx.array) -> list[mx.array]:
        raise NotImplementedError


class TunedLayer(Layer):
    """The norms, the residuals and the MLP. A subclass projects for its kind of mixing."""

    rope: nn.Module | None = None

    def __init__(self, model: nn.Module, architecture: Architecture, index: int, tape: Tape) -> None:
        shape, family = architecture.layers[index], architecture.family
        self.module, self.kind, self.window = model.layers[index], shape.kind, shape.window
        self._family, self._names, self._shape, self._tape = family, family.modules, shape, tape
        self.mixing_module = self.module[self._names.recurrent if self.recurrent else self._names.attention]
        self._out = "out_proj" if self.recurrent else self._names.attention_out
        self.signature = shape.kind, family.has_rotary(index)

        after_mixing = (self._out, "norm")
        projecting = [self.mixing_module, self.module[self._names.norm_before_attention]]
        finishing = [self.mixing_module[name] for name in after_mixing if name in self.mixing_module]
        names = {parameter.name for parameter in parameters_in(model, projecting)}
        names -= {parameter.name for parameter in parameters_in(model, finishing)}
        every = parameters_in(model, [self.module])
        self.project_parameters = [parameter for parameter in every if parameter.name in names]
        self.finish_parameters = [parameter for parameter in every if parameter.name not in names]

    def project(self, x: mx.array, *constants: mx.array) -> list[mx.array]:
        return self._project(self._norm(self._names.norm_before_attention, x), *constants)

    def finish(self, x: mx.array, mixed: mx.array, *gates: mx.array) -> list[mx.array]:
        x = self._add_mixed(x, self._gated(mixed, *gates))
        out = self._run_mlp(self._norm(self._names.norm_before_mlp, x))
        return [x + times(self._norm(self._names.norm_after_mlp, out), self._family.residual_multiplier)]

    def _project(self, x: mx.array, *constants: mx.array) -> list[mx.array]:
        raise NotImplementedError

    def _gated(self, mixed: mx.array, *gates: mx.array) -> mx.array:
        return mixed * mx.sigmoid(*gates) if gates else mixed

    def _add_mixed(self, x: mx.array, mixed: mx.array) -> mx.array:
        out = self._norm(self._names.norm_after_attention, self.mixing_module[self._out](mixed.flatten(1)))
        return x + times(out, self._family.residual_multiplier)

    def _run_mlp(self, x: mx.array) -> mx.array:
        mlp = self.module[self._names.mlp]
        if device.KIND != "cpu" or self._shape.experts or self._family.activation != "silu":
            return mlp(x)
        projected = [mlp[name](x) for name in self._names.gate_up]
        gate, up = projected if len(projected) == 2 else mx.split(projected[0], 2, axis=-1)
        sigmoid = self._tape.keep(sigmoid_on_cpu, mx.stop_gradient(gate))
        return mlp[self._names.down](swiglu_on_cpu(gate, up, sigmoid))

    def _norm(self, name: str | None, x: mx.array) -> mx.array:
        return self.module[name](x) if name else x


class AttentionLayer(TunedLayer):
    """Its constants are the rotary cosines and sines if it has a `rope`, and then the queries' scale if any."""

    def __init__(self, model: nn.Module, architecture: Architecture, index: int, tape: Tape) -> None:
        super().__init__(model, architecture, index, tape)
        self.scale, self.softcap = self.mixing_module.scale, self._family.attention_softcap
        self.rope = self.mixing_module.rope if self._family.has_rotary(index) else None

    def _project(self, x: mx.array, *constants: mx.array) -> list[mx.array]:
        attention, heads, key_heads = self.mixing_module, self._family.heads, self._shape.key_heads
        projected = [mx.unflatten(attention[name](x), -1, (-1, self._shape.head_size)) for name in self._names.qkv]
        if len(projected) == 1:
            projected = mx.split(projected[0], [heads, heads + key_heads], axis=1)
        (queries, keys, values), gates = projected, []  # each (tokens, heads, head size)
        if self._family.gated_queries:
            queries, *gates = mx.unstack(mx.unflatten(queries, 1, (heads, 2)), axis=2)
        if names := self._names.query_key_norms:
            queries, keys = attention[names[0]](queries), attention[names[1]](keys)
        if self.rope is not None:
            queries, keys = self._rotate(queries, *constants[:2]), self._rotate(keys, *constants[:2])
        if self._family.query_scaling:
            queries = queries * constants[-1].astype(queries.dtype)
        return [queries, keys, values, *gates]

    def _rotate(self, heads: mx.array, cos: mx.array, sin: mx.array) -> mx.array:
        """Interleaved pairs come out as two halves, which changes no product of a query and a key."""
        assert self.rope is not None
        size = self.rope.dims
        heads, *rest = mx.split(heads, [size], axis=-1) if size < heads.shape[-1] else [heads]
        first, second = _pairs(heads, self.rope.traditional)
        rotated = first * cos - second * sin, first * sin + second * cos
        return mx.concatenate([*(half.astype(heads.dtype) for half in rotated), *rest], axis=-1)


class LatentAttentionLayer(AttentionLayer):
    """DeepSeek's keys and values, unfolded from their latent form into ordinary heads."""

    def _project(self, x: mx.array, *cos_sin: mx.array) -> list[mx.array]:
        attention = self.mixing_module
        if "q_proj" in self._shape.attention:
            queries = attention.q_proj(x)
        else:
            queries = attention.q_b_proj(attention.q_a_layernorm(attention.q_a_proj(x)))
        queries = mx.unflatten(queries, -1, (attention.num_heads, -1))
        # Only the end of each query is rotated, and one key that all heads share.
        queries, rotary_queries = mx.split(queries, [attention.qk_nope_head_dim], axis=-1)
        latent, rotary_key = mx.split(attention.kv_a_proj_with_mqa(x), [attention.kv_lora_rank], axis=-1)
        latent = attention.kv_a_layernorm(latent)[None]
        keys, values = attention.embed_q(latent, transpose=False), attention.unembed_out(latent)
        rotated_keys = mx.broadcast_to(self._rotate(rotary_key[:, None], *cos_sin), rotary_queries.shape)
        return [
            mx.concatenate([queries, self._rotate(rotary_queries, *cos_sin)], axis=-1),
            mx.concatenate([keys.swapaxes(0, 1), rotated_keys], axis=-1),
            values.swapaxes(0, 1),
        ]


class LinearAttentionLayer(TunedLayer):
    """Qwen3.5's gated delta rule. The convolution's weight is an output, so that its gradient returns with theirs."""

    def _project(self, x: mx.array, *constants: mx.array) -> list[mx.array]:
        module = self.mixing_module
        step = nn.softplus(module.in_proj_a(x).astype(mx.float32) + module.dt_bias)
        log_decay = -mx.exp(module.A_log.astype(mx.float32)) * step
        rates = mx.stack([log_decay, mx.sigmoid(module.in_proj_b(x).astype(mx.float32))], axis=-1)
        gate = mx.unflatten(module.in_proj_z(x), -1, (module.num_v_heads, -1))
        return [module.in_proj_qkv(x), rates, module.conv1d.weight.squeeze(-1), gate]

    def _gated(self, mixed: mx.array, *gates: mx.array) -> mx.array:
        return self.mixing_module.norm(mixed, *gates)


class ConvolutionLayer(TunedLayer):
    """LFM2's short convolution: C · (conv(B · x) + bias), where B, C and x are projections of the input."""

    def _project(self, x: mx.array, *constants: mx.array) -> list[mx.array]:
        module = self.mixing_module
        gate_in, gate_out, x = mx.split(module.in_proj(x), 3, axis=-1)
        bias = [gate_out * module.conv.bias] if "bias" in module.conv else []
        return [gate_in, x, module.conv.weight.squeeze(-1), gate_out, *bias]

    def _gated(self, mixed: mx.array, *gates: mx.array) -> mx.array:
        gate_out, *bias = gates
        return sum(bias, gate_out * mixed)


def cos_and_sin(rope: nn.Module, positions: mx.array, length: int) -> list[mx.array]:
    """Of a rotary module at positions below `length`, read off the unit vectors that it rotates."""
    pair = mx.array([1.0, 0.0])
    unit = mx.tile(pair, rope.dims // 2) if rope.traditional else mx.repeat(pair, rope.dims // 2)
    # On CUDA the result takes the input's layout, in which a broadcast's rows would overwrite each other.
    rotated = rope(mx.contiguous(mx.broadcast_to(unit, (1, 1, length, rope.dims))))[0, 0][positions]
    if positions.ndim == 2:
        rotated = rope.by_axis(rotated)
    return [mx.contiguous(half) for half in _pairs(rotated[:, None], rope.traditional)]


def times(x: mx.array, factor: float) -> mx.array:
    return x if factor == 1 else x * factor


def _pairs(x: mx.array, interleaved: bool) -> list[mx.array]:
    return mx.unstack(mx.unflatten(x, -1, (-1, 2)), axis=-1) if interleaved else mx.split(x, 2, axis=-1)
