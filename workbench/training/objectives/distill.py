"""On-policy distillation: the student samples, and each of its tokens is pulled towards the teacher."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from workbench.config.engine import DeviceConfig, EngineConfig
from workbench.config.settings import describe, setting
from workbench.data.examples import Example
from workbench.engines import load_frozen
from workbench.errors import InputError
from workbench.models import model_folder
from workbench.training import rollouts
from workbench.training.batch import Batch
from workbench.training.objectives.base import Objective, Term, Workload, score_examples
from workbench.training.rollouts import RolloutConfig, Rollouts

if TYPE_CHECKING:
    from workbench.training.data import TrainingData
    from workbench.training.loop import Trainer

_TEACHER_PACK_TOKENS = 2048


@dataclass(frozen=True, kw_only=True)
class DistillConfig(RolloutConfig):
    """The settings that distillation reads."""

    title = "Distillation"

    teacher: str | None = setting(None, "The Hub id or folder of a model with the same tokenizer.", path=True)
    teacher_bits: Literal[4, 8] | None = setting(None, "Hold the teacher in 4 or 8 bits.")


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

    @classmethod
    def check_settings(cls, config: DistillConfig) -> None:
        if not config.teacher:
            raise InputError("--teacher", "distillation needs one", "Give a larger model with the same tokenizer.")

    @classmethod
    def workload(cls, config: DistillConfig) -> Workload:
        return replace(rollouts.rollout_workload(config), second_model=_teacher_config(config))

    def on_model_loaded(self, trainer: "Trainer") -> None:
        self.rollouts.attach(trainer)
        self._teacher = load_frozen(_teacher_config(trainer.config))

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

    def totals(self, batch: Batch, logprobs: Sequence[np.ndarray]) -> dict[str, float]:
        return super().totals(batch, logprobs) | batch.metrics  # so that validation reports the rollouts too

    def latest_rollouts(self) -> list[dict[str, Any]]:
        return self._latest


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
