"""Weights as transformers holds them, from mlx-lm's. The way there is the `sanitize` of mlx-lm's models."""

import re

import mlx.core as mx

from workbench.models.architecture import Architecture

Named = dict[str, mx.array]

_FUSED, _STACKED = ".experts.gate_up_proj", ".switch_mlp.gate_proj.weight"
_GPT2_LINEAR = ("c_attn.weight", "c_proj.weight", "c_fc.weight")
# transformers stores these of Qwen3.5 as their difference from one.
_AROUND_ONE = ("layernorm.weight", "model.norm.weight", "q_norm.weight", "k_norm.weight")


def transformers_name(name: str, architecture: Architecture) -> str:
    """Here the language model is the whole, and a tower hangs on it as `vision`."""
    if architecture.family == "gpt2":
        return "transformer." + name.removeprefix("model.")
    return re.sub(r"^vision\.", "model.", re.sub(r"^model\.", architecture.prefix, name))


def to_transformers(arrays: Named, architecture: Architecture, are_weights: bool = True) -> Named:
    """`arrays` are the weights, or their gradients or moments, which are rearranged alike but never shifted."""
    result, family = {}, architecture.family
    for name, array in arrays.items():
        if name.endswith(_STACKED):
            stem = name.removesuffix(_STACKED)
            result[stem + _FUSED] = mx.concatenate([array, arrays[f"{stem}.switch_mlp.up_proj.weight"]], axis=1)
            result[f"{stem}.experts.down_proj"] = arrays[f"{stem}.switch_mlp.down_proj.weight"]
        elif name.endswith(".embed_q.weight"):
            heads = mx.concatenate([array.swapaxes(1, 2), arrays[name.replace("embed_q", "unembed_out")]], axis=1)
            result[name.replace("embed_q", "kv_b_proj")] = heads.flatten(0, 1)
        elif name.endswith("conv1d.weight") or (family == "gpt2" and name.endswith(_GPT2_LINEAR)):
            result[name] = array.swapaxes(-1, -2)
        elif family == "qwen3_5" and are_weights and name.endswith(_AROUND_ONE):
            result[name] = array - 1
        elif ".switch_mlp." not in name and ".unembed_out." not in name:
            result[name] = array
    return {transformers_name(name, architecture): array for name, array in result.items()}


def one_for_each_expert(arrays: Named) -> Named:
    """transformers stacks experts in memory, and writes them to files one by one."""
    result = {}
    for name, array in arrays.items():
        if name.endswith(_FUSED):
            parts = dict(zip(("gate_proj", "up_proj"), mx.split(array, 2, axis=1), strict=True))
        elif name.endswith(".experts.down_proj"):
            parts = {"down_proj": array}
        else:
            parts, result[name] = {}, array
        stem = name.rpartition(".")[0]
        for kind, stacked in parts.items():
            result |= {f"{stem}.{expert}.{kind}.weight": stacked[expert] for expert in range(len(stacked))}
    return result


def for_sanitize(arrays: Named, architecture: Architecture) -> Named:
    """From transformers' names to those of the checkpoints that mlx-lm was written for."""
    family = architecture.family
    if architecture.vision:
        return {_inner_name(name): array for name, array in arrays.items()}
    if family == "gpt2":
        return {name.removeprefix("transformer."): array for name, array in arrays.items() if name != "lm_head.weight"}
    return one_for_each_expert(arrays) if family in ("qwen3_moe", "deepseek_v3") else arrays


def _inner_name(name: str) -> str:
    """From transformers' name, or that in a checkpoint of mlx-vlm's."""
    name = re.sub(
        r"^(model\.)?(?=(visual|vision_model|connector)\.)", "vision.", name.replace("vision_tower.", "visual.")
    )
    name = re.sub(r"^language_model\.(?=lm_head)", "", name)
    return re.sub(r"^(model\.)?(language|text)_model\.(model\.)?", "model.", name)
