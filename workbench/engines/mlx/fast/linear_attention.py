"""Recurrent layers over a prefix tree, and Qwen3.5's linear attention, the gated delta rule.

Each block starts from the state that the node before it left, so nothing passes between examples.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from workbench.engines.memory import Plan
from workbench.engines.mlx import device
from workbench.engines.mlx.fast.layout import Block, Layout, assemble, pad_rows

State = list[mx.array]
STRIDE = 64  # tokens that the delta rule solves at once with matrix products
# Tokens in a block. Before the M5, Metal's backward kernel holds a state for each of them: 2 MiB on Qwen3.5-4B.
BLOCK = {"cpu": 64, "metal": 128, "cuda": 512}
# The key and value heads for which MLX has a kernel, at a head size of 128. For others it loops over the tokens.
KERNEL_HEADS = ((16, 16), (16, 32), (16, 48), (16, 64), (24, 24), (32, 32))
_LEAST_LOG_DECAY = -30  # a decay of 0 has no logarithm


class Recurrence(NamedTuple):
    """A layer's step over one block: `advance(first, second, weight, length, *state) -> [output, *state]`.

    `first` and `second` have a row for each token, followed by rows of zeros from `length` on.
    """

    advance: Callable[..., list[mx.array]]
    gradient: Callable[..., list[mx.array]]  # of (the arguments, the results' gradients); see `_gradient_of`
    initial_state: Callable[[mx.Dtype], State]


class TreeRecurrence:
    """One layer's recurrence over the pieces of one pack, with the methods of `TreeAttention`."""

    def __init__(self, recurrence: Recurrence, plan: Plan, pace: device.Pacer) -> None:
        self._recurrence, self._pace = recurrence, pace
        self._block_size = plan.config.block_size or BLOCK[device.KIND]
        self.stored: dict[int, State] = {}  # by the depth of the pieces that start from it
        self.gradients: dict[int, State] = {}

    def forward(
        self, layout: Layout, _: Sequence[Block], inputs: Sequence[mx.array]
    ) -> tuple[mx.array, dict[int, State]]:
        """The output, and the state after each block by its last node. Every block runs, since later ones need it."""
        states = {-1: self.stored[layout.depth] if layout.depth else self._recurrence.initial_state(inputs[0].dtype)}
        blocks, outputs = self._cut(layout), []
        for block in blocks:
            output, *state = self._recurrence.advance(*_arguments(block, inputs), *states[block.parent])
            states[block.nodes[-1]] = state
            outputs.append(output[: len(block.nodes)])
            self._pace.after(len(block.nodes) / 1024, outputs, state)
        return assemble(blocks, outputs, len(inputs[0])), states

    def store(self, layout: Layout, _: Sequence[mx.array], states: dict[int, State]) -> None:
        """Keep the state at the spine's tip for the pieces that hang from it."""
        assert layout.tip is not None
        self.stored = {depth: state for depth, state in self.stored.items() if depth <= layout.depth}
        self.stored[layout.depth + len(layout.spine)] = states[layout.tip]

    def backward(
        self,
        layout: Layout,
        _: Sequence[Block],
        inputs: Sequence[mx.array],
        output: mx.array,
        states: dict[int, State],
        grad_output: mx.array,
    ) -> list[mx.array]:
        """From the last block to the first. A state's gradient is the sum over the blocks that start from it."""
        zeros = [mx.zeros_like(array) for array in states[-1]]
        grad_states = {-1: self.gradients.pop(layout.depth, zeros)}
        if layout.tip is not None:
            end = layout.depth + len(layout.spine)
            grad_states[layout.tip] = self.gradients.pop(end, zeros)
            del self.stored[end]
        blocks = self._cut(layout)
        grad_first, grad_second, grad_weight = list[mx.array](), list[mx.array](), mx.array(0.0)
        for block in reversed(blocks):
            length = len(block.nodes)
            grad_results = [_padded(grad_output[block.rows]), *grad_states.pop(block.nodes[-1], zeros)]
            arguments = [*_arguments(block, inputs), *states[block.parent]]
            first, second, weight, *grad_state = self._recurrence.gradient(arguments, grad_results)
            grad_first.append(first[:length])
            grad_second.append(second[:length])
            grad_weight = grad_weight + weight
            if block.parent in grad_states:
                grad_state = [old + new for old, new in zip(grad_states[block.parent], grad_state, strict=True)]
            grad_states[block.parent] = grad_state
            self._pace.after(length / self._block_size, grad_first, grad_second, grad_weight, grad_state)
        if layout.depth:
            self.gradients[layout.depth] = grad_states[-1]
        rows = (assemble(blocks, parts[::-1], len(inputs[0])) for parts in (grad_first, grad_second))
        return [*rows, grad_weight.astype(inputs[2].dtype)]

    def _cut(self, layout: Layout) -> list[Block]:
        return [part for block in layout.blocks for part in block.split(self._block_size)]


