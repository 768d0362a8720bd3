"""Attention's tiles on CUDA in bf16: cuDNN for long runs of keys, and variable-length flash attention for the rest.

On Hopper, cuDNN's kernels are nearly twice as fast, but it makes a plan for each new shape. So it gets only long
segments and long ancestries, cut or padded to round sizes. Flash attention takes any number of short segments in one
call, each against its gathered ancestors and itself.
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
_LEAST_UNIT = 256
# A backward kernel holds each key's gradient once for each query head, so a call gathers only so many.
_MOST_GATHERED, _LEAST_GATHERED = 6, 2**15

Send = Callable[[np.ndarray], Tensor]


@dataclass(frozen=True)
class CudnnTile:
    """Causal from the upper left: the keys' own tokens see those before them, and all later queries see every key."""

    queries: slice
    keys: slice
    ancestral: bool = False  # then it is not causal

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor, Any]:
        rows, columns = self._padded_shape(len(q), len(k))
        inputs = _padded(q, rows), _padded(k, columns), _padded(v, columns)
        out, lse, state = compat.cudnn_attention(*inputs, not self.ancestral, scale)
        return out[0].transpose(0, 1)[: len(q)], lse[0, :, : len(q)], state

    def backward(
        self, grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, state: Any, scale: float
    ) -> list[Tensor]:
        # Padded queries have no gradient and so give none, and padded keys are seen by padded queries alone.
        rows, columns = self._padded_shape(len(q), len(k))
        inputs = _padded(grad_out, rows), _padded(q, rows), _padded(k, columns), _padded(v, columns), _padded(out, rows)
        lse = functional.pad(lse, (0, rows - len(q)))[None].contiguous()
        grads = compat.cudnn_attention_backward(*inputs, lse, state, not self.ancestral, scale)
        return [grad[0].transpose(0, 1)[: len(x)] for grad, x in zip(grads, (q, k, v), strict=True)]

    def _padded_shape(self, queries: int, keys: int) -> tuple[int, int]:
        if queries == keys and not self.ancestral:
            return (_round_up(queries, 16),) * 2
        return _round_up(queries, 4), keys


