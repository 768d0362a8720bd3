"""The settings of a new run, and those that a resumed run may change."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

from workbench import legacy
from workbench.config.files import read_config
from workbench.config.settings import describe, flag
from workbench.config.train import TrainConfig
from workbench.data.prepare import Prepared
from workbench.errors import DiskError, InputError
from workbench.machine import choose_engine
from workbench.models import model_folder
from workbench.models.base_weights import BaseWeights, fingerprint
from workbench.runs import queue
from workbench.runs.execution.loading import last_sound_checkpoint
from workbench.runs.execution.ranks import follower_copy, is_follower
from workbench.runs.starting_weights import set_base_model, starting_config
from workbench.runs.store import prepared_data
from workbench.runs.store.folder import Run, runs_folder
from workbench.training.data import load_data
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


@contextmanager
def new_run(config: TrainConfig, out: str | Path | None) -> Iterator[Run]:
    """A run to train within the block. Bad input or a full disk before its first step leaves nothing behind."""
    if is_follower(config):
        with follower_copy(config) as copy:
            yield copy
        return
    folder = Path(out or runs_folder()).expanduser().resolve()
    missing = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    run = Run.create(config, out)
    try:
        yield run
    except (InputError, DiskError):
        if not run.metrics():
            run.delete(keep_folder=run.path == folder)
            with suppress(OSError):  # something else has been put there meanwhile
                for path in missing:
                    path.rmdir()
        raise


@contextmanager
def changed_for_resume(run: Run, changes: Mapping[str, Any]) -> Iterator[Run]:
    """Hold a run, with new settings laid over its own. If the resumed run is refused, it gets its old ones back."""
    changes = legacy.current_keys(changes)
    if fixed := sorted(changes.keys() - set(CHANGEABLE)):
        raise InputError(
            flag(fixed[0]), "can't change within a run", "Start a new run from this one with --start-from."
        )
    if is_follower(config := _with_changes(run, changes)):
        with follower_copy(config, run) as copy:
            yield copy
        return
    with run.lock():
        queue.require_idle(run)
        before, config, steps = run.config, _with_changes(run, changes), run.metrics()[-1:]
        if config.bits and run.checkpoints() and choose_engine(config.engine) != before.engine:
            what = f"this run was quantized by {before.engine}, and the engines round weights differently"
            raise InputError("--engine", what, f"Resume it on {before.engine}.")
        if config.model != before.model:
            _move_base(run, config.model)
            before = run.config
        if changes.keys() & {"data", "val_data"}:
            _move_data(run, config)
        if changes:
            run.save_config(config)
        try:
            yield run
        except InputError:
            if changes and run.metrics()[-1:] == steps:
                run.update_config(**{name: getattr(before, name) for name in {*changes, "steps", "epochs"}})
            raise


def extend(run: Run, more_steps: int) -> None:
    """Queue the run to go on from its last checkpoint, as `workbench resume RUN --steps N` would."""
    if more_steps < 1:
        raise InputError("More steps", f"{more_steps} is too few", "Give 1 or more.")
    status = run.status()
    changes: dict[str, Any] = {"steps": status.step + more_steps}
    if status.step < (status.steps or 0):  # it ran out of patience, which would stop it again at once
        changes["patience"] = None
    with changed_for_resume(run, changes):
        queue.submit(run)


def _with_changes(run: Run, changes: Mapping[str, Any]) -> TrainConfig:
    config = run.config.replace(**changes)
    return config.replace(**{name: getattr(config.with_absolute_paths(), name) for name in changes})


def _move_base(run: Run, model: str) -> None:
    """The same weights may be given again, at their new place. A run of the first release takes the user's word."""
    folder = model_folder(model, weights=not run.config.from_scratch)
    trained_on = BaseWeights.read(run.checkpoint("last").path) if run.checkpoints() else None
    if trained_on and fingerprint(folder) != trained_on.fingerprint:
        fix = "Give the same weights at their new place, or start a new run."
        raise InputError("--model", f"{model} does not hold the weights that {run.name} was trained on", fix)
    set_base_model(run, model)


def _move_data(run: Run, config: TrainConfig) -> None:
    """Data that is given again must be the same, since the run would otherwise pass over it for what it has kept."""
    if not (run.checkpoints() and (checkpoint := last_sound_checkpoint(run))):
        return
    start = starting_config(run)
    given = load_data(config.replace(model=start.model, start_from=start.start_from))
    if given.fingerprint == checkpoint.record()["data"]:
        prepared_data.keep(run, cast(Prepared, given))  # its images may have moved with it
    elif prepared_data.kept(run, checkpoint):
        fix = "Leave it out, since the run has kept its own. For other data, start a new run with --start-from."
        raise InputError("--data", f"has changed from what {run.name} was trained on, or now reads differently", fix)
