"""Attention's tiles on CUDA in bf16: cuDNN for long runs of keys, and variable-length flash attention for the rest.

On Hopper, cuDNN's kernels are nearly twice as fast, but it makes a plan for each new shape. So it gets only long
segments and long ancestries, cut or padded to round sizes. Flash attention takes any number of short segments in one
call, each against its gathered ancestors and itself.

A stem is a few keys on the path to a long leaf, such as the system prompt that two logs share. A tile of its own would
leave most of the card idle in the backward pass, which divides its work by keys. So the leaf's tile takes the stem too.
"""

import dataclasses
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from workbench.data.packing import Pack
from workbench.data.pieces import Tree
from workbench.engines.memory import MOST_ANCESTORS_AT_ONCE
from workbench.engines.torch import compat
from workbench.engines.torch.fast.attention import Tile

FLASH_HEAD_SIZES, CUDNN_HEAD_SIZES = range(8, 257, 8), (64, 128, 256)
LEAST_TRUNK, LEAST_LEAF = 2048, 4096  # tokens in a segment with and without descendants, for cuDNN to pay
LEAST_ANCESTORS = 1024  # for cuDNN to take them in a tile of their own
_STEM_SHARE = 0.25  # of the tokens behind it, at most: a stem is copied and padded for each segment
_LEAST_UNIT = 256
# A backward kernel holds each key's gradient once for each query head, so a call gathers only so many.
_MOST_GATHERED, _LEAST_GATHERED = 6, 2**15

Send = Callable[[np.ndarray], Tensor]


@dataclass(frozen=True)
class CudnnTile:
    """Causal from the upper left: the keys' own tokens see those before them, and all later queries see every key.

    The first `stem` keys have no queries here, so zeros stand in for those. A tile of ancestors alone is not causal.
    """

    queries: slice
    keys: range
    key_nodes: Any = None  # as in `FlashTile`
    stem: int = 0

    def on_device(self, send: Send) -> "CudnnTile":
        return self if self.key_nodes is None else dataclasses.replace(self, key_nodes=send(self.key_nodes))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor, Any]:
        k, v = _gathered(self.key_nodes, k, v)
        own, (rows, columns) = slice(self.stem, self.stem + len(q)), self._padded_shape(len(q), len(k))
        inputs = _padded(q, rows, self.stem), _padded(k, columns), _padded(v, columns)
        out, lse, state = compat.cudnn_attention(*inputs, self._causal, scale)
        return out[0].transpose(0, 1)[own], lse[0, :, own], state

    def backward(
        self, grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, state: Any, scale: float
    ) -> list[Tensor]:
        # Padded queries have no gradient and so give none, and padded keys are seen by padded queries alone.
        k, v = _gathered(self.key_nodes, k, v)
        own, keys = slice(self.stem, self.stem + len(q)), len(k)
        rows, columns = self._padded_shape(len(q), keys)
        grad_out, q, out = (_padded(x, rows, self.stem) for x in (grad_out, q, out))
        lse = functional.pad(lse, (own.start, rows - own.stop))[None].contiguous()
        inputs = grad_out, q, _padded(k, columns), _padded(v, columns), out, lse
        grads = compat.cudnn_attention_backward(*inputs, state, self._causal, scale)
        grad_q, grad_k, grad_v = (grad[0].transpose(0, 1) for grad in grads)
        return [grad_q[own], *_scattered(self.key_nodes, len(self.keys), grad_k[:keys], grad_v[:keys])]

    @property
    def _causal(self) -> bool:
        return self.keys.stop > 0

    def _padded_shape(self, queries: int, keys: int) -> tuple[int, int]:
        if self.stem + queries == keys and self._causal:
            return (_round_up(keys, 16),) * 2
        return _round_up(queries, 4), keys


