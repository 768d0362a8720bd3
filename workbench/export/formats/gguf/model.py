"""The whole model as one GGUF file, for llama.cpp and Ollama."""

import math
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from workbench.errors import Failure, InputError
from workbench.export.formats.gguf.vocabulary import CONVERT_ELSEWHERE, add_vocabulary
from workbench.export.record import GGUF_FILE
from workbench.export.tuned import NUMBER_TYPES, Tuned, rounded
from workbench.models.families.family import Family
from workbench.models.stored import is_language, layer_key, unnested
from workbench.progress import Progress

_ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
_INTERLEAVING = (gguf.MODEL_ARCH.LLAMA, gguf.MODEL_ARCH.GRANITE)
# The types that the gguf library writes itself.
_FILE_TYPES = {
    "f32": gguf.LlamaFileType.ALL_F32,
    "bf16": gguf.LlamaFileType.MOSTLY_BF16,
    "f16": gguf.LlamaFileType.MOSTLY_F16,
    "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
}


def write_gguf(tuned: Tuned, folder: Path, precision: str) -> None:
    if precision in _FILE_TYPES:
        _write(tuned, folder / GGUF_FILE, precision)
        return
    if not shutil.which("llama-quantize"):
        fix = "Install llama.cpp, or choose from " + ", ".join(_FILE_TYPES) + "."
        raise InputError("--precision", f"{precision} needs the program llama-quantize", fix)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        _write(tuned, Path(scratch, GGUF_FILE), tuned.base_precision)
        tuned.on_progress(Progress("Quantizing"))
        command = ["llama-quantize", str(Path(scratch, GGUF_FILE)), str(folder / GGUF_FILE), precision]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise Failure(f"llama-quantize failed: {' '.join(result.stderr.splitlines()[-3:])}")


def _write(tuned: Tuned, path: Path, precision: str) -> None:
    from transformers import AutoConfig

    family = tuned.family
    if not family.gguf_architecture or family.path != "tuned":
        raise InputError("--format", f"GGUF is not written for {family.model_type}", CONVERT_ELSEWHERE)
    # This fills in the defaults, and reads both spellings of RoPE.
    config = AutoConfig.for_model(**family.text_only_config())
    architecture = _ARCHITECTURES[family.gguf_architecture]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_name(tuned.run.name)
    writer.add_file_type(_FILE_TYPES[precision])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_vocabulary(writer, tuned, config.vocab_size)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    # Tensors wait on the export's own disk until the header, which lists them, can be written.
    with tempfile.TemporaryFile(dir=path.parent) as writer.temp_file:
        _add_rope(writer, config, head_size=_add_shape(writer, config))
        if architecture == gguf.MODEL_ARCH.GRANITE:
            _add_multipliers(writer, config, family)
        for name, weight in _language_tensors(tuned):
            if architecture in _INTERLEAVING and (".q_proj." in name or ".k_proj." in name):
                heads = config.num_attention_heads if ".q_proj." in name else config.num_key_value_heads
                weight = _interleaved(weight, heads)
            if not (gguf_name := names.get_name(name, try_suffixes=(".weight", ".bias"))):
                raise InputError("--format", f"GGUF has no place for the weight {name}", CONVERT_ELSEWHERE)
            _add_tensor(writer, gguf_name, weight, precision)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    writer.close()


def _language_tensors(tuned: Tuned) -> Iterator[tuple[str, np.ndarray]]:
    """Under Llama's names. llama.cpp splits Granite's MLP as mlx-lm does."""
    family = tuned.family
    for name, weight in tuned.tensors("Writing GGUF"):
        if name.endswith("inv_freq") or not is_language(name):
            continue
        if not (key := layer_key(name)):
            yield unnested(name), weight
            continue
        module, _, ending = key[1].rpartition(".")
        modules = family.mlx_split.get(module) or (family.mlx_spelling(module),)
        for part_name, part in zip(modules, np.split(weight, len(modules)), strict=True):
            yield f"model.layers.{key[0]}.{part_name}.{ending}", part


def _add_multipliers(writer: gguf.GGUFWriter, config: Any, family: Family) -> None:
    writer.add_attention_scale(config.attention_multiplier)
    writer.add_embedding_scale(family.embedding_multiplier)
    writer.add_residual_scale(family.residual_multiplier)
    writer.add_logit_scale(1 / family.logit_multiplier)
    writer.add_rope_scaling_finetuned(family.has_rotary(0))  # Granite's switch for rotary positions


def _add_shape(writer: gguf.GGUFWriter, config: Any) -> int:
    """Returns the size of a head."""
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    # llama.cpp has no sliding window for these architectures, so only the length that the window spans is right.
    window = getattr(config, "sliding_window", None) or math.inf
    writer.add_context_length(min(config.max_position_embeddings, window))
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(getattr(config, "shared_intermediate_size", config.intermediate_size))
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    return head_size


def _add_rope(writer: gguf.GGUFWriter, config: Any, head_size: int) -> None:
    rope = config.rope_parameters
    kind = rope.get("rope_type", "default")
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(rope["rope_theta"])
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
        if kind == "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    elif kind == "llama3":
        writer.add_tensor("rope_freqs.weight", _llama3_divisors(rope, head_size))
    elif kind != "default":
        raise InputError("--format", f"GGUF is not written for RoPE of the type {kind}", CONVERT_ELSEWHERE)


def _llama3_divisors(rope: dict[str, Any], head_size: int) -> np.ndarray:
    """Llama 3 slows the slow rotations by `factor`, leaves the fast ones, and blends between them."""
    frequencies = rope["rope_theta"] ** -(np.arange(0, head_size, 2) / head_size)
    rotations = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    speed = np.interp(rotations, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1])
    return (1 / speed).astype(np.float32)


def _interleaved(weight: np.ndarray, heads: int) -> np.ndarray:
    """For Llama, llama.cpp rotates neighbouring pairs of a head, where transformers pairs its two halves."""
    return weight.reshape(heads, 2, -1, *weight.shape[1:]).swapaxes(1, 2).reshape(weight.shape)


def _add_tensor(writer: gguf.GGUFWriter, name: str, weight: np.ndarray, precision: str) -> None:
    block, _ = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[precision.upper()]]
    if weight.ndim == 1 or weight.shape[-1] % block:  # llama.cpp takes norms and biases only in float32
        precision = "f32"
    kind = gguf.GGMLQuantizationType[precision.upper()]
    if precision in NUMBER_TYPES:
        stored = rounded(weight, precision).view(np.uint8)
    else:
        slices = np.array_split(weight, 1 + weight.size // 2**24)  # an embedding in float32 would take gigabytes
        stored = np.concatenate([gguf.quantize(rows.astype(np.float32), kind) for rows in slices])
    writer.add_tensor(name, stored, raw_dtype=kind)
