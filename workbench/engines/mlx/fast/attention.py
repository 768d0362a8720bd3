"""Attention over a prefix tree: each block against its ancestors and itself, in the kernel's causal mode."""

import functools
import math
from collections.abc import Sequence

import mlx.core as mx

from workbench.engines.memory import Plan
from workbench.engines.mlx import device
from workbench.engines.mlx.fast.kernels import causal_attention
from workbench.engines.mlx.fast.layout import Block, Chunk, assemble, bucket_unit, round_up, stacked

# Without a fused kernel, no more than this many scores of a head wait to be evaluated.
PENDING_SCORES = 1 << 20


class TreeAttention:
    """One layer's attention over one pack. Chunks go forward in order, and backward in reverse."""

    def __init__(self, length: int, scale: float, window: int | None) -> None:
        self._length, self._scale, self._window = length, scale, window
        self.memory: list[mx.array] = []  # the pack's keys and values
        self.gradients: list[mx.array] = []  # theirs, complete from the chunk that last went backward on
        self._pending = 0

    def remember(self, chunk: Chunk, inputs: Sequence[mx.array]) -> None:
        """Take note of what later chunks need of this one."""
        self.memory = self.memory or [mx.zeros((self._length, *new.shape[1:]), new.dtype) for new in inputs[1:]]
        for whole, new in zip(self.memory, inputs[1:], strict=True):
            whole[chunk.nodes.start : chunk.nodes.stop] = new[: len(chunk.nodes)]

    def forward(self, chunk: Chunk, blocks: Sequence[Block], inputs: Sequence[mx.array]) -> mx.array:
        """From the chunk's queries, keys and values, the outputs of the given blocks."""
        self.remember(chunk, inputs)
        queries, _, values = inputs
        blocks, parts = _stacked(blocks, queries), []
        for block in blocks:
            own = self._inputs(block, queries)
            parts.append(self._attend_each(block.sequences, *own))
            self._bound_memory(own, parts)
        return assemble(blocks, parts, (*queries.shape[:2], values.shape[2]), queries.dtype)

    def backward(
        self, chunk: Chunk, blocks: Sequence[Block], inputs: Sequence[mx.array], cotangent: mx.array
    ) -> list[mx.array]:
        self.gradients = self.gradients or [mx.zeros(whole.shape, mx.float32) for whole in self.memory]
        queries, blocks, parts = inputs[0], _stacked(blocks, inputs[0]), []
        for block in blocks:
            own = self._inputs(block, queries)
            attend = functools.partial(self._attend_each, block.sequences)
            _, (of_queries, *of_memory) = mx.vjp(attend, own, [cotangent[block.rows]])
            parts.append(of_queries)
            self._add(block, of_memory)
            self._bound_memory(own, [parts, self.gradients])
        padding = ((0, len(queries) - len(chunk.nodes)), (0, 0), (0, 0))
        own = [whole[chunk.nodes.start : chunk.nodes.stop].astype(queries.dtype) for whole in self.gradients]
        return [assemble(blocks, parts, queries.shape, queries.dtype), *(mx.pad(part, padding) for part in own)]

    def _inputs(self, block: Block, queries: mx.array) -> list[mx.array]:
        spans = block.visible(self._window)
        seen = (mx.concatenate([whole[span.start : span.stop] for span in spans]) for whole in self.memory)
        return [queries[block.rows], *seen]

    def _add(self, block: Block, gradients: Sequence[mx.array]) -> None:
        start, gradients = 0, [mx.contiguous(part) for part in gradients]  # a transposed part is slow to add
        for span in block.visible(self._window):
            self.gradients = [
                whole.at[span.start : span.stop].add(part[start : start + len(span)])
                for whole, part in zip(self.gradients, gradients, strict=True)
            ]
            start += len(span)

    def _attend_each(self, sequences: int, *inputs: mx.array) -> mx.array:
        """Several sequences go through one call, as more heads."""
        if sequences == 1:
            return self._attend(*inputs)
        mixed = self._attend(*(mx.unflatten(x, 0, (sequences, -1)).swapaxes(0, 1).flatten(1, 2) for x in inputs))
        return mx.unflatten(mixed, 1, (sequences, -1)).swapaxes(0, 1).flatten(0, 1)

    def _attend(self, queries: mx.array, keys: mx.array, values: mx.array) -> mx.array:
        if not _goes_to_cudnn(queries):
            return causal_attention(queries, keys, values, self._scale, self._window)
        # cuDNN builds a plan for each shape, and its backward pass takes multiples of 128 queries. Keys added at the
        # end are seen only by the queries added there, and queries added in front change nothing.
        unit = min(bucket_unit(len(keys), 4), 2 * bucket_unit(len(queries), 1))
        after = -len(keys) % unit
        before = round_up(len(queries) + after, unit) - len(queries) - after
        keys, values = _pad(keys, 0, after), _pad(values, 0, after)
        mixed = causal_attention(_pad(queries, before, after), keys, values, self._scale, self._window)
        return mixed[before : before + len(queries)]

    def _bound_memory(self, inputs: Sequence[mx.array], results: object) -> None:
        self._pending += 0 if _goes_to_cudnn(inputs[0]) else len(inputs[0]) * len(inputs[1])
        if self._pending > PENDING_SCORES:
            mx.eval(results)
            self._pending = 0


def best_block_size(plan: Plan) -> int:
    """Unless the user has set one. A CPU computes the scores above a block's diagonal too, and cuDNN stores none."""
    if plan.config.block_size or device.KIND == "metal":
        return plan.block_size
    if device.KIND == "cpu":
        return min(plan.block_size, 64)
    fused = plan.config.dtype != "float32" and all(layer.head_size <= 128 for layer in plan.architecture.layers)
    return plan.chunk_size if fused else plan.block_size


def _stacked(blocks: Sequence[Block], queries: mx.array) -> list[Block]:
    return stacked(blocks, math.inf if _goes_to_cudnn(queries) else PENDING_SCORES)


def _goes_to_cudnn(queries: mx.array) -> bool:
    return device.KIND == "cuda" and queries.dtype != mx.float32 and queries.shape[-1] <= 128


def _pad(rows: mx.array, before: int, after: int) -> mx.array:
    return mx.pad(rows, ((before, after), (0, 0), (0, 0))) if before or after else rows
