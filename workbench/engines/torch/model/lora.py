"""LoRA and DoRA as hooks on the library's linear layers. This is the plain way; `projection` is the fast one."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from workbench.engines.adapter import MAGNITUDE, PREFIX, A, Adapter, B
from workbench.engines.torch.model.loading import matrix
from workbench.engines.torch.optimizer import Parameters


@dataclass(frozen=True)
class LowRank:
    a: nn.Parameter
    b: nn.Parameter
    magnitude: nn.Parameter | None


class Adapters:
    def __init__(self, adapter: Adapter, layers: dict[str, nn.Module], dtype: torch.dtype, device: torch.device):
        self.scale, self.dropout = adapter.scale, adapter.settings.dropout
        self.enabled, self.training = True, False
        self.by_layer: dict[nn.Module, LowRank] = {}
        self._hooks = []
        named = {
            name: nn.Parameter(torch.tensor(array, device=device), False) for name, array in adapter.weights.items()
        }
        names = [PREFIX + name for name in layers if PREFIX + name + A in named]
        for name in names:
            layer = layers[name.removeprefix(PREFIX)]
            if adapter.method == "dora" and name + MAGNITUDE not in named:
                named[name + MAGNITUDE] = nn.Parameter(matrix(layer).float().norm(dim=1), False)
            self.by_layer[layer] = LowRank(named[name + A], named[name + B], named.get(name + MAGNITUDE))
            self._hooks.append(layer.register_forward_hook(self._adapt))
        # All A first, in the model's order, so that those of q, k and v make one matrix.
        ordered = [name + part for part in (A, B, MAGNITUDE) for name in names if name + part in named]
        self.parameters = Parameters({name: named[name] for name in ordered}, dtype, device)

    def remove(self) -> None:
        """Leave the layers as they were."""
        for hook in self._hooks:
            hook.remove()

    def _adapt(self, layer: nn.Module, inputs: tuple[Tensor], base: Tensor) -> Tensor:
        if not self.enabled:
            return base
        low_rank, x = self.by_layer[layer], functional.dropout(inputs[0], self.dropout, self.training)
        change = functional.linear(functional.linear(x.to(low_rank.a.dtype), low_rank.a) * self.scale, low_rank.b)
        if low_rank.magnitude is None:
            return base + change
        with torch.no_grad():  # DoRA takes the norm for a constant
            norm = torch.addmm(matrix(layer), low_rank.b, low_rank.a, alpha=self.scale).norm(dim=1, dtype=torch.float32)
        if self.training and self.dropout:
            unbiased = layer.forward(x) if layer.bias is None else layer.forward(x) - layer.bias
        else:
            unbiased = base if layer.bias is None else base - layer.bias
        stretch = (low_rank.magnitude / norm - 1).to(base.dtype)
        return base + change + stretch * (unbiased + change)
