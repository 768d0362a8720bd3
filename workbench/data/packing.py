"""Lay a step's sequences out as prefix trees, so that each distinct token is computed once.

system ─┬─ user A ── reply A         tokens     S S S a a A A b b B B C C
        └─ user B ─┬─ reply B        positions  0 1 2 3 4 5 6 3 4 5 6 5 6
                   └─ reply C        segments   0 0 0 1 1 1 1 2 2 3 3 4 4    parents: -1, 0, 0, 2, 2
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from workbench.data.examples import Example, ImageInput, TokenSequence

# Sharing fewer tokens than this costs more in kernel launches than it saves.
LEAST_SHARED = 16


@dataclass(frozen=True, eq=False)
class PackedImages:
    """The images in a run of tokens."""

    images: tuple[ImageInput, ...]  # the distinct ones
    rows: np.ndarray  # each token's row in their features laid end to end, or -1
    axes: np.ndarray | None  # (3, tokens), where the model's positions have axes

    @classmethod
    def of(cls, sequences: Sequence[TokenSequence], nodes: Sequence[np.ndarray], size: int) -> "PackedImages | None":
        """`nodes` says where in the run each sequence's tokens are: -1 for one that is not, and none for its tail."""
        if not any(sequence.images for sequence in sequences):
            return None
        # The last place takes what is not in the run.
        rows, axes, starts, count = np.full(size + 1, -1), np.zeros((3, size + 1), np.int32), {}, 0
        for sequence, given in zip(sequences, nodes, strict=True):
            path = np.pad(given, (0, len(sequence) - len(given)), constant_values=-1)
            axes[:, path] = sequence.axes()
            for image, places in sequence.placed():
                if path[places].max() >= 0:
                    if image not in starts:
                        starts[image], count = count, count + image.count
                    rows[path[places]] = starts[image] + np.arange(image.count)
        has_axes = any(image.columns for sequence in sequences for image in sequence.images)
        return cls(tuple(starts), rows[:size], axes[:, :size] if has_axes else None)

    def at(self, nodes: np.ndarray) -> "PackedImages | None":
        """Of these tokens alone. An image is kept whole if any of them is its."""
        rows, counts = self.rows[nodes], np.array([image.count for image in self.images], np.int64)
        owners = np.searchsorted(np.cumsum(counts), rows[rows >= 0], "right")
        used = np.isin(np.arange(len(counts)), owners)
        if self.axes is None and not used.any():
            return None
        rows[rows >= 0] -= np.cumsum(np.where(used, 0, counts))[owners]
        axes = None if self.axes is None else self.axes[:, nodes]
        return PackedImages(tuple(itertools.compress(self.images, used)), rows, axes)

    @classmethod
    def in_prompts(cls, prompts: Sequence[TokenSequence], known: int = 0) -> "PackedImages | None":
        """The prompts as rows that end together, one after another, without their first `known` tokens."""
        width = max(map(len, prompts)) - known
        ends = range(width, width * len(prompts) + 1, width)
        nodes = [
            np.r_[np.full(known, -1), end - len(prompt) + known : end]
            for prompt, end in zip(prompts, ends, strict=True)
        ]
        return cls.of(prompts, nodes, width * len(prompts))


@dataclass(frozen=True, eq=False)
class Pack:
    """Examples as one tree of tokens. A token attends to its own segment up to itself, and to its ancestors.

    Segments are in depth-first order, so a segment's descendants follow it without a gap. A target is a distinct pair
    of a node (an index into `tokens`) and the token predicted there; targets are sorted by node.
    """

    examples: tuple[Example, ...]
    tokens: np.ndarray
    positions: np.ndarray
    bounds: np.ndarray  # segment s is tokens[bounds[s] : bounds[s + 1]]
    parents: np.ndarray  # -1 for a root
    target_nodes: np.ndarray
    target_tokens: np.ndarray
    sequence_targets: tuple[np.ndarray, ...]  # for each of `sequences`, the target of each of its trained tokens
    packed_images: PackedImages | None = None

    @property
    def sequences(self) -> list[TokenSequence]:
        return [sequence for example in self.examples for sequence in example.sequences]

    @property
    def depth(self) -> int:
        """How many ancestors its roots have outside it: none, unless it is a piece of a larger pack."""
        return int(self.positions[0]) if len(self.positions) else 0

    def path(self, segment: int) -> list[int]:
        """The segment's ancestors from the root down, then itself."""
        path = [segment]
        while self.parents[path[-1]] >= 0:
            path.append(int(self.parents[path[-1]]))
        return path[::-1]

    def spread(self, values: np.ndarray) -> list[np.ndarray]:
        """From one value for each target, an array for each sequence with one value for each trained token."""
        return [values[targets] for targets in self.sequence_targets]

    def collect(self, weights: Sequence[np.ndarray | float]) -> np.ndarray:
        """The reverse of `spread`: a target that several sequences share gets the sum of their weights."""
        total = np.zeros(len(self.target_nodes), np.float32)
        for targets, weight in zip(self.sequence_targets, weights, strict=True):
            total[targets] += weight
        return total


