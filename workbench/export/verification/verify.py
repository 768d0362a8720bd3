"""Load an export with its real consumers, and measure how much of the fine-tune is left in it."""

import gc
import importlib.util
import pkgutil
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from workbench.errors import Failure, OutOfMemory
from workbench.export.record import ADAPTERS, Check, Export
from workbench.export.tuned import Tuned
from workbench.export.verification import gguf_scores
from workbench.export.verification.reference import LEAST_TOKENS, Reference, make_reference
from workbench.machine import this_machine
from workbench.macos import without_finder_files
from workbench.progress import Progress
from workbench.public_names import without_paths

LEAST_KEPT = 0.5  # below this, the export is nearer to the base model than to the trained one
MOST_KEPT = 1.5
# How far rounding alone may move log-probabilities: so many nats, and that share of the fine-tune's change.
EXACT, FINE, COARSE = 0.01, 0.25, 1.0
_CONSUMERS = {
    "peft": ["PEFT"],
    "mlx": ["mlx-lm"],
    "merged": ["transformers", "mlx-lm"],
    "gguf": ["llama.cpp", "Ollama"],
}
_PROGRAMS = {"llama.cpp": "llama-server", "Ollama": "ollama"}
_LIBRARIES = {"PEFT": "peft", "transformers": "torch", "mlx-lm": "mlx_lm"}


def verify(tuned: Tuned, export: Export) -> tuple[Check, ...]:
    """One check for each consumer of the format. Raises `Failure` if the first one that is installed finds fault.

    A fault that only a later consumer finds lies with that consumer, and is reported in its check.
    """
    checks: list[Check] = []
    reference = None
    for consumer in _consumers(tuned, export):
        if obstacle := _obstacle(consumer, tuned, export):
            checks.append(Check(consumer, False, obstacle))
            continue
        try:
            # Float32 keeps the arithmetic's own noise out of the comparison, where there is room for it.
            reference = reference or make_reference(tuned, "float32" if _is_roomy(tuned) else tuned.settings.dtype)
            if not _is_roomy(tuned):
                gc.collect()  # the model before must be gone
            tuned.on_progress(Progress(f"Loading the export with {consumer}"))
            checks.append(_check(consumer, tuned, export, reference))
        except OutOfMemory:
            checks.append(Check(consumer, False, "the model does not fit in memory just now"))
        except Failure as fault:
            if not any(check.tokens for check in checks):
                fix = "Try another --format or a finer --precision, or add --no-verify to export all the same."
                raise Failure(f"Nothing was exported, since in {consumer} {fault}. {fix}") from None
            checks.append(Check(consumer, False, str(fault)))
    return tuple(checks)


def judge(consumer: str, exported: np.ndarray, trained: np.ndarray, base: np.ndarray, rounding: float) -> Check:
    """Fit exported − base = kept · (trained − base). What that leaves over is noise, which makes `kept` uncertain."""
    told = ~np.isnan(exported)
    if told.sum() < LEAST_TOKENS:
        return Check(consumer, False, "it told too few probabilities")
    change, shown = (trained - base)[told].astype(float), (exported - base)[told].astype(float)
    size = float(change @ change)
    kept = float(shown @ change) / size if size else 1.0
    noise, error, tokens = _rms(shown - kept * change), _rms(shown - change), len(change)
    doubt = 2 * noise / size**0.5 if size else np.inf
    if kept + doubt < LEAST_KEPT:
        raise Failure(f"the fine-tune is lost, with {max(kept, 0):.0%} of it kept")
    if not noise <= rounding * (1 + _rms(change)) or kept - doubt > MOST_KEPT:
        raise Failure(f"it is {error:.2g} nats away from the trained model")
    if kept - doubt < LEAST_KEPT:
        note = f"rounding hides how much of this slight fine-tune is kept: {kept:.0%} ± {doubt:.0%}"
        return Check(consumer, False, note if size else "the run did not change the model", None, error, tokens)
    return Check(consumer, True, "", kept, error, tokens)


def _consumers(tuned: Tuned, export: Export) -> list[str]:
    if export.is_for_mlx:
        return ["mlx-lm"]
    return [consumer for consumer in _CONSUMERS[export.format] if consumer != "mlx-lm" or not tuned.needs_vision]


def _check(consumer: str, tuned: Tuned, export: Export, reference: Reference) -> Check:
    same_template = True
    if consumer in _PROGRAMS:
        run = gguf_scores.with_ollama if consumer == "Ollama" else gguf_scores.with_llama_cpp
        scores, same_template = run(export.folder, tuned.renderer, reference.rows, tuned.on_progress)
    else:
        scores = _library_scores(consumer, tuned, export, reference)
    check = judge(consumer, scores, reference.trained, reference.base, _rounding(tuned, export, reference.dtype))
    if same_template:
        return check
    return replace(check, verified=False, note="it writes a chat otherwise than training did")


def _rounding(tuned: Tuned, export: Export, dtype: str) -> float:
    # An adapter from quantized training lands on a base model that is rounded otherwise, or not at all.
    other_base = export.format in ADAPTERS and tuned.quantized
    if other_base or export.precision not in ("f32", "bf16", "f16", "q8_0", "mlx-8bit"):
        return COARSE
    in_float32 = export.precision == "f32" and dtype == "float32" and export.format != "gguf" and not tuned.quantized
    return EXACT if in_float32 else FINE


def _obstacle(consumer: str, tuned: Tuned, export: Export) -> str | None:
    if consumer in _PROGRAMS and not shutil.which(_PROGRAMS[consumer]):
        return f"{_PROGRAMS[consumer]} is not installed"
    if consumer in _LIBRARIES and not importlib.util.find_spec(_LIBRARIES[consumer]):
        return f"{_LIBRARIES[consumer]} is not installed"
    if consumer in _LIBRARIES and _needs_own_code(tuned.config):
        return "the model needs its own Python code"
    if _weight_bytes(tuned.weights_folder if export.format in ADAPTERS else export.folder) > this_machine().memory:
        return "the model does not fit in this machine's memory"
    return None


def _library_scores(consumer: str, tuned: Tuned, export: Export, reference: Reference) -> np.ndarray:
    module = "with_mlx" if consumer == "mlx-lm" else "with_transformers"
    base = tuned.weights_folder if export.format in ADAPTERS else None
    score = pkgutil.resolve_name(f"workbench.engines.consumers.{module}:score")
    try:
        scores = score(export.folder, base, export.base_config, reference.dtype, reference.rows)
    except Exception as error:  # a library may refuse a model in any way
        if isinstance(error, MemoryError) or "out of memory" in str(error).lower():
            raise OutOfMemory from None
        cause = without_paths(" ".join(str(error).split()))[:300]
        raise Failure(f"it does not load ({type(error).__name__}: {cause})") from None
    return np.nan_to_num(scores, nan=-1e4)  # a broken model, which must not pass for an untold probability


def _needs_own_code(config: dict[str, Any]) -> bool:
    if "auto_map" not in config:
        return "model_file" in config
    from transformers import CONFIG_MAPPING

    return config["model_type"] not in CONFIG_MAPPING


def _is_roomy(tuned: Tuned) -> bool:
    return not tuned.quantized and 8 * _weight_bytes(tuned.weights_folder) < this_machine().memory


def _weight_bytes(folder: Path) -> int:
    files = without_finder_files(folder.iterdir())
    return sum(file.stat().st_size for file in files if file.suffix in (".safetensors", ".gguf"))


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))
