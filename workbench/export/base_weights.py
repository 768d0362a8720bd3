"""The weights that a run was trained against, one at a time, as transformers reads them from a checkpoint."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import safe_open

from workbench import engines
from workbench.config.engine import EngineConfig
from workbench.models import weight_files
from workbench.models.families.family import Family
from workbench.models.stored import is_language, layer_key, quantization
from workbench.models.support import is_for_mlx_only

Tensors = Iterator[tuple[str, np.ndarray]]

_NUMBERED_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
# A weight, and what is stored beside a quantized one.
_WEIGHT_PART = re.compile(r"\.(weight(\..+)?|scales|biases|SCB|weight_format)$")
_FP8_SCALES = (".weight_scale_inv", ".activation_scale")


def is_converted(family: Family, trained: EngineConfig | None) -> bool:
    """Whether the weights must come through MLX, and not from the files. Then a tower that it doesn't load is lost."""
    if trained is None:
        return False
    return is_for_mlx_only(family) or bool(trained.engine == "mlx" and quantization(family.config))


def base_tensors(folder: Path, family: Family, trained: EngineConfig | None) -> Tensors:
    """`trained` are an adapter's settings. It has learnt to make up for its engine's rounding, so it belongs on the
    rounded weights."""
    if trained and is_converted(family, trained):
        yield from engines.converted_weights(trained)
        return
    replaced = set()
    if trained and (trained.bits or quantization(family.config).get("quant_method") == "bitsandbytes"):
        rounded = _named_as_stored(engines.base_weights(trained), family)
        for name, weight in _with_stacked_experts(rounded) if family.expert_layout == "stacked" else rounded:
            replaced.add(_module_of(name))
            yield name, weight
    for path in weight_files(folder):
        with safe_open(path, "np") as file:
            names = [name for name in file.keys() if not name.endswith(_FP8_SCALES)]  # noqa: SIM118  (not a dict)
        yield from ((name, _read(path, name, family)) for name in names if _module_of(name) not in replaced)


def dequantized_fp8(weight: np.ndarray, scales: np.ndarray, block: list[int] | None) -> np.ndarray:
    """There is one scale for the matrix, or one for each block of it."""
    scales = scales.astype(np.float32)
    if block and scales.ndim == 2:
        scales = scales.repeat(block[0], 0).repeat(block[1], 1)[: weight.shape[0], : weight.shape[1]]
    return weight.astype(np.float32) * scales


def _read(path: Path, name: str, family: Family) -> np.ndarray:
    if family.tensors[name].dtype == "F8_E4M3":
        scales = f"{name}_scale_inv"
        beside = next(other for other in weight_files(path.parent) if _holds(other, scales))
        block = quantization(family.config).get("weight_block_size")
        return dequantized_fp8(_read_fp8(path, name), _read(beside, scales, family), block)
    with safe_open(path, "np", backend="pread") as file:  # a mapped file would count as memory in use
        return file.get_tensor(name)


def _holds(path: Path, name: str) -> bool:
    with safe_open(path, "np") as file:
        return name in file.keys()  # noqa: SIM118  (not a dict)


def _read_fp8(path: Path, name: str) -> np.ndarray:
    """safetensors has no NumPy type for these."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))[name]
        start, stop = header["data_offsets"]
        return (
            np.fromfile(file, np.uint8, stop - start, offset=start)
            .view(ml_dtypes.float8_e4m3fn)
            .reshape(header["shape"])
        )


def _module_of(name: str) -> str:
    """All of a mixture's experts count as one."""
    stem, experts, _ = name.partition(".experts.")
    return stem + experts if experts else _WEIGHT_PART.sub("", name)


def _named_as_stored(tensors: Iterable[tuple[str, np.ndarray]], family: Family) -> Tensors:
    """A checkpoint may nest the language model otherwise than the class that was trained."""
    stored = {family.weight_key(name): name for name in family.tensors}
    layers = next(name.split(".0.")[0] for name in family.tensors if is_language(name) and ".0." in name)
    for name, weight in tensors:
        key = layer_key(name)  # the fallback is for experts that the checkpoint holds in another form
        yield stored.get(family.weight_key(name)) or (f"{layers}.{key[0]}.{key[1]}" if key else name), weight


def _with_stacked_experts(tensors: Tensors) -> Tensors:
    """PyTorch quantizes experts one by one, and gives them a mixture at a time."""

    def mixture_of(tensor: tuple[str, np.ndarray]) -> str | None:
        return expert[1] if (expert := _NUMBERED_EXPERT.fullmatch(tensor[0])) else None

    for stem, group in itertools.groupby(tensors, mixture_of):
        if stem is None:
            yield from group
            continue
        matrices = dict(group)
        gate, up, down = (
            np.stack([matrices[f"{stem}.{number}.{kind}_proj.weight"] for number in range(len(matrices) // 3)])
            for kind in ("gate", "up", "down")
        )
        yield f"{stem}.gate_up_proj", np.concatenate([gate, up], axis=1)
        yield f"{stem}.down_proj", down
