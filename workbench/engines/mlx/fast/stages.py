"""A token-wise part of a layer, as a forward and a backward function that can be compiled.

Compiling a whole step would trace it again for every new tree. A stage sees only rows of tokens, padded to one of a few
sizes, and gets its weights as arguments, so that all layers of a kind share one trace for each size.
"""

import re
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import mlx.core as mx

from workbench.engines.mlx.fast.tape import Tape
from workbench.engines.mlx.model.parameters import Parameter, differentiate, swapped
from workbench.engines.mlx.optimizer import Optimizer

Arrays = list[mx.array]


class Call(NamedTuple):
    inputs: Arrays
    constants: Arrays  # passed after the inputs, and given no gradient
    dropout_key: mx.array | None


class Stage:
    def __init__(
        self, function: Callable[..., Arrays], parameters: Sequence[Parameter], optimizer: Optimizer, tape: Tape
    ) -> None:
        self._function, self._parameters, self._optimizer, self._tape = function, parameters, optimizer, tape
        self.trained = optimizer.trained_among(parameters)
        self._forward, self._backward = self._pure_forward, self._pure_backward

    def compile(self, compiled: dict[Hashable, "Stage"], kind: Hashable) -> None:
        """Take the traces of the first stage in `compiled` of this kind whose weights have these names and shapes."""
        trained = {parameter.name for parameter in self.trained}
        signature = (
            kind,
            *(
                (re.sub(r".*?\.\d+\.", "", weight.name, count=1), weight.name in trained, weight.get().shape)
                for weight in self._parameters
            ),
        )
        first = compiled.setdefault(signature, self)
        if first is self:
            self._forward, self._backward = mx.compile(self._pure_forward), mx.compile(self._pure_backward)
        else:
            self._forward, self._backward = first._forward, first._backward

    def forward(self, call: Call, record: bool) -> tuple[Arrays, Arrays]:
        """The outputs, and if `record`, the products that `backward` would otherwise compute again."""
        return self._forward(self._weights(), *call, record)

    def backward(self, call: Call, recorded: Arrays, grad_outputs: Arrays) -> tuple[Arrays, Arrays]:
        """Adds to the weights' gradients. Returns those of the inputs, and the new sums, to be evaluated."""
        names = [parameter.name for parameter in self.trained]
        sums = [self._optimizer.get("gradients", name) for name in names]
        grad_inputs, sums = self._backward(self._weights(), *call, recorded, grad_outputs, sums)
        self._optimizer.write("gradients", dict(zip(names, sums, strict=True)))
        return grad_inputs, sums

    def _weights(self) -> Arrays:
        return [parameter.get() for parameter in self._parameters]

    def _pure_forward(
        self, weights: Arrays, inputs: Arrays, constants: Arrays, key: mx.array | None, record: bool
    ) -> tuple[Arrays, Arrays]:
        with swapped(self._parameters, weights), self._tape.recording(key) as recorded:
            return self._function(*inputs, *constants), recorded if record else []

    def _pure_backward(
        self,
        weights: Arrays,
        inputs: Arrays,
        constants: Arrays,
        key: mx.array | None,
        recorded: Arrays,
        grad_outputs: Arrays,
        sums: Arrays,
    ) -> tuple[Arrays, Arrays]:
        with swapped(self._parameters, weights), self._tape.replaying(key, recorded):
            _, grad_inputs, grad_weights = differentiate(
                lambda *inputs: self._function(*inputs, *constants), inputs, self.trained, grad_outputs
            )
        return grad_inputs, [total + new for total, new in zip(sums, grad_weights, strict=True)]
