"""Measure a run against its base or another model, and browse where the two differ."""

import functools
from contextlib import suppress
from datetime import datetime
from typing import Any

import gradio as gr

from tabs.chat import views as chat_views
from tabs.components import pickers, views, wording
from tabs.components.forms import Form
from tabs.components.jobs import Call, Job
from tabs.components.page import QUIET, Page, Shown, handler
from tabs.components.results import Result
from tabs.components.sending import Sending
from tabs.components.source_picker import SourcePicker
from tabs.evaluate import predict
from workbench.config.evaluation import EvalConfig
from workbench.errors import InputError
from workbench.evaluation import report, stored
from workbench.evaluation.result import Evaluation, Outcome, Pair
from workbench.inference.dialogue import Attachment
from workbench.runs.store.folder import all_runs
from workbench.teacher import destination

_EMPTY = views.empty("Press Evaluate to measure the run against its base model, on rows that it was not trained on.")
_ORDERS = {"Most improved": Evaluation.most_improved, "Most worsened": Evaluation.most_worsened}
_PAGE = 5


def build(page: Page) -> None:
    tab = _Evaluate(page)
    tab.lay_out_choices()
    tab.lay_out_result()
    tab.wire()
    predict.build(page, tab.source)


class _Evaluate:
    def __init__(self, page: Page) -> None:
        self.page, self.evaluation, self.count = page, gr.State(None), gr.State(_PAGE)

    def lay_out_choices(self) -> None:
        self.form = Form(EvalConfig)
        typed = {"value": "", "allow_custom_value": True, "interactive": True}
        with gr.Row(elem_classes="fields"):
            self.source = SourcePicker(self.page)
            self.against = gr.Dropdown([""], label="Against", info="Or type RUN@STEP, an adapter or a model.", **typed)
            self.data = gr.Dropdown([""], label="Held-out data", info="Or type a path or a Hub id.", **typed)
        self.form.fields |= {"against": self.against, "data": self.data}
        with gr.Accordion("A judge, and benchmarks", open=False):
            self.form.add("judge", "benchmark", "benchmark_shots")
            with gr.Row(elem_classes="fields"):
                self.sending = Sending()
        with gr.Accordion("Advanced", open=False):
            self.form.add_rest(within="Advanced")
        with gr.Row():
            self.start = gr.Button("Evaluate", variant="primary")
            self.upload = gr.UploadButton("Upload held-out data")
            self.page.link("Next: publish it", "Publish")

    def lay_out_result(self) -> None:
        self.job = Job(self.form, elem_id="evaluate-status")
        (self.send,) = self.sending.lay_out(self.job, "Send to the judge and evaluate")
        with Result() as self.of_run:  # a stored evaluation names its other inputs itself
            self.earlier = gr.Dropdown(
                [], label="Stored evaluations", visible=False, interactive=True, allow_custom_value=True
            )
            self.summary = gr.HTML(_EMPTY, elem_id="evaluation")
            with gr.Column(visible=False) as self.browser:
                self.order = gr.Radio(list(_ORDERS), value=next(iter(_ORDERS)), label="Cases", interactive=True)
                self.cases = gr.HTML(css_template=chat_views.STYLE, elem_id="evaluation-cases")
                self.more = gr.Button("Show more", size="md")

    def wire(self) -> None:
        listed = [self.cases, self.more, self.count]
        outputs = [self.evaluation, self.earlier, self.summary, self.browser, *listed, *self.of_run.outputs]
        self.of_run.belongs_to([self.source.run])
        inputs = [self.order, self.sending.key, *self.source.widgets, *self.form.widgets]

        def work(agreed: bool, call: Call, *values: Any) -> Shown:
            return self._evaluate(call, dict(zip(inputs, values, strict=True)), agreed)

        for button, agreed in ((self.start, False), (self.send, True)):
            self.job.on(button.click, functools.partial(work, agreed), inputs, [*outputs, *self.sending.outputs])
        self.upload.upload(_data_dropdown, self.upload, self.data, **QUIET)
        self.page.on_open(_choices, [self.data], [self.against, self.data])
        self.page.on_open(self._stored, [self.source.run, self.order], outputs)
        self.source.run.change(handler(self._stored), [self.source.run, self.order], outputs, **QUIET)
        self.earlier.input(handler(self._stored), [self.source.run, self.order, self.earlier], outputs, **QUIET)
        self.order.input(self._cases, [self.evaluation, self.order], listed, **QUIET)
        self.more.click(self._cases, [self.evaluation, self.order, self.count], listed, **QUIET)

    def _evaluate(self, call: Call, shown: Shown, agreed: bool) -> Shown:
        """Unless the user has `agreed` to it, a judge on another machine gets nothing."""
        config, source = self.page.config(EvalConfig, self.form.read_from(shown)), self.source.read(shown)
        if config.judge and destination(config.judge) and not agreed:
            return self.sending.ask(call("workbench.evaluation.evaluate:estimate_judge", source, **config.to_dict()))
        settings = config.to_dict() | {"judge_key": shown[self.sending.key]}
        evaluation = call("workbench.evaluation.evaluate:evaluate_in_turn", source, **settings)
        updates = self._stored(shown[self.source.run], shown[self.order]) | self._show(evaluation, shown[self.order])
        return updates | self.sending.done()

    def _stored(self, name: str | None, order: str, chosen: str | None = None) -> Shown:
        """The run's evaluations, with the chosen or the newest on show."""
        files = {}
        with suppress(InputError):  # an adapter or a model keeps none
            files = {path.name: path for path in stored.stored(self.page.find_run(name))}
        chosen = chosen if chosen in files else next(iter(files), None)
        choices = [
            (f"{datetime.fromtimestamp(path.stat().st_mtime):%d %b %Y, %H:%M:%S}", file) for file, path in files.items()
        ]
        picker = gr.Dropdown(choices=choices, value=chosen, visible=len(files) > 1)
        stamp = self.of_run.stamp({self.source.run: name})
        return {self.earlier: picker} | stamp | self._show(stored.read(files[chosen]) if chosen else None, order)

    def _show(self, evaluation: Evaluation | None, order: str) -> Shown:
        shown = {self.evaluation: evaluation, self.browser: gr.Column(visible=bool(evaluation))}
        return shown | {self.summary: _summary(evaluation) if evaluation else _EMPTY} | self._cases(evaluation, order)

    def _cases(self, evaluation: Evaluation | None, order: str, before: int = 0) -> Shown:
        pairs, count = _ORDERS[order](evaluation) if evaluation else [], before + _PAGE
        cases = "".join(_case(evaluation, pair) for pair in pairs[:count] if evaluation)
        return {
            self.cases: cases or views.note("There is no such case."),
            self.more: gr.Button(visible=len(pairs) > count),
            self.count: count,
        }


