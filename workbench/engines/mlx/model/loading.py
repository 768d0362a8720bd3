"""Loads a model with mlx-lm, a layer at a time, so that it computes what transformers would."""

from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map_with_path
from mlx_lm import utils

from workbench.config.engine import EngineConfig
from workbench.engines.adapter import is_router
from workbench.engines.mlx.compat import model_classes
from workbench.engines.mlx.device import is_out_of_memory
from workbench.engines.mlx.model.corrections import correct
from workbench.engines.mlx.model.foreign import mlx_quantization, readable
from workbench.engines.mlx.model.names import Named, for_mlx_lm, tower_weights
from workbench.engines.mlx.model.towers import QwenTower, SmolTower
from workbench.errors import InputError
from workbench.models import weight_files
from workbench.models.architecture import Architecture
from workbench.models.families.family import Family
from workbench.models.model_code import require_consent
from workbench.models.stored import quantization
from workbench.models.vision import VisionShape


def require_known(model: str, family: Family) -> None:
    """Refuse a model for which mlx-lm has no class. Needs no weights."""
    if not family.config.get("model_file"):
        try:
            model_classes(family.config | family.mlx_overrides())
        except (ValueError, KeyError, SystemExit):  # one of its modules exits where a package is missing
            what = f"mlx-lm knows no language model of the type {family.config.get('model_type')!r}"
            raise InputError(model, what, "Try --engine torch, or choose another model.") from None


def load_model(config: EngineConfig, folder: Path, architecture: Architecture) -> nn.Module:
    """The language model, frozen, in the run's dtype and bits. A tower is its `vision`, read when first used."""
    family = architecture.family
    try:
        model = _build(config, folder, family)
        tower = architecture.vision and _build_tower(config, folder, family, architecture.vision)
        if family.path == "tuned":
            model = model.get("language_model", model)
        if config.quantize_embeddings:
            _quantize_embeddings(model, config.bits)
        correct(model, architecture)
        model.freeze()
    except (InputError, MemoryError):
        raise
    except Exception as error:  # mlx-lm's models check no config, and fail on an odd one in any way
        if is_out_of_memory(error):
            raise
        what = f"mlx-lm can't load it ({' '.join(str(error).split())[:200]})"
        raise InputError(config.model, what, "Check that its files are whole, or try --engine torch.") from error

    dtype, may_cast = getattr(mx, config.dtype), getattr(model, "cast_predicate", None) or (lambda _: True)

    def cast(path: str, array: mx.array) -> mx.array:
        return array.astype(dtype) if mx.issubdtype(array.dtype, mx.floating) and may_cast(path) else array

    # All is still lazy: a layer's 16-bit weights are read, quantized and dropped before the next layer's.
    for part in [*model.layers, model]:
        if config.bits and part is not model:
            nn.quantize(part, class_predicate=lambda path, module: _quantization_of(path, module, config.bits))
        part.update(tree_map_with_path(cast, part.parameters()))
        mx.eval(part.parameters())
    mx.clear_cache()
    if tower:
        model.vision = tower.update(tree_map_with_path(cast, tower.parameters())).freeze()
    return model


def _build(config: EngineConfig, folder: Path, family: Family) -> nn.Module:
    settings = family.mlx_config() | family.mlx_overrides()
    if settings.get("model_file"):
        require_consent(config.model, folder)
        return utils.load_model(folder, lazy=True, model_config=settings, trust_remote_code=True)[0]
    foreign = family.config.get("quantization_config") or {}
    settings |= mlx_quantization(foreign)
    if family.mlx_refuses_rotary_scaling:  # which `correct` then supplies
        settings["rope_scaling"] = None
    model_class, arguments_class = model_classes(settings)
    if config.from_scratch:
        model = model_class(arguments_class.from_dict(settings))
        if family.path == "tuned" and family.tied and "lm_head" in (inner := model.get("language_model", model)):
            inner.sanitize({})  # where Gemma 3 learns that it is tied
        return _randomized(model, config.seed, family.text.get("initializer_range", 0.02), family)

    class Model(model_class):  # type: ignore[valid-type, misc]
        def sanitize(self, weights: Named) -> Named:
            # Some norms get one added here, which in 16 bits would lose what a float32 run should keep.
            weights = {
                name: array.astype(mx.float32) if name.endswith("norm.weight") else array
                for name, array in for_mlx_lm(readable(weights, foreign), family).items()
            }
            return super().sanitize(weights) if hasattr(model_class, "sanitize") else weights

    def classes(config: dict[str, Any]) -> tuple[type, type]:
        return Model, arguments_class

    return utils.load_model(folder, lazy=True, model_config=settings, get_model_classes=classes)[0]


def _build_tower(config: EngineConfig, folder: Path, family: Family, shape: VisionShape) -> nn.Module:
    tower = (SmolTower if shape.tiled else QwenTower)(shape)
    if config.from_scratch:
        return _randomized(tower, config.seed + 1, 0.02, family)
    weights = tower_weights({name: array for path in weight_files(folder) for name, array in mx.load(path).items()})
    if any(name.endswith(".scales") for name in weights):
        settings = quantization(family.config)
        packing = {key: settings[key] for key in ("bits", "group_size", "mode") if key in settings}
        nn.quantize(tower, class_predicate=lambda path, _: f"{path}.scales" in weights, **packing)
    return tower.load_weights(list(weights.items()))


def _randomized(model: nn.Module, seed: int, spread: float, family: Family) -> nn.Module:
    """Initialized as transformers does it: normal matrices, biases of zero, and norms that change nothing."""
    mx.random.seed(seed)
    norms_start_at_zero = family.norms_add_one and not family.mlx_shifted_norms
    weights = []
    for name, array in tree_flatten(model.parameters()):
        if array.ndim > 1:
            weights.append((name, spread * mx.random.normal(array.shape)))
        elif name.endswith(".bias") or norms_start_at_zero:
            weights.append((name, mx.zeros_like(array)))
        elif name.endswith("A_log"):
            weights.append((name, mx.log(mx.random.uniform(0, 16, array.shape))))
    return model.load_weights(weights, strict=False).eval()


def _quantize_embeddings(model: nn.Module, bits: int | None) -> None:
    """The embedding, and the head if it has weights of its own."""
    names = ("embed_tokens", "wte", "embed_in", "lm_head", "embed_out")
    nn.quantize(
        model, class_predicate=lambda path, module: path.endswith(names) and _quantization_of(path, module, bits)
    )


def _quantization_of(path: str, module: nn.Module, bits: int | None) -> dict[str, Any] | bool:
    if not hasattr(module, "to_quantized") or is_router(path) or path.endswith(("embed_q", "unembed_out")):
        return False
    return next(({"bits": bits, "group_size": size} for size in (64, 32) if module.weight.shape[-1] % size == 0), False)
