"""AdamW on float32 masters, step for step as PyTorch's."""

from collections.abc import Sequence

import mlx.core as mx

from workbench.config.engine import EngineConfig
from workbench.engines.base import BETAS, EPSILON, Slot
from workbench.engines.mlx.device import compiles
from workbench.engines.mlx.model.names import Named
from workbench.engines.mlx.model.parameters import Parameter


class Optimizer:
    """Gathers the gradients of the trained parameters, and keeps the model's copies of them up to date."""

    def __init__(self, parameters: Sequence[Parameter], config: EngineConfig) -> None:
        self.parameters = {parameter.name: parameter for parameter in parameters}
        self._config = config
        self._adamw = mx.compile(_adamw) if compiles(config) else _adamw
        # What is missing here is zero, or for a master, equal to the model's copy.
        self._slots: dict[Slot, Named] = {"weights": {}, "first_moment": {}, "second_moment": {}, "gradients": {}}

    def trained_among(self, parameters: Sequence[Parameter]) -> list[Parameter]:
        return [parameter for parameter in parameters if parameter.name in self.parameters]

    def get(self, slot: Slot, name: str) -> mx.array:
        if name in self._slots[slot]:
            return self._slots[slot][name]
        weight = self.parameters[name].get()
        return weight.astype(mx.float32) if slot == "weights" else mx.zeros(weight.shape)

    def read(self, slot: Slot) -> Named:
        return {name: self.get(slot, name) for name in self.parameters}

    def write(self, slot: Slot, arrays: Named) -> None:
        self._slots[slot].update(arrays)
        for name, array in arrays.items() if slot == "weights" else ():
            self.parameters[name].set(array.astype(self.parameters[name].get().dtype))

    def add(self, parameters: Sequence[Parameter], gradients: Sequence[mx.array]) -> list[mx.array]:
        """Returns the new sums, to be evaluated."""
        names = [parameter.name for parameter in parameters]
        sums = {name: self.get("gradients", name) + new for name, new in zip(names, gradients, strict=True)}
        self.write("gradients", sums)
        return list(sums.values())

    def clear(self) -> None:
        self._slots["gradients"] = {}

    def update(self, lr: float, step: int) -> float:
        """Returns the gradient's norm. Waiting for it is the one wait of a step: the update itself is only started."""
        for slot in self._slots:  # all memory is claimed first, so that running out of it changes nothing
            self._slots[slot] = self.read(slot)
        total = mx.stack([gradient.square().sum() for gradient in self._slots["gradients"].values()]).sum()
        mx.eval(total, self._slots)
        norm, limit = total.item() ** 0.5, self._config.max_grad_norm

        clip = min(1.0, limit / (norm + 1e-6)) if limit else 1.0
        factors = clip, 1 - lr * self._config.weight_decay, lr / (1 - BETAS[0] ** step), (1 - BETAS[1] ** step) ** -0.5
        scalars = [mx.array(factor) for factor in factors]
        for name in self.parameters:
            updated = self._adamw(*(arrays.pop(name) for arrays in self._slots.values()), *scalars)
            for slot, array in zip(self._slots, updated, strict=False):
                self.write(slot, {name: array})
        mx.async_eval(self._slots, [parameter.get() for parameter in self.parameters.values()])
        return norm


def _adamw(
    weight: mx.array, first: mx.array, second: mx.array, gradient: mx.array, *factors: mx.array
) -> tuple[mx.array, mx.array, mx.array]:
    """m ← β₁ m + (1 − β₁) g,  v ← β₂ v + (1 − β₂) g²,  w ← decay · w − step size · m ÷ (√v · correction + ε)."""
    clip, decay, step_size, second_correction = factors
    gradient = gradient * clip
    first = BETAS[0] * first + (1 - BETAS[0]) * gradient
    second = BETAS[1] * second + (1 - BETAS[1]) * gradient.square()
    return decay * weight - step_size * first / (second.sqrt() * second_correction + EPSILON), first, second
