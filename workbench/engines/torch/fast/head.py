"""The vocabulary head, on targets only and in chunks. No logits are kept."""

from collections.abc import Iterator

import torch
from torch import Tensor

from workbench.engines.torch.fast.kernels import multiply


def score(hidden: Tensor, weight: Tensor, targets: Tensor, chunk: int) -> tuple[Tensor, Tensor]:
    """Each target's log-probability, and whether it is the likeliest token."""
    parts = [(own[:, 0], own[:, 0] >= every.amax(-1)) for _, every, own in _chunks(hidden, weight, targets, chunk)]
    return torch.cat([part[0] for part in parts]), torch.cat([part[1] for part in parts])


def score_with_slopes(hidden: Tensor, weight: Tensor, targets: Tensor, chunk: int) -> tuple[Tensor, Tensor]:
    """Each target's log-probability, and the gradient of its negative by its hidden state.

    An objective's weights only scale these rows, so they can be chosen afterwards with no second pass.
    """
    logprobs, slopes = hidden.new_empty(len(hidden), dtype=torch.float32), torch.empty_like(hidden)
    for rows, every, own in _chunks(hidden, weight, targets, chunk):
        logprobs[rows] = own[:, 0]
        torch.mm(_errors(every, own, targets[rows], weight.dtype), weight, out=slopes[rows])
        del every
    return logprobs, slopes


def add_gradient(hidden: Tensor, weight: Tensor, targets: Tensor, weights: Tensor, chunk: int) -> None:
    """The head's own gradient, for full fine-tuning."""
    for rows, every, own in _chunks(hidden, weight, targets, chunk):
        weighted = (hidden[rows] * weights[rows, None]).to(weight.dtype)
        weight.grad.addmm_(_errors(every, own, targets[rows], weight.dtype).T, weighted)


def _chunks(hidden: Tensor, weight: Tensor, targets: Tensor, chunk: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """The rows, the log-probabilities of every token, and those of the targets."""
    for start in range(0, len(hidden), chunk):
        rows = slice(start, start + chunk)
        every = multiply(hidden[rows], weight).float()
        every = torch.log_softmax(every, -1, out=None if every.is_mps else every)  # in place is untried on MPS
        yield rows, every, every.gather(1, targets[rows, None])
        del every


def _errors(every: Tensor, own: Tensor, targets: Tensor, dtype: torch.dtype) -> Tensor:
    """Probabilities, less one at the target. That difference is taken before rounding to bf16."""
    errors = torch.exp(every, out=every if dtype == every.dtype else torch.empty_like(every, dtype=dtype))
    return errors.scatter_(1, targets[:, None], own.expm1().to(dtype))
