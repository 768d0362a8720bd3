"""What a run starts from: another run's result, or its own last checkpoint under changed settings."""

import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from workbench import legacy
from workbench.config.files import read_config
from workbench.config.settings import describe, flag
from workbench.config.train import TrainConfig
from workbench.engines.adapter import is_adapter, read_adapter, read_settings
from workbench.errors import InputError
from workbench.machine import choose_engine
from workbench.macos import without_finder_files
from workbench.runs.execution.ranks import follower_copy, is_follower
from workbench.runs.store.folder import Run, runs_folder
from workbench.storage import new_folder
from workbench.training.schedule import reopened

log = logging.getLogger(__name__)

CHANGEABLE = tuple(name for name, setting in describe(TrainConfig).items() if setting.resume)


def settings_of(run: Run) -> TrainConfig:
    """For a new run. What this one left open is open again, so that it follows the settings that are changed."""
    return reopened(run.config, run.status().steps)


def settings_in(file: str | None) -> TrainConfig:
    """What `--config` gives."""
    if file and Path(file).name == "config.json":
        with suppress(InputError):
            return settings_of(Run.find(Path(file).absolute().parent))
    if not file:
        return TrainConfig()
    config, notices = read_config(file)
    for notice in notices:
        log.warning(notice)
    return config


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


def with_start_copy(run: Run, write: bool = True) -> TrainConfig:
    """The run's settings, starting from its own copy of the adapter that it was given.

    That adapter is the reference of DPO and GRPO, so it must outlast whatever happens to the run that it came from.
    """
    config, own = run.config, run.start_folder
    if not own.is_dir():
        config = resolve_start(config)
        if not (write and config.start_from and is_adapter(Path(config.start_from))):
            return config
        run.save_config(config)
        with new_folder(own) as scratch:
            for file in without_finder_files(Path(config.start_from).iterdir()):
                if file.is_file() and file.name != "state.safetensors":
                    shutil.copyfile(file, scratch / file.name)
    return config.replace(start_from=str(own))


@contextmanager
def new_run(config: TrainConfig, out: str | Path | None) -> Iterator[Run]:
    """A run to train within the block. Bad input that shows before its first step leaves nothing behind."""
    if is_follower(config):
        with follower_copy(config) as own:
            yield own
        return
    folder = Path(out or runs_folder()).expanduser().resolve()
    missing = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    run = Run.create(config, out)
    try:
        yield run
    except InputError:
        if not run.metrics():
            run.delete(keep_folder=run.path == folder)
            with suppress(OSError):  # something else has been put there meanwhile
                for path in missing:
                    path.rmdir()
        raise


@contextmanager
def changed_for_resume(run: Run, changes: Mapping[str, Any]) -> Iterator[Run]:
    """Lay new settings over a run's own. If the resumed run is refused, it gets its old ones back."""
    changes = legacy.current_keys(changes)
    for name in changes.keys() - set(CHANGEABLE):
        raise InputError(flag(name), "can't change within a run", "Start a new run from this one with --start-from.")
    config = run.config.replace(**changes)
    config = config.replace(**{name: getattr(config.with_absolute_paths(), name) for name in changes})
    if is_follower(config):
        with follower_copy(config, run) as own:
            yield own
        return
    with run.lock():
        before, steps = run.config, run.metrics()[-1:]
        if config.bits and run.checkpoints() and choose_engine(config.engine) != before.engine:
            what = f"this run was quantized by {before.engine}, and the engines round weights differently"
            raise InputError("--engine", what, f"Resume it on {before.engine}.")
        if changes:
            run.save_config(config)
    try:
        yield run
    except InputError:
        if changes and run.metrics()[-1:] == steps:
            run.save_config(before)
        raise
