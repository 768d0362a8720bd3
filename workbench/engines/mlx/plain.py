"""The plain path: one sequence through mlx-lm's own forward pass. Any model that it loads trains this way."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from workbench.data.packing import Pack
from workbench.engines.memory import Recomputed
from workbench.engines.mlx.device import Pacer
from workbench.engines.mlx.fast.kernels import is_likeliest, token_logprobs
from workbench.engines.mlx.images import EncodedImages, with_images
from workbench.engines.mlx.model.corrections import expect_length, wrapped
from workbench.engines.mlx.model.parameters import Parameter, differentiate, swapped
from workbench.engines.mlx.optimizer import Optimizer
from workbench.engines.protocol import Scores


def score(model: nn.Module, pack: Pack, encoded: EncodedImages | None) -> Scores:
    logits, tokens = _logits(model, pack, encoded), _targets(pack)
    results = token_logprobs(logits, tokens), is_likeliest(logits, tokens)
    mx.eval(results)
    return Scores(*map(np.array, results))


def train(
    model: nn.Module,
    pack: Pack,
    encoded: EncodedImages | None,
    weights: np.ndarray,
    optimizer: Optimizer,
    modes: Sequence[Recomputed],
) -> tuple[mx.array, mx.array | None]:
    """Adds the gradient. Returns the log-probabilities, and the features' gradient. A layer is recomputed
    whole or not at all."""

    def forward(*features: mx.array) -> list[mx.array]:
        images = EncodedImages(encoded.packed_images, *features) if encoded else None
        return [token_logprobs(_logits(model, pack, images), _targets(pack))]

    trained = list(optimizer.parameters.values())
    recomputed = [layer for layer, mode in zip(model.layers, modes, strict=False) if mode != "none"]
    with _training(model, recomputed, trained):
        inputs = [encoded.features] if encoded else []
        (logprobs,), grad_inputs, gradients = differentiate(forward, inputs, trained, [mx.array(-weights)])
    pacer = Pacer()
    mx.eval(logprobs, grad_inputs, optimizer.add(trained, gradients))
    pacer.check_memory()
    return logprobs, grad_inputs[0] if encoded else None


def _logits(model: nn.Module, pack: Pack, encoded: EncodedImages | None) -> mx.array:
    expect_length(model, len(pack.tokens))
    tokens = mx.array(pack.tokens)[None]
    logits = with_images(model, tokens, encoded, range(len(pack.tokens))) if encoded else model(tokens)
    return logits.squeeze(0)[mx.array(pack.target_nodes.astype(np.int32))]


def _targets(pack: Pack) -> mx.array:
    return mx.array(pack.target_tokens.astype(np.int32))


@contextmanager
def _training(model: nn.Module, recomputed: list[nn.Module], trained: list[Parameter]) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in recomputed:
            inside = {id(module) for module in layer.modules()}
            stack.enter_context(
                wrapped(layer, _checkpointed([weight for weight in trained if id(weight.module) in inside]))
            )
        model.train()  # some layers use kernels without a gradient otherwise
        stack.callback(model.eval)
        yield


def _checkpointed(trained: list[Parameter]) -> Callable[..., Any]:
    def wrapper(call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        def pure(weights: list[mx.array], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
            with swapped(trained, weights):
                return call(*arguments, **options)

        return mx.checkpoint(pure)([parameter.get() for parameter in trained], arguments, options)

    return wrapper
