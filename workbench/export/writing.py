"""Write an export, check it, and only then let its folder appear."""

import dataclasses
import shutil
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from workbench.errors import Failure, InputError
from workbench.export.formats import adapters
from workbench.export.formats.gguf.model import write_gguf
from workbench.export.formats.gguf.modelfile import write_modelfile
from workbench.export.formats.gguf.vocabulary import CONVERT_ELSEWHERE
from workbench.export.formats.merged import write_merged
from workbench.export.hub.card import write_model_card
from workbench.export.record import (
    ADAPTERS,
    PRECISIONS,
    RECORD,
    Export,
    ExportConfig,
    exports_folder,
    for_mlx,
    is_export,
)
from workbench.export.tuned import Tuned
from workbench.export.verification.verify import verify
from workbench.machine import this_machine
from workbench.macos import is_empty, without_finder_files
from workbench.models import DEFAULT_LENGTH, context_length, length_limit, model_config
from workbench.models.rope import long_rope_threshold
from workbench.models.support import default_format, export_obstacles
from workbench.progress import OnProgress, Progress, ignore
from workbench.runs.queue.device_lock import device_is_held, holding_device
from workbench.runs.store.folder import Run
from workbench.storage import new_folder


def export(
    run: Run | str | Path,
    config: ExportConfig | None = None,
    out: str | Path | None = None,
    on_progress: OnProgress = ignore,
) -> Export:
    """Export to the new or empty folder `out`. The default is a folder of our own, where a like export is replaced."""
    config = config or ExportConfig()
    tuned = Tuned(run if isinstance(run, Run) else Run.find(run), config.checkpoint, on_progress, config.base_model)
    format, precision = _resolve(tuned, config)
    parts = [tuned.run.name, config.checkpoint, format, None if config.precision == "auto" else precision]
    folder = Path(out).expanduser().absolute() if out else exports_folder() / "-".join(filter(None, parts))
    if format != "peft" or tuned.family.path == "tuned":  # transformers renames some other models as it loads them
        tuned.require_mergeable()
    try:
        if folder.exists() and (out or not is_export(folder)) and (folder.is_file() or not is_empty(folder)):
            raise InputError(folder, "is not empty", "Choose a new or empty folder.")
        with new_folder(folder.resolve(), replace=not out) as scratch:
            base_config = _base_config(tuned, format) if format in ADAPTERS else {}
            result = Export(scratch, format, precision, tuned.base_model, base_config)
            result = dataclasses.replace(result, notices=tuple(_write(tuned, result)))
            if config.verify:
                result = dataclasses.replace(result, checks=verify(tuned, result))
            result.save()
            write_model_card(tuned, result)
            for weights in scratch.glob("*.safetensors"):  # the library lets only their owner read them
                shutil.copymode(scratch / RECORD, weights)
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise InputError(folder, f"can't be written ({error.strerror})", "Choose another folder.") from None
    except (OSError, SafetensorError) as error:
        raise Failure(f"{folder} could not be written ({error}). Check the free space on its disk.") from None
    return dataclasses.replace(result, folder=folder)


def export_in_turn(run: str | Path, config: ExportConfig, out: str | Path | None, on_progress: OnProgress) -> Export:
    """As `export`. Verification loads the model, so it waits until no run has the device."""
    found = Run.find(run)
    if config.verify and device_is_held():
        on_progress(Progress("Waiting for the job that has the device"))
    with holding_device() if config.verify else nullcontext():
        return export(found, config, out, on_progress)


