"""Rollouts: the model answers prompts, perhaps over many turns with tools, and what it did is scored.

Without an environment a rollout is one reply. In an environment, all rollouts of a step take each turn in one batch:

    prompt → reply → tool results → reply → ... until a reply calls no tool, or --max-turns, or --max-length

Each turn's prompt is rendered as it would be at inference, and the tokens that were sampled after it are trained.
While a prompt continues the tokens so far, the trajectory is one sequence. Where it doesn't, because the template
rewrites history or spells a call differently, a new sequence starts, and packing shares what the two have in common.
"""

import itertools
import json
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.config.settings import setting
from workbench.data.examples import Example, TokenSequence
from workbench.data.packing import common_prefix
from workbench.data.rows import Row
from workbench.data.schemas.messages import text_of
from workbench.engines.protocol import Engine, Sampling
from workbench.errors import InputError
from workbench.models import length_limit
from workbench.replies.parsing import Message, Tools, has_broken_call, parse_reply
from workbench.training.environments import Environment, EnvironmentConfig
from workbench.training.generation import generate, sampling_seed
from workbench.training.objectives.base import Workload
from workbench.training.rewards import Reply, RewardConfig, Rewards, prompt_text
from workbench.training.user_code import Abandoned, UserCode
from workbench.training.user_code.child import Content

if TYPE_CHECKING:
    from workbench.training.data import TrainingData
    from workbench.training.loop import Trainer

_MALFORMED = "Error: that tool call is malformed. Write it again, with a tool's name and valid arguments."
# For the fit check, which runs no user's code: the tokens of the tools' definitions, and a result's characters in one.
_DEFINITION_TOKENS, _CHARACTERS_IN_A_TOKEN = 1000, 3

CHARTS = {
    "Reward": {"training": "reward", "validation": "val_reward"},
    "Reply length": {"tokens": "completion_length"},
    "Turns": {"training": "turns", "validation": "val_turns"},
    "Tool calls in a rollout": {"calls": "tool_calls", "errors": "tool_errors"},
}


@dataclass(frozen=True, kw_only=True)
class RolloutConfig(EnvironmentConfig, RewardConfig):
    """For objectives that train on what the model itself writes."""

    title = "Rollouts"

    max_prompt_length: int | None = setting(
        None, "Longest prompt in tokens. Default: what leaves room for the reply.", least=8
    )
    temperature: float = setting(1.0, "How freely replies are sampled.", above=0, sweep=True)


def rollout_workload(config: RolloutConfig) -> Workload:
    """Of one rollout for each prompt."""
    workload = Workload(new_tokens=config.max_new_tokens, max_prompt_length=config.max_prompt_length)
    if not config.environment:
        return workload
    turn = config.max_new_tokens + config.max_tool_output // _CHARACTERS_IN_A_TOKEN
    return replace(workload, tool_tokens=_DEFINITION_TOKENS + (config.max_turns - 1) * turn, needs_data=False)


