"""The vocabulary head, on targets only and in chunks. No logits are kept."""

from collections.abc import Iterator

import torch
from torch import Tensor

from workbench.engines.torch.fast.kernels import multiply
from workbench.engines.torch.fast.parts import ModelParts


def score(hidden: Tensor, parts: ModelParts, targets: Tensor, chunk: int) -> tuple[Tensor, Tensor]:
    """Each target's log-probability, and whether it is the likeliest token."""
    found = [(own[:, 0], own[:, 0] >= every.amax(-1)) for _, every, own, _ in _chunks(hidden, parts, targets, chunk)]
    return torch.cat([part[0] for part in found]), torch.cat([part[1] for part in found])


def score_with_slopes(hidden: Tensor, parts: ModelParts, targets: Tensor, chunk: int) -> tuple[Tensor, Tensor]:
    """Each target's log-probability, and the gradient of its negative by its hidden state.

    An objective's weights only scale these rows, so they can be chosen afterwards with no second pass.
    """
    logprobs, slopes = hidden.new_empty(len(hidden), dtype=torch.float32), torch.empty_like(hidden)
    for rows, every, own, grad_cap in _chunks(hidden, parts, targets, chunk):
        logprobs[rows] = own[:, 0]
        torch.mm(_errors(every, own, targets[rows], hidden.dtype, grad_cap), parts.head, out=slopes[rows])
        del every, grad_cap
    return logprobs, slopes


def add_gradient(hidden: Tensor, parts: ModelParts, targets: Tensor, weights: Tensor, chunk: int) -> None:
    """The head's own gradient, for full fine-tuning."""
    for rows, every, own, grad_cap in _chunks(hidden, parts, targets, chunk):
        errors = _errors(every, own, targets[rows], hidden.dtype, grad_cap)
        parts.head.grad.addmm_(errors.T, (hidden[rows] * weights[rows, None]).to(hidden.dtype))
        if parts.head_bias is not None:
            parts.head_bias.grad.addmv_(errors.T, weights[rows].to(hidden.dtype))


def _chunks(
    hidden: Tensor, parts: ModelParts, targets: Tensor, chunk: int
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor | None]]:
    """The rows, the log-probabilities of every token, those of the targets, and a soft cap's derivative."""
    for start in range(0, len(hidden), chunk):
        rows = slice(start, start + chunk)
        every, grad_cap = multiply(hidden[rows], parts.head).float(), None
        if parts.head_bias is not None:
            every += parts.head_bias
        if cap := parts.logit_softcap:  # y = cap · tanh(x / cap), so dy/dx = 1 - tanh²
            every.div_(cap).tanh_()
            grad_cap = every.square().neg_().add_(1).to(hidden.dtype)
            every.mul_(cap)
        every = torch.log_softmax(every, -1, out=None if every.is_mps else every)  # in place is untried on MPS
        yield rows, every, every.gather(1, targets[rows, None]), grad_cap
        del every, grad_cap


def _errors(every: Tensor, own: Tensor, targets: Tensor, dtype: torch.dtype, grad_cap: Tensor | None) -> Tensor:
    """Probabilities, less one at the target. That difference is taken before rounding to bf16."""
    errors = torch.exp(every, out=every if dtype == every.dtype else torch.empty_like(every, dtype=dtype))
    errors.scatter_(1, targets[:, None], own.expm1().to(dtype))
    return errors if grad_cap is None else errors.mul_(grad_cap)
