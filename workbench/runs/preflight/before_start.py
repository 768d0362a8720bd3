"""All that can be refused before a run starts, without a tokenizer or weights."""

import itertools
from pathlib import Path

from workbench.config.train import TrainConfig
from workbench.data import sources
from workbench.data.records import BadRow
from workbench.data.rows import Problem, Row
from workbench.data.sources import library
from workbench.data.tokenization import pipeline
from workbench.data.tokenization.row_tokenizer import check_kind
from workbench.errors import InputError
from workbench.models.support import outlook
from workbench.runs.preflight.fit_check import Advice, advise

_FIRST_ROWS = 50
_sound: set[tuple[str, str]] = set()  # the fingerprints of sources whose first rows are good, with the kind wanted


def check_before_start(config: TrainConfig) -> Advice:
    """Check the first rows of local data and the model's config, and say whether the run fits."""
    for source in filter(None, (*config.data, config.val_data)):
        key = sources.fingerprint(source, config), config.data_kind
        is_local = Path(source).expanduser().exists() or library.find(source)
        if is_local and key not in _sound:
            problems = _first_problems(source, config)
            pipeline.check(problems, config)
            if not problems:
                _sound.add(key)
    outlook(config)  # refuses a model that can't be trained so
    return advise(config)


def _first_problems(source: str, config: TrainConfig) -> list[Problem]:
    first = list(itertools.islice(sources.read_rows(source, config), _FIRST_ROWS))
    rows = [item for item in first if isinstance(item, Row)]
    unsuited = []
    for row in rows:
        try:
            check_kind(row.content, config.data_kind)
        except BadRow as error:
            unsuited.append(error.at(row.where))
    if rows and len(unsuited) == len(rows):  # skipping them would leave nothing
        raise InputError(unsuited[0].where, unsuited[0].what, unsuited[0].fix)
    return [item for item in first if isinstance(item, Problem) and item.bad] + unsuited
