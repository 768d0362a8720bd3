"""On-policy distillation: the student samples, and each of its tokens is pulled towards the teacher."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from workbench.config.engine import DeviceConfig, EngineConfig
from workbench.config.settings import describe, setting
from workbench.data.examples import Example
from workbench.engines import load_frozen
from workbench.errors import InputError
from workbench.models import model_folder
from workbench.training import rollouts
from workbench.training.batch import Batch
from workbench.training.objectives.base import Objective, Term, Workload, by_example, score_examples
from workbench.training.rollouts import RolloutConfig, Rollouts

if TYPE_CHECKING:
    from workbench.training.data import TrainingData
    from workbench.training.loop import Trainer

log = logging.getLogger(__name__)

_TEACHER_PACK_TOKENS = 2048


@dataclass(frozen=True, kw_only=True)
class DistillConfig(RolloutConfig):
    """The settings that distillation reads."""

    title = "Distillation"

    teacher: str | None = setting(None, "The Hub id or folder of a model with the same tokenizer.", path=True)
    teacher_bits: Literal[4, 8] | None = setting(None, "Hold the teacher in 4 or 8 bits.")


class _Validation(NamedTuple):
    batch: Batch  # the replies to the held-out prompts
    metrics: dict[str, float]
    student: dict[Example, list[np.ndarray]]  # the log-probabilities of this rank's replies
    teacher: dict[Example, list[np.ndarray]]


class Distill(Objective):
    """Lowers KL(student ‖ teacher) at each sampled token. Rewards, if there are any, are only recorded."""

    name, title, learns_from = "distill", "distillation", "a teacher"
    settings = DistillConfig
    data_kind = "prompt"
    adapter_lr, full_lr = 2e-4, 1e-5
    presets = {"Distillation: learn from a larger model": {"max_new_tokens": 128}}
    headline = "divergence"
    metric_names = ("divergence",)
    charts = {
        "Divergence from the teacher": {"training": "divergence", "validation": "val_divergence"}
    } | rollouts.CHARTS

    def __init__(self, config: DistillConfig, data: "TrainingData | None" = None) -> None:
        self.config, self.rollouts = config, Rollouts(config, data)
        assert data
        _check_teacher(config, data)
        self._latest: list[dict[str, Any]] = []
        self._of_teacher: dict[Example, list[np.ndarray]] = {}  # each rollout's log-probabilities
        self._start: _Validation | None = None  # of the student as the run found it

    @classmethod
    def check_settings(cls, config: DistillConfig) -> None:
        if not config.teacher:
            raise InputError("--teacher", "distillation needs one", "Give a larger model with the same tokenizer.")

    @classmethod
    def workload(cls, config: DistillConfig) -> Workload:
        return replace(rollouts.rollout_workload(config), second_model=_teacher_config(config))

    def on_model_loaded(self, trainer: "Trainer") -> None:
        self.rollouts.attach(trainer)
        self._trainer, self._teacher = trainer, load_frozen(_teacher_config(trainer.config))

    def preview(self, batches: Iterable[Batch]) -> None:
        """A resumed run comes here too before it loads its weights, so no checkpoint need hold these replies."""
        if self._start is None and self._trainer.validation:
            self._start = self._validation(Batch(self._trainer.engine, self._trainer.validation))

    def prepare(self, batch: Batch, step: int) -> Batch:
        """Validation, as step 0, samples too, with the same seed each time: a greedy reply says little about a KL."""
        trajectories = self.rollouts.run(batch.engine, batch.examples, 1, self.config.temperature, step)
        prepared = Batch(batch.engine, [Example(tuple(each.sequences), each.index) for each in trajectories])
        prepared.metrics = self.rollouts.metrics(trajectories)
        self._of_teacher = score_examples(Batch(self._teacher, prepared.computed, shared_out=False), reference=False)
        if step:
            self._latest = self.rollouts.describe(trajectories, step)
        return prepared

    def term(self, example: Example, logprobs: list[np.ndarray], batch: Batch) -> Term:
        # With d = log p_student - log p_teacher at a token that the student sampled, E[d] is the reverse KL there, and
        # its gradient is E[d · ∇log p_student]. The loss is the function of fixed samples that has this gradient:
        #   loss = d² / 2        -∂loss/∂log p_student = -d
        share = 1 / batch.trained_tokens
        gaps = [student - teacher for student, teacher in zip(logprobs, self._of_teacher[example], strict=True)]
        loss = share * sum(gap @ gap for gap in gaps) / 2
        return Term(loss, [-share * gap for gap in gaps], {"divergence": share * sum(gap.sum() for gap in gaps)})

    def validate(self, batch: Batch) -> dict[str, float]:
        if self._start and self._trainer.step == 0:
            return self._start.metrics
        metrics = self._validation(batch).metrics
        return metrics | self._change(self._start) if self._start and len(batch.examples) > 1 else metrics

    def latest_rollouts(self) -> list[dict[str, Any]]:
        return self._latest

    def _validation(self, batch: Batch) -> _Validation:
        batch = self.prepare(batch, 0)
        logprobs = batch.over_packs(lambda packs: [batch.engine.score(pack).logprobs for pack in packs])
        student = dict(pair for scored in zip(batch.packs, logprobs, strict=True) for pair in by_example(*scored))
        return _Validation(batch, self.totals(batch, logprobs) | batch.metrics, student, self._of_teacher)

    def _change(self, start: _Validation) -> dict[str, float]:
        """New replies differ so much by chance that they hide a small gain, so this scores the first ones again."""
        engine, replies = start.batch.engine, start.batch.examples
        sums = {
            reply: token_changes(*map(np.concatenate, (start.student[reply], now, start.teacher[reply]))).sum()
            for reply, now in score_examples(start.batch, reference=False).items()
        }
        summed = engine.sum_over_workers(np.array([sums.get(reply, 0) for reply in replies], np.float32))
        change, error = mean_and_error(summed, np.array([reply.trained_tokens for reply in replies]))
        if engine.worker == 0:
            text = "By step %d, the divergence on %d held-out replies changed by %+.4f (standard error %.4f)."
            log.info(text, self._trainer.step, len(replies), change, error)
        return {"divergence_change": change, "divergence_change_error": error}


def token_changes(before: np.ndarray, now: np.ndarray, teacher: np.ndarray) -> np.ndarray:
    """Estimates KL(now ‖ teacher) - KL(before ‖ teacher), from the log-probabilities of tokens that `before` sampled.

    The weight w = p_now ÷ p_before makes each a sample of `now`. w - 1 has a mean of 0, and cancels most of the noise.
    """
    weight = np.exp(now - before)
    return weight * (now - teacher) - (before - teacher) - (weight - 1)


def mean_and_error(sums: np.ndarray, tokens: np.ndarray) -> tuple[float, float]:
    """The mean over tokens, and its standard error. A reply's tokens are not independent, so the unit is the reply."""
    mean = sums.sum() / tokens.sum()
    return float(mean), float(np.std(sums - mean * tokens, ddof=1) * np.sqrt(len(sums)) / tokens.sum())


