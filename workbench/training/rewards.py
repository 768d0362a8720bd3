"""Rewards for GRPO: the built-in ones, and a user's functions with TRL's signature."""

import asyncio
import functools
import importlib.util
import inspect
import math
import re
import sys
import uuid
from collections.abc import Callable, Sequence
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

REFERENCE_COLUMNS = ("answer", "solution", "ground_truth", "reference")
_CHOICES = "exact_match, final_number, regex:PATTERN, json, json:SCHEMA_FILE, tool_call, length:N or FILE.py:FUNCTION"


def reward_file(spec: str) -> str | None:
    """The Python file that a reward runs, or the schema that it reads."""
    kind, _, argument = spec.partition(":")
    if kind in ("regex", "length") or not argument:
        return None
    return argument if kind == "json" else spec.rpartition(":")[0]


@dataclass(frozen=True, kw_only=True)
class RewardConfig(CommonConfig):
    """What scores a reply."""

    title = "GRPO"

    reward: tuple[str, ...] = setting(
        (),
        "What scores a reply: exact_match, final_number, regex:PATTERN, json, json:SCHEMA_FILE, tool_call, "
        "length:CHARACTERS or FILE.py:FUNCTION.",
        path=reward_file,
    )
    reward_weight: tuple[float, ...] = setting((), "A weight for each reward, in their order. Default: 1.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reward_weight and len(self.reward_weight) != len(self.reward):
            counts = f"there are {len(self.reward_weight)} weights for {len(self.reward)} rewards"
            raise InputError("--reward-weight", counts, "Give one for each --reward, or none.")


@dataclass(frozen=True)
class Reply:
    row: Row
    text: str  # with its tags, without its stop token
    tokens: Sequence[int]


@dataclass(frozen=True)
class Reward:
    name: str
    score: Callable[[Sequence[Reply]], Any]
    needs_reference: bool = False


class Rewards:
    """The run's rewards, with their weights."""

    def __init__(self, config: RewardConfig) -> None:
        self.config = config
        self.trainer_state = SimpleNamespace(global_step=0, max_steps=0)
        self.logged: dict[str, float] = {}  # what the functions gave to `log_metric`
        if not self.config.reward:
            raise InputError("--reward", "GRPO needs a reward", f"Give {_CHOICES}.")
        self._rewards = [self._load(spec) for spec in self.config.reward]
        names = [reward.name for reward in self._rewards]
        self.names = [name if names.count(name) == 1 else f"{name}_{place}" for place, name in enumerate(names, 1)]

    def check_row(self, row: Row) -> None:
        if any(reward.needs_reference for reward in self._rewards):
            reference(row)

    def score(self, replies: Sequence[Reply]) -> np.ndarray:
        """A row for each reply and a column for each reward. NaN stands for None: the reward doesn't apply."""
        return np.stack([_checked(reward, replies) for reward in self._rewards], axis=1)

    def total(self, scores: np.ndarray) -> np.ndarray:
        """The weighted sums; NaN where no reward applies."""
        sums = np.nansum(scores * np.array(self.config.reward_weight or 1.0), axis=1)
        return np.where(np.isnan(scores).all(axis=1), np.nan, sums)

    def describe(self, replies: Sequence[Reply], scores: np.ndarray) -> list[dict[str, Any]]:
        def plain(value: float) -> float | None:
            return None if math.isnan(value) else float(value)

        return [
            {
                "reply": reply.text,
                "reward": plain(total),
                "rewards": dict(zip(self.names, map(plain, own), strict=True)),
            }
            for reply, own, total in zip(replies, scores, self.total(scores), strict=True)
        ]

    def _load(self, spec: str) -> Reward:
        file = reward_file(spec)
        if file is None or spec.startswith("json:"):
            return _built_in(spec)
        name = spec.rpartition(":")[2]
        function = _import_function(Path(file), name)
        return Reward(name, lambda replies: self._call_as_trl(function, replies))

    def _call_as_trl(self, function: Callable[..., Any], replies: Sequence[Reply]) -> Any:
        opened = functools.cache(open_image)  # once for a group
        rows = [_as_in_trl(reply, opened) for reply in replies]
        offered = {name: [row.get(name) for row in rows] for name in {name for row in rows for name in row}} | {
            "trainer_state": self.trainer_state,
            "log_metric": lambda name, value: self.logged.update({f"reward/{name}": float(value)}),
            "log_extra": lambda column, values: None,
        }
        taken = inspect.signature(function).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values()):
            offered = {name: value for name, value in offered.items() if name in taken}
        result = function(**offered)
        return asyncio.run(result) if inspect.iscoroutine(result) else result


def reference(row: Row) -> Any:
    for name in REFERENCE_COLUMNS:
        if row.content.get(name) is not None:
            return row.content[name]
    raise InputError(row.where, "has no answer to compare replies with", "Add an `answer` column.")


def prompt_text(row: Row) -> str:
    """The prompt's last message, to show beside its replies."""
    return text_of(row.content["prompt"][-1].get("content") or "")


def _as_in_trl(reply: Reply, opened: Callable[[str], Any]) -> dict[str, Any]:
    """One entry of each of a function's arguments. A prompt that was given as text stays text, as does its reply."""
    columns: dict[str, Any] = reply.row.content | {"completion_ids": reply.tokens}
    prompt, completion = columns.pop("prompt"), [{"role": "assistant", "content": reply.text}]
    if shown := list(map(opened, images.sources(prompt))):
        columns |= {"images": shown, "image": shown[0]}
    if columns.pop("prompt_is_text", False):
        return columns | {"prompts": prompt_text(reply.row), "completions": reply.text}
    return columns | {"prompts": prompt, "completions": completion}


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
    raise InputError("--reward", f"{spec!r} is not a reward", f"Give {_CHOICES}.")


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


def _import_function(path: Path, name: str) -> Callable[..., Any]:
    spec = importlib.util.spec_from_file_location(f"reward_{uuid.uuid4().hex}", path)
    if not (path.is_file() and spec and spec.loader):
        raise InputError(path, "is not a Python file", f"Give {_CHOICES}.")
    if str(path.parent) not in sys.path:  # it may import its neighbours, as a script may
        sys.path.append(str(path.parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise InputError(path, f"can't be imported ({type(error).__name__}: {error})", "Repair the file.") from None
    if not callable(getattr(module, name, None)):
        raise InputError(path, f"has no function {name!r}", "Check the name after the colon.")
    return getattr(module, name)


def _checked(reward: Reward, replies: Sequence[Reply]) -> np.ndarray:
    def fault(row: Row, what: str) -> InputError:
        fix = "It must return a finite number, or None, for each reply. Repair it, then resume."
        return InputError(row.where, f"the reward {reward.name} {what}", fix)

    try:
        values = [None if value is None else float(value) for value in reward.score(replies)]
    except InputError:
        raise
    except Exception as error:
        rows = {reply.row.where: reply.row for reply in replies}
        if len(rows) > 1:  # ask row by row, to name the one at fault
            for where in rows:
                _checked(reward, [reply for reply in replies if reply.row.where == where])
        among = "" if len(rows) == 1 else f" on the batch of {len(rows)} rows that starts here"
        raise fault(replies[0].row, f"raised {type(error).__name__}: {error}{among}") from error
    if len(values) != len(replies):
        raise fault(replies[0].row, f"returned {len(values)} values for {len(replies)} replies")
    for reply, value in zip(replies, values, strict=True):
        if value is not None and not math.isfinite(value):
            raise fault(reply.row, "returned NaN" if math.isnan(value) else f"returned {value}")
    return np.array(values, float)
