"""Linear layers in 4 or 8 bits. bitsandbytes quantizes them; we dequantize one at a time and multiply in full."""

from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

_TABLE_ROWS = 16384  # dequantized at once


def bitsandbytes_config(bits: int, dtype: torch.dtype) -> Any:
    if bits == 8:
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)


def replace_quantized(model: nn.Module, dtype: torch.dtype) -> None:
    for name, module in list(model.named_modules()):
        if type(module).__name__ in ("Linear4bit", "Linear8bitLt"):
            model.set_submodule(name, QuantizedLinear(module, dtype))


def quantize_embeddings(model: nn.Module, bits: int) -> None:
    """Replace the embedding and the head. Tied ones share their codes."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    rows = _quantized_layer(embedding.weight.data, bits)
    columns = rows if head.weight is embedding.weight else _quantized_layer(head.weight.data, bits)
    model.set_input_embeddings(QuantizedEmbedding(rows, embedding.weight.dtype, getattr(embedding, "embed_scale", 1)))
    model.set_output_embeddings(table := QuantizedTable(columns, head.weight.dtype))
    table.bias = None if head.bias is None else head.bias.data


def quantize(matrix: Tensor, bits: int) -> "QuantizedLinear":
    return QuantizedLinear(_quantized_layer(matrix, bits), matrix.dtype)


def _quantized_layer(matrix: Tensor, bits: int) -> Any:
    """As transformers quantizes a linear layer: bitsandbytes' parameters do it when they are moved to a device."""
    from bitsandbytes.nn import Int8Params, Params4bit

    if bits == 8:
        weight = Int8Params(matrix.cpu(), requires_grad=False, has_fp16_weights=False)
    else:
        weight = Params4bit(matrix, requires_grad=False, quant_type="nf4", compress_statistics=False)
    layer = SimpleNamespace(weight=weight.to(matrix.device), bias=None)
    layer.out_features, layer.in_features = matrix.shape
    return layer


class QuantizedLinear(nn.Module):
    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        from bitsandbytes.functional import dequantize_blockwise

        super().__init__()
        self.shape, self.dtype = (layer.out_features, layer.in_features), dtype
        self.bias = None if layer.bias is None else layer.bias.data.to(dtype)
        self.codes = layer.weight.data
        state = getattr(layer.weight, "quant_state", None)
        self.blocks = (state.blocksize, state.quant_type) if state else None
        if state is None:
            rows = layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB
            self.scales = rows.to(self.codes.device, torch.float32)[:, None] / 127
        elif state.nested:
            self.scales = (dequantize_blockwise(state.absmax, state.state2) + state.offset).float()
        else:
            self.scales = state.absmax

    def dequantize(self, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = torch.empty(self.shape, dtype=self.dtype, device=self.codes.device)
        return self._unpack(self.codes, self.scales, out)

    def _unpack(self, codes: Tensor, scales: Tensor, out: Tensor) -> Tensor:
        if self.blocks is None:
            return torch.mul(codes, scales, out=out)
        operation, arguments = torch.ops.bitsandbytes.dequantize_4bit, (*self.blocks, out.shape, out.dtype)
        if not out.is_cuda:
            return out.copy_(operation.default(codes, scales, *arguments))
        operation.out(codes, scales, *arguments, out=out)
        return out

    def forward(self, x: Tensor) -> Tensor:
        return _Multiply.apply(x, self)


class QuantizedTable(QuantizedLinear):
    """A matrix with a row for each token, which is too large to be dequantized at once."""

    def rows(self, chosen: Tensor | slice) -> Tensor:
        codes, scales = (array.view(self.shape[0], -1)[chosen] for array in (self.codes, self.scales))
        out = torch.empty(len(codes), self.shape[1], dtype=self.dtype, device=codes.device)
        return (
            self._unpack(codes.view(-1, 1), scales.view(-1), out) if self.blocks else self._unpack(codes, scales, out)
        )

    def project(self, x: Tensor) -> Tensor:
        """x Wᵀ"""
        out = x.new_empty(*x.shape[:-1], self.shape[0])
        for block in self._row_blocks():
            out[..., block] = x @ self.rows(block).T
        return out

    def project_back(self, grad_out: Tensor) -> Tensor:
        """grad_out W"""
        grad_x = grad_out.new_zeros(*grad_out.shape[:-1], self.shape[1], dtype=torch.float32)
        for block in self._row_blocks():
            grad_x += grad_out[..., block] @ self.rows(block)
        return grad_x.to(grad_out.dtype)

    def _row_blocks(self) -> list[slice]:
        return [slice(start, start + _TABLE_ROWS) for start in range(0, self.shape[0], _TABLE_ROWS)]


class QuantizedEmbedding(QuantizedTable):
    def __init__(self, layer: Any, dtype: torch.dtype, multiplier: Tensor | float) -> None:
        super().__init__(layer, dtype)
        self.multiplier = float(torch.as_tensor(multiplier).to(dtype))  # Gemma's embedding scales its rows

    def forward(self, x: Tensor) -> Tensor:
        return self.rows(x.flatten()).unflatten(0, x.shape) * self.multiplier


class _Multiply(torch.autograd.Function):
    """Dequantizes again for the backward pass, where autograd would keep every matrix."""

    @staticmethod
    def forward(context: Any, x: Tensor, layer: QuantizedLinear) -> Tensor:
        context.layer = layer
        return functional.linear(x, layer.dequantize(), layer.bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ context.layer.dequantize(), None
