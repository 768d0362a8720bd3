"""Attention over a prefix tree: each block of queries against its ancestors and itself.

A block goes to MLX's fused kernel where the device has one for it, and to `tiled_attention` otherwise. Queries, keys
and values are (tokens, heads, size) throughout.
"""

import functools
from collections.abc import Iterator, Sequence

import mlx.core as mx

from workbench.engines.memory import Plan
from workbench.engines.mlx import device
from workbench.engines.mlx.fast.layout import Block, Layout, assemble, bucket_unit, pad_rows, round_up, stack_roots
from workbench.engines.mlx.fast.tiled_attention import Scoring, Tile, TiledBackward, TiledForward

# Queries in one call of the fused kernel. macOS ends a command buffer that runs for too long.
FUSED_BLOCK = {"metal": 2048, "cuda": 16384}
# Scores of a head that may wait to be evaluated. The fused kernel stores none, so there this only bounds time and the
# copies of keys.
PENDING_FUSED = {"metal": 1 << 25, "cuda": 1 << 27}
PENDING_TILED = 1 << 20
KEY_TILE = 2048
# Metal hands so few queries to its kernel for decoding, which has no backward pass.
METAL_DECODING_QUERIES = 8


class TreeAttention:
    """One layer's attention over the pieces of one pack, which come depth first.

    Between pieces it holds the keys and values of the path down to the current piece, by position, and the gradients
    that the pieces below have gathered for them.
    """

    def __init__(self, scoring: Scoring, window: int | None, plan: Plan, pace: device.Pacer, fused: bool) -> None:
        """Without `fused`, every block is tiled."""
        self._scoring, self._window, self._pace = scoring, window, pace
        self._may_fuse = fused and not scoring.softcap and scoring.sinks is None
        self._block_size, self._tile_size = plan.config.block_size, plan.block_size
        if device.KIND == "cpu" and not plan.config.block_size:
            self._tile_size = 64  # the scores above a tile's diagonal are computed too, so small tiles waste less
        self.stored: list[mx.array] = []  # keys and values: (positions, key heads, size)
        self.gradients: list[mx.array] = []  # theirs, in the model's dtype; rows that are missing are zero

    def forward(
        self, layout: Layout, blocks: Sequence[Block], inputs: Sequence[mx.array]
    ) -> tuple[mx.array, list[mx.array | None]]:
        """The blocks' outputs with zeros elsewhere, and for `backward` each tiled block's logsumexp."""
        queries, *keys_values = inputs
        path = _Path(layout.depth, self.stored, keys_values)
        blocks, outputs, saved = self._cut(layout, blocks, inputs), [], list[mx.array | None]()
        for block in blocks:
            spans = self._visible(layout, block)
            if self._is_fused(block, spans, inputs):
                outputs.append(self._fused(block.sequences, queries[block.rows], *path.take(spans)))
                saved.append(None)
                self._pace.after(_fused_share(block, spans), outputs)
                continue
            attention = TiledForward(queries[block.rows], self._scoring, keys_values[0].shape[1])
            for tile, tile_spans in self._tiles(block, spans):
                attention.add(tile, *path.take(tile_spans))
                self._pace.after(tile.scores / PENDING_TILED, outputs, attention.sums)
            output, logsumexp = attention.result()
            outputs.append(output)
            saved.append(logsumexp)
        return assemble(blocks, outputs, len(queries)), saved

    def store(self, layout: Layout, inputs: Sequence[mx.array], saved: object) -> None:
        """Keep the spine's keys and values for the pieces that hang from it."""
        spine = [rows[layout.spine] for rows in inputs[1:]]
        if layout.depth:
            spine = [mx.concatenate([old[: layout.depth], new]) for old, new in zip(self.stored, spine, strict=True)]
        self.stored = spine

    def backward(
        self,
        layout: Layout,
        blocks: Sequence[Block],
        inputs: Sequence[mx.array],
        output: mx.array,
        saved: Sequence[mx.array | None],
        grad_output: mx.array,
    ) -> list[mx.array]:
        """The gradients of the piece's queries, keys and values. Those of its ancestors are added to `gradients`."""
        queries, *keys_values = inputs
        path, grad_path = _Path(layout.depth, self.stored, keys_values), self._take_gradients(layout, keys_values)
        blocks, grad_queries = self._cut(layout, blocks, inputs), []
        for block, logsumexp in zip(blocks, saved, strict=True):
            spans, rows = self._visible(layout, block), block.rows
            if logsumexp is None:
                attend = functools.partial(self._fused, block.sequences)
                _, (grad_block, *grad_spans) = mx.vjp(attend, [queries[rows], *path.take(spans)], [grad_output[rows]])
                grad_queries.append(grad_block)
                grad_path.add(spans, grad_spans)
                del grad_spans
                self._pace.after(_fused_share(block, spans), grad_queries, grad_path.arrays)
                continue
            attention = TiledBackward(queries[rows], self._scoring, output[rows], logsumexp, grad_output[rows])
            for tile, tile_spans in self._tiles(block, spans):
                grad_path.add(tile_spans, attention.add(tile, *path.take(tile_spans)))
                self._pace.after(tile.scores / PENDING_TILED, grad_queries, attention.sums, grad_path.arrays)
            grad_queries.append(attention.result())
        self.gradients, grad_keys_values = grad_path.arrays
        return [
            assemble(blocks, grad_queries, len(queries)),
            *(grad.astype(queries.dtype) for grad in grad_keys_values),
        ]

    def _take_gradients(self, layout: Layout, keys_values: Sequence[mx.array]) -> "_Path":
        """Where a piece's sums start: what has been gathered for its ancestors, and for its spine."""
        depth, end = layout.depth, layout.depth + len(layout.spine)
        gathered = self.gradients or [mx.zeros((0, *rows.shape[1:]), rows.dtype) for rows in keys_values]
        gathered = [pad_rows(grad, 0, max(0, end - len(grad))) for grad in gathered]
        self.gradients = []  # with no second reference, MLX adds in place
        in_piece = [mx.zeros(rows.shape, mx.float32) for rows in keys_values]
        if depth < end:
            in_piece = [
                zeros.at[layout.spine].add(grad[depth:]) for zeros, grad in zip(in_piece, gathered, strict=True)
            ]
        return _Path(depth, [grad[:depth] for grad in gathered], in_piece)

    def _cut(self, layout: Layout, blocks: Sequence[Block], inputs: Sequence[mx.array]) -> list[Block]:
        """The segments' blocks, cut or joined to the size that suits their kernel."""
        cut = []
        for block in blocks:
            fused = self._is_fused(block, self._visible(layout, block), inputs)
            cut += block.split((self._block_size or FUSED_BLOCK[device.KIND]) if fused else self._tile_size)
        if layout.depth or not all(self._is_fused(block, [block.nodes], inputs) for block in cut):
            return cut
        return stack_roots(cut, PENDING_FUSED[device.KIND])

    def _is_fused(self, block: Block, spans: Sequence[range], inputs: Sequence[mx.array]) -> bool:
        queries, _, values = inputs
        size = queries.shape[-1]
        if device.KIND == "cpu" or not self._may_fuse:
            return False
        if device.KIND == "cuda":  # cuDNN
            return queries.dtype != mx.float32 and size <= 128
        windowed = self._window is not None and sum(map(len, spans)) > self._window * block.sequences
        has_kernel = size in (64, 80, 128) and values.shape[-1] == size and not windowed
        return has_kernel and len(block.nodes) > METAL_DECODING_QUERIES

    def _visible(self, layout: Layout, block: Block) -> list[range]:
        """The rows of a `_Path` that any of the block's tokens attends to, in order."""
        spans = [range(layout.depth)]
        for nodes in (*block.ancestors, block.nodes):
            start, stop = layout.depth + nodes.start, layout.depth + nodes.stop
            if start == spans[-1].stop:
                start = spans.pop().start
            spans.append(range(start, stop))
        total = sum(map(len, spans))
        first = max(0, total - len(block.nodes) - self._window + 1) if self._window else 0
        return _slice_spans(spans, first, total)

    def _tiles(self, block: Block, spans: Sequence[range]) -> Iterator[tuple[Tile, list[range]]]:
        """The visible rows in tiles, the nearest first."""
        total, size = sum(map(len, spans)), max(KEY_TILE, len(block.nodes))
        for stop in range(total, 0, -size):
            start = max(0, stop - size)
            distance = total - len(block.nodes) - start
            yield Tile(len(block.nodes), stop - start, distance, self._window), _slice_spans(spans, start, stop)

    def _fused(self, sequences: int, *inputs: mx.array) -> mx.array:
        """The last query belongs to the last key. Several sequences go through one call, as more heads."""
        if sequences > 1:
            # (sequences · tokens, heads, size) → (tokens, sequences · heads, size), and back
            as_heads = (mx.unflatten(rows, 0, (sequences, -1)).swapaxes(0, 1).flatten(1, 2) for rows in inputs)
            return mx.unflatten(self._fused(1, *as_heads), 1, (sequences, -1)).swapaxes(0, 1).flatten(0, 1)
        queries, keys, values = inputs
        before, after = _cudnn_padding(len(queries), len(keys)) if device.KIND == "cuda" else (0, 0)
        padded = pad_rows(queries, before, after), pad_rows(keys, 0, after), pad_rows(values, 0, after)
        output = mx.fast.scaled_dot_product_attention(
            *(rows.swapaxes(0, 1)[None] for rows in padded),
            scale=self._scoring.scale,
            mask="causal",
            window_size=self._window if self._window and self._window < len(keys) else -1,
        )
        return output.squeeze(0).swapaxes(0, 1)[before : before + len(queries)]


