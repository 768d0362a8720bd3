"""Cut a pack's tree into pieces that fit in memory, to be visited depth first.

    trunk ─┬─ A      forward(trunk)     keeps only its keys and values
           ├─ B      backward(A, B)     reads those, and adds up their gradients
           └─ C      backward(C)
                     backward(trunk)    runs it again, with the gradients that A, B and C left

All roots of a piece hang from one node of the tree, so all its tokens see the same ancestors outside it: those at the
positions before its `depth`. An engine can therefore keep the ancestors on a stack that is indexed by position.
"""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from workbench.data.packing import Pack


@dataclass(frozen=True, eq=False, kw_only=True)
class Piece(Pack):
    """A part of a pack, with nodes and segments numbered afresh. It has at least one target, and no examples."""

    spine: np.ndarray  # the nodes, from a root down, of the path that later pieces hang from; none in a leaf piece
    longest: int  # tokens on the longest path of the whole pack
    places: np.ndarray = field(repr=False)  # of its targets in the whole pack. Empty if its one target is a dummy

    @property
    def tip(self) -> int | None:
        """The segment with which the spine ends."""
        return int(np.searchsorted(self.bounds, self.spine[-1], "right")) - 1 if len(self.spine) else None

    def without_targets(self) -> "Piece":
        """With a dummy target alone, for a pass that is only after keys and values."""
        dummy, none = np.zeros(1, np.int64), np.zeros(0, np.int64)
        return dataclasses.replace(self, target_nodes=dummy, target_tokens=dummy, places=none)


@dataclass(frozen=True)
class Outline:
    """Where a piece lies in its pack. Cheap to make, so that a planner can compare cuts."""

    nodes: tuple[range, ...]
    depth: int
    spine: tuple[range, ...] = ()

    @functools.cached_property
    def size(self) -> int:
        return sum(map(len, self.nodes))

    @functools.cached_property
    def end(self) -> int:
        """The depth of the pieces that hang from it."""
        return self.depth + sum(map(len, self.spine))


class Visit(NamedTuple):
    outline: Outline
    backward: bool  # forward and backward; else forward alone


class Tree:
    """The shape of a pack: `bounds` and `parents` as `Pack` has them."""

    def __init__(self, bounds: Sequence[int], parents: Sequence[int]) -> None:
        self.starts, self.stops, self.size = list(bounds[:-1]), list(bounds[1:]), bounds[-1]
        self.children: dict[int, list[int]] = {segment: [] for segment in range(-1, len(parents))}
        reach = {-1: 0}
        for segment, parent in enumerate(parents):
            self.children[parent].append(segment)
            reach[segment] = reach[parent] + self.stops[segment] - self.starts[segment]
        self.longest = max(reach.values())
        self.ends = list(self.stops)  # where each segment's descendants end
        for segment in reversed(range(len(parents))):
            if self.children[segment]:
                self.ends[segment] = self.ends[self.children[segment][-1]]

    @classmethod
    def of(cls, pack: Pack) -> "Tree":
        return cls(pack.bounds.tolist(), pack.parents.tolist())

    def cut(self, size: int) -> list[Outline]:
        """Pieces of at most `size` tokens, each before those that hang from it. Every node is in exactly one."""
        outlines: list[Outline] = []
        too_large: list[tuple[int, int]] = []  # segments whose subtrees are still to be cut, with their depths

        def hang(segments: list[int], depth: int) -> None:
            small = [self._subtree(segment) for segment in segments if len(self._subtree(segment)) <= size]
            outlines.extend(Outline(group, depth) for group in _groups(small, size))
            too_large.extend((segment, depth) for segment in segments[::-1] if len(self._subtree(segment)) > size)

        hang(self.children[-1], 0)
        while too_large:
            segment, depth = too_large.pop()
            start, stop = self.starts[segment], self.stops[segment]
            # The short block goes first, since a sequence's last block alone is spared a second forward pass.
            while stop - start > size:
                block = range(start, start + ((stop - start) % size or size))
                outlines.append(Outline((block,), depth, (block,)))
                start, depth = block.stop, depth + len(block)
            if self.children[segment]:
                trunk, children = self._trunk(segment, range(start, stop), depth, size)
                outlines.append(trunk)
                hang(children, trunk.end)
            else:
                outlines.append(Outline((range(start, stop),), depth))
        return outlines

    def _subtree(self, segment: int) -> range:
        return range(self.starts[segment], self.ends[segment])

    def _trunk(self, tip: int, first: range, depth: int, size: int) -> tuple[Outline, list[int]]:
        """A piece that follows the largest child down, and takes short side branches along. Without that, a log whose
        every reply is a side branch would fall into as many tiny pieces. Also returns the children that are left."""
        nodes, spine, children = [first], [first], self.children[tip]
        while children:
            *others, largest = sorted(children, key=lambda child: len(self._subtree(child)))
            sides, onward = list(map(self._subtree, others)), range(self.starts[largest], self.stops[largest])
            room = size - sum(map(len, nodes + sides))
            if room < 0 or len(self._subtree(largest)) <= size or sum(map(len, sides)) > size // 4:
                break
            nodes, children = nodes + sides, [largest]
            if len(onward) > room:
                break
            nodes, spine, children = [*nodes, onward], [*spine, onward], self.children[largest]
        return Outline(tuple(nodes), depth, tuple(spine)), children


