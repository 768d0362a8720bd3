"""RoPE scaling, written into the model's config, so that both engines, chat and every export read it from one place."""

import copy
from typing import Any

from workbench.config.model import ModelConfig
from workbench.errors import InputError
from workbench.models import context_length, text_config
from workbench.models.families import family_of


def rope_factor(model_config: dict[str, Any], config: ModelConfig) -> float | None:
    """`rope_factor` as resolved."""
    if not config.rope_scaling:
        if config.rope_factor:
            raise InputError("--rope-factor", "needs a kind of scaling", "Add --rope-scaling yarn, linear or ntk.")
        return None
    native = context_length(model_config)
    if not native or not _full_attention_rope(text_config(model_config)).get("rope_theta"):
        raise InputError("--rope-scaling", f"the config of {config.model} names no rotary positions", "Drop it.")
    factor = config.rope_factor or (config.max_length or native) / native
    if factor <= 1:
        fix = f"Give a --max-length above {native} or a --rope-factor, or drop it."
        raise InputError("--rope-scaling", "there is nothing to stretch", fix)
    return factor


def scaled_config(model_config: dict[str, Any], config: ModelConfig) -> dict[str, Any]:
    """The model's config with the run's scaling. Sliding layers with rotations of their own keep them."""
    factor = rope_factor(model_config, config)
    if not factor:
        return model_config
    scaled = copy.deepcopy(model_config)
    text = text_config(scaled)
    rope, native = _full_attention_rope(text), context_length(scaled) or 0
    if rope["rope_type"] != "default":
        what = f"{config.model} already scales its positions ({rope['rope_type']})"
        raise InputError("--rope-scaling", what, f"Drop it, and stay within {native} tokens.")
    if config.rope_scaling == "ntk":  # a larger base, which needs no support from whatever loads the model
        size = int(
            family_of(scaled).rotary_size * rope.get("partial_rotary_factor", text.get("partial_rotary_factor", 1))
        )
        rope["rope_theta"] *= factor ** (size / (size - 2))
    else:
        rope |= {"rope_type": config.rope_scaling, "factor": factor}
        if config.rope_scaling == "yarn":
            rope["original_max_position_embeddings"] = native

    text["max_position_embeddings"] = round(native * factor)
    if "full_attention" in (text.get("rope_parameters") or {}):
        text["rope_parameters"]["full_attention"] = rope
    else:
        # The older spelling: transformers 4 and 5 and mlx-lm all read it.
        if text.get("rope_parameters"):
            text["rope_parameters"] = dict(rope)
        text["rope_theta"] = rope.pop("rope_theta")
        text["rope_scaling"] = None if rope == {"rope_type": "default"} else rope
    return scaled


def long_rope_threshold(model_config: dict[str, Any]) -> int | None:
    """Phi-3's LongRoPE rotates a whole sequence by other angles once it is longer than this."""
    text = text_config(model_config)
    rope = _full_attention_rope(text)
    if rope["rope_type"] not in ("longrope", "su"):
        return None
    return text.get("original_max_position_embeddings") or rope.get("original_max_position_embeddings")


def _full_attention_rope(text: dict[str, Any]) -> dict[str, Any]:
    """A copy of the parameters in transformers 5's spelling, from either spelling."""
    given = text.get("rope_scaling") or text.get("rope_parameters") or {}
    rope = dict(given.get("full_attention", given))
    rope.setdefault("rope_type", rope.pop("type", "default"))
    rope.setdefault("rope_theta", text.get("rope_theta"))
    return rope
