"""Flags made from groups of settings, and settings from flags."""

import argparse
import functools
from collections.abc import Collection
from typing import Any

from workbench.config.settings import Setting, Settings, describe, flag
from workbench.errors import InputError


def add_settings(parser: argparse.ArgumentParser, group: type[Settings], only: Collection[str] | None = None) -> None:
    sections: dict[str, Any] = {}
    for name, setting in describe(group).items():
        if only is not None and name not in only:
            continue
        if setting.group not in sections:
            sections[setting.group] = parser.add_argument_group(setting.group or None)
        text = setting.help
        options: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        if setting.kind is not bool:
            metavar = "|".join(map(str, setting.choices)) or {int: "N", float: "X"}.get(setting.kind)
            options = {"action": "append" if setting.repeated else "store", "metavar": metavar}
            options["type"] = functools.partial(_checked, setting)
        if setting.repeated:
            text += " May be repeated."
        if "Default" not in text and setting.default != "":
            text += f" Default: {_shown(setting.default)}."
        sections[setting.group].add_argument(
            flag(name), default=argparse.SUPPRESS, help=text.replace("%", "%%"), **options
        )


def given_settings(arguments: argparse.Namespace, group: type[Settings]) -> dict[str, Any]:
    """Only the settings whose flags were typed, so that they can be laid over a saved config."""
    return {name: value for name, value in vars(arguments).items() if name in describe(group)}


def _shown(default: Any) -> str:
    if isinstance(default, bool):
        return "on" if default else "off"
    if isinstance(default, tuple):
        return ", ".join(map(str, default)) or "none"
    return "none" if default is None else str(default)


def _checked(setting: Setting, text: str) -> str:
    if setting.name == "method" and text.lower() == "qlora":
        raise InputError("--method", "QLoRA is LoRA on a quantized model", "Give --method lora --bits 4.")
    setting.parse(text)
    return text
