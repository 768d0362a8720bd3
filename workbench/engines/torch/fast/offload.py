"""Main memory as an extension of an NVIDIA card's."""

from types import SimpleNamespace

import torch
from torch import Tensor

_SLAB = 2**25  # bytes. Pinned memory comes in powers of two, so a tensor in one block could take twice its size


class Offloader:
    """A stack of tensors in main memory. They travel on a stream of their own, while the card computes.

    The top of the stack stays on the card: a tensor leaves when the next is pushed, and returns when that is popped.
    """

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        self._stored: list[tuple[torch.Size, torch.dtype, list[Tensor]]] = []
        self._top: Tensor | None = None

    def push(self, x: Tensor) -> None:
        self._join()
        self._top = x = x.contiguous()
        with torch.cuda.stream(self._stream):
            self._stored.append((x.shape, x.dtype, [slab.to("cpu", non_blocking=True) for slab in _slabs(x)]))

    def pop(self) -> Tensor:
        x, self._top = self._top, None
        assert x is not None
        self._stored.pop()
        if self._stored:
            shape, dtype, slabs = self._stored[-1]
            self._top = torch.empty(shape, dtype=dtype, device=x.device)
        self._join()
        if self._top is not None:
            with torch.cuda.stream(self._stream):
                for place, slab in zip(_slabs(self._top), slabs, strict=True):
                    place.copy_(slab, non_blocking=True)
        return x

    def _join(self) -> None:
        """Each stream waits for what the other has been given so far. The host waits for neither."""
        torch.cuda.current_stream().wait_stream(self._stream)
        self._stream.wait_stream(torch.cuda.current_stream())


def in_main_memory(weight: Tensor) -> Tensor:
    """A copy that kernels take for a tensor on the card, and read across the bus. It suits an embedding, of which a
    pass reads each token's row once."""
    pinned = torch.empty(weight.shape, dtype=weight.dtype, pin_memory=True).copy_(weight)
    interface = {"shape": (pinned.nbytes,), "typestr": "|u1", "data": (pinned.data_ptr(), False), "version": 2}
    mapped = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface, owner=pinned), device=weight.device)
    return mapped.view(weight.dtype).view(weight.shape)


def _slabs(x: Tensor) -> tuple[Tensor, ...]:
    return x.view(-1).split(_SLAB // x.element_size())
