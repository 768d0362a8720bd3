"""Compare a tuned model with its base, or with any other."""

import gc
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from workbench.config.data import DataConfig
from workbench.config.evaluation import EvalConfig
from workbench.config.settings import describe
from workbench.config.source import SourceConfig
from workbench.data import sources
from workbench.data.cache import Cache, Examples
from workbench.data.prepare import prepare
from workbench.data.render import Renderer
from workbench.errors import InputError
from workbench.evaluation import stored
from workbench.evaluation.cases import Case, choose_cases
from workbench.evaluation.measure import Measurer
from workbench.evaluation.overlap import seen_rows
from workbench.evaluation.report import counted
from workbench.evaluation.result import Evaluation, Measurement, Pair
from workbench.evaluation.statistics import compare
from workbench.inference.model import Model, base_model, load_renderer
from workbench.inference.source import Source, find_source
from workbench.progress import OnProgress, Progress, ignore
from workbench.public_names import public_name
from workbench.runs.execution.loading import training_data
from workbench.runs.queue.device_lock import device_is_held, holding_device
from workbench.runs.store.folder import Run

_AS_TRAINED = ("max_length", "rope_scaling", "rope_factor", "image_size", "replies", "reasoning", "redact")
_FEW_ROWS = 30
_NOTABLE_FORGETTING = 0.1  # in loss, which is a tenth more perplexity
_NOTABLE_CUT_OFF = 0.1


def evaluate(source: str | Path | Run, *, on_progress: OnProgress = ignore, **settings: Any) -> Evaluation:
    """`settings` are those of `EvalConfig`. A run keeps the result in its folder."""
    config = EvalConfig.from_dict(settings)
    tuned, other = find_source(source), find_source(config.against) if config.against else None
    weights, renderer, data = tuned.fingerprint(), load_renderer(tuned, config), _data_config(tuned, config)
    if other:
        load_renderer(other, config.replace(base_model=None))  # a mistyped name should show before the long wait
    elif not base_model(tuned, config):
        raise InputError(tuned.name, "is not a run or adapter, so it has no base model", "Give another with --against.")
    examples, data_name = _held_out(tuned, data, renderer, on_progress)
    cases, complete = choose_cases(examples, renderer, config.limit, config.seed)
    warnings = [] if complete else [f"The data holds more replies: this is a sample of {len(cases)} (see --limit)."]
    warnings += _left_out(examples.cache) if config.data else []
    seen = _seen(cases, examples, [tuned, other], warnings, on_progress)

    model = Model(tuned, config, on_progress)
    measurer = Measurer(model, False, config, data, on_progress)
    after, general_after = measurer.measure(cases), measurer.general_text()
    if other:
        del model, measurer
        gc.collect()  # so that two models are never held at once
        model = Model(other, config.replace(base_model=None), on_progress)
        if model.renderer.tokenizer.get_vocab() != renderer.tokenizer.get_vocab():
            warnings.append("The two tokenizers differ, so metrics for each token, such as loss, can't be compared.")
    measurer = Measurer(model, not other, config, data, on_progress)
    before, general_before = measurer.measure(cases), measurer.general_text()

    both = sorted(before.keys() & after.keys())
    if not both:
        raise InputError(data_name, "has no reply that both models can take", "Raise --max-length.")
    if len(both) < len(cases):
        warnings.append(f"{len(cases) - len(both)} cases are left out: they are too long, or a template refuses them.")
    rows = [cases[index].number for index in both]
    pairs = [
        Pair(case.row.where, *case.shown(), before[index], after[index], case.number in seen, case.images())
        for index, case in enumerate(cases)
        if index in before and index in after
    ]
    metrics = compare([pair.base for pair in pairs], [pair.tuned for pair in pairs], rows)
    metrics |= compare(general_before, general_after, range(len(general_after)))
    evaluation = Evaluation(
        base=measurer.name,
        tuned=tuned.name,
        data=data_name,
        metrics=metrics,
        warnings=[*warnings, *_doubts(pairs, len(set(rows)), metrics["general_loss"])],
        pairs=pairs,
        created=time.time(),
        weights=weights,
        against_base=not other,
    )
    if tuned.run:
        stored.store(tuned.run, evaluation)
    return evaluation


def evaluate_in_turn(source: str, *, on_progress: OnProgress, **settings: Any) -> Evaluation:
    """As `evaluate`, once no run has the device. The page's chat makes room."""
    if device_is_held():
        on_progress(Progress("Waiting for the job that has the device"))
    with holding_device():
        return evaluate(source, on_progress=on_progress, **settings)


def _data_config(tuned: Source, config: EvalConfig) -> DataConfig:
    """The rows are read as `config` says, and become tokens as they did in training."""
    trained = tuned.run.config if tuned.run else DataConfig(model=base_model(tuned, config) or tuned.location)
    values = {name: getattr(trained, name) for name in _AS_TRAINED}
    values |= {name: getattr(config, name) for name in (*describe(SourceConfig), "data", "skip_bad_rows")}
    values |= {"max_length": config.max_length} if config.max_length else {}
    return DataConfig.from_dict(values | {"model": config.base_model or trained.model, "val_fraction": 0})


def _held_out(tuned: Source, data: DataConfig, renderer: Renderer, on_progress: OnProgress) -> tuple[Examples, str]:
    if not data.data:
        if not tuned.run or not (validation := training_data(tuned.run, on_progress).validation):
            raise InputError(tuned.name, "has no validation data", "Give held-out data with --data.")
        return validation, "its validation data"
    source = data.data[0]
    parts = [] if data.split else sources.parts(source, data)
    part = next((part for part in ("test", "validation") if part in parts), "train")
    name = public_name(str(Path(source).absolute()) if os.path.lexists(source) else source)
    return prepare(data, on_progress, renderer, part).train, name if part == "train" else f"{name} ({part})"


def _left_out(cache: Cache) -> Iterator[str]:
    bad_kinds = {problem["kind"] for problem in cache.summary["problems"] if problem["bad"]}
    if bad := sum(cache.summary["problem_counts"][kind] for kind in bad_kinds):
        yield f"Skipped: {counted(bad, 'bad row')} ({', '.join(sorted(bad_kinds))})."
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


def _doubts(pairs: Sequence[Pair], rows: int, general: Measurement) -> Iterator[str]:
    if rows < _FEW_ROWS:
        yield f"With only {counted(rows, 'row')} of data, the intervals may be too narrow."
    base, tuned = sum(pair.base.cut_off for pair in pairs), sum(pair.tuned.cut_off for pair in pairs)
    if max(base, tuned) > _NOTABLE_CUT_OFF * len(pairs):
        yield f"{tuned} replies of the tuned model and {base} of the other were cut off (see --max-tokens)."
    if general.difference > _NOTABLE_FORGETTING and general.interval and general.interval[0] > 0:
        rise = f"Loss on general text rose from {general.base:.2f} to {general.tuned:.2f}"
        yield f"{rise}, a sign of forgetting. Fewer steps, a lower learning rate or more varied data would help."
