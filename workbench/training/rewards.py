"""What scores a rollout: built-in rewards, a user's functions with TRL's signature, and an environment's own."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from workbench.config.common import CommonConfig
from workbench.config.settings import setting
from workbench.data import images
from workbench.data.images.pixels import open_image
from workbench.data.rows import Row
from workbench.data.schemas.messages import text_of
from workbench.errors import InputError
from workbench.replies import answers
from workbench.storage import read_json_object
from workbench.training.environments import Environment
from workbench.training.user_code import Lost, UserCode, child
from workbench.training.user_code.child import Fault

REFERENCE_COLUMNS = ("answer", "solution", "ground_truth", "reference")
CHOICES = "exact_match, final_number, regex:PATTERN, json, json:SCHEMA_FILE, tool_call, length:N or FILE.py:FUNCTION"
_CONTRACT = "It must return a finite number, or None, for each reply."


def reward_file(spec: str) -> str | None:
    """The Python file that a reward runs, or the schema that it reads."""
    kind, _, argument = spec.partition(":")
    if kind in ("regex", "length") or not argument:
        return None
    return argument if kind == "json" else spec.rpartition(":")[0]


@dataclass(frozen=True, kw_only=True)
class RewardConfig(CommonConfig):
    """What scores a rollout."""

    title = "Rollouts"

    reward: tuple[str, ...] = setting(
        (),
        "What scores a reply: exact_match, final_number, regex:PATTERN, json, json:SCHEMA_FILE, tool_call, "
        "length:CHARACTERS or FILE.py:FUNCTION.",
        path=reward_file,
    )
    reward_weight: tuple[float, ...] = setting((), "A weight for each reward, in their order. Default: 1.")
    reward_timeout: float = setting(
        1800.0, "Seconds after which a Python reward that has not answered stops the run.", above=0, resume=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reward_weight and len(self.reward_weight) != len(self.reward):
            counts = f"there are {len(self.reward_weight)} weights for {len(self.reward)} rewards"
            raise InputError("--reward-weight", counts, "Give one for each --reward, or none.")


@dataclass(frozen=True)
class Reply:
    """What a reward sees of a rollout."""

    row: Row
    text: str  # of the last turn: with its tags, without its stop token
    tokens: Sequence[int]  # all that were sampled
    messages: Sequence[dict[str, Any]] = ()  # in an environment: all turns after the prompt, with the tools' results
    episode: int | None = None  # its place in that environment


@dataclass(frozen=True)
class Reward:
    """One column of the scores."""

    name: str
    score: Callable[[Sequence[Reply]], Sequence[float | None]]
    needs_reference: bool = False


class Rewards:
    """The run's rewards, with their weights. An environment's own comes last, with a weight of 1."""

    def __init__(
        self, config: RewardConfig, code: UserCode | None = None, environment: Environment | None = None
    ) -> None:
        self.trainer_state = SimpleNamespace(global_step=0, max_steps=0)
        self.logged: dict[str, float] = {}  # what the functions gave to `log_metric`
        self._code, self._seconds = code or UserCode(), config.reward_timeout
        self._rewards = [self._load(spec) for spec in config.reward]
        self._weights = list(config.reward_weight or [1.0] * len(config.reward))
        if environment and environment.has_reward:
            self._rewards.append(Reward(environment.name, lambda replies: environment.rewards(_episodes(replies))))
            self._weights.append(1.0)
        names = [reward.name for reward in self._rewards]
        self.names = [name if names.count(name) == 1 else f"{name}_{place}" for place, name in enumerate(names, 1)]

    def check_rows(self, rows: Iterable[Row]) -> None:
        """Refuse the first row that lacks what a built-in reward compares with."""
        if any(reward.needs_reference for reward in self._rewards):
            for row in rows:
                reference(row)

    def score(self, replies: Sequence[Reply]) -> np.ndarray:
        """(replies, rewards). NaN stands for None: the reward doesn't apply."""
        scores = np.zeros((len(replies), len(self._rewards)))
        for column, reward in enumerate(self._rewards if replies else ()):
            scores[:, column] = _checked(reward, replies)
        return scores

    def total(self, scores: np.ndarray) -> np.ndarray:
        """Each reply's weighted sum; NaN where no reward applies."""
        return np.where(np.isnan(scores).all(axis=1), np.nan, np.nansum(scores * self._weights, axis=1))

    def describe(self, replies: Sequence[Reply], scores: np.ndarray) -> list[dict[str, Any]]:
        """For each reply, its text, its `reward` and its `rewards` by name, as JSON can hold them."""

        def plain(value: float) -> float | None:
            return None if math.isnan(value) else float(value)

        return [
            {
                "reply": reply.text,
                "reward": plain(total),
                "rewards": dict(zip(self.names, map(plain, row), strict=True)),
            }
            for reply, row, total in zip(replies, scores, self.total(scores), strict=True)
        ]

    def _load(self, spec: str) -> Reward:
        if reward_file(spec) is None or spec.startswith("json:"):
            return _built_in(spec)
        self._code.load(spec, "function", self._seconds, f"Give {CHOICES}.")
        return Reward(spec.rpartition(":")[2], functools.partial(self._call_as_trl, spec))

    def _call_as_trl(self, spec: str, replies: Sequence[Reply]) -> list[float | None]:
        opened = functools.cache(open_image)  # once for a group
        rows = [_as_in_trl(reply, opened) for reply in replies]
        columns: dict[str, Any] = {name: [row.get(name) for row in rows] for name in set().union(*rows)}
        columns["trainer_state"] = self.trainer_state
        values, logged = self._code.call(child.call_reward, spec, columns, _episodes(replies) or None, self._seconds)
        self.logged |= {f"reward/{name}": value for name, value in logged.items()}
        return values


