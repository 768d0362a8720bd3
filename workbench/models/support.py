"""What a model will get here, known before its weights are downloaded: an engine, a speed and some exports."""

import importlib.util
import shutil
from dataclasses import dataclass
from pathlib import Path

from workbench.config.engine import EngineConfig
from workbench.errors import InputError
from workbench.machine import choose_engine, this_machine
from workbench.models import model_folder, weight_files
from workbench.models.architecture import Architecture
from workbench.models.families.family import Family, TrainingPath
from workbench.models.families.general import General
from workbench.models.rope import long_rope_threshold
from workbench.models.stored import is_language, quantization
from workbench.models.suggested import four_bit_copy

GGUF_CONVERTER = "convert_hf_to_gguf.py"  # llama.cpp's, for the families that have no layout here
WRITERS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")  # endings of transformers' classes that write text
# The engines that train on a checkpoint, by its `quant_method`.
_READERS: dict[str, tuple[str, ...]] = {
    "bitsandbytes": ("torch",),
    "fp8": ("torch", "mlx"),
    "mxfp4": ("torch", "mlx"),
    **dict.fromkeys(("awq", "gptq", "compressed-tensors", "mxfp8", "modelopt", "bitnet"), ("mlx",)),
}
_SPEEDS: dict[TrainingPath, str] = {
    "tuned": "This model trains on the tuned fast path.",
    "general": "This model trains packed, through its library's own layers: slower than on the tuned path.",
    "plain": "This run takes one example at a time, which is many times slower than the fast path.",
}


@dataclass(frozen=True)
class Outlook:
    """What a run will get, unless the check at load finds its fast path at fault."""

    path: TrainingPath
    exports: tuple[str, ...]  # formats
    ready_copy: str | None  # the same model in 4 bits, where the run would download 16 bits to quantize them

    @property
    def speed(self) -> str:
        return _SPEEDS[self.path]

    def __str__(self) -> str:
        return f"{self.speed} It exports as {', '.join(self.exports)}."


def outlook(config: EngineConfig) -> Outlook:
    """Raises `InputError` for a model that can't be trained with these settings."""
    architecture = Architecture.of(config.model)
    require_usable(config.model, architecture, config)
    engine = engine_for(config.model, architecture.family, config.engine)
    obstacles = export_obstacles(architecture, config.method)
    if engine == "torch" and isinstance(architecture.family, General) and not _mlx_lm_may_know(architecture.family):
        obstacles["mlx"] = "mlx-lm doesn't know this model"
    exports = tuple(format for format in ("peft", "mlx", "merged", "gguf") if format not in obstacles)
    path = "plain" if config.packing == "off" else architecture.family.path
    to_quantize = config.bits == 4 and engine == "mlx" and not weight_files(model_folder(config.model, weights=False))
    return Outlook(path, exports, four_bit_copy(config.model) if to_quantize else None)


def why_nothing_is_shared(model: str, longest: int) -> str | None:
    """Why this model would compute every token of sequences up to this length, even where they share a prefix."""
    family = Architecture.of(model).family
    if family.path == "plain":
        return "this model trains one example at a time"
    if longest > (long_rope_threshold(family.config) or longest):
        return "this model gives a prefix other rotary positions in long sequences than in short ones"
    return None


def require_usable(model: str, architecture: Architecture, config: EngineConfig) -> None:
    """Refuse what no engine could load with these settings."""
    family, bits = architecture.family, architecture.bits
    classes = family.config.get("architectures") or ()
    is_other_kind = classes and not any(str(name).endswith(WRITERS) for name in classes) and not config.from_scratch
    has_own_code = "auto_map" in family.config or "model_file" in family.config
    if isinstance(family, General) and (
        family.config.get("is_encoder_decoder") or (is_other_kind and not has_own_code)
    ):
        what = f"is not a causal language model, but a {classes[0] if classes else family.model_type}"
        raise InputError(model, what, "Choose a model that continues text, such as a chat model.")
    if config.vision != "frozen" and not architecture.vision:
        raise InputError("--vision", f"{model} has no vision tower that can be trained here", "Drop it.")
    if bits and (config.method == "full" or config.bits not in (None, bits)):
        fix = "Drop --bits and use --method lora, or choose the model's unquantized version."
        raise InputError(model, f"is already quantized to {bits} bits", fix)
    if config.bits and not bits and quantization(family.config):  # FP8, for one
        raise InputError(model, "is already quantized", "Drop --bits, or choose the model's unquantized version.")


