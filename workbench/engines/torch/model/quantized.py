"""Linear layers in 4 or 8 bits. bitsandbytes quantizes them; we dequantize one at a time and multiply in full."""

from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional


def bitsandbytes_config(bits: int, dtype: torch.dtype) -> Any:
    if bits == 8:
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)


def replace_quantized(model: nn.Module, dtype: torch.dtype) -> None:
    for name, module in list(model.named_modules()):
        if type(module).__name__ in ("Linear4bit", "Linear8bitLt"):
            model.set_submodule(name, QuantizedLinear(module, dtype))


def quantize(matrix: Tensor, bits: int) -> "QuantizedLinear":
    """As transformers quantizes a linear layer: bitsandbytes' parameters do it when they are moved to a device."""
    from bitsandbytes.nn import Int8Params, Params4bit

    if bits == 8:
        weight = Int8Params(matrix.cpu(), requires_grad=False, has_fp16_weights=False)
    else:
        weight = Params4bit(matrix, requires_grad=False, quant_type="nf4", compress_statistics=False)
    layer = SimpleNamespace(weight=weight.to(matrix.device), bias=None)
    layer.out_features, layer.in_features = matrix.shape
    return QuantizedLinear(layer, matrix.dtype)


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
        if self.blocks is None:
            return torch.mul(self.codes, self.scales, out=out)
        operation, arguments = torch.ops.bitsandbytes.dequantize_4bit, (*self.blocks, self.shape, out.dtype)
        if not out.is_cuda:
            return out.copy_(operation.default(self.codes, self.scales, *arguments))
        operation.out(self.codes, self.scales, *arguments, out=out)
        return out

    def forward(self, x: Tensor) -> Tensor:
        return _Multiply.apply(x, self)


class _Multiply(torch.autograd.Function):
    """Dequantizes again for the backward pass, where autograd would keep every matrix."""

    @staticmethod
    def forward(context: Any, x: Tensor, layer: QuantizedLinear) -> Tensor:
        context.layer = layer
        return functional.linear(x, layer.dequantize(), layer.bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ context.layer.dequantize(), None