@dataclass(frozen=True)
class FlashTile:
    """Several runs of queries, each against its own run of keys. Causal from the lower right, if at all."""

    queries: slice
    keys: range
    key_nodes: Any  # which of `keys` are gathered, run after run; None takes them as they lie
    query_bounds: Any
    key_bounds: Any
    most_queries: int
    most_keys: int
    causal: bool = True
    reach: int | None = None  # of a window: how many keys a query sees before its own

    def on_device(self, send: Send) -> "FlashTile":
        bounds = send(np.stack([self.query_bounds, self.key_bounds]).astype(np.int32))
        nodes = None if self.key_nodes is None else send(self.key_nodes)
        return dataclasses.replace(self, key_nodes=nodes, query_bounds=bounds[0], key_bounds=bounds[1])

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor, Any]:
        return compat.flash_attention(q, *_gathered(self.key_nodes, k, v), self._layout, scale)

    def backward(
        self, grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, state: Any, scale: float
    ) -> list[Tensor]:
        """Gathers again, where autograd would keep a copy of the prefix for every branch."""
        inputs = grad_out, q, *_gathered(self.key_nodes, k, v), out, lse.contiguous()
        grad_q, grad_k, grad_v = compat.flash_attention_backward(*inputs, state, self._layout, scale)
        return [grad_q, *_scattered(self.key_nodes, len(self.keys), grad_k, grad_v)]

    @property
    def _layout(self) -> compat.FlashLayout:
        sizes = self.query_bounds, self.key_bounds, self.most_queries, self.most_keys
        return compat.FlashLayout(*sizes, self.causal, self.reach)


def cut(pack: Pack, send: Send, window: int | None, cudnn: bool) -> list[Tile]:
    """A pack's tiles, on the device. Under a window, those of a piece's ancestors are left to `tiled_attention`."""
    cudnn, joined = cudnn and window is None, _with_chains_joined(pack)
    in_stem = _ancestors_in_stem(joined) if cudnn else 0
    tiles = inner_tiles(joined, window, range(len(pack.parents) if cudnn else 0), in_stem)
    if window is None:
        tiles += _ancestor_tiles(len(pack.tokens), range(-pack.depth, -in_stem), cudnn)
    return [tile.on_device(send) for tile in tiles]


def _with_chains_joined(pack: Pack) -> Pack:
    """In a piece, a segment may have a single child. To attention, the two are one."""
    children = np.bincount(pack.parents + 1, minlength=len(pack.parents) + 1)
    starts_anew = (pack.parents < 0) | (children[pack.parents + 1] > 1)
    numbers = np.append(np.cumsum(starts_anew) - 1, -1)  # the last is that of a root's parent
    bounds = np.append(pack.bounds[:-1][starts_anew], pack.bounds[-1])
    return dataclasses.replace(pack, bounds=bounds, parents=numbers[pack.parents[starts_anew]])


def _ancestors_in_stem(piece: Pack) -> int:
    """Those that cuDNN's tiles of ancestors leave over, if a long leaf can take them and few segments need a copy."""
    left_over = piece.depth % LEAST_ANCESTORS
    leaves = np.delete(np.diff(piece.bounds), piece.parents[piece.parents >= 0])
    pays = leaves.max() >= LEAST_LEAF and left_over * len(piece.parents) <= _STEM_SHARE * len(piece.tokens)
    return left_over if pays else 0


class _Run(NamedTuple):
    queries: range
    keys: list[range]
    causal: bool


def inner_tiles(
    pack: Pack, window: int | None, for_cudnn: Container[int], ancestors: int = 0
) -> list[CudnnTile | FlashTile]:
    """The tiles over the pack's own keys and its last few `ancestors`. cuDNN may take the segments `for_cudnn`."""
    tree, runs = Tree.of(pack), []
    tiles: list[CudnnTile | FlashTile] = []
    # The keys on the path to each segment's end that no trunk's tile has taken.
    left = {-1: [range(-ancestors, 0)] if ancestors else []}
    for segment, parent in enumerate(pack.parents.tolist()):
        start, stop, end = tree.starts[segment], tree.stops[segment], tree.ends[segment]
        middle = start + _for_cudnn(stop - start, is_leaf=end == stop) if segment in for_cudnn else start
        left[segment], stem = left[parent], sum(map(len, left[parent]))
        if middle == end and stem <= _STEM_SHARE * (end - start):
            tiles.append(CudnnTile(slice(start, end), *_nodes([*left[parent], range(start, end)]), stem))
        elif middle > start:
            tiles.append(CudnnTile(slice(start, end), range(start, middle)))
            if left[parent]:
                runs.append(_Run(range(start, middle), left[parent], causal=False))
        if middle < stop:
            left[segment] = [*left[parent], range(middle, stop)]
            runs.append(_Run(range(middle, stop), left[segment], causal=True))
    most = max(_MOST_GATHERED * tree.size, _LEAST_GATHERED)
    return tiles + [_flash_tile(group, window) for group in _calls(runs, most)]


