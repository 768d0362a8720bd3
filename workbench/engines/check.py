"""The check at load: a tiny tree goes forward and backward through the fast path and the library's own model."""

from typing import NamedTuple

import numpy as np

from workbench.data.examples import Example, TokenSequence
from workbench.data.packing import LEAST_SHARED, Pack, make_pack

# Rounding stays below these. A leak, a wrong position or a faulty kernel comes near 1.
TOLERANCE = {"float32": 0.005, "bfloat16": 0.15}
GRADIENT_TOLERANCE = {"float32": 0.05, "bfloat16": 0.4}
SAMPLED = 512  # entries of each gradient that are compared: a whole model's would not fit in memory twice


class Result(NamedTuple):
    """Of a pack on one path."""

    logprobs: np.ndarray
    gradients: list[np.ndarray]  # a sample of each trained weight's; none for a model that is not trained


class Differences(NamedTuple):
    """Between the two paths, as shares of the plain path's values."""

    logprobs: float
    gradients: float

    @classmethod
    def between(cls, fast: Result, plain: Result) -> "Differences":
        logprobs = np.sqrt(np.mean((fast.logprobs - plain.logprobs) ** 2)) / (plain.logprobs.std() + 1e-12)
        return cls(float(logprobs), _gradient_difference(fast.gradients, plain.gradients))

    def fault(self, dtype: str) -> str | None:
        """Written so that NaN fails."""
        if not self.logprobs <= TOLERANCE[dtype]:
            return f"the fast path's log-probabilities differ from the library's by {self.logprobs:.2g} of their spread"
        if not self.gradients <= GRADIENT_TOLERANCE[dtype]:
            return f"the fast path's gradients differ from the library's by {self.gradients:.2g} of their size"
        return None


def tiny_tree(vocabulary: int, prefix_length: int = LEAST_SHARED) -> Pack:
    """A prefix with two branches. Kernels for decoding take up to 8 queries, and those for training work in tiles of
    32, so one branch is shorter than the first and the other longer than the second."""
    random = np.random.default_rng(0)
    prefix, *branches = (random.integers(0, min(vocabulary, 5000), size) for size in (prefix_length, 7, 44))
    sequences = [np.append(prefix, branch) for branch in branches]
    return make_pack([Example((TokenSequence(tokens, np.ones(len(tokens), bool)),)) for tokens in sequences])


def sample_stride(size: int) -> int:
    """Odd, so that the sample doesn't keep to a few columns of a matrix."""
    return size // SAMPLED | 1


def _gradient_difference(fast: list[np.ndarray], plain: list[np.ndarray]) -> float:
    """The root mean square of the weights' relative errors, so that a fault in attention's small gradients shows."""
    if not plain:
        return 0.0 if all(np.isfinite(gradient).all() for gradient in fast) else np.inf
    errors = np.array([np.linalg.norm(first - second) for first, second in zip(fast, plain, strict=True)])
    sizes = np.array([np.linalg.norm(gradient) for gradient in plain])
    # A new adapter's A has no gradient, and one such as a key bias's is zero but for rounding.
    counted = (sizes != 0) | (errors != 0)
    floor = 0.01 * sizes.mean() + 1e-30
    return float(np.sqrt(np.mean((errors / np.maximum(sizes, floor))[counted] ** 2))) if counted.any() else 0.0
