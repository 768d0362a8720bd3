"""An evaluation in words and tables, for the terminal, the page and the model card."""

import re
import textwrap

import numpy as np

from workbench.evaluation.result import METRICS, Evaluation, Measurement, Metric, Outcome, Pair, Side
from workbench.public_names import without_paths
from workbench.units import counted

_WIDEST_MATRIX, _MOST_MISTAKES = 12, 20


def title(evaluation: Evaluation) -> str:
    if not evaluation.pairs:
        return f"{evaluation.tuned} against {evaluation.base}"
    cases = counted(len(evaluation.pairs), "case")
    return f"{evaluation.tuned} against {evaluation.base}, on {cases} from {evaluation.data}"


def table(evaluation: Evaluation) -> tuple[list[str], list[list[str]]]:
    """The headers and the rows."""
    names = ["Base", "Tuned"] if evaluation.against_base else [evaluation.base, evaluation.tuned]
    rows = []
    for name in (name for name in (*METRICS, *evaluation.benchmark_metrics) if name in evaluation.metrics):
        metric, measurement = evaluation.metric(name), evaluation.metrics[name]
        values = [f"{value:.1%}" if metric.share else _number(value) for value in (measurement.base, measurement.tuned)]
        change = [
            f"{100 * x:+.1f}" if metric.share else _number(x, "+")
            for x in (measurement.difference, *(measurement.interval or ()))
        ]
        unit, interval = " points" if metric.share else "", " to ".join(change[1:]) or "too few cases"
        rows.append(
            [
                metric.label,
                *values,
                change[0] + unit,
                interval,
                _qualified(verdict(metric, measurement), evaluation),
                str(measurement.count),
            ]
        )
    return ["Metric", *names, "Difference", "95% interval", "Verdict", "Cases"], rows


def verdict(metric: Metric, measurement: Measurement) -> str:
    """A difference counts only beyond chance."""
    if measurement.interval is None or measurement.interval[0] <= 0 <= measurement.interval[1]:
        return "unclear" if measurement.difference else "same"
    return "better" if (measurement.difference > 0) == (metric.share or metric.rises) else "worse"


def _qualified(verdict: str, evaluation: Evaluation) -> str:
    """A model is never "better" for what a fixed answer would achieve."""
    if verdict != "better":
        return verdict
    if evaluation.only_answer("tuned") is not None:
        return "one answer"
    if evaluation.labels and evaluation.metrics["accuracy"].tuned <= evaluation.confusion("tuned").majority_share:
        return "not above baseline"
    return "better"


def remarks(evaluation: Evaluation) -> list[str]:
    """What is needed to read the table."""
    lines = []
    if evaluation.labels:
        baseline = evaluation.confusion("tuned").majority_share
        lines.append(f"Majority baseline: always giving the most frequent label would be right in {baseline:.1%}.")
    if evaluation.judge:
        votes = evaluation.votes()
        counts = f"{votes['tuned']} for the tuned model, {votes['base']} for the other, {counted(votes['tie'], 'tie')}"
        lines.append(f"Model-judged by {evaluation.judge}, in both orders: {counts}. A tie counts half for each.")
    return lines


def confusion_table(evaluation: Evaluation, side: Side) -> tuple[list[str], list[list[str]]]:
    """The matrix: a row for each right label, a column for each reply. Of many labels, the most frequent mistakes."""
    counts, given = evaluation.confusion(side).counts, [*evaluation.labels, "(no label)"]
    if len(evaluation.labels) <= _WIDEST_MATRIX:
        rows = [[label, *map(str, row)] for label, row in zip(evaluation.labels, counts, strict=True)]
        return ["Right label ↓ Reply →", *given], rows
    mistakes = [(int(counts[right, reply]), right, reply) for right, reply in np.argwhere(counts) if right != reply]
    frequent = sorted(mistakes, reverse=True)[:_MOST_MISTAKES]
    return ["Right label", "Taken for", "Cases"], [[given[right], given[reply], str(n)] for n, right, reply in frequent]


def tool_table(evaluation: Evaluation) -> tuple[list[str], list[list[str]]]:
    """A row for each tool that the references call, and each check or argument."""
    rows = [
        [tool, METRICS[name].label if name in METRICS else name, f"{base:.0%}", f"{tuned:.0%}", str(count)]
        for tool, checks in evaluation.by_tool().items()
        for name, shares in checks.items()
        for base, tuned, count in [shares.values()]
    ]
    return ["Tool", "Metric", *table(evaluation)[0][1:3], "Cases"], rows


def outcome_line(outcome: Outcome) -> str:
    checks = [f"{'✓' if passed else '✗'} {METRICS[name].label}" for name, passed in outcome.checks.items()]
    if outcome.cut_off:
        checks.append("cut off")
    return " · ".join([f"loss {outcome.loss:.3f}", *checks])


def place(pair: Pair) -> str:
    return without_paths(pair.where) + (" (in the training data)" if pair.seen else "")


def plain(evaluation: Evaluation, shown: int = 0) -> str:
    """With `shown` of the most improved and of the most worsened cases."""
    headers, rows = table(evaluation)
    lines = [title(evaluation), "", *_aligned(headers, rows)]
    lines += [line for remark in remarks(evaluation) for line in ("", remark)]
    if evaluation.by_tool():
        lines += ["", "By tool:", *_aligned(*tool_table(evaluation))]
    if evaluation.labels:
        lines += ["", f"Confusion matrix of {evaluation.tuned}:", *_aligned(*confusion_table(evaluation, "tuned"))]
    for heading, pairs in (("Improved", evaluation.most_improved()), ("Worsened", evaluation.most_worsened())):
        for pair in pairs[:shown]:
            parts = [("Asked", "\n".join([*pair.images, pair.question])), ("Reference", pair.reference)]
            parts += [
                (f"{name} ({outcome_line(outcome)})", outcome.reply or "")
                for name, outcome in ((headers[1], pair.base), (headers[2], pair.tuned))
            ]
            if pair.judgement:
                parts.append((f"Judge ({pair.judgement.winner})", "\n".join(pair.judgement.reasons)))
            lines += ["", f"{heading}: {place(pair)}"]
            lines += [f"  {name}" + (":\n" + textwrap.indent(text, "    ") if text else "") for name, text in parts]
    return "\n".join(lines)


def markdown(evaluation: Evaluation) -> str:
    """Holds no row of the data and no local path."""
    headers, rows = table(evaluation)
    lines = [f"| {' | '.join(map(_escaped, row))} |" for row in [headers, ["---"] * len(headers), *rows]]
    warnings = [f"- {_escaped(warning)}" for warning in [*remarks(evaluation), *evaluation.warnings]]
    return "\n".join([_escaped(title(evaluation)) + ".", "", *lines, "", *warnings]).rstrip() + "\n"


def _aligned(headers: list[str], rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(headers, *rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in [headers, *rows]]


def _number(value: float, sign: str = "") -> str:
    return f"{value:{sign}.3f}" if abs(value) < 1000 else f"{value:{sign},.0f}"


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|]", r"\\\g<0>", " ".join(text.split()))
