"""Compare a tuned model with its base, or with any other."""

import gc
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from workbench.config.evaluation import EvalConfig
from workbench.data.quality.labels import plain_label
from workbench.data.records import excerpt
from workbench.errors import InputError
from workbench.evaluation import stored
from workbench.evaluation.benchmark import Benchmarks, Score, compare_scores
from workbench.evaluation.cases import Case
from workbench.evaluation.held_out import HeldOut, data_config, held_out
from workbench.evaluation.judge import estimate_judging, judge_pairs
from workbench.evaluation.measure import Measurer
from workbench.evaluation.result import SIDES, Evaluation, Measurement, Outcome, Pair
from workbench.evaluation.statistics import compare, compare_macro_f1
from workbench.inference.model import Model, base_model, load_renderer
from workbench.inference.source import Source, find_source
from workbench.progress import OnProgress, Progress, ignore
from workbench.runs.queue.device_lock import device_is_held, holding_device
from workbench.runs.store.folder import Run
from workbench.teacher import Teacher, open_teacher
from workbench.teacher.estimate import Estimate
from workbench.units import counted

_FEW_ROWS = 30
_NOTABLE_FORGETTING = 0.1  # in loss, which is a tenth more perplexity
_NOTABLE_CUT_OFF = 0.1


class _Measured(NamedTuple):
    """All that was measured of one model."""

    name: str
    cases: dict[int, Outcome]
    general_text: list[Outcome]
    benchmarks: dict[str, Score]


def evaluate(
    source: str | Path | Run, *, on_progress: OnProgress = ignore, judge_key: str | None = None, **settings: Any
) -> Evaluation:
    """Measure a run, an adapter or a model. `settings` are those of `EvalConfig`. A run keeps the result in its folder.

    `judge_key` is for a judge at an address, and defaults to WORKBENCH_TEACHER_KEY.
    """
    config = EvalConfig.from_dict(settings)
    tuned, other = find_source(source), find_source(config.against) if config.against else None
    # A mistyped name of a model, a task or a judge should show before the long wait.
    if other:
        load_renderer(other, config.replace(base_model=None))
    elif not base_model(tuned, config):
        raise InputError(tuned.name, "is not a run or adapter, so it has no base model", "Give another with --against.")
    weights, data, benchmarks = tuned.fingerprint(), held_out(tuned, other, config, on_progress), Benchmarks(config)
    judging = (
        open_teacher(config.judge, config, config.engine, judge_key, on_progress) if config.judge else nullcontext()
    )
    with judging as judge:
        before, after = _measure_both(tuned, other, config, data, benchmarks, on_progress)
        cases, evaluation = _compared(before, after, data, weights, against_base=not other)
        if tuned.run:  # now, so that a judge that fails loses nothing
            stored.store(tuned.run, evaluation)
        if judge:
            gc.collect()  # a local judge needs the models' memory
            evaluation = _judged(evaluation, cases, judge)
            if tuned.run:
                stored.store(tuned.run, evaluation)
    return evaluation


def evaluate_in_turn(source: str, *, on_progress: OnProgress, **settings: Any) -> Evaluation:
    """As `evaluate`, once no run has the device. The page's chat makes room."""
    if device_is_held():
        on_progress(Progress("Waiting for the job that has the device"))
    with holding_device():
        return evaluate(source, on_progress=on_progress, **settings)


def estimate_judge(source: str, *, on_progress: OnProgress, **settings: Any) -> Estimate:
    """What `evaluate` would send to its judge."""
    config = EvalConfig.from_dict(settings)
    return estimate_judging(held_out(find_source(source), None, config, on_progress).cases, config.judge or "")


