"""From a description of the data to the examples that are trained and validated on."""

import hashlib
import logging
from dataclasses import dataclass

import numpy as np

from workbench import models
from workbench.config.data import DataConfig, DataKind
from workbench.data import sources, split
from workbench.data.budget import within_budget
from workbench.data.cache import Cache, Examples
from workbench.data.examples import Example
from workbench.data.quality import cleaning
from workbench.data.render import Renderer
from workbench.data.rows import Problem, Row
from workbench.data.schemas import columns
from workbench.data.tokenization import pipeline
from workbench.errors import InputError
from workbench.progress import OnProgress, ignore

VALIDATION_SHARE = 0.05
LEAST_FOR_VALIDATION = 10  # with fewer examples, none is held out unless a share is asked for

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prepared:
    """Tokenized data, split into what is trained on and what is held out."""

    train: Examples
    validation: Examples
    renderer: Renderer
    limit: int
    notices: list[str]  # about the data as a whole

    @property
    def cache(self) -> Cache:
        return self.train.cache

    @property
    def kind(self) -> DataKind:
        return self.cache.summary["kind"]

    def is_labelled_text(self, config: DataConfig) -> bool:
        """Whether it was read from a table of texts and their labels."""
        if self.kind != "supervised" or not self.cache.summary.get("balance", {}).get("short_answers"):
            return False
        return any(columns.classifies(sources.column_names(source, config)) for source in config.data)

    @property
    def longest(self) -> int:
        return max(int(part.column("longest").max(initial=0)) for part in (self.train, self.validation))

    @property
    def fingerprint(self) -> str:
        """Of the tokens, the masks and the split."""
        chosen = self.train.indices.tobytes() + b"|" + self.validation.indices.tobytes()
        return hashlib.sha256(self.cache.summary["digest"].encode() + chosen).hexdigest()[:32]

    def row(self, example: Example) -> Row:
        return self.cache.row(example.row)


def prepare(
    config: DataConfig, on_progress: OnProgress = ignore, renderer: Renderer | None = None, part: str = "train"
) -> Prepared:
    """Data that is fit to train on, with all that is worth knowing about it logged.

    With another `part` of the sources, such as "test", all of that part is in `train`.
    """
    prepared = assemble(config, on_progress, renderer, part)
    problems, counts = prepared.cache.summary["problems"], prepared.cache.summary["problem_counts"]
    if not prepared.train:
        first = next((problem for problem in problems if problem["bad"] or problem["row"] is not None), None)
        cause = f" (first, {first['where']}: {first['what']})" if first else ""
        raise InputError(", ".join(config.data), f"no row has a token to train{cause}", first["fix"] if first else "")
    if len(config.data) > 1 and (refusals := empty_sources(config, prepared.cache)):
        raise refusals[0]
    for kind, count in counts.items():
        first = next(problem for problem in problems if problem["kind"] == kind)
        times = f"{kind} ({count:,} {first.get('unit', 'rows')}); first " if count > 1 else ""
        fix = f" {first['fix']}" if first.get("unit") == "files" else ""  # such as how to overrule a guessed encoding
        skipped = "Skipped: " if first["bad"] else ""
        log.warning("%s%s%s: %s.%s", skipped, times, first["where"], first["what"].rstrip("."), fix)
    for notice in prepared.notices:
        log.warning(notice)
    return prepared


def assemble(
    config: DataConfig, on_progress: OnProgress = ignore, renderer: Renderer | None = None, part: str = "train"
) -> Prepared:
    """As `prepare`, but silent, and content with data that has nothing to train."""
    parts = parts_of(config, part)
    given, renderer = renderer, renderer or load_renderer(config, on_progress)
    limit = models.length_limit(config)
    cache = pipeline.Pipeline(config, parts, renderer, limit).cached(on_progress)
    if not given and 2 * cache.summary["reasoning_rows"] > len(cache.rows):
        renderer.thinking = True
    if cache.summary["images"] and (config.image_size or not given):
        renderer.images.narrow_to(cache.summary["image_side"])

    notices = _template_notices(cache, renderer)
    source = cache.rows["source"][cache.examples["row"]]
    family = example_families(cache)
    held = source >= len(config.data)
    if len(parts) > len(config.data):
        if shared := np.isin(family[held], family[~held]).sum():
            notices.append(f"{shared} validation examples repeat training data, which flatters the validation loss.")
    elif part == "train":
        usual = VALIDATION_SHARE if len(source) >= LEAST_FOR_VALIDATION else 0
        fraction = usual if config.val_fraction is None else config.val_fraction
        held = split.held_out(family, fraction, config.seed)
        if fraction and len(source) and not held.any():
            notices.append("Nothing is held out: a log or a set of duplicates is never split. Give --val-data.")
    for number in np.setdiff1d(source[held], source[~held]):
        if number < len(config.data):
            notices.append(f"All of {config.data[number]} is held out. Change --seed, or give --val-data.")
    notices += [f"{problem.where}: {problem.what}. {problem.fix}" for problem in cleaning.unmatched_options(config)]
    train = _mixed(cache, np.flatnonzero(~held), config)
    if config.token_budget and part == "train" and len(train):
        train, left_out = within_budget(Examples(cache, train), renderer, config.token_budget, config.seed)
        notices += filter(None, [left_out])
    return Prepared(Examples(cache, train), Examples(cache, np.flatnonzero(held)), renderer, limit, notices)


