"""An evaluation in words and tables, for the terminal, the page and the model card."""

import re
import textwrap

from workbench.evaluation.result import METRICS, Evaluation, Measurement, Outcome, Pair
from workbench.public_names import without_paths


def counted(count: int, noun: str) -> str:
    """Such as "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def title(evaluation: Evaluation) -> str:
    cases = counted(len(evaluation.pairs), "case")
    return f"{evaluation.tuned} against {evaluation.base}, on {cases} from {evaluation.data}"


def table(evaluation: Evaluation) -> tuple[list[str], list[list[str]]]:
    """The headers and the rows."""
    names = ["Base", "Tuned"] if evaluation.against_base else [evaluation.base, evaluation.tuned]
    rows = []
    for name, measurement in evaluation.metrics.items():
        metric = METRICS[name]
        values = [f"{value:.1%}" if metric.share else _number(value) for value in (measurement.base, measurement.tuned)]
        change = [
            f"{100 * x:+.1f}" if metric.share else _number(x, "+")
            for x in (measurement.difference, *(measurement.interval or ()))
        ]
        unit, interval = " points" if metric.share else "", " to ".join(change[1:]) or "too few cases"
        rows.append(
            [metric.label, *values, change[0] + unit, interval, verdict(name, measurement), str(measurement.count)]
        )
    return ["Metric", *names, "Difference", "95% interval", "Verdict", "Cases"], rows


def verdict(name: str, measurement: Measurement) -> str:
    if measurement.interval is None or measurement.interval[0] <= 0 <= measurement.interval[1]:
        return "unclear" if measurement.difference else "same"
    return "better" if (measurement.difference > 0) == METRICS[name].share else "worse"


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
    widths = [max(map(len, column)) for column in zip(headers, *rows, strict=True)]
    lines = [title(evaluation), "", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in [headers, *rows])]
    for heading, pairs in (("Improved", evaluation.most_improved()), ("Worsened", evaluation.most_worsened())):
        for pair in pairs[:shown]:
            parts = [("Asked", "\n".join([*pair.images, pair.question])), ("Reference", pair.reference)]
            parts += [
                (f"{name} ({outcome_line(outcome)})", outcome.reply or "")
                for name, outcome in ((headers[1], pair.base), (headers[2], pair.tuned))
            ]
            lines += ["", f"{heading}: {place(pair)}"]
            lines += [f"  {name}" + (":\n" + textwrap.indent(text, "    ") if text else "") for name, text in parts]
    return "\n".join(lines)


def markdown(evaluation: Evaluation) -> str:
    """Holds no row of the data and no local path."""
    headers, rows = table(evaluation)
    lines = [f"| {' | '.join(map(_escaped, row))} |" for row in [headers, ["---"] * len(headers), *rows]]
    warnings = [f"- {_escaped(warning)}" for warning in evaluation.warnings]
    return "\n".join([_escaped(title(evaluation)) + ".", "", *lines, "", *warnings]).rstrip() + "\n"


def _number(value: float, sign: str = "") -> str:
    return f"{value:{sign}.3f}" if abs(value) < 1000 else f"{value:{sign},.0f}"


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|]", r"\\\g<0>", " ".join(text.split()))
