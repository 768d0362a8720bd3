"""Weights as transformers names and arranges them, from mlx-lm's and back.

Here the language model is the whole, and a tower hangs on it as `vision`.
"""

import re
from collections.abc import Iterator

import mlx.core as mx

from workbench.models.architecture import Architecture
from workbench.models.families.family import Family
from workbench.models.stored import is_language, layer_key, unnested

Named = dict[str, mx.array]

# mlx-lm holds a mixture's experts as three stacks. transformers joins the first two in memory.
_STACKS = ("gate_proj", "up_proj", "down_proj")
_STACK = re.compile(r"(.+?)\.(?:switch_mlp|experts\.switch_glu|experts)\.(gate|up|down)_proj\.(weight|bias)")
_NUMBERED_EXPERT = re.compile(r"(.+)\.experts\.(\d+)\.((?:gate|up|down)_proj\.\w+)")


def transformers_name(name: str, family: Family) -> str:
    """Of a module or a weight."""
    if name.startswith("vision."):
        return "model." + name.removeprefix("vision.")
    if not is_language(name):
        return name
    if key := layer_key(name):
        return f"{family.layers_name}.{key[0]}.{family.transformers_spelling(key[1])}"
    return re.sub(r"^model\.", family.prefix, unnested(name))


def to_transformers(arrays: Named, family: Family, are_weights: bool = True) -> Named:
    """As transformers holds them in memory. Gradients and moments are rearranged as weights are, but never shifted."""
    result = {}
    for name, array in arrays.items():
        if stack := _STACK.fullmatch(name):
            stem, kind, ending = stack[1], stack[2], "_bias" if stack[3] == "bias" else ""
            if kind == "gate":
                up = arrays[name.replace(".gate_proj.", ".up_proj.")]
                result[f"{stem}.experts.gate_up_proj{ending}"] = mx.concatenate([array, up], axis=1)
            elif kind == "down":
                result[f"{stem}.experts.down_proj{ending}"] = array
        elif name.endswith(".embed_q.weight"):  # mlx-lm cuts `kv_b_proj` by head, into keys and values
            heads = mx.concatenate([array.swapaxes(1, 2), arrays[name.replace("embed_q", "unembed_out")]], axis=1)
            result[name.replace("embed_q", "kv_b_proj")] = heads.flatten(0, 1)
        elif _is_transposed(name, array, family):
            result[name] = array.swapaxes(-1, -2)
        elif are_weights and _is_shifted(name, family):
            result[name] = array.astype(mx.float32) - 1
        elif ".unembed_out." not in name:
            result[name] = array
    return {transformers_name(name, family): array for name, array in result.items()}


def from_transformers(arrays: Named, like: Named, family: Family, are_weights: bool = True) -> Named:
    """The reverse of `to_transformers`, for the names and shapes in `like`."""
    result = {}
    for name, wanted in like.items():
        if stack := _STACK.fullmatch(name):
            stem, ending = transformers_name(f"{stack[1]}.experts", family), "_bias" if stack[3] == "bias" else ""
            gate, up = mx.split(arrays[f"{stem}.gate_up_proj{ending}"], 2, axis=1)
            result[name] = {"gate": gate, "up": up, "down": arrays[f"{stem}.down_proj{ending}"]}[stack[2]]
        elif latent := re.fullmatch(r"(.+)\.(embed_q|unembed_out)\.weight", name):
            joined = arrays[transformers_name(f"{latent[1]}.kv_b_proj.weight", family)]
            heads = mx.unflatten(joined, 0, (len(wanted), -1))
            is_keys = latent[2] == "embed_q"
            result[name] = heads[:, : wanted.shape[2]].swapaxes(1, 2) if is_keys else heads[:, -wanted.shape[1] :]
        else:
            array = arrays[transformers_name(name, family)]
            if _is_transposed(name, array, family):
                array = array.T if array.ndim == 2 else array.reshape(wanted.shape)  # one axis of a convolution is 1
            result[name] = array + 1 if are_weights and _is_shifted(name, family) else array
    return result


def as_stored(arrays: Named, family: Family) -> Named:
    """From how transformers holds experts in memory to how it writes them to files."""
    return {stored: part for name, array in arrays.items() for stored, part in _stored_parts(name, array, family)}


