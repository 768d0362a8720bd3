"""The adapter alone, in PEFT's layout or in mlx-lm's. Both have an `adapter_config.json`, with different keys."""

import json
import re
import shutil
from pathlib import Path

from safetensors.numpy import save_file

from workbench.engines.adapter import layer_index, write_adapter, write_settings
from workbench.engines.adapter_names import mlx_lm_weights
from workbench.export.tuned import Tuned
from workbench.models.base_weights import BaseWeights
from workbench.public_names import public_name
from workbench.storage import read_json_object


def write_peft(tuned: Tuned, folder: Path) -> None:
    adapter, saved = tuned.adapter, tuned.saved_adapter
    assert adapter and saved
    if adapter.weights.keys() == saved.weights.keys():
        for name in ("adapter_config.json", "adapter_model.safetensors"):
            shutil.copyfile(tuned.folder / name, folder / name)
    else:
        write_adapter(adapter, folder, {})
    write_settings(adapter.settings, folder)
    base: dict[str, str | None] = {"base_model_name_or_path": tuned.base_model}
    if (trained_on := BaseWeights.read(tuned.folder)) and trained_on.repo == public_name(tuned.base_model):
        base = {"base_model_name_or_path": trained_on.repo, "revision": trained_on.revision}
    config = read_json_object(folder / "adapter_config.json") | base
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")


def write_mlx(tuned: Tuned, folder: Path) -> None:
    adapter = tuned.adapter
    assert adapter
    weights = mlx_lm_weights(adapter, tuned.family)
    save_file(weights, folder / "adapters.safetensors", {"format": "mlx"})
    lowest = min(layer_index(layer) or 0 for layer in adapter.layers)
    config = {
        "model": adapter.model,
        "fine_tune_type": adapter.method,
        "num_layers": len(tuned.architecture.layers) - lowest,  # counted from the last
        "lora_parameters": {
            "rank": adapter.rank,
            "scale": adapter.scale,
            "dropout": 0.0,
            "keys": sorted({re.sub(r".*?\.\d+\.", "", name.rpartition(".")[0], count=1) for name in weights}),
        },
    }
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
    write_settings(adapter.settings, folder)
