"""Comparisons and sweeps, in the Runs tab. Both vary the settings that stand in the Train tab."""

import base64
import functools
from pathlib import Path
from typing import Any

import gradio as gr

from tabs.components import views, wording
from tabs.components.forms import Form
from tabs.components.jobs import Call, Job
from tabs.components.page import LATEST, QUIET, Page, Values, handler, tell
from tabs.runs.widgets import Sent, action_button, after_check, confirmed_delete
from workbench.config.train import TrainConfig, foreign_settings
from workbench.errors import InputError
from workbench.export.hub.upload import Destination
from workbench.runs import queue
from workbench.runs.preflight.before_start import check_before_start
from workbench.runs.starting_weights import resolve_start
from workbench.runs.studies.compare import Comparison
from workbench.runs.studies.compare_report import Report, make_report
from workbench.runs.studies.study import Study
from workbench.runs.studies.sweep import HEADERS, Sweep


class _Studies:
    """A form that starts one, and a view of the chosen one."""

    kind: type[Study[Any]]
    purpose: str

    def __init__(self, page: Page, timer: gr.Timer) -> None:
        self.page, word, sent = page, self.kind.kind, gr.State(Sent())
        self.basis, self.form = gr.HTML(), Form(self.kind.plan_type)
        self.form.add(*self.form.settings)
        start = gr.Button(f"Start the {word}", variant="primary", size="md")
        self.picker = gr.Dropdown([], label=word.capitalize(), interactive=True, allow_custom_value=True)
        self.view = gr.HTML(elem_id=word)
        with gr.Row():
            self.stop, self.resume, self.delete = (
                action_button(f"{verb} the {word}") for verb in ("Stop", "Resume", "Delete")
            )
        deleted = confirmed_delete(self.delete, self.picker, self._question, lambda name: self.kind.find(name).delete())
        with gr.Column(visible=False) as self.next_step:
            self.build_next_step()

        shown = [self.view, self.stop, self.resume, self.delete, self.next_step]
        refresh = (handler(self._refresh), [self.picker, sent], shown)
        gr.on([timer.tick, self.picker.change], *refresh, **LATEST)
        opened = page.on_open(self._opened, [page.settings, self.picker, sent], [self.basis, self.picker])
        opened.then(*refresh, **LATEST)
        start.click(handler(self._start), [page.settings, *self.form.widgets], self.picker, api_name=f"start_{word}")
        self.stop.click(handler(lambda name: self.kind.find(name).stop()), self.picker, api_name=f"stop_{word}")
        self.resume.click(handler(self._resume), self.picker, api_name=f"resume_{word}")
        deleted.success(lambda: self._choices(None), outputs=self.picker, **QUIET)

    def build_next_step(self) -> None:
        raise NotImplementedError

    def show(self, study: Any, state: str) -> tuple[str, bool]:
        """The HTML, and whether the next step can be taken."""
        raise NotImplementedError

    def _opened(self, values: Values, name: str | None, sent: Sent) -> tuple[str, gr.Dropdown]:
        sent.clear()
        data = values.get("data") or ()
        names = ", ".join(Path(source).name for source in ([data] if isinstance(data, str) else data))
        basis = f"The rest comes from the Train tab: {Path(values.get('model') or 'its model').name} on {names}."
        note = views.note(f"{self.purpose} {basis if data else 'Choose data in the Train tab first.'}")
        return note, self._choices(name)

    def _start(self, values: Values, *shown: Any) -> gr.Dropdown:
        hidden = foreign_settings(values.get("objective", "sft"))  # as in the Train tab's form
        base = resolve_start(self.page.config(TrainConfig, {name: values[name] for name in values.keys() - hidden}))
        plan = self.page.config(self.kind.plan_type, self.form.read(shown))
        check_before_start(base)
        study = self.kind.create(base, plan)
        study.submit()
        return self._choices(study.name)

    def _resume(self, name: str) -> None:
        study = self.kind.find(name)
        self.page.access.runnable(study.base)
        study.submit()

    def _refresh(self, name: str | None, sent: Sent) -> Any:
        try:
            study = self.kind.find(name or "")
        except InputError:
            state, view, ready = "", views.note(f"No {self.kind.kind} yet."), False
        else:
            view, ready = self.show(study, state := study.state())
            view = _progress(study, state) + view
        active = state in queue.ACTIVE
        buttons = {self.stop: active, self.resume: state == "stopped", self.delete: bool(state) and not active}
        return sent.changes({self.view: view, self.next_step: ready} | buttons)

    def _choices(self, chosen: str | None) -> gr.Dropdown:
        names = [study.name for study in self.kind.all()]
        return gr.Dropdown(choices=names, value=chosen if chosen in names else next(iter(names), None))

    def _question(self, name: str) -> str:
        return f"Delete {name}, with all of its runs? This can't be undone."


