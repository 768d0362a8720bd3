"""A long prefix that all of a pack shares, such as an agent's tools, on cuDNN's kernels, which suit Hopper better.

cuDNN plans anew for each shape, so it gets only the trunk, cut and padded to round sizes. Flash attention does the
rest of the tree, and the two results are merged by the logsumexps of their scores.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from workbench.data.packing import Pack
from workbench.engines.torch.fast import flash_attention
from workbench.engines.torch.fast.flash_attention import Call

LEAST_TRUNK = 2048
_KEY_UNIT, _QUERY_UNIT = 256, 2048


def split_trunk(pack: Pack) -> tuple[int, Pack] | None:
    """The trunk's length and the tree without it, if the pack has one."""
    size = int(pack.bounds[1] - 1) // _KEY_UNIT * _KEY_UNIT
    if size < LEAST_TRUNK or len(pack.parents) == 1 or (pack.parents[1:] < 0).any():
        return None
    rest = {"tokens": pack.tokens[size:], "positions": pack.positions[size:] - size}
    return size, dataclasses.replace(pack, **rest, bounds=np.maximum(pack.bounds - size, 0))


@dataclass(frozen=True)
class TrunkAttention:
    size: int
    rest: Call

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
        assert window is None
        return _Attend.apply(queries, keys, values, self.size, self.rest, scale)


def _for_cudnn(x: Tensor, rows: int) -> Tensor:
    padded = functional.pad(x, (0, 0, 0, 0, 0, rows - len(x))) if rows > len(x) else x.contiguous()
    return padded[None].transpose(1, 2)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, q: Tensor, k: Tensor, v: Tensor, size: int, rest: Call, scale: float) -> Tensor:
        count = len(q)
        inputs = [_for_cudnn(q, -(-count // _QUERY_UNIT) * _QUERY_UNIT), *(_for_cudnn(x[:size], size) for x in (k, v))]
        # Causal from the upper left: the trunk's own tokens see those before them, and all later ones see it whole.
        padded, sums, *state = torch.ops.aten._scaled_dot_product_cudnn_attention(
            *inputs, None, True, 0.0, True, scale=scale
        )
        out, tail_sums = padded[0].transpose(0, 1)[:count], sums.flatten(2)[0, :, size:count]
        own, own_sums, *own_state = flash_attention.forward(q[size:], k[size:], v[size:], rest, {"scale": scale})
        torch.logaddexp(tail_sums, own_sums, out=tail_sums)
        out[size:].lerp_(own, (own_sums - tail_sums).exp_().T[..., None].to(own.dtype))
        context.save_for_backward(inputs[0], k, v, padded, sums)
        context.plan = size, rest, scale, state, own_state
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, sums = context.saved_tensors
        size, rest, scale, (*bounds, seed, offset, _), own_state = context.plan
        count = len(gradient)
        inputs = _for_cudnn(gradient, q.shape[2]), q, *(_for_cudnn(x[:size], size) for x in (k, v)), out, sums
        parts = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
            *inputs, seed, offset, None, *bounds, 0.0, True, scale=scale
        )
        dq, dk, dv, q, out = (part[0].transpose(0, 1)[:count] for part in (*parts, q, out))
        kept = out[size:], sums.flatten(2)[0, :, size:count].contiguous(), *own_state
        own = flash_attention.backward(gradient[size:], q[size:], k[size:], v[size:], kept, rest, {"scale": scale})
        dq[size:].add_(own[0])
        return dq, torch.cat([dk, own[1]]), torch.cat([dv, own[2]]), None, None, None