@dataclass(eq=False)
class Trajectory:
    """One rollout. The trained tokens of its `sequences` are those that the model sampled, and no others."""

    index: int  # of its row in the data
    row: Row  # with what the environment added to its prompt
    prompt: TokenSequence  # of its next turn
    tools: Tools = None
    sequences: list[TokenSequence] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)  # in an environment: all after the prompt
    replies: list[str] = field(default_factory=list)  # the text of each turn
    transcript: list[dict[str, Any]] = field(default_factory=list)  # in an environment: those and the results, to show
    tool_calls: int = 0
    tool_errors: int = 0
    truncated: bool = False  # a reply hit --max-new-tokens, or the next turn would not fit in --max-length
    scores: np.ndarray = field(default_factory=lambda: np.zeros(0))  # one for each reward; NaN where it has none

    @property
    def tokens(self) -> list[int]:
        """Those that were sampled."""
        return [token for sequence in self.sequences for token in sequence.tokens[sequence.trained].tolist()]

    def add_reply(self, tokens: list[int], text: str) -> None:
        """Record what was sampled after `prompt`."""
        trained = np.zeros(len(self.prompt), bool)
        last = self.sequences[-1] if self.sequences else None
        if last and common_prefix(last.identities, self.prompt.identities) == len(last):
            trained[: len(last)] = self.sequences.pop().trained
        self.sequences.append(TokenSequence(self.prompt.tokens, trained, self.prompt.images).followed_by(tokens))
        self.replies.append(text)

    def add_result(self, message: Message, failed: bool) -> None:
        """Record the answer to one of the last reply's calls."""
        self.messages.append(message)
        self.transcript.append({"role": "tool", "text": text_of(message["content"]), "failed": failed})
        self.tool_calls += 1
        if failed:
            self.tool_errors += 1

    def as_reply(self, episode: int | None = None) -> Reply:
        """As the rewards take it."""
        return Reply(self.row, self.replies[-1], self.tokens, self.messages, episode)


