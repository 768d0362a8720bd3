"""The whole model as safetensors, one shard in memory at a time."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from workbench.export.tuned import NUMBER_TYPES, Tuned, rounded
from workbench.models.families import family_of
from workbench.models.stored import quantization
from workbench.progress import Progress

SHARD_BYTES = 1 << 30


def write_merged(tuned: Tuned, folder: Path, precision: str) -> None:
    if precision in NUMBER_TYPES:
        _write_shards(tuned, folder, precision)
        _write_config(tuned, folder, precision)
        return
    from workbench.engines.consumers.with_mlx import quantize

    with tempfile.TemporaryDirectory(dir=folder) as unquantized:
        write_merged(tuned, Path(unquantized), tuned.base_precision)
        tuned.on_progress(Progress("Quantizing"))
        quantize(Path(unquantized), folder, bits=4 if precision == "mlx-4bit" else 8)


def _write_shards(tuned: Tuned, folder: Path, precision: str) -> None:
    contents, total = [], 0
    for number, shard in enumerate(_shards(tuned, precision)):
        save_file(shard, folder / str(number), {"format": "pt"})
        contents.append(list(shard))
        total += sum(weight.nbytes for weight in shard.values())
        shard.clear()
    if len(contents) == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    files: dict[str, str] = {}
    for number, names in enumerate(contents):
        file = f"model-{number + 1:05}-of-{len(contents):05}.safetensors"
        (folder / str(number)).rename(folder / file)
        files |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _shards(tuned: Tuned, precision: str) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    for name, weight in tuned.tensors("Merging"):
        # A vector that is stored in float32 inside a 16-bit model, such as a router's bias, needs that precision.
        if weight.dtype in NUMBER_TYPES.values() and not (weight.ndim < 2 and weight.dtype == np.float32):
            weight = rounded(weight, precision)
        if shard and sum(held.nbytes for held in shard.values()) + weight.nbytes > SHARD_BYTES:
            yield shard
            shard = {}
        shard[name] = weight
    yield shard


def _write_config(tuned: Tuned, folder: Path, precision: str) -> None:
    dropped = ("quantization", "quantization_config", "torch_dtype", "_name_or_path")
    whole = family_of(tuned.whole_config, tuned.family.tensors).mlx_config()
    config = {key: value for key, value in whole.items() if key not in dropped}
    if tuned.settings.engine == "torch" and quantization(whole).get("quant_method") == "mxfp4":
        config["quantization_config"] = quantization(whole)  # only its experts are, and those were copied as stored
    config["dtype"] = np.dtype(NUMBER_TYPES[precision]).name
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
