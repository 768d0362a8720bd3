"""Qwen3.5's linear attention, the gated delta rule. transformers takes fla-core's kernels for it on CUDA."""

import importlib.util
import logging

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.qwen3_5 import modeling_qwen3_5

from workbench.engines.torch import compat

log = logging.getLogger(__name__)


def prepare_kernels() -> bool:
    """On CUDA, before the first pass. Returns whether fla-core is there. Triton keeps what it compiles on disk."""
    if not importlib.util.find_spec("fla"):
        log.warning("Linear attention is many times slower without fla-core. Install it: pip install fla-core.")
        return False
    # Smaller cards may lack the shared memory for the first variant.
    compat.shorten_fla_autotuning(candidates=1 if torch.cuda.get_device_capability()[0] == 9 else 3)
    return True


def advance(module: nn.Module, x: Tensor, state: tuple[Tensor, ...] | None) -> tuple[Tensor, tuple[Tensor, ...]]:
    """All of the layer's linear attention but its output projection, over consecutive tokens.

    The state is the rule's matrix S, (1, value heads, key size, value size), and the convolution's last inputs. For
    each token:  S ← decay · S,  then S ← S + beta · k (v − Sᵀk)ᵀ,  and the output is Sᵀq.
    """
    matrix, window = state or (
        x.new_zeros(1, module.num_v_heads, module.head_k_dim, module.head_v_dim, dtype=torch.float32),
        x.new_zeros(module.conv_kernel_size - 1, module.conv_dim),
    )
    recent = torch.cat([window, module.in_proj_qkv(x)])  # (kernel size − 1 + tokens, channels)
    mixed = functional.silu(functional.conv1d(recent.T[None], module.conv1d.weight, groups=module.conv_dim)).mT
    queries, keys, values = mixed.split([module.key_dim, module.key_dim, module.value_dim], dim=-1)
    log_decay = -module.A_log.float().exp() * functional.softplus(module.in_proj_a(x).float() + module.dt_bias)
    out, matrix = modeling_qwen3_5.torch_chunk_gated_delta_rule(
        *(part.unflatten(-1, (module.num_k_heads, -1)) for part in (queries, keys)),
        values.unflatten(-1, (module.num_v_heads, -1)),
        g=log_decay[None],
        beta=module.in_proj_b(x).sigmoid()[None],
        initial_state=matrix,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    gated = module.norm(out.reshape(-1, module.head_v_dim), module.in_proj_z(x).reshape(-1, module.head_v_dim))
    return gated.reshape(len(x), -1), (matrix, recent[len(x) :].clone())