def make_packs(examples: Sequence[Example], budget: int, share: bool = True, whole: bool = True) -> list[Pack]:
    """Cut a step into packs of at most `budget` computed tokens, keeping neighbours in the tree together.

    An example above the budget gets a pack of its own. Unless `whole`, its sequences may go to different packs,
    each as an example with the same `row`.
    """
    if not whole:
        examples = [Example((sequence,), example.row) for example in examples for sequence in example.sequences]
    groups: list[list[Example]] = []
    before: list[np.ndarray] = []
    size = 0
    for example in sorted(examples, key=lambda example: _order(_inputs(example.sequences[0]))):
        inputs = [_inputs(sequence) for sequence in example.sequences]
        added = _new_tokens(inputs, before, share)
        if not groups or size + added > budget:
            groups.append([])
            size, added = 0, _new_tokens(inputs, [], share)
        groups[-1].append(example)
        size, before = size + added, inputs
    return [make_pack(group, share) for group in groups]


def make_pack(examples: Sequence[Example], share: bool = True) -> Pack:
    sequences = [sequence for example in examples for sequence in example.sequences]
    nodes = _place([_inputs(sequence) for sequence in sequences], share)
    size = max((int(path[-1]) + 1 for path in nodes if len(path)), default=0)

    tokens, positions, previous = np.zeros(size, np.int32), np.zeros(size, np.int32), np.full(size, -1)
    for path, sequence in zip(nodes, sequences, strict=True):
        tokens[path], positions[path], previous[path[1:]] = (
            sequence.tokens[: len(path)],
            np.arange(len(path)),
            path[:-1],
        )

    # A segment starts at a root, at a branch, and after the node that a branch leaves from.
    branches = np.flatnonzero((previous != np.arange(size) - 1) | (positions == 0))
    starts = np.union1d(branches, previous[branches] + 1)
    parents = np.searchsorted(starts, previous[starts], side="right") - 1

    keys = []
    for sequence, path in zip(sequences, nodes, strict=True):
        trained = np.flatnonzero(sequence.trained)
        keys.append(path[trained - 1] << 32 | sequence.tokens[trained])
    targets = np.unique(np.concatenate(keys))
    return Pack(
        examples=tuple(examples),
        tokens=tokens,
        positions=positions,
        bounds=np.append(starts, size),
        parents=parents,
        target_nodes=targets >> 32,
        target_tokens=targets & 0xFFFFFFFF,
        sequence_targets=tuple(np.searchsorted(targets, key) for key in keys),
        packed_images=PackedImages.of(sequences, nodes, size),
    )


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    different = np.flatnonzero(first[:length] != second[:length])
    return int(different[0]) if len(different) else length


def _inputs(sequence: TokenSequence) -> np.ndarray:
    """The identities of the tokens that must be computed: those before the last trained one."""
    trained = np.flatnonzero(sequence.trained)
    return sequence.identities[: trained[-1] if len(trained) else 0]


def _order(tokens: np.ndarray) -> bytes:
    return tokens.astype(">i8").tobytes()


def _place(inputs: list[np.ndarray], share: bool) -> list[np.ndarray]:
    """Each sequence's nodes. In sorted order, a sequence shares the most with the one just before it."""
    nodes = [np.zeros(0, np.int64)] * len(inputs)
    size, last, last_shared = 0, -1, 0
    for index in sorted(range(len(inputs)), key=lambda index: _order(inputs[index])):
        shared = common_prefix(inputs[last], inputs[index]) if share and last >= 0 else 0
        if shared < LEAST_SHARED:
            shared = 0
        elif 0 < shared - last_shared < LEAST_SHARED and shared < len(inputs[index]):
            shared = last_shared  # leave from the same branch point, rather than make a tiny segment
        new = len(inputs[index]) - shared
        nodes[index] = np.concatenate([nodes[last][:shared], np.arange(size, size + new)])
        size, last, last_shared = size + new, index, shared
    return nodes


def _new_tokens(added: list[np.ndarray], before: list[np.ndarray], share: bool) -> int:
    """At most how many tokens the sequences add to a tree that holds those `before`."""
    if not share:
        return sum(map(len, added))
    total, known = 0, list(before)
    for tokens in added:
        shared = max((common_prefix(other, tokens) for other in known), default=0)
        total += min(len(tokens), len(tokens) - shared + LEAST_SHARED)
        known.append(tokens)
    return total
