"""A gated MLP with LoRA on an NVIDIA card.

Its inner tensors are five times as wide as the rest of a layer, and each of LoRA's thin products would read or write
one of them whole. Here those products are part of the activation's kernel, so each is gone through once a pass.
"""

import torch
from torch import Tensor
from torch.nn import functional

from workbench.engines.torch.fast import triton_kernels
from workbench.engines.torch.fast.projection import Projection, run_with_own_backward
from workbench.engines.torch.model.lora import Adapters

MOST_RANK = 32  # beyond which the kernels' sums don't fit in registers


class FusedMlp:
    """`down(gate_up(x))`, of two projections that have LoRA throughout."""

    def __init__(self, gate_up: Projection, down: Projection, adapters: Adapters, activation: str) -> None:
        self._gate_up, self._down, self._adapters, self._activation = gate_up, down, adapters, activation

    def __call__(self, x: Tensor, unread: bool) -> Tensor:
        return run_with_own_backward(self, x, unread)

    def forward(self, x: Tensor, unread: bool = False) -> tuple[Tensor, ...]:
        """The output, and what `backward` needs beside x."""
        narrow = torch.mm(x, self._gate_up.a.T)
        both = functional.linear(x, self._gate_up.matrix(), self._gate_up.bias)
        product, narrow_down = triton_kernels.gate(both, self._gate_adapters(narrow), self._activation)
        out = self._down.output(product, narrow_down if self._adapters.enabled else None, unread)
        return out, narrow, both, narrow_down

    def backward(self, x: Tensor, narrow: Tensor, both: Tensor, narrow_down: Tensor, grad_out: Tensor) -> Tensor:
        """As `Projection.backward`, for the two in turn. Overwrites `both`."""
        gate_up, down = self._gate_up, self._down
        grad_results = grad_out @ down.matrix(), down.back_through_b(narrow_down, grad_out)
        grad_narrow, grad_b, grad_a_down = triton_kernels.gate_backward(
            both, self._gate_adapters(narrow), self._activation, *grad_results
        )
        del grad_results
        grad_narrow = grad_narrow.to(x.dtype)
        down.grad_a.add_(grad_a_down)
        gate_up.grad_b.add_(grad_b)
        gate_up.grad_a.addmm_(grad_narrow.T, x)
        return torch.mm(grad_narrow, gate_up.a).addmm_(both, gate_up.matrix())

    def _gate_adapters(self, narrow: Tensor) -> triton_kernels.GateAdapters:
        # The base model takes the same kernel, so that it rounds exactly as a new adapter does.
        scale = float(self._adapters.scale) if self._adapters.enabled else 0.0
        return triton_kernels.GateAdapters(narrow, self._gate_up.b, self._down.a, scale)
