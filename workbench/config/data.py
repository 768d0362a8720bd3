"""Which data is used, and how it becomes tokens."""

from dataclasses import dataclass
from typing import Literal

from workbench.config.model import ModelConfig
from workbench.config.settings import setting
from workbench.config.source import SourceConfig
from workbench.errors import InputError

DataKind = Literal["supervised", "preference", "unpaired", "prompt"]


@dataclass(frozen=True, kw_only=True)
class DataConfig(SourceConfig, ModelConfig):
    """All that decides a run's examples."""

    title = "Data"

    data: tuple[str, ...] = setting(
        (),
        "A file, a folder, a Hub dataset, or the name of an imported set or sample.",
        path=True,
        resume=True,
        cache_key=False,
    )
    data_weights: tuple[float, ...] = setting(
        (),
        "For each set in turn, how often an epoch holds it: 2 is twice, 0.5 a random half.",
        above=0,
        most=1000,
        cache_key=False,
    )
    val_data: str | None = setting(
        None, "Data to validate on, in place of a share of the training data.", path=True, resume=True, cache_key=False
    )
    val_fraction: float | None = setting(
        None,
        "Share held out for validation. Default: the set's own validation part, or 0.05.",
        least=0,
        most=0.9,
        cache_key=False,
    )
    chat_template: str | None = setting(
        None, "A Jinja file in place of the model's chat template, or 'plain'.", path=True, cache_key=False
    )
    tool_format: Literal["auto", "tags"] = setting(
        "auto",
        "Auto: the template's own way to write tools, if it has one. Tags: always <tool_call> tags.",
        cache_key=False,
    )
    replies: Literal["all", "last"] = setting("all", "Train every reply of a conversation, or only its last.")
    reasoning: Literal["keep", "drop"] = setting("keep", "Train replies with their reasoning, or without.")
    thinking: Literal["auto", "on", "off"] = setting(
        "auto", "Whether prompts ask for reasoning. Auto: if most rows have it, else as the template has it."
    )
    shorten_preamble: bool = setting(False, "Let windows shorten the system prompt and drop tools, where they must.")
    token_budget: int | None = setting(
        None, "Train on the best part of the data that costs this many tokens an epoch.", least=1, cache_key=False
    )
    dedupe: Literal["off", "exact", "near"] = setting("off", "Leave out exact duplicates, or near ones as well.")
    redact: bool = setting(False, "Replace keys, tokens, e-mail addresses and home paths with placeholders.")
    skip_bad_rows: bool = setting(
        False, "Leave out rows that can't be used, instead of stopping at the first.", cache_key=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.data_weights and len(self.data_weights) != len(self.data):
            counts = f"{len(self.data_weights)} given for {len(self.data)} sets of data"
            raise InputError("--data-weights", counts, "Give one weight for each set, or none.")
        if self.val_data and self.val_fraction:
            raise InputError("--val-fraction", "contradicts --val-data", "Give one of the two.")

    @property
    def is_mix(self) -> bool:
        return len(self.data) > 1 or bool(self.val_data)

    @property
    def data_kind(self) -> str:
        """What the rows are to become: a `DataKind`, or "any" for that of the first row."""
        return "any"
