"""Group relative policy optimization: draw replies, score them, and move towards the better ones of each group."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from workbench.config.common import ReferenceConfig
from workbench.config.settings import setting
from workbench.data.examples import Example
from workbench.engines.protocol import Engine, Sampling
from workbench.errors import InputError
from workbench.training.batch import Batch
from workbench.training.generation import generate, sampling_seed, without_stop
from workbench.training.objectives.base import Objective, Term, Workload, score_examples
from workbench.training.rewards import Reply, RewardConfig, Rewards, prompt_text

if TYPE_CHECKING:
    from workbench.training.data import TrainingData
    from workbench.training.loop import Trainer


@dataclass(frozen=True, kw_only=True)
class GrpoConfig(RewardConfig, ReferenceConfig):
    """The settings that GRPO reads."""

    title = "GRPO"

    generations: int = setting(8, "Replies drawn for each prompt.", least=2, most=1024, sweep=True)
    max_prompt_length: int | None = setting(
        None, "Longest prompt in tokens. Default: what leaves room for the reply.", least=8
    )
    temperature: float = setting(1.0, "How freely replies are drawn.", above=0, sweep=True)
    clip: float = setting(0.2, "How far a token's probability may move on one batch of replies.", above=0, sweep=True)
    updates: int = setting(1, "Optimizer steps on each batch of replies.", least=1)
    truncated: Literal["keep", "mask"] = setting("keep", "Train on replies that hit the limit, or mask them.")


@dataclass(frozen=True, eq=False)
class Rollout(Example):
    """A prompt with one reply. The tree computes the prompt once for its group."""

    advantage: float = 0.0


class Grpo(Objective):
    """A clipped policy gradient, in which a reply's advantage is its reward measured against its group's."""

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
    }
    headline = "reward"  # its loss says nothing about its progress
    charts = {
        "Reward": {"training": "reward", "validation": "val_reward"},
        "Reply length": {"tokens": "completion_length"},
        "KL from the start": {"KL": "kl"},
        "Share of groups with equal rewards": {"share": "equal_groups"},
    }

    def __init__(self, config: GrpoConfig, data: "TrainingData | None" = None) -> None:
        if data is None:
            raise InputError("data", "GRPO needs rows and a tokenizer", "Pass what `prepare` returns.")
        self.config, self.data, self.beta, self.updates = config, data, config.beta or 0.0, config.updates
        self.metric_names = ("clipped", "kl") if self.beta else ("clipped",)
        self.linear = self.updates == 1 and not self.beta
        self.rewards = Rewards(config)
        self.rewards.check_row(data.row(data.train[0]))
        self.latest: list[dict[str, Any]] = []  # the last batch's replies, to show
        self._drawn: dict[Example, np.ndarray] = {}  # each reply's log-probabilities when it was drawn
        self._reference: dict[Example, list[np.ndarray]] = {}

    @classmethod
    def workload(cls, config: GrpoConfig) -> Workload:
        return Workload(
            config.generations, config.max_new_tokens, config.max_prompt_length, config.updates, bool(config.beta)
        )

    def on_model_loaded(self, trainer: "Trainer") -> None:
        self.rewards.trainer_state.max_steps = trainer.steps

    def latest_rollouts(self) -> list[dict[str, Any]]:
        return self.latest

    def prepare(self, batch: Batch, step: int) -> Batch:
        self.rewards.trainer_state.global_step = step - 1
        prompts = [prompt for prompt in batch.examples for _ in range(self.config.generations)]
        replies = self._draw(batch.engine, batch.examples, self.config.generations, self.config.temperature, step)
        scores = self._score(batch.engine, replies)
        groups = self.rewards.total(scores).reshape(len(batch.examples), -1)
        advantages = group_advantages(groups)
        self.latest = [
            {"step": step, "row": prompt.row, "prompt": prompt_text(reply.row), **described}
            | {"advantage": float(advantage), "truncated": self._is_truncated(reply.tokens)}
            for prompt, reply, described, advantage in zip(
                prompts, replies, self.rewards.describe(replies, scores), advantages.flat, strict=True
            )
        ]
        rollouts = self.batch_of(batch.engine, prompts, [reply.tokens for reply in replies], advantages.ravel())
        spreads = np.ma.masked_invalid(groups).std(axis=1, ddof=1).filled(0)
        rollouts.metrics = self._summary(replies, scores) | self.rewards.logged
        rollouts.metrics |= {
            "reward_std": float(spreads.mean()),
            "equal_groups": float(np.mean(~advantages.any(axis=1))),
        }
        return rollouts

    def batch_of(
        self, engine: Engine, prompts: Sequence[Example], replies: Sequence[Sequence[int]], advantages: np.ndarray
    ) -> Batch:
        rollouts = []
        for prompt, reply, advantage in zip(prompts, replies, advantages, strict=True):
            trained = not (self.config.truncated == "mask" and self._is_truncated(reply))
            rollouts.append(Rollout((prompt.sequences[0].followed_by(reply, trained),), prompt.row, float(advantage)))
        # Without a KL term, a reply with no advantage has neither loss nor gradient.
        batch = Batch(engine, rollouts, idle={one for one in rollouts if not (one.advantage or self.beta)})
        self._drawn, self._reference = {}, score_examples(batch, reference=True) if self.beta else {}
        return batch

    def term(self, example: Example, logprobs: list[np.ndarray], batch: Batch) -> Term:
        assert isinstance(example, Rollout)
        now, advantage, share = logprobs[0], example.advantage, 1 / batch.trained_tokens
        # The first update sees the model that drew the reply, so its pass serves for both.
        ratio = np.exp(now - (self._drawn.setdefault(example, now) if self.updates > 1 else now))
        bounded = np.clip(ratio, 1 - self.config.clip, 1 + self.config.clip)
        clipped = bounded * advantage < ratio * advantage
        loss = -advantage * np.where(clipped, bounded, ratio)
        weights = advantage * np.where(clipped, 0, ratio)
        metrics = {"clipped": share * clipped.sum()}
        if self.beta:
            gap = self._reference[example][0] - now
            kl = ratio * (np.exp(gap) - gap - 1)  # weighted by the ratio, so that its gradient is unbiased
            loss, weights, metrics["kl"] = loss + self.beta * kl, weights + self.beta * ratio * gap, share * kl.sum()
        return Term(share * loss.sum(), [share * weights], metrics)

    def validate(self, batch: Batch) -> dict[str, float]:
        """The reward of one greedy reply to each prompt. Its negative stands as the loss, so that lower is better."""
        replies = self._draw(batch.engine, batch.examples, 1, 0.0, 0)
        summary = self._summary(replies, self._score(batch.engine, replies))
        return {"loss": 0 - summary["reward"], **summary}

    def _draw(
        self, engine: Engine, prompts: Sequence[Example], count: int, temperature: float, step: int
    ) -> list[Reply]:
        """Each worker draws for its share of the prompts, and then all know all replies."""
        renderer, limit = self.data.renderer, self.config.max_new_tokens
        seed = sampling_seed(self.config.seed, step, engine.worker)
        sampling = Sampling(limit, temperature, stop_tokens=tuple(renderer.stop_tokens), seed=seed)
        own = [place for place in range(len(prompts) * count) if place // count % engine.workers == engine.worker]
        table = np.zeros((len(prompts) * count, limit), np.float32)  # one more than each token; zero is none
        drawn = generate(engine, [prompts[place // count].sequences[0] for place in own], sampling)
        for place, tokens in zip(own, drawn, strict=True):
            table[place, : len(tokens)] = np.add(tokens, 1)
        replies = [(line[line > 0] - 1).astype(int).tolist() for line in engine.sum_over_workers(table)]
        rows = [self.data.row(prompt) for prompt in prompts]
        return [
            Reply(rows[place // count], renderer.decode(without_stop(tokens, sampling.stop_tokens)), tokens)
            for place, tokens in enumerate(replies)
        ]

    def _score(self, engine: Engine, replies: list[Reply]) -> np.ndarray:
        """Only the first worker runs the rewards: it is the one that can report their faults."""
        shape = (len(replies), len(self.rewards.names))
        scores = self.rewards.score(replies) if engine.worker == 0 else np.zeros(shape)
        return engine.sum_over_workers(scores.astype(np.float32)).astype(float)

    def _summary(self, replies: list[Reply], scores: np.ndarray) -> dict[str, float]:
        means = np.ma.masked_invalid(np.column_stack([self.rewards.total(scores), scores])).mean(axis=0).filled(0)
        return {
            **dict(zip(["reward", *(f"reward/{name}" for name in self.rewards.names)], means.tolist(), strict=True)),
            "completion_length": float(np.mean([len(reply.tokens) for reply in replies])),
            "truncated": float(np.mean([self._is_truncated(reply.tokens) for reply in replies])),
        }

    def _is_truncated(self, reply: Sequence[int]) -> bool:
        return reply[-1] not in self.data.renderer.stop_tokens


def group_advantages(rewards: np.ndarray) -> np.ndarray:
    """Each row's rewards in its own standard deviations. Equal rewards, and replies without one, get zero."""
    known = np.ma.masked_invalid(rewards)
    known -= known.max(axis=1, keepdims=True)  # so that equal rewards cancel exactly
    return ((known - known.mean(axis=1, keepdims=True)) / (known.std(axis=1, ddof=1, keepdims=True) + 1e-4)).filled(0)
