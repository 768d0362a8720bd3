"""A layer's small operations: Liger's fused kernels on CUDA, and as few passes as PyTorch allows elsewhere."""

import functools
import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from workbench.engines.torch import compat
from workbench.machine import cpu_features

ACTIVATIONS = {
    "silu": (functional.silu, torch.ops.aten.silu_backward.grad_input),
    "gelu_pytorch_tanh": (
        functools.partial(functional.gelu, approximate="tanh"),
        functools.partial(torch.ops.aten.gelu_backward.grad_input, approximate="tanh"),
    ),
}

# Where oneDNN beats BLAS. For a single row, BLAS is the faster on Intel's chips.
_FEW_ROWS = range(2 if "GenuineIntel" in cpu_features() else 1, 65)
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


@functools.cache
def has_triton() -> bool:
    """It builds its launchers with the system's C compiler and Python's headers."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    has_headers = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists()
    return bool(compiler and has_headers and importlib.util.find_spec("triton"))


@functools.cache
def has_liger() -> bool:
    return has_triton() and importlib.util.find_spec("liger_kernel") is not None


def multiply(x: Tensor, weight: Tensor, onto: Tensor | None = None) -> Tensor:
    """`x` times the transposed weight, added in place `onto` a tensor if one is given. Autograd must not need it."""
    if _HAS_ONEDNN and x.is_cpu and x.dtype == torch.float32 and len(x) in _FEW_ROWS:
        # BLAS repacks the weight for every product, which in generation takes longer than the product itself.
        # With the operands swapped, oneDNN reads the weight once, where it lies.
        product = compat.onednn_linear(weight, x.contiguous()).T
        return product.contiguous() if onto is None else onto.add_(product)
    return x @ weight.T if onto is None else onto.addmm_(x, weight.T)


def gate(both: Tensor, activation: str) -> Tensor:
    """activation(gate) · up, from the two side by side."""
    if both.is_cuda and activation == "silu" and has_liger():
        from liger_kernel.ops.swiglu import swiglu_fused_gate_up_forward

        return swiglu_fused_gate_up_forward(both)[1]
    gates, ups = both.chunk(2, dim=-1)
    return ACTIVATIONS[activation][0](gates).mul_(ups)


def gate_backward(both: Tensor, grad_out: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """`gate` once more, and the gradient of `both`, (tokens, 2 · width). Overwrites its arguments.

    With out = f(gate) · up:  grad_gate = grad_out · up · df(gate),  and  grad_up = grad_out · f(gate).
    """
    if both.is_cuda and activation == "silu" and has_liger():
        from liger_kernel.ops.swiglu import swiglu_fused_gate_up_backward

        return gate(both, activation), swiglu_fused_gate_up_backward(both, grad_out, in_place=True)
    forward, backward = ACTIVATIONS[activation]
    gates, ups = both.chunk(2, dim=-1)
    active = forward(gates)
    backward(grad_out * ups, gates, grad_input=gates)
    grad_out.mul_(active)
    active.mul_(ups)
    ups.copy_(grad_out)
    return active, both


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """x / √(mean(x²) + ε) · weight, over the last axis."""
    if x.device.type == "cpu" and x.dtype == torch.float32 and x.requires_grad and not weight.requires_grad:
        return _FrozenNorm.apply(x, weight, epsilon)
    return functional.rms_norm(x, weight.shape, weight, epsilon)


def rotate(queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """RoPE on (tokens, heads, size), over as much of a head as the tables are wide. May overwrite its arguments."""
    if queries.is_cuda and cos.shape[-1] == queries.shape[-1] and has_liger():
        from liger_kernel.ops.rope import LigerRopeFunction

        queries, keys = LigerRopeFunction.apply(queries[None].transpose(1, 2), keys[None].transpose(1, 2), cos, sin)
        return queries.transpose(1, 2).squeeze(0), keys.transpose(1, 2).squeeze(0)
    half = cos.shape[-1] // 2
    cos, sin = cos[:, None, :half], sin[:, None, :half]
    if not torch.is_grad_enabled():
        return _rotated(queries, cos, sin, 1), _rotated(keys, cos, sin, 1)
    return _Rotate.apply(queries, cos, sin), _Rotate.apply(keys, cos, sin)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    """Each pair (x₁, x₂) from a head's two halves becomes (x₁ cos − x₂ sin, x₂ cos + x₁ sin), with sin times `sign`."""
    half, out = cos.shape[-1], x.new_empty(x.shape)
    first, second = x[..., :half], x[..., half : 2 * half]
    torch.mul(first, cos, out=out[..., :half]).addcmul_(second, sin, value=-sign)
    torch.mul(second, cos, out=out[..., half : 2 * half]).addcmul_(first, sin, value=sign)
    if 2 * half < x.shape[-1]:
        out[..., 2 * half :] = x[..., 2 * half :]
    return out


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        context.tables = cos, sin
        return _rotated(x, cos, sin, 1)

    @staticmethod
    def backward(context: Any, grad_out: Tensor) -> tuple[Tensor, None, None]:
        """A rotation's transpose is the rotation by the opposite angle."""
        cos, sin = context.tables
        return _rotated(grad_out, cos, sin, -1), None, None


class _FrozenNorm(torch.autograd.Function):
    """An RMS norm whose weight is not trained. PyTorch's has no fused kernel on the CPU, and takes twice the passes."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = x.norm(dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        context.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(context: Any, grad_out: Tensor) -> tuple[Tensor, None, None]:
        """With s = 1 / √(mean(x²) + ε) and g = grad_out · weight:  grad_x = s · (g − x · s² · mean(g · x))."""
        x, weight, scale = context.saved_tensors  # (..., width), (width,), (..., 1)
        weighted = grad_out * weight
        along = torch.linalg.vecdot(weighted, x)[..., None] * scale.square() / x.shape[-1]
        return weighted.addcmul_(x, along, value=-1).mul_(scale), None, None
