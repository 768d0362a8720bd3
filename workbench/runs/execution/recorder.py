"""The callback that fills a run's folder: metrics, status, sample replies, checkpoints and the result."""

import logging
import time
from collections import deque
from pathlib import Path

import numpy as np

from workbench.engines.protocol import Sampling
from workbench.runs.execution.console import Console
from workbench.runs.execution.loading import LoadedRun
from workbench.runs.execution.stopping import ON_REQUEST
from workbench.runs.store.checkpoints import prune_checkpoints, write_checkpoint
from workbench.runs.store.folder import Run
from workbench.training.data import sample_prompts
from workbench.training.generation import generate
from workbench.training.loop import Diverged, Metrics, Trainer

log = logging.getLogger(__name__)

_STATUS_SECONDS = 0.25  # the status is flushed to disk, which can take as long as a quick step
_SAVE_SECONDS = 600


class Recorder:
    def __init__(self, run: Run, loaded: LoadedRun, console: Console) -> None:
        """Steps that were recorded after the trainer's checkpoint are dropped: they are about to be taken again."""
        trainer, data = loaded.trainer, loaded.data
        self._run, self._loaded, self._trainer, self._data, self._console = run, loaded, trainer, data, console
        run.metrics_journal.rewind(trainer.step)
        run.samples_journal.rewind(trainer.step)
        if lost := trainer.step - len(run.metrics()):
            log.warning("metrics.jsonl has lost %d of its lines. Training does not depend on them.", lost)
        self._latest = {name: value for record in run.metrics() for name, value in record.items()}
        self._prompts = sample_prompts(trainer.config, data.renderer)
        self._recorded = self._saved = trainer.step
        self._times: deque[float] = deque(maxlen=200)
        self._status_time, self._save_time = 0.0, time.monotonic()
        self._write_status(phase="train", message="Training", fraction=None, seconds_left=None)

    def __call__(self, trainer: Trainer, metrics: Metrics) -> None:
        self._run.metrics_journal.append(metrics)
        self._latest |= metrics
        seconds_left = self._seconds_left(metrics)
        self._console.step(metrics, trainer.steps, seconds_left)
        if time.monotonic() - self._status_time > _STATUS_SECONDS or trainer.finished:
            self._write_status(seconds_left=seconds_left)
        if trainer.is_due(trainer.config.eval_every):
            self._answer_sample_prompts()
        self._recorded = trainer.step
        if self._save_is_due():
            self.save()
        if self._run.stop_requested():
            trainer.stop(ON_REQUEST)

    def save(self) -> None:
        """Write a checkpoint of the present step, unless there is one, or the step was cut short."""
        trainer, run = self._trainer, self._run
        if trainer.step == self._saved or trainer.step != self._recorded:
            return
        record, state = trainer.state()
        if not all(np.isfinite(array).all() for array in state.values()):
            raise Diverged(f"A weight is not finite after step {trainer.step}")
        run.metrics_journal.flush()
        record |= self._loaded.record
        write_checkpoint(run.checkpoint_folder, trainer.step, record, state, self._save_result)
        prune_checkpoints(run.checkpoint_folder, trainer.config.keep_last, trainer.best_step)
        self._saved, self._save_time = trainer.step, time.monotonic()

    def finish(self) -> None:
        """Save, and write the result."""
        self.save()
        if self._saved:
            best = self._trainer.config.patience and self._trainer.best_step
            self._run.checkpoint(best or "last").copy_result(self._run.result_folder)
        self._write_status(result_step=self._saved)

    def _save_result(self, folder: Path) -> None:
        self._trainer.engine.save(folder)
        self._data.renderer.save(folder)
        if self._loaded.base:
            self._loaded.base.save(folder)

    def _save_is_due(self) -> bool:
        trainer = self._trainer
        if trainer.best_step == trainer.step:
            return True
        if trainer.config.save_every is not None:
            return trainer.is_due(trainer.config.save_every)
        overdue = time.monotonic() - self._save_time > _SAVE_SECONDS
        return trainer.is_due(trainer.config.eval_every) or (overdue and trainer.can_pause)

    def _seconds_left(self, metrics: Metrics) -> float:
        """From the pace of the latest steps, validation and saves included."""
        self._times.append(time.monotonic())
        count = len(self._times) - 1
        pace = (self._times[-1] - self._times[0]) / count if count else metrics["seconds"]
        return pace * (self._trainer.steps - self._trainer.step)

    def _write_status(self, **changes: object) -> None:
        trainer = self._trainer
        if rollouts := trainer.objective.latest_rollouts():
            self._run.save_rollouts(rollouts)
        place = {name: getattr(trainer, name) for name in ("step", "steps", "best_step", "best_val_loss")}
        self._run.update_status(**place, metrics=self._latest, **changes)
        self._status_time = time.monotonic()

    def _answer_sample_prompts(self) -> None:
        config, renderer = self._trainer.config, self._data.renderer
        sampling = Sampling(config.max_new_tokens, stop_tokens=tuple(renderer.stop_tokens))
        replies = generate(self._trainer.engine, self._prompts, sampling)
        for text, prompt, tokens in zip(config.sample_prompt, self._prompts, replies, strict=True):
            reply = renderer.decode_reply(prompt, tokens)
            self._run.samples_journal.append({"step": self._trainer.step, "prompt": text, "reply": reply})
            log.info("%r → %r", text, reply)
