"""Tree attention on CUDA: variable-length flash attention, each segment against its gathered ancestors and itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.data.packing import Pack

# The backward kernel holds every gathered key once for each query head, so a call gathers only so many for each token.
_MOST_GATHERED = 6
_LEAST_GATHERED = 2**15


@dataclass(frozen=True)
class Call:
    queries: slice
    key_nodes: Any  # None where no segment has an ancestor
    query_bounds: Any
    key_bounds: Any
    most_queries: int
    most_keys: int

    def on_device(self, send: Callable[[np.ndarray], Tensor]) -> "Call":
        nodes = None if self.key_nodes is None else send(self.key_nodes)
        bounds = send(self.query_bounds.astype(np.int32)), send(self.key_bounds.astype(np.int32))
        return Call(self.queries, nodes, *bounds, self.most_queries, self.most_keys)


def plan_calls(pack: Pack) -> list[Call]:
    sizes = np.diff(pack.bounds)
    key_counts = pack.positions[pack.bounds[:-1]] + sizes
    groups = np.cumsum(key_counts) // max(_MOST_GATHERED * len(pack.tokens), _LEAST_GATHERED)
    calls = []
    for group in np.unique(groups):
        segments = np.flatnonzero(groups == group)
        bounds = pack.bounds[segments[0] : segments[-1] + 2]
        paths = [part for segment in segments.tolist() for part in pack.path(segment)]
        shared = len(paths) > len(sizes) or len(segments) < len(sizes)
        nodes = np.concatenate([np.arange(*pack.bounds[part : part + 2]) for part in paths]) if shared else None
        key_bounds = np.append(0, np.cumsum(key_counts[segments]))
        most = int(sizes[segments].max()), int(key_counts[segments].max())
        calls.append(Call(slice(int(bounds[0]), int(bounds[-1])), nodes, bounds - bounds[0], key_bounds, *most))
    return calls


@dataclass(frozen=True)
class FlashAttention:
    calls: list[Call]

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
        options = {"scale": scale} | ({"window_size_left": window - 1, "window_size_right": 0} if window else {})
        outs = [
            _Attend.apply(queries[call.queries] if self.calls[1:] else queries, keys, values, call, options)
            for call in self.calls
        ]
        return torch.cat(outs) if outs[1:] else outs[0]


def _gathered(call: Call, *tensors: Tensor) -> list[Tensor]:
    return [x if call.key_nodes is None else x.index_select(0, call.key_nodes) for x in tensors]


def _shape(call: Call) -> tuple[Any, ...]:
    # No dropout, and causal: the kernel aligns that to the lower right.
    return call.query_bounds, call.key_bounds, call.most_queries, call.most_keys, 0.0, True


def forward(q: Tensor, k: Tensor, v: Tensor, call: Call, options: dict[str, Any]) -> Sequence[Tensor]:
    """The output first, and the logsumexps of the scores second. `backward` needs all of it."""
    return torch.ops.aten._flash_attention_forward(q, *_gathered(call, k, v), *_shape(call), False, **options)[:-1]


def backward(
    gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, kept: Sequence[Tensor], call: Call, options: dict[str, Any]
) -> Sequence[Tensor]:
    """Gathers again, where autograd would keep a copy of the prefix for every branch."""
    inputs = gradient, q, *_gathered(call, k, v), *kept[:2], *_shape(call), *kept[2:]
    dq, *parts = torch.ops.aten._flash_attention_backward(*inputs, **options)
    if call.key_nodes is not None:
        totals = k.new_zeros(2, *k.shape, dtype=torch.float32)
        parts = totals.index_add_(1, call.key_nodes, torch.stack(parts).float()).to(k.dtype)
    return dq, *parts


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, q: Tensor, k: Tensor, v: Tensor, call: Call, options: dict[str, Any]) -> Tensor:
        kept = forward(q, k, v, call, options)
        context.save_for_backward(q, k, v, *kept)
        context.plan = call, options
        return kept[0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, *kept = context.saved_tensors
        return *backward(gradient, q, k, v, kept, *context.plan), None, None
