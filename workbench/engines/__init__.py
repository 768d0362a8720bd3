"""The two engines behind one protocol. `mlx/` and `torch/` are the only code that imports either framework."""

import functools
import logging
import pkgutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from workbench.config.engine import EngineConfig
from workbench.config.settings import describe
from workbench.engines.adapter import Adapter, is_adapter, new_adapter, read_adapter, read_settings
from workbench.engines.adapter_names import layers_without_stored_weight
from workbench.engines.base import BaseEngine
from workbench.engines.protocol import Engine
from workbench.errors import InputError
from workbench.machine import choose_dtype, choose_engine, this_machine
from workbench.models import length_limit, model_config, model_folder
from workbench.models.architecture import Architecture
from workbench.models.base_weights import base_of, chosen_base
from workbench.models.rope import rope_factor, scaled_config
from workbench.models.support import engine_for, require_usable
from workbench.progress import OnProgress, ignore

log = logging.getLogger(__name__)
# On a CPU with bf16, importing bitsandbytes advises trusting remote code, for a kernel that we never call.
logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(lambda record: "gemm_4bit" not in record.getMessage())

_CLASSES = {"mlx": "workbench.engines.mlx.engine:MlxEngine", "torch": "workbench.engines.torch.engine:TorchEngine"}


def load_engine(
    config: EngineConfig, *, longest: int | None = None, reserved: int = 0, on_progress: OnProgress = ignore
) -> Engine:
    """An engine ready to train on sequences of up to `longest` tokens, leaving `reserved` bytes to another model."""
    config = _resolve(config)
    start = Path(config.start_from).expanduser() if config.start_from else None
    if start and is_adapter(start):
        if config.method == "full":
            fix = "Export it with --format merged, and give that as --start-from."
            raise InputError("--start-from", "full fine-tuning can't start from an adapter", fix)
        given = read_adapter(start)
        config = config.replace(method=given.method, rank=given.rank, alpha=given.alpha, vision=given.vision)
        log.info("Starting from a %s adapter: its rank %d, alpha and layers apply.", given.method, given.rank)
        engine = _load(config)
        engine.start = _mergeable(_attach(engine, given, start), engine)
    elif config.method == "full":
        engine = _load(config, start)
        engine.attach(None)
        engine.load_reference = functools.partial(_load_frozen, config, start)
    else:
        # The adapter is useless without the weights that it sits on, so those become its base model.
        engine = _load(config.replace(model=str(start.absolute())) if start else config)
        adapter = new_adapter(engine.linear_layers(), engine.config, engine.architecture.family)
        engine.attach(_mergeable(adapter, engine))
    engine.reserved, engine.on_progress = reserved, on_progress
    engine.prepare(longest or length_limit(config), trains=True)
    return engine


def load_for_inference(source: str | Path, engine: str = "auto", dtype: str = "auto", model: str = "") -> Engine:
    """A model, or an adapter's folder on its base model (or on `model`). The reference is the untuned model."""
    folder = Path(source).expanduser()
    adapter = read_adapter(folder) if is_adapter(folder) else None
    trained = adapter.settings if adapter else read_settings(folder)
    if trained is None:
        return _load_frozen(_resolve(EngineConfig.from_dict({"model": source, "engine": engine, "dtype": dtype})))
    if not (model or trained.model):
        raise InputError(folder / "adapter_config.json", "names no base model", "Add base_model_name_or_path to it.")
    if engine == "auto" and trained.bits and trained.engine in this_machine().engines:
        engine = trained.engine
    elif trained.bits and choose_engine(engine) != trained.engine:
        log.warning("This run was trained on %s's quantized weights, which round differently.", trained.engine)
    kept: tuple[str, ...] = (
        "max_length",
        "rope_scaling",
        "rope_factor",
        "seed",
        "method",
        "rank",
        "alpha",
        "bits",
        "from_scratch",
    )
    kept += ("quantize_embeddings",)
    values = {name: getattr(trained, name) for name in kept} | {"engine": engine, "dtype": dtype}

    def on_base() -> EngineConfig:
        base = chosen_base(folder, model) if model else base_of(folder, trained.model)
        return EngineConfig.from_dict(values | {"model": base})

    if adapter is None:
        # A whole model's folder needs nothing else: its config holds the scaling.
        loaded = _load_frozen(_resolve(EngineConfig.from_dict({"model": folder, "engine": engine, "dtype": dtype})))
        loaded.load_reference = lambda: _load_frozen(_resolve(on_base()))
        return loaded
    config = on_base()
    loaded = _load(_resolve(config.replace(vision=adapter.vision)))
    _attach(loaded, adapter, folder)
    loaded.prepare(length_limit(config))
    return loaded


