"""Where mlx-lm's models depart from transformers, whatever their config says.

The corrections sit in the model's own modules, so they hold for the plain path and for generation too.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.activations import swiglu
from mlx_lm.models.base import create_attention_mask
from mlx_lm.models.rope_utils import initialize_rope

from workbench.engines.mlx import compat
from workbench.models import text_config
from workbench.models.architecture import Architecture
from workbench.models.rope import long_rope_threshold


class Rope(nn.Module):
    """One of mlx-lm's rotary modules, or with LongRoPE the one that suits the sequence's length."""

    def __init__(self, text: dict[str, Any], size: int, base: float, interleaved: bool) -> None:
        super().__init__()
        self.dims, self.traditional = size, interleaved
        self._threshold, self._length = long_rope_threshold(text), 0
        self._axes: mx.array | None = None
        self._shift: int | mx.array = 0
        scaling = dict(text.get("rope_scaling") or {})
        usual = (11, 11, 10) if text.get("model_type") in ("qwen3_5_text", "qwen3_5_moe_text") else (24, 20, 20)
        # Qwen's frequencies follow time, row and column in turn, until the row or the column has its share.
        shares = (scaling or text.get("rope_parameters") or {}).get("mrope_section") or usual
        self._axis = mx.array([pair % 3 if pair < 3 * shares[pair % 3] else 0 for pair in range(size // 2)] * 2)
        if self._threshold:
            scaling |= {"type": "longrope", "original_max_position_embeddings": self._threshold}
        elif scaling.get("type") == "dynamic":  # changes nothing within the model's length, which no run passes
            scaling = {}
        variants = [scaling | {"long_factor": scaling["short_factor"]}, scaling] if self._threshold else [scaling]
        limit = text.get("max_position_embeddings")
        self._variants = [initialize_rope(size, base, interleaved, each or None, limit) for each in variants]
        if scaling.get("attention_factor") and (self._threshold or "yarn" in scaling.values()):
            for variant in self._variants:
                compat.set_attention_factor(variant, scaling["attention_factor"])

    def expect(self, length: int, axes: mx.array | None, shift: int | mx.array) -> None:
        self._length, self._axes, self._shift = length, axes, shift

    def by_axis(self, rotated: Sequence[mx.array]) -> mx.array:
        """From the same heads rotated by each axis's positions."""
        axis = mx.pad(self._axis, (0, rotated[0].shape[-1] - self.dims))
        return mx.where(axis == 0, rotated[0], mx.where(axis == 1, rotated[1], rotated[2]))

    def __call__(self, x: mx.array, offset: int | mx.array = 0) -> mx.array:
        rotate = self._variants[bool(self._threshold and self._length > self._threshold)]
        if self._axes is None:
            return rotate(x, offset=offset + self._shift)
        tokens = x.swapaxes(0, 2)  # the kernel takes one offset for each row of a batch
        return self.by_axis([rotate(tokens, offset=positions) for positions in self._axes]).swapaxes(0, 2)


class _JoinedMlp(nn.Module):
    """Granite's MLP as transformers holds it, with gate and up in one matrix, so that it takes the same adapter."""

    def __init__(self, mlp: nn.Module) -> None:
        super().__init__()
        self.input_linear, self.output_linear = mlp.gate_proj, mlp.down_proj
        for key, array in list(mlp.gate_proj.items()):  # the weight, and if it is quantized its scales and biases
            self.input_linear[key] = mx.concatenate([array, mlp.up_proj[key]])

    def __call__(self, x: mx.array) -> mx.array:
        return self.output_linear(swiglu(*mx.split(self.input_linear(x), 2, axis=-1)))


def correct(model: nn.Module, architecture: Architecture) -> None:
    """Make the model compute what transformers would, with the same linear layers."""
    family, rope = architecture.family, None
    text = text_config(family.mlx_config())
    for index, (layer, shape) in enumerate(zip(model.layers, architecture.layers, strict=False)):
        if family.mlx_split:
            layer[family.modules.mlp] = _JoinedMlp(layer.pop("mlp"))
            vars(layer)["mlp"] = layer[family.modules.mlp]  # where the layer calls it, and no second name for it
        if shape.kind in family.mlx_rotary_corrected and family.has_rotary(index):
            # Qwen3-MoE and Granite 4 ignore scaling, and Phi-3 knows few kinds of it.
            old = layer.self_attn.rope
            size, base = getattr(old, "dims", None) or old.dim, text.get("rope_theta") or model.args.rope_theta
            rope = rope or Rope(
                text, size, base, getattr(old, "traditional", False) and text.get("rope_interleave", True)
            )
            layer.self_attn.rope = rope
        if family.mlx_ignores_partial_rotary:
            layer.self_attn.rope.dims = int(shape.head_size * text.get("partial_rotary_factor", 0.5))
        if family.attention_softcap:
            wrap_call(layer.self_attn, _with_mask_for_own_scores(shape.window, shape.key_heads < family.heads))
        elif shape.kind == "sliding" and family.mlx_ignores_window:
            wrap_call(layer.self_attn, _within_window(layer.self_attn, shape.window))
    if family.mlx_takes_one_offset:
        wrap_call(model.transformer, _with_offset_by_row(model.transformer))
    if family.mlx_rounds_embedding_scale:
        ratio = family.embedding_scale / mx.array(family.embedding_scale, mx.bfloat16).item()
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


def _with_mask_for_own_scores(window: int | None, grouped: bool) -> Callable[..., mx.array]:
    """Gemma 2 computes its scores itself. It knows no window, and a batch's mask lacks its axis for grouped queries."""

    def attend(call: Callable[..., mx.array], x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
        mask = create_attention_mask(x, cache, window_size=window, return_array=True)
        return call(x, mask[:, None] if grouped and mask is not None and mask.ndim == 4 else mask, cache)

    return attend


def _with_offset_by_row(decoder: nn.Module) -> Callable[..., mx.array]:
    """GPTBigCode's own forward pass gives every row of a batch the same positions."""

    def forward(_: Any, tokens: mx.array, cache: Any = None) -> mx.array:
        offsets = mx.array(cache[0].offset if cache else 0).reshape(-1, 1)
        x = decoder.wte(tokens) + decoder.wpe(mx.maximum(offsets + mx.arange(tokens.shape[1]), 0))  # padding is below 0
        cache = cache or [None] * len(decoder.h)
        mask = create_attention_mask(x, cache[0])
        for layer, own in zip(decoder.h, cache, strict=True):
            x = layer(x, mask, cache=own)
        return decoder.ln_f(x)

    return forward


def _within_window(attention: nn.Module, window: int | None) -> Callable[..., mx.array]:
    signature = inspect.signature(attention.__call__)

    def attend(call: Callable[..., mx.array], x: mx.array, *arguments: Any, **options: Any) -> mx.array:
        given = signature.bind(x, *arguments, **options).arguments
        mask = create_attention_mask(x, given.get("cache"), window_size=window)
        return call(**given | {"mask": mask})

    return attend
