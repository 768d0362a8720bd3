"""What a model's safetensors files hold, from their headers alone: on this disk, or on the Hub before any download."""

import contextlib
import functools
import json
import math
import re
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from workbench.errors import InputError
from workbench.models import model_folder, weight_files

_INDEX = "model.safetensors.index.json"
# Whatever is not the language model: towers, their projectors, and heads that predict further tokens.
_OTHER_PART = re.compile(r"vision|visual|audio|connector|multi_modal_projector|(^|\.)mtp\.")
# Where checkpoints and the two libraries put a language model that is a part of a larger whole.
_NESTING = re.compile(r"^(model\.)?(language|text)_model\.(model\.)?")


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it: BF16, U32, F8_E4M3

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return self.size * (int(bits[0]) if bits else 8) // 8

    @property
    def is_packed(self) -> bool:
        """Whether it holds quantized codes."""
        return self.dtype[0] in "UI"


StoredTensors = dict[str, StoredTensor]


def stored_tensors(model: str) -> StoredTensors:
    """Empty if the model has no weights, or they are not downloaded and the Hub doesn't tell."""
    files = weight_files(model_folder(model, weights=False))
    if not files and not Path(model).expanduser().is_dir():
        return hub_tensors(model)
    tensors: StoredTensors = {}
    for path in files:
        try:
            tensors |= _in_file(path, path.stat().st_mtime_ns)
        except (SafetensorError, OSError) as error:
            raise InputError(model, f"its weights can't be read ({error})", "Download them again.") from None
    return tensors


def is_language(name: str) -> bool:
    """Whether this weight or module belongs to the language model."""
    return not _OTHER_PART.search(name)


def unnested(name: str) -> str:
    """A language model's weight as it is called where that model stands alone."""
    return _NESTING.sub("model.", re.sub(r"^language_model\.(?=lm_head\.)", "", name))


def layer_key(name: str) -> tuple[int, str] | None:
    """A layer's index and the rest of the name. Libraries and checkpoints agree on these, whatever comes before."""
    found = re.search(r"\.(\d+)\.(.+)", name)
    return (int(found[1]), found[2]) if found else None


def with_mxfp4_unpacked(config: dict[str, Any]) -> dict[str, Any]:
    """The config for transformers, which wherever Triton is installed would otherwise run kernels from the Hub."""
    if quantization(config).get("quant_method") != "mxfp4":
        return config
    return config | {"quantization_config": quantization(config) | {"dequantize": True}}


def quantization(config: dict[str, Any]) -> dict[str, Any]:
    """The settings of a checkpoint that is already quantized, by MLX or by anything else."""
    return config.get("quantization") or config.get("quantization_config") or {}


def quantized_bits(config: dict[str, Any]) -> int | None:
    settings = quantization(config)
    if settings.get("load_in_4bit") or settings.get("quant_method") == "mxfp4":
        return 4
    return 8 if settings.get("load_in_8bit") else settings.get("bits")


def matrix_shapes(tensors: StoredTensors, config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """The shape of each matrix or stack of matrices before it was quantized, by the name of its module."""
    settings, shapes = quantization(config), {}
    for name, tensor in tensors.items():
        module, _, part = name.rpartition(".")
        if len(tensor.shape) < 2:
            continue
        if part == "weight" and tensor.dtype == "U32":  # MLX packs along the inputs, and may choose bits by layer
            layer = settings.get(module)
            bits = (layer if isinstance(layer, dict) else settings).get("bits", 4)
            shapes[module] = (*tensor.shape[:-1], tensor.shape[-1] * 32 // bits)
        elif part == "weight" and tensor.dtype != "U8":  # bitsandbytes' 4 bits are flat, and tell no shape
            shapes[module] = tensor.shape
        elif part == "qweight" and (scales := tensors.get(f"{module}.scales")):  # AWQ and GPTQ
            outputs = scales.shape[-1]
            shapes[module] = (outputs, tensor.size * 32 // settings.get("bits", 4) // outputs)
        elif part.endswith("_blocks"):  # mxfp4: (experts, outputs, blocks, bytes of two numbers each)
            shapes[name.removesuffix("_blocks")] = (*tensor.shape[:-2], 2 * tensor.shape[-2] * tensor.shape[-1])
        elif part in ("gate_up_proj", "down_proj"):
            shapes[name] = tensor.shape
    return shapes


@contextlib.contextmanager
def with_true_index(folder: Path) -> Iterator[Path]:
    """The folder, or a stand-in for it if its index names shards that it lacks, which transformers would seek."""
    files, index = weight_files(folder), folder / _INDEX
    if not index.is_file() or set(json.loads(index.read_text())["weight_map"].values()) == {
        path.name for path in files
    }:
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        for path in folder.iterdir():
            if path != index:
                Path(scratch, path.name).symlink_to(path.resolve())
        shards = {name: path.name for path in files for name in _in_file(path, path.stat().st_mtime_ns)}
        Path(scratch, _INDEX).write_text(json.dumps({"metadata": {}, "weight_map": shards}))
        yield Path(scratch)


@functools.lru_cache(64)
def _in_file(path: Path, modified: int) -> StoredTensors:
    with safe_open(path, "np") as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118  (it is not a dict)
        return {name: StoredTensor(tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()}


@functools.lru_cache(16)
def hub_tensors(model: str) -> StoredTensors:
    """Asked for once, since the form estimates again at each change. Empty if the Hub doesn't tell."""
    import httpx2
    from huggingface_hub import HfApi, errors

    api = HfApi()
    try:
        files = [name for name in api.list_repo_files(model) if re.fullmatch(r"model[^/]*\.safetensors", name)]
        with ThreadPoolExecutor(8) as pool:
            headers = list(pool.map(functools.partial(api.parse_safetensors_file_metadata, model), files))
    except (OSError, httpx2.HTTPError, errors.SafetensorsParsingError):
        return {}
    return {
        name: StoredTensor(tuple(tensor.shape), tensor.dtype)
        for header in headers
        for name, tensor in header.tensors.items()
    }
