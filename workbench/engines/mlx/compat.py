"""All that the engine uses of mlx-lm's private names. Each has a public fallback, or fails with a clear message."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm import utils
from mlx_lm.models import gated_delta

from workbench.errors import Failure


def model_classes(config: dict[str, Any]) -> tuple[Any, Any]:
    """mlx-lm's model class for a config, and the class of its arguments. Raises ValueError if it has none."""
    if hasattr(utils, "_get_classes"):
        return utils._get_classes(config)
    model_type = utils.MODEL_REMAPPING.get(config["model_type"], config["model_type"])
    try:
        module = importlib.import_module(f"mlx_lm.models.{model_type}")
    except ImportError:
        raise ValueError(f"Model type {model_type} not supported.") from None
    return module.Model, module.ModelArgs


def set_attention_factor(rope: nn.Module, factor: float) -> None:
    """The factor on a scaled rotary embedding's cos and sin. mlx-lm works it out, and ignores a config's own."""
    for name in ("mscale", "_scale"):  # YaRN's, and LongRoPE's
        if hasattr(rope, name):
            setattr(rope, name, factor)
            return
    raise Failure(
        f"mlx-lm {version('mlx-lm')} has no place for this model's attention_factor in {type(rope).__name__}. "
        "Install the version in constraints.txt, or use --engine torch."
    )


@contextmanager
def attention_replaced_by(function: Callable[..., Any]) -> Iterator[None]:
    """mlx-lm has no interface for attention, but its layers look MLX's kernel up each time they call it.

    If a layer stops doing that, the check at load finds that it never calls `function`, and says so.
    """
    kernel, mx.fast.scaled_dot_product_attention = mx.fast.scaled_dot_product_attention, function
    try:
        yield
    finally:
        mx.fast.scaled_dot_product_attention = kernel


@contextmanager
def delta_rule_replaced_by(function: Callable[..., Any]) -> Iterator[None]:
    """Without its Metal kernel, mlx-lm's delta rule loops over the tokens. `function` gets that loop first."""
    by_token = gated_delta.gated_delta_ops
    gated_delta.gated_delta_ops = partial(function, by_token)
    try:
        yield
    finally:
        gated_delta.gated_delta_ops = by_token