class Comparisons(_Studies):
    kind = Comparison
    purpose = "Take the same steps on each combination, and see what each costs."

    def build_next_step(self) -> None:
        def checked(name: str, typed: str, *shown: Any) -> tuple[Comparison, Destination, str | None]:
            destination, token = Destination.from_dict(form.read(shown)), self.page.access.hub_token(typed)
            return Comparison.find(name), destination, token

        def push(call: Call, *fields: Any) -> dict[Any, Any]:
            address = call("workbench.export.hub.comparison:push_comparison", *checked(*fields))
            return {job.status: views.link("Pushed to", address)}

        with gr.Accordion("Push it to the Hub, with its adapters and logs", open=False):
            form = Form(Destination)
            form.add(*form.settings)
            token = gr.Textbox(label="Token for the comparison", info="Default: this machine's login.", type="password")
            button, job = gr.Button("Push the comparison", size="md"), Job(form, elem_id="comparison-pushed")
        fields = [self.picker, token, *form.widgets]
        job.on(after_check(button, checked, fields, "push_comparison"), push, fields)

    def show(self, study: Comparison, state: str) -> tuple[str, bool]:
        report = make_report(study)
        tables = "".join(
            views.heading(title) + views.table(header, (map(wording.reword, row) for row in rows))
            for title, header, rows in report.tables()
        )
        if state != "finished":
            losses = {cell.label: list(enumerate(cell.losses, 1)) for cell in report.cells if cell.losses}
            return tables + (views.chart("Training loss", losses, key=study.name) if losses else ""), False
        return tables + _written(report, study.path) + views.note(report.method), True


class Sweeps(_Studies):
    kind = Sweep
    purpose = "Try settings in short runs, and find those with the lowest validation loss."

    def build_next_step(self) -> None:
        def train(name: str) -> tuple[str, gr.Tabs]:
            page.access.runnable(best := Sweep.find(name).best_config())
            run = queue.submit_new(best)
            tell(f"Started {run.name}.")
            return run.name, page.go_to("Train")

        def edit(name: str) -> tuple[Values, gr.Tabs]:
            return Sweep.find(name).best_config().to_dict(), page.go_to("Train")

        page = self.page
        with gr.Row():
            full, edited = gr.Button("Train the best in full", variant="primary"), gr.Button("Edit the best in Train")
        full.click(handler(train), self.picker, [page.run, page.tabs], api_name="train_best")
        edited.click(handler(edit), self.picker, [page.settings, page.tabs], **QUIET)

    def show(self, study: Sweep, state: str) -> tuple[str, bool]:
        trials, best = study.trials(), study.best()
        table = views.table(HEADERS, (map(wording.reword, trial.cells()) for trial in trials)) if trials else ""
        verdict = views.note(f"Trial {best.number} is the best: {best.cells()[1]}.", "good") if best else ""
        return verdict + table, best is not None


def _progress(study: Study[Any], state: str) -> str:
    if state not in queue.ACTIVE:
        return views.note(f"{study.name} is {state}.")
    for run in study.runs():
        if (status := run.status()).state == "running":
            return views.progress(f"{run.name}: {status.message}", status.step, status.steps)
    return views.progress("Waiting for its turn")


@functools.lru_cache(maxsize=4)
def _written(report: Report, folder: Path) -> str:
    """Write the report's files, and show its charts with links that download the rest."""
    report.write(folder)

    def inline(name: str, kind: str) -> str:
        return f"data:{kind};base64,{base64.b64encode((folder / name).read_bytes()).decode()}"

    kinds = {"report.md": "text/markdown", "report.json": "application/json", "charts.png": "image/png"}
    links = ", ".join(f'<a download="{name}" href="{inline(name, kind)}">{name}</a>' for name, kind in kinds.items())
    image = f'<img alt="Speed, memory and loss of each cell" src="{inline("charts.png", "image/png")}">'
    return f"{image}<p>Download {links}</p>"
