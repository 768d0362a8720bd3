"""A piece of a step's tree as the fast path reads it: padded arrays for the stages, and blocks for the mixers."""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from workbench.data.packing import Pack
from workbench.data.pieces import Piece


@dataclass(frozen=True)
class Block:
    """Consecutive nodes of one segment, or after `stack_roots`, of several segments that each start a sequence."""

    nodes: range
    ancestors: tuple[range, ...]  # the piece's nodes that lead to the first one, from the root down
    sequences: int = 1

    @property
    def rows(self) -> slice:
        return slice(self.nodes.start, self.nodes.stop)

    @property
    def parent(self) -> int:
        """The node before the first one, or -1 at a root of the piece."""
        return self.ancestors[-1][-1] if self.ancestors else -1

    def part(self, start: int, stop: int) -> "Block":
        if start == self.nodes.start:
            return Block(range(start, stop), self.ancestors)
        return Block(range(start, stop), (*self.ancestors, range(self.nodes.start, start)))

    def split(self, size: int) -> list["Block"]:
        return [self.part(start, min(start + size, self.nodes.stop)) for start in self.nodes[::size]]


class Layout:
    """With `pad`, arrays get one of a few lengths, since a compiled stage is traced again for each."""

    def __init__(self, piece: Pack, chunk_size: int, pad: bool) -> None:
        def padded(numbers: np.ndarray) -> mx.array:
            count = numbers.shape[-1]
            size = min(bucket(count), round_up(count, chunk_size)) if pad else count
            return mx.array(np.pad(numbers.astype(np.int32), [(0, 0)] * (numbers.ndim - 1) + [(0, size - count)]))

        self.nodes = range(len(piece.tokens))
        self.depth = piece.depth  # every token also sees this many ancestors from earlier pieces
        spine = piece.spine if isinstance(piece, Piece) else np.arange(0)  # the nodes that later pieces see
        self.spine, self.tip = mx.array(spine.astype(np.int32)), int(spine[-1]) if len(spine) else None
        self.longest = piece.longest if isinstance(piece, Piece) else int(piece.positions.max()) + 1
        self.tokens = padded(piece.tokens)
        axes = piece.packed_images.axes if piece.packed_images else None
        self.positions = padded(piece.positions if axes is None else axes)  # (tokens,) or (3, tokens)
        self.blocks = [_segment_block(piece, segment) for segment in range(len(piece.parents))]

        # Only the head reads the last layer's output, so that layer runs on the nodes that have a target.
        wanted, target_rows = np.unique(piece.target_nodes, return_inverse=True)
        self.wanted = padded(wanted)
        self.wanted_blocks = _parts_holding(self.blocks, wanted)
        self.target_rows = mx.array(target_rows.astype(np.int32))  # each target's place in `wanted`


def stack_roots(blocks: Sequence[Block], most_scores: int) -> list[Block]:
    """Join neighbours of one length that have no ancestors, which spares a GPU most of its launches."""
    joined = list(blocks[:1])
    for block in blocks[1:]:
        last, size = joined[-1], len(block.nodes)
        are_roots = not (last.ancestors or block.ancestors) and last.nodes.stop == block.nodes.start
        if are_roots and len(last.nodes) == last.sequences * size and (last.sequences + 1) * size**2 <= most_scores:
            joined[-1] = Block(range(last.nodes.start, block.nodes.stop), (), last.sequences + 1)
        else:
            joined.append(block)
    return joined


def assemble(blocks: Sequence[Block], parts: Sequence[mx.array], length: int) -> mx.array:
    """An array of `length` rows from one part for each block, with zeros elsewhere."""
    row_shape, dtype = parts[0].shape[1:], parts[0].dtype
    pieces, filled = [], 0
    for block, part in zip(blocks, parts, strict=True):
        pieces += [mx.zeros((block.nodes.start - filled, *row_shape), dtype), part]
        filled = block.nodes.stop
    pieces.append(mx.zeros((length - filled, *row_shape), dtype))
    return mx.concatenate([piece for piece in pieces if len(piece)])


def pad_rows(rows: mx.array, before: int, after: int) -> mx.array:
    if not (before or after):
        return rows
    return mx.pad(rows, [(before, after)] + [(0, 0)] * (rows.ndim - 1))


def bucket(count: int) -> int:
    """The count, rounded up to a multiple of 128 and by at most an eighth."""
    return round_up(max(count, 1), bucket_unit(count, 8))


def bucket_unit(count: int, steps: int) -> int:
    """The spacing of `steps` sizes between the two powers of two around `count`."""
    return max(128, (1 << (count - 1).bit_length()) // (2 * steps))


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def _segment_block(piece: Pack, segment: int) -> Block:
    *ancestors, nodes = (range(*piece.bounds[index : index + 2].tolist()) for index in piece.path(segment))
    return Block(nodes, tuple(ancestors))


def _parts_holding(blocks: list[Block], nodes: np.ndarray) -> list[Block]:
    """Of each block, the part from the first to the last of these sorted nodes that it holds."""
    parts = []
    for block in blocks:
        first, last = np.searchsorted(nodes, [block.nodes.start, block.nodes.stop])
        if first < last:
            parts.append(block.part(int(nodes[first]), int(nodes[last - 1]) + 1))
    return parts
