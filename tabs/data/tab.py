"""The Data tab: bring data in, and see exactly what will be trained."""

import functools
from collections.abc import Iterator
from typing import Any

import gradio as gr

from tabs.components import jobs, notices, views, wording
from tabs.components.forms import Form
from tabs.components.jobs import Call, Job
from tabs.components.page import QUIET, Page, Values, handler, tell
from tabs.components.pickers import data_choices, model_picker
from tabs.components.presets import for_objective
from tabs.components.results import Result
from tabs.data import views as data_views
from tabs.data.generate import Generate
from tabs.data.reading import Reading
from tabs.data.review import ReviewPanel
from tabs.data.sources import IN_TURN, NewSource, instead
from workbench.config import mix
from workbench.config.data import DataConfig
from workbench.data.inspection.choices import Choices
from workbench.data.inspection.report import Report
from workbench.data.sources import library
from workbench.errors import Failure, InputError
from workbench.paths import ASSETS
from workbench.subprocesses import Subprocess
from workbench.training.objectives import OBJECTIVES, objective_for

_SAMPLE = "pirate-chat"
_START = "Choose a sample or bring your own data: conversations, questions and answers, agent logs, images or text."
_COLUMN_ADVICE = {
    "--columns ignore=": "To train without it, add it to “Columns to ignore” under “Columns”.",
    "alone, give --columns text=": "To train on the text alone, choose the “Text column” under “Columns”.",
    "--columns prompt=prompt": "Under “Columns”, choose the “Response column”; for rewards, the “Prompt column” alone.",
    "--columns": "Say what each column holds under “Columns”.",
}
_OPEN_ROW = """element.addEventListener('click', event => {
    const link = event.target.closest('[data-row]');
    if (!link) return;
    trigger('click', {row: Number(link.dataset.row), page: Number(link.dataset.page ?? 0)});
    document.getElementById('row-picker').scrollIntoView({block: 'nearest', behavior: 'smooth'});
});"""


def build(page: Page) -> None:
    tab = _DataTab(page)
    with gr.Row():
        with gr.Column(scale=2, min_width=320):
            tab.lay_out_choices()
        with gr.Column(scale=3, min_width=320, elem_id="data-results"):
            tab.lay_out_results()
    tab.wire(Generate(page, tab.form), ReviewPanel(page, tab.form))


def _edits(field: Any) -> tuple[Any, ...]:
    """Text counts once it is typed to its end. A list of several choices raises no `input` for a typed one."""
    if isinstance(field, gr.Textbox):
        return field.blur, field.submit
    return (field.change if getattr(field, "multiselect", False) else field.input,)


