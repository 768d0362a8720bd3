"""All that this engine takes from its libraries' private parts. Each has a public fallback, or fails with a message."""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from workbench.errors import Failure


def _operator(space: str, name: str) -> Any:
    return getattr(getattr(torch.ops, space), name, None)


def _aten(name: str) -> Any:
    """For operators without a public twin. The check at load reports the failure, and takes the plain path."""
    if (operator := _operator("aten", name)) is None:
        raise Failure(f"PyTorch {torch.__version__} has no operator {name}. Install the version in constraints.txt.")
    return operator


# Attention. The public `scaled_dot_product_attention` neither returns nor takes the logsumexp by which tiles merge.

_CPU_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


def has_cpu_attention() -> bool:
    """Without it, the CPU takes the tiles that MPS does."""
    return all(_operator("aten", name) for name in (_CPU_ATTENTION, f"{_CPU_ATTENTION}_backward"))


def cpu_attention(*tensors: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """From q, k and v: out and lse."""
    return _aten(_CPU_ATTENTION)(*tensors, **options)


def cpu_attention_backward(*tensors: Tensor, **options: Any) -> Sequence[Tensor]:
    """From grad_out, q, k, v, out and lse: the gradients of q, k and v."""
    return _aten(f"{_CPU_ATTENTION}_backward")(*tensors, **options)


class FlashLayout(NamedTuple):
    """The runs of a variable-length call. In each, the last query is aligned with the last key."""

    query_bounds: Tensor
    key_bounds: Tensor
    most_queries: int
    most_keys: int
    causal: bool  # a query sees no key after the one that it is aligned with
    reach: int | None  # and, if causal, at most so many before it

    def window(self) -> dict[str, int]:
        return {} if self.reach is None else {"window_size_left": self.reach, "window_size_right": 0}


def flash_attention(q: Tensor, k: Tensor, v: Tensor, layout: FlashLayout, scale: float) -> tuple[Tensor, Tensor, Any]:
    """From (tokens, heads, size): out, lse as (heads, tokens), and the state for the backward pass."""
    arguments = q, k, v, *layout[:4], 0.0, layout.causal, False
    out, lse, *state, _ = _aten("_flash_attention_forward")(*arguments, scale=scale, **layout.window())
    return out, lse, state


def flash_attention_backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    state: Any,
    layout: FlashLayout,
    scale: float,
) -> Sequence[Tensor]:
    arguments = grad_out, q, k, v, out, lse, *layout[:4], 0.0, layout.causal, *state
    return _aten("_flash_attention_backward")(*arguments, scale=scale, **layout.window())


def cudnn_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor, Any]:
    """From (1, heads, tokens, size): out, lse as (1, heads, tokens), and the state for the backward pass."""
    operator = _aten("_scaled_dot_product_cudnn_attention")
    out, lse, *bounds, seed, offset, _ = operator(q, k, v, None, True, 0.0, causal, scale=scale)
    return out, lse.flatten(2), (lse.shape, seed, offset, bounds)


def cudnn_attention_backward(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, state: Any, causal: bool, scale: float
) -> Sequence[Tensor]:
    shape, seed, offset, bounds = state
    arguments = grad_out, q, k, v, out, lse.view(shape), seed, offset, None, *bounds, 0.0, causal
    return _aten("_scaled_dot_product_cudnn_attention_backward")(*arguments, scale=scale)


# Other operators.


def adamw(weights: Tensor, gradients: Tensor, first: Tensor, second: Tensor, step: int, **settings: float) -> None:
    """One update, in place. `settings` are lr, beta1, beta2, eps and weight_decay."""
    tensors: list[list[Tensor]] = [[weights], [gradients], [first], [second], []]
    flags = {"amsgrad": False, "maximize": False}
    if fused := getattr(torch, "_fused_adamw_", None):
        fused(*tensors, [weights.new_full((), step)], **settings, **flags)
    else:  # the public function is slow to import, and counts the step up itself
        from torch.optim.adamw import adamw as public_adamw

        public_adamw(*tensors, [torch.tensor(step - 1.0)], **settings, **flags)


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """x · weightᵀ through oneDNN, which unlike BLAS reads `x` where it lies."""
    if linear := _operator("mkldnn", "_linear_pointwise"):
        return linear(x, weight, None, "none", [], "")
    return x @ weight.T


