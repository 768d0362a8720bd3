"""Loads a model with mlx-lm, a layer at a time, so that it computes what transformers would."""

from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map_with_path
from mlx_lm import utils

from workbench.config.engine import EngineConfig
from workbench.engines.adapter import ROUTERS
from workbench.engines.mlx import compat
from workbench.engines.mlx.device import is_out_of_memory
from workbench.engines.mlx.model.corrections import correct
from workbench.engines.mlx.model.names import Named, for_sanitize
from workbench.engines.mlx.model.towers import QwenTower, SmolTower
from workbench.engines.mlx.model.translation import mlx_lm_config
from workbench.errors import InputError
from workbench.models import text_config
from workbench.models.architecture import Architecture
from workbench.models.model_code import require_consent
from workbench.models.vision import VisionShape


def load_model(config: EngineConfig, folder: Path, model_config: dict[str, Any]) -> nn.Module:
    """The language model, frozen, in the run's dtype and bits. A tower is its `vision`, read when first used."""
    architecture, translated = Architecture.from_config(model_config), mlx_lm_config(model_config)
    try:
        model = _build(config, folder, translated, architecture)
        tower = architecture.vision and _build_tower(config, folder, translated, architecture, architecture.vision)
    except (ValueError, TypeError, KeyError, RuntimeError, OSError) as error:
        if is_out_of_memory(error):
            raise
        what = f"mlx-lm can't load it ({' '.join(str(error).split())[:200]})"
        raise InputError(config.model, what, "Check that its files are whole, or try --engine torch.") from error
    if architecture.has_fast_path:
        model = model.get("language_model", model)
        correct(model, text_config(translated), architecture)

    dtype, may_cast = getattr(mx, config.dtype), getattr(model, "cast_predicate", None) or (lambda _: True)

    def cast(path: str, array: mx.array) -> mx.array:
        return array.astype(dtype) if mx.issubdtype(array.dtype, mx.floating) and may_cast(path) else array

    # All is still lazy: a layer's 16-bit weights are read, quantized and dropped before the next layer's.
    for part in [*model.layers, model]:
        if config.bits and part is not model:
            nn.quantize(part, class_predicate=lambda path, module: _packing(path, module, config.bits))
        part.update(tree_map_with_path(cast, part.parameters()))
        mx.eval(part.parameters())
    mx.clear_cache()
    if tower:
        model.vision = tower.update(tree_map_with_path(cast, tower.parameters()))
    model.freeze()
    return model


def from_transformers(model: nn.Module, arrays: Named, architecture: Architecture, are_weights: bool) -> Named:
    """The reverse of `names.to_transformers`."""
    arrays, family = for_sanitize(arrays, architecture), architecture.family
    arrays = {name.replace(architecture.prefix, "model."): array for name, array in arrays.items()}
    if not hasattr(model, "sanitize") or family == "gemma3":  # Gemma's only drops the head, and can't twice
        return arrays
    unshifted = {name: array for name, array in arrays.items() if family == "qwen3_5" and array.ndim == 1}
    return model.sanitize(dict(arrays)) | ({} if are_weights else unshifted)


def _build(config: EngineConfig, folder: Path, translated: dict[str, Any], architecture: Architecture) -> nn.Module:
    if translated.get("model_file"):
        require_consent(config.model, folder)
        return utils.load_model(folder, lazy=True, model_config=translated, trust_remote_code=True)[0]
    changes: dict[str, Any] = {}
    if architecture.family == "phi3":  # mlx-lm's Phi-3 refuses most scalings, which `correct` then supplies
        changes["rope_scaling"] = None
    if translated.get("model_type") == "gemma3":  # where mlx-lm looks for it
        changes["vocab_size"] = architecture.vocabulary
    if translated.get("model_type") == "qwen3_5_text":
        changes["model_type"] = "qwen3_5"
    if architecture.vision and architecture.vision.tiled:  # mlx-lm knows SmolVLM only as the Llama inside it
        changes = text_config(translated)
    model_class, arguments_class = compat.model_classes(translated | changes)
    if config.from_scratch:
        model = model_class(arguments_class.from_dict(translated | changes))
        return _randomised(model, config.seed, text_config(translated).get("initializer_range", 0.02), architecture)

    class Model(model_class):  # type: ignore[valid-type, misc]
        def sanitize(self, weights: Named) -> Named:
            # Some norms get one added here, which in 16 bits would lose what a float32 run should keep.
            weights = {
                name: array.astype(mx.float32) if name.endswith("norm.weight") else array
                for name, array in for_sanitize(weights, architecture).items()
                if not name.startswith("vision.")
                and not (architecture.has_fast_path and architecture.tied and name.endswith("lm_head.weight"))
            }
            return super().sanitize(weights) if hasattr(model_class, "sanitize") else weights

    def classes(config: dict[str, Any]) -> tuple[type, type]:
        return Model, arguments_class

    return utils.load_model(folder, lazy=True, model_config=translated | changes, get_model_classes=classes)[0]


def _build_tower(
    config: EngineConfig, folder: Path, described: dict[str, Any], architecture: Architecture, shape: VisionShape
) -> nn.Module:
    tower = (SmolTower if shape.tiled else QwenTower)(shape)
    if config.from_scratch:
        return _randomised(tower, config.seed + 1, 0.02, architecture)
    stored = {name: array for path in folder.glob("model*.safetensors") for name, array in mx.load(path).items()}
    weights = {
        name.removeprefix("vision."): array.moveaxis(-1, 1) if array.ndim > 3 and array.shape[1] != 3 else array
        for name, array in for_sanitize(stored, architecture).items()  # mlx-vlm stores patches with their colours last
        if name.startswith("vision.")
    }
    if any(name.endswith(".scales") for name in weights):
        packing = {
            key: value for key, value in described["quantization"].items() if key in ("bits", "group_size", "mode")
        }
        nn.quantize(tower, class_predicate=lambda path, _: f"{path}.scales" in weights, **packing)
    return tower.load_weights(list(weights.items()))


def _randomised(model: nn.Module, seed: int, spread: float, architecture: Architecture) -> nn.Module:
    """Drawn as transformers draws them: normal matrices, biases of zero, and norms that change nothing."""
    mx.random.seed(seed)
    language_model, drawn = model.get("language_model", model), []
    if architecture.family == "gemma3" and architecture.tied:
        language_model.sanitize({})  # drops the head
    for name, array in tree_flatten(model.parameters()):
        if array.ndim > 1:
            drawn.append((name, spread * mx.random.normal(array.shape)))
        elif name.endswith(".bias") or architecture.family == "gemma3":
            drawn.append((name, mx.zeros_like(array)))
        elif name.endswith("A_log"):
            drawn.append((name, mx.log(mx.random.uniform(0, 16, array.shape))))
    return model.load_weights(drawn, strict=False).eval()


def _packing(path: str, module: nn.Module, bits: int | None) -> dict[str, Any] | bool:
    if not hasattr(module, "to_quantized") or path.rpartition(".")[2] in (*ROUTERS, "embed_q", "unembed_out"):
        return False
    return next(({"bits": bits, "group_size": size} for size in (64, 32) if module.weight.shape[-1] % size == 0), False)
