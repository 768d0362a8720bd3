"""Group relative policy optimization: make a group of rollouts for each prompt, and move towards its better ones."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from workbench.config.common import ReferenceConfig
from workbench.config.settings import setting
from workbench.data.examples import Example, TokenSequence
from workbench.errors import InputError
from workbench.training import rewards, rollouts
from workbench.training.batch import Batch
from workbench.training.objectives.base import Objective, Term, Workload, score_examples
from workbench.training.rollouts import RolloutConfig, Rollouts, Trajectory

if TYPE_CHECKING:
    from workbench.training.data import TrainingData
    from workbench.training.loop import Trainer


@dataclass(frozen=True, kw_only=True)
class GrpoConfig(RolloutConfig, ReferenceConfig):
    """The settings that GRPO reads."""

    title = "GRPO"

    generations: int = setting(8, "Rollouts for each prompt.", least=2, most=1024, sweep=True)
    clip: float = setting(0.2, "How far a token's probability may move on one batch of replies.", above=0, sweep=True)
    updates: int = setting(1, "Optimizer steps on each batch of replies.", least=1)
    truncated: Literal["keep", "mask"] = setting("keep", "Train on replies that hit the limit, or mask them.")


@dataclass(frozen=True, eq=False)
class Rollout(Example):
    """A trajectory's tokens. The tree computes the prompt once for its group."""

    advantage: float = 0.0


class Grpo(Objective):
    """A clipped policy gradient, in which a rollout's advantage is its reward measured against its group's."""

    name, title, learns_from = "grpo", "GRPO", "rewards"
    settings = GrpoConfig
    data_kind = "prompt"
    adapter_lr, full_lr = 1e-4, 2e-6
    defaults = {"beta": 0.0}
    presets = {
        "Quick rewards: the right number, as in find-the-number (GRPO)": {
            "reward": ("final_number",),
            "max_new_tokens": 8,
            "steps": 24,
            "lr": 3e-4,
        },
        "Rewards: answers that can be checked (GRPO)": {"reward": ("final_number",), "batch_size": 4},
        "Tools: find and edit files, as in workspace-tasks (GRPO)": {
            "environment": "workspace",
            "max_turns": 4,
            "max_new_tokens": 64,
            "batch_size": 4,
        },
    }
    headline = "reward"  # its loss says nothing about its progress
    charts = rollouts.CHARTS | {
        "KL from the start": {"KL": "kl"},
        "Share of groups with equal rewards": {"share": "equal_groups"},
    }

    def __init__(self, config: GrpoConfig, data: "TrainingData | None" = None) -> None:
        self.config, self.beta, self.updates = config, config.beta or 0.0, config.updates
        self.metric_names = ("clipped", "kl") if self.beta else ("clipped",)
        self.linear = self.updates == 1 and not self.beta
        self.rollouts = Rollouts(config, data)
        if not self.rollouts.rewards.names:
            fix = f"Give {rewards.CHOICES}, or an environment with `get_reward`."
            raise InputError("--reward", "GRPO needs a reward", fix)
        self._latest: list[dict[str, Any]] = []
        self._when_sampled: dict[Example, np.ndarray] = {}  # each rollout's log-probabilities
        self._reference: dict[Example, list[np.ndarray]] = {}

    @classmethod
    def workload(cls, config: GrpoConfig) -> Workload:
        each = rollouts.rollout_workload(config)
        return replace(each, sequences=config.generations, updates=config.updates, needs_reference=bool(config.beta))

    def on_model_loaded(self, trainer: "Trainer") -> None:
        self.rollouts.attach(trainer)

    def prepare(self, batch: Batch, step: int) -> Batch:
        config = self.config
        trajectories = self.rollouts.run(batch.engine, batch.examples, config.generations, config.temperature, step)
        groups = self.rollouts.total_rewards(trajectories).reshape(-1, config.generations)  # (prompts, generations)
        advantages = group_advantages(groups)
        examples = list(map(self._example, trajectories, advantages.ravel().tolist()))
        records = self.rollouts.describe(trajectories, step)
        self._latest = [
            record | {"advantage": example.advantage} for record, example in zip(records, examples, strict=True)
        ]

        # Without a KL term, a rollout with no advantage has neither loss nor gradient.
        idle = set() if self.beta else {example for example in examples if not example.advantage}
        prepared = Batch(batch.engine, examples, idle=idle)
        prepared.metrics = self.rollouts.metrics(trajectories) | self.rollouts.rewards.logged
        prepared.metrics["reward_std"] = float(np.ma.masked_invalid(groups).std(axis=1, ddof=1).filled(0).mean())
        prepared.metrics["equal_groups"] = float(np.mean(~advantages.any(axis=1)))
        self._when_sampled = {}
        self._reference = score_examples(prepared, reference=True) if self.beta else {}
        return prepared

    def term(self, example: Example, logprobs: list[np.ndarray], batch: Batch) -> Term:
        assert isinstance(example, Rollout)
        now, advantage, share = np.concatenate(logprobs), example.advantage, 1 / batch.trained_tokens  # (tokens,)
        # The first update sees the model that sampled, so its pass serves for both sides of the ratio.
        then = now if self.linear else self._when_sampled.setdefault(example, now)

        # With r = p / p_sampled, ∂r/∂log p = r, and A the advantage:
        #   loss = -min(r · A, clip(r) · A)        -∂loss/∂log p = r · A, or 0 where the clipped side is the smaller
        ratio = np.exp(now - then)
        bounded = np.clip(ratio, 1 - self.config.clip, 1 + self.config.clip)
        clipped = bounded * advantage < ratio * advantage
        loss = -advantage * np.where(clipped, bounded, ratio)
        weights = advantage * np.where(clipped, 0, ratio)
        metrics = {"clipped": share * clipped.sum()}
        if self.beta:
            # With g = log p_reference - log p. The factor r makes the estimate's gradient unbiased.
            #   KL = r · (exp(g) - g - 1)          -∂KL/∂log p = r · g
            gap = np.concatenate(self._reference[example]) - now
            kl = ratio * (np.exp(gap) - gap - 1)
            loss += self.beta * kl
            weights += self.beta * ratio * gap
            metrics["kl"] = share * kl.sum()
        ends = np.cumsum([len(values) for values in logprobs])
        return Term(share * loss.sum(), np.split(share * weights, ends[:-1]), metrics)

    def validate(self, batch: Batch) -> dict[str, float]:
        """The reward of one greedy rollout for each prompt. Its negative is the loss, so that lower is better."""
        metrics = self.rollouts.metrics(self.rollouts.run(batch.engine, batch.examples, 1, 0.0, 0))
        return {"loss": 0 - metrics["reward"], **metrics}

    def latest_rollouts(self) -> list[dict[str, Any]]:
        return self._latest

    def _example(self, trajectory: Trajectory, advantage: float) -> Rollout:
        sequences = trajectory.sequences
        if trajectory.truncated and self.config.truncated == "mask":
            sequences = [TokenSequence.prompt(sequence.tokens, sequence.images) for sequence in sequences]
        return Rollout(tuple(sequences), trajectory.index, advantage)


def group_advantages(groups: np.ndarray) -> np.ndarray:
    """(reward - its group's mean) / its group's standard deviation. Equal rewards, and missing ones, get zero."""
    known = np.ma.masked_invalid(groups)  # (prompts, generations)
    known -= known.max(axis=1, keepdims=True)  # so that equal rewards cancel exactly
    return ((known - known.mean(axis=1, keepdims=True)) / (known.std(axis=1, ddof=1, keepdims=True) + 1e-4)).filled(0)