def visits(outlines: Sequence[Outline], joined_size: int) -> list[Visit]:
    """The order of training. A trunk goes backward together with its last leaf piece, if the two have no more than
    `joined_size` tokens: a short trunk would otherwise cost a whole pass."""
    order: list[Visit] = []
    waiting: list[Outline] = []  # the trunks that have gone forward, from the root down

    def close_below(depth: int) -> None:
        while waiting and waiting[-1].end > depth:
            trunk, last = waiting.pop(), order[-1].outline
            if not last.spine and trunk.size + last.size <= joined_size:
                trunk = Outline(trunk.nodes + order.pop().outline.nodes, trunk.depth, trunk.spine)
            order.append(Visit(trunk, backward=True))

    for outline in outlines:
        close_below(outline.depth)
        order.append(Visit(outline, backward=not outline.spine))
        if outline.spine:
            waiting.append(outline)
    close_below(0)
    return order


def parts_an_example(pack: Pack, outlines: Sequence[Outline]) -> bool:
    """Whether some example's sequences end in different pieces, so that one goes backward before another is scored."""
    piece_of = np.zeros(len(pack.tokens), np.int32)
    for index, outline in enumerate(outlines):
        for nodes in outline.nodes:
            piece_of[nodes.start : nodes.stop] = index
    sequence_targets = iter(pack.sequence_targets)
    for example in pack.examples:
        targets = [next(sequence_targets) for _ in example.sequences]
        if len({piece_of[pack.target_nodes[places[-1]]] for places in targets if len(places)}) > 1:
            return True
    return False


def make_piece(pack: Pack, outline: Outline) -> Piece:
    nodes = np.sort(_numbers(outline.nodes))
    segments, starts = np.unique(np.searchsorted(pack.bounds, nodes, "right") - 1, return_index=True)
    parents = pack.parents[segments]
    places = np.flatnonzero(np.isin(pack.target_nodes, nodes))
    piece = Piece(
        examples=(),
        tokens=pack.tokens[nodes],
        positions=pack.positions[nodes],
        bounds=np.append(starts, len(nodes)),
        parents=np.where(np.isin(parents, segments), np.searchsorted(segments, parents), -1),
        target_nodes=np.searchsorted(nodes, pack.target_nodes[places]),
        target_tokens=pack.target_tokens[places],
        sequence_targets=(),
        packed_images=pack.packed_images and pack.packed_images.at(nodes),
        spine=np.searchsorted(nodes, _numbers(outline.spine)),
        longest=int(pack.positions.max()) + 1,
        places=places,
    )
    return piece if len(places) else piece.without_targets()


def _numbers(ranges: Sequence[range]) -> np.ndarray:
    return np.concatenate([np.arange(0), *(np.arange(nodes.start, nodes.stop) for nodes in ranges)])


def _groups(subtrees: list[range], size: int) -> list[tuple[range, ...]]:
    """Neighbours together, up to `size` tokens."""
    groups: list[list[range]] = []
    filled = size
    for subtree in subtrees:
        if filled + len(subtree) > size:
            groups.append([])
            filled = 0
        groups[-1].append(subtree)
        filled += len(subtree)
    return [tuple(group) for group in groups]