def engine_for(model: str, family: Family, wanted: str) -> str:
    """The engine that reads this checkpoint. `wanted` is the setting, which may be "auto"."""
    settings = quantization(family.config)
    readers: tuple[str, ...]
    if is_for_mlx_only(family):
        readers, what = ("mlx",), "is quantized for MLX" if settings else "is stored in MLX's layout"
    elif settings:
        method = settings.get("quant_method", "bitsandbytes")
        readers, what = _READERS.get(method, ()), f"is quantized with {method}"
    else:
        return choose_engine(wanted)
    if not readers:
        raise InputError(model, f"{what}, which neither engine trains on", "Choose the original model, with --bits 4.")
    if len(readers) > 1:
        return choose_engine(wanted)
    if readers[0] not in this_machine().engines:
        fix = f"Install the extra `{readers[0]}`, or choose the original model."
        raise InputError(model, f"{what}, which only the engine {readers[0]} reads, and that is not installed", fix)
    if wanted not in ("auto", readers[0]):
        raise InputError(model, what, f"Use --engine {readers[0]}, or the original model.")
    return readers[0]


def is_for_mlx_only(family: Family) -> bool:
    """Whether MLX has quantized the checkpoint, or arranged it as transformers doesn't."""
    if "quantization" in family.config or _has_mlx_nesting(family):
        return True
    split = tuple(f".{part}.weight" for parts in family.mlx_split.values() for part in parts)

    def is_rearranged(name: str) -> bool:
        if name.endswith(("conv1d.weight", "conv.weight")):
            return family.tensors[name].shape[-1] == 1  # transformers has the kernel's axis last
        return name.endswith(split) or any(word in name for word in (".switch_mlp.", ".switch_glu.", ".embed_q."))

    return any(map(is_rearranged, filter(is_language, family.tensors)))


def export_obstacles(architecture: Architecture, method: str) -> dict[str, str]:
    """Why a run on this model can't be exported in a format, for each such format."""
    family, obstacles = architecture.family, {}
    quantized_by = quantization(family.config).get("quant_method")
    if is_for_mlx_only(family):
        obstacles["peft"] = "PEFT can't load this base model, which is stored for MLX"
    elif _READERS.get(str(quantized_by)) == ("mlx",):
        obstacles["peft"] = f"PEFT can't load this base model without further packages for {quantized_by}"
    if quantized_by == "bitsandbytes":
        obstacles["mlx"] = "mlx-lm can't load this base model, which bitsandbytes has quantized"
    elif quantized_by in ("gptq", "fp8"):
        obstacles["mlx"] = f"mlx-lm misreads this base model's {quantized_by} weights"
    if architecture.vision and architecture.vision.tiled:
        obstacles["mlx"] = "mlx-lm can't load a model with its images"
        obstacles["gguf"] = "GGUF is not written for a model with its images"
    if method == "full":
        obstacles |= dict.fromkeys(("peft", "mlx"), "full fine-tuning leaves no adapter")
    if not (family.has_gguf_layout or shutil.which(GGUF_CONVERTER)):
        obstacles["gguf"] = "llama.cpp's converter is not installed"
    return obstacles


def default_format(architecture: Architecture, method: str) -> str:
    """The first of peft, mlx and merged that a run on this model can be exported in."""
    obstacles = export_obstacles(architecture, method)
    return next(format for format in ("peft", "mlx", "merged") if format not in obstacles)


def usual_format(config: EngineConfig) -> str:
    """`default_format` for a run's settings. If its base model is gone, the export itself says so."""
    try:
        return default_format(Architecture.of(config.model), config.method)
    except InputError:
        return "merged" if config.method == "full" else "peft"


def _mlx_lm_may_know(family: Family) -> bool:
    """Whether it has a module of the model's name, or is not installed. Importing it would load MLX into the page."""
    found = importlib.util.find_spec("mlx_lm")
    if not (found and found.origin):
        return True
    return (Path(found.origin).parent / "models" / f"{family.config.get('model_type')}.py").is_file()


def _has_mlx_nesting(family: Family) -> bool:
    """transformers knows the names `language_model.model.*` only of those types that it once saved so itself."""
    if not any(name.startswith("language_model.model.") for name in family.tensors) or isinstance(family, General):
        return False
    return family.config.get("model_type") not in ("gemma3", "mistral3", "llava") or not family.config.get(
        "vision_config"
    )
