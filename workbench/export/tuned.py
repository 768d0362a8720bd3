"""A run's result as a whole model: its config, its tokenizer, and its weights one at a time with the adapter merged."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import safe_open

from workbench import engines
from workbench.data.cache import Examples
from workbench.data.prepare import prepare
from workbench.data.render import Renderer
from workbench.engines.adapter import MAGNITUDE, PREFIX, A, B, read_adapter
from workbench.errors import InputError
from workbench.models import model_config, model_folder
from workbench.models.rope import scaled_config
from workbench.progress import OnProgress, Progress
from workbench.runs.store.folder import Run

NUMBER_TYPES: dict[str, Any] = {"f32": np.float32, "bf16": ml_dtypes.bfloat16, "f16": np.float16}
_PRECISION_OF = {np.dtype(kind).name: precision for precision, kind in NUMBER_TYPES.items()}
_ALONE_IN_MLX_LM = ("qwen3_5", "qwen3_vl")
_OTHER_TOWER = re.compile(r"vision|visual|audio|mtp\.")
_ONE_EXPERT = re.compile(r"\.experts\.\d+\.(?:(down)|gate|up)_proj\.weight$")
# A weight, and what MLX and bitsandbytes store beside a quantized one.
_WEIGHT_PART = re.compile(r"\.(weight(\..+)?|scales|biases|SCB|weight_format)$")


class Tuned:
    def __init__(self, run: Run, checkpoint: str | None, on_progress: OnProgress) -> None:
        self.run, self.settings, self.folder = run, run.config, run.result(checkpoint)
        self.step = run.checkpoint(checkpoint).step if checkpoint else None
        self.on_progress = on_progress
        self.adapter = None if self.settings.method == "full" else read_adapter(self.folder)
        self.base_model = self.adapter.model if self.adapter else self.settings.model
        self.renderer = Renderer.load(self.folder)

    @functools.cached_property
    def weights_folder(self) -> Path:
        return model_folder(self.base_model, on_progress=self.on_progress) if self.adapter else self.folder

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """The model's config as it was trained, RoPE scaling included."""
        if self.adapter:
            return scaled_config(model_config(self.base_model), self.adapter.settings)
        return model_config(str(self.folder))

    @property
    def base_precision(self) -> str:
        return _PRECISION_OF.get(self.config.get("dtype") or self.config.get("torch_dtype") or "", "f32")

    @property
    def quantized(self) -> bool:
        """Whether the adapter was trained against quantized weights."""
        return bool(self.settings.bits or self.config.get("quantization") or self.config.get("quantization_config"))

    @functools.cached_property
    def examples(self) -> Examples:
        """Those of training. Raises `InputError` if the data is gone."""
        return prepare(self.settings, self.on_progress, self.renderer).train

    @functools.cached_property
    def trained_on_images(self) -> bool:
        if not self.renderer.sees:
            return False
        try:
            return bool(self.examples.cache.summary["images"])
        except InputError:
            return self.settings.vision != "frozen"

    @property
    def needs_vision(self) -> bool:
        """Whether the language model alone, which is all that mlx-lm loads, would not do."""
        return self.renderer.sees and (self.config["model_type"] not in _ALONE_IN_MLX_LM or self.trained_on_images)

    @functools.cached_property
    def stored(self) -> dict[str, Path]:
        """The file of each tensor."""
        files: dict[str, Path] = {}
        for path in sorted(self.weights_folder.glob("model*.safetensors")):
            with safe_open(path, "np") as file:
                files |= dict.fromkeys(file.keys(), path)
        return files

    def adapted_tensors(self) -> dict[str, str]:
        """The adapted layer of each stored weight that has one. A layer that the model lacks is an error."""
        return {self._stored_name(f"{layer}.weight"): layer for layer in (self.adapter.layers if self.adapter else ())}

    def tensors(self, task: str) -> Iterator[tuple[str, np.ndarray]]:
        """Changed weights come in float32, and the others as they are stored."""
        adapted = self.adapted_tensors()
        for done, (name, weight) in enumerate(self._base_tensors()):
            self.on_progress(Progress(task, done, len(self.stored)))
            yield name, self._merge(adapted[name], weight) if name in adapted else weight

    def _stored_name(self, name: str) -> str:
        """A checkpoint may nest the language model more or less deeply than the class that was trained."""
        if name in self.stored:
            return name
        tail = "." + name.removeprefix("model.").removeprefix("transformer.")
        found = [one for one in self.stored if f".{one}".endswith(tail) and not _OTHER_TOWER.search(one)]
        if len(found) != 1:
            raise self._mismatch(f"the model stores no {name}")
        return found[0]

    def _base_tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        """The adapter has learnt to make up for the engine's rounding, so it belongs on the rounded weights."""
        replaced = set()
        if self.adapter and self.quantized:
            for name, weight in engines.base_weights(self.adapter.settings):
                # Engines give experts one by one, the usual form in files. Some checkpoints stack them.
                stack = _ONE_EXPERT.sub(lambda found: f".experts.{found[1] or 'gate_up'}_proj", name)
                if stack != name and stack in self.stored:
                    replaced.add(stack)
                else:
                    name = self._stored_name(name)
                    replaced.add(name.removesuffix(".weight"))
                yield name, weight
        for name, path in self.stored.items():
            if _WEIGHT_PART.sub("", name) not in replaced:
                with safe_open(path, "np", backend="pread") as file:  # a mapped file would count as memory in use
                    yield name, file.get_tensor(name)

    def _merge(self, layer: str, weight: np.ndarray) -> np.ndarray:
        assert self.adapter
        parts, name = self.adapter.weights, PREFIX + layer
        transposed = self.config["model_type"] == "gpt2"  # its layers store in × out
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
