"""The Data tab's ways to bring data in, and to say how it is read."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gradio as gr

from tabs.components import views
from tabs.components.forms import Form
from tabs.components.page import QUIET, Page, Values, Widgets, handler
from tabs.data import views as data_views
from workbench.config.settings import describe
from workbench.config.source import SourceConfig
from workbench.data.schemas.columns import FIELDS
from workbench.data.sources import LogInfo, library
from workbench.errors import InputError

# From changes to the settings and the tab's state, the updates that show them.
Apply = Callable[..., dict[Any, Any]]
IN_TURN = QUIET | {"concurrency_id": "datasettings"}  # each change starts from the result of the one before


def instead(source: str, **options: Any) -> Values:
    """The changes that put a source in place of the chosen ones, whose mapping and filters would not suit it."""
    usual = {name: setting.default for name, setting in describe(SourceConfig).items()}
    return usual | {"data": [source], "data_weights": (), "skip_bad_rows": False} | options


class NewSource:
    """An upload, pasted text, a path or a Hub dataset."""

    def __init__(self, page: Page) -> None:
        self._page = page
        with gr.Tabs(elem_id="new-source"):
            with gr.Tab("Upload"):
                self._files = gr.File(label="Files to upload", file_count="multiple", height=150)
                gr.HTML(views.note("Give images together with the file that names them, or all in one zip."))
            with gr.Tab("Paste"):
                example = '{"question": "…", "answer": "…"}'
                self._text = gr.Textbox(label="Rows, a table or plain text", placeholder=example, lines=5, max_lines=12)
                self._use_text = gr.Button("Use this text", size="md")
            with gr.Tab("Path"):
                info = "On this machine. A folder of agent logs is read whole."
                self._path = gr.Textbox(label="File or folder", info=info, max_lines=1)
                self._use_path = gr.Button("Use this path", size="md")
            with gr.Tab("Hub"):
                with gr.Row():
                    self._hub = [
                        gr.Textbox(label=label, placeholder=example, max_lines=1, min_width=90, scale=scale)
                        for label, example, scale in (
                            ("Dataset id", "openai/gsm8k", 2),
                            ("Config", "main", 1),
                            ("Split", "train", 1),
                        )
                    ]
                self._use_hub = gr.Button("Use this dataset", size="md")

    def wire(self, apply: Apply, fields: Widgets, outputs: Widgets) -> None:
        def upload(files: list[str], *state: Any) -> dict[Any, Any]:
            paths = [Path(self._page.access.source(file)) for file in files]
            added = library.add_files(library.name_for(paths), paths)
            return apply(instead(added.name), *state) | {self._files: None}

        def paste(text: str | None, *state: Any) -> dict[Any, Any]:
            return apply(instead(library.add_text(library.free_name("pasted"), text or "").name), *state)

        def path(text: str | None, *state: Any) -> dict[Any, Any]:
            return apply(instead(_typed(text, "File or folder")), *state)

        def hub(name: str | None, subset: str | None, split: str | None, *state: Any) -> dict[Any, Any]:
            return apply(instead(_typed(name, "Dataset id"), subset=subset or None, split=split or None), *state)

        self._files.upload(handler(upload), [self._files, *fields], [*outputs, self._files], **IN_TURN)
        self._use_text.click(handler(paste), [self._text, *fields], outputs, **IN_TURN)
        gr.on([self._use_path.click, self._path.submit], handler(path), [self._path, *fields], outputs, **IN_TURN)
        gr.on([self._use_hub.click, self._hub[0].submit], handler(hub), [*self._hub, *fields], outputs, **IN_TURN)


class Reading:
    """The column mapping for tables, and the filters for agent logs. Each shows when the data calls for it."""

    def __init__(self, form: Form) -> None:
        with gr.Accordion("Columns", open=False, visible=False) as self._mapping, gr.Row(elem_classes="fields"):
            self._columns = {
                field: gr.Dropdown([], label=f"{field.capitalize()} column", interactive=True, allow_custom_value=True)
                for field in FIELDS
            }
        with gr.Accordion("Agent logs", open=False, visible=False) as self._filters:
            self._logs = gr.HTML()
            with gr.Row(elem_classes="fields"):
                for name, label in (("log_project", "Projects"), ("log_model", "Models")):
                    info = form.settings[name].help
                    form.fields[name] = gr.Dropdown(
                        [], label=label, info=info, multiselect=True, allow_custom_value=True, interactive=True
                    )
            form.add(
                *(
                    name
                    for name, setting in form.settings.items()
                    if setting.group == "Agent logs" and name not in form.fields
                )
            )
        self._projects, self._models = form.fields["log_project"], form.fields["log_model"]
        self.outputs = [self._mapping, *self._columns.values(), self._filters, self._logs, self._projects, self._models]

    def wire(self, apply: Apply, fields: Widgets, outputs: Widgets) -> None:
        def map_column(field: str, column: str | None, settings: Values, asked: Values, *rest: Any) -> dict[Any, Any]:
            pairs = [pair for pair in asked["columns"] if pair.partition("=")[0].strip() != field]
            if column:
                pairs.append(f"{field}={column}")
            return apply({"columns": sorted(pairs)}, settings, asked, *rest)

        for field, picker in self._columns.items():
            picker.input(functools.partial(map_column, field), [picker, *fields], outputs, **IN_TURN)

    def offer(self, columns: list[str], logs: list[LogInfo], mapped: Sequence[str], unclear: bool) -> dict[Any, Any]:
        chosen = {field.strip(): column for field, _, column in (pair.partition("=") for pair in mapped)}
        choices = [("detect", ""), *((name, name) for name in columns)]
        return {
            self._mapping: gr.Accordion(visible=bool(columns), open=unclear or bool(mapped)),
            **{
                picker: gr.Dropdown(choices=choices, value=chosen.get(field, ""))
                for field, picker in self._columns.items()
            },
            self._filters: gr.Accordion(visible=bool(logs)),
            self._logs: data_views.logs(logs),
            self._projects: gr.Dropdown(choices=sorted({log.project for log in logs} - {""})),
            self._models: gr.Dropdown(choices=sorted({model for log in logs for model in log.models})),
        }


def _typed(text: str | None, field: str) -> str:
    if not text or not text.strip():
        raise InputError(field, "is empty", "Type one first.")
    return text.strip()
