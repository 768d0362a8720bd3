"""An MLX model's weights on their way to transformers' files."""

from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx
import numpy as np

from workbench.config.engine import EngineConfig
from workbench.engines.mlx.model.loading import load_model
from workbench.engines.mlx.model.lora import unpacked
from workbench.engines.mlx.model.names import as_checkpoint
from workbench.engines.mlx.model.parameters import parameters_of
from workbench.models.architecture import Architecture


def checkpoint_weights(
    config: EngineConfig, folder: Path, architecture: Architecture
) -> Iterator[tuple[str, np.ndarray]]:
    """Every weight of a checkpoint that only MLX reads: dequantized, and as transformers would have saved it."""
    weights = {
        parameter.name: unpacked(parameter.module) if parameter.key == "weight" else parameter.get()
        for parameter in parameters_of(load_model(config, folder, architecture))
        if parameter.key not in ("scales", "biases")
    }
    lazy = as_checkpoint(weights, architecture)
    del weights  # so that each array is freed once it has been written
    for name in list(lazy):
        yield name, to_numpy(lazy.pop(name))


def to_numpy(array: mx.array) -> np.ndarray:
    if array.dtype == mx.bfloat16:
        import ml_dtypes  # here, since importing it takes a second

        return np.array(array.view(mx.uint16), order="C").view(ml_dtypes.bfloat16)
    return np.array(array, order="C")
