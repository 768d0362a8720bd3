"""Canonical rows after redaction and the removal of duplicates, for use outside a run."""

from collections.abc import Callable, Iterator
from pathlib import Path

from workbench.config.data import DataConfig
from workbench.data import sources
from workbench.data.quality import duplicates
from workbench.data.rows import Problem, Row
from workbench.data.sources import library
from workbench.data.tokenization import pipeline
from workbench.progress import OnProgress, ignore

OnProblem = Callable[[Problem], None]


def clean_rows(config: DataConfig, part: str, on_problem: OnProblem, on_progress: OnProgress = ignore) -> Iterator[Row]:
    """The rows that the options keep. Each one that they don't is reported."""
    finder = duplicates.Finder()
    for source in config.data:
        if part != "train" and part not in sources.parts(source, config):
            continue
        for item in pipeline.read(config, (source, part), on_progress):
            if isinstance(item, Row) and config.dedupe != "off":
                item = pipeline.duplicate_problem(config, item, finder.add(item.content)) or item
            if isinstance(item, Row):
                yield item
            else:
                on_problem(item)


def keep(
    config: DataConfig, name: str | None, replace: bool = False, on_progress: OnProgress = ignore
) -> tuple[str, list[Problem]]:
    """Keep the rows of every part as an imported set. Returns its name, and the problems met."""
    problems: list[Problem] = []
    parts = dict.fromkeys(part for source in config.data for part in sources.parts(source, config)) or ["train"]
    rows = {part: clean_rows(config, part, problems.append, on_progress) for part in parts}
    origin = ", ".join(Path(source).name if Path(source).expanduser().exists() else source for source in config.data)
    return library.add_rows(name or library.free_name(Path(config.data[0]).stem), rows, origin, replace).name, problems
