"""The Data tab's ways to bring data in."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import gradio as gr

from tabs.components import views
from tabs.components.page import QUIET, Page, Values, Widgets, handler
from workbench.config.data import DataConfig
from workbench.config.settings import describe
from workbench.config.source import SourceConfig
from workbench.data.logs.usual_folders import usual_folders
from workbench.data.sources import library
from workbench.errors import InputError

# From changes to the settings and the tab's state, the updates that show them.
Apply = Callable[..., dict[Any, Any]]
IN_TURN = QUIET | {"concurrency_id": "datasettings"}  # each change starts from the result of the one before
_ABOUT_THE_DATA = (
    "data_weights",
    "val_data",
    "val_fraction",
    "replies",
    "reasoning",
    "dedupe",
    "redact",
    "skip_bad_rows",
)


def instead(source: str, **options: Any) -> Values:
    """The changes that put a source in place of the chosen ones, whose options would not suit it."""
    settings = describe(DataConfig)
    usual = {name: settings[name].default for name in (*describe(SourceConfig), *_ABOUT_THE_DATA)}
    return usual | {"data": [source]} | options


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
            with gr.Tab("Agent logs", visible=page.access.owner) as self._logs_tab:
                info = "The folders of pi, Codex and Claude Code on this machine. None is read until you use it."
                self._logs = gr.Dropdown([], label="Agent and project", info=info, interactive=True)
                self._use_logs = gr.Button("Use these logs", size="md")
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

        def logs(label: str | None, *state: Any) -> dict[Any, Any]:
            if not (folder := self._log_folders().get(label or "")):
                raise InputError("Agent and project", "none is chosen", "Choose one, or give its folder under Path.")
            return apply(instead(str(folder)), *state)

        self._logs_tab.select(lambda: gr.Dropdown(choices=list(self._log_folders())), outputs=self._logs, **QUIET)
        self._use_logs.click(handler(logs), [self._logs, *fields], outputs, **IN_TURN)
        self._files.upload(handler(upload), [self._files, *fields], [*outputs, self._files], **IN_TURN)
        self._use_text.click(handler(paste), [self._text, *fields], outputs, **IN_TURN)
        gr.on([self._use_path.click, self._path.submit], handler(path), [self._path, *fields], outputs, **IN_TURN)
        gr.on([self._use_hub.click, self._hub[0].submit], handler(hub), [*self._hub, *fields], outputs, **IN_TURN)

    def _log_folders(self) -> dict[str, Path]:
        return usual_folders() if self._page.access.owner else {}


def _typed(text: str | None, field: str) -> str:
    if not text or not text.strip():
        raise InputError(field, "is empty", "Type one first.")
    return text.strip()
