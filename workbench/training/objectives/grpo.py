"""Group relative policy optimization: draw replies, score them, and move towards the better ones of each group."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.config.train import TrainConfig
from workbench.data.examples import Example
from workbench.engines.protocol import Engine, Sampling
from workbench.training.batch import Batch
from workbench.training.data import TrainingData
from workbench.training.generation import draw_seed, generate, without_stop
from workbench.training.objectives.base import Objective, Term, score_examples
from workbench.training.rewards import Reply, Rewards, prompt_text
from workbench.training.schedule import total_steps


@dataclass(frozen=True, eq=False)
class Rollout(Example):
    """A prompt with one reply. The tree computes the prompt once for its group."""

    advantage: float = 0.0


class Grpo(Objective):
    def __init__(self, config: TrainConfig, data: TrainingData) -> None:
        self.config, self.data, self.beta, self.updates = config, data, config.beta or 0.0, config.updates
        self.figures = ("clipped", "kl") if self.beta else ("clipped",)
        self.linear = self.updates == 1 and not self.beta
        self.rewards = Rewards(config)
        self.rewards.trainer_state.max_steps = total_steps(config, len(data.train))
        self.rewards.check_row(data.row(data.train[0]))
        self.latest: list[dict[str, Any]] = []  # the last batch's replies, to show
        self._drawn: dict[Example, np.ndarray] = {}  # each reply's log-probabilities when it was drawn
        self._reference: dict[Example, list[np.ndarray]] = {}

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
        rollouts.figures = self._summary(replies, scores) | self.rewards.logged
        rollouts.figures |= {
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
        figures = {"clipped": share * clipped.sum()}
        if self.beta:
            gap = self._reference[example][0] - now
            kl = ratio * (np.exp(gap) - gap - 1)  # weighted by the ratio, so that its gradient is unbiased
            loss, weights, figures["kl"] = loss + self.beta * kl, weights + self.beta * ratio * gap, share * kl.sum()
        return Term(share * loss.sum(), [share * weights], figures)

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
        seed = draw_seed(self.config.seed, step, engine.worker)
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