class Rollouts:
    """Makes and scores an objective's trajectories. A user's code is loaded at once, so that its faults show early."""

    def __init__(self, config: RolloutConfig, data: "TrainingData | None") -> None:
        if data is None:
            raise InputError("data", "rollouts need rows and a tokenizer", "Pass what `prepare` returns.")
        self._config, self._data, self._code = config, data, UserCode()
        self._environment = Environment(config, self._code, config.reward_timeout) if config.environment else None
        self.rewards = Rewards(config, self._code, self._environment)
        self.rewards.check_rows(map(data.row, itertools.chain(data.train, data.validation)))

    def attach(self, trainer: "Trainer") -> None:
        """Let the rewards know the run's length, and let a stop end the wait for one that hangs."""
        self.rewards.trainer_state.max_steps = trainer.steps
        self._code.should_stop = lambda: trainer.stop_reason is not None

    def run(
        self, engine: Engine, prompts: Sequence[Example], count: int, temperature: float, step: int
    ) -> list[Trajectory]:
        """`count` trajectories for each prompt in turn. Each rank makes those of its prompts, and then all have all."""
        if step:
            self.rewards.trainer_state.global_step = step - 1
        share = [prompt for prompt in prompts[engine.worker :: engine.workers] for _ in range(count)]
        by_rank = list(map(iter, _on_every_rank(engine, lambda: self._roll_out(engine, share, temperature, step))))
        trajectories = [next(by_rank[place % engine.workers]) for place in range(len(prompts)) for _ in range(count)]
        if not self._environment:  # no episode ties a reply to its rank, so the first rank's rewards see all at once
            replies = [trajectory.as_reply() for trajectory in trajectories] if engine.worker == 0 else []
            _set_scores(trajectories, _on_every_rank(engine, lambda: self.rewards.score(replies))[0])
        return trajectories

    def total_rewards(self, trajectories: list[Trajectory]) -> np.ndarray:
        """Each one's weighted sum of rewards; NaN where it has none."""
        return self.rewards.total(_scores(trajectories))

    def metrics(self, trajectories: list[Trajectory]) -> dict[str, float]:
        """Means over the trajectories."""
        columns: dict[str, Any] = {}
        if self.rewards.names:
            columns["reward"] = self.total_rewards(trajectories)
            columns |= zip((f"reward/{name}" for name in self.rewards.names), _scores(trajectories).T, strict=True)
        columns["completion_length"] = [len(trajectory.tokens) for trajectory in trajectories]
        columns["truncated"] = [trajectory.truncated for trajectory in trajectories]
        if self._environment:
            columns["turns"] = [len(trajectory.replies) for trajectory in trajectories]
            columns["tool_calls"] = [trajectory.tool_calls for trajectory in trajectories]
            columns["tool_errors"] = [trajectory.tool_errors for trajectory in trajectories]
        means = np.ma.masked_invalid(np.array(list(columns.values()), float)).mean(axis=1).filled(0)
        return dict(zip(columns, means.tolist(), strict=True))

    def describe(self, trajectories: list[Trajectory], step: int) -> list[dict[str, Any]]:
        """As `Run.rollouts` gives them."""
        records = self.rewards.describe([trajectory.as_reply() for trajectory in trajectories], _scores(trajectories))
        for record, trajectory in zip(records, trajectories, strict=True):
            record.update(step=step, row=trajectory.index, prompt=prompt_text(trajectory.row))
            record.update(truncated=trajectory.truncated)
            if self._environment:
                record.update(turns=len(trajectory.replies), tool_errors=trajectory.tool_errors)
                record.update(transcript=trajectory.transcript)
        return records

    def _roll_out(self, engine: Engine, prompts: list[Example], temperature: float, step: int) -> list[Trajectory]:
        trajectories = [Trajectory(prompt.row, self._data.row(prompt), prompt.sequences[0]) for prompt in prompts]
        if not self._environment:
            self._take_turn(engine, trajectories, temperature, sampling_seed(self._config.seed, step, engine.worker))
        elif self._play(engine, self._environment, trajectories, temperature, step):
            replies = [trajectory.as_reply(episode) for episode, trajectory in enumerate(trajectories)]
            _set_scores(trajectories, self.rewards.score(replies))
        else:
            _set_scores(trajectories, np.full((len(trajectories), len(self.rewards.names)), np.nan))
        return trajectories

    def _take_turn(self, engine: Engine, trajectories: list[Trajectory], temperature: float, seed: int) -> None:
        renderer = self._data.renderer
        stop_tokens, has_turns = tuple(renderer.stop_tokens), self._environment is not None
        sampling = Sampling(
            self._config.max_new_tokens, temperature, stop_tokens=stop_tokens, seed=seed, keep_cache=has_turns
        )
        replies = generate(engine, [trajectory.prompt for trajectory in trajectories], sampling)
        for trajectory, tokens in zip(trajectories, replies, strict=True):
            trajectory.add_reply(tokens, renderer.decode_reply(trajectory.prompt, tokens))
            trajectory.truncated = tokens[-1] not in sampling.stop_tokens

    def _play(
        self, engine: Engine, environment: Environment, trajectories: list[Trajectory], temperature: float, step: int
    ) -> bool:
        """Take all turns. Returns whether the episodes are still there to be scored."""
        limit = length_limit(engine.config) - self._config.max_new_tokens  # of a turn's prompt
        self._start(environment, trajectories, limit)
        active = dict(enumerate(trajectories))  # by episode
        for turn in range(self._config.max_turns):
            if turn:
                active = {
                    episode: trajectory for episode, trajectory in active.items() if self._go_on(trajectory, limit)
                }
            seed = sampling_seed(self._config.seed, step, engine.worker, turn)
            self._take_turn(engine, list(active.values()), temperature, seed)
            if not _answer_calls(environment, active):
                return False
        return True

    def _start(self, environment: Environment, trajectories: list[Trajectory], limit: int) -> None:
        rows = [trajectory.row for trajectory in trajectories]
        tools = [environment.tools(row) for row in rows]
        columns = [{name: value for name, value in row.content.items() if name != "prompt_is_text"} for row in rows]
        for trajectory, offered, observation in zip(trajectories, tools, environment.reset(rows, columns), strict=True):
            *earlier, last = trajectory.row.content["prompt"]
            prompt = [*earlier, last | {"content": _joined(last["content"], observation)}]
            trajectory.row = replace(trajectory.row, content=trajectory.row.content | {"prompt": prompt})
            trajectory.tools = offered or None
            trajectory.prompt = self._data.renderer.prompt_sequence(prompt, trajectory.tools)
            if len(trajectory.prompt) > limit:
                what = f"with the environment's tools its prompt has {len(trajectory.prompt)} tokens, and {limit} fit"
                raise InputError(trajectory.row.where, what, "Raise --max-length, or lower --max-new-tokens.")

    def _go_on(self, trajectory: Trajectory, limit: int) -> bool:
        """Render the next turn's prompt, if there is a result to answer and room to do so."""
        if trajectory.messages[-1]["role"] == "assistant":
            return False
        try:
            messages = trajectory.row.content["prompt"] + trajectory.messages
            trajectory.prompt = self._data.renderer.prompt_sequence(messages, trajectory.tools)
        except InputError as error:  # the model made calls that the template can't write, such as several at once
            trajectory.add_result({"role": "user", "content": f"Error: {error.what}."}, failed=True)
            return False
        trajectory.truncated = len(trajectory.prompt) > limit
        return not trajectory.truncated


