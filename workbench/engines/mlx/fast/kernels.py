"""The operations that hold an exponential: MLX's fused kernels on a GPU, and cheaper equivalents on a CPU."""

import functools
import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from workbench.engines.mlx import device


def elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    """On a GPU, fuse an element-wise function into one kernel that serves all shapes."""
    compiled = mx.compile(function, shapeless=True)

    @functools.wraps(function)
    def call(*arrays: mx.array) -> Any:
        return function(*arrays) if device.KIND == "cpu" else compiled(*arrays)

    return call


def exp(x: mx.array) -> mx.array:
    return _exp_on_cpu(x) if device.KIND == "cpu" else mx.exp(x)


def token_logprobs(logits: mx.array, tokens: mx.array) -> mx.array:
    """logits[token] − logsumexp(logits), in float32. logits: (targets, vocabulary); tokens: (targets,)."""
    if device.KIND != "cpu":
        return -mx.fast.cross_entropy(logits, tokens)
    logits = logits.astype(mx.float32) - mx.stop_gradient(logits.max(-1, keepdims=True))
    return _pick(logits, tokens) - mx.log(_exp_on_cpu(logits).sum(-1))


def is_likeliest(logits: mx.array, tokens: mx.array) -> mx.array:
    return _pick(logits, tokens) >= logits.max(-1)


@mx.custom_function
def swiglu_on_cpu(gate: mx.array, up: mx.array, sigmoid: mx.array) -> mx.array:
    """gate · sigmoid · up, all (tokens, MLP width). The gate's sigmoid is given, so the backward pass can reuse it."""
    return gate * sigmoid * up


@swiglu_on_cpu.vjp
def _swiglu_gradient(inputs: tuple[mx.array, ...], grad_output: mx.array, _: mx.array) -> tuple[mx.array, ...]:
    """grad_gate = grad_output · up · (sigmoid + silu · (1 − sigmoid)), and grad_up = grad_output · silu."""
    gate, up, sigmoid = inputs
    silu = gate * sigmoid
    return grad_output * up * (sigmoid + silu * (1 - sigmoid)), grad_output * silu, mx.zeros_like(sigmoid)


def sigmoid_on_cpu(x: mx.array) -> mx.array:
    return (1 / (1 + mx.power(1 / math.e, x.astype(mx.float32)))).astype(x.dtype)


@mx.custom_function
def _exp_on_cpu(x: mx.array) -> mx.array:
    """`power` calls the C library, which on Linux takes under half the time of MLX's own `exp`."""
    return mx.power(math.e, x)


@_exp_on_cpu.vjp
def _exp_gradient(_: mx.array, grad_output: mx.array, output: mx.array) -> mx.array:
    """grad_x = grad_output · exp(x), of any shape."""
    return grad_output * output


def _pick(logits: mx.array, tokens: mx.array) -> mx.array:
    return mx.take_along_axis(logits, tokens[:, None], axis=-1).squeeze(-1)
