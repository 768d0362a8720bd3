"""Linear layers that read the same input, with their LoRA, as one product and with a backward pass of our own."""

import functools
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn

from workbench.engines.torch.fast import kernels
from workbench.engines.torch.model.loading import matrix_shape
from workbench.engines.torch.model.lora import Adapters
from workbench.engines.torch.model.quantized import QuantizedLinear


class Projection:
    """The layers' outputs side by side. With an `activation`, the input is a gated MLP's gates and ups, and their
    product is made again for the backward pass rather than kept."""

    def __init__(self, layers: Sequence[nn.Module], adapters: Adapters | None, activation: str | None = None) -> None:
        self.layers, self.activation = layers, activation
        self.sizes = [matrix_shape(layer)[0] for layer in layers]
        self._columns = [slice(*span) for span in pairwise(accumulate(self.sizes, initial=0))]
        self._adapters = adapters
        self.low_ranks = (
            [adapters.by_layer[layer] for layer in layers if layer in adapters.by_layer] if adapters else []
        )
        quantized = {isinstance(layer, QuantizedLinear) for layer in layers}
        self.fused = (
            adapters is not None  # else the layers themselves may be trained
            and len(quantized) == 1
            and len(self.low_ranks) in (0, len(layers))
            and not any(lora.magnitude is not None or adapters.dropout for lora in self.low_ranks)
        )
        self._weight = self.bias = None
        if self.fused and quantized == {False}:
            self._weight = torch.cat([layer.weight for layer in layers]) if layers[1:] else layers[0].weight.data
            for layer, part in zip(layers, self._weight.split(self.sizes), strict=True):
                layer.weight.data = part
        if self.fused and layers[0].bias is not None:
            self.bias = torch.cat([layer.bias for layer in layers])

    def __call__(self, x: Tensor, unread: bool = False) -> Tensor:
        """An `unread` output is wanted only for its backward pass, so its values may be left out."""
        if self.fused:
            return run_with_own_backward(self, x, unread)
        if self.activation:
            gates, ups = x.chunk(2, dim=-1)
            x = kernels.ACTIVATIONS[self.activation][0](gates) * ups
        return torch.cat([layer(x) for layer in self.layers], dim=-1) if self.layers[1:] else self.layers[0](x)

    def forward(self, x: Tensor, unread: bool = False) -> tuple[Tensor, Tensor | None]:
        """The output, and the input as A has narrowed it."""
        if self.activation:
            x = kernels.gate(x, self.activation)
        narrow = torch.mm(x, self.a.T) if self.low_ranks and self._adapters and self._adapters.enabled else None
        return self.output(x, narrow, unread), narrow

    def output(self, x: Tensor, narrow: Tensor | None, unread: bool) -> Tensor:
        """x Wᵀ + bias + scale · narrow Bᵀ"""
        adapters, shape = self._adapters, (len(x), sum(self.sizes))
        if unread:
            return x.new_zeros(()).expand(shape)
        # The bias and LoRA go first: the large product then adds to them for free, and rounds as it does without LoRA.
        if self.bias is None:
            out = x.new_zeros(shape) if narrow is None else x.new_empty(shape)
        else:
            out = self.bias.repeat(len(x), 1)
        if narrow is not None and adapters:
            keep_bias = 0 if self.bias is None else 1
            for columns, ranks, b in self._parts:
                out[:, columns].addmm_(narrow[:, ranks], b.T, beta=keep_bias, alpha=adapters.scale)
        return kernels.multiply(x, self.matrix(), onto=out)

    def backward(self, x: Tensor, narrow: Tensor | None, grad_out: Tensor) -> Tensor:
        """The input's gradient. Those of A and B are added in place.

        out = x Wᵀ + scale · narrow Bᵀ,  where narrow = x Aᵀ      x (tokens, inputs), narrow (tokens, rank)
        grad_narrow = scale · grad_out B                          grad_out (tokens, outputs), B (outputs, rank)
        grad_B = scale · grad_outᵀ narrow,  grad_A = grad_narrowᵀ x,  grad_x = grad_out W + grad_narrow A
        """
        if narrow is None:
            grad_x = grad_out @ self.matrix()
        else:
            grad_narrow = self.back_through_b(narrow, grad_out)
            grad_x = torch.mm(grad_narrow, self.a).addmm_(grad_out, self.matrix())
        if self.activation:
            x, grad_x = kernels.gate_backward(x, grad_x, self.activation)
        if narrow is not None:
            self.grad_a.addmm_(grad_narrow.T, x)
        return grad_x

    def back_through_b(self, narrow: Tensor, grad_out: Tensor) -> Tensor:
        """grad_narrow. B's gradient is added in place."""
        assert self._adapters
        scale, grad_narrow = self._adapters.scale, torch.empty_like(narrow)
        for (columns, ranks, b), lora in zip(self._parts, self.low_ranks, strict=True):
            part = grad_out[:, columns]
            grad_narrow[:, ranks].addmm_(part, b, beta=0, alpha=scale)
            if part.is_cpu:  # where a wide product takes half the time of a tall one
                lora.b.grad.add_((narrow[:, ranks].T @ part).T, alpha=scale)
            else:
                lora.b.grad.addmm_(part.T, narrow[:, ranks], alpha=scale)
        return grad_narrow

    @functools.cached_property
    def _parts(self) -> list[tuple[slice, slice, Tensor]]:
        """Each layer's columns of the output and of the narrowed input, and its B."""
        rank = len(self.low_ranks[0].a)
        return [
            (columns, slice(index * rank, (index + 1) * rank), lora.b.detach())
            for index, (columns, lora) in enumerate(zip(self._columns, self.low_ranks, strict=True))
        ]

    @functools.cached_property
    def a(self) -> Tensor:
        return self._joined("a")

    @functools.cached_property
    def grad_a(self) -> Tensor:
        return self._joined("a", gradients=True)

    @functools.cached_property
    def b(self) -> Tensor:
        return self._joined("b")

    @functools.cached_property
    def grad_b(self) -> Tensor:
        return self._joined("b", gradients=True)

    def _joined(self, name: Literal["a", "b"], gradients: bool = False) -> Tensor:
        """All the layers' A or B as one matrix."""
        assert self._adapters
        return self._adapters.parameters.joined([getattr(lora, name) for lora in self.low_ranks], gradients)

    def matrix(self) -> Tensor:
        if self._weight is not None:
            return self._weight
        first = self.layers[0]
        joined = torch.empty(sum(self.sizes), first.shape[1], dtype=first.dtype, device=first.codes.device)
        for layer, rows in zip(self.layers, self._columns, strict=True):
            layer.dequantize(joined[rows])
        return joined


def run_with_own_backward(operation: Any, x: Tensor, unread: bool) -> Tensor:
    """`operation.forward(x, unread)` gives the output and what to keep. Autograd then gets the gradient of x from
    `operation.backward(x, *kept, grad_out)`."""
    return _OwnBackward.apply(x, operation, unread) if x.requires_grad else operation.forward(x)[0]


class _OwnBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, operation: Any, unread: bool) -> Tensor:
        out, *kept = operation.forward(x, unread)
        context.operation = operation
        context.save_for_backward(x, *kept)
        return out

    @staticmethod
    def backward(context: Any, grad_out: Tensor) -> tuple[Tensor, None, None]:
        return context.operation.backward(*context.saved_tensors, grad_out), None, None
