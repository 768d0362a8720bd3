"""The operations that hold an exponential: MLX's fused kernels on a GPU, and cheaper equivalents on a CPU."""

import math

import mlx.core as mx

from workbench.engines.mlx import device


def causal_attention(queries: mx.array, keys: mx.array, values: mx.array, scale: float, window: int | None) -> mx.array:
    """All are (tokens, heads, size), and the last query belongs to the last key."""
    if device.KIND == "cpu":
        return _attention_on_cpu(queries * scale, keys, values, window)
    heads_first = (array.swapaxes(0, 1)[None] for array in (queries, keys, values))
    window_size = window if window and window < len(keys) else -1
    mixed = mx.fast.scaled_dot_product_attention(*heads_first, scale=scale, mask="causal", window_size=window_size)
    return mixed.squeeze(0).swapaxes(0, 1)


def token_logprobs(logits: mx.array, tokens: mx.array) -> mx.array:
    if device.KIND != "cpu":
        return -mx.fast.cross_entropy(logits, tokens)
    logits = _below_zero(logits)
    return mx.take_along_axis(logits, tokens[:, None], axis=-1).squeeze(-1) - mx.log(_exp(logits).sum(-1))


@mx.custom_function
def swiglu_on_cpu(gate: mx.array, up: mx.array, sigmoid: mx.array) -> mx.array:
    """Takes the gate's sigmoid ready-made, so that the backward pass can reuse it."""
    return gate * sigmoid * up


@swiglu_on_cpu.vjp
def _swiglu_gradient(inputs: tuple[mx.array, ...], cotangent: mx.array, _: mx.array) -> tuple[mx.array, ...]:
    gate, up, sigmoid = inputs
    silu = gate * sigmoid
    return cotangent * up * (sigmoid + silu * (1 - sigmoid)), cotangent * silu, mx.zeros_like(sigmoid)


def sigmoid_on_cpu(x: mx.array) -> mx.array:
    return (1 / (1 + mx.power(1 / math.e, x.astype(mx.float32)))).astype(x.dtype)


@mx.custom_function
def _exp(x: mx.array) -> mx.array:
    """`power` calls the C library, which on Linux takes under half the time of MLX's own `exp`."""
    return mx.power(math.e, x)


@_exp.vjp
def _exp_gradient(_: mx.array, cotangent: mx.array, output: mx.array) -> mx.array:
    return cotangent * output


def _below_zero(scores: mx.array) -> mx.array:
    return scores.astype(mx.float32) - mx.stop_gradient(scores.max(-1, keepdims=True))


def _attention_on_cpu(queries: mx.array, keys: mx.array, values: mx.array, window: int | None) -> mx.array:
    length, heads, size = queries.shape
    key_heads = keys.shape[1]
    # The query heads that share a key head go through one product.
    scores = queries.swapaxes(0, 1).reshape(key_heads, -1, size) @ keys.transpose(1, 2, 0)
    scores = scores.reshape(heads, length, -1) + _causal_bias(length, len(keys), window)
    weights = _exp(_below_zero(scores)).reshape(key_heads, -1, len(keys))
    mixed = (weights @ values.swapaxes(0, 1)) / weights.sum(-1, keepdims=True)
    return mixed.reshape(heads, length, -1).swapaxes(0, 1).astype(queries.dtype)


def _causal_bias(queries: int, keys: int, window: int | None) -> mx.array:
    """For one block of queries. No CPU kernel has a causal mode."""
    distance = mx.arange(keys - queries, keys)[:, None] - mx.arange(keys)
    return mx.where((distance >= 0) & (distance < (window or keys)), 0.0, -mx.inf)