def _measure_both(
    tuned: Source,
    other: Source | None,
    config: EvalConfig,
    data: HeldOut,
    benchmarks: Benchmarks,
    on_progress: OnProgress,
) -> tuple[_Measured, _Measured]:
    """The base or the other model, and the tuned one."""

    def measure(model: Model, base: bool) -> _Measured:
        measurer = Measurer(model, base, config, data_config(tuned, config), on_progress)
        cases = measurer.measure(data.cases)
        return _Measured(measurer.name, cases, measurer.general_text(), benchmarks.score(measurer))

    model = Model(tuned, config, on_progress)
    after, tokenizer = measure(model, base=False), model.renderer.tokenizer
    if other:
        del model
        gc.collect()  # so that two models are never held at once
        model = Model(other, config.replace(base_model=None), on_progress)
        if model.renderer.tokenizer.get_vocab() != tokenizer.get_vocab():
            data.warnings.append(
                "The two tokenizers differ, so metrics for each token, such as loss, can't be compared."
            )
    return measure(model, base=not other), after


def _compared(
    before: _Measured, after: _Measured, data: HeldOut, weights: str, against_base: bool
) -> tuple[list[Case], Evaluation]:
    """The cases that both models could take, and the evaluation, which has a pair for each."""
    both = sorted(before.cases.keys() & after.cases.keys())
    if data.cases and not both:
        raise InputError(data.name, "has no reply that both models can take", "Raise --max-length.")
    if left_out := len(data.cases) - len(both):
        data.warnings.append(f"{left_out} cases are left out: they are too long, or a template refuses them.")
    cases = [data.cases[index] for index in both]
    pairs = [
        Pair(
            case.row.where,
            *case.shown(),
            before.cases[index],
            after.cases[index],
            case.number in data.seen,
            case.images(),
            tool=case.first_call["name"] if case.first_call else "",
        )
        for index, case in zip(both, cases, strict=True)
    ]
    for pair in pairs if data.labels else ():
        for outcome in (pair.base, pair.tuned):
            outcome.scores["accuracy"] = (float(plain_label(outcome.reply or "") == plain_label(pair.reference)), 1)
    metrics = _case_metrics(cases, pairs)
    metrics |= compare(before.general_text, after.general_text, range(len(after.general_text)))
    evaluation = Evaluation(
        before.name,
        after.name,
        data.name,
        metrics,
        data.warnings,
        pairs,
        time.time(),
        weights,
        against_base,
        data.labels,
    )
    if data.labels:
        metrics["macro_f1"] = compare_macro_f1(evaluation.confusion("base"), evaluation.confusion("tuned"))
    for name, (metric, measurement) in compare_scores(before.benchmarks, after.benchmarks).items():
        evaluation.benchmark_metrics[name], metrics[name] = metric, measurement
    evaluation.warnings.extend(_doubts(evaluation, len({case.number for case in cases})))
    return cases, evaluation


def _judged(evaluation: Evaluation, cases: list[Case], judge: Teacher) -> Evaluation:
    pairs, warnings = judge_pairs(judge, cases, evaluation.pairs)
    metrics = evaluation.metrics | _case_metrics(cases, pairs)
    return replace(evaluation, pairs=pairs, metrics=metrics, warnings=evaluation.warnings + warnings, judge=judge.name)


def _case_metrics(cases: Sequence[Case], pairs: Sequence[Pair]) -> dict[str, Measurement]:
    return compare([pair.base for pair in pairs], [pair.tuned for pair in pairs], [case.number for case in cases])


def _doubts(evaluation: Evaluation, rows: int) -> Iterator[str]:
    pairs, general = evaluation.pairs, evaluation.metrics["general_loss"]
    for side in SIDES:
        if (answer := evaluation.only_answer(side)) is not None:
            yield f"{getattr(evaluation, side)} gives one answer to everything: {excerpt(answer)}."
    if 0 < rows < _FEW_ROWS:
        yield f"With only {counted(rows, 'row')} of data, the intervals may be too narrow."
    base, tuned = sum(pair.base.cut_off for pair in pairs), sum(pair.tuned.cut_off for pair in pairs)
    if max(base, tuned) > _NOTABLE_CUT_OFF * len(pairs):
        yield f"{tuned} replies of the tuned model and {base} of the other were cut off (see --max-tokens)."
    if general.difference > _NOTABLE_FORGETTING and general.interval and general.interval[0] > 0:
        rise = f"Loss on general text rose from {general.base:.2f} to {general.tuned:.2f}"
        yield f"{rise}, a sign of forgetting. Fewer steps, a lower learning rate or more varied data would help."
