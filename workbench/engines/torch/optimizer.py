"""The trained weights, end to end in a few flat buffers, so that an update takes a handful of kernels."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from workbench.engines.base import BETAS, EPSILON, Slot
from workbench.engines.protocol import Arrays
from workbench.engines.torch import compat

_ROW = 1024


class Parameters:
    """Float32 masters, and the working copies that the model computes with. In float32 the two are one."""

    def __init__(self, parameters: dict[str, nn.Parameter], dtype: torch.dtype, device: torch.device) -> None:
        self._parameters = parameters
        self._spans, size = {}, 0
        for name, parameter in parameters.items():
            self._spans[name] = slice(size, size + parameter.numel())
            size += parameter.numel()
        self._masters = torch.zeros(-(-size // _ROW) * _ROW, device=device)
        for name, master in self.views("weights").items():
            master.copy_(parameters[name].detach())
        self._working = self._masters.to(dtype)
        for name, view in self._split(self._working).items():
            parameters[name].data = view

    @functools.cached_property
    def _gradients(self) -> Tensor:
        return torch.zeros_like(self._masters)

    @functools.cached_property
    def _working_gradients(self) -> Tensor:
        return self._gradients if self._working is self._masters else torch.zeros_like(self._working)

    @functools.cached_property
    def _moments(self) -> Tensor:
        return self._masters.new_zeros(2, len(self._masters))

    def views(self, slot: Slot) -> dict[str, Tensor]:
        if slot in ("first_moment", "second_moment"):
            return self._split(self._moments[0 if slot == "first_moment" else 1])
        return self._split(self._masters if slot == "weights" else self._gradients)

    def read(self, slot: Slot) -> Arrays:
        return {name: view.to("cpu", copy=True).numpy() for name, view in self.views(slot).items()}

    def write(self, slot: Slot, arrays: Arrays) -> None:
        for name, view in self.views(slot).items():
            view.copy_(torch.from_numpy(np.array(arrays[name])))
        self._working.copy_(self._masters)

    def joined(self, parameters: Sequence[nn.Parameter], gradients: bool = False) -> Tensor:
        """Neighbouring matrices, or their gradients, as one matrix."""
        buffer = self._working_gradients if gradients else self._working
        rows, start = sum(map(len, parameters)), parameters[0].storage_offset()
        assert parameters[-1].storage_offset() + parameters[-1].numel() == start + rows * parameters[0].shape[1]
        return buffer[start : start + rows * parameters[0].shape[1]].view(rows, -1)

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """Around a pack's backward pass, which adds into each parameter's `grad`."""
        if next(iter(self._parameters.values())).grad is None:
            for name, view in self._split(self._working_gradients).items():
                self._parameters[name].requires_grad_().grad = view
        yield
        if self._working_gradients is not self._gradients:
            self._gradients.add_(self._working_gradients)
            self._working_gradients.zero_()

    @contextmanager
    def replaced_by(self, other: Tensor) -> Iterator[None]:
        """Compute with a `snapshot` for a while."""
        current = self.snapshot()
        self._working.copy_(other)
        try:
            yield
        finally:
            self._working.copy_(current)

    def snapshot(self) -> Tensor:
        return self._working.clone()

    def all_gradients(self) -> Tensor:
        return self._gradients

    def update(self, step: int, lr: float, weight_decay: float, max_norm: float) -> Tensor:
        """AdamW. Returns the gradients' norm before clipping."""
        first, second = self._moments
        # Row by row, since one sum over millions of numbers loses digits.
        norm = self._gradients.view(-1, _ROW).norm(dim=1).square().sum().sqrt()
        if max_norm:
            self._gradients.mul_((max_norm / (norm + 1e-6)).clamp(max=1))
        settings = {"lr": lr, "beta1": BETAS[0], "beta2": BETAS[1], "eps": EPSILON, "weight_decay": weight_decay}
        compat.adamw(self._masters, self._gradients, first, second, step, **settings)
        self._working.copy_(self._masters)
        self._gradients.zero_()
        return norm

    def clear_gradients(self) -> None:
        self._gradients.zero_()
        self._working_gradients.zero_()

    def _split(self, buffer: Tensor) -> dict[str, Tensor]:
        return {name: buffer[span].view(self._parameters[name].shape) for name, span in self._spans.items()}
