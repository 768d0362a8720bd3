"""A table of the chosen dataset, in which rows are found, scored, edited and dropped."""

from collections.abc import Callable
from html import escape
from typing import Any

import gradio as gr

from tabs.components import views
from tabs.components.forms import Form
from tabs.components.jobs import Call, Job
from tabs.components.page import QUIET, Page, Shown, Widgets, handler, tell
from tabs.components.sending import Sending
from tabs.data.sources import Apply, instead
from workbench.config.review import RowFilter
from workbench.config.settings import describe
from workbench.config.source import SourceConfig
from workbench.config.teacher import TeacherSettings
from workbench.errors import InputError
from workbench.review import entries
from workbench.review.table import Review

_PAGE, _CELL = 20, 120  # rows, characters
_PICKED = ("finding", "tool", "label")
_OPEN_ROW = """element.addEventListener('click', event => {
    const row = event.target.closest('tr[data-row]');
    if (row) trigger('click', {row: Number(row.dataset.row)});
});"""
_STYLE = """tr[data-row] { cursor: pointer; }
tr[data-row]:hover { background: var(--background-fill-secondary); }
td button { all: unset !important; text-decoration: underline !important; outline: revert !important; }"""
_IN_TURN = QUIET | {"concurrency_id": "review"}
_SCORING = "workbench.review.scoring"


