"""Running a layer so that it can be gone back through by hand, keeping as little as the plan says.

Each stage is a small autograd graph of its own, kept or made again. A plain loop goes back through them, so gradient
checkpointing never re-enters autograd, and a recomputed MLP holds one chunk at a time. Each function here returns its
output and the way back: from the output's gradient to the input's. Dropout repeats itself where `seed` does.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from workbench.engines.memory import Recomputed
from workbench.engines.torch.fast.layers import Layer, Stage


def run_layer(
    mix: Stage, layer: Layer, x: Tensor, mode: Recomputed, chunk: int, seed: int | None
) -> tuple[Tensor, Stage]:
    """`mix` is the layer's attention, bound to its context."""
    if mode == "all":
        return skim_layer(mix, layer, x, chunk, seed), recomputation(mix, layer, lambda: x, chunk, seed)
    mixed, back_mix = run(mix, x, mode != "attention", seed)
    out, back_feed = _run_chunks(layer.feed, mixed, mode != "mlp", chunk, seed)
    if mode == "mlp":
        back_feed = functools.partial(_feed_back_again, layer, mixed, chunk, seed)
    return out, lambda grad_out: back_mix(back_feed(grad_out))


def skim_layer(mix: Stage, layer: Layer, x: Tensor, chunk: int, seed: int | None) -> Tensor:
    """The output alone."""
    return _run_chunks(layer.feed, run(mix, x, False, seed)[0], False, chunk, seed)[0]


def recomputation(mix: Stage, layer: Layer, fetch_input: Callable[[], Tensor], chunk: int, seed: int | None) -> Stage:
    """The way back through a layer of which only the input was kept."""

    def back(grad_out: Tensor) -> Tensor:
        mixed, back_mix = run(mix, fetch_input(), True, seed)
        grad_mixed = _feed_back_again(layer, mixed, chunk, seed, grad_out)
        del mixed
        return back_mix(grad_mixed)

    return back


def run(stage: Stage, x: Tensor, keep: bool, seed: int | None) -> tuple[Tensor, Stage]:
    """Unless `keep`, the way back runs the stage again."""
    if seed is not None:
        torch.manual_seed(seed)
    if not keep:
        return stage(x), _later(stage, x, seed)
    x = x.detach().requires_grad_()
    with torch.enable_grad():
        out = stage(x)
    edge = torch.autograd.graph.get_gradient_edge(out)  # unlike `out`, this holds no memory

    def back(grad_out: Tensor) -> Tensor:
        torch.autograd.backward(edge, grad_out)
        return x.grad

    return out.detach(), back


def _run_chunks(stage: Stage, x: Tensor, keep: bool, chunk: int, seed: int | None) -> tuple[Tensor, Stage]:
    if len(x) <= chunk:
        return run(stage, x, keep, _chunk_seed(seed, 0))
    out, backs = torch.empty_like(x), []
    for index, (part, place) in enumerate(zip(x.split(chunk), out.split(chunk), strict=True)):
        result, back = run(stage, part, keep, _chunk_seed(seed, index))
        place.copy_(result)
        backs.append(back)
    return out, functools.partial(_back_chunks, backs, chunk)


def _feed_back_again(layer: Layer, x: Tensor, chunk: int, seed: int | None, grad_out: Tensor) -> Tensor:
    feed = functools.partial(layer.feed, again=True)
    backs = [_later(feed, part, _chunk_seed(seed, index)) for index, part in enumerate(x.split(chunk))]
    return _back_chunks(backs, chunk, grad_out)


def _back_chunks(backs: list[Stage], chunk: int, grad_out: Tensor) -> Tensor:
    """Overwrites `grad_out`."""
    if len(backs) == 1:
        return backs[0](grad_out)
    for back, part in zip(backs, grad_out.split(chunk), strict=True):
        part.copy_(back(part))
    return grad_out


def _later(stage: Stage, x: Tensor, seed: int | None) -> Stage:
    return lambda grad_out: run(stage, x, True, seed)[1](grad_out)


def _chunk_seed(seed: int | None, index: int) -> int | None:
    return None if seed is None else seed + 1 + index
