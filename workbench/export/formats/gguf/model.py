"""The whole model as one GGUF file, for llama.cpp and Ollama."""

import copy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np

from workbench.errors import Failure, InputError
from workbench.export.formats.gguf.layouts import LAYOUTS, Layout, Tensors
from workbench.export.formats.gguf.vocabulary import CONVERT_ELSEWHERE, add_vocabulary, model_name
from workbench.export.formats.merged import write_merged
from workbench.export.record import GGUF_FILE
from workbench.export.tuned import NUMBER_TYPES, Tuned, rounded
from workbench.models.stored import is_language, unnested
from workbench.models.support import GGUF_CONVERTER
from workbench.progress import Progress

_ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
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
        _run(["llama-quantize", str(Path(scratch, GGUF_FILE)), str(folder / GGUF_FILE), precision], "llama-quantize")


def _write(tuned: Tuned, path: Path, precision: str) -> None:
    from transformers import AutoConfig

    family = tuned.family
    if not family.has_gguf_layout:
        _convert_with_llama_cpp(tuned, path, precision)
        return
    assert family.gguf_architecture
    config = AutoConfig.for_model(**copy.deepcopy(family.text_only_config())).get_text_config()
    writer = gguf.GGUFWriter(path, family.gguf_architecture)
    writer.add_name(model_name(tuned))
    writer.add_file_type(_FILE_TYPES[precision])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_vocabulary(writer, tuned, config.vocab_size)
    layout = LAYOUTS[family.gguf_architecture](writer, tuned.architecture, config)
    # Tensors wait on the export's own disk until the header, which lists them, can be written.
    with tempfile.TemporaryFile(dir=path.parent) as writer.temp_file:
        layout.add_settings()
        for name, weight in _tensors(tuned, layout):
            _add_tensor(writer, name, weight, precision)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    writer.close()


def _tensors(tuned: Tuned, layout: Layout) -> Tensors:
    """Those of the language model, under llama.cpp's names."""
    names = gguf.get_tensor_name_map(_ARCHITECTURES[tuned.family.gguf_architecture], len(layout.layers))
    for stored_name, stored in tuned.tensors("Writing GGUF"):
        if stored_name.endswith("inv_freq") or not is_language(stored_name):
            continue
        for name, weight in layout.tensors(unnested(stored_name), stored):
            final = name if name.startswith("blk.") else names.get_name(name, try_suffixes=(".weight", ".bias"))
            if not final:
                raise InputError("--format", f"GGUF has no place for the weight {name}", CONVERT_ELSEWHERE)
            yield final, weight


def _convert_with_llama_cpp(tuned: Tuned, path: Path, precision: str) -> None:
    """Its converter reads a merged model, with the tokenizer and template of training."""
    if not (converter := shutil.which(GGUF_CONVERTER)):
        what = f"GGUF is written for {tuned.family.model_type} only by llama.cpp's converter"
        raise InputError("--format", what, f"Put {GGUF_CONVERTER} on the PATH, or use --format merged.")
    with tempfile.TemporaryDirectory(dir=path.parent) as merged:
        write_merged(tuned, Path(merged), tuned.base_precision)
        tuned.renderer.save(Path(merged))
        for vocabulary in tuned.weights_folder.glob("tokenizer.model"):  # SentencePiece's, which it prefers
            shutil.copyfile(vocabulary, Path(merged, vocabulary.name))
        tuned.on_progress(Progress("Converting with llama.cpp"))
        options = ["--outfile", str(path), "--outtype", precision, "--model-name", tuned.run.name]
        _run([sys.executable, converter, merged, *options], GGUF_CONVERTER)


def _run(command: list[str], program: str) -> None:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise Failure(f"{program} failed: {' '.join(result.stderr.splitlines()[-3:])}")


def _add_tensor(writer: gguf.GGUFWriter, name: str, weight: np.ndarray, precision: str) -> None:
    block, _ = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[precision.upper()]]
    # llama.cpp takes norms, biases, convolutions and routers only in float32.
    if (
        weight.ndim == 1
        or weight.shape[-1] % block
        or "conv1d" in name
        or name.endswith((".conv.weight", "_inp.weight"))
    ):
        precision = "f32"
    kind = gguf.GGMLQuantizationType[precision.upper()]
    if precision in NUMBER_TYPES:
        stored = rounded(weight, precision).view(np.uint8)
    else:
        slices = np.array_split(weight, 1 + weight.size // 2**24)  # an embedding in float32 would take gigabytes
        stored = np.concatenate([gguf.quantize(rows.astype(np.float32), kind) for rows in slices])
    writer.add_tensor(name, stored, raw_dtype=kind)
