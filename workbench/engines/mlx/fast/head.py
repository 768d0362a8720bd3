"""The vocabulary head, on targets alone and in chunks. No logits outlive their chunk."""

from collections.abc import Iterator

import mlx.core as mx
import numpy as np

from workbench.engines.mlx import device
from workbench.engines.mlx.device import Pacer
from workbench.engines.mlx.fast.kernels import token_logprobs
from workbench.engines.mlx.fast.layout import bucket
from workbench.engines.mlx.fast.parts import ModelParts
from workbench.engines.mlx.model.parameters import differentiate
from workbench.engines.mlx.optimizer import Optimizer
from workbench.engines.protocol import Scores


class Head:
    """For one pack: `hidden` has the last layer's output for each target."""

    def __init__(self, parts: ModelParts, hidden: mx.array, tokens: np.ndarray, chunk_size: int) -> None:
        self._logits, self._parameters = parts.logits, parts.head_parameters
        self._hidden, self._tokens, self._chunk_size = hidden, mx.array(tokens.astype(np.int32)), chunk_size

    def score(self) -> Scores:
        pace, logprobs, likeliest = Pacer(), [], []
        for count, (hidden, tokens) in self._chunks(self._hidden, self._tokens):
            logits = self._logits(hidden)
            logprobs.append(token_logprobs(logits, tokens)[:count])
            likeliest.append(is_likeliest(logits, tokens)[:count])
            pace(logprobs[-1], likeliest[-1])
        return Scores(np.array(mx.concatenate(logprobs)), np.array(mx.concatenate(likeliest)))

    def backward(self, weights: np.ndarray, optimizer: Optimizer) -> tuple[mx.array, mx.array]:
        """The log-probabilities, and the gradient of `hidden`."""
        trained = [each for each in self._parameters if each.name in optimizer.parameters]
        pace, logprobs, gradients = Pacer(), [], []
        cotangents = mx.array(-np.asarray(weights, np.float32))
        for count, (hidden, tokens, cotangent) in self._chunks(self._hidden, self._tokens, cotangents):
            (own,), (of_hidden,), of_weights = differentiate(
                lambda hidden, tokens=tokens: [token_logprobs(self._logits(hidden), tokens)],
                [hidden],
                trained,
                [cotangent],
            )
            logprobs.append(own[:count])
            gradients.append(of_hidden[:count])
            pace(logprobs[-1], gradients[-1], optimizer.add(trained, of_weights))
        return mx.concatenate(logprobs), mx.concatenate(gradients)

    def _chunks(self, *arrays: mx.array) -> Iterator[tuple[int, list[mx.array]]]:
        """On a GPU the last is padded, since buffers and plans are reused only for sizes that recur."""
        for start in range(0, len(self._tokens), self._chunk_size):
            count = min(self._chunk_size, len(self._tokens) - start)
            size = count if device.KIND == "cpu" else min(bucket(count), self._chunk_size)
            rows = mx.arange(start, start + size) % len(self._tokens)
            real = mx.arange(size) < count
            yield count, [array[rows] * real if array.ndim == 1 else array[rows] for array in arrays]


def is_likeliest(logits: mx.array, tokens: mx.array) -> mx.array:
    return mx.take_along_axis(logits, tokens[:, None], axis=-1).squeeze(-1) >= logits.max(-1)
