"""Which cases are measured, and what should be known about them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from workbench.config.data import DataConfig
from workbench.config.evaluation import EvalConfig
from workbench.config.settings import describe
from workbench.config.source import SourceConfig
from workbench.data import sources
from workbench.data.cache import Cache, Examples
from workbench.data.prepare import prepare
from workbench.data.quality.labels import find_labels
from workbench.data.render import Renderer
from workbench.errors import InputError
from workbench.evaluation.cases import Case, choose_cases
from workbench.evaluation.overlap import seen_rows
from workbench.inference.model import base_model, load_renderer
from workbench.inference.source import Source
from workbench.progress import OnProgress
from workbench.public_names import public_name
from workbench.runs.execution.loading import training_data
from workbench.runs.store.prepared_data import CAPTURES
from workbench.units import counted

_AS_TRAINED = ("max_length", "rope_scaling", "rope_factor", "image_size", "replies", "reasoning", "redact")
# Those that say how data is understood. The others choose a part of it, and held-out data is another part.
_READ_AS_TRAINED = ("aborted_turns", "failed_calls", "subagents", "tools_file", "log_model")
_LABEL_SAMPLE = 3000  # training rows


@dataclass(frozen=True)
class HeldOut:
    name: str
    cases: list[Case] = field(default_factory=list)
    seen: set[int] = field(default_factory=set)  # the rows that either model was trained on
    labels: list[str] = field(default_factory=list)  # the classes, if the data is a classifier's
    warnings: list[str] = field(default_factory=list)


def held_out(tuned: Source, other: Source | None, config: EvalConfig, on_progress: OnProgress) -> HeldOut:
    """The cases of `--data`, or else of the run's validation data. A benchmark alone needs none."""
    renderer = load_renderer(tuned, config)
    examples, name = _examples(tuned, data_config(tuned, config), renderer, on_progress)
    if not examples:
        if config.benchmark and not config.judge:
            return HeldOut("no data")
        raise InputError(tuned.name, "has no validation data", "Give held-out data with --data.")
    cases, complete = choose_cases(examples, renderer, config.limit, config.seed)
    warnings = [] if complete else [f"The data holds more replies: this is a sample of {len(cases)} (see --limit)."]
    warnings += _reading_notices(examples.cache) if config.data else []
    seen = _seen(cases, examples, [tuned, other], warnings, on_progress)
    return HeldOut(name, cases, seen, _labels(cases, tuned, on_progress) if config.generate else [], warnings)


def data_config(tuned: Source, config: EvalConfig) -> DataConfig:
    """The rows are read as `config` says or else as the run's were, and become tokens as they did in training."""
    trained = tuned.run.config if tuned.run else DataConfig(model=base_model(tuned, config) or tuned.location)
    values = {name: getattr(trained, name) for name in _AS_TRAINED}
    values |= {name: getattr(config, name) for name in (*describe(SourceConfig), "data", "skip_bad_rows")}
    for name in _READ_AS_TRAINED if tuned.run else ():
        if values[name] == describe(SourceConfig)[name].default:
            values[name] = getattr(trained, name)
    if config.data and not config.columns and trained.columns:
        with suppress(InputError):  # reading the data will say what is wrong with it
            named = {mapping.partition("=")[2].strip() for mapping in trained.columns}
            if named <= set(sources.column_names(config.data, config)):
                values["columns"] = trained.columns
    if tuned.run and not config.captures:  # those that it was trained with, whatever has been captured since
        copied = tuned.run.path / CAPTURES
        values["captures"] = str(copied) if copied.is_dir() else "none"
    values["shorten_preamble"] = True  # a length that was too small was refused before training
    values |= {"max_length": config.max_length} if config.max_length else {}
    return DataConfig.from_dict(values | {"model": config.base_model or trained.model, "val_fraction": 0})


def _examples(
    tuned: Source, data: DataConfig, renderer: Renderer, on_progress: OnProgress
) -> tuple[Examples | None, str]:
    if not data.data:
        validation = training_data(tuned.run, on_progress).validation if tuned.run else None
        return validation, "its validation data"
    source = data.data[0]
    parts = [] if data.split else sources.parts(source, data)
    part = next((part for part in ("test", "validation") if part in parts), "train")
    name = public_name(str(Path(source).absolute()) if os.path.lexists(source) else source)
    return prepare(data, on_progress, renderer, part).train, name if part == "train" else f"{name} ({part})"


def _reading_notices(cache: Cache) -> Iterator[str]:
    bad_kinds = {problem["kind"] for problem in cache.summary["problems"] if problem["bad"]}
    if bad := sum(cache.summary["problem_counts"][kind] for kind in bad_kinds):
        yield f"Skipped: {counted(bad, 'bad row')} ({', '.join(sorted(bad_kinds))})."
    yield from (str(problem) for problem in cache.problems if problem.unit == "files" and not problem.bad)
    if unused := len(cache.rows) - len(set(cache.examples["row"])):
        yield f"Left out: {counted(unused, 'row')} with no reply to measure within the length limit."


def _seen(
    cases: Sequence[Case],
    examples: Examples,
    models: Sequence[Source | None],
    warnings: list[str],
    on_progress: OnProgress,
) -> set[int]:
    """The rows that either model was trained on. Adds to `warnings`."""
    seen: set[int] = set()
    for run in {model.run.path: model.run for model in models if model and model.run}.values():
        try:
            data = training_data(run, on_progress)
        except InputError:
            warnings.append(f"The training data of {run.name} can't be read, so these rows may have been in it.")
            continue
        # A long text is one row, of which training held some pieces out.
        same_rows = data.cache.summary["digest"] == examples.cache.summary["digest"]
        own_split = same_rows and not set(examples.indices) & set(data.train.indices)
        rows = seen_rows([case for case in cases if not (own_split and case.text)], data.train, on_progress)
        if rows:
            count = f"{len(rows)} of the {len({case.number for case in cases})} rows"
            warnings.append(f"{count} are in the training data of {run.name}, exactly or nearly, which flatters it.")
        seen |= rows
    return seen


def _labels(cases: Sequence[Case], tuned: Source, on_progress: OnProgress) -> list[str]:
    """The training rows count too: a few held-out rows alone don't show that their answers recur."""
    if any(case.text is not None or "chosen" in case.row.content for case in cases):
        return []
    answers, trained = [case.reference for case in cases], []
    with suppress(InputError):  # `_seen` has said that they can't be read
        if tuned.run:
            train = training_data(tuned.run, on_progress).train
            rows = (train.cache.row(int(number)).content for number in train.column("row")[:_LABEL_SAMPLE])
            trained = [content["messages"][-1] for content in rows if "messages" in content]
    return find_labels([*answers, *trained]) or find_labels(answers)