@dataclass(frozen=True)
class FlashTile:
    """Several runs of queries, each against its own run of keys. Causal from the lower right, if at all."""

    queries: slice
    keys: slice
    key_nodes: Any  # which of `keys` are gathered, run after run; None takes them as they lie
    query_bounds: Any
    key_bounds: Any
    most_queries: int
    most_keys: int
    causal: bool = True
    reach: int | None = None  # of a window: how many keys a query sees before its own
    ancestral: bool = False

    def on_device(self, send: Send) -> "FlashTile":
        bounds = send(np.stack([self.query_bounds, self.key_bounds]).astype(np.int32))
        nodes = None if self.key_nodes is None else send(self.key_nodes)
        return dataclasses.replace(self, key_nodes=nodes, query_bounds=bounds[0], key_bounds=bounds[1])

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor, Any]:
        return compat.flash_attention(q, *self._gathered(k, v), self._layout, scale)

    def backward(
        self, grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, state: Any, scale: float
    ) -> list[Tensor]:
        """Gathers again, where autograd would keep a copy of the prefix for every branch."""
        inputs = grad_out, q, *self._gathered(k, v), out, lse.contiguous()
        grad_q, *gathered = compat.flash_attention_backward(*inputs, state, self._layout, scale)
        if self.key_nodes is None:
            return [grad_q, *gathered]
        totals = k.new_zeros(2, *k.shape, dtype=torch.float32)
        totals = totals.index_add_(1, self.key_nodes, torch.stack(gathered).float()).to(k.dtype)
        return [grad_q, totals[0], totals[1]]

    @property
    def _layout(self) -> compat.FlashLayout:
        sizes = self.query_bounds, self.key_bounds, self.most_queries, self.most_keys
        return compat.FlashLayout(*sizes, self.causal, self.reach)

    def _gathered(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if self.key_nodes is None:
            return k, v
        return k.index_select(0, self.key_nodes), v.index_select(0, self.key_nodes)


def cut(pack: Pack, send: Send, window: int | None, cudnn: bool) -> list[Tile]:
    """A pack's tiles, on the device. Under a window, those of a piece's ancestors are left to `tiled_attention`."""
    cudnn = cudnn and window is None
    tiles = inner_tiles(_with_chains_joined(pack), window, range(len(pack.parents) if cudnn else 0))
    if window is None:
        tiles += _all_ancestors(pack, cudnn)
    return [tile.on_device(send) if isinstance(tile, FlashTile) else tile for tile in tiles]


def _with_chains_joined(pack: Pack) -> Pack:
    """In a piece, a segment may have a single child. To attention, the two are one."""
    children = np.bincount(pack.parents + 1, minlength=len(pack.parents) + 1)
    starts_anew = (pack.parents < 0) | (children[pack.parents + 1] > 1)
    numbers = np.append(np.cumsum(starts_anew) - 1, -1)  # the last is that of a root's parent
    bounds = np.append(pack.bounds[:-1][starts_anew], pack.bounds[-1])
    return dataclasses.replace(pack, bounds=bounds, parents=numbers[pack.parents[starts_anew]])


class _Run(NamedTuple):
    queries: range
    keys: list[range]
    causal: bool


def inner_tiles(pack: Pack, window: int | None, for_cudnn: Container[int]) -> list[CudnnTile | FlashTile]:
    """The tiles among the pack's own tokens. cuDNN may take the segments `for_cudnn`, if they are long."""
    tree, runs = Tree.of(pack), []
    tiles: list[CudnnTile | FlashTile] = []
    left: dict[int, list[range]] = {-1: []}  # the keys on the path to each segment's end that cuDNN doesn't take
    for segment, parent in enumerate(pack.parents.tolist()):
        start, stop, end = tree.starts[segment], tree.stops[segment], tree.ends[segment]
        middle = start + _for_cudnn(stop - start, is_leaf=end == stop) if segment in for_cudnn else start
        left[segment] = left[parent]
        if middle > start:
            tiles.append(CudnnTile(slice(start, end), slice(start, middle)))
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
    nodes = np.concatenate([np.arange(part.start, part.stop) for run in runs for part in run.keys])
    first = int(nodes.min())
    return FlashTile(
        queries=slice(runs[0].queries.start, runs[-1].queries.stop),
        keys=slice(first, int(nodes.max()) + 1),
        key_nodes=None if (np.diff(nodes) == 1).all() else nodes - first,
        query_bounds=np.cumsum([0, *queries]),
        key_bounds=np.cumsum([0, *keys]),
        most_queries=max(queries),
        most_keys=max(keys),
        causal=runs[0].causal,
        reach=window - 1 if window else None,
    )


def _all_ancestors(pack: Pack, cudnn: bool) -> Iterator[CudnnTile | FlashTile]:
    """Every token sees every ancestor. cuDNN takes them in powers of two, so that few shapes recur."""
    queries, start = range(len(pack.tokens)), 0
    while start < pack.depth:
        size = min(pack.depth - start, MOST_ANCESTORS_AT_ONCE)
        if cudnn and size >= LEAST_TRUNK // 2:
            size = 1 << (size.bit_length() - 1)
            yield CudnnTile(slice(0, len(queries)), slice(start, start + size), ancestral=True)
        else:
            tile = _flash_tile([_Run(queries, [range(start, start + size)], causal=False)], None)
            yield dataclasses.replace(tile, ancestral=True)
        start += size


def _padded(x: Tensor, rows: int) -> Tensor:
    """As cuDNN takes it: (1, heads, rows, size)."""
    padded = torch.cat([x, x.new_zeros(rows - len(x), *x.shape[1:])]) if rows > len(x) else x
    return padded.contiguous()[None].transpose(1, 2)


def _unit(length: int, steps: int) -> int:
    """The spacing of round sizes near `length`, where each doubling has `steps` of them."""
    return max(_LEAST_UNIT, (1 << (length - 1).bit_length()) // (2 * steps))


def _round_up(length: int, steps: int) -> int:
    return -(-length // _unit(length, steps)) * _unit(length, steps)
