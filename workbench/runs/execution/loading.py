"""From a run's folder to a trainer: a new one, or one that stands at the last sound checkpoint."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from workbench.config.train import TrainConfig
from workbench.data.prepare import Prepared
from workbench.errors import Damaged, InputError
from workbench.models import model_folder
from workbench.models.base_weights import BaseWeights, base_of, fingerprint
from workbench.progress import OnProgress, Progress, ignore
from workbench.runs.execution.ranks import check_agreement
from workbench.runs.preflight.fit_check import check_disk
from workbench.runs.starting_weights import starting_config
from workbench.runs.store import prepared_data
from workbench.runs.store.checkpoints import Checkpoint
from workbench.runs.store.folder import Run
from workbench.training.data import TrainingData, check_data, load_data
from workbench.training.loop import Trainer, make_objective
from workbench.training.objectives.base import Objective
from workbench.training.schedule import resolve, total_steps

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedRun:
    trainer: Trainer
    data: TrainingData
    base: BaseWeights | None  # None where training began from other weights than the model's
    record: dict[str, Any]  # what each checkpoint notes, so that a resume can tell that it is the same run


def load_run(
    run: Run,
    data: TrainingData | None,
    objective: Objective | None,
    preparing: OnProgress = ignore,
    loading: OnProgress = ignore,
) -> LoadedRun:
    """Writes nothing to the run. Whatever can be refused is refused before the long wait for the model."""
    preparing(Progress("Preparing the data"))
    checkpoint = last_sound_checkpoint(run)
    config = starting_config(run, preparing)
    if checkpoint:
        config = config.replace(model=base_of(checkpoint.path, config.model, preparing))
    model_folder(config.model, weights=False, on_progress=preparing)
    check_disk(config, run.path)
    data = data or _data_for(run, config, checkpoint, preparing)
    objective = objective or make_objective(resolve(config, len(data.train)), data)
    record = {
        "data": data.fingerprint,
        prepared_data.KEEPS_DATA: True,
        "objective": type(objective).__name__,
        "start": config.start_from and fingerprint(Path(config.start_from)),
    }
    if checkpoint:
        _check_same_run(run, checkpoint.record(), record, data)
        if total_steps(config, len(data.train), objective.updates) < checkpoint.step:
            raise InputError(run.name, f"has already taken {checkpoint.step} steps", "Give more --steps or --epochs.")

    trainer = Trainer.load(config, loading, data, objective)
    check_agreement(trainer.engine, trainer.config, checkpoint.step if checkpoint else 0, data.fingerprint)
    if checkpoint:
        trainer.load_state(checkpoint.record(), checkpoint.state())
    has_base = not (config.from_scratch or (config.method == "full" and config.start_from))
    return LoadedRun(trainer, data, BaseWeights.of(config.model) if has_base else None, record)


def training_data(run: Run, on_progress: OnProgress = ignore) -> Prepared:
    """What the run was trained and validated on: as it has kept it, or else as its sources read now."""
    last = run.checkpoint("last") if run.checkpoints() else None
    data = prepared_data.kept(run, last) if last else None
    return data or cast(Prepared, load_data(_as_first_read(starting_config(run, on_progress), last), on_progress))


def _as_first_read(config: TrainConfig, checkpoint: Checkpoint | None) -> TrainConfig:
    """The first release knew no captures, and shortened a preamble unasked."""
    with suppress(Damaged):
        if checkpoint and prepared_data.KEEPS_DATA not in checkpoint.record():
            return config.replace(captures="none", shorten_preamble=True)
    return config


def last_sound_checkpoint(run: Run) -> Checkpoint | None:
    """None for a run that begins. One that has saved something is never begun again, which would overwrite it."""
    checkpoints = run.checkpoints()
    for checkpoint in reversed(checkpoints):
        if not (damaged := checkpoint.damaged_files()):
            return checkpoint
        log.warning(
            "The checkpoint of step %d is damaged (%s), and is passed over.", checkpoint.step, ", ".join(damaged)
        )
    if checkpoints:
        fix = "Restore one, or start a new run from this one's result with --start-from."
        raise Damaged(run.checkpoint_folder, "every checkpoint is damaged", fix)
    if run.result_folder.is_dir():
        raise InputError(run.name, "has a result but no checkpoint", "Start a new run from it with --start-from.")
    return None


def _data_for(run: Run, config: TrainConfig, checkpoint: Checkpoint | None, on_progress: OnProgress) -> TrainingData:
    if not checkpoint:
        return load_data(config, on_progress)
    if not (data := prepared_data.kept(run, checkpoint)):
        log.info("Reading the run's sources again.")
        return load_data(_as_first_read(config, checkpoint), on_progress)
    for source in prepared_data.changed_sources(run):
        log.warning("%s has changed since the run began. The run goes on with the data that it has kept.", source)
    check_data(config, data)
    return data


def _check_same_run(run: Run, saved: dict[str, Any], now: dict[str, Any], data: TrainingData) -> None:
    new_run = "Restore it, or start a new run from this one with --start-from."
    if saved["data"] != now["data"]:
        if prepared_data.KEEPS_DATA in saved or not isinstance(data, Prepared):
            raise InputError(run.name, "its data, tokenizer or chat template has changed since the checkpoint", new_run)
        log.warning(
            "%s was begun by an earlier release, whose cache of its data is gone, and that data now reads differently. "
            "The run goes on with it as it reads now, so the order of examples and the validation set may change.",
            run.name,
        )
    if saved["objective"] != now["objective"]:
        fix = "Resume it from Python, and pass that objective."
        raise InputError(run.name, f"was trained with the objective {saved['objective']}", fix)
    if saved.get("start", now["start"]) != now["start"]:
        raise InputError(run.name, f"what it started from ({run.config.start_from}) has changed since", new_run)
