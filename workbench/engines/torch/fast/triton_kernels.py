"""Our own kernels for NVIDIA cards. Each does in one pass over a large tensor what PyTorch does in several.

Importing this needs Triton, which comes with PyTorch's CUDA builds for Linux.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

# Each activation is f(x) = x · sigmoid(linear · x + cubic · x³).
_ACTIVATIONS = {"silu": (1.0, 0.0), "gelu_pytorch_tanh": (1.5957691216, 1.5957691216 * 0.044715)}


class _Launch(NamedTuple):
    rows: int  # of a tile
    columns: int
    warps: int
    stages: int
    programs: int  # about so many share the work


_FORWARD = _Launch(rows=64, columns=64, warps=4, stages=3, programs=4096)
_BACKWARD = _Launch(rows=64, columns=64, warps=4, stages=3, programs=4096)
_LOGITS_AT_ONCE = 8192


class GateAdapters(NamedTuple):
    """The halves of LoRA that touch an MLP's wide side."""

    narrow: Tensor  # (tokens, 2 · rank): the input times the gate's A and up's A. Only one rank wide if they share an A
    b: Tensor  # (2 · width, rank): the gate's, then up's
    a_down: Tensor  # (rank, width)
    scale: float


def gate(both: Tensor, adapters: GateAdapters, activation: str) -> tuple[Tensor, Tensor]:
    """From the base weights' gates and ups, (tokens, 2 · width): product = f(gate) · up, and product · A_downᵀ.

    LoRA's share of the gates and ups is added on the way, and is never stored.
    """
    tokens, (rank, width) = len(both), adapters.a_down.shape
    row_tiles = triton.cdiv(tokens, _FORWARD.rows)
    span = _span(width, _FORWARD.columns, _FORWARD.programs // row_tiles)
    product = both.new_empty(tokens, width)
    # Summed afterwards and not by atomics, whose order would make a seed's replies differ from run to run.
    shares = both.new_empty(triton.cdiv(width, span), tokens, rank, dtype=torch.float32)
    constants = _constants(adapters, activation, _FORWARD)
    _gate[row_tiles * len(shares),](both, *adapters, product, shares, tokens, span, **constants)
    return product, shares.sum(0).to(both.dtype)


def gate_backward(
    both: Tensor, adapters: GateAdapters, activation: str, grad_product: Tensor, grad_narrow_down: Tensor
) -> list[Tensor]:
    """From the gradients of `gate`'s two results: in float32, those of `narrow`, `b` and `a_down`.

    `both` is overwritten with its own.
    """
    tokens, width = grad_product.shape
    column_tiles = triton.cdiv(width, _BACKWARD.columns)
    span = _span(tokens, _BACKWARD.rows, _BACKWARD.programs // column_tiles)
    grads = [torch.zeros_like(x, dtype=torch.float32) for x in (adapters.narrow, adapters.b, adapters.a_down)]
    arguments = both, *adapters, grad_product, grad_narrow_down, *grads, tokens, span
    _gate_backward[column_tiles, triton.cdiv(tokens, span)](*arguments, **_constants(adapters, activation, _BACKWARD))
    return grads


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The targets' log-probabilities. `logits` is overwritten with softmax − onehot(target)."""
    logprobs = logits.new_empty(len(logits), dtype=torch.float32)
    _cross_entropy[len(logits),](logits, targets.contiguous(), logprobs, logits.shape[1], _LOGITS_AT_ONCE, num_warps=16)
    return logprobs


def _span(size: int, tile: int, parts: int) -> int:
    """How much of `size` one program goes through, in whole tiles."""
    return tile * triton.cdiv(size, tile * max(parts, 1))


def _constants(adapters: GateAdapters, activation: str, launch: _Launch) -> dict[str, float]:
    (rank, width), (linear, cubic) = adapters.a_down.shape, _ACTIVATIONS[activation]
    sizes = {"WIDTH": width, "RANK": rank, "NARROW": adapters.narrow.shape[1]}
    tile = {"ROWS": launch.rows, "COLUMNS": launch.columns, "RANKS": max(16, triton.next_power_of_2(rank))}
    return sizes | tile | {"LINEAR": linear, "CUBIC": cubic, "num_warps": launch.warps, "num_stages": launch.stages}


@triton.jit
def _tile(matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor, stride: tl.constexpr) -> tl.tensor:
    """The addresses of these rows and columns."""
    return matrix + rows[:, None].to(tl.int64) * stride + columns[None, :]


@triton.jit
def _inside(rows: tl.tensor, height: tl.tensor, columns: tl.tensor, width: tl.constexpr) -> tl.tensor:
    return (rows < height)[:, None] & (columns < width)[None, :]


@triton.jit
def _sigmoid(x: tl.tensor, LINEAR: tl.constexpr, CUBIC: tl.constexpr) -> tl.tensor:
    return tl.sigmoid(x * (LINEAR + CUBIC * x * x) if CUBIC > 0 else x)


@triton.jit(do_not_specialize=["tokens"])
def _gate(
    both: tl.tensor,
    narrow: tl.tensor,
    b: tl.tensor,
    a_down: tl.tensor,
    scale: float,
    product: tl.tensor,
    shares: tl.tensor,
    tokens: int,
    span: int,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    NARROW: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANKS: tl.constexpr,
    LINEAR: tl.constexpr,
    CUBIC: tl.constexpr,
) -> None:
    """A program takes a tile's rows through a span of the columns."""
    parts = tl.cdiv(WIDTH, span)
    part = tl.program_id(0) % parts
    rows, ranks = tl.program_id(0) // parts * ROWS + tl.arange(0, ROWS), tl.arange(0, RANKS)
    in_narrow = _inside(rows, tokens, ranks, RANK)
    narrow_gate = tl.load(_tile(narrow, rows, ranks, NARROW), in_narrow, 0.0)
    narrow_up = tl.load(_tile(narrow + NARROW - RANK, rows, ranks, NARROW), in_narrow, 0.0)
    narrow_down = tl.zeros((ROWS, RANKS), tl.float32)
    for start in range(part * span, tl.minimum((part + 1) * span, WIDTH), COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        in_wide, in_b = _inside(rows, tokens, columns, WIDTH), _inside(columns, WIDTH, ranks, RANK)
        b_gate = tl.load(_tile(b, columns, ranks, RANK), in_b, 0.0)
        b_up = tl.load(_tile(b + WIDTH * RANK, columns, ranks, RANK), in_b, 0.0)
        a = tl.load(_tile(a_down, ranks, columns, WIDTH), _inside(ranks, RANK, columns, WIDTH), 0.0)
        places = _tile(both, rows, columns, 2 * WIDTH)
        gates = tl.load(places, in_wide, 0.0) + scale * tl.dot(narrow_gate, b_gate.T)
        ups = tl.load(places + WIDTH, in_wide, 0.0) + scale * tl.dot(narrow_up, b_up.T)
        out = (gates * _sigmoid(gates, LINEAR, CUBIC) * ups).to(a.dtype)
        tl.store(_tile(product, rows, columns, WIDTH), out, in_wide)
        narrow_down = tl.dot(out, a.T, narrow_down)
    tl.store(_tile(shares, part * tokens + rows, ranks, RANK), narrow_down, in_narrow)


@triton.jit(do_not_specialize=["tokens"])
def _gate_backward(
    both: tl.tensor,
    narrow: tl.tensor,
    b: tl.tensor,
    a_down: tl.tensor,
    scale: float,
    grad_product: tl.tensor,
    grad_narrow_down: tl.tensor,
    grad_narrow: tl.tensor,
    grad_b: tl.tensor,
    grad_a_down: tl.tensor,
    tokens: int,
    span: int,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    NARROW: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANKS: tl.constexpr,
    LINEAR: tl.constexpr,
    CUBIC: tl.constexpr,
) -> None:
    """A program takes a tile's columns through a span of the rows. With g = grad_product + grad_narrow_down A_down:

    grad_gate = g · up · df(gate),  grad_up = g · f(gate),  grad_A_down = grad_narrow_downᵀ product
    and for the gate and up alike:  grad_narrow = scale · grad B,  grad_B = scale · gradᵀ narrow
    """
    columns, ranks = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, RANKS)
    in_b, in_a = _inside(columns, WIDTH, ranks, RANK), _inside(ranks, RANK, columns, WIDTH)
    b_gate = tl.load(_tile(b, columns, ranks, RANK), in_b, 0.0)
    b_up = tl.load(_tile(b + WIDTH * RANK, columns, ranks, RANK), in_b, 0.0)
    a = tl.load(_tile(a_down, ranks, columns, WIDTH), in_a, 0.0)
    sum_gate = tl.zeros((COLUMNS, RANKS), tl.float32)
    sum_up = tl.zeros((COLUMNS, RANKS), tl.float32)
    sum_down = tl.zeros((COLUMNS, RANKS), tl.float32)
    first = tl.program_id(1) * span
    for start in range(first, tl.minimum(first + span, tokens), ROWS):
        rows = start + tl.arange(0, ROWS)
        in_wide, in_narrow = _inside(rows, tokens, columns, WIDTH), _inside(rows, tokens, ranks, RANK)
        narrow_gate = tl.load(_tile(narrow, rows, ranks, NARROW), in_narrow, 0.0)
        narrow_up = tl.load(_tile(narrow + NARROW - RANK, rows, ranks, NARROW), in_narrow, 0.0)
        grad_down = tl.load(_tile(grad_narrow_down, rows, ranks, RANK), in_narrow, 0.0)
        places = _tile(both, rows, columns, 2 * WIDTH)
        gates = tl.load(places, in_wide, 0.0) + scale * tl.dot(narrow_gate, b_gate.T)
        ups = tl.load(places + WIDTH, in_wide, 0.0) + scale * tl.dot(narrow_up, b_up.T)
        grad_out = tl.load(_tile(grad_product, rows, columns, WIDTH), in_wide, 0.0) + tl.dot(grad_down, a)

        sigmoid = _sigmoid(gates, LINEAR, CUBIC)
        active = gates * sigmoid
        derivative = sigmoid + active * (1 - sigmoid) * (LINEAR + 3 * CUBIC * gates * gates if CUBIC > 0 else 1.0)
        grad_gates, grad_ups = (grad_out * ups * derivative).to(a.dtype), (grad_out * active).to(a.dtype)
        tl.store(places, grad_gates, in_wide)
        tl.store(places + WIDTH, grad_ups, in_wide)

        sum_gate = tl.dot(grad_gates.T, narrow_gate, sum_gate)
        sum_up = tl.dot(grad_ups.T, narrow_up, sum_up)
        sum_down = tl.dot((active * ups).to(a.dtype).T, grad_down, sum_down)
        places = _tile(grad_narrow, rows, ranks, NARROW)
        tl.atomic_add(places, scale * tl.dot(grad_gates, b_gate), in_narrow, "relaxed")
        tl.atomic_add(places + NARROW - RANK, scale * tl.dot(grad_ups, b_up), in_narrow, "relaxed")
    tl.atomic_add(_tile(grad_b, columns, ranks, RANK), scale * sum_gate, in_b, "relaxed")
    tl.atomic_add(_tile(grad_b + WIDTH * RANK, columns, ranks, RANK), scale * sum_up, in_b, "relaxed")
    tl.atomic_add(_tile(grad_a_down, ranks, columns, WIDTH), sum_down.T, in_a, "relaxed")


@triton.jit
def _cross_entropy(
    logits: tl.tensor, targets: tl.tensor, logprobs: tl.tensor, VOCABULARY: tl.constexpr, AT_ONCE: tl.constexpr
) -> None:
    """A program goes through its row twice: for the logsumexp, and to write the gradient."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCABULARY
    target = tl.load(targets + row)
    chosen = tl.load(logits + target).to(tl.float32)
    greatest, total = chosen, 0.0
    for start in range(0, VOCABULARY, AT_ONCE):
        columns = start + tl.arange(0, AT_ONCE)
        part = tl.load(logits + columns, columns < VOCABULARY, float("-inf")).to(tl.float32)
        greater = tl.maximum(greatest, tl.max(part))
        total = total * tl.exp(greatest - greater) + tl.sum(tl.exp(part - greater))
        greatest = greater
    tl.store(logprobs + row, chosen - greatest - tl.log(total))
    for start in range(0, VOCABULARY, AT_ONCE):
        columns = start + tl.arange(0, AT_ONCE)
        part = tl.load(logits + columns, columns < VOCABULARY).to(tl.float32)
        tl.store(logits + columns, tl.exp(part - greatest) / total - (columns == target), columns < VOCABULARY)
