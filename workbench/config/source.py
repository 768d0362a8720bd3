"""How a source is read: which part of it, which columns, which agent logs."""

import codecs
import datetime
import io
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from workbench.config import mix
from workbench.config.settings import Settings, describe, flag, setting
from workbench.errors import InputError

Use = Literal["train", "context", "drop"]


@dataclass(frozen=True, kw_only=True)
class LogConfig(Settings):
    """Which agent logs are read, and what of them is trained."""

    title = "Agent logs"

    log_project: tuple[str, ...] = setting(
        (), "Read only logs whose project folder contains this text.", free_text=True
    )
    log_model: tuple[str, ...] = setting(
        (), "Train only replies from a model whose name contains this text.", free_text=True
    )
    log_since: str | None = setting(None, "Read only logs begun on or after this day (YYYY-MM-DD).")
    log_until: str | None = setting(None, "Read only logs begun on or before this day (YYYY-MM-DD).")
    aborted_turns: Use = setting(
        "context", "Replies that were cut short: train them, keep them untrained, or drop them."
    )
    failed_calls: Literal["auto", "train", "context", "drop"] = setting(
        "auto", "Calls that failed, were refused or break their schema. Auto: only those that ran and failed train."
    )
    subagents: bool = setting(False, "Also read the conversations of sub-agents, each as a row of its own.")
    tools_file: str | None = setting(
        None, "A JSON file of tool definitions for logs. Default: inferred from the calls.", path=True
    )

    captures: str | None = setting(
        None,
        "A folder of agents' captured prompts and tools, or none. Default: those kept.",
        path=True,
        cache_key=False,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("log_since", "log_until"):
            if day := getattr(self, name):
                try:
                    object.__setattr__(self, name, datetime.date.fromisoformat(day.strip()).isoformat())
                except ValueError:
                    raise InputError(flag(name), f"{day!r} is not a date", "Write it as 2026-01-31.") from None
        if self.log_since and self.log_until and self.log_since > self.log_until:
            raise InputError("--log-since", "lies after --log-until", "Swap the two days.")


@dataclass(frozen=True, kw_only=True)
class SourceConfig(LogConfig):
    """All that decides which rows a source gives."""

    title = "Reading"

    subset: str | None = setting(None, "The config of a Hub dataset, or the sheet of a workbook.", free_text=True)
    split: str | None = setting(None, "The split of a Hub dataset or folder to read. Default: train.", free_text=True)
    columns: tuple[str, ...] = setting(
        (), "What a column holds, as FIELD=COLUMN: prompt=Frage, response=Antwort.", free_text=True
    )
    encoding: str | None = setting(None, "The encoding of text files, such as cp1252. Default: detected.")
    fetch_images: bool = setting(False, "Download the images that rows give as web addresses.")
    source_options: tuple[str, ...] = setting(
        (), "An option for one source of a mix, as SOURCE:OPTION=VALUE: faq.csv:columns=prompt=Frage.", free_text=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            io.TextIOWrapper(io.BytesIO(), codecs.lookup(self.encoding or "utf-8").name).read()
        except (LookupError, ValueError):
            raise InputError(
                "--encoding",
                f"{self.encoding!r} is not a text encoding",
                "Give one such as utf-8, cp1252 or shift_jis.",
            ) from None
        for option in map(mix.SourceOption.parse, self.source_options):
            describe(SourceConfig)[option.name].parse(option.value)

    def for_source(self, source: str) -> Self:
        """These options, with those that the source has for itself in their place."""
        if not self.source_options:
            return self
        changes: dict[str, Any] = {
            name: values if describe(SourceConfig)[name].repeated else values[-1]
            for name, values in mix.options_for(source, self.source_options).items()
        }
        return replace(self, source_options=(), **changes)

    def unmatched_source_names(self, sources: Iterable[str]) -> list[str]:
        options, sources = map(mix.SourceOption.parse, self.source_options), list(sources)
        return list(dict.fromkeys(option.source for option in options if not any(map(option.is_for, sources))))

    @property
    def is_mix(self) -> bool:
        """Whether these options serve several sources, so that a column mapping may be meant for another."""
        return False

    @property
    def data_kind(self) -> str:
        """What the rows are read for. With "prompt", a row keeps its other columns, for reward functions."""
        return "supervised"
