"""Changing what some of the library's modules do, for a while."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint


@contextmanager
def overridden(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module in forwards:
            del module.forward


def checkpointed(layers: Iterable[nn.Module]) -> AbstractContextManager[None]:
    """The library's own switch works just in training mode, which would turn its dropout on."""
    return overridden({layer: functools.partial(checkpoint, layer.forward, use_reentrant=False) for layer in layers})
