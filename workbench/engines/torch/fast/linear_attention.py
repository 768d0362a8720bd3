"""Qwen3.5's linear attention on a tree: each segment goes on from its parent's state and convolution window."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from workbench.data.packing import Pack

State = tuple[Tensor, ...]
Advance = Callable[[Tensor, State | None], tuple[Tensor, State]]


def mix_recurrently(advance: Advance, x: Tensor, pack: Pack, block_size: int) -> Tensor:
    """A recurrent layer over a tree."""
    # The recurrence keeps many float32 intermediates: for more than a block, they are made again instead.
    if torch.is_grad_enabled() and len(x) > block_size:
        advance = functools.partial(checkpoint, advance, use_reentrant=False)
    carried: list[State | None] = []
    outs = []
    for segment, parent in zip(x.split((pack.bounds[1:] - pack.bounds[:-1]).tolist()), pack.parents, strict=True):
        state = carried[parent] if parent >= 0 else None
        for block in segment.split(block_size):
            out, state = advance(block, state)
            outs.append(out)
        carried.append(state)
    return torch.cat(outs)


def advance(module: nn.Module, x: Tensor, carried: State | None) -> tuple[Tensor, State]:
    """All of the layer's linear attention but its output projection."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    state, window = carried or (None, x.new_zeros(module.conv_kernel_size - 1, module.conv_dim))
    recent = torch.cat([window, module.in_proj_qkv(x)])
    mixed = functional.silu(functional.conv1d(recent.T[None], module.conv1d.weight, groups=module.conv_dim)).mT
    queries, keys, values = mixed.split([module.key_dim, module.key_dim, module.value_dim], dim=-1)
    decay = -module.A_log.float().exp() * functional.softplus(module.in_proj_a(x).float() + module.dt_bias)
    out, state = torch_chunk_gated_delta_rule(
        *(part.unflatten(-1, (module.num_k_heads, -1)) for part in (queries, keys)),
        values.unflatten(-1, (module.num_v_heads, -1)),
        g=decay[None],
        beta=module.in_proj_b(x).sigmoid()[None],
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    gated = module.norm(out.reshape(-1, module.head_v_dim), module.in_proj_z(x).reshape(-1, module.head_v_dim))
    return gated.reshape(len(x), -1), (state, recent[len(x) :].clone())
