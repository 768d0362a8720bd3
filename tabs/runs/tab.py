"""The Runs tab: every run with its curves and settings, and comparisons and sweeps."""

import functools
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

import gradio as gr

from tabs.components import run_views, views
from tabs.components.page import LATEST, QUIET, Page, handler, tell
from tabs.runs import studies as runs_studies
from tabs.runs import tracking as runs_tracking
from tabs.runs.widgets import Sent, action_button, confirmed_delete
from workbench import units
from workbench.errors import InputError
from workbench.machine import GIB
from workbench.runs import queue
from workbench.runs.create import settings_of
from workbench.runs.store import manage
from workbench.runs.store.folder import Run, all_runs
from workbench.units import counted

MOST_CHOSEN = 6  # as many as there are colours for curves
_MOST_ROWS = 100
_EMPTY = "No runs yet. Start one in the Train tab, and it appears here."
_ON_ROW_CLICK = """
element.addEventListener("click", event => {
    const row = event.target.closest("tbody tr");
    if (row) trigger("click", {run: row.cells[1].textContent});
});
"""
_TABLE_STYLE = """
tbody tr { cursor: pointer; }
tbody tr:hover { background: var(--background-fill-secondary); }
td { white-space: nowrap !important; font-variant-numeric: tabular-nums; }
td:first-child { width: 1em; padding-right: 0 !important; color: var(--accent); }
"""


def build(page: Page) -> None:
    timer = page.timer(2)
    with gr.Tabs():
        with gr.Tab("All runs"):
            _RunList(page, timer)
            runs_tracking.build(page)
        with gr.Tab("Compare"):
            runs_studies.Comparisons(page, timer)
        with gr.Tab("Sweep"):
            runs_studies.Sweeps(page, timer)


class _RunList:
    def __init__(self, page: Page, timer: gr.Timer) -> None:
        self.page, self.sent = page, gr.State(Sent())
        with gr.Row():
            self.search = gr.Textbox(label="Filter", placeholder="Words from a name, state, model or data", max_lines=1)
            self.chosen = gr.Dropdown(
                [], label="Chosen runs", multiselect=True, interactive=True, allow_custom_value=True, scale=2
            )
        self.table = gr.HTML(elem_id="runs-table", js_on_load=_ON_ROW_CLICK, css_template=_TABLE_STYLE)
        self.notes = gr.HTML(elem_id="runs-notes")
        with gr.Row():
            actions = ("Watch", "Chat with it", "Clone", "Rename", "Stop and save", "Resume")
            self.buttons = {label: action_button(label) for label in actions}
            self.buttons["Delete"] = action_button("Delete", "stop")
        with gr.Row(visible=False, equal_height=True) as self.renaming:
            self.new_name = gr.Textbox(label="New name", max_lines=1, scale=3)
            self.save_name = gr.Button("Save the name", variant="primary")
        deleted = confirmed_delete(self.buttons["Delete"], self.chosen, self.deletion_question, self.delete)
        self.curves, self.settings = gr.HTML(elem_id="runs-curves"), gr.HTML(elem_id="runs-settings")
        self._wire(timer, deleted)

    def _wire(self, timer: gr.Timer, deleted: Any) -> None:
        page, chosen, buttons = self.page, self.chosen, self.buttons
        shown = [self.table, self.notes, self.curves, self.settings, *buttons.values()]
        refresh = (handler(self.refresh), [self.search, chosen, self.sent], shown)
        gr.on([timer.tick, self.search.change, chosen.change], *refresh, **LATEST)
        page.on_open(self.opened, [chosen, page.run, self.sent], [chosen]).then(*refresh, **LATEST)
        deleted.success(lambda: _choose([]), outputs=chosen, **QUIET).then(*refresh, **LATEST)
        self.table.click(self.toggle, chosen, chosen, **QUIET)
        for label, tab in (("Watch", "Train"), ("Chat with it", "Chat")):
            buttons[label].click(handler(functools.partial(self.open_in, tab)), chosen, [page.run, page.tabs], **QUIET)
        buttons["Clone"].click(handler(self.clone), chosen, [page.settings, page.tabs], **QUIET)
        for label, action, name in (("Stop and save", self.stop, "stop_runs"), ("Resume", self.resume, "resume_runs")):
            buttons[label].click(handler(action), chosen, api_name=name).then(*refresh, **LATEST)
        renaming = [self.renaming, self.new_name]
        buttons["Rename"].click(lambda names: (gr.Row(visible=True), names[0]), chosen, renaming, **QUIET)
        chosen.change(lambda: gr.Row(visible=False), outputs=self.renaming, **QUIET)
        saved = [self.save_name.click, self.new_name.submit]
        gr.on(saved, handler(self.rename), [chosen, self.new_name], chosen, api_name="rename_run")

    def opened(self, names: list[str] | None, current: str | None, sent: Sent) -> gr.Dropdown:
        queue.wake()
        sent.clear()
        return _choose(names or ([current] if current else [run.name for run in all_runs()[:1]]))

    def toggle(self, names: list[str] | None, event: gr.EventData) -> gr.Dropdown:
        names = names or []
        return _choose([name for name in names if name != event.run] if event.run in names else [*names, event.run])

    def refresh(self, words: str | None, names: list[str] | None, sent: Sent) -> Any:
        summaries = manage.summaries()
        chosen = [summary for name in names or () for summary in summaries if summary.name == name]
        states = {summary.state for summary in chosen}
        readable = [summary for summary in chosen if summary.state != "unreadable"][-MOST_CHOSEN:]
        runs = [_opened(summary.folder, summary.name) for summary in readable]
        alone, active = len(chosen) == len(readable) == 1, bool(states & set(queue.ACTIVE))
        visible = {
            "Watch": alone,
            "Chat with it": alone and not active and bool(runs[0].checkpoints()),
            "Clone": alone,
            "Rename": alone and not active,
            "Stop and save": active,
            "Resume": bool(states & {"new", "stopped", "failed", "killed"}),
            "Delete": bool(chosen) and not active,
        }
        notes = (
            views.note(f"{summary.name}: {summary.message}", "hint" if summary.state == "queued" else "error")
            for summary in chosen
            if summary.state in ("queued", "failed", "killed", "unreadable")
        )
        fresh = {
            self.table: table(summaries, (words or "").lower().split(), names or []),
            self.notes: "".join(notes),
            self.curves: curves(runs),
            self.settings: _differences(runs),
        }
        return sent.changes(fresh | {self.buttons[label]: value for label, value in visible.items()})

    def open_in(self, tab: str, names: list[str]) -> tuple[str, gr.Tabs]:
        return self._only_run(names).name, self.page.go_to(tab)

    def clone(self, names: list[str]) -> tuple[dict[str, Any], gr.Tabs]:
        return settings_of(self._only_run(names)).to_dict(), self.page.go_to("Train")

    def stop(self, names: list[str]) -> None:
        for run in self._runs(names):
            if run.status().state in queue.ACTIVE:
                queue.stop(run)

    def resume(self, names: list[str]) -> None:
        for run in self._runs(names):
            if run.status().state not in (*queue.ACTIVE, "finished"):
                self.page.access.runnable(run.config)
                queue.submit(run)

    def rename(self, names: list[str], name: str) -> gr.Dropdown:
        return _choose([manage.rename(self._only_run(names), (name or "").strip()).name])

    def deletion_question(self, names: list[str]) -> str:
        disk = units.size(sum(summary.disk for summary in manage.summaries() if summary.name in names))
        return f"Delete {', '.join(names)}, with all checkpoints and results ({disk})? This can't be undone."

    def delete(self, names: list[str]) -> None:
        manage.delete(self._runs(names))
        tell(f"Deleted {', '.join(names)}.")

    def _runs(self, names: list[str] | None) -> list[Run]:
        return [self.page.find_run(name) for name in names or [""]]

    def _only_run(self, names: list[str] | None) -> Run:
        if names and len(names) > 1:
            raise InputError("Chosen runs", "this is for one run", "Choose only one.")
        return self._runs(names)[0]


