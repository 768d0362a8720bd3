"""The general fast path: mlx-lm's own decoder layers, cut in two at their call of attention.

The tokens go through a layer as a batch of one-token rows, each at its own offset, as in batched generation. `project`
stops the layer when it asks for attention. `finish` runs it again and hands it the answer, and since MLX is lazy, the
queries, keys and values of that second run are never computed.
"""

import contextlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from workbench.engines.mlx.compat import attention_replaced_by
from workbench.engines.mlx.fast.layers import Layer
from workbench.engines.mlx.fast.tape import Tape
from workbench.engines.mlx.model.corrections import wrapped
from workbench.engines.mlx.model.parameters import parameters_in


@dataclass(frozen=True)
class _Window:
    """Takes the place of a mask."""

    size: int | None


class _Offsets:
    """Takes the place of a layer's cache. It holds no keys or values, and tells each row's position."""

    def __init__(self, offset: mx.array) -> None:
        self.offset = offset

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        return keys, values

    def make_mask(self, length: int, window_size: int | None = None, **_: Any) -> _Window:
        return _Window(window_size)


class _Enough(Exception):
    """Ends a forward pass early, with what it has computed."""


class LibraryLayer(Layer):
    """Its one constant is the tokens' positions."""

    def __init__(self, model: nn.Module, index: int, tape: Tape) -> None:
        self.module, self.kind, self._tape = model.layers[index], "full", tape
        self.project_parameters = self.finish_parameters = parameters_in(model, [self.module])
        self.signature = _settings_of(self.module)
        self._call: Callable[[mx.array, mx.array], mx.array]

    def project(self, x: mx.array, *constants: mx.array) -> list[mx.array]:
        def stop(*heads: mx.array, **_: Any) -> None:
            raise _Enough(*heads)  # each (tokens, heads, 1, size)

        try:
            with attention_replaced_by(stop):
                self._call(x[:, None], *constants)
        except _Enough as stopped:
            return [heads.squeeze(2) for heads in stopped.args]
        raise AssertionError("the probe has seen this layer attend")

    def finish(self, x: mx.array, mixed: mx.array, *gates: mx.array) -> list[mx.array]:
        with contextlib.ExitStack() as before_attention:
            before_attention.enter_context(self._tape.paused())  # what the tape keeps would be computed

            def answer(*_: Any, **__: Any) -> mx.array:
                before_attention.close()
                return mixed[:, :, None]

            with attention_replaced_by(answer):
                return [self._call(x[:, None], mx.zeros(len(x), mx.int32)).squeeze(1)]

    def probe(self, call: Callable[..., mx.array], *positional: Any, **named: Any) -> mx.array:
        """Learn from the model's call of this layer how to call it, and from that its window and scale."""
        x, positional = _input_of(positional, named), positional[1:]
        calls = []

        def attend(queries: mx.array, _: mx.array, values: mx.array, **options: Any) -> mx.array:
            calls.append(options)
            return mx.zeros((*queries.shape[:-1], values.shape[-1]), queries.dtype)

        def call_at(x: mx.array, positions: mx.array) -> mx.array:
            def moved(argument: Any) -> Any:
                return _Offsets(positions) if isinstance(argument, _Offsets) else argument

            return self.module(x, *map(moved, positional), **{name: moved(value) for name, value in named.items()})

        if any(isinstance(argument, mx.array) for argument in (*positional, *named.values())):
            raise NotImplementedError("a layer takes further arrays from its model")
        with attention_replaced_by(attend):
            out = call(x, *positional, **named)
        if len(calls) != 1 or not isinstance(calls[0].get("mask"), _Window):
            raise NotImplementedError("a layer doesn't attend by a plain call of MLX's attention")
        self._call, self.scale, self.window = call_at, calls[0]["scale"], calls[0]["mask"].size
        self.kind, self.sinks = "sliding" if self.window else "full", calls[0].get("sinks")
        return out


class LibraryDecoderParts:
    def __init__(self, model: nn.Module, tape: Tape) -> None:
        self._model = model
        self.layers = [LibraryLayer(model, index, tape) for index in range(len(model.layers))]
        with contextlib.ExitStack() as stack:
            for layer in self.layers:
                stack.enter_context(wrapped(layer.module, layer.probe))
            self._run(mx.arange(2), mx.arange(2))

    def embed(self, tokens: mx.array, positions: mx.array) -> mx.array:
        def stop(call: Any, *positional: Any, **named: Any) -> None:
            raise _Enough(_input_of(positional, named))

        try:
            with wrapped(self.layers[0].module, stop):
                self._run(tokens, positions)
        except _Enough as stopped:
            return stopped.args[0].squeeze(1)
        raise AssertionError("the probe has seen the model call its first layer")

    def constants(self, tokens: mx.array, positions: mx.array, length: int) -> Callable[[Layer], list[mx.array]]:
        return lambda layer: [positions]

    def _run(self, tokens: mx.array, positions: mx.array) -> None:
        self._model(tokens[:, None], cache=[_Offsets(positions) for _ in self.layers])


def _input_of(positional: tuple[Any, ...], named: dict[str, Any]) -> mx.array:
    """A layer's first argument. If that is given by name, it is taken out of `named`."""
    return positional[0] if positional else named.pop(next(iter(named)))


def _settings_of(layer: nn.Module) -> Hashable:
    """All that tells a layer from another besides its weights, such as a rotary base or a switch."""
    settings: list[Hashable] = []
    for path, module in sorted(layer.named_modules(), key=lambda named: named[0]):
        settings.append((path, type(module).__name__))
        for key, value in {**vars(module), **module}.items():
            if isinstance(value, bool | int | float | str) and key != "_number":  # which only seeds dropout
                settings.append((key, value))
            elif isinstance(value, mx.array) and key.startswith("_"):
                settings.append((key, str(value.tolist())))
    return tuple(settings)
