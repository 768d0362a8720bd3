"""Trying rewards on a few replies, with no model loaded."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from workbench.config.train import TrainConfig
from workbench.data.rows import Row
from workbench.errors import InputError
from workbench.progress import OnProgress, ignore
from workbench.replies.answers import as_message
from workbench.training.data import load_data
from workbench.training.rewards import CHOICES, Reply, Rewards, prompt_text, reference


@dataclass(frozen=True)
class RewardPreview:
    """What `try_rewards` found."""

    prompt: str
    reference: str  # empty where the row has none
    replies: list[dict[str, Any]]  # each with `reply`, its `reward`, and `rewards` by name


def try_rewards(
    config: TrainConfig, replies: Sequence[str] = (), row: int = 0, on_progress: OnProgress = ignore
) -> RewardPreview:
    """Score replies to one row's prompt just as training would. Without any, score the row's own answer."""
    config = config.replace(
        objective="grpo", val_fraction=0, val_data=None, data_weights=(), patience=None, environment=None
    )
    if not config.reward:
        raise InputError("--reward", "there is none to try", f"Give {CHOICES}.")
    rewards, data = Rewards(config), load_data(config, on_progress)
    if not 0 <= row < len(data.train):
        raise InputError("--row", f"there is no row {row}", f"Give 0 to {len(data.train) - 1}.")
    chosen, answer = data.row(data.train[row]), ""
    with suppress(InputError):
        answer = _as_reply(chosen)
    if not (replies or answer):
        raise InputError(chosen.where, "has no answer of its own to score", "Give a reply.")
    tried = [Reply(chosen, text, data.renderer.encoder.tokens(text).tolist()) for text in replies or [answer]]
    return RewardPreview(prompt_text(chosen), answer, rewards.describe(tried, rewards.score(tried)))


def _as_reply(row: Row) -> str:
    """The row's answer as a model would write it."""
    answer = reference(row)
    if isinstance(answer, str):
        return answer
    message = as_message(answer)
    calls = (json.dumps(call.get("function", call), ensure_ascii=False) for call in message.get("tool_calls", ()))
    return "\n".join([message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]).strip()
