"""Where mlx-lm's models of the fast families depart from transformers, whatever their config says.

The corrections sit in the model's own modules, so they hold for the plain path and for generation too.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.base import create_attention_mask
from mlx_lm.models.rope_utils import initialize_rope

from workbench.engines.mlx import compat
from workbench.models.architecture import Architecture
from workbench.models.rope import long_rope_threshold


class Rope(nn.Module):
    """One of mlx-lm's rotations, or with LongRoPE the one that suits the sequence's length."""

    def __init__(self, text: dict[str, Any], size: int, base: float, interleaved: bool) -> None:
        super().__init__()
        self.dims, self.traditional = size, interleaved
        self._threshold, self._length = long_rope_threshold(text), 0
        self._axes: mx.array | None = None
        self._shift: int | mx.array = 0
        scaling = dict(text.get("rope_scaling") or {})
        usual = (11, 11, 10) if text.get("model_type") == "qwen3_5_text" else (24, 20, 20)
        # Qwen's frequencies follow time, row and column in turn, until the row or the column has its share.
        shares = (scaling or text.get("rope_parameters") or {}).get("mrope_section") or usual
        self._axis = mx.array([pair % 3 * (pair < 3 * shares[pair % 3]) for pair in range(size // 2)] * 2)
        if self._threshold:
            scaling |= {"type": "longrope", "original_max_position_embeddings": self._threshold}
        elif scaling.get("type") == "dynamic":  # changes nothing within the model's length, which no run passes
            scaling = {}
        variants = [scaling | {"long_factor": scaling["short_factor"]}, scaling] if self._threshold else [scaling]
        limit = text.get("max_position_embeddings")
        self._variants = [initialize_rope(size, base, interleaved, one or None, limit) for one in variants]
        if scaling.get("attention_factor") and (self._threshold or "yarn" in scaling.values()):
            for variant in self._variants:
                compat.set_attention_factor(variant, scaling["attention_factor"])

    def expect(self, length: int, axes: mx.array | None, shift: int | mx.array) -> None:
        self._length, self._axes, self._shift = length, axes, shift

    def by_axis(self, turned: Sequence[mx.array]) -> mx.array:
        """From the same heads turned by each axis's positions."""
        axis = mx.pad(self._axis, (0, turned[0].shape[-1] - self.dims))
        return mx.where(axis == 0, turned[0], mx.where(axis == 1, turned[1], turned[2]))

    def __call__(self, x: mx.array, offset: int | mx.array = 0) -> mx.array:
        turn = self._variants[bool(self._threshold and self._length > self._threshold)]
        if self._axes is None:
            return turn(x, offset=offset + self._shift)
        tokens = x.swapaxes(0, 2)  # the kernel takes one offset for each row of a batch
        return self.by_axis([turn(tokens, offset=positions) for positions in self._axes]).swapaxes(0, 2)


def correct(model: nn.Module, text: dict[str, Any], architecture: Architecture) -> None:
    """`text` is the language model's config, as `mlx_lm_config` spells it."""
    shared: Rope | None = None
    for layer, shape in zip(model.layers, architecture.layers, strict=True):
        if shape.kind == "linear":
            continue
        attention, old = layer.self_attn, layer.self_attn.rope
        if architecture.family == "gemma3" and shape.kind == "sliding":
            continue
        # Qwen3-MoE ignores scaling, and Phi-3 knows few kinds of it.
        size, interleaved = getattr(old, "dims", None) or old.dim, getattr(old, "traditional", False)
        shared = shared or Rope(text, size, model.args.rope_theta, interleaved and text.get("rope_interleave", True))
        attention.rope = shared
        if shape.kind == "sliding":
            wrap_call(attention, _within_window(architecture.window))
    if architecture.family == "gemma3":  # mlx-lm rounds the embedding's scale to bf16 in any dtype
        scale = architecture.hidden**0.5
        ratio = scale / mx.array(scale, mx.bfloat16).item()
        wrap_call(model.model.embed_tokens, lambda call, tokens: call(tokens) * ratio)


def expect_length(model: nn.Module, length: int, axes: mx.array | None = None, shift: int | mx.array = 0) -> None:
    """Tell the model how long the sequences that come are, and where images have moved their positions: to these
    `axes`, or each row's by its `shift`."""
    for layer in model.layers:
        if isinstance(rope := layer.get("self_attn", {}).get("rope"), Rope):
            rope.expect(length, axes, shift)


def wrap_call(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Route this module's calls through `wrapper(call, *arguments)`, and leave its class and its weights' names be."""
    base = type(module)

    def call(self: nn.Module, *arguments: Any, **options: Any) -> Any:
        return wrapper(base.__call__.__get__(self), *arguments, **options)

    object.__setattr__(module, "__class__", type(base.__name__, (base,), {"__call__": call}))


@contextmanager
def wrapped(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """`wrap_call`, for a while."""
    base = type(module)
    wrap_call(module, wrapper)
    try:
        yield
    finally:
        object.__setattr__(module, "__class__", base)


def _within_window(window: int | None) -> Callable[..., mx.array]:
    def attend(call: Callable[..., mx.array], x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
        return call(x, create_attention_mask(x, cache, window_size=window), cache)

    return attend
