"""The vocabulary head, on targets only and in chunks. No logits are kept.

For a target t with hidden state h:  z = h Wᵀ + b,  logprob = z[t] − logsumexp(z),  and the gradient of −logprob by z is
softmax(z) − onehot(t). A soft cap puts cap · tanh(z / cap) in place of z, and multiplies that by 1 − tanh²(z / cap).
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from workbench.engines.torch.fast.kernels import multiply
from workbench.engines.torch.model.quantized import QuantizedTable


@dataclass(frozen=True)
class Head:
    """`hidden` is (targets, hidden size) throughout, and `targets` their tokens."""

    module: nn.Module  # linear, with a weight of (vocabulary, hidden size)
    softcap: float | None
    triton: bool = False  # whether the gradient takes our own kernel

    @property
    def device(self) -> torch.device:
        return (self.module.codes if isinstance(self.module, QuantizedTable) else self.module.weight).device

    def logits(self, hidden: Tensor) -> Tensor:
        """(targets, vocabulary), in the model's dtype."""
        if isinstance(self.module, QuantizedTable):
            logits = self.module.project(hidden)
        else:
            logits = multiply(hidden, self.module.weight)
        if self.module.bias is not None:
            logits += self.module.bias
        return logits.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else logits

    def score(self, hidden: Tensor, targets: Tensor, chunk: int) -> tuple[Tensor, Tensor]:
        """Each target's log-probability, and whether it is the likeliest token."""
        logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
        likeliest = torch.empty_like(logprobs, dtype=torch.bool)
        for rows in _chunks(len(hidden), chunk):
            every = _log_softmax(self.logits(hidden[rows]).float())
            logprobs[rows] = every.gather(1, targets[rows, None])[:, 0]
            likeliest[rows] = logprobs[rows] >= every.amax(-1)
            del every
        return logprobs, likeliest

    def score_with_gradient(self, hidden: Tensor, targets: Tensor, chunk: int) -> tuple[Tensor, Tensor]:
        """Each target's log-probability, and the gradient of its negative by its hidden state: grad_z W.

        An objective's weights only scale these rows, so they can be chosen afterwards with no second pass.
        """
        logprobs, grad_hidden = hidden.new_empty(len(hidden), dtype=torch.float32), torch.empty_like(hidden)
        for rows in _chunks(len(hidden), chunk):
            logprobs[rows], grad_logits = self._differentiate(hidden[rows], targets[rows])
            if isinstance(self.module, QuantizedTable):
                grad_hidden[rows] = self.module.project_back(grad_logits)
            else:
                torch.mm(grad_logits, self.module.weight, out=grad_hidden[rows])
            del grad_logits
        return logprobs, grad_hidden

    def add_gradient(self, hidden: Tensor, targets: Tensor, weights: Tensor, chunk: int) -> None:
        """For full fine-tuning:  grad_W += grad_zᵀ (weights · h),  grad_b += grad_zᵀ weights."""
        for rows in _chunks(len(hidden), chunk):
            grad_logits = self._differentiate(hidden[rows], targets[rows])[1]
            self.module.weight.grad.addmm_(grad_logits.T, (hidden[rows] * weights[rows, None]).to(hidden.dtype))
            if self.module.bias is not None:
                self.module.bias.grad.addmv_(grad_logits.T, weights[rows].to(hidden.dtype))
            del grad_logits

    def _differentiate(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probabilities, and grad_z as (targets, vocabulary) in the model's dtype."""
        logits = self.logits(hidden)
        cap_derivative = 1 - (logits / self.softcap).square_() if self.softcap else None
        logprobs = self._cross_entropy(logits, targets)
        return logprobs, logits if cap_derivative is None else logits.mul_(cap_derivative)

    def _cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The log-probabilities. `logits` is overwritten with softmax − onehot(target)."""
        if self.triton:
            from workbench.engines.torch.fast import triton_kernels

            return triton_kernels.cross_entropy(logits, targets)
        every = _log_softmax(logits.float())
        logprobs = every.gather(1, targets[:, None])
        # The one is subtracted before rounding to bf16, which would lose a small difference.
        torch.exp(every, out=logits).scatter_(1, targets[:, None], logprobs.expm1().to(logits.dtype))
        return logprobs[:, 0]


def _chunks(count: int, size: int) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, count, size))


def _log_softmax(logits: Tensor) -> Tensor:
    return torch.log_softmax(logits, -1, out=None if logits.is_mps else logits)  # in place is untried on MPS
