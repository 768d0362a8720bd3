"""Attention's tiles for the CPU, MPS and float32.

A segment's descendants follow it, so its keys meet one unbroken range of queries, which is cut into blocks. Nothing is
gathered, and no score or mask outlives its tile.
"""

from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.data.packing import Pack
from workbench.data.pieces import Tree
from workbench.engines.torch import compat
from workbench.engines.torch.fast.attention import Tile

_HIDDEN = -1e30  # finite, so that a query that sees none of a tile's keys gets weight 0 and not NaN
_STRIP = 256  # the kernels compute the hidden half of a causal tile too, so the diagonal is cut into strips of keys


@dataclass(frozen=True)
class PortableTile:
    """From ordinary operations, in float32, on any device."""

    queries: slice
    keys: range
    positions: Tensor  # of the queries
    first_key: int  # the position of the first key; the others follow it
    window: int | None  # set only where the window's edge crosses the tile
    softcap: float | None

    @property
    def causal(self) -> bool:
        return self.queries.start == self.keys.start

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor, None]:
        scores = self._masked(self._scores(q, k, scale))
        out = torch.einsum("qhgk,khd->qhgd", scores.softmax(-1), v.float())
        return out.flatten(1, 2), scores.logsumexp(-1).flatten(1).T, None

    def backward(
        self, grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, state: Any, scale: float
    ) -> list[Tensor]:
        """With P = exp(S − lse):  dV = Pᵀ dO,  dS = P ∘ (dO Vᵀ − Σ dO ∘ O),  dQ = scale · dS K,  dK = scale · dSᵀ Q."""
        grad_out, scores = _grouped(grad_out, k), self._scores(q, k, scale)
        derivative = scale * (1 - (scores / self.softcap).square()) if self.softcap else scale  # of S by q · k
        probabilities = self._masked(scores).sub_(_grouped(lse.T[..., None], k)).exp_()
        grad_scores = torch.einsum("qhgd,khd->qhgk", grad_out, v.float())
        grad_scores.sub_((grad_out * _grouped(out, k)).sum(-1, keepdim=True)).mul_(probabilities).mul_(derivative)
        return [
            torch.einsum("qhgk,khd->qhgd", grad_scores, k.float()).flatten(1, 2),
            torch.einsum("qhgk,qhgd->khd", grad_scores, _grouped(q, k)),
            torch.einsum("qhgk,qhgd->khd", probabilities, grad_out),
        ]

    def _scores(self, q: Tensor, k: Tensor, scale: float) -> Tensor:
        """(queries, key heads, group, keys)"""
        scores = torch.einsum("qhgd,khd->qhgk", _grouped(q, k), k.float()) * scale
        return scores.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else scores

    def _masked(self, scores: Tensor) -> Tensor:
        return scores.add_(self._mask(scores.dtype)[:, None, None]) if self.causal or self.window else scores

    def _mask(self, dtype: torch.dtype) -> Tensor:
        """(queries, keys), to be added to the scores."""
        keys = torch.arange(len(self.keys), device=self.positions.device) + self.first_key
        distance = self.positions[:, None] - keys
        unseen = distance < 0 if self.window is None else (distance < 0) | (distance >= self.window)
        return torch.zeros_like(unseen, dtype=dtype).masked_fill_(unseen, _HIDDEN)


class CpuTile(PortableTile):
    """On PyTorch's fused kernel for the CPU, which takes (batch, heads, tokens, size)."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor, None]:
        out, lse = compat.cpu_attention(*_heads_first(q, k, v), **self._options(scale, q.dtype))
        return out[0].transpose(0, 1), lse[0], None

    def backward(
        self, grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, state: Any, scale: float
    ) -> list[Tensor]:
        # The kernel gives a thread to each key head of each row in its batch, so a key head's queries go in as rows:
        # (tokens, heads, size) becomes (group, key heads, tokens, size).
        grad_out, q, out, lse = (
            x.unflatten(1, (k.shape[1], -1)).permute(2, 1, 0, 3) for x in (grad_out, q, out, lse.T[..., None])
        )
        k, v = (x.expand(len(q), -1, -1, -1) for x in _heads_first(k, v))
        options = self._options(scale, q.dtype)
        grad_q, grad_k, grad_v = compat.cpu_attention_backward(grad_out, q, k, v, out, lse[..., 0], **options)
        return [grad_q.permute(2, 1, 0, 3).flatten(1, 2), *(x.sum(0).transpose(0, 1) for x in (grad_k, grad_v))]

    def _options(self, scale: float, dtype: torch.dtype) -> dict[str, Any]:
        mask = self._mask(dtype) if self.window else None
        return {"dropout_p": 0.0, "is_causal": self.causal and mask is None, "attn_mask": mask, "scale": scale}


def cut(pack: Pack, positions: Tensor, block: int, window: int | None, softcap: float | None) -> list[Tile]:
    """Tiles of at most `block` queries and keys. Those that lie wholly outside the window are left out."""
    tree, spans = Tree.of(pack), []
    for start, stop, end in zip(tree.starts, tree.stops, tree.ends, strict=True):
        for keys in _ranges(start, stop, block):
            spans += [(range(strip.start, keys.stop), strip) for strip in _ranges(keys.start, keys.stop, _STRIP)]
            spans += [(later, keys) for later in _ranges(keys.stop, end, block)]
    return _tiles(pack, positions, spans, window, softcap) + cut_ancestors(pack, positions, block, window, softcap)


def cut_ancestors(pack: Pack, positions: Tensor, block: int, window: int | None, softcap: float | None) -> list[Tile]:
    """Those of a piece's ancestors alone."""
    seen = min(pack.depth, window or pack.depth)
    spans = list(product(_ranges(0, len(pack.tokens), block), _ranges(-seen, 0, block)))
    return _tiles(pack, positions, spans, window, softcap)


def _tiles(
    pack: Pack, positions: Tensor, spans: list[tuple[range, range]], window: int | None, softcap: float | None
) -> list[Tile]:
    kind = CpuTile if positions.is_cpu and not softcap and compat.has_cpu_attention() else PortableTile
    tiles: list[Tile] = []
    for rows, keys in spans:
        queries = slice(rows.start, rows.stop)
        first_key = pack.depth + keys.start if keys.start < 0 else int(pack.positions[keys.start])
        nearest = pack.positions[queries].min() - (first_key + len(keys) - 1)
        farthest = pack.positions[queries].max() - first_key
        if window is None or nearest < window:
            edge = window if window and farthest >= window else None
            tiles.append(kind(queries, keys, positions[queries], first_key, edge, softcap))
    return tiles


def _ranges(start: int, stop: int, most: int) -> list[range]:
    """Of about equal sizes."""
    bounds = np.linspace(start, stop, -((start - stop) // most) + 1).astype(int).tolist()
    return [range(*pair) for pair in pairwise(bounds)]


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(0, 1)[None] for tensor in tensors]


def _grouped(x: Tensor, k: Tensor) -> Tensor:
    """(tokens, key heads, group, size): the query heads that share a key head, together."""
    return x.float().unflatten(1, (k.shape[1], -1))
