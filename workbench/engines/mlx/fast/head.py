"""The vocabulary head, on targets alone and in chunks. No logits outlive their chunk.

`hidden` is (targets, width), the last layer's output, and `tokens` is (targets,), what each of them predicts.
"""

from collections.abc import Iterator

import mlx.core as mx
import numpy as np

from workbench.engines.memory import Plan
from workbench.engines.mlx import device
from workbench.engines.mlx.fast.kernels import is_likeliest, token_logprobs
from workbench.engines.mlx.fast.layout import bucket, pad_rows
from workbench.engines.mlx.fast.parts import ModelParts
from workbench.engines.mlx.model.parameters import differentiate
from workbench.engines.mlx.optimizer import Optimizer
from workbench.engines.protocol import Scores


def score(parts: ModelParts, hidden: mx.array, tokens: np.ndarray, plan: Plan) -> Scores:
    pace, logprobs, likeliest = device.Pacer(plan.overlaps_chunks), [], []
    for count, (rows, targets) in _chunks(plan.loss_chunk, hidden, mx.array(tokens.astype(np.int32))):
        logits = parts.logits(rows)
        logprobs.append(token_logprobs(logits, targets)[:count])
        likeliest.append(is_likeliest(logits, targets)[:count])
        del logits
        pace(logprobs[-1], likeliest[-1])
    return Scores(np.array(mx.concatenate(logprobs)), np.array(mx.concatenate(likeliest)))


def backward(
    parts: ModelParts, hidden: mx.array, tokens: np.ndarray, weights: np.ndarray, plan: Plan, optimizer: Optimizer
) -> tuple[mx.array, mx.array]:
    """The log-probabilities, and the gradient of `hidden` for the loss −Σ weight · logprob:

    grad_logits = weight · (softmax(logits) − one_hot(token))        (targets, vocabulary)
    """
    trained = optimizer.trained_among(parts.head_parameters)
    pace, logprobs, grad_hidden = device.Pacer(plan.overlaps_chunks), [], []
    per_target = hidden, mx.array(tokens.astype(np.int32)), mx.array(-np.asarray(weights, np.float32))
    for count, (rows, targets, grad_logprobs) in _chunks(plan.loss_chunk, *per_target):
        (chunk_logprobs,), (grad_rows,), gradients = differentiate(
            lambda rows, targets=targets: [token_logprobs(parts.logits(rows), targets)],
            [rows],
            trained,
            [grad_logprobs],
        )
        logprobs.append(chunk_logprobs[:count])
        grad_hidden.append(grad_rows[:count])
        pace(logprobs[-1], grad_hidden[-1], optimizer.add(trained, gradients))
    joined = mx.concatenate(logprobs), mx.concatenate(grad_hidden)
    mx.async_eval(joined)
    return joined


def _chunks(size: int, *arrays: mx.array) -> Iterator[tuple[int, list[mx.array]]]:
    """Each chunk's count of targets, and its rows. On a GPU the last is padded with zeros, since buffers and plans are
    reused only for sizes that recur."""
    for start in range(0, len(arrays[0]), size):
        count = min(size, len(arrays[0]) - start)
        padding = 0 if device.KIND == "cpu" else min(bucket(count), size) - count
        yield count, [pad_rows(array[start : start + count], 0, padding) for array in arrays]
