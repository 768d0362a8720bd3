"""On-policy distillation: the student samples, and each of its tokens is pulled towards the teacher."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from workbench.config.engine import DeviceConfig, EngineConfig
from workbench.config.settings import describe, setting
from workbench.data.examples import Example
from workbench.engines import load_frozen
from workbench.engines.protocol import Arrays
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
        self._at_start: np.ndarray | None = None  # `_by_prompt` of the validation before the first step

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
        """Sampled replies make the divergence noisy, so its change since the start comes with a standard error."""
        batch = self.prepare(batch, 0)
        logprobs = batch.over_packs(lambda packs: [batch.engine.score(pack).logprobs for pack in packs])
        metrics, now = self.totals(batch, logprobs) | batch.metrics, self._by_prompt(batch, logprobs)
        if self._trainer.step == 0:
            self._at_start = now
        elif self._at_start is not None and len(self._at_start) == len(now) > 1:
            change, error = paired_change(self._at_start, now)
            metrics |= {"divergence_change": change, "divergence_change_error": error}
            if batch.engine.worker == 0:
                text = "By step %d, the divergence on %d held-out prompts changed by %+.4f (standard error %.4f)."
                log.info(text, self._trainer.step, len(now), change, error)
        return metrics

    def latest_rollouts(self) -> list[dict[str, Any]]:
        return self._latest

    def state(self) -> Arrays:
        return {} if self._at_start is None else {"at_start": self._at_start}

    def load_state(self, state: Arrays) -> None:
        self._at_start = state.get("at_start")

    def _by_prompt(self, batch: Batch, logprobs: Sequence[np.ndarray]) -> np.ndarray:
        """For each prompt, over all ranks: Σ d, and the number of sampled tokens."""
        gaps = {
            example: np.concatenate(found).sum() - np.concatenate(self._of_teacher[example]).sum()
            for pack, values in zip(batch.packs, logprobs, strict=True)
            for example, found in by_example(pack, values)
        }
        sums = batch.engine.sum_over_workers(np.array([gaps.get(each, 0) for each in batch.examples], np.float32))
        return np.stack([sums, [example.trained_tokens for example in batch.examples]], axis=1).astype(np.float32)


def paired_change(before: np.ndarray, after: np.ndarray) -> tuple[float, float]:
    """The change of a mean over tokens, and its standard error, from each prompt's (sum, tokens) on both sides.

    A reply's tokens are not independent, so the unit is the prompt: by how much each moves the mean (the delta method).
    """
    sums, tokens = np.array([before, after], np.float64).transpose(2, 0, 1)  # each (side, prompt)
    total = tokens.sum(axis=1, keepdims=True)
    means = sums.sum(axis=1, keepdims=True) / total
    moves = (sums - means * tokens) / total
    return (means[1] - means[0]).item(), float(np.std(moves[1] - moves[0], ddof=1) * np.sqrt(len(before)))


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
