"""A run's state, curves and replies as HTML."""

import itertools
from collections.abc import Sequence
from typing import get_args

from tabs.components import views, wording
from workbench import units
from workbench.machine import GIB
from workbench.runs import queue
from workbench.runs.store.folder import Phase, Run, Status
from workbench.runs.store.journal import Record

_RECENT_STEPS = 10
_MOST_REPLIES = 32
_MOST_CHARACTERS = 600  # of a turn or a tool's result


def state(run: Run, status: Status, metrics: Sequence[Record], fixes: str = "") -> str:
    """The run's message or progress, then the buttons in `fixes`, then its latest metrics."""
    recent, latest = metrics[-_RECENT_STEPS:], status.metrics
    seconds = sum(line["seconds"] for line in recent)
    main = run.config.objective_class.headline
    tiles = {
        "Step": f"{status.step:,} of {status.steps:,}" if status.steps else None,
        main.capitalize(): _rounded(latest.get(main)),
        "Validation": _rounded(latest.get(f"val_{main}", latest.get(f"start_val_{main}"))),
        "Turns": _rounded(status.metrics.get("turns")),
        "Tool errors": _rounded(status.metrics.get("tool_errors")),
        "Tokens a second": f"{sum(line['tokens'] for line in recent) / seconds:,.0f}" if seconds else None,
        "Peak memory": units.size(max(line["peak_memory"] for line in recent)) if recent else None,
        "Time left": units.duration(status.seconds_left) if status.seconds_left else None,
    }
    return _headline(run, status) + fixes + views.facts(tiles)


def curves(run: Run, metrics: Sequence[Record]) -> str:
    """A large chart of what the objective optimizes, and small ones of the other metrics."""
    if not metrics:
        return ""
    objective = run.config.objective_class
    # A chart appears once one of its curves has a value.
    named = objective.charts or {
        name: {"training": name, "validation": f"val_{name}"} for name in objective.metric_names
    }
    charts = {title: {name: points(metrics, key) for name, key in keys.items()} for title, keys in named.items()}
    parts = [key for key in metrics[0] if key.startswith("reward/")]
    if len(parts) > 1:
        charts["Each reward"] = {key.removeprefix("reward/"): points(metrics, key) for key in parts}
    if objective.headline == "loss":
        charts = {"Loss": {"training": points(metrics, "loss"), "validation": points(metrics, "val_loss")}} | charts
    charts["Speed"] = {"tokens a second": [(line["step"], line["tokens"] / line["seconds"]) for line in metrics]}
    charts["Peak memory"] = {"GiB": [(line["step"], line["peak_memory"] / GIB) for line in metrics]}
    charts["Learning rate"] = {"rate": points(metrics, "lr")}
    charts["Gradient norm"] = {"norm": points(metrics, "grad_norm")}
    first, *rest = (views.chart(title, lines, key=run.name) for title, lines in charts.items() if any(lines.values()))
    return first + views.grid(*rest)


def replies(run: Run) -> str:
    """The latest rollouts, and the replies to the sample prompts."""
    shown = ""
    if rollouts := run.rollouts()[:_MOST_REPLIES]:
        shown += views.heading(f"Rollouts at step {rollouts[0]['step']}") + _rollouts_table(rollouts)
    if samples := run.samples()[-_MOST_REPLIES:]:
        rows = ([sample["step"], sample["prompt"], sample["reply"]] for sample in reversed(samples))
        shown += views.heading("Sample replies") + views.table(["Step", "Prompt", "Reply"], rows)
    return shown


def _rollouts_table(rollouts: Sequence[Record]) -> str:
    """A group's prompt is shown once. In an environment, each rollout is shown with all its turns."""
    prompts = [rollout["prompt"] for rollout in rollouts]
    columns: dict[str, list[object]] = {
        "Prompt": [prompt if prompt != before else "" for before, prompt in itertools.pairwise([None, *prompts])]
    }
    if "transcript" in rollouts[0]:
        columns["Trajectory"] = ["\n".join(map(_transcript_line, rollout["transcript"])) for rollout in rollouts]
        columns["Turns"] = [rollout["turns"] for rollout in rollouts]
        columns["Tool errors"] = [rollout["tool_errors"] for rollout in rollouts]
    else:
        columns["Reply"] = [rollout["reply"] for rollout in rollouts]
    if any(rollout["reward"] is not None for rollout in rollouts):
        columns["Reward"] = [_rounded(rollout["reward"]) for rollout in rollouts]
    return views.table(list(columns), zip(*columns.values(), strict=True))


def _transcript_line(entry: Record) -> str:
    text = entry["text"] if len(entry["text"]) <= _MOST_CHARACTERS else f"{entry['text'][:_MOST_CHARACTERS]}…"
    if entry["role"] == "assistant":
        return text
    return f"{'✗' if entry['failed'] else '→'} {text}\n"


def _headline(run: Run, status: Status) -> str:
    if status.state == "queued":
        place = queue.position(run)
        return views.progress(status.message + (f" (number {place} in the queue)" if place else ""))
    if status.state == "running":
        message = "Saving, to stop after this step" if run.stop_requested() else status.message or "Training"
        training = status.phase == "train" and status.fraction is None
        done, total = (status.step, status.steps) if training else (status.fraction or 0, status.fraction and 1)
        return _phases(status.phase) + views.progress(wording.reword(message), done, total)
    if status.state == "new":
        return views.note("Not started yet.")
    kind: views.Kind = "good" if status.state == "finished" else "hint" if status.state == "stopped" else "error"
    message = f"Failed. {status.message}" if status.state == "failed" else status.message
    return views.note(wording.reword(message), kind)


def _phases(current: Phase | None) -> str:
    phases = get_args(Phase)
    now = phases.index(current) if current else -1
    steps = []
    for number, phase in enumerate(phases):
        mark = 'aria-current="step"' if number == now else 'class="past"' if number < now else ""
        steps.append(f"<span {mark}>{phase.capitalize()}</span>")
    return f'<div class="phases">{"".join(steps)}</div>'


def points(metrics: Sequence[Record], key: str) -> list[tuple[float, float]]:
    """The validation before the first step stands at step 0."""
    start = [(0.0, metrics[0][f"start_{key}"])] if f"start_{key}" in metrics[0] else []
    return start + [(line["step"], line[key]) for line in metrics if line.get(key) is not None]


def _rounded(value: float | None) -> str | None:
    return None if value is None else f"{value:.3f}"
