"""What of the settings goes into the name of the prepared data's cache."""

from typing import Any

from workbench.config.data import DataConfig
from workbench.config.settings import Settings, describe
from workbench.config.source import SourceConfig

# The first caches were named after these values, in this order. Never add to them: see `_key`.
_FIRST_READING = (
    *("log_project", "log_model", "log_since", "log_until", "aborted_turns", "failed_calls", "subagents", "tools_file"),
    *("subset", "split", "columns", "encoding", "fetch_images"),
)
_FIRST_TOKENIZING = ("replies", "reasoning", "dedupe", "redact")


def reading_key(config: SourceConfig) -> list[Any]:
    """The values that decide which rows a source gives."""
    return _key(config, _FIRST_READING, list(describe(SourceConfig)))


def tokenizing_key(config: DataConfig) -> list[Any]:
    """The values that decide which tokens those rows give."""
    return _key(
        config, _FIRST_TOKENIZING, [name for name in describe(DataConfig) if name not in describe(SourceConfig)]
    )


def _key(config: Settings, first: tuple[str, ...], names: list[str]) -> list[Any]:
    """A later setting counts only away from its default, so adding one leaves every existing cache valid."""
    key = [getattr(config, name) for name in first]
    for name in sorted(set(names) - set(first)):
        setting, value = describe(type(config))[name], getattr(config, name)
        if setting.cache_key and value != setting.default:
            key.append({name: value})
    return key