def _answer_calls(environment: Environment, active: dict[int, Trajectory]) -> bool:
    """Parse each last reply, and add the results of its calls. Returns whether the episodes are still there."""
    calls, malformed = [], []
    for episode, trajectory in active.items():
        message = _encodable(parse_reply(trajectory.replies[-1], trajectory.tools))
        trajectory.messages.append(message)
        trajectory.transcript.append({"role": "assistant", "text": trajectory.replies[-1]})
        functions = [call["function"] for call in message.get("tool_calls", ())]
        calls += [(episode, function["name"], function["arguments"]) for function in functions]
        if has_broken_call(message) and not trajectory.truncated:
            malformed.append(trajectory)
    results = environment.call_tools(calls) if calls else []
    if results is None:
        for episode, name, _ in calls:
            active[episode].add_result({"role": "tool", "name": name, "content": "Error: the environment ended."}, True)
        return False
    for (episode, name, _), result in zip(calls, results, strict=True):
        active[episode].add_result({"role": "tool", "name": name, "content": result.content}, result.failed)
    for trajectory in malformed:  # not as a tool's message: many templates refuse one that follows no call
        trajectory.add_result({"role": "user", "content": _MALFORMED}, failed=True)
    return True


def _encodable(message: Message) -> Message:
    """An escape in a call's JSON may stand for half a surrogate pair, which no tokenizer takes."""
    return json.loads(json.dumps(message, ensure_ascii=False).encode(errors="replace"))


def _joined(first: Content, second: Content) -> Content:
    if isinstance(first, str) and isinstance(second, str):
        return first + second
    parts = [[{"type": "text", "text": text}] if isinstance(text, str) else text for text in (first, second) if text]
    return list(itertools.chain(*parts))


def _scores(trajectories: list[Trajectory]) -> np.ndarray:
    return np.stack([trajectory.scores for trajectory in trajectories])  # (trajectories, rewards)


def _set_scores(trajectories: list[Trajectory], scores: np.ndarray) -> None:
    for trajectory, row in zip(trajectories, scores, strict=True):
        trajectory.scores = row


def _on_every_rank(engine: Engine, work: Callable[[], Any]) -> list[Any]:
    """Each rank's result. A fault of the user's code is raised on all, so that they leave together."""
    try:
        result = work()
    except (InputError, Abandoned) as error:
        result = error
    results = _from_every_rank(engine, result)
    if errors := [result for result in results if isinstance(result, Exception)]:
        raise errors[0]
    return results


def _from_every_rank(engine: Engine, value: Any) -> list[Any]:
    """Each rank's value. The engines can only sum over ranks, so each writes its bytes into a table of zeros."""
    if engine.workers == 1:
        return [value]
    content = np.frombuffer(pickle.dumps(value), np.uint8)
    sizes = np.zeros(engine.workers, np.float32)
    sizes[engine.worker] = len(content) // 1024 + 1  # in KiB, which float32 holds exactly
    table = np.zeros((engine.workers, 1024 * int(engine.sum_over_workers(sizes).max())), np.float32)
    table[engine.worker, : len(content)] = content
    return [pickle.loads(row.astype(np.uint8).tobytes()) for row in engine.sum_over_workers(table)]
