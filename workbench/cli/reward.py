"""`workbench reward`: see what GRPO's rewards give to some replies, before training with them."""

import argparse
import dataclasses
import json

from workbench.cli.flags import add_settings, given_settings
from workbench.config.data import DataConfig
from workbench.config.settings import describe
from workbench.config.train import TrainConfig
from workbench.terminal import printing_aside


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--reply", action="append", default=[], help="A reply to score. Default: the row's answer.")
    parser.add_argument("--row", type=int, default=0, metavar="N", help="The row whose prompt is answered, from 0.")
    parser.add_argument("--json", action="store_true", help="Print one JSON value.")
    add_settings(parser, TrainConfig, only=["reward", "reward_weight", "max_new_tokens", *describe(DataConfig)])


def run(arguments: argparse.Namespace) -> None:
    from workbench.training.reward_preview import try_rewards

    config = TrainConfig.from_dict(given_settings(arguments, TrainConfig) | {"objective": "grpo"})
    with printing_aside():
        trial = try_rewards(config, arguments.reply, arguments.row)
    if arguments.json:
        print(json.dumps(dataclasses.asdict(trial)))
        return
    print(f"Prompt: {trial.prompt!r}\nAnswer: {trial.reference!r}")
    for tried in trial.replies:
        parts = ", ".join(f"{name} {_number(value)}" for name, value in tried["rewards"].items())
        print(f"{_number(tried['reward']):>6}  {tried['reply']!r}  ({parts})")


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.3g}"