def _choices(chosen: str) -> tuple[gr.Dropdown, gr.Dropdown]:
    against = [("The base model", ""), *((run.name, run.name) for run in all_runs())]
    return gr.Dropdown(choices=against), _data_dropdown(chosen)


def _data_dropdown(chosen: str) -> gr.Dropdown:
    return pickers.data_dropdown(chosen, ("The run's validation data", ""))


def _summary(evaluation: Evaluation) -> str:
    warnings = "".join(views.note(wording.reword(warning), "warning") for warning in evaluation.warnings)
    summary = views.heading(report.title(evaluation)) + warnings + views.table(*report.table(evaluation))
    summary += "".join(map(views.note, report.remarks(evaluation)))
    if evaluation.by_tool():
        summary += views.heading("By tool") + views.table(*report.tool_table(evaluation))
    if evaluation.labels:
        summary += views.heading("Confusion matrix") + views.table(*report.confusion_table(evaluation, "tuned"))
    return summary


def _case(evaluation: Evaluation, pair: Pair) -> str:
    def answer(by: str, outcome: Outcome, kind: str) -> str:
        by = f"{kind.capitalize()} · {by}" if evaluation.against_base else by
        card = chat_views.card(by, outcome.reply or "", report.outcome_line(outcome), kind)
        return f'<div class="scrolling" tabindex="0">{card}</div>'  # a reply that loops would fill several screens

    images = []
    with suppress(InputError):  # they may be gone since
        images = list(map(Attachment.read, pair.images))
    replies = chat_views.side_by_side(
        answer(evaluation.tuned, pair.tuned, "tuned"),
        answer(evaluation.base, pair.base, "base"),
        chat_views.card("Reference", pair.reference),
    )
    if judgement := pair.judgement:
        verdict = f"Model-judged by {evaluation.judge} · {judgement.winner}"
        replies += chat_views.side_by_side(chat_views.card(verdict, "\n".join(judgement.reasons)))
    return chat_views.asked(report.place(pair), pair.question, images) + replies