class ReviewPanel:
    """It reviews the dataset that is chosen in the Data tab's form."""

    def __init__(self, page: Page, data_form: Form) -> None:
        self._page, self._data_form = page, data_form
        self._name, self._page_number, self._row = gr.State(None), gr.State(0), gr.State(None)
        with gr.Accordion("Review and edit rows", open=False, elem_id="review"):
            self._open = gr.Button("Open the chosen dataset")
            self._job = Job(elem_id="review-status")
            with self._job.result, gr.Column(visible=False) as self._body:
                self._lay_out_table()
                self._lay_out_editor()
                self._lay_out_scoring()

    def _lay_out_table(self) -> None:
        form = self._filter = Form(RowFilter)
        with gr.Row(elem_classes="fields"):
            form.fields["search"] = gr.Textbox(label="Search", max_lines=1)
            for name in _PICKED:
                form.fields[name] = gr.Dropdown(
                    [], value="", label=name.capitalize(), allow_custom_value=True, interactive=True
                )
            orders = [
                ("Row", "row"),
                ("Longest first", "length"),
                ("Highest loss first", "loss"),
                ("Lowest score first", "score"),
            ]
            form.fields["sort"] = gr.Dropdown(orders, value="row", label="Order", interactive=True)
        with gr.Accordion("Length, loss and score", open=False):
            form.add("shortest", "longest", "least_loss", "most_score")
        self._table = gr.HTML(js_on_load=_OPEN_ROW, css_template=_STYLE, elem_id="review-table")
        with gr.Row():
            labels = ("Previous page", "Next page", "Drop all listed rows", "Undo", "Save as a new version")
            self._previous, self._next, self._drop_listed, self._undo, self._save = (
                gr.Button(label, size="md", min_width=120, variant="primary" if label == labels[-1] else "secondary")
                for label in labels
            )

    def _lay_out_editor(self) -> None:
        with gr.Column(visible=False, elem_id="review-editor") as self._editor:
            self._about = gr.HTML()
            with gr.Row():
                self._prompt = gr.Textbox(label="Last prompt", lines=3, max_lines=12)
                self._reply = gr.Textbox(label="Last reply", lines=3, max_lines=12)
            with gr.Accordion("The whole row", open=False):
                self._json = gr.Textbox(label="Row as JSON", lines=8, max_lines=24)
            with gr.Row():
                self._apply = gr.Button("Apply the edit", size="md", variant="primary")
                self._drop = gr.Button("Drop this row", size="md", variant="stop")

    def _lay_out_scoring(self) -> None:
        self._teacher = Form(TeacherSettings)
        with gr.Accordion("Score the listed rows", open=False):
            with gr.Row(elem_classes="fields"):
                info = "A run or a model. Wrong labels have a high loss under a run that was trained briefly."
                self._model = gr.Textbox(label="Model for the loss", info=info, max_lines=1)
                self._judge = gr.Textbox(label="Judge", info="A model, or an OpenAI-style address.", max_lines=1)
                self._sending = Sending()
            self._teacher.add_rest()
            with gr.Row():
                self._by_loss = gr.Button("Score by loss", size="md")
                self._by_judge = gr.Button("Show what the judge would get", size="md")
            self._scoring = Job(self._teacher, elem_id="scoring-status")
            (self._rate,) = self._sending.lay_out(self._scoring, "Rate the rows")

    def wire(self, apply: Apply, state: Widgets, changed: Widgets) -> None:
        """`apply` takes changes and the values of `state`, and returns updates for `changed`."""
        source = self._data_form.widgets_of("data", *describe(SourceConfig))
        listing = [self._name, self._page_number, *self._filter.widgets]
        editing = [self._row, self._prompt, self._reply, self._json]
        outputs = [*listing, *editing, self._body, self._table, self._editor, self._about]

        def on(events: Any, act: Callable[[Review, Shown], Shown | None], more: Widgets = (), **options: Any) -> None:
            inputs = [*listing, *editing, *more]

            def run(*values: Any) -> Shown:
                shown = dict(zip(inputs, values, strict=True))
                with Review(shown[self._name] or "") as review:
                    updates = act(review, shown) or {}
                    return updates | self._list(review, shown | updates)

            gr.on(events, handler(run), inputs, [*outputs, *(changed if more else ())], **_IN_TURN | options)

        def job(runner: Job, button: gr.Button, work: Callable[[Call, Shown], Shown], inputs: Widgets) -> None:
            def run(call: Call, *values: Any) -> Shown:
                return work(call, dict(zip(inputs, values, strict=True)))

            runner.on(button.click, run, inputs, [*outputs, *self._sending.outputs])

        def save(review: Review, shown: Shown) -> Shown:
            tell(f"Saved as {(saved := review.save())}.")
            return apply(instead(saved), *(shown[widget] for widget in state))

        job(self._job, self._open, self._open_dataset, source)
        scoring = [*listing, self._model, self._judge, self._sending.key, *self._teacher.widgets]
        job(self._scoring, self._by_loss, self._score_by_loss, scoring)
        job(self._scoring, self._by_judge, self._estimate, scoring)
        job(self._scoring, self._rate, self._rate_by_judge, scoring)
        edits = [field.change for field in self._filter.widgets]  # `input` misses text that arrives in one piece
        on(edits, lambda review, shown: {self._page_number: 0}, trigger_mode="always_last")
        on(self._previous.click, lambda review, shown: {self._page_number: shown[self._page_number] - 1})
        on(self._next.click, lambda review, shown: {self._page_number: shown[self._page_number] + 1})
        on(self._drop_listed.click, lambda review, shown: review.drop(review.numbers(self._wanted(shown))))
        on(self._undo.click, self._take_back)
        on(self._save.click, save, state)
        on(self._apply.click, self._edit)
        on(self._drop.click, self._drop_row)
        self._table.click(handler(self._open_row), self._name, outputs, **_IN_TURN)

    def _wanted(self, shown: Shown) -> RowFilter:
        return RowFilter.from_dict(self._filter.read_from(shown))

    def _open_dataset(self, call: Call, shown: Shown) -> Shown:
        source = self._data_form.read([shown.get(widget) for widget in self._data_form.widgets])
        if len(source["data"]) != 1:
            raise InputError("Data", "review takes one dataset", "Choose exactly one above.")
        name = source["data"][0]
        call("workbench.review.table:open_review", name, self._page.config(SourceConfig, source))
        unfiltered = self._filter.updates(RowFilter().to_dict()) | {self._page_number: 0}
        with Review(name) as review:
            updates = unfiltered | self._list(review, unfiltered) | self._closed()
            for picked, values in review.choices().items():
                values = [*values, "edited", "dropped"] if picked == "finding" else values
                choices = [("all", ""), *((value, value) for value in dict.fromkeys(values))]
                updates[self._filter.fields[picked]] = gr.Dropdown(choices=choices, value="", visible=bool(values))
        return updates | {self._name: name, self._body: gr.Column(visible=True)}

    def _list(self, review: Review, shown: Shown) -> Shown:
        numbers = review.numbers(self._wanted(shown))
        page = max(0, min(shown[self._page_number], (len(numbers) - 1) // _PAGE))
        listed = [review.entry(number) for number in numbers[page * _PAGE :][:_PAGE]]
        place = (
            f"Rows {page * _PAGE + 1:,} to {page * _PAGE + len(listed):,} of {len(numbers):,}"
            if listed
            else "No row is listed"
        )
        pending = f"Not yet saved: {entries.pending_in_words(review.pending())}."
        return {self._page_number: page, self._table: views.note(f"{place}. {pending}") + _table(listed)}

    def _open_row(self, name: str, event: gr.EventData) -> Shown:
        with Review(name) as review:
            row, reason = review.row(number := int(event.row)), review.reason(number)
        prompt, reply = entries.last_exchange(row.content)
        notes = filter(None, [reason, (row.metadata or {}).get("passage")])
        about = views.heading(f"Row {number}") + "".join(views.note(str(note)) for note in notes)
        texts = {self._prompt: prompt, self._reply: reply, self._json: entries.as_json(row)}
        return texts | {self._row: number, self._about: about, self._editor: gr.Column(visible=True)}

    def _edit(self, review: Review, shown: Shown) -> Shown:
        """Only the fields that were changed count, so that the JSON and the two texts don't undo each other."""
        row = review.row(shown[self._row])
        typed = zip((shown[self._prompt], shown[self._reply]), entries.last_exchange(row.content), strict=True)
        prompt, reply = (None if new == old else new for new, old in typed)
        review.edit(shown[self._row], entries.with_texts(entries.from_json(shown[self._json], row), prompt, reply))
        return self._closed()

    def _drop_row(self, review: Review, shown: Shown) -> Shown:
        review.drop([shown[self._row]])
        return self._closed()

    def _take_back(self, review: Review, shown: Shown) -> Shown:
        review.undo()
        return self._closed()

    def _closed(self) -> Shown:
        return {self._editor: gr.Column(visible=False)}

    def _score_by_loss(self, call: Call, shown: Shown) -> Shown:
        model = self._page.access.source((shown[self._model] or "").strip())
        done = call(f"{_SCORING}:score_by_loss", shown[self._name], self._wanted(shown), model, "auto")
        return self._scored(done, "loss", shown)

    def _estimate(self, call: Call, shown: Shown) -> Shown:
        judge = self._page.access.teacher((shown[self._judge] or "").strip())
        return self._sending.ask(call(f"{_SCORING}:estimate_rating", shown[self._name], self._wanted(shown), judge))

    def _rate_by_judge(self, call: Call, shown: Shown) -> Shown:
        judge = self._page.access.teacher((shown[self._judge] or "").strip())
        settings = self._page.config(TeacherSettings, self._teacher.read_from(shown))
        asked = shown[self._name], self._wanted(shown), judge, settings, "auto", shown[self._sending.key]
        return self._scored(call(f"{_SCORING}:rate_by_judge", *asked), "score", shown)

    def _scored(self, done: str, order: str, shown: Shown) -> Shown:
        updates = {self._filter.fields["sort"]: order, self._page_number: 0}
        with Review(shown[self._name]) as review:
            updates |= self._list(review, shown | updates)
        return updates | self._sending.done() | {self._scoring.status: views.note(done, "good")}


def _table(listed: list[entries.Entry]) -> str:
    head = "".join(f"<th>{header}</th>" for header in entries.HEADERS)
    lines = []
    for entry in listed:
        number, *cells = map(escape, entry.cells(_CELL))
        cells = [f'<button aria-label="Edit row {number}">{number}</button>', *cells]
        lines.append(f'<tr data-row="{number}">{"".join(f"<td>{cell}</td>" for cell in cells)}</tr>')
    table = f"<table><thead><tr>{head}</tr></thead><tbody>{''.join(lines)}</tbody></table>"
    return f'<div class="rows" tabindex="0">{table}</div>'
