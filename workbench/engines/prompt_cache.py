"""What the model has computed for earlier prompts and replies, kept for any later prompt that starts the same way.

It is a prefix tree, so each distinct token is stored once, and a short side request displaces nothing. Attention's keys
and values belong to single tokens and can be cut anywhere. The state of a recurrent or sliding layer belongs to a whole
prefix, so a model with such layers can go on only from a node that has a snapshot of it.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from workbench.data.packing import common_prefix

# The engine's arrays, each with the tokens on its last axis but one.
KeysAndValues = list[Any]
_NODE_TOKENS = 1024  # at most, so that splitting a node copies little and evicting one loses little


class Snapshot(NamedTuple):
    state: Any
    nbytes: int


class Prefix(NamedTuple):
    """The start of a prompt that need not be computed again."""

    length: int
    pieces: list[KeysAndValues]  # to be joined; the last may reach past `length`
    state: Any  # the snapshot's, where the model needs one
    matched: int  # tokens that the tree knows, which is more than `length` where no snapshot stands there


@dataclass(eq=False)
class _Node:
    tokens: np.ndarray
    arrays: KeysAndValues
    parent: "_Node | None" = None
    children: dict[int, "_Node"] = field(default_factory=dict)  # by their first token
    snapshot: Snapshot | None = None  # after the last token
    last_used: int = 0  # of a leaf; of any other node, when its snapshot was


class PromptCache:
    """`copy(arrays, start, stop)` gives those tokens' keys and values in memory of their own. A `variant` names the
    weights and positions under which tokens were computed: each has its own tree, and all share the budget."""

    def __init__(self, budget: int, copy: Callable[[KeysAndValues, int, int], KeysAndValues]) -> None:
        self.budget, self._copy = budget, copy
        self.nbytes = 0
        self._roots: dict[Hashable, _Node] = {}
        self._clock = itertools.count(1)

    def clear(self) -> None:
        for node in list(self._nodes()):
            node.children = {}  # parents and children refer to each other, which would keep the memory for a while
        self._roots, self.nbytes = {}, 0

    def find(self, variant: Hashable, tokens: np.ndarray, needs_snapshot: bool) -> Prefix:
        """The longest start of these tokens from which the model can go on."""
        path, matched = self._walk(variant, tokens)
        length = matched
        if needs_snapshot:
            length = sum(len(node.tokens) for node in path)
            while path and (length > matched or not path[-1].snapshot):
                length -= len(path.pop().tokens)
        if not path:
            return Prefix(0, [], None, matched)
        path[-1].last_used = next(self._clock)
        snapshot = path[-1].snapshot
        return Prefix(length, [node.arrays for node in path], snapshot.state if snapshot else None, matched)

    def add(
        self,
        variant: Hashable,
        tokens: np.ndarray,
        export: Callable[[int, int], KeysAndValues],
        snapshot: Snapshot | None,
    ) -> None:
        """Keep these tokens. `export(start, stop)` is asked only for those that are new."""
        if not len(tokens):
            return
        path, matched = self._walk(variant, tokens)
        node = path[-1] if path else self._roots[variant]
        beyond = sum(len(passed.tokens) for passed in path) - matched
        if beyond and (snapshot or matched < len(tokens)):
            node = self._split(node, len(node.tokens) - beyond)
        for start in range(matched, len(tokens), _NODE_TOKENS):
            stop = min(start + _NODE_TOKENS, len(tokens))
            child = _Node(tokens[start:stop].copy(), export(start, stop), node)
            node.children[int(tokens[start])] = child
            self.nbytes += _size(child.arrays)
            node = child
        if snapshot and not node.snapshot:
            node.snapshot = snapshot
            self.nbytes += snapshot.nbytes
        node.last_used = next(self._clock)
        while self.nbytes > self.budget:
            self._evict_oldest()

    def _walk(self, variant: Hashable, tokens: np.ndarray) -> tuple[list[_Node], int]:
        """The nodes along the tokens, of which the last may match only in part, and how many tokens match."""
        node = self._roots.setdefault(variant, _Node(tokens[:0], []))
        path, matched = [], 0
        while matched < len(tokens) and (child := node.children.get(int(tokens[matched]))):
            shared = common_prefix(child.tokens, tokens[matched:])
            path.append(node := child)
            matched += shared
            if shared < len(child.tokens):
                break
        return path, matched

    def _split(self, node: _Node, length: int) -> _Node:
        """Put a new parent above the node, with its first tokens."""
        assert node.parent
        head = _Node(node.tokens[:length], self._copy(node.arrays, 0, length), node.parent)
        node.parent.children[int(node.tokens[0])] = head
        node.arrays = self._copy(node.arrays, length, len(node.tokens))
        node.tokens, node.parent = node.tokens[length:], head
        head.children[int(node.tokens[0])] = node
        return head

    def _evict_oldest(self) -> None:
        """Drop the leaf or the snapshot that was used longest ago."""
        candidates = (node for node in self._nodes() if node.parent and (node.snapshot or not node.children))
        node = min(candidates, key=lambda candidate: candidate.last_used)
        if node.snapshot:
            self.nbytes -= node.snapshot.nbytes
            node.snapshot = None
        if node.parent and not node.children:
            del node.parent.children[int(node.tokens[0])]
            node.parent.last_used = max(node.parent.last_used, node.last_used)
            self.nbytes -= _size(node.arrays)

    def _nodes(self) -> Iterator[_Node]:
        waiting = list(self._roots.values())
        while waiting:
            yield (node := waiting.pop())
            waiting += node.children.values()


def _size(arrays: KeysAndValues) -> int:
    return sum(array.nbytes for array in arrays)
