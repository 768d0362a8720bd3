"""Tiny checkpoints in the layouts that people download: nested in a VLM, converted by MLX, or quantized elsewhere."""

import contextlib
import io
import json
import shutil

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.tiny import CELLED, FAMILIES, SMALL, TILED, make_model, make_tokenizer, save_model

PIXTRAL = TILED | {"head_dim": 16}
GEMMA4_TOWER = TILED | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}
# The whole model's type, and the rest of its config.
WHOLE = {
    "gemma3": ("gemma3", {"vision_config": TILED, "mm_tokens_per_image": 4}),
    "gemma4": ("gemma4", {"vision_config": GEMMA4_TOWER}),
    "ministral3": ("mistral3", {"vision_config": PIXTRAL}),
    "qwen3_5_moe": ("qwen3_5_moe", {"vision_config": CELLED}),
}


def as_published(folder, family, **changes):
    """As transformers 5 saves it, inside a VLM if it is published so."""
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    if family not in WHOLE:
        return make_model(folder, family, **changes)
    (outer, rest), (inner, text) = WHOLE[family], FAMILIES[family]
    settings = json.loads(json.dumps({"text_config": SMALL | text | {"model_type": inner} | changes} | rest))
    torch.manual_seed(0)
    save_model(AutoModelForImageTextToText.from_config(AutoConfig.for_model(outer, **settings)), folder, "float32")
    if family == "qwen3_5_moe":
        _stack_experts(folder)
    return make_tokenizer(folder)


def as_mlx_community(source, folder, bits=4, tower=False):
    """Converted by mlx-lm's own functions. With `tower`, that is kept as mlx-vlm keeps it."""
    import workbench.engines.mlx  # noqa: F401

    # isort: split
    import mlx.core as mx
    from mlx.utils import tree_flatten
    from mlx_lm import utils

    from workbench.models.architecture import Architecture

    family = Architecture.of(str(source)).family
    model, config = utils.load_model(source, model_config=family.mlx_config() | family.mlx_overrides())
    if bits:
        with contextlib.redirect_stdout(io.StringIO()):
            model, config = utils.quantize_model(model, config, group_size=32, bits=bits)
    weights = dict(tree_flatten(model.parameters()))
    for name, array in mx.load(source / "model.safetensors").items() if tower else ():
        if "visual." in name or "vision_tower." in name or "projector" in name:
            name = name.replace("model.visual.", "vision_tower.")
            weights[name] = array.moveaxis(1, -1) if array.ndim > 3 else array
    shutil.copytree(source, folder)
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    utils.save_config(config, folder / "config.json", keep_vision_config=tower)
    return folder


def with_stale_index(folder):
    """Two shards, and the index of an original that had three."""
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    for number in (1, 2):
        shard = dict(list(weights.items())[number - 1 :: 2])
        save_file(shard, folder / f"model-0000{number}-of-00002.safetensors", {"format": "pt"})
    stale = {name: f"model-0000{1 + place % 3}-of-00003.safetensors" for place, name in enumerate(weights)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": stale}))
    return folder


def quantized_elsewhere(source, folder, method):
    """The checkpoint in AWQ's, GPTQ's or FP8's layout. `source` gets the weights that this stands for."""
    import torch
    from safetensors.torch import save_file as save_tensors

    weights, stored = load_file(source / "model.safetensors"), {}
    for name, weight in weights.items():
        layer = name.removesuffix(".weight")
        if not name.endswith("_proj.weight"):
            weights[name] = weight.astype(np.float16).astype(np.float32)
            stored[name] = torch.from_numpy(weights[name])
        elif method == "fp8":
            scale = torch.tensor(np.abs(weight).max() / 448)
            stored[name] = (torch.from_numpy(weight) / scale).to(torch.float8_e4m3fn)
            stored[f"{name}_scale_inv"], weights[name] = scale, (stored[name].float() * scale).numpy()
        else:
            parts, weights[name] = _in_4_bits(weight, method)
            stored |= {f"{layer}.{part}": torch.from_numpy(np.ascontiguousarray(parts[part])) for part in parts}
    save_file(weights, source / "model.safetensors", {"format": "pt"})
    shutil.copytree(source, folder)
    save_tensors(stored, folder / "model.safetensors", {"format": "pt"})
    settings = {"weight_block_size": None} if method == "fp8" else {"bits": 4, "group_size": 32}
    return with_config(folder, quantization_config={"quant_method": method} | settings)


def with_experts_in_mxfp4(source, folder):
    """As gpt-oss is published. `source` gets the weights that this stands for."""
    import mlx.core as mx

    weights, stored = load_file(source / "model.safetensors"), {}
    for name, stack in weights.items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            codes, scales = mx.quantize(mx.array(stack.swapaxes(1, 2)), mode="mxfp4")
            stored[f"{name}_blocks"] = np.array(codes.view(mx.uint8)).reshape(*scales.shape, 16)
            stored[f"{name}_scales"] = np.array(scales)
            rounded = mx.dequantize(codes, scales, mode="mxfp4").astype(mx.float32)
            weights[name] = np.ascontiguousarray(np.array(rounded).swapaxes(1, 2))
        else:
            stored[name] = stack
    save_file(weights, source / "model.safetensors", {"format": "pt"})
    shutil.copytree(source, folder)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return with_config(folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": kept})


def with_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return folder


def _in_4_bits(weight, method):
    """AWQ packs along the outputs in its own order. GPTQ packs along the inputs, and stores each zero less one."""
    outputs, inputs = weight.shape
    scales = np.full((inputs // 32, outputs), 1 / 32, np.float16)
    zeros = np.random.default_rng(0).integers(6, 10, scales.shape)
    codes = np.clip(np.round(weight.T * 32) + zeros.repeat(32, 0), 0, 15).astype(np.int64)  # (inputs, outputs)

    def packed(numbers, order=tuple(range(8))):
        return (numbers.reshape(len(numbers), -1, 8)[..., order] << 4 * np.arange(8)).sum(-1).astype(np.int32)

    if method == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        parts = {"qweight": packed(codes, order), "qzeros": packed(zeros, order)}
    else:
        parts = {
            "qweight": packed(codes.T).T,
            "qzeros": packed(zeros - 1),
            "g_idx": np.arange(inputs, dtype=np.int32) // 32,
        }
    return parts | {"scales": scales}, np.ascontiguousarray((codes - zeros.repeat(32, 0)).T / 32, np.float32)


def _stack_experts(folder):
    """Qwen publishes a mixture's experts as two stacks, which transformers writes one by one."""
    weights = load_file(folder / "model.safetensors")
    for stem in {name.partition(".experts.")[0] for name in weights if ".experts.0." in name}:
        gate, up, down = (
            np.stack([weights.pop(f"{stem}.experts.{number}.{kind}_proj.weight") for number in range(4)])
            for kind in ("gate", "up", "down")
        )
        weights |= {f"{stem}.experts.gate_up_proj": np.concatenate([gate, up], 1), f"{stem}.experts.down_proj": down}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
