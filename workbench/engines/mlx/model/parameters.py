"""A model's arrays by name, and gradients of functions that read them from their modules."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn


class Parameter(NamedTuple):
    """The place of one array in a model."""

    name: str
    module: nn.Module
    key: str

    def get(self) -> mx.array:
        return self.module[self.key]

    def set(self, array: mx.array | None) -> None:
        self.module[self.key] = array


def parameters_of(model: nn.Module, prefix: str = "") -> list[Parameter]:
    """In the order of their names, which start with `prefix`."""
    found = [
        Parameter(".".join(filter(None, (prefix, path, key))), module, key)
        for path, module in model.named_modules()
        for key, value in module.items()
        if isinstance(value, mx.array) and not key.startswith("_")
    ]
    return sorted(found, key=lambda parameter: parameter.name)


def parameters_in(model: nn.Module, parts: Sequence[nn.Module]) -> list[Parameter]:
    """Those of some of the model's modules."""
    paths = {id(module): path for path, module in model.named_modules()}
    return [parameter for part in parts for parameter in parameters_of(part, paths[id(part)])]


@contextmanager
def swapped(parameters: Sequence[Parameter], arrays: Sequence[mx.array | None]) -> Iterator[None]:
    before = [parameter.get() for parameter in parameters]
    try:
        for parameter, array in zip(parameters, arrays, strict=True):
            parameter.set(array)
        yield
    finally:
        for parameter, array in zip(parameters, before, strict=True):
            parameter.set(array)


def differentiate(
    function: Callable[..., list[mx.array]],
    inputs: Sequence[mx.array],
    trained: Sequence[Parameter],
    cotangents: Sequence[mx.array],
) -> tuple[list[mx.array], list[mx.array], list[mx.array]]:
    """The function's outputs, the gradients of its inputs, and those of the trained parameters."""

    def pure(*arrays: mx.array) -> list[mx.array]:
        with swapped(trained, arrays[len(inputs) :]):
            return function(*arrays[: len(inputs)])

    outputs, gradients = mx.vjp(pure, [*inputs, *(parameter.get() for parameter in trained)], list(cotangents))
    return outputs, gradients[: len(inputs)], gradients[len(inputs) :]