def reference(row: Row) -> Any:
    """The answer that built-in rewards compare replies with."""
    for name in REFERENCE_COLUMNS:
        if row.content.get(name) is not None:
            return row.content[name]
    raise InputError(row.where, "has no answer to compare replies with", "Add an `answer` column.")


def prompt_text(row: Row) -> str:
    """The prompt's last message, to show beside its replies."""
    return text_of(row.content["prompt"][-1].get("content") or "")


def _episodes(replies: Sequence[Reply]) -> list[int]:
    return [reply.episode for reply in replies if reply.episode is not None]


def _as_in_trl(reply: Reply, opened: Callable[[str], Any]) -> dict[str, Any]:
    """One entry of each of a function's arguments. A prompt that was given as text stays text, as does its reply."""
    columns: dict[str, Any] = reply.row.content | {"completion_ids": reply.tokens}
    prompt = columns.pop("prompt")
    if shown := list(map(opened, images.sources(prompt))):
        columns |= {"images": shown, "image": shown[0]}
    if columns.pop("prompt_is_text", False) and not reply.messages:
        return columns | {"prompts": prompt_text(reply.row), "completions": reply.text}
    return columns | {
        "prompts": prompt,
        "completions": reply.messages or [{"role": "assistant", "content": reply.text}],
    }


def _built_in(spec: str) -> Reward:
    name, _, argument = spec.partition(":")

    def alone(check: Callable[[str], float]) -> Reward:
        return Reward(name, lambda replies: [check(reply.text) for reply in replies])

    def compared(check: Callable[[str, Any, Any], bool]) -> Reward:
        def score(replies: Sequence[Reply]) -> list[bool]:
            return [check(reply.text, reference(reply.row), reply.row.content.get("tools")) for reply in replies]

        return Reward(name, score, needs_reference=True)

    match name.replace("-", "_"), argument:
        case "exact_match", "":
            return compared(answers.exact_match)
        case "final_number", "":
            return compared(lambda text, wanted, tools: answers.same_final_number(text, wanted))
        case "tool_call", "":
            return compared(answers.same_tool_calls)
        case "json", _:
            schema = _read_schema(Path(argument)) if argument else None
            return alone(lambda text: answers.valid_json(text, schema))
        case "regex", _ if argument:
            pattern = _compile(argument)
            return alone(lambda text: bool(pattern.search(text)))
        case "length", _ if re.fullmatch(r"([1-9]\d{0,8})?", argument):
            size = int(argument or 100)
            return alone(lambda text: size / (size + abs(len(text) - size)))
    raise InputError("--reward", f"{spec!r} is not a reward", f"Give {CHOICES}.")


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern, re.DOTALL)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError("--reward", f"{pattern!r} is not a regular expression ({error})", "Repair it.") from None


def _read_schema(path: Path) -> dict[str, Any]:
    import jsonschema

    schema = read_json_object(path)
    try:
        jsonschema.validators.validator_for(schema).check_schema(schema)
    except jsonschema.SchemaError as error:
        raise InputError(path, f"is not a JSON schema ({error.message})", "Repair it.") from None
    return schema


def _checked(reward: Reward, replies: Sequence[Reply]) -> np.ndarray:
    """The reward's values, or an `InputError` that names the reward and the row."""

    def error(row: Row, what: str, fix: str = f"{_CONTRACT} Repair it.") -> InputError:
        return InputError(row.where, f"the reward {reward.name} {what}", fix)

    rows = dict.fromkeys(reply.row.where for reply in replies)
    among = "" if len(rows) == 1 else f" on the batch of {len(rows)} rows that starts here"
    try:
        values = reward.score(replies)
    except Lost as lost:
        raise error(replies[0].row, f"{lost}{among}", lost.fix) from None
    except Fault as fault:
        if len(rows) > 1:  # ask row by row, to name the one at fault
            for where in rows:
                _checked(reward, [reply for reply in replies if reply.row.where == where])
        raise error(replies[0].row, f"{fault}{among}") from None
    if len(values) != len(replies):
        raise error(replies[0].row, f"returned {len(values)} values for {len(replies)} replies")
    for reply, value in zip(replies, values, strict=True):
        if value is not None and not math.isfinite(value):
            raise error(reply.row, "returned NaN" if math.isnan(value) else f"returned {value}")
    return np.array(values, float)
