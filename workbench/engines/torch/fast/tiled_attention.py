"""Tree attention in tiles, for the CPU, MPS and float32.

A segment's descendants follow it, so its keys meet one unbroken range of queries. Each tile of that product gives an
output and a logsumexp of its scores, by which tiles are merged. Nothing is gathered, and no score or mask is kept.
"""

import functools
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.data.packing import Pack

_HIDDEN = -1e30  # finite, so that a query that sees none of a tile's keys gets weight 0 and not NaN
_STRIP = 256  # the kernels compute the hidden half of a causal tile too, so the diagonal is cut into strips of keys


@dataclass(frozen=True)
class _Tile:
    queries: slice
    keys: slice
    window: int | None  # set only where the window's edge crosses the tile

    @property
    def causal(self) -> bool:
        return self.queries.start == self.keys.start


class TiledAttention:
    def __init__(self, pack: Pack, positions: Tensor, block_size: int) -> None:
        self.positions = positions
        self.tiles = functools.cache(functools.partial(_cut, pack, block_size))

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
        return _Attend.apply(queries, keys, values, self.tiles(window), self.positions, scale)


def _cut(pack: Pack, block: int, window: int | None) -> list[_Tile]:
    ends = pack.bounds[1:].copy()
    for segment in reversed(range(len(ends))):
        if (parent := pack.parents[segment]) >= 0:
            ends[parent] = max(ends[parent], ends[segment])
    tiles = []
    for start, stop, end in zip(pack.bounds[:-1].tolist(), pack.bounds[1:].tolist(), ends.tolist(), strict=True):
        for keys in _slices(start, stop, block):
            own = [(slice(strip.start, keys.stop), strip) for strip in _slices(keys.start, keys.stop, _STRIP)]
            for rows, columns in own + [(later, keys) for later in _slices(keys.stop, end, block)]:
                near = np.min(pack.positions[rows]) - pack.positions[columns.stop - 1]
                far = np.max(pack.positions[rows]) - pack.positions[columns.start]
                if window is None or near < window:
                    tiles.append(_Tile(rows, columns, window if window and far >= window else None))
    return tiles


def _slices(start: int, stop: int, most: int) -> list[slice]:
    """Of about equal sizes."""
    bounds = np.linspace(start, stop, -((start - stop) // most) + 1).astype(int).tolist()
    return [slice(*pair) for pair in pairwise(bounds)]


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, q: Tensor, k: Tensor, v: Tensor, tiles: list[_Tile], positions: Tensor, scale: float
    ) -> Tensor:
        forward = _cpu_forward if q.device.type == "cpu" else _portable_forward
        out = q.new_zeros(q.shape, dtype=torch.float32)
        sums = q.new_full((*q.shape[:2], 1), -torch.inf, dtype=torch.float32)
        for tile in tiles:
            rows, columns = tile.queries, tile.keys
            part, part_sums = forward(q[rows], k[columns], v[columns], tile, positions, scale)
            torch.logaddexp(sums[rows], part_sums, out=sums[rows])
            out[rows].lerp_(part.float(), (part_sums - sums[rows]).exp_())
        out = out.to(q.dtype)
        context.save_for_backward(q, k, v, out, sums)
        context.plan = tiles, positions, scale
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, sums = context.saved_tensors
        tiles, positions, scale = context.plan
        backward = _cpu_backward if q.device.type == "cpu" else _portable_backward
        totals = [x.new_zeros(x.shape, dtype=torch.float32) for x in (q, k, v)]
        for tile in tiles:
            rows, columns = tile.queries, tile.keys
            inputs = gradient[rows], q[rows], k[columns], v[columns], out[rows], sums[rows]
            parts = backward(*inputs, tile, positions, scale)
            for total, place, part in zip(totals, (rows, columns, columns), parts, strict=True):
                total[place].add_(part)
        return *(total.to(q.dtype) for total in totals), None, None, None


def _bias(tile: _Tile, positions: Tensor, dtype: torch.dtype) -> Tensor:
    distance = positions[tile.queries, None] - positions[tile.keys]
    unseen = distance < 0 if tile.window is None else (distance < 0) | (distance >= tile.window)
    return unseen.to(dtype) * _HIDDEN


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(0, 1)[None] for tensor in tensors]


def _cpu_options(tile: _Tile, positions: Tensor, scale: float, dtype: torch.dtype) -> dict[str, Any]:
    bias = _bias(tile, positions, dtype) if tile.window else None
    return {"dropout_p": 0.0, "is_causal": tile.causal and bias is None, "attn_mask": bias, "scale": scale}


def _cpu_forward(q: Tensor, k: Tensor, v: Tensor, tile: _Tile, positions: Tensor, scale: float) -> list[Tensor]:
    options = _cpu_options(tile, positions, scale, q.dtype)
    out, sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*_heads_first(q, k, v), **options)
    return [out[0].transpose(0, 1), sums[0].T[..., None]]


def _cpu_backward(
    gradient: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    sums: Tensor,
    tile: _Tile,
    positions: Tensor,
    scale: float,
) -> list[Tensor]:
    # The kernel gives a thread to each key head of each row in its batch, so a key head's queries go in as rows.
    gradient, q, out, sums = (x.unflatten(1, (k.shape[1], -1)).permute(2, 1, 0, 3) for x in (gradient, q, out, sums))
    k, v = (x.expand(len(q), -1, -1, -1) for x in _heads_first(k, v))
    dq, dk, dv = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        gradient, q, k, v, out, sums[..., 0], **_cpu_options(tile, positions, scale, q.dtype)
    )
    return [dq.permute(2, 1, 0, 3).flatten(1, 2), *(x.sum(0).transpose(0, 1) for x in (dk, dv))]


def _scores(q: Tensor, k: Tensor, tile: _Tile, positions: Tensor, scale: float) -> Tensor:
    """(queries, key heads, group, keys)"""
    scores = torch.einsum("qhgd,khd->qhgk", _grouped(q, k), k.float()) * scale
    return scores.add_(_bias(tile, positions, scores.dtype)[:, None, None]) if tile.causal or tile.window else scores


def _grouped(x: Tensor, k: Tensor) -> Tensor:
    return x.float().unflatten(1, (k.shape[1], -1))


def _portable_forward(q: Tensor, k: Tensor, v: Tensor, tile: _Tile, positions: Tensor, scale: float) -> list[Tensor]:
    scores = _scores(q, k, tile, positions, scale)
    out = torch.einsum("qhgk,khd->qhgd", scores.softmax(-1), v.float())
    return [out.flatten(1, 2), scores.logsumexp(-1, keepdim=True).flatten(1, 2)]


def _portable_backward(
    gradient: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    sums: Tensor,
    tile: _Tile,
    positions: Tensor,
    scale: float,
) -> list[Tensor]:
    gradient = _grouped(gradient, k)
    shares = _scores(q, k, tile, positions, scale).sub_(_grouped(sums, k)).exp_()
    slopes = torch.einsum("qhgd,khd->qhgk", gradient, v.float())
    slopes.sub_((gradient * _grouped(out, k)).sum(-1, keepdim=True)).mul_(shares).mul_(scale)
    return [
        torch.einsum("qhgk,khd->qhgd", slopes, k.float()).flatten(1, 2),
        torch.einsum("qhgk,qhgd->khd", slopes, _grouped(q, k)),
        torch.einsum("qhgk,qhgd->khd", shares, gradient),
    ]
