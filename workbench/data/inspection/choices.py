"""What there is to choose from in each source: columns to map, or agent logs to filter."""

from contextlib import suppress
from typing import NamedTuple

from workbench.config.data import DataConfig
from workbench.data import sources
from workbench.errors import InputError
from workbench.progress import OnProgress, Progress, ignore


class Choices(NamedTuple):
    columns: dict[str, list[str]]  # for each source that has any
    logs: list[sources.LogInfo]


def choices(config: DataConfig, on_progress: OnProgress = ignore) -> Choices:
    """A source that can't be read offers nothing, and hides no other's columns."""
    on_progress(Progress("Looking at the source"))
    found = Choices({}, [])
    for source in filter(None, (*config.data, config.val_data)):
        with suppress(InputError):  # the inspection reports it
            if logs := sources.log_overview(source, config):
                found.logs.extend(logs)
            elif columns := sources.column_names(source, config):
                found.columns[source] = columns
    return found
