"""A mixture's experts in 4 or 8 bits. transformers stacks them in tensors that its own quantization passes over."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from workbench.engines.torch import compat
from workbench.engines.torch.model.quantized import QuantizedLinear, quantize

# Each stacked tensor, and the layers that it holds for every expert, named as in a checkpoint.
_STACKED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class QuantizedExperts(nn.ModuleList):
    def __init__(self, experts: list[nn.ModuleDict], activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__(experts)
        self._activate = functools.partial(activation)  # a bare module would count as one more expert

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`chosen` and `weights` are (tokens, experts for each token)."""
        order, out = chosen.flatten().argsort(stable=True), torch.zeros_like(x)
        counts = chosen.flatten().bincount(minlength=len(self)).tolist()
        for expert, places in zip(self, order.split(counts), strict=True):
            if len(places):
                inputs = x[rows := places // chosen.shape[1]]
                result = expert.down_proj(self._activate(expert.gate_proj(inputs)) * expert.up_proj(inputs))
                out.index_add_(0, rows, (result * weights.flatten()[places, None]).to(x.dtype))
        return out


@contextmanager
def quantizing_experts(bits: int) -> Iterator[Callable[[nn.Module], None]]:
    """Around `from_pretrained`: quantizes each stack as it is read. Gives the function that puts them in the model."""
    found: dict[nn.Module, dict[str, list[QuantizedLinear]]] = defaultdict(dict)

    def on_parameter(module: nn.Module, name: str, stack: nn.Parameter) -> None:
        if name in _STACKED and compat.was_read_from_a_file(stack):
            for kind, matrices in zip(_STACKED[name], stack.data.chunk(len(_STACKED[name]), dim=1), strict=True):
                found[module][kind] = [quantize(matrix, bits) for matrix in matrices]
            stack.data = stack.new_zeros(()).expand(stack.shape)

    def install(model: nn.Module) -> None:
        for name, module in list(model.named_modules()):
            if kinds := found.get(module):
                experts = [
                    nn.ModuleDict(zip(kinds, layers, strict=True)) for layers in zip(*kinds.values(), strict=True)
                ]
                model.set_submodule(name, QuantizedExperts(experts, module.act_fn))

    with compat.without_allocator_warmup(), nn.modules.module.register_module_parameter_registration_hook(on_parameter):
        yield install
