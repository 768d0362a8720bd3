"""The adapter alone, in PEFT's layout or in mlx-lm's. Both have an `adapter_config.json`, with different keys."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from workbench.engines.adapter import MAGNITUDE, PREFIX, SETTINGS_FILE, A, B, layer_index
from workbench.export.tuned import Tuned
from workbench.models.architecture import Architecture

_MLX_NAMES = {A: "lora_a", B: "lora_b", MAGNITUDE: "m"}


def write_peft(tuned: Tuned, folder: Path) -> None:
    for name in ("adapter_config.json", "adapter_model.safetensors", SETTINGS_FILE):
        shutil.copyfile(tuned.folder / name, folder / name)


def write_mlx(tuned: Tuned, folder: Path) -> None:
    adapter = tuned.adapter
    assert adapter
    # mlx-lm nests the language model of a family that also comes with a vision tower.
    nested = "text_config" in tuned.config
    weights = {
        "language_model." * nested + f"{layer.replace('.language_model.', '.')}.{part}": np.ascontiguousarray(array.T)
        for layer in adapter.layers
        for suffix, part in _MLX_NAMES.items()
        if (array := adapter.weights.get(PREFIX + layer + suffix)) is not None
    }
    save_file(weights, folder / "adapters.safetensors", {"format": "mlx"})
    lowest = min(layer_index(layer) or 0 for layer in adapter.layers)
    config = {
        "model": adapter.model,
        "fine_tune_type": adapter.method,
        "num_layers": len(Architecture.from_config(tuned.config).layers) - lowest,  # counted from the last
        "lora_parameters": {
            "rank": adapter.rank,
            "scale": adapter.scale,
            "dropout": 0.0,
            "keys": sorted({re.sub(r".*?\.\d+\.", "", layer, count=1) for layer in adapter.layers}),
        },
    }
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
    shutil.copyfile(tuned.folder / SETTINGS_FILE, folder / SETTINGS_FILE)