def empty_sources(config: DataConfig, cache: Cache) -> list[InputError]:
    """A refusal for each source that gives no example."""
    giving = set(cache.rows["source"][cache.examples["row"]].tolist())
    losses = cache.summary.get("first_losses", {})
    return [
        cleaning.gives_nothing(source, Problem(**losses[str(number)]) if str(number) in losses else None)
        for number, source in enumerate(config.data)
        if number not in giving
    ]


def _mixed(cache: Cache, indices: np.ndarray, config: DataConfig) -> np.ndarray:
    """The examples of an epoch. A source's weight multiplies those that its rows have from a kept mix."""
    rows = cache.examples["row"][indices]
    source = cache.rows["source"][rows]
    starts, row_weights = np.array(cache.summary.get("weights", [(0, 1.0)])).T
    if (row_weights == 1).all():
        return split.mix(indices, source, config.data_weights, config.seed)
    weights = row_weights[np.searchsorted(starts, rows, side="right") - 1]
    if config.data_weights:
        weights = weights * np.array(config.data_weights)[source]
    distinct, classes = np.unique(weights, return_inverse=True)
    return split.mix(indices, classes, distinct.tolist(), config.seed)


def load_renderer(config: DataConfig, on_progress: OnProgress = ignore) -> Renderer:
    folder = models.model_folder(config.model, weights=False, on_progress=on_progress)
    return Renderer.load(folder, config.chat_template, config.tool_format == "tags", config.image_size, config.thinking)


def parts_of(config: DataConfig, part: str = "train") -> list[cleaning.Part]:
    """The sources to train on, and then any to validate on."""
    if not config.data:
        raise InputError("--data", "no data was given", "Give a file, a folder, a Hub dataset or a sample's name.")
    parts_by_source = {source: sources.parts(source, config) for source in config.data}
    parts = [(source, part) for source in config.data]
    if part == "train" and config.val_data:
        has_validation = "validation" in sources.parts(config.val_data, config)
        return [*parts, (config.val_data, "validation" if has_validation else "train")]
    if (
        part == "train"
        and config.val_fraction is None
        and all("validation" in names for names in parts_by_source.values())
    ):
        return parts + [(source, "validation") for source in config.data]
    return parts


def example_families(cache: Cache) -> np.ndarray:
    """For each example, a label that it shares with all that must stay on its side of the split."""
    rows, row_of = cache.rows, cache.examples["row"]
    of_row = split.families(rows["group"], rows["original"])
    labels = of_row[row_of]
    # The documents of a long text don't overlap, so they may part: otherwise one book would have no validation.
    alone = np.bincount(of_row, minlength=len(rows))[of_row] == 1
    for row in np.flatnonzero(alone & (np.bincount(row_of, minlength=len(rows)) > 1)):
        if "messages" not in cache.row(int(row)).content:
            start, end = np.searchsorted(row_of, [row, row + 1])
            labels[start:end] = len(rows) + np.arange(start, end)
    return labels


def _template_notices(cache: Cache, renderer: Renderer) -> list[str]:
    notices = []
    if cache.summary["tool_rows"] and "tools" in renderer.fallbacks:
        notices.append("Tools are written in <tool_call> tags, not by the template itself. Chat and exports do so too.")
    if cache.summary["reasoning_rows"] and not renderer.writes_reasoning:
        notices.append("The template has no place for reasoning, so it is trained in <think> tags before the reply.")
    if len(cache.rows) and "text" not in cache.row(0).content:
        notices += renderer.notices
    return notices
