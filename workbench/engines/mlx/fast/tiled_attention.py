"""Attention where no fused kernel serves: a block of queries against one tile of keys at a time.

Only a tile's scores ever exist, whatever the sequence's length. With q already multiplied by the scale:

    S = q kᵀ        P = exp(S − logsumexp(S))        output = P v

Arguments and results are (tokens, heads, size). Inside, the query heads that share a key head go through one product,
as (key heads, group · queries, size).
"""

from typing import NamedTuple

import mlx.core as mx

from workbench.engines.mlx.fast.kernels import elementwise, exp


class Scoring(NamedTuple):
    """How a layer's products of queries and keys become its weights."""

    scale: float
    softcap: float | None = None  # S = cap · tanh(q kᵀ / cap)
    sinks: mx.array | None = None  # (heads,): the score of one more key, whose value is zero

    def capped(self, scores: mx.array) -> mx.array:
        return self.softcap * mx.tanh(scores / self.softcap) if self.softcap else scores


class Tile(NamedTuple):
    queries: int
    keys: int
    distance: int  # from the tile's first key forward to the block's first query
    window: int | None

    @property
    def scores(self) -> int:
        return self.queries * self.keys

    def masked(self, scores: mx.array) -> mx.array:
        """Scores (key heads, group · queries, keys), with −∞ for keys that lie ahead or outside the window."""
        nearest, farthest = self.distance - self.keys + 1, self.distance + self.queries - 1
        if nearest >= 0 and (self.window is None or farthest < self.window):
            return scores
        distances = mx.arange(self.distance, self.distance + self.queries)[:, None] - mx.arange(self.keys)
        visible = (distances >= 0) & (distances < (self.window or farthest + 1))
        bias = mx.where(visible, 0.0, -mx.inf).astype(scores.dtype)
        return (scores.reshape(-1, self.queries, self.keys) + bias).reshape(scores.shape)


class TiledForward:
    """A running softmax. The first tile must hold the queries' own keys, so that every maximum is finite."""

    def __init__(self, queries: mx.array, scoring: Scoring, key_heads: int) -> None:
        self._count, self._scoring = len(queries), scoring
        self._queries = _grouped(queries * scoring.scale, key_heads)
        self.sums: list[mx.array] = []  # so far: max(S), Σ exp(S − max) and Σ exp(S − max) v

    def add(self, tile: Tile, keys: mx.array, values: mx.array) -> None:
        scores = tile.masked(self._scoring.capped(self._queries @ keys.transpose(1, 2, 0)))
        maximum = scores.max(-1, keepdims=True).astype(mx.float32)
        if self.sums:
            maximum = mx.maximum(maximum, self.sums[0])
        weights, rounded = _weights(scores, maximum)
        total, output = weights.sum(-1, keepdims=True), (rounded @ values.swapaxes(0, 1)).astype(mx.float32)
        if self.sums:
            total, output = (
                _rescaled_sum(new, old, maximum, self.sums[0])
                for new, old in zip((total, output), self.sums[1:], strict=True)
            )
        self.sums = [maximum, total, output]

    def result(self) -> tuple[mx.array, mx.array]:
        """The output, and the logsumexp: (key heads, group · queries, 1)."""
        maximum, total, output = self.sums
        if self._scoring.sinks is not None:
            sinks = mx.repeat(self._scoring.sinks.astype(mx.float32), self._count).reshape(maximum.shape)
            logsumexp = mx.logaddexp(maximum + mx.log(total), sinks)
            return _ungrouped(
                (output * mx.exp(maximum - logsumexp)).astype(self._queries.dtype), self._count
            ), logsumexp
        return _ungrouped((output / total).astype(self._queries.dtype), self._count), maximum + mx.log(total)


class TiledBackward:
    """P is computed again from the logsumexp, and then:

    grad_v = Pᵀ grad_output        grad_S = P · (grad_output vᵀ − Σ grad_output · output)
    grad_k = grad_Sᵀ q             grad_q = scale · grad_S k
    """

    def __init__(
        self, queries: mx.array, scoring: Scoring, output: mx.array, logsumexp: mx.array, grad_output: mx.array
    ) -> None:
        key_heads = len(logsumexp)
        self._count, self._scoring, self._logsumexp = len(queries), scoring, logsumexp
        self._queries, self._grad_output = (
            _grouped(queries * scoring.scale, key_heads),
            _grouped(grad_output, key_heads),
        )
        self._mean = _grouped((grad_output.astype(mx.float32) * output).sum(-1, keepdims=True), key_heads)
        self.sums = mx.array(0.0)  # grad_S k so far, in float32

    def add(self, tile: Tile, keys: mx.array, values: mx.array) -> list[mx.array]:
        """Returns the gradients of the tile's keys and values."""
        scores = self._scoring.capped(self._queries @ keys.transpose(1, 2, 0))
        grad_weights = self._grad_output @ values.transpose(1, 2, 0)
        weights, grad_scores = _softmax_gradient(tile.masked(scores), self._logsumexp, grad_weights, self._mean)
        if self._scoring.softcap:  # d tanh = 1 − tanh²
            grad_scores = grad_scores * (1 - (scores / self._scoring.softcap).square())
        self.sums = self.sums + grad_scores @ keys.swapaxes(0, 1)
        grad_keys = grad_scores.swapaxes(1, 2) @ self._queries
        grad_values = weights.swapaxes(1, 2) @ self._grad_output
        return [grad_keys.swapaxes(0, 1), grad_values.swapaxes(0, 1)]

    def result(self) -> mx.array:
        """The gradient of the queries."""
        return _ungrouped((self.sums * self._scoring.scale).astype(self._queries.dtype), self._count)


@elementwise
def _weights(scores: mx.array, maximum: mx.array) -> tuple[mx.array, mx.array]:
    """In float32 for their sum, and in the model's dtype for the product with the values."""
    weights = exp(scores - maximum)
    return weights, weights.astype(scores.dtype)


@elementwise
def _rescaled_sum(new: mx.array, old: mx.array, new_maximum: mx.array, old_maximum: mx.array) -> mx.array:
    return new + old * mx.exp(old_maximum - new_maximum)


@elementwise
def _softmax_gradient(
    scores: mx.array, logsumexp: mx.array, grad_weights: mx.array, mean: mx.array
) -> tuple[mx.array, mx.array]:
    weights = exp(scores - logsumexp)
    return weights.astype(scores.dtype), (weights * (grad_weights - mean)).astype(scores.dtype)


def _grouped(rows: mx.array, key_heads: int) -> mx.array:
    return rows.swapaxes(0, 1).reshape(key_heads, -1, rows.shape[-1])


def _ungrouped(grouped: mx.array, tokens: int) -> mx.array:
    return grouped.reshape(-1, tokens, grouped.shape[-1]).swapaxes(0, 1)