def _for_cudnn(length: int, is_leaf: bool) -> int:
    """How many of a segment's first keys. A leaf can be padded; a trunk can't, as its descendants would see that."""
    if is_leaf:
        return length if length >= LEAST_LEAF else 0
    return (length - 1) // _unit(length, 8) * _unit(length, 8) if length > LEAST_TRUNK else 0


def _calls(runs: list[_Run], most_keys: int) -> list[list[_Run]]:
    """Neighbouring runs of one kind go into one call."""
    calls: list[list[_Run]] = []
    gathered = 0
    for run in runs:
        keys, last = sum(map(len, run.keys)), calls[-1][-1] if calls else None
        follows = last and last.queries.stop == run.queries.start and last.causal == run.causal
        if not follows or gathered + keys > most_keys:
            calls.append([])
            gathered = 0
        calls[-1].append(run)
        gathered += keys
    return calls


def _flash_tile(runs: Sequence[_Run], window: int | None) -> FlashTile:
    queries, keys = [len(run.queries) for run in runs], [sum(map(len, run.keys)) for run in runs]
    return FlashTile(
        slice(runs[0].queries.start, runs[-1].queries.stop),
        *_nodes([part for run in runs for part in run.keys]),
        query_bounds=np.cumsum([0, *queries]),
        key_bounds=np.cumsum([0, *keys]),
        most_queries=max(queries),
        most_keys=max(keys),
        causal=runs[0].causal,
        reach=window - 1 if window else None,
    )


def _ancestor_tiles(queries: int, ancestors: range, cudnn: bool) -> Iterator[CudnnTile | FlashTile]:
    """Every token sees every ancestor. cuDNN takes them in powers of two, so that few shapes recur."""
    while ancestors:
        size = min(len(ancestors), MOST_ANCESTORS_AT_ONCE)
        if cudnn and size >= LEAST_ANCESTORS:
            size = 1 << (size.bit_length() - 1)
            yield CudnnTile(slice(0, queries), ancestors[:size])
        else:
            yield _flash_tile([_Run(range(queries), [ancestors[:size]], causal=False)], None)
        ancestors = ancestors[size:]


def _nodes(parts: Sequence[range]) -> tuple[range, np.ndarray | None]:
    """A tile's `keys` and `key_nodes`, for these keys in this order."""
    nodes = np.concatenate([np.arange(part.start, part.stop) for part in parts])
    keys = range(nodes.min(), nodes.max() + 1)
    return keys, None if (np.diff(nodes) == 1).all() else nodes - keys.start


def _gathered(nodes: Tensor | None, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    return (k, v) if nodes is None else (k.index_select(0, nodes), v.index_select(0, nodes))


def _scattered(nodes: Tensor | None, keys: int, grad_k: Tensor, grad_v: Tensor) -> Sequence[Tensor]:
    """The way back through `_gathered`."""
    if nodes is None:
        return grad_k, grad_v
    totals = grad_k.new_zeros(2, keys, *grad_k.shape[1:], dtype=torch.float32)
    return totals.index_add_(1, nodes, torch.stack([grad_k, grad_v]).float()).to(grad_k.dtype).unbind()


def _padded(x: Tensor, rows: int, start: int = 0) -> Tensor:
    """As cuDNN takes it: (1, heads, rows, size), with x from row `start` on."""
    if rows > len(x):
        zeros = x.new_zeros(rows - len(x), *x.shape[1:])
        x = torch.cat([zeros[:start], x, zeros[start:]])
    return x.contiguous()[None].transpose(1, 2)


def _unit(length: int, steps: int) -> int:
    """The spacing of round sizes near `length`, where each doubling has `steps` of them."""
    return max(_LEAST_UNIT, (1 << (length - 1).bit_length()) // (2 * steps))


def _round_up(length: int, steps: int) -> int:
    return -(-length // _unit(length, steps)) * _unit(length, steps)
