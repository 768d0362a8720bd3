"""Which of a model's weights are trained, and what they are called outside this engine."""

import dataclasses
import json
import shutil
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.utils import make_shards
from safetensors.numpy import save_file

from workbench.config.engine import EngineConfig
from workbench.engines.adapter import MAGNITUDE, PREFIX, A, Adapter, B
from workbench.engines.base import Slot
from workbench.engines.mlx.device import Pacer
from workbench.engines.mlx.model.loading import from_transformers
from workbench.engines.mlx.model.lora import Linear
from workbench.engines.mlx.model.names import Named, one_for_each_expert, to_transformers, transformers_name
from workbench.engines.mlx.model.parameters import Parameter, parameters_of, swapped
from workbench.engines.mlx.optimizer import Optimizer
from workbench.errors import InputError
from workbench.macos import without_finder_files
from workbench.models import text_config
from workbench.models.architecture import FAST_FAMILIES, Architecture
from workbench.models.vision import is_trained

_ADAPTER_KEYS = {A: "lora_a", B: "lora_b", MAGNITUDE: "magnitude"}
_TEXT_CLASSES = {"gemma3": "Gemma3ForCausalLM", "qwen3_5": "Qwen3_5ForCausalLM"}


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
        layers = {transformers_name(path, architecture): (path, module) for path, module in model.named_modules()}
        dtype, weights = getattr(mx, config.dtype), {name: mx.array(one) for name, one in adapter.weights.items()}
        self._by_name: dict[str, Parameter] = {}
        self._dora: list[Linear] = []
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
            weights = [mx.array(start.weights[name]).astype(one.get().dtype) for name, one in self._by_name.items()]
            with swapped(self._changing[: len(weights)], weights):
                self._at_start = weights + [layer.row_norms() for layer in self._dora]
        return swapped(self._changing, self._at_start)


class FullTuning(Method):
    def __init__(self, model: nn.Module, config: EngineConfig, architecture: Architecture, folder: Path) -> None:
        self._model, self._architecture, self._folder = model, architecture, folder
        self._all = parameters_of(model)
        # DeepSeek's routing bias is not learnt by gradient.
        learnt = [one for one in self._all if one.key != "e_score_correction_bias" and is_trained(one.name, config)]
        super().__init__(learnt, config)
        files = without_finder_files(folder.glob("*.safetensors"))
        self._stored = {name: one for path in files for name, one in mx.load(path).items()}
        if architecture.family not in (*FAST_FAMILIES, "gpt2") and self._stored:
            for name in self._checkpoint().keys() - self._stored.keys():
                what = f"mlx-lm rearranges its weights ({name}), so the result could not be saved for transformers"
                raise InputError(config.model, what, "Use --engine torch, or --method lora.")

    def read(self, slot: Slot) -> Named:
        return to_transformers(self.optimizer.read(slot), self._architecture, are_weights=slot == "weights")

    def write(self, slot: Slot, arrays: Named) -> None:
        own = from_transformers(self._model, arrays, self._architecture, are_weights=slot == "weights")
        self.optimizer.write(slot, {name: own[name] for name in self.optimizer.parameters})

    def save(self, folder: Path, model_config: dict[str, Any]) -> None:
        """A model whose tower was not loaded is saved as one that only reads."""
        config = dict(model_config)
        family = self._architecture.family
        if "text_config" in config and family in _TEXT_CLASSES and not self._architecture.vision:
            tied = {"tie_word_embeddings": "lm_head" not in self._model}
            config = text_config(config) | tied | {"architectures": [_TEXT_CLASSES[family]]}
        named = model_config.get("dtype") or model_config.get("torch_dtype") or "float32"
        dtype = max(self._stored.values(), key=lambda one: one.size).dtype if self._stored else getattr(mx, named)
        shards = make_shards({name: array.astype(dtype) for name, array in self._checkpoint().items()})
        files: dict[str, str] = {}
        for number, shard in enumerate(shards, 1):
            name = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
            files |= dict.fromkeys(shard, name)
            save_file({key: _to_numpy(shard.pop(key)) for key in list(shard)}, folder / name, {"format": "pt"})
        if len(shards) > 1:
            (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        if (self._folder / "generation_config.json").is_file():
            shutil.copyfile(self._folder / "generation_config.json", folder / "generation_config.json")

    def _checkpoint(self) -> Named:
        weights = {one.name: one.get() for one in self._all} | self.optimizer.read("weights")
        whole = self._architecture
        saved = whole if whole.vision else dataclasses.replace(whole, prefix="model.")
        return one_for_each_expert(to_transformers(weights, saved))


def _to_numpy(array: mx.array) -> np.ndarray:
    if array.dtype == mx.bfloat16:
        import ml_dtypes  # here, since importing it takes a second

        return np.array(array.view(mx.uint16), order="C").view(ml_dtypes.bfloat16)
    return np.array(array, order="C")
