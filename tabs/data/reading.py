"""How the Data tab's sources are read: the columns of each table, and the filters for agent logs."""

import functools
from typing import Any

import gradio as gr

from tabs.components.forms import Form
from tabs.components.page import LATEST, Page, Values, Widgets
from tabs.data import views as data_views
from tabs.data.capture import CapturePanel
from tabs.data.sources import IN_TURN, Apply
from workbench.config import mix
from workbench.data.inspection.choices import Choices
from workbench.data.schemas.columns import FIELDS


class Reading:
    """Each of its two sections shows when the data calls for it."""

    def __init__(self, page: Page, form: Form) -> None:
        self._offered = gr.State({})  # the columns of each source
        with gr.Accordion("Columns", open=False, visible=False) as self._mapping:
            info = "Each source of a mix has its own columns."
            self._source = _picker("Columns of", info=info, visible=False)
            with gr.Row(elem_classes="fields"):
                self._pickers = {field: _picker(f"{field.capitalize()} column") for field in FIELDS}
                self._pickers["ignore"] = _picker("Columns to ignore", multiselect=True)
        with gr.Accordion("Agent logs", open=False, visible=False) as self._filters:
            self.capture = CapturePanel(page)
            self._logs = gr.HTML()
            with gr.Row(elem_classes="fields"):
                for name, label in (("log_project", "Projects"), ("log_model", "Models")):
                    form.fields[name] = _picker(label, info=form.settings[name].help, multiselect=True)
            of_logs = [name for name, setting in form.settings.items() if setting.group == "Agent logs"]
            form.add(*(name for name in of_logs if name not in form.fields))
        self._projects, self._models = form.fields["log_project"], form.fields["log_model"]
        self.outputs = [self._offered, self._mapping, self._filters, self._logs, self._projects, self._models]

    def wire(self, apply: Apply, asked: gr.State, fields: Widgets, outputs: Widgets) -> None:
        def pick(field: str, picked: Any, source: str, settings: Values, asked: Values, *rest: Any) -> dict[Any, Any]:
            columns = picked if isinstance(picked, list) else [picked]
            return apply(mix.with_columns(asked, source, field, list(filter(None, columns))), settings, asked, *rest)

        for field, picker in self._pickers.items():
            picker.input(functools.partial(pick, field), [picker, self._source, *fields], outputs, **IN_TURN)
        changes = [self._offered.change, self._source.input, asked.change]
        shown = [self._source, *self._pickers.values()]
        gr.on(changes, self._show, [self._offered, self._source, asked], shown, **LATEST)

    def offer(self, choices: Choices, unfold: bool) -> dict[Any, Any]:
        """Updates for `outputs`."""
        logs = choices.logs
        return {
            self._offered: choices.columns,
            self._mapping: gr.Accordion(visible=bool(choices.columns), open=unfold),
            self._filters: gr.Accordion(visible=bool(logs)),
            self._logs: data_views.logs(logs),
            self._projects: gr.Dropdown(choices=sorted({log.project for log in logs} - {""})),
            self._models: gr.Dropdown(choices=sorted({model for log in logs for model in log.models})),
        }

    def _show(self, offered: dict[str, list[str]], source: str | None, asked: Values) -> dict[Any, Any]:
        source = source if source in offered else next(iter(offered), "")
        columns = [(name, name) for name in offered.get(source or "", ())]
        mapped = mix.columns_of(asked, source) if source else {}
        updates = {self._source: gr.Dropdown(choices=list(offered), value=source, visible=len(offered) > 1)}
        for field, picker in self._pickers.items():
            if field == "ignore":
                updates[picker] = gr.Dropdown(choices=columns, value=mapped.get(field, []))
            else:
                updates[picker] = gr.Dropdown(choices=[("detect", ""), *columns], value=mapped.get(field, [""])[-1])
        return updates


def _picker(label: str, **options: Any) -> gr.Dropdown:
    return gr.Dropdown([], label=label, interactive=True, allow_custom_value=True, **options)
