"""Attention over a tree, as tiles: each is a range of queries against some of the keys that they see.

A tile gives its queries' output over its own keys, and the logsumexp of their scores. By those, tiles merge exactly:

    lse = logaddexp(lse₁, lse₂)        out = out₁ · exp(lse₁ − lse) + out₂ · exp(lse₂ − lse)

Given the merged `out` and `lse`, a kernel's ordinary backward pass yields its tile's share of each gradient, and the
shares add up. `cuda_attention.py` and `tiled_attention.py` choose the tiles and their kernels.

Shapes: q and out are (tokens, heads, size), k and v (tokens, key heads, size), and lse (heads, tokens) in float32.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor


class Tile(Protocol):
    @property
    def queries(self) -> slice: ...

    @property
    def keys(self) -> range:
        """The piece's own tokens count from 0. Its ancestors come before them, so -1 is the last of those."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor, Any]:
        """From the tile's rows of each: out, lse, and whatever the kernel wants back in `backward`."""

    def backward(
        self, grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, state: Any, scale: float
    ) -> Sequence[Tensor]:
        """The tile's share of the gradients of q, k and v."""


class KeyValueStack:
    """One layer's keys and values along the path that a traversal has gone down, by position, and their gradients."""

    def __init__(self, length: int, k: Tensor, v: Tensor) -> None:
        self.tensors = [x.new_empty(length, *x.shape[1:]) for x in (k, v)]

    @functools.cached_property
    def gradients(self) -> list[Tensor]:
        return [torch.zeros_like(x) for x in self.tensors]


@dataclass(frozen=True)
class Link:
    """How one layer of a piece connects to the rest of the tree."""

    stack: KeyValueStack
    depth: int
    spine: Tensor

    @property
    def _rows(self) -> slice:
        return slice(self.depth, self.depth + len(self.spine))

    def ancestors(self, keys: range) -> slice:
        """The stack's rows for those of a tile's keys that lie outside the piece."""
        return slice(self.depth + keys.start, self.depth + min(keys.stop, 0))

    def push(self, k: Tensor, v: Tensor) -> None:
        """Leave the spine's keys and values for the pieces that hang from it."""
        for stored, x in zip(self.stack.tensors, (k, v), strict=True):
            stored[self._rows] = x[self.spine]

    def pop_gradients(self, grad_k: Tensor, grad_v: Tensor) -> None:
        """Move what those pieces have left into the gradients of the spine's keys and values."""
        for gathered, grad in zip(self.stack.gradients, (grad_k, grad_v), strict=True):
            grad[self.spine] += gathered[self._rows]
            gathered[self._rows] = 0


@dataclass(frozen=True)
class Tiling:
    tiles: Sequence[Tile]
    dtype: torch.dtype  # in which tiles are summed: float32 where there are many


def attend(
    q: Tensor, k: Tensor, v: Tensor, tiling: Tiling, scale: float, link: Link | None = None, sinks: Tensor | None = None
) -> Tensor:
    """softmax(scale · q kᵀ) v. `sinks` (heads,) are scores of one more key, whose value is zero."""
    return _Attend.apply(q, k, v, sinks, tiling, scale, link)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, tiling: Tiling, scale: float, link: Any
    ) -> Tensor:
        out: Any = None
        states = []
        for tile in tiling.tiles:
            rows, (keys, values) = tile.queries, _take(tile.keys, k, v, link)
            part, part_lse, state = tile.forward(q[rows], keys, values, scale)
            states.append(state)
            if out is None and len(part) == len(q):
                out, lse = part.to(tiling.dtype), part_lse
                continue
            if out is None:
                out, lse = q.new_zeros(q.shape, dtype=tiling.dtype), part_lse.new_full((q.shape[1], len(q)), -torch.inf)
            lse[:, rows] = torch.logaddexp(lse[:, rows], part_lse)
            out[rows].lerp_(part.to(out.dtype), _share(part_lse, lse[:, rows], out.dtype))
        if sinks is not None:
            without, lse = lse, torch.logaddexp(lse, sinks.float()[:, None])
            out = out * _share(without, lse, out.dtype)
        out = out.to(q.dtype)
        context.save_for_backward(q, k, v, sinks, out, lse)
        context.plan = tiling, scale, link, states
        return out

    @staticmethod
    def backward(context: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse = context.saved_tensors
        tiling, scale, link, states = context.plan
        grad_q, grad_k, grad_v = (_Sum(x, tiling.dtype) for x in (q, k, v))
        for tile, state in zip(tiling.tiles, states, strict=True):
            rows, keys = tile.queries, tile.keys
            inputs = grad_out[rows], q[rows], *_take(keys, k, v, link), out[rows], lse[:, rows]
            parts = tile.backward(*inputs, state, scale)
            grad_q.add(rows, parts[0])
            outside = max(-keys.start, 0)
            if outside:
                link.stack.gradients[0][link.ancestors(keys)].add_(parts[1][:outside])
                link.stack.gradients[1][link.ancestors(keys)].add_(parts[2][:outside])
            if keys.stop > 0:
                grad_k.add(slice(keys.start + outside, keys.stop), parts[1][outside:])
                grad_v.add(slice(keys.start + outside, keys.stop), parts[2][outside:])
            del parts
        if link and len(link.spine):
            link.pop_gradients(grad_k.total, grad_v.total)
        grad_sinks = None
        if context.needs_input_grad[3]:  # −Σ over tokens of exp(sink − lse) · (grad_out · out)
            along = (grad_out.float() * out).sum(-1).T
            grad_sinks = -((sinks[:, None] - lse).exp() * along).sum(1).to(sinks.dtype)
        return *(grad.total.to(q.dtype) for grad in (grad_q, grad_k, grad_v)), grad_sinks, None, None, None


def _take(keys: range, k: Tensor, v: Tensor, link: Link) -> list[Tensor]:
    """A tile's keys and values."""
    if keys.start >= 0:
        return [x[keys.start : keys.stop] for x in (k, v)]
    outside = [stored[link.ancestors(keys)] for stored in link.stack.tensors]
    if keys.stop <= 0:
        return outside
    return [torch.cat([before, x[: keys.stop]]) for before, x in zip(outside, (k, v), strict=True)]


def _share(part_lse: Tensor, lse: Tensor, dtype: torch.dtype) -> Tensor:
    """The part's share of the softmax, as (tokens, heads, 1)."""
    return (part_lse - lse).exp_().T[..., None].to(dtype)


class _Sum:
    """Adds up ranges of rows. A first part that covers all rows becomes the total, which saves two passes."""

    def __init__(self, like: Tensor, dtype: torch.dtype) -> None:
        self._shape, self._dtype = like.shape, dtype
        self.total: Any = None

    def add(self, rows: slice, part: Tensor) -> None:
        if self.total is None and part.shape == self._shape:
            self.total = part.to(self._dtype)
            return
        if self.total is None:
            self.total = part.new_zeros(self._shape, dtype=self._dtype)
        self.total[rows].add_(part)
