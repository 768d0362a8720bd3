"""Carries costly results from a forward pass to its backward pass.

`mx.vjp` runs a function's forward pass again, so going backward one stage at a time would compute everything twice.
But MLX is lazy: where the tape supplies a result, the product behind it is traced and never evaluated.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import mlx.core as mx


class Tape:
    """Shared by a model's linear layers. Outside `recording` and `replaying` it does nothing."""

    def __init__(self) -> None:
        self.dropout_key: mx.array | None = None
        self._recorded: list[mx.array] | None = None
        self._to_replay: list[mx.array] = []

    @contextmanager
    def recording(self, dropout_key: mx.array | None) -> Iterator[list[mx.array]]:
        self.dropout_key, self._recorded = dropout_key, []
        try:
            yield self._recorded
        finally:
            self.dropout_key = self._recorded = None

    @contextmanager
    def replaying(self, dropout_key: mx.array | None, recorded: list[mx.array]) -> Iterator[None]:
        """With nothing recorded, all is computed again, under the same dropout."""
        self.dropout_key, self._to_replay = dropout_key, list(recorded)
        try:
            yield
        finally:
            self.dropout_key, self._to_replay = None, []

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Nothing is recorded or replayed meanwhile."""
        before, self._recorded, self._to_replay = (self._recorded, self._to_replay), None, []
        try:
            yield
        finally:
            self._recorded, self._to_replay = before

    def keep(self, function: Callable[..., mx.array], *inputs: mx.array) -> mx.array:
        """`function(*inputs)`. The inputs must include every array that needs a gradient."""
        if self._to_replay:
            return _with_known_result(function, self._to_replay.pop(0))(*inputs)
        result = function(*inputs)
        if self._recorded is not None:
            self._recorded.append(result)
        return result


def _with_known_result(function: Callable[..., mx.array], result: mx.array) -> Callable[..., mx.array]:
    """`function` with its result given, and still grad_inputs = vjp(function, inputs, grad_output)."""

    def gradient(inputs: mx.array | tuple[mx.array, ...], grad_output: mx.array, _: mx.array) -> list[mx.array]:
        return mx.vjp(function, [inputs] if isinstance(inputs, mx.array) else list(inputs), [grad_output])[1]

    known = mx.custom_function(lambda *_: result)
    known.vjp(gradient)
    return known
