"""Cuts a pack into chunks for the token-wise stages, and those into blocks for attention."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import mlx.core as mx
import numpy as np

from workbench.data.packing import Pack


@dataclass(frozen=True)
class Block:
    """Consecutive nodes of one segment, or once `stacked`, of several that start a sequence."""

    nodes: range
    rows: slice  # where they are in their chunk
    ancestors: tuple[range, ...]  # the nodes that lead to the first one, from the root down
    sequences: int = 1

    @property
    def previous(self) -> int:
        return self.ancestors[-1][-1] if self.ancestors else -1

    def visible(self, window: int | None) -> list[range]:
        """The nodes that any of its tokens attends to, in order."""
        spans, room = [self.nodes], window - 1 if window else self.nodes.start
        for span in reversed(self.ancestors):
            if room <= 0:
                break
            span, room = span[-room:], room - len(span)
            spans[:1] = [range(span.start, spans[0].stop)] if span.stop == spans[0].start else [span, spans[0]]
        return spans

    def part(self, start: int, stop: int) -> "Block":
        shift = self.rows.start - self.nodes.start
        before = (range(self.nodes.start, start),) if start > self.nodes.start else ()
        return Block(range(start, stop), slice(start + shift, stop + shift), self.ancestors + before)


@dataclass(frozen=True)
class Chunk:
    nodes: range
    tokens: mx.array  # padded, as are `positions` and `wanted`
    positions: mx.array  # or with images, their axes
    blocks: list[Block]
    wanted: mx.array  # the rows that have a target
    wanted_blocks: list[Block]  # the parts of the blocks that hold those


def cut(pack: Pack, chunk_size: int, block_size: int, pad: bool) -> tuple[list[Chunk], np.ndarray]:
    """The chunks, and for each target its place among all chunks' `wanted` rows."""
    wanted_nodes, target_rows = np.unique(pack.target_nodes, return_inverse=True)
    places, placed, chunks = np.zeros(len(wanted_nodes), np.int32), 0, []
    axes = pack.packed_images.axes if pack.packed_images and pack.packed_images.axes is not None else pack.positions
    for start in range(0, len(pack.tokens), chunk_size):
        stop = min(start + chunk_size, len(pack.tokens))
        blocks = _blocks(pack, start, stop, block_size)
        first, last = np.searchsorted(wanted_nodes, [start, stop])
        own = wanted_nodes[first:last]
        tokens, positions, wanted = (
            _padded(array, min(bucket(array.shape[-1]), chunk_size) if pad else max(array.shape[-1], 1))
            for array in (pack.tokens[start:stop], axes[..., start:stop], own - start)
        )
        places[first:last] = placed + np.arange(len(own))
        placed += len(wanted)
        chunks.append(Chunk(range(start, stop), tokens, positions, blocks, wanted, _holding(blocks, own)))
    return chunks, places[target_rows]


def stacked(blocks: Sequence[Block], most_scores: float) -> list[Block]:
    """Neighbours of one length that have no ancestors become one block, which spares a GPU most of its launches."""
    joined: list[Block] = []
    for block in blocks:
        last, size = joined[-1] if joined else block, len(block.nodes)
        roots = not (last.ancestors or block.ancestors) and last.nodes.stop == block.nodes.start
        if roots and len(last.nodes) == last.sequences * size and (last.sequences + 1) * size**2 <= most_scores:
            nodes, rows = range(last.nodes.start, block.nodes.stop), slice(last.rows.start, block.rows.stop)
            joined[-1] = Block(nodes, rows, (), last.sequences + 1)
        else:
            joined.append(block)
    return joined


def bucket(count: int) -> int:
    """The count, rounded up to a multiple of 128 and to one of eight sizes in each doubling."""
    return round_up(max(count, 1), bucket_unit(count, 8))


def bucket_unit(count: int, steps: int) -> int:
    return max(128, (1 << (count - 1).bit_length()) // (2 * steps))


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def assemble(blocks: Sequence[Block], parts: Sequence[mx.array], shape: Sequence[int], dtype: mx.Dtype) -> mx.array:
    """A chunk's array from one part for each block, with zeros elsewhere."""
    pieces, filled = [], 0
    for block, part in zip(blocks, parts, strict=True):
        pieces += [mx.zeros((block.rows.start - filled, *shape[1:]), dtype), part]
        filled = block.rows.stop
    pieces.append(mx.zeros((shape[0] - filled, *shape[1:]), dtype))
    return mx.concatenate([piece for piece in pieces if len(piece)])


def _padded(numbers: np.ndarray, size: int) -> mx.array:
    return mx.array(np.pad(numbers.astype(np.int32), [(0, 0)] * (numbers.ndim - 1) + [(0, size - numbers.shape[-1])]))


def _blocks(pack: Pack, start: int, stop: int, size: int) -> list[Block]:
    blocks = []
    for segment in range(np.searchsorted(pack.bounds, start, "right") - 1, np.searchsorted(pack.bounds, stop)):
        *ancestors, nodes = (range(*pack.bounds[one : one + 2].tolist()) for one in pack.path(segment))
        whole = Block(nodes, slice(nodes.start - start, nodes.stop - start), tuple(ancestors))
        first, last = max(nodes.start, start), min(nodes.stop, stop)
        blocks += [whole.part(*bounds) for bounds in pairwise([*range(first, last, size), last])]
    return blocks


def _holding(blocks: list[Block], nodes: np.ndarray) -> list[Block]:
    inside = (nodes[(nodes >= block.nodes.start) & (nodes < block.nodes.stop)] for block in blocks)
    return [block.part(int(own[0]), int(own[-1]) + 1) for block, own in zip(blocks, inside, strict=True) if len(own)]