def delta_rule(module: nn.Module, compiled: bool, fused: bool) -> Recurrence:
    """For one of mlx-lm's `GatedDeltaNet`. Its inputs are the projections before the convolution, the rates
    (tokens, value heads, 2), which are the logarithm of the decay and the strength of the update, and the
    convolution's weight. Its state is the convolution's window and S: (value heads, value size, key size)."""
    heads, sizes = (module.num_k_heads, module.num_v_heads), (module.head_v_dim, module.head_k_dim)
    has_kernel = fused and device.KIND != "cpu" and heads in KERNEL_HEADS and sizes == (128, 128)

    def initial_state(dtype: mx.Dtype) -> State:
        return [mx.zeros((module.conv_kernel_size - 1, module.conv_dim), dtype), mx.zeros((heads[1], *sizes))]

    # On CUDA the kernel has no backward pass.
    return Recurrence(*_delta_functions(has_kernel, has_kernel and device.KIND == "metal", compiled), initial_state)


def prefill_in_strides(
    by_token: Callable[..., tuple[mx.array, mx.array]], *arguments: Any
) -> tuple[mx.array, mx.array]:
    """What mlx-lm's loop `by_token` gives for a prompt, computed in our strides."""
    queries, keys, values, decay, strength, state, mask = arguments
    if len(queries) > 1 or decay.ndim > 3 or mask is not None:  # a batch, or a decay for each channel
        return by_token(*arguments)
    rates = mx.stack([mx.maximum(mx.log(decay), _LEAST_LOG_DECAY), strength], axis=-1)
    rows = [_padded(part[0].astype(mx.float32)) for part in (queries, keys, values, rates)]
    output, state = _in_strides(rows[0], rows[1], rows[2], rows[3], state[0])
    return output[None, : queries.shape[1]].astype(queries.dtype), state[None]


def gated_convolution(module: nn.Module, compiled: bool, fused: bool) -> Recurrence:
    """For LFM2's `ShortConv`: the convolution of a gate times x, whose state is its window."""
    channels, taps, _ = module.conv.weight.shape

    def advance(gate: mx.array, x: mx.array, weight: mx.array, length: mx.array, window: mx.array) -> list[mx.array]:
        output, window = _short_convolution(gate * x, weight, length, window)
        return [output.astype(x.dtype), window]

    return Recurrence(advance, _gradient_of(advance), lambda dtype: [mx.zeros((taps - 1, channels), dtype)])


RECURRENCES = {"linear": delta_rule, "conv": gated_convolution}  # by the layer's kind


@functools.cache  # so that all layers share the traces
def _delta_functions(
    forward_kernel: bool, backward_kernel: bool, compiled: bool
) -> tuple[Callable[..., list[mx.array]], Callable[..., list[mx.array]]]:
    advance = functools.partial(_advance, _with_kernel if forward_kernel else _in_strides)
    gradient = _gradient_of(functools.partial(_advance, _with_kernel if backward_kernel else _in_strides))
    if not compiled:
        return advance, gradient
    # The strides' gradient would fuse into dozens of kernels, and on CUDA each takes seconds to compile.
    return mx.compile(advance), mx.compile(gradient) if backward_kernel else gradient


def _gradient_of(advance: Callable[..., list[mx.array]]) -> Callable[..., list[mx.array]]:
    """The gradients of all of `advance`'s arguments but `length`."""

    def gradient(arguments: list[mx.array], grad_results: list[mx.array]) -> list[mx.array]:
        first, second, weight, length, *state = arguments

        def at_length(first: mx.array, second: mx.array, weight: mx.array, *state: mx.array) -> list[mx.array]:
            return advance(first, second, weight, length, *state)

        return mx.vjp(at_length, [first, second, weight, *state], grad_results)[1]

    return gradient


def _short_convolution(
    rows: mx.array, weight: mx.array, length: mx.array, window: mx.array
) -> tuple[mx.array, mx.array]:
    """output[t] = Σ_tap weight[:, tap] · seen[t + tap] in float32, and the window for the next block.

    rows: (tokens, channels); weight: (channels, taps); window: (taps − 1, channels), the rows before these.
    """
    seen = mx.concatenate([window, rows])
    taps = [seen[tap : tap + len(rows)] * weight[:, tap].astype(mx.float32) for tap in range(len(window) + 1)]
    return sum(taps[1:], taps[0]), seen[mx.stop_gradient(length + mx.arange(len(window)))]


def _arguments(block: Block, inputs: Sequence[mx.array]) -> list[mx.array]:
    first, second, weight = inputs
    return [_padded(first[block.rows]), _padded(second[block.rows]), weight, mx.array(len(block.nodes))]


