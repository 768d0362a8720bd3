"""Adapters as NumPy arrays in PEFT's layout, the same for both engines."""

import json
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from workbench.config.engine import EngineConfig
from workbench.config.settings import describe
from workbench.engines.protocol import Arrays
from workbench.errors import InputError
from workbench.models.architecture import Shapes
from workbench.models.families.family import Family
from workbench.models.vision import is_trained, part_of
from workbench.storage import read_json_object, read_versioned, write_versioned

# A weight's name is PREFIX + the linear layer's name in transformers + one of these.
PREFIX = "base_model.model."
A, B, MAGNITUDE = ".lora_A.weight", ".lora_B.weight", ".lora_magnitude_vector"
SETTINGS_FILE, SETTINGS_VERSION = "tuning.json", 1
_ROUTERS = {"gate", "router", "shared_expert_gate"}


@dataclass(frozen=True)
class Adapter:
    """A is (rank, inputs) and B (outputs, rank), in float32. The layer adds `scale` · B · A to its weight."""

    settings: EngineConfig
    weights: Arrays

    @property
    def model(self) -> str:
        return self.settings.model

    @property
    def method(self) -> str:
        return self.settings.method

    @property
    def rank(self) -> int:
        return self.settings.rank

    @property
    def alpha(self) -> float:
        return self.settings.alpha or 2.0 * self.rank

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @property
    def layers(self) -> list[str]:
        """The names of the adapted linear layers."""
        return [name.removeprefix(PREFIX).removesuffix(A) for name in self.weights if name.endswith(A)]

    @property
    def vision(self) -> str:
        """The setting that trains all of these layers."""
        parts = set(map(part_of, self.layers))
        return "all" if "tower" in parts else "projector" if "projector" in parts else "frozen"

    def check_fits(self, linear_layers: Shapes, where: object) -> None:
        """Libraries skip weights that match nothing, and then answer with the base model."""
        shapes: dict[str, tuple[int, ...]] = {}
        for layer in self.layers:
            outputs, inputs = linear_layers.get(layer, (0, 0))
            shapes |= {PREFIX + layer + A: (self.rank, inputs), PREFIX + layer + B: (outputs, self.rank)}
            if self.method == "dora":
                shapes[PREFIX + layer + MAGNITUDE] = (outputs,)
        for name in [*self.weights, *shapes]:
            if name not in self.weights or self.weights[name].shape != shapes.get(name):
                fix = "Use the base model that this adapter was trained on."
                raise InputError(where, f"its weight {name} does not fit {self.model}", fix)


def layer_index(name: str) -> int | None:
    found = re.search(r"\.(\d+)\.", name)
    return int(found[1]) if found else None


def is_router(name: str) -> bool:
    """Whether this linear layer weighs a mixture's experts."""
    return not _ROUTERS.isdisjoint(name.split("."))


def _is_adapted_by_default(name: str, engine: str) -> bool:
    """Not those that only one of the libraries holds as a linear layer."""
    return not (is_router(name) or name.endswith("kv_b_proj") or (engine == "mlx" and ".experts." in name))


def choose_layers(linear_layers: Shapes, config: EngineConfig, family: Family) -> Shapes:
    """The linear layers that the run adapts. `targets` and `layers` choose among the language model's."""
    of_vision = {name: shape for name, shape in linear_layers.items() if part_of(name) != "language"}
    indices = {
        name: index for name in linear_layers if name not in of_vision and (index := layer_index(name)) is not None
    }
    kinds = {name: name.rpartition(".")[2] for name in indices}
    wanted = {family.target(kind.strip()) for target in config.targets for kind in target.split(",")}
    if unknown := wanted - set(kinds.values()):
        known = ", ".join(dict.fromkeys(kinds.values()))
        raise InputError("--targets", f"{config.model} has no linear layer {min(unknown)!r}", f"Choose from {known}.")
    count = max(indices.values(), default=-1) + 1
    if config.layers and config.layers > count:
        raise InputError("--layers", f"{config.model} has only {count} layers", f"Give {count} or less.")
    chosen = {
        name: linear_layers[name]
        for name, index in indices.items()
        if index >= count - (config.layers or count)
        and (kinds[name] in wanted if wanted else _is_adapted_by_default(name, config.engine))
    }
    if not chosen:
        raise InputError("--targets", "no linear layer is left to adapt", "Choose more --targets or --layers.")
    return chosen | {name: shape for name, shape in of_vision.items() if is_trained(name, config)}