class _Path:
    """Keys and values, or their gradients: `depth` rows of ancestors followed by the piece's rows, without a copy."""

    def __init__(self, depth: int, ancestors: Sequence[mx.array], piece: Sequence[mx.array]) -> None:
        self._depth = depth
        self.arrays = [list(ancestors), list(piece)]

    def take(self, spans: Sequence[range]) -> list[mx.array]:
        parts = [[array[rows] for array in self.arrays[side]] for side, rows in self._locate(spans)]
        return [mx.concatenate(list(column)) for column in zip(*parts, strict=True)]

    def add(self, spans: Sequence[range], addends: Sequence[mx.array]) -> None:
        addends = [mx.contiguous(addend) for addend in addends]  # a transposed one is slow to add
        start = 0
        for side, rows in self._locate(spans):
            stop = start + rows.stop - rows.start
            pairs = zip(self.arrays[side], addends, strict=True)
            self.arrays[side] = [total.at[rows].add(addend[start:stop]) for total, addend in pairs]
            start = stop

    def _locate(self, spans: Sequence[range]) -> Iterator[tuple[int, slice]]:
        for span in spans:
            if span.start < self._depth:
                yield 0, slice(span.start, min(span.stop, self._depth))
            if span.stop > self._depth:
                yield 1, slice(max(span.start - self._depth, 0), span.stop - self._depth)


def _slice_spans(spans: Sequence[range], start: int, stop: int) -> list[range]:
    """`[start:stop]` of the spans laid end to end."""
    parts = []
    for span in spans:
        if part := span[max(start, 0) : max(stop, 0)]:
            parts.append(part)
        start, stop = start - len(span), stop - len(span)
    return parts


def _fused_share(block: Block, spans: Sequence[range]) -> float:
    """A short block counts as a longer one, for the keys that it copies."""
    return max(len(block.nodes) // block.sequences, 1024) * sum(map(len, spans)) / PENDING_FUSED[device.KIND]


def _cudnn_padding(queries: int, keys: int) -> tuple[int, int]:
    """Rows to add before the queries, and after queries and keys.

    cuDNN builds a plan for each shape, and its backward pass takes multiples of 128 queries. Keys added at the end are
    seen only by the queries added there, and queries added in front change nothing. Each added query is scored against
    all the keys, so the unit stays small beside the queries, however many ancestors they have.
    """
    unit = min(bucket_unit(keys, 4), max(256, bucket_unit(queries, 8)))
    after = -keys % unit
    return round_up(queries + after, unit) - queries - after, after
