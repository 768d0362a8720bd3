"""A linear layer, quantized or not, with an optional LoRA or DoRA adapter."""

import math

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_unflatten

from workbench.engines.mlx import device
from workbench.engines.mlx.fast.tape import Tape

# From this many rows on, unpacking a quantized weight for a plain product beats MLX's quantized product.
UNPACK_FROM = {"cpu": 4, "cuda": 128, "metal": math.inf}
MOST_UNPACKED = 1 << 28  # weights of one matrix on a GPU: a quantized head would otherwise save no memory at the peak


class Linear(nn.Module):
    """Takes the place of `nn.Linear` and `nn.QuantizedLinear`, and keeps their names for the weights."""

    def __init__(self, base: nn.Module, tape: Tape) -> None:
        super().__init__()
        for key, value in base.items():
            self[key] = value
        self._tape = tape
        for key in ("bits", "group_size", "mode") if "scales" in base else ():
            setattr(self, key, getattr(base, key))

    def adapt(self, scale: float, dropout: float, number: int) -> None:
        """Switch the adapter on. Its arrays are `lora_a` (rank, in), `lora_b` (out, rank) and DoRA's `magnitude`."""
        self._scale, self._dropout, self._number = scale, dropout, number

    def row_norms(self) -> mx.array:
        """Of the weight with the adapter's change. DoRA treats them as constants."""
        weight = unpacked(self).astype(mx.float32)
        if "lora_a" in self:
            weight = weight + self._scale * self.lora_b.astype(mx.float32) @ self.lora_a.astype(mx.float32)
        return mx.linalg.norm(weight, axis=1)

    def __call__(self, x: mx.array) -> mx.array:
        if self.get("lora_a") is None:
            y = self._product(x)
        elif "magnitude" in self:
            dropped = self._drop(x)
            y = self._product(dropped, dropped) * (self.magnitude / self.norms).astype(x.dtype)
            if dropped is not x:  # as in PEFT, dropout touches only the difference from the base layer
                y = y + self._product(x - dropped)
        else:
            y = self._product(x, self._drop(x))
        return y + self.bias if "bias" in self else y

    def _product(self, x: mx.array, for_adapter: mx.array | None = None) -> mx.array:
        if for_adapter is None:
            return self._tape.keep(lambda x, weight: multiply(self, x, weight), x, self.weight)
        narrow = (for_adapter @ self.lora_a.T) * self._scale
        return self._tape.keep(self._adapted_product, x, narrow, self.lora_b)

    def _adapted_product(self, x: mx.array, narrow: mx.array, lora_b: mx.array) -> mx.array:
        return mx.addmm(multiply(self, x, self.weight), narrow, lora_b.T)

    def _drop(self, x: mx.array) -> mx.array:
        if not self._dropout or self._tape.dropout_key is None:
            return x
        kept = mx.random.bernoulli(1 - self._dropout, x.shape, key=self._tape.dropout_key + self._number)
        return x * kept / (1 - self._dropout)


def replace_linear_layers(model: nn.Module, tape: Tape) -> dict[str, Linear]:
    """Returns the new layers by their paths."""
    kinds = nn.Linear, nn.QuantizedLinear
    layers = {path: Linear(module, tape) for path, module in model.named_modules() if type(module) in kinds}
    model.update_modules(tree_unflatten(list(layers.items())))
    return dict(sorted(layers.items()))


def multiply(layer: nn.Module, x: mx.array, weight: mx.array) -> mx.array:
    """`x` times the transposed weight of a linear or embedding layer."""
    if "scales" not in layer:
        return x @ weight.T
    if _is_better_unpacked(layer, x):
        return x @ unpacked(layer).astype(x.dtype).T
    return mx.quantized_matmul(x, layer.weight, layer.scales, layer.get("biases"), **_packing(layer))


def _is_better_unpacked(layer: nn.Module, x: mx.array) -> bool:
    if device.KIND != "cpu" and len(layer.weight) * x.shape[-1] > MOST_UNPACKED:
        return False
    # On CUDA each variant of the quantized product takes half a minute to compile, so only decoding uses it.
    if device.KIND == "cuda" and x.shape[-2] > 1:
        return True
    return x.size // x.shape[-1] >= UNPACK_FROM[device.KIND]


def unpacked(layer: nn.Module) -> mx.array:
    if "scales" not in layer:
        return layer.weight
    return mx.dequantize(layer.weight, layer.scales, layer.get("biases"), **_packing(layer))


def _packing(layer: nn.Module) -> dict[str, int | str]:
    return {"bits": layer.bits, "group_size": layer.group_size, "mode": layer.mode}