def _differences(runs: Sequence[Run]) -> str:
    if not (rows := manage.differences(runs)):
        return ""
    return views.heading("Settings that differ") + views.table(["Setting", *(run.name for run in runs)], rows)


def _choose(names: list[str]) -> gr.Dropdown:
    known = [run.name for run in all_runs()]
    return gr.Dropdown(choices=known, value=[name for name in names if name in known])


def table(summaries: list[manage.Summary], words: list[str], chosen: Sequence[str]) -> str:
    if not summaries:
        return views.note(_EMPTY)
    rows = [cells for summary in summaries if _matches(cells := summary.cells(), words)]
    count = f"{len(rows)} of {len(summaries)} runs match" if words else counted(len(rows), "run")
    caption = (
        f"{count}{f'; the newest {_MOST_ROWS} are shown' if len(rows) > _MOST_ROWS else ''}. "
        f"On disk: {units.size(sum(summary.disk for summary in summaries))}. Click rows to choose them."
    )
    marked = (["●" if cells[0] in chosen else "", *cells] for cells in rows[:_MOST_ROWS])
    return views.table(["Chosen", *manage.HEADERS], marked) + f"<small>{escape(caption)}</small>"


def _matches(cells: list[str], words: list[str]) -> bool:
    return all(word in " ".join(cells).lower() for word in words)


@functools.lru_cache(maxsize=2 * MOST_CHOSEN)
def _opened(folder: str, name: str) -> Run:
    """A `Run` that is kept reads only the metrics that are new."""
    return Run(Path(folder), name)


def curves(runs: Sequence[Run]) -> str:
    return _curves(tuple((run, _last_change(run)) for run in runs))


def _last_change(run: Run) -> int:
    path = run.metrics_journal.path
    return path.stat().st_mtime_ns if path.exists() else 0


@functools.lru_cache(maxsize=8)
def _curves(runs: tuple[tuple[Run, int], ...]) -> str:
    """Each run comes with the time of its last step, for the cache."""
    metrics = {run.name: lines for run, _ in runs if (lines := run.metrics())}
    titles = {
        "loss": "Loss",
        "val_loss": "Validation loss",
        "reward": "Reward",
        "val_reward": "Validation reward",
        "accuracy": "Accuracy",
    }
    charts = {
        title: {name: run_views.points(lines, key) for name, lines in metrics.items()} for key, title in titles.items()
    }
    # Where a run has rewards, its loss says nothing about its progress.
    charts["Loss"] = {name: points for name, points in charts["Loss"].items() if not charts["Reward"][name]}
    charts["Tokens a second"] = {
        name: [(line["step"], line["tokens"] / line["seconds"]) for line in lines] for name, lines in metrics.items()
    }
    charts["Peak memory, GiB"] = {
        name: [(line["step"], line["peak_memory"] / GIB) for line in lines] for name, lines in metrics.items()
    }
    pieces = [
        views.chart(title, lines, key=" ".join(metrics)) for title, lines in charts.items() if any(lines.values())
    ]
    return views.grid(*pieces[:2]) + views.grid(*pieces[2:]) if pieces else ""
