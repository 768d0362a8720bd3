"""A run's result as a whole model: its config, its tokenizer, and its weights one at a time with the adapter merged."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from workbench.config.engine import EngineConfig
from workbench.data.cache import Examples
from workbench.data.render import Renderer
from workbench.engines.adapter import MAGNITUDE, PREFIX, A, Adapter, B, read_adapter
from workbench.engines.adapter_names import layers_without_stored_weight, with_transformers_names
from workbench.errors import InputError
from workbench.export.base_weights import base_tensors, is_converted
from workbench.models import model_config, model_folder
from workbench.models.architecture import Architecture
from workbench.models.base_weights import base_of
from workbench.models.families.family import Family
from workbench.models.rope import scaled_config
from workbench.models.stored import stored_tensors
from workbench.progress import OnProgress, Progress
from workbench.runs.execution.loading import training_data
from workbench.runs.store.folder import Run

NUMBER_TYPES: dict[str, Any] = {"f32": np.float32, "bf16": ml_dtypes.bfloat16, "f16": np.float16}
_PRECISION_OF = {np.dtype(kind).name: precision for precision, kind in NUMBER_TYPES.items()}
_ALONE_IN_MLX_LM = ("qwen3_5", "qwen3_vl")


class Tuned:
    def __init__(
        self, run: Run, checkpoint: str | None, on_progress: OnProgress, base_model: str | None = None
    ) -> None:
        """`base_model` is where the adapter's base lies now, if that has moved."""
        self.run, self.settings, self.folder = run, run.config, run.result(checkpoint)
        self.step = run.checkpoint(checkpoint).step if checkpoint else None
        self.on_progress = on_progress
        self.base_model, self.saved_adapter = self.settings.model, None
        if self.settings.method != "full":
            saved = read_adapter(self.folder)
            given = base_model and self.settings.replace(model=base_model).with_absolute_paths().model
            self.base_model = base_of(self.folder, given or saved.model, on_progress)
            self.saved_adapter = Adapter(saved.settings.replace(model=self.base_model), saved.weights)
        self.renderer = Renderer.load(self.folder)

    @functools.cached_property
    def weights_folder(self) -> Path:
        return model_folder(self.base_model, on_progress=self.on_progress) if self.saved_adapter else self.folder

    @functools.cached_property
    def architecture(self) -> Architecture:
        return Architecture.from_config(self.config, stored_tensors(str(self.weights_folder)))

    @property
    def family(self) -> Family:
        return self.architecture.family

    @functools.cached_property
    def adapter(self) -> Adapter | None:
        """Under transformers' names, which a run of an earlier release may lack."""
        saved = self.saved_adapter
        if saved is None or (saved.settings.engine == "torch" and self.family.path != "tuned"):
            return saved
        return with_transformers_names(saved, self.family, self.family.layers_name)

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """The model's config as it was trained, RoPE scaling included."""
        if self.saved_adapter:
            return scaled_config(model_config(self.base_model), self.saved_adapter.settings)
        return model_config(str(self.folder))

    @property
    def base_precision(self) -> str:
        named = (part.get(key) for part in (self.config, self.family.text) for key in ("dtype", "torch_dtype"))
        return _PRECISION_OF.get(next(filter(None, named), ""), "f32")

    @property
    def quantized(self) -> bool:
        """Whether the adapter was trained against quantized weights."""
        return bool(self.settings.bits or self.config.get("quantization") or self.config.get("quantization_config"))

    @functools.cached_property
    def examples(self) -> Examples:
        """Those of training. Raises `InputError` if the data is gone."""
        return training_data(self.run, self.on_progress).train

    @functools.cached_property
    def trained_on_images(self) -> bool:
        if not self.renderer.takes_images:
            return False
        try:
            return bool(self.examples.cache.summary["images"])
        except InputError:
            return self.settings.vision != "frozen"

    @property
    def needs_vision(self) -> bool:
        """Whether the language model alone, which is all that mlx-lm loads, would not do."""
        return self.renderer.takes_images and (
            self.config["model_type"] not in _ALONE_IN_MLX_LM or self.trained_on_images
        )

    @property
    def _adapter_settings(self) -> EngineConfig | None:
        return self.adapter.settings if self.adapter else None

    @property
    def loses_tower(self) -> bool:
        """Whether a whole model is written as the language model alone, since MLX has converted its base."""
        converted = is_converted(self.family, self._adapter_settings)
        return converted and "text_config" in self.config and not self.architecture.vision

    @property
    def whole_config(self) -> dict[str, Any]:
        """The config that goes with `tensors`."""
        return self.family.text_only_config() if self.loses_tower else self.config

    def require_mergeable(self) -> None:
        """Refuse an adapter that doesn't map back onto the stored weights."""
        if self.adapter and (strays := layers_without_stored_weight(self.adapter, self.family)):
            raise self._mismatch(f"the model stores no matrix of the shape of {strays[0]}")

    def tensors(self, task: str) -> Iterator[tuple[str, np.ndarray]]:
        """The whole model as transformers reads it. Changed weights come in float32, and the others as stored."""
        layers = self.adapter.layers if self.adapter else ()
        unmerged = {self.family.weight_key(f"{layer}.weight"): layer for layer in layers}
        base = base_tensors(self.weights_folder, self.family, self._adapter_settings)
        for done, (name, weight) in enumerate(base):
            self.on_progress(Progress(task, done, max(done + 1, len(self.family.tensors))))
            layer = unmerged.pop(self.family.weight_key(name), None)
            yield name, self._merge(layer, weight) if layer else weight
        if unmerged:
            raise self._mismatch(f"the model stores no {min(unmerged.values())}")

    def _merge(self, layer: str, weight: np.ndarray) -> np.ndarray:
        assert self.adapter
        parts, name = self.adapter.weights, PREFIX + layer
        transposed = self.family.linear_weights_transposed
        weight = weight.T if transposed else weight
        merged = parts[name + B] @ (parts[name + A] * np.float32(self.adapter.scale))
        if merged.shape != weight.shape:
            raise self._mismatch(
                f"{layer} has the shape {weight.shape} in the model, and {merged.shape} in the adapter"
            )
        merged += weight
        if self.adapter.method == "dora":
            merged *= (parts[name + MAGNITUDE] / np.linalg.norm(merged, axis=1))[:, None]
        return merged.T if transposed else merged

    def _mismatch(self, what: str) -> InputError:
        fix = "Restore the model that this run was trained on."
        return InputError(self.run.name, f"the adapter does not fit {self.base_model}: {what}", fix)


def rounded(weight: np.ndarray, precision: str) -> np.ndarray:
    """The weight in one of `NUMBER_TYPES`.

    A short fine-tune moves most weights by less than half a step of bfloat16, so rounding to the nearest would give
    back the base model. Rounding up or down at random, in proportion, keeps the change on average.
    """
    if precision == "bf16" and weight.dtype == np.float32:
        seed = int(weight.view(np.uint32).sum(dtype=np.uint32))
        bits = np.random.default_rng(seed).integers(1 << 16, size=weight.shape, dtype=np.uint32)
        bits += weight.view(np.uint32)
        bits >>= 16
        return bits.astype(np.uint16).view(ml_dtypes.bfloat16)
    if precision == "f16" and max(weight.max(), -weight.min()) > np.finfo(np.float16).max:
        raise InputError("--precision", "some weights are too large for f16", "Use bf16.")
    return np.ascontiguousarray(weight, NUMBER_TYPES[precision])
