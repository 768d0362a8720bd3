"""A transformers config in the spelling that mlx-lm reads. It silently ignores much of the newer one."""

import copy
from typing import Any

from workbench.models import text_config
from workbench.models.architecture import Architecture, head_size


def mlx_lm_config(config: dict[str, Any]) -> dict[str, Any]:
    """The config with mlx-lm's keys added. It means the same to transformers."""
    config = copy.deepcopy(config)
    text, architecture = text_config(config), Architecture.from_config(config)
    _translate_rope(text)
    if architecture.family == "gpt2":
        text.setdefault("n_ctx", text.get("n_positions"))
    if not architecture.has_fast_path:
        return config

    config["tie_word_embeddings"] = text["tie_word_embeddings"] = architecture.tied
    kinds = [layer.kind for layer in architecture.layers]
    period = kinds.index("full") + 1 if "full" in kinds else len(kinds)
    if architecture.family == "gemma3":
        text |= {"sliding_window_pattern": period, "sliding_window": architecture.window}
    elif architecture.family == "qwen3_5":
        text["full_attention_interval"] = period
    elif architecture.family in ("qwen3", "qwen3_moe"):
        text["head_dim"] = head_size(text)
    if architecture.family == "qwen3_moe":
        text.setdefault("num_experts", text.get("num_local_experts"))
        text["mlp_only_layers"] = text.get("mlp_only_layers") or []
    return config


def _translate_rope(text: dict[str, Any]) -> None:
    given = text.get("rope_parameters") or {}
    if "sliding_attention" in given:
        text["rope_local_base_freq"] = given["sliding_attention"]["rope_theta"]
    rope = dict(text.get("rope_scaling") or given.get("full_attention", given))
    for name in ("rope_theta", "partial_rotary_factor"):
        if value := rope.pop(name, None) or given.get(name):
            text[name] = value
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind != "default":
        text["rope_scaling"] = rope | {"type": kind, "rope_type": kind}
