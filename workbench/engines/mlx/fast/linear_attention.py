"""Qwen3.5's linear attention, the gated delta rule, over a prefix tree.

Each block starts from the state and the convolution window that the node before it left, so nothing passes between
examples. Within a block, strides of tokens are solved at once with matrix products.
"""

from collections.abc import Sequence

import mlx.core as mx
import mlx.nn as nn

from workbench.engines.mlx.fast.layout import Block, Chunk, assemble

STRIDE = 64


class TreeDeltaRule:
    """One layer's recurrence over one pack, with the methods of `TreeAttention`.

    Its inputs are a chunk's projections before the convolution, its rates (the logarithm of the decay, and the strength
    of the update), and the convolution's weight.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.memory: dict[int, list[mx.array]] = {}  # the window and the state after each block, by its last node
        self.gradients: dict[int, list[mx.array]] = {}

    def remember(self, chunk: Chunk, inputs: Sequence[mx.array]) -> None:
        self.forward(chunk, chunk.blocks, inputs)

    def forward(self, chunk: Chunk, _: Sequence[Block], inputs: Sequence[mx.array]) -> mx.array:
        """Every block runs, wanted or not, since later ones need its state."""
        parts = []
        for block in chunk.blocks:
            part, *self.memory[block.nodes[-1]] = self._advance(*self._inputs(block, inputs))
            parts.append(part)
        return assemble(chunk.blocks, parts, (len(inputs[0]), *parts[0].shape[1:]), parts[0].dtype)

    def backward(
        self, chunk: Chunk, _: Sequence[Block], inputs: Sequence[mx.array], cotangent: mx.array
    ) -> list[mx.array]:
        found: list[list[mx.array]] = []
        for block in reversed(chunk.blocks):
            own = self._inputs(block, inputs)
            zeros = [mx.zeros_like(array) for array in own[3:]]
            later = self.gradients.pop(block.nodes[-1], zeros)
            gradients = mx.vjp(self._advance, own, [cotangent[block.rows], *later])[1]
            found.insert(0, gradients[:3])
            if block.previous >= 0:
                so_far = self.gradients.get(block.previous, zeros)
                self.gradients[block.previous] = [old + new for old, new in zip(so_far, gradients[3:], strict=True)]
        of_rows, of_rates, of_weight = zip(*found, strict=True)
        return [
            assemble(chunk.blocks, of_rows, inputs[0].shape, inputs[0].dtype),
            assemble(chunk.blocks, of_rates, inputs[1].shape, inputs[1].dtype),
            mx.stack(of_weight).sum(0),
        ]

    def _inputs(self, block: Block, inputs: Sequence[mx.array]) -> list[mx.array]:
        rows, rates, weight = inputs
        module = self._module
        carried = self.memory.get(block.previous) or [
            mx.zeros((module.conv_kernel_size - 1, module.conv_dim), rows.dtype),
            mx.zeros((module.num_v_heads, module.head_k_dim, module.head_v_dim)),
        ]
        return [rows[block.rows], rates[block.rows], weight, *carried]

    def _advance(
        self, rows: mx.array, rates: mx.array, weight: mx.array, window: mx.array, state: mx.array
    ) -> list[mx.array]:
        module, length = self._module, len(rows)
        seen = mx.concatenate([window, rows])
        taps = (seen[tap : tap + length] * weight[:, tap].astype(mx.float32) for tap in range(len(window) + 1))
        queries, keys, values = mx.split(nn.silu(sum(taps)), [module.key_dim, 2 * module.key_dim], axis=-1)
        queries, keys = (
            mx.repeat(_unit_length(part.reshape(length, module.num_k_heads, -1)), len(state) // module.num_k_heads, 1)
            for part in (queries, keys)
        )
        values = values.reshape(length, len(state), -1)
        mixed, state = _delta_rule(queries * module.head_k_dim**-0.5, keys, values, rates, state)
        return [mixed.astype(rows.dtype), mx.contiguous(seen[length:]), state]


def _unit_length(x: mx.array) -> mx.array:
    return x * mx.rsqrt(x.square().sum(-1, keepdims=True) + 1e-6)


def _delta_rule(
    queries: mx.array, keys: mx.array, values: mx.array, rates: mx.array, state: mx.array
) -> tuple[mx.array, mx.array]:
    """For each token: S ← decay · S, then S ← S + strength · k (v − Sᵀk)ᵀ, and the output is Sᵀq."""
    length = len(queries)
    queries, keys, values, rates = map(_in_strides, (queries, keys, values, rates))
    log_decay, strength = mx.split(rates, 2, axis=-1)
    since_start = mx.cumsum(log_decay, axis=-2)
    at_end = since_start[..., -1:, :]
    between = mx.exp(mx.where(mx.tri(STRIDE, dtype=mx.bool_), since_start - since_start.swapaxes(-1, -2), -mx.inf))

    # What a token writes depends linearly on what those before it in the stride wrote, and on the incoming state.
    solve = _invert_unit_triangle((strength * keys) @ keys.swapaxes(-1, -2) * between)
    own, through_state = solve @ (strength * values), solve @ (strength * mx.exp(since_start) * keys)
    fading_keys = (keys * mx.exp(at_end - since_start)).swapaxes(-1, -2)
    states, written = [], []
    for part in zip(*map(mx.unstack, (own, through_state, fading_keys, mx.exp(at_end))), strict=True):
        states.append(state)
        written.append(part[0] - part[1] @ state)
        state = part[3] * state + part[2] @ written[-1]

    mixed = (queries * mx.exp(since_start)) @ mx.stack(states)
    mixed = mixed + (queries @ keys.swapaxes(-1, -2) * between) @ mx.stack(written)
    return mixed.swapaxes(1, 2).flatten(0, 1)[:length], state


def _in_strides(rows: mx.array) -> mx.array:
    """From (tokens, heads, size) to (strides, heads, STRIDE, size). Rows of zeros leave the state as it is."""
    padded = mx.pad(rows, ((0, -len(rows) % STRIDE), (0, 0), (0, 0)))
    return padded.reshape(-1, STRIDE, *rows.shape[1:]).swapaxes(1, 2)


def _invert_unit_triangle(below: mx.array) -> mx.array:
    """The inverse of the identity plus the part of `below` under the diagonal, from diagonal blocks that double in
    size. A power series takes as many products, but cancels badly where keys repeat."""
    index, inverse = mx.arange(STRIDE), mx.eye(STRIDE)
    for level in range(STRIDE.bit_length() - 1):
        half = index >> level
        joins = (half[:, None] == half + 1) & (half % 2 == 0)
        inverse = inverse - inverse @ (below * joins) @ inverse
    return inverse