def as_checkpoint(weights: Named, architecture: Architecture) -> Named:
    """All of a model's weights as transformers saves them. Without its tower, a language model stands alone."""
    stored = as_stored(to_transformers(weights, architecture.family), architecture.family)
    return (
        stored
        if architecture.vision
        else {unnested(name): array for name, array in stored.items() if is_language(name)}
    )


def for_mlx_lm(stored: Named, family: Family) -> Named:
    """A checkpoint's language model, under the names that mlx-lm's own `sanitize` goes on from."""
    if family.model_type == "gpt2":
        return {name.removeprefix("transformer."): array for name, array in stored.items() if name != "lm_head.weight"}
    if family.expert_layout == "interleaved":  # mlx-lm reads gpt-oss's experts only in mxfp4, or as it saves them
        is_stack = re.compile(r".+\.experts\.(gate_up|down)_proj").fullmatch
        stacks = {f"{name}.weight": array.swapaxes(1, 2) for name, array in stored.items() if is_stack(name)}
        return {name: array for name, array in stored.items() if not is_stack(name)} | stacks
    if family.path != "tuned":
        return stored
    # mlx-community's tied models may come with a quantized copy of the head.
    weights = {unnested(name): array for name, array in stored.items() if is_language(name)}
    weights = {name: array for name, array in weights.items() if not (family.tied and name.startswith("lm_head."))}
    weights = _stacked_experts(weights) if family.expert_layout == "stacked" else as_stored(weights, family)
    outer = family.mlx_layers_name.removesuffix("model.layers")
    return {outer + name: array for name, array in weights.items()}


def tower_weights(stored: Named) -> Named:
    """A checkpoint's tower and projector, from transformers' names and layout or from mlx-vlm's."""
    weights = {}
    for name, array in stored.items():
        name = re.sub(r"^vision_tower\.", "visual.", name.removeprefix("model."))
        if name.startswith(("visual.", "vision_model.", "connector.")):
            colors_last = array.ndim > 3 and array.shape[1] != 3
            weights[name] = array.moveaxis(-1, 1) if colors_last else array
    return weights


def _is_transposed(name: str, array: mx.array, family: Family) -> bool:
    if name.startswith("vision."):
        return False
    if array.ndim == 3:
        return name.endswith(("conv1d.weight", "conv.weight"))
    return family.linear_weights_transposed and array.ndim == 2 and layer_key(name) is not None


def _is_shifted(name: str, family: Family) -> bool:
    return not name.startswith("vision.") and name.endswith(family.mlx_shifted_norms)


def _stored_parts(name: str, array: mx.array, family: Family) -> Iterator[tuple[str, mx.array]]:
    stem, _, stack = name.rpartition(".experts.")
    layout, is_gate_up = family.expert_layout, stack.startswith("gate_up_proj")
    if not stem or stack.removesuffix("_bias") not in ("gate_up_proj", "down_proj") or layout == "stacked":
        yield name, array
    elif layout == "granite":
        yield f"{stem}.{'input_linear' if is_gate_up else 'output_linear'}.weight", array
    elif layout == "interleaved":  # gpt-oss: gate and up alternate, and matrices are (inputs, outputs)
        if is_gate_up:
            array = mx.unflatten(array, 1, (2, -1)).swapaxes(1, 2).flatten(1, 2)
        yield name, array.swapaxes(1, 2) if array.ndim == 3 else array
    else:
        gate, up, down = ("w1", "w3", "w2") if layout == "mixtral" else _STACKS
        parts = zip((gate, up), mx.split(array, 2, axis=1), strict=True) if is_gate_up else [(down, array)]
        for kind, stacked in parts:
            yield from ((f"{stem}.experts.{number}.{kind}.weight", stacked[number]) for number in range(len(stacked)))


def _stacked_experts(weights: Named) -> Named:
    """transformers 5 writes experts one by one when it saves a model again, where mlx-lm reads only the stacks."""
    result, stacks = {}, dict[str, dict[int, mx.array]]()
    for name, array in weights.items():
        if expert := _NUMBERED_EXPERT.fullmatch(name):
            stacks.setdefault(f"{expert[1]}.switch_mlp.{expert[3]}", {})[int(expert[2])] = array
        else:
            result[name] = array
    return result | {name: mx.stack([parts[number] for number in sorted(parts)]) for name, parts in stacks.items()}
