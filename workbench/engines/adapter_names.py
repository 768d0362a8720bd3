"""An adapter has one naming, transformers' own. Here it is translated from and to mlx-lm's and the checkpoints'.

Runs that an earlier release trained on MLX have mlx-lm's names too, in their adapter and in their optimizer state.
"""

import re
from collections import defaultdict

import numpy as np

from workbench.engines.adapter import MAGNITUDE, PREFIX, A, Adapter, B
from workbench.engines.protocol import Arrays
from workbench.errors import InputError
from workbench.models.families.family import Family
from workbench.models.stored import is_language, layer_key, matrix_shapes

_WEIGHT = re.compile(f"{re.escape(PREFIX)}(.+?)({'|'.join(map(re.escape, (A, B, MAGNITUDE)))})")
_MLX_PARTS = {A: "lora_a", B: "lora_b", MAGNITUDE: "m"}


def with_transformers_names(adapter: Adapter, family: Family, layers_name: str) -> Adapter:
    """The same change to the model, at the same scale. `layers_name` is that of the model's list of layers."""
    weights = _renamed(adapter.weights, family, layers_name)
    rank = next(len(array) for name, array in weights.items() if name.endswith(A))
    if rank == adapter.rank:
        return Adapter(adapter.settings, weights)
    return Adapter(adapter.settings.replace(rank=rank, alpha=adapter.scale * rank), weights)


def _renamed(weights: Arrays, family: Family, layers_name: str) -> Arrays:
    """An adapter's weights, or one of their moments, under transformers' names.

    Where mlx-lm splits a layer in two, the parts' adapters become one of twice the rank: A = [A₁; A₂] and
    B = diag(B₁, B₂). An adapter has one rank, so every other layer is padded with zeros, which no gradient reaches.
    """
    whole_of = {part: whole for whole, parts in family.mlx_split.items() for part in parts}
    renamed: Arrays = {}
    split: dict[tuple[str, str, str], Arrays] = defaultdict(dict)
    for name, array in weights.items():
        found = _WEIGHT.fullmatch(name)
        if not (found and is_language(name) and (key := layer_key(found[1]))):
            renamed[name] = array
        elif key[1] in whole_of:
            split[f"{PREFIX}{layers_name}.{key[0]}.", whole_of[key[1]], found[2]][key[1]] = array
        else:
            renamed[f"{PREFIX}{layers_name}.{key[0]}.{family.transformers_spelling(key[1])}{found[2]}"] = array
    if not split:
        return renamed
    padded = {name: _padded(name, array) for name, array in renamed.items()}
    return padded | {
        layer + whole + suffix: _joined([parts.get(part) for part in family.mlx_split[whole]], suffix)
        for (layer, whole, suffix), parts in split.items()
    }


def mlx_lm_weights(adapter: Adapter, family: Family) -> Arrays:
    """As mlx-lm's `adapters.safetensors` holds them: `lora_a` is (inputs, rank), and `lora_b` (rank, outputs)."""
    weights = {}
    for name, array in adapter.weights.items():
        found = _WEIGHT.fullmatch(name)
        key = layer_key(found[1]) if found else None
        assert found and key
        modules = family.mlx_split.get(key[1]) or (family.mlx_spelling(key[1]),)
        parts = [array] * len(modules) if found[2] == A else np.split(array, len(modules))
        for module, part in zip(modules, parts, strict=True):
            weights[f"{family.mlx_layers_name}.{key[0]}.{module}.{_MLX_PARTS[found[2]]}"] = np.ascontiguousarray(part.T)
    return weights


def layers_without_stored_weight(adapter: Adapter, family: Family) -> list[str]:
    """The adapted layers for which the checkpoint has no matrix of the same shape, so that they could not be merged."""
    stored = {family.weight_key(name.rpartition(".")[0]): None for name in family.tensors}
    shapes = {family.weight_key(name): shape for name, shape in matrix_shapes(family.tensors, family.config).items()}

    def is_stored(layer: str) -> bool:
        key, shape = family.weight_key(layer), (len(adapter.weights[PREFIX + layer + B]), _inputs(adapter, layer))
        index, _, module = key.partition(".")
        if key not in stored and (parts := family.mlx_split.get(module)):
            return all(shapes.get(f"{index}.{part}") == (shape[0] // len(parts), shape[1]) for part in parts)
        allowed = (shape, shape[::-1]) if family.linear_weights_transposed else (shape,)
        return key in stored and shapes.get(key, shape) in allowed  # some quantized weights tell no shape

    return [layer for layer in adapter.layers if not is_stored(layer)]


def _inputs(adapter: Adapter, layer: str) -> int:
    return adapter.weights[PREFIX + layer + A].shape[1]


def _padded(name: str, array: np.ndarray) -> np.ndarray:
    if name.endswith((A, B)):
        return np.concatenate([array, np.zeros_like(array)], axis=0 if name.endswith(A) else 1)
    return array


def _joined(parts: list[np.ndarray | None], suffix: str) -> np.ndarray:
    """A part that had no adapter gets zeros."""
    zeros = np.zeros_like(next(part for part in parts if part is not None))
    if suffix == MAGNITUDE and any(part is None for part in parts):
        what = "this DoRA adapter covers only half of a matrix that transformers holds as one"
        raise InputError("--targets", what, "Train it again on both gate_proj and up_proj.")
    first, second = (zeros if part is None else part for part in parts)
    return np.block([[first, zeros], [zeros, second]]) if suffix == B else np.concatenate([first, second])