class _DataTab:
    def __init__(self, page: Page) -> None:
        self.page, self.form = page, Form(DataConfig)
        self.asked = gr.State({})  # the settings that the results are for
        self.kind = gr.State(None)
        self.viewer = Subprocess()  # rows stay quick to look at while another one reads the whole dataset

    def lay_out_choices(self) -> None:
        form = self.form
        form.fields["model"] = model_picker()
        info = "A sample or an imported dataset. Choose several to mix them."
        form.fields["data"] = gr.Dropdown(
            data_choices(), label="Data", info=info, multiselect=True, allow_custom_value=True, interactive=True
        )
        self.new_source = NewSource(self.page)
        self.reading = Reading(self.page, form)
        with gr.Accordion("What is trained", open=False):
            form.add("replies", "reasoning", "thinking", "max_length", "image_size", "chat_template", "tool_format")
            form.add("token_budget", "shorten_preamble", "rope_scaling", "rope_factor")
        with gr.Accordion("Cleaning, mixing and validation", open=False):
            form.add("dedupe", "redact", "skip_bad_rows", "data_weights", "val_fraction", "val_data", "seed")
        with gr.Accordion("Reading", open=False):
            form.add("subset", "split", "encoding", "columns", "source_options", "fetch_images")
        with gr.Accordion("Keep or remove a dataset", open=False):
            info = "Keeps a copy of the rows as they are read now: mapped, filtered and cleaned."
            self.name = gr.Textbox(label="Name for the copy", info=info, max_lines=1)
            with gr.Row():
                self.keep = gr.Button("Keep a copy", size="md")
                self.remove = gr.Button("Remove the chosen dataset", size="md", variant="stop")
            self.keeping = Job(elem_id="kept")

    def lay_out_results(self) -> None:
        with gr.Column(elem_id="first-start") as self.empty:
            gr.HTML(views.heading("See what will be trained") + views.empty(_START))
            self.sample = gr.Button("Start with a sample", variant="primary")
        self.job = Job(self.form, fills_fixes=False, elem_id="data-status")
        with self.job.result:
            self.summary = gr.HTML(elem_id="data-summary")
            with gr.Row():
                action = {"visible": False, "size": "md", "min_width": 210}
                self.skip, self.dedupe, self.redact = (gr.Button(**action) for _ in range(3))
                self.train = gr.Button("Next: train on this", variant="primary", **action)
        style = (ASSETS / "page" / "data.css").read_text(encoding="utf-8")
        clickable = functools.partial(gr.HTML, css_template=style, js_on_load=_OPEN_ROW + notices.SEND_FIX)
        with Result() as self.shown_row:
            with gr.Row(visible=False, elem_id="row-picker", equal_height=True) as self.picker:
                self.previous = gr.Button("Previous row", size="md", min_width=90)
                self.number = gr.Number(0, label="Row", precision=0, container=False, min_width=70)
                self.next = gr.Button("Next row", size="md", min_width=90)
            self.row = clickable(elem_id="data-row")
        with self.job.result:
            self.charts, self.findings = clickable(elem_id="data-charts"), clickable(elem_id="data-findings")
        self.again = gr.Button("Read again", size="md", visible=False)

    def wire(self, generate: Generate, review: ReviewPanel) -> None:
        page, form = self.page, self.form
        fields = [page.settings, self.asked, self.job.subprocesses]
        changed = [page.settings, self.asked, *form.widgets]
        outdating = [self.asked.change, self.again.click, self.reading.capture.count.change]
        look = functools.partial(gr.on, outdating, trigger_mode="always_last")
        self.wire_rows(look)
        results = [self.summary, self.charts, self.findings, self.skip, self.dedupe, self.redact, self.train, self.kind]
        self.job.on(look, self.inspect, form.widgets, [*results, *self.reading.outputs])
        kept = self.keeping.on(self.keep.click, self.keep_copy, [self.name, *form.widgets], form.widgets)
        # Only afterwards: from within a job, the change of `asked` would reach the browser before the new fields.
        for added in (kept, generate.wire()):
            added.then(self.take_fields, [*fields, *form.widgets], [page.settings, self.asked], **IN_TURN)
        review.wire(self.apply, fields, changed)

        page.on_open(self.opened, fields, changed)
        notices.on_fix([self.job.status, self.row, self.findings], self.apply, fields, changed, **IN_TURN)
        edits = [event for field in form.widgets for event in _edits(field)]
        gr.on(edits, handler(self.edit), [*fields, *form.widgets], changed, **IN_TURN)
        self.new_source.wire(self.apply, fields, changed)
        self.reading.wire(self.apply, self.asked, fields, changed)
        for button, changes in (
            (self.sample, instead(_SAMPLE)),
            (self.skip, {"skip_bad_rows": True}),
            (self.dedupe, {"dedupe": "near"}),
            (self.redact, {"redact": True}),
        ):
            button.click(functools.partial(self.apply, changes), fields, changed, **IN_TURN)

        self.sample.click(None, js="() => { document.body.dataset.startedWithSample = true; }")
        self.train.click(self.hand_over, [page.settings, self.kind], [page.settings, page.tabs], **QUIET)
        confirm = (
            "(...values) => { if (!confirm('Remove this imported dataset for good?')) values[0] = []; return values; }"
        )
        self.remove.click(handler(self.remove_set), [form.fields["data"], *fields], changed, js=confirm, **QUIET)

    def wire_rows(self, look: Any) -> None:
        def first(*shown: Any) -> Iterator[dict[Any, Any]]:
            asked = self.form.read(shown)
            chosen = bool(asked["data"])
            yield {self.empty: gr.Column(visible=not chosen), self.again: gr.Button(visible=chosen)}
            try:
                updates = self.show_row(asked, 0) | {self.picker: gr.Row(visible=True)}
            except (InputError, Failure):  # the inspection meets the same, and says so
                updates = {self.row: "", self.picker: gr.Row(visible=False)}
            yield updates | self.shown_row.stamp(dict(zip(self.form.widgets, shown, strict=True)))

        def clicked(asked: Values, event: gr.EventData) -> dict[Any, Any]:
            return self.show_row(asked, int(event.row), int(event.page))

        def step(by: int, asked: Values, number: int | None) -> dict[Any, Any]:
            return self.show_row(asked, max((number or 0) + by, 0))

        shown = [self.row, self.number]
        self.shown_row.belongs_to(self.form.widgets)
        outputs = [*shown, *self.shown_row.outputs, self.empty, self.again, self.picker]
        look(first, self.form.widgets, outputs, show_progress="hidden", api_visibility="private")
        gr.on([self.row.click, self.charts.click, self.findings.click], handler(clicked), [self.asked], shown, **QUIET)
        for event, by in ((self.previous.click, -1), (self.number.submit, 0), (self.next.click, 1)):
            event(handler(functools.partial(step, by)), [self.asked, self.number], shown, **QUIET)

    def ask(self, changes: Values, settings: Values, asked: Values, running: list[Subprocess]) -> dict[Any, Any]:
        """If the changes are news, what is still being worked out for the old settings is dropped."""
        values = self.form.read(self.form.fill(asked | changes))
        if values != asked:
            jobs.cancel(running)
        return {self.page.settings: settings | values, self.asked: values}

    def edit(self, event: gr.EventData, settings: Values, asked: Values, running: list[Subprocess], *shown: Any) -> Any:
        changes = self.form.edited(event, shown)
        if "data" not in changes or not asked or list(changes["data"]) == list(asked["data"]):
            return self.ask(changes, settings, asked, running)
        defaults = {name: setting.default for name, setting in self.form.settings.items()}
        options = mix.rechosen(asked, list(changes["data"]), defaults)
        return self.form.updates(options) | self.ask(changes | options, settings, asked, running)

    def take_fields(self, settings: Values, asked: Values, running: list[Subprocess], *shown: Any) -> Any:
        return self.ask(self.form.read(shown), settings, asked, running)

    def apply(self, changes: Values, settings: Values, asked: Values, running: list[Subprocess]) -> dict[Any, Any]:
        """Changes that the fields must show too."""
        return self.field_updates(changes) | self.ask(changes, settings, asked, running)

    def field_updates(self, changes: Values) -> dict[Any, Any]:
        updates = self.form.updates(changes)
        if (data := self.form.fields["data"]) in updates:
            updates[data] = gr.Dropdown(choices=data_choices(), value=updates[data], allow_custom_value=True)
        return updates

    def opened(self, settings: Values, *rest: Any) -> dict[Any, Any]:
        usual = {name: setting.default for name, setting in self.form.settings.items()}
        return self.apply(usual | settings, settings, *rest)

    def config(self, asked: Values) -> DataConfig:
        """Bad rows are always passed over here, so that all of them can be shown."""
        if not asked.get("data"):
            raise InputError("Data", "none is chosen", "Choose a sample, or bring your own.")
        return self.page.config(DataConfig, asked).replace(skip_bad_rows=True)

    def show_row(self, asked: Values, number: int, page: int = 0) -> dict[Any, Any]:
        shown = self.viewer.call("workbench.data.inspection.row_view:show", self.config(asked), number)
        self.reword(shown["problems"])
        return {self.row: data_views.row(shown, page), self.number: number}

    def inspect(self, call: Call, *shown: Any) -> dict[Any, Any]:
        asked = self.form.read(shown)
        updates: dict[Any, Any] = dict.fromkeys((self.summary, self.charts, self.findings), "")
        updates |= {button: gr.Button(visible=False) for button in (self.skip, self.dedupe, self.redact, self.train)}
        if not asked.get("data"):
            return updates | self.reading.offer(Choices({}, []), unfold=False)
        try:
            config = self.config(asked)
            choices = call("workbench.data.inspection.choices:choices", config)
            updates |= self.reading.offer(choices, unfold=True)  # in case the rest fails
            report = call("workbench.data.inspection.report:inspect", config)
        except (InputError, Failure) as error:
            return updates | self.job.refusal(error)
        self.reword(report["problems"])
        report["notices"] = list(map(wording.reword, report["notices"]))
        unclear = any("columns" in kind or kind == "text and label" for kind in report["problem_counts"])
        unfold = unclear or bool(config.columns or config.source_options)
        return updates | self.reading.offer(choices, unfold) | self.results(report, asked)

    def reword(self, problems: list[Values]) -> None:
        """Their advice names flags, and here there are fields."""
        for problem in problems:
            fix = next((advice for flag, advice in _COLUMN_ADVICE.items() if flag in problem["fix"]), problem["fix"])
            problem |= {"fix": wording.reword(fix), "buttons": notices.buttons_for(fix, [self.form])}

    def results(self, report: Report, asked: Values) -> dict[Any, Any]:
        bad = 0 if asked["skip_bad_rows"] else report["bad_rows"]
        repeats = report["duplicates"]["near"]
        if asked["dedupe"] == "off":
            repeats += report["duplicates"]["exact"]
        secrets = sum(report["secrets"]["counts"].values())
        ready = bool(report["train_examples"]) and not bad and not report["empty_sources"]
        summary = data_views.summary(report)
        if bad and report["train_examples"]:
            summary += views.note(f"Bad rows: {bad:,}. Repair or skip them to train; see the findings.", "error")
        return {
            self.summary: summary,
            self.charts: data_views.charts(report),
            self.findings: data_views.findings(report),
            self.kind: report["kind"],
            self.skip: gr.Button(f"Skip bad rows ({bad:,})", visible=bool(bad and report["train_examples"])),
            self.dedupe: gr.Button(
                f"Remove duplicates ({repeats:,})", visible=bool(repeats) and asked["dedupe"] != "near"
            ),
            self.redact: gr.Button(f"Redact secrets ({secrets:,})", visible=bool(secrets) and not asked["redact"]),
            self.train: gr.Button(visible=True, interactive=ready),
        }

    def hand_over(self, settings: Values, kind: str | None) -> tuple[Values, gr.Tabs]:
        objective, kind = settings.get("objective", "sft"), kind or "supervised"
        # An objective that trains on prompts can take them from conversations too.
        suitable = (kind, "prompt") if kind == "supervised" else (kind,)
        if OBJECTIVES[objective].data_kind not in suitable:
            objective = objective_for(kind).name
        return for_objective(settings, objective), self.page.go_to("Train")

    def keep_copy(self, call: Call, name: str | None, *shown: Any) -> dict[Any, Any]:
        asked = self.form.read(shown)
        config = self.config(asked).replace(skip_bad_rows=asked["skip_bad_rows"])
        kept, _ = call("workbench.data.quality.cleaning:keep", config, (name or "").strip())
        done = {self.keeping.status: views.note(f"Kept as {kept}.", "good")}
        return self.field_updates(instead(kept)) | done

    def remove_set(self, chosen: list[str], *values: Any) -> Any:
        if not chosen:
            return gr.skip()
        if len(chosen) > 1 or not self.page.access.paths:
            raise InputError("Data", "only the app's owner can remove a dataset, and one at a time", "Choose just one.")
        library.remove(chosen[0])
        tell(f"Removed {chosen[0]}.")
        return self.apply({"data": []}, *values)