def _resolve(tuned: Tuned, config: ExportConfig) -> tuple[str, str]:
    obstacles = export_obstacles(tuned.architecture, tuned.settings.method)
    format = config.format or default_format(tuned.architecture, tuned.settings.method)
    if format in ADAPTERS and not tuned.adapter:
        raise InputError("--format", obstacles[format], "Give merged or gguf.")
    if format in ADAPTERS and format in obstacles and config.verify and not tuned.needs_vision:
        usual = default_format(tuned.architecture, tuned.settings.method)
        raise InputError(
            "--format", obstacles[format], f"Use --format {usual}, or add --no-verify to export it anyway."
        )
    if config.precision not in PRECISIONS[format]:
        allowed = ", ".join(PRECISIONS[format])
        raise InputError("--precision", f"{format} is not written in {config.precision}", f"Choose from {allowed}.")
    if config.precision.startswith("mlx") and "mlx" not in this_machine().engines:
        raise InputError("--precision", f"{config.precision} needs MLX", "Install the extra `mlx`, or drop it.")
    if format == "gguf" and tuned.needs_vision:
        raise InputError("--format", "GGUF is not written for a model that takes images", CONVERT_ELSEWHERE)
    if for_mlx(format, config.precision) and tuned.needs_vision:
        where = "--format" if format == "mlx" else "--precision"
        raise InputError(where, "mlx-lm can't load a model with its images", "Export as peft, or unquantized merged.")
    if format in ADAPTERS:
        return format, "f32"
    return format, tuned.base_precision if config.precision == "auto" else config.precision


def _base_config(tuned: Tuned, format: str) -> dict[str, Any]:
    stored = model_config(tuned.base_model)
    needed, family = tuned.config, tuned.family
    if format == "mlx" and (family.mlx_misreads_config or tuned.settings.rope_scaling):
        needed = family.mlx_config() | family.mlx_overrides()
    return {key: value for key, value in needed.items() if stored.get(key) != value}


def _write(tuned: Tuned, export: Export) -> list[str]:
    """Returns what the export's user must know."""
    folder = export.folder
    if export.format == "gguf":
        write_gguf(tuned, folder, export.precision)
        # Ollama cuts a longer conversation without a word, and takes the memory for all of this at once.
        context = max(length_limit(tuned.settings), min(context_length(tuned.config) or DEFAULT_LENGTH, DEFAULT_LENGTH))
        return [
            *write_modelfile(tuned.renderer, folder, context, tuned.family.gguf_architecture),
            *_gguf_notices(tuned),
        ]
    if export.format == "merged":
        write_merged(tuned, folder, export.precision)
        code_files = without_finder_files(tuned.weights_folder.glob("*.py"))
        for code in code_files if {"auto_map", "model_file"} & tuned.config.keys() else ():
            shutil.copyfile(code, folder / code.name)
    elif export.format == "mlx":
        adapters.write_mlx(tuned, folder)
    else:
        adapters.write_peft(tuned, folder)
    if (generation := tuned.weights_folder / "generation_config.json").is_file():
        shutil.copyfile(generation, folder / generation.name)
    tuned.renderer.save(folder)
    return list(_notices(tuned, export))


def _gguf_notices(tuned: Tuned) -> Iterator[str]:
    if tuned.family.nested:
        yield "This is the language model alone, which takes no images."
    if threshold := long_rope_threshold(tuned.config):
        yield (
            f"With a context of more than {threshold:,} tokens, llama.cpp gives short prompts too the rotary positions "
            "of long ones. To get those of training for short prompts, set no more than that."
        )


def _notices(tuned: Tuned, export: Export) -> Iterator[str]:
    if (
        export.format != "peft"
        and tuned.adapter
        and (obstacle := export_obstacles(tuned.architecture, "lora").get("peft"))
    ):
        yield f"There is no peft export of this run, since {obstacle}."
    if export.format == "merged" and tuned.loses_tower:
        yield "This is the language model alone: the base model's image and audio towers are not converted from MLX."
    if export.is_for_mlx and tuned.renderer.takes_images:
        yield "mlx-lm loads only the language model, which takes no images."
    if export.base_config:
        yield "The base model needs settings that an adapter can't hold: load it as the card shows."
    if export.format in ADAPTERS and (bits := tuned.settings.bits):
        yield (
            f"The adapter was trained on {bits}-bit weights, so on the unquantized base model it answers a little "
            "differently. A merged export holds the weights of training."
        )
