"""Which of a model's weights are trained, and what they are called outside this engine."""

import json
import shutil
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.utils import make_shards
from safetensors.numpy import save_file

from workbench.config.engine import EngineConfig
from workbench.engines.adapter import MAGNITUDE, PREFIX, A, Adapter, B
from workbench.engines.base import Slot
from workbench.engines.mlx.device import Pacer
from workbench.engines.mlx.model.lora import Linear
from workbench.engines.mlx.model.names import (
    Named,
    as_checkpoint,
    from_transformers,
    to_transformers,
    transformers_name,
)
from workbench.engines.mlx.model.parameters import Parameter, parameters_of, swapped
from workbench.engines.mlx.model.saving import to_numpy
from workbench.engines.mlx.optimizer import Optimizer
from workbench.errors import InputError
from workbench.models import weight_files
from workbench.models.architecture import Architecture
from workbench.models.vision import is_trained

_ADAPTER_KEYS = {A: "lora_a", B: "lora_b", MAGNITUDE: "magnitude"}
_NOT_LEARNT = ("e_score_correction_bias", "layer_scalar")  # buffers in transformers


class Method:
    """By itself, a model of which nothing is trained."""

    def __init__(self, trained: list[Parameter], config: EngineConfig) -> None:
        self.optimizer = Optimizer(trained, config)

    def read(self, slot: Slot) -> Named:
        return {}

    def write(self, slot: Slot, arrays: Named) -> None:
        pass

    def refresh(self) -> None:
        """Bring up to date what is derived from the trained weights."""

    def as_reference(self, start: Adapter | None) -> AbstractContextManager[None]:
        """While this lasts, the model has the given adapter, or none."""
        return nullcontext()


class Adaptation(Method):
    """LoRA and DoRA."""

    def __init__(self, model: nn.Module, config: EngineConfig, architecture: Architecture, adapter: Adapter) -> None:
        layers = {
            transformers_name(path, architecture.family): (path, module) for path, module in model.named_modules()
        }
        dtype, weights = getattr(mx, config.dtype), {name: mx.array(array) for name, array in adapter.weights.items()}
        self._by_name: dict[str, Parameter] = {}
        self._dora: list[Linear] = []
        for _, layer in layers.values():  # a resumed state may bring an adapter of another shape
            for key in (*_ADAPTER_KEYS.values(), "norms") if isinstance(layer, Linear) else ():
                layer.pop(key, None)
        for number, name in enumerate(adapter.layers):
            path, layer = layers[name]
            if adapter.method == "dora":
                mx.eval(weights.setdefault(PREFIX + name + MAGNITUDE, layer.row_norms()))
                self._dora.append(layer)
            layer.adapt(adapter.scale, config.dropout, number)
            for suffix, key in _ADAPTER_KEYS.items():
                if (weight := weights.get(PREFIX + name + suffix)) is not None:
                    layer[key] = weight if suffix == MAGNITUDE else weight.astype(dtype)
                    self._by_name[PREFIX + name + suffix] = Parameter(f"{path}.{key}", layer, key)
        super().__init__(list(self._by_name.values()), config)
        self.write("weights", weights)
        self.refresh()
        self._changing = [*self._by_name.values(), *(Parameter("", layer, "norms") for layer in self._dora)]
        self._at_start: list[mx.array] = []

    def read(self, slot: Slot) -> Named:
        return {name: self.optimizer.get(slot, parameter.name) for name, parameter in self._by_name.items()}

    def write(self, slot: Slot, arrays: Named) -> None:
        self.optimizer.write(slot, {self._by_name[name].name: array for name, array in arrays.items()})

    def refresh(self) -> None:
        pace = Pacer()
        for layer in self._dora:
            layer.norms = layer.row_norms()
            pace(layer.norms)

    def as_reference(self, start: Adapter | None) -> AbstractContextManager[None]:
        if start is None:
            return swapped(self._changing, [None] * len(self._changing))
        if not self._at_start:
            weights = [mx.array(start.weights[name]).astype(now.get().dtype) for name, now in self._by_name.items()]
            with swapped(self._changing[: len(weights)], weights):
                self._at_start = weights + [layer.row_norms() for layer in self._dora]
        return swapped(self._changing, self._at_start)


class FullTuning(Method):
    """Every weight is trained."""

    def __init__(self, model: nn.Module, config: EngineConfig, architecture: Architecture, folder: Path) -> None:
        self._architecture, self._family, self._folder = architecture, architecture.family, folder
        self._all = parameters_of(model)
        learnt = [each for each in self._all if each.key not in _NOT_LEARNT and is_trained(each.name, config)]
        super().__init__(learnt, config)
        self._stored = {name: array for path in weight_files(folder) for name, array in mx.load(path).items()}
        if self._family.path != "tuned" and self._stored:
            stored = set(map(self._family.weight_key, self._stored))
            for name in self._checkpoint():
                if self._family.weight_key(name) not in stored:
                    what = f"mlx-lm rearranges its weights ({name}), so the result could not be saved for transformers"
                    raise InputError(config.model, what, "Use --engine torch, or --method lora.")

    def read(self, slot: Slot) -> Named:
        return to_transformers(self.optimizer.read(slot), self._family, are_weights=slot == "weights")

    def write(self, slot: Slot, arrays: Named) -> None:
        arrays = {transformers_name(name, self._family): array for name, array in arrays.items()}  # of an older run
        like = {name: parameter.get() for name, parameter in self.optimizer.parameters.items()}
        self.optimizer.write(slot, from_transformers(arrays, like, self._family, are_weights=slot == "weights"))

    def save(self, folder: Path, model_config: dict[str, Any]) -> None:
        """A model whose tower was not loaded is saved as a language model alone."""
        without_tower = "text_config" in model_config and not self._architecture.vision
        config = self._family.text_only_config() if without_tower else model_config
        named = model_config.get("dtype") or model_config.get("torch_dtype") or "float32"
        dtype = max(self._stored.values(), key=lambda array: array.size).dtype if self._stored else getattr(mx, named)
        shards = make_shards({name: array.astype(dtype) for name, array in self._checkpoint().items()})
        files: dict[str, str] = {}
        for number, shard in enumerate(shards, 1):
            name = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
            files |= dict.fromkeys(shard, name)
            save_file({key: to_numpy(shard.pop(key)) for key in list(shard)}, folder / name, {"format": "pt"})
        if len(shards) > 1:
            (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        if (self._folder / "generation_config.json").is_file():
            shutil.copyfile(self._folder / "generation_config.json", folder / "generation_config.json")

    def _checkpoint(self) -> Named:
        weights = {parameter.name: parameter.get() for parameter in self._all} | self.optimizer.read("weights")
        return as_checkpoint(weights, self._architecture)