# transformers.


@contextmanager
def attention_implementation(config: Any, name: str) -> Iterator[None]:
    """For a while, the layers with this config attend through the function that is registered under `name`. The public
    `set_attn_implementation` walks the whole model, which is too slow for each layer's pass."""
    if not hasattr(config, "_attn_implementation_internal"):
        raise Failure("This version of transformers chooses attention in a new way. Install that of constraints.txt.")
    before, config._attn_implementation_internal = config._attn_implementation_internal, name
    try:
        yield
    finally:
        config._attn_implementation_internal = before


def was_read_from_a_file(parameter: nn.Parameter) -> bool:
    """While a model loads: whether this is a checkpoint's weight, and not the empty one that it replaces."""
    return getattr(parameter, "_is_hf_initialized", not parameter.is_meta)


@contextmanager
def without_allocator_warmup() -> Iterator[None]:
    """`from_pretrained` first claims a GPU's memory for all weights at the size that they have in the files."""
    from transformers import modeling_utils

    if (warmup := getattr(modeling_utils, "caching_allocator_warmup", None)) is None:
        yield
        return
    modeling_utils.caching_allocator_warmup = lambda *_: None
    try:
        yield
    finally:
        modeling_utils.caching_allocator_warmup = warmup


@contextmanager
def resuming_mamba_scan(model: nn.Module) -> Iterator[None]:
    """The scan of Mamba, Falcon-Mamba and Jamba reads a cached state only if it is given one token. Here it gets its
    tokens one by one, while the rest of each layer takes them together. Without this, `probe_cache` finds the fault."""
    library: Any = sys.modules[type(model).__module__]
    if (scan := getattr(library, "mamba_scan_forward", None)) is None:
        yield
        return

    def by_token(mixer: nn.Module, *arguments: Any, **options: Any) -> Tensor:
        *inputs, cache = arguments  # x, Δ, B, C and the gate
        steps = zip(*(part.split(1, axis) for part, axis in zip(inputs, (2, 2, 1, 1, 2), strict=True)), strict=True)
        return torch.cat([scan(mixer, *step, cache, **options) for step in steps], dim=2)

    library.mamba_scan_forward = by_token
    try:
        yield
    finally:
        library.mamba_scan_forward = scan


# fla-core.


def shorten_fla_autotuning(candidates: int) -> None:
    """Triton compiles every variant of a kernel in order to time it, which for fla's takes minutes. This leaves it the
    most ordinary few of those that fla allows. Kernels that are not found here are tuned in full."""
    from triton.runtime import Autotuner, Heuristics

    def shortlist(prune: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
        return lambda *arguments: sorted(prune(*arguments), key=_oddness)[:candidates]

    for name, module in list(sys.modules.items()):
        for kernel in list(vars(module).values()) if name.startswith("fla.") else ():
            kernel = kernel.fn if isinstance(kernel, Heuristics) else kernel
            if isinstance(kernel, Autotuner) and "prune_configs" not in vars(kernel):
                kernel.prune_configs = shortlist(kernel.prune_configs)


def stop_using_fla() -> None:
    """transformers takes fla's kernel wherever it is installed, and has no switch. Its own code lies underneath."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as library

    library.torch_chunk_gated_delta_rule = inspect.unwrap(library.torch_chunk_gated_delta_rule)


def _oddness(variant: Any) -> tuple[int, ...]:
    """How far a variant is from 4 warps, 2 stages and blocks of 64."""
    blocks = sum(abs(size - 64) for size in variant.kwargs.values() if isinstance(size, int))
    return abs(variant.num_warps - 4), blocks, abs(variant.num_stages - 2)
