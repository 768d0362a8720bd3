"""The training loop. It writes no file: `runs.execution` gives it a callback that does."""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import numpy as np

from workbench.config.engine import EngineConfig
from workbench.config.settings import describe
from workbench.config.train import TrainConfig
from workbench.data.examples import Example, check_vocabulary
from workbench.data.packing import Pack
from workbench.data.prepare import Prepared
from workbench.engines import load_engine, require_loadable
from workbench.engines.planning import frozen_bytes
from workbench.engines.protocol import Arrays, Engine
from workbench.errors import Failure
from workbench.models import length_limit, model_config, model_folder, text_config
from workbench.progress import OnProgress, Progress, ignore
from workbench.training import schedule
from workbench.training.batch import Batch
from workbench.training.data import TrainingData, load_data
from workbench.training.objectives.base import Objective
from workbench.training.user_code import Abandoned

Metrics = dict[str, Any]
Callback = Callable[["Trainer", Metrics], None]
_OBJECTIVE = "objective/"


class Trainer:
    """`fit` runs all steps; `train_step` takes one on any examples. Some objectives need `data`, for its rows."""

    def __init__(
        self,
        config: TrainConfig,
        engine: Engine,
        train: Sequence[Example],
        validation: Sequence[Example] = (),
        data: TrainingData | None = None,
        objective: Objective | None = None,
    ) -> None:
        loaded = {name: getattr(engine.config, name) for name in describe(EngineConfig)}
        config = config.replace(**loaded)
        self.engine, self.train, self.data = engine, train, data
        self._vocabulary = text_config(model_config(config.model)).get("vocab_size")
        if data is None:
            check_vocabulary(itertools.chain(train, validation), self._vocabulary)
        self.objective = objective or make_objective(schedule.resolve(config, len(train)), data)
        self.config = schedule.resolve(config, len(train), self.objective.updates)
        sample = schedule.shuffled(len(validation), config.seed)[: config.val_examples]
        self.validation = [validation[index] for index in sorted(sample.tolist())]
        self.steps, self.step = schedule.total_steps(self.config, len(train), self.objective.updates), 0
        self.best_step: int | None = None
        self.best_val_loss: float | None = None
        self.since_best = 0  # validations
        self.stop_reason: str | None = None
        self.objective.on_model_loaded(self)

    @classmethod
    def load(
        cls,
        config: TrainConfig,
        on_progress: OnProgress = ignore,
        data: TrainingData | None = None,
        objective: Objective | None = None,
    ) -> Self:
        """The model comes last, so that bad input is refused before the long wait for it."""
        data = data or load_data(config, on_progress)
        if not (config.steps or config.epochs) and isinstance(data, Prepared) and data.is_labelled_text(config):
            config = schedule.for_classifier(config, len(data.train))
        objective = objective or make_objective(schedule.resolve(config, len(data.train)), data)
        require_loadable(config)
        model_folder(config.model, not config.from_scratch, on_progress)
        workload, reserved = config.workload, 0
        longest = workload.longest(data.longest, length_limit(config))
        if workload.second_model:
            model_folder(workload.second_model.model, True, on_progress)
            reserved = frozen_bytes(workload.second_model, longest)
        on_progress(Progress("Loading the model"))
        engine = load_engine(config, longest=longest, reserved=reserved, on_progress=on_progress)
        return cls(config, engine, data.train, data.validation, data, objective)

    def fit(self, callbacks: Sequence[Callback] = ()) -> None:
        """Train until the last step, or until stopped. The first rank calls the callbacks after each step."""
        try:
            self._fit(callbacks)
        except Abandoned as abandoned:  # between two updates, so the weights are sound
            self.stop_reason = str(abandoned)

    def train_step(self, examples: Sequence[Example]) -> Metrics:
        """Take one optimizer step on these examples."""
        check_vocabulary(examples, self._vocabulary)
        began = time.perf_counter()
        batch = self.objective.prepare(Batch(self.engine, examples, self.objective.whole), self.step + 1)
        return self._update(batch, began)

    def validate(self) -> Metrics:
        """The objective's metrics on the fixed sample of held-out examples, each named `val_...`."""
        if not self.validation:
            return {}
        metrics = self.objective.validate(Batch(self.engine, self.validation, self.objective.whole))
        self._check_finite("validation loss", metrics["loss"])
        return {f"val_{name}": value for name, value in metrics.items()}

    def examples(self, step: int) -> list[Example]:
        """The examples of a step, counted from 1."""
        indices = schedule.batch_indices(self.config, len(self.train), (step - 1) // self.objective.updates)
        examples, limit = [self.train[index] for index in indices], schedule.curriculum_limit(self.config, step)
        return [schedule.cut_documents(example, limit) for example in examples] if limit else examples

    def stop(self, reason: str) -> None:
        """End `fit` after this step, or after the last of the objective's updates on this batch."""
        self.stop_reason = self.stop_reason or reason

    @property
    def finished(self) -> bool:
        """Whether no step is left to take."""
        return self.step >= self.steps or self.out_of_patience

    @property
    def out_of_patience(self) -> bool:
        """Whether early stopping has ended the run."""
        return self.config.patience is not None and self.since_best >= self.config.patience

    @property
    def can_pause(self) -> bool:
        """No prepared batch is half used, so `state` is all that going on needs."""
        return self.step % self.objective.updates == 0 or self.step == self.steps

    def is_due(self, every: int | None) -> bool:
        """At the last step, and at the first pause after each multiple of `every`."""
        passed = every and self.step % every < self.objective.updates
        return self.step == self.steps or bool(passed and self.can_pause)

    def state(self) -> tuple[dict[str, Any], Arrays]:
        """There is no random state or data position to keep: both follow from the seed and the step."""
        record = {name: getattr(self, name) for name in ("step", "best_step", "best_val_loss", "since_best")}
        of_objective = {_OBJECTIVE + name: array for name, array in self.objective.state().items()}
        return record, self.engine.state() | of_objective

    def load_state(self, record: dict[str, Any], arrays: Arrays) -> None:
        """Go on from a `state`. The engine must be freshly loaded."""
        self.step, self.since_best = record["step"], record["since_best"]
        self.best_step, self.best_val_loss = record["best_step"], record["best_val_loss"]
        of_objective = {name for name in arrays if name.startswith(_OBJECTIVE)}
        self.objective.load_state({name.removeprefix(_OBJECTIVE): arrays[name] for name in of_objective})
        self._preview()
        self.engine.load_state({name: array for name, array in arrays.items() if name not in of_objective})

    def _fit(self, callbacks: Sequence[Callback]) -> None:
        start: Metrics = {}
        if self.step == 0:
            self._preview()
            start = {f"start_{name}": value for name, value in self.validate().items()}
        batch = None
        with ThreadPoolExecutor(1) as ahead:  # reads and packs the next step while this one runs
            coming = ahead.submit(self._batch, self.step + 1)
            while not (self.finished or self._agreed_to_stop()):
                began = time.perf_counter()
                ready, coming = coming.result(), ahead.submit(self._batch, self.step + 2)
                if batch is None or self.can_pause:
                    batch = self.objective.prepare(ready, self.step + 1)
                metrics, start = self._update(batch, began) | start, {}
                if self.is_due(self.config.eval_every):
                    metrics |= self._validate_for_best()
                for callback in callbacks if self.engine.worker == 0 else ():
                    callback(self, metrics)

    def _batch(self, step: int) -> Batch:
        return Batch(self.engine, self.examples(step), self.objective.whole)

    def _preview(self) -> None:
        epoch = schedule.batches_per_epoch(self.config, len(self.train)) * self.objective.updates
        self.objective.preview(map(self._batch, range(1, min(self.steps, epoch) + 1)))
        self.objective.preview([Batch(self.engine, self.validation, self.objective.whole)])

    def _update(self, batch: Batch, began: float) -> Metrics:
        engine, lr = self.engine, schedule.learning_rate(self.config, self.step + 1, self.steps)

        def update(packs: list[Pack]) -> tuple[float, list[Callable[[], np.ndarray]]]:
            # Gradient accumulation: each pack adds its gradient, and the step applies their sum.
            pending = [engine.forward_backward(pack, self.objective.weights(batch, pack)) for pack in packs]
            return engine.step(lr), pending

        grad_norm, pending = batch.over_packs(update)
        self.step += 1
        totals = self.objective.totals(batch, [fetch() for fetch in pending])
        self._check_finite("loss", totals["loss"])
        self._check_finite("gradient's norm", grad_norm)
        computed = engine.sum_over_workers(np.array([sum(len(pack.tokens) for pack in batch.packs)], np.float32))
        return {
            "step": self.step,
            **totals,
            **batch.metrics,
            "lr": lr,
            "grad_norm": float(grad_norm),
            "tokens": sum(example.tokens for example in batch.examples),
            "computed_tokens": int(computed[0]),
            "trained_tokens": batch.trained_tokens,
            "seconds": time.perf_counter() - began,
            "peak_memory": int(engine.peak_memory()),
        }

    def _validate_for_best(self) -> Metrics:
        try:
            metrics = self.validate()
        except Abandoned as abandoned:  # the step before it is still to be recorded
            self.stop_reason, metrics = str(abandoned), {}
        if metrics and (self.best_val_loss is None or metrics["val_loss"] < self.best_val_loss):
            self.best_step, self.best_val_loss, self.since_best = self.step, metrics["val_loss"], 0
        elif metrics:
            self.since_best += 1
        return metrics

    def _agreed_to_stop(self) -> bool:
        """All ranks must leave at the same step, whichever of them was asked."""
        asked = np.array([self.stop_reason is not None], np.float32)
        if self.can_pause and self.engine.sum_over_workers(asked)[0]:
            self.stop("Another worker was stopped.")
            return True
        return False

    def _check_finite(self, name: str, value: float) -> None:
        if not math.isfinite(value):
            raise Diverged(f"The {name} is {value} at step {self.step}")


class Diverged(Failure):
    """A loss, a gradient or a weight is no longer finite."""

    def __str__(self) -> str:
        return f"{self.args[0]}, so training has stopped. Earlier checkpoints are kept. Try a lower --lr."


def make_objective(config: TrainConfig, data: TrainingData | None) -> Objective:
    """The objective that `config` names, which has no setting left open."""
    return config.objective_class(config, data)