def _teacher_config(config: DistillConfig) -> EngineConfig:
    """The teacher is loaded as the student is, but for its bits."""
    shared = {name: getattr(config, name) for name in (*describe(DeviceConfig), "max_length", "image_size")}
    teacher = {"model": config.teacher, "bits": config.teacher_bits, "pack_tokens": _TEACHER_PACK_TOKENS}
    return EngineConfig.from_dict(shared | teacher)


def _check_teacher(config: DistillConfig, data: "TrainingData") -> None:
    """The teacher reads the student's very tokens, so each must mean the same to both."""
    from workbench.data.render import Renderer  # slow to import, and every command imports this file

    student = data.renderer
    teacher = Renderer.load(model_folder(str(config.teacher), weights=False), image_size=config.image_size)
    fix = "Choose a teacher of the student's family, or train on this one's replies: see `workbench data generate`."
    if not student.tokenizer.get_vocab().items() <= teacher.tokenizer.get_vocab().items():
        raise InputError("--teacher", f"{config.teacher} has another tokenizer than {config.model}", fix)
    has_images = student.processor and any(example.sequences[0].images for example in data.train)
    if has_images and type(teacher.processor) is not type(student.processor):
        raise InputError("--teacher", f"{config.teacher} doesn't read images as {config.model} does", fix)