def _padded(rows: mx.array) -> mx.array:
    """To whole strides, which also keeps the compiled shapes few."""
    return pad_rows(rows, 0, -len(rows) % STRIDE)


def _advance(
    rule: Callable[..., tuple[mx.array, mx.array]],
    rows: mx.array,
    rates: mx.array,
    weight: mx.array,
    length: mx.array,
    window: mx.array,
    state: mx.array,
) -> list[mx.array]:
    """For each token: S ← decay · S, then S ← S + strength · (v − S k) kᵀ, and the output is S q.

    Rates of zero, which the padding has, leave S as it is.
    """
    value_heads, value_size, key_size = state.shape
    key_width = (rows.shape[1] - value_heads * value_size) // 2
    convolved, window = _short_convolution(rows, weight, length, window)
    queries, keys, values = mx.split(nn.silu(convolved), [key_width, 2 * key_width], axis=-1)
    queries, keys = (_unit_length(mx.unflatten(part, -1, (-1, key_size))) for part in (queries, keys))
    output, state = rule(queries * key_size**-0.5, keys, mx.unflatten(values, -1, (-1, value_size)), rates, state)
    return [output.astype(rows.dtype), window, state]


def _unit_length(x: mx.array) -> mx.array:
    return x * mx.rsqrt(x.square().sum(-1, keepdims=True) + 1e-6)


def _with_kernel(
    queries: mx.array, keys: mx.array, values: mx.array, rates: mx.array, state: mx.array
) -> tuple[mx.array, mx.array]:
    log_decay, strength = mx.unstack(rates, axis=-1)
    decay = mx.exp(mx.maximum(log_decay, _LEAST_LOG_DECAY))  # the chunked kernels take its logarithm again
    output, state = mx.fast.gated_delta_update(*(x[None] for x in (queries, keys, values, decay, strength, state)))
    return output.squeeze(0), state.squeeze(0)


def _in_strides(
    queries: mx.array, keys: mx.array, values: mx.array, rates: mx.array, state: mx.array
) -> tuple[mx.array, mx.array]:
    """With g the running sum of log decay within a stride, and D[i, j] = exp(g[i] − g[j]) for j ≤ i, what the tokens
    write is W = (I + strength · (K Kᵀ ∘ D) below the diagonal)⁻¹ strength · (V − exp(g) K Sᵀ). Then:

    output = exp(g) Q Sᵀ + (Q Kᵀ ∘ D) W        Sᵀ ← exp(g[last]) Sᵀ + (exp(g[last] − g) K)ᵀ W
    """
    queries, keys = (mx.repeat(part, len(state) // part.shape[1], axis=1) for part in (queries, keys))
    # (tokens, heads, size) → (strides, heads, STRIDE, size)
    queries, keys, values, rates = (
        mx.unflatten(rows, 0, (-1, STRIDE)).swapaxes(1, 2) for rows in (queries, keys, values, rates)
    )
    log_decay, strength = mx.split(rates, 2, axis=-1)
    since_start = mx.cumsum(log_decay, axis=-2)  # g
    at_end = since_start[..., -1:, :]
    between = mx.exp(mx.where(mx.tri(STRIDE, dtype=mx.bool_), since_start - since_start.swapaxes(-1, -2), -mx.inf))  # D

    solve = _invert_unit_triangle((strength * keys) @ keys.swapaxes(-1, -2) * between)
    from_values, from_state = solve @ (strength * values), solve @ (strength * mx.exp(since_start) * keys)
    fading_keys = (keys * mx.exp(at_end - since_start)).swapaxes(-1, -2)
    strides = zip(*map(mx.unstack, (from_values, from_state, fading_keys, mx.exp(at_end))), strict=True)
    states, written = [state.swapaxes(-1, -2)], []  # Sᵀ before each stride, and W
    for stride_values, stride_keys, stride_fading_keys, decay in strides:
        written.append(stride_values - stride_keys @ states[-1])
        states.append(decay * states[-1] + stride_fading_keys @ written[-1])

    output = (queries * mx.exp(since_start)) @ mx.stack(states[:-1])
    output = output + (queries @ keys.swapaxes(-1, -2) * between) @ mx.stack(written)
    return output.swapaxes(1, 2).flatten(0, 1), states[-1].swapaxes(-1, -2)


def _invert_unit_triangle(below: mx.array) -> mx.array:
    """The inverse of the identity plus the part of `below` under the diagonal, from diagonal blocks that double in
    size. A power series takes as many products, but cancels badly where keys repeat."""
    index, inverse = mx.arange(STRIDE), mx.eye(STRIDE)
    for level in range(STRIDE.bit_length() - 1):
        half = index >> level
        joins = (half[:, None] == half + 1) & (half % 2 == 0)
        inverse = inverse - inverse @ (below * joins) @ inverse
    return inverse