def new_adapter(linear_layers: Shapes, config: EngineConfig, family: Family) -> Adapter:
    """An adapter that changes nothing yet. DoRA's magnitudes are left to the engine, which has the base weights."""
    weights = {}
    for name, (outputs, inputs) in choose_layers(linear_layers, config, family).items():
        random = np.random.default_rng([config.seed, zlib.crc32(name.encode())])
        weights[PREFIX + name + A] = (random.uniform(-1, 1, (config.rank, inputs)) / inputs**0.5).astype(np.float32)
        weights[PREFIX + name + B] = np.zeros((outputs, config.rank), np.float32)
    return Adapter(config, weights)


def write_adapter(adapter: Adapter, folder: Path, linear_layers: Shapes) -> None:
    peft_config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapter.model,
        "r": adapter.rank,
        "lora_alpha": int(adapter.alpha) if float(adapter.alpha).is_integer() else adapter.alpha,
        "lora_dropout": adapter.settings.dropout,
        "use_dora": adapter.method == "dora",
        "target_modules": _peft_targets(adapter.layers, linear_layers),
        "bias": "none",
        "inference_mode": True,
    }
    (folder / "adapter_config.json").write_text(json.dumps(peft_config, indent=2) + "\n")
    save_file(adapter.weights, folder / "adapter_model.safetensors", {"format": "pt"})


def is_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").is_file()


def read_adapter(folder: Path) -> Adapter:
    """Ours, PEFT's or mlx-lm's."""
    path = folder / "adapter_config.json"
    given = read_json_object(path)
    values, weights = _from_mlx_lm(folder, given) if "lora_parameters" in given else _from_peft(folder, given)
    if not any(name.endswith(A) for name in weights):
        raise InputError(folder, "holds no LoRA weights", "Give a LoRA or DoRA adapter's folder.")
    return Adapter((read_settings(folder) or EngineConfig()).replace(**values), weights)


def write_settings(config: EngineConfig, folder: Path) -> None:
    """What PEFT's files can't say: the engine, the bits and the RoPE scaling that the weights were trained with."""
    write_versioned(
        folder / SETTINGS_FILE, {name: getattr(config, name) for name in describe(EngineConfig)}, SETTINGS_VERSION
    )


def read_settings(folder: Path) -> EngineConfig | None:
    path = folder / SETTINGS_FILE
    return EngineConfig.from_dict(read_versioned(path, SETTINGS_VERSION), path) if path.is_file() else None


def _peft_targets(adapted: list[str], linear_layers: Shapes) -> list[str]:
    """Kinds such as q_proj where they say it all. PEFT would also take them to mean experts, or a vision tower."""
    kinds = {name.rpartition(".")[2] for name in adapted}
    layers = {layer_index(name) for name in linear_layers}
    plain = all(re.fullmatch(r"model\.layers\.\d+\.\w+\.\w+", name) for name in adapted)
    return sorted(kinds if plain and len(adapted) == len(kinds) * len(layers) else adapted)


def _from_peft(folder: Path, given: dict[str, Any]) -> tuple[dict[str, Any], Arrays]:
    unsupported = [name for name in ("rank_pattern", "alpha_pattern", "modules_to_save") if given.get(name)]
    if given.get("peft_type") != "LORA" or unsupported:
        what = f"uses {unsupported[0] if unsupported else given.get('peft_type')}, which is not supported"
        raise InputError(folder / "adapter_config.json", what, "Merge it with PEFT, and give the merged model.")
    rank = given.get("r", 8)
    values = {
        "model": given.get("base_model_name_or_path") or "",
        "method": "dora" if given.get("use_dora") else "lora",
        "rank": rank,
        "alpha": given.get("lora_alpha", 8) * (rank**0.5 if given.get("use_rslora") else 1),
    }
    return values, _read_weights(folder / "adapter_model.safetensors")


def _from_mlx_lm(folder: Path, given: dict[str, Any]) -> tuple[dict[str, Any], Arrays]:
    rank, scale = given["lora_parameters"].get("rank", 8), given["lora_parameters"].get("scale", 20.0)
    method = given.get("fine_tune_type", "lora")
    weights = {}
    for name, array in _read_weights(folder / "adapters.safetensors").items():
        layer, _, part = name.removeprefix("language_model.").rpartition(".")
        suffix = {"lora_a": A, "lora_b": B, "m": MAGNITUDE}.get(part, "." + part)
        weights[PREFIX + layer + suffix] = np.ascontiguousarray(array.T)
    return {"model": given.get("model") or "", "method": method, "rank": rank, "alpha": scale * rank}, weights


def _read_weights(path: Path) -> Arrays:
    import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, for foreign adapters; here, since it takes a second)

    try:
        return {name: array.astype(np.float32, copy=False) for name, array in load_file(path).items()}
    except (OSError, SafetensorError) as error:
        raise InputError(path, f"can't be read ({error})", "Give an adapter with whole safetensors weights.") from None
