"""The weights that a run starts from, and how it keeps them whatever happens to the run that they came from."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from workbench.checksums import changed_files, write_checksums
from workbench.config.train import TrainConfig
from workbench.engines.adapter import SETTINGS_FILE, is_adapter, read_adapter, read_settings
from workbench.errors import DiskError, InputError
from workbench.macos import without_finder_files
from workbench.models.base_weights import base_of, fingerprint
from workbench.progress import OnProgress, ignore
from workbench.runs.store.checkpoints import FOR_RESUMING
from workbench.runs.store.folder import Run, all_runs, is_run
from workbench.storage import link_files, new_folder, read_json_object, write_text

_NAMING_THE_BASE = {SETTINGS_FILE: "model", "adapter_config.json": "base_model_name_or_path"}  # file → key


def resolve_start(config: TrainConfig) -> TrainConfig:
    """With `start_from` as a folder of weights. The model and its RoPE scaling default to those that they fit."""
    if not config.start_from:
        return config
    folder = Path(config.start_from).expanduser()
    if not (is_adapter(folder) or without_finder_files(folder.glob("*.safetensors"))):
        folder = Run.find(config.start_from).result()
    if not is_adapter(folder) and config.method != "full":  # a whole model becomes the new adapter's base
        return config.replace(model=str(folder.absolute()), start_from=None)
    earlier = read_settings(folder) or (read_adapter(folder).settings if is_adapter(folder) else None)
    inherited: dict[str, Any] = {"model": config.model or (earlier.model if earlier else str(folder))}
    if earlier and is_adapter(folder) and not config.rope_scaling:
        inherited |= {"rope_scaling": earlier.rope_scaling, "rope_factor": earlier.rope_factor}
    return config.replace(start_from=str(folder.absolute()), **inherited)


def starting_config(run: Run, on_progress: OnProgress = ignore) -> TrainConfig:
    """The settings to load the run with. They name its starting weights where `keep_start` has put them."""
    config = _resolved(run)
    if run.start_folder.is_dir():
        config = config.replace(start_from=str(run.start_folder))
    if config.start_from and is_adapter(start := Path(config.start_from)) and not run.checkpoints():
        earlier = read_settings(start)
        if earlier and earlier.model == config.model:
            config = config.replace(model=base_of(start, config.model, on_progress))
    return config


def keep_start(run: Run) -> None:
    """Make the run independent of the one that it starts from, which may be resumed and then has other weights.

    An adapter is copied into the run. A whole model is too large for that: the run that made it keeps that version.
    """
    if run.start_folder.is_dir() and changed_files(run.start_folder):
        shutil.rmtree(run.start_folder)  # it is copied again, and the checkpoint tells whether it is still the same
    config = _resolved(run)
    if not run.start_folder.is_dir() and config.start_from:
        if is_adapter(Path(config.start_from)):
            _copy_adapter(Path(config.start_from), run.start_folder)
        else:
            config = config.replace(start_from=_kept_version(config.start_from))
    model = _kept_version(config.model)
    if model != config.model:
        set_base_model(run, model)
    if (config := config.replace(model=model)) != run.config:
        run.save_config(config)


def keep_versions_in_use(run: Run) -> None:
    """Before a whole model is trained on: runs of the first release that began from it still name it directly."""
    if run.config.method != "full" or not run.checkpoints():
        return
    for other in all_runs():
        with suppress(InputError):  # one that is damaged, or in use and so has done this itself
            if other.path != run.path and other.checkpoints():
                config = _resolved(other)
                if run.path in map(_run_that_replaces, filter(None, (config.model, config.start_from))):
                    with other.lock():
                        keep_start(other)


def set_base_model(run: Run, model: str) -> None:
    """Name another place of the same base weights in all that the run has saved."""
    for folder in (run.result_folder, *(checkpoint.path for checkpoint in run.checkpoints())):
        for name, key in _NAMING_THE_BASE.items():
            with suppress(InputError):  # a whole model has no adapter's config, and a damaged file stays as it is
                write_text(folder / name, json.dumps(read_json_object(folder / name) | {key: model}, indent=2) + "\n")
                write_checksums(folder, only=[name])
    run.update_config(model=model)


def _resolved(run: Run) -> TrainConfig:
    config = run.config
    if run.start_folder.is_dir():
        return config
    if config.method != "full" and config.start_from and (last := run.checkpoints()[-1:]):
        trained = read_settings(last[0].path)
        if trained and not trained.start_from:  # it began from a whole model, which `model` has named since
            return config.replace(start_from=None)
    return resolve_start(config)


def _copy_adapter(adapter: Path, copy: Path) -> None:
    with new_folder(copy) as scratch:
        for file in without_finder_files(adapter.iterdir()):
            if file.is_file() and file.name not in FOR_RESUMING:
                shutil.copyfile(file, scratch / file.name)
        write_checksums(scratch)


def _run_that_replaces(model: str) -> Path | None:
    """The folder of the run whose result or checkpoint this is."""
    folder = Path(model).resolve()
    owner = folder.parent.parent if folder.parent.name == "checkpoints" else folder.parent
    is_result = folder.name == "model" or folder.parent.name == "checkpoints"
    return owner if is_result and folder.is_dir() and is_run(owner) else None


def _kept_version(model: str) -> str:
    """For a run's whole model, a folder in that run which stays as it is. Until that run goes on, it takes no space."""
    if not (owner := _run_that_replaces(model)):
        return model
    version = owner / "versions" / f"model-{fingerprint(Path(model))[:8]}"
    with suppress(DiskError):  # a run on a read-only disk can't go on either
        if not version.is_dir():
            with new_folder(version) as scratch:
                link_files(Path(model), scratch, leaving_out=FOR_RESUMING)
        return str(version)
    return model