def load_frozen(config: EngineConfig) -> Engine:
    """A model that only scores and samples, such as a teacher."""
    return _load_frozen(_resolve(config))


def base_weights(config: EngineConfig) -> Iterator[tuple[str, np.ndarray]]:
    """The quantized weights that a run was trained against, in float32, under their names in transformers."""
    return _load(_resolve(config)).base_weights()


def converted_weights(config: EngineConfig) -> Iterator[tuple[str, np.ndarray]]:
    """Every weight of a base model that only MLX reads: dequantized, and as transformers would have saved it."""
    config, folder = _resolve(config.replace(engine="mlx")), model_folder(config.model)
    from workbench.engines.mlx.model.saving import checkpoint_weights

    return checkpoint_weights(config, folder, Architecture.of(config.model))


def require_loadable(config: EngineConfig) -> None:
    """Refuse a model that the engine would refuse, before its weights are downloaded."""
    architecture = Architecture.of(config.model)
    require_usable(config.model, architecture, config)
    engine = engine_for(config.model, architecture.family, config.engine)
    pkgutil.resolve_name(f"workbench.engines.{engine}.model.loading:require_known")(config.model, architecture.family)


def _resolve(config: EngineConfig) -> EngineConfig:
    described = model_config(config.model)
    engine = engine_for(config.model, Architecture.of(config.model).family, config.engine)
    resolved = {
        "engine": engine,
        "dtype": choose_dtype(config.dtype, engine),
        "alpha": config.alpha or 2 * config.rank,
        "max_length": length_limit(config),
        "rope_factor": rope_factor(described, config),
    }
    return EngineConfig.from_dict({name: getattr(config, name) for name in describe(EngineConfig)} | resolved)


def _load(config: EngineConfig, weights_from: Path | None = None) -> BaseEngine:
    source = str(weights_from or config.model)
    require_loadable(config.replace(model=source))
    folder, described = model_folder(source, weights=not config.from_scratch), model_config(source)
    if weights_from is None or not (earlier := read_settings(weights_from)) or not earlier.rope_scaling:
        described = scaled_config(described, config)
    return pkgutil.resolve_name(_CLASSES[config.engine])(config, folder, described)


def _load_frozen(config: EngineConfig, weights_from: Path | None = None) -> BaseEngine:
    engine = _load(config, weights_from)
    engine.prepare(length_limit(config))
    return engine


def _attach(engine: BaseEngine, given: Adapter, where: Path) -> Adapter:
    adapter = engine.fitted(given.weights)
    adapter.check_fits(engine.linear_layers(), where)
    engine.config = adapter.settings
    engine.attach(adapter)
    return adapter


def _mergeable(adapter: Adapter, engine: BaseEngine) -> Adapter:
    """Prove before the first step that the adapter maps back onto the stored weights, so that it can be exported."""
    if strays := layers_without_stored_weight(adapter, engine.architecture.family):
        what = f"its files hold no matrix for the layer {strays[0]}"
        if engine.config.engine == "mlx":
            fix = "Use --engine torch, or leave that kind of layer out with --targets."
            raise InputError(adapter.model, f"{what}, so the adapter could not be exported", fix)
        log.warning("The result can be exported only as peft: transformers renames this model, and %s.", what)
    return adapter
