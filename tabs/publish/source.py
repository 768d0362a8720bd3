"""The Publish tab's choice of what to export: a run in some format, or a dataset."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gradio as gr

from tabs.components import pickers, views
from tabs.components.forms import Form
from tabs.components.jobs import Call
from tabs.components.page import QUIET, Page, Shown, Values, handler
from tabs.components.source_picker import SourcePicker
from workbench.config.data import DataConfig
from workbench.config.settings import describe
from workbench.config.source import SourceConfig
from workbench.evaluation import stored
from workbench.export.record import PRECISIONS, Export, ExportConfig, exports_folder
from workbench.models.support import usual_format
from workbench.runs.store.folder import Run
from workbench.storage import PARTIAL
from workbench.subprocesses import SubprocessStopped

_FORMATS = {
    "peft": "PEFT adapter",
    "mlx": "mlx-lm adapter",
    "merged": "Merged model",
    "gguf": "GGUF (Ollama, llama.cpp)",
}
_RUN, _DATA = "A run", "A dataset"


@dataclass(frozen=True)
class Choice:
    """All that decides the exported files."""

    subject: str  # the run's folder, or the dataset
    config: ExportConfig | DataConfig
    version: object  # changes when the run or the rows do
    out: str = ""


class Source:
    """Lays out the fields. A handler passes the values of `inputs` to `read`."""

    def __init__(self, page: Page) -> None:
        self._page, self._carried = page, gr.State(None)
        self._exporting, self._cleaning = self.forms = Form(ExportConfig), Form(DataConfig)
        self._kind = gr.Radio([_RUN, _DATA], value=_RUN, label="What to publish", interactive=True)
        with gr.Column() as self._of_run:
            with gr.Row(elem_classes="fields"):
                self._run, checkpoint = SourcePicker(page, runs_only=True).widgets
                self._format = gr.Dropdown([(text, name) for name, text in _FORMATS.items()], label="Format")
                self._precision = gr.Dropdown(["auto"], label="Precision", allow_custom_value=True)
            self._exporting.fields |= {"checkpoint": checkpoint, "format": self._format, "precision": self._precision}
            info = "New or empty. Default: among the app's own files."
            self._out = gr.Textbox(label="Folder", info=info, max_lines=1, visible=page.access.paths)
            self._exporting.add("base_model", "verify")
        with gr.Column(visible=False) as self._of_data:
            self._data = gr.Dropdown([], label="Dataset", allow_custom_value=True, interactive=True)
            self._cleaning.add("redact", "dedupe", "skip_bad_rows")
        self.button = gr.Button("Export and verify")
        fields = [*self._exporting.widgets, *self._cleaning.widgets]
        self.inputs = [page.settings, self._kind, self._run, self._out, self._data, *fields]

    def wire(self) -> None:
        self._kind.input(_show_kind, self._kind, [self._of_run, self._of_data, self.button], **QUIET)
        self._run.change(handler(self._usual_format), self._run, self._format, **QUIET)
        self._format.change(_precisions, self._format, self._precision, **QUIET)
        carried = [self._carried, self._data, *self._cleaning.widgets]
        self._page.on_open(self._carry_data, [self._page.settings, self._carried], carried)

    def read(self, call: Call, shown: Shown) -> Choice:
        if shown[self._kind] == _DATA:
            settings = shown[self._page.settings]
            # The Data tab's column mapping and filters belong to the data that is chosen there.
            reading = describe(SourceConfig) if shown[self._data] in (settings.get("data") or ()) else ()
            values = {name: settings[name] for name in reading if name in settings} | self._cleaning.read_from(shown)
            data = self._page.config(DataConfig, values | {"data": shown[self._data]})
            return Choice(shown[self._data], data, call("workbench.export.hub.publishing:data_version", data))
        run = self._page.find_run(shown[self._run])
        config = self._page.config(ExportConfig, self._exporting.read_from(shown))
        out = self._page.access.destination((shown[self._out] or "").strip())
        return Choice(str(run.path), config, _version(run), out)

    def _usual_format(self, name: str | None) -> str:
        return usual_format(self._page.find_run(name).config) if name else "peft"

    def _carry_data(self, settings: Values, carried: list[Any] | None) -> Shown:
        """The Data tab's choice, where it is new. Otherwise what was chosen here stays."""
        data, *cleaning = now = [next(iter(settings.get("data") or ()), None), *self._cleaning.fill(settings)]
        if now == carried:
            return {self._data: gr.Dropdown(choices=pickers.data_choices())}
        picker = gr.Dropdown(choices=pickers.data_choices(), value=data)
        return {self._carried: now, self._data: picker, **dict(zip(self._cleaning.widgets, cleaning, strict=True))}


def write(call: Call, choice: Choice) -> tuple[Path, str]:
    """Export the choice. Returns the folder, and as HTML what its checks found."""
    with _tidy_if_killed(Path(choice.out).expanduser().parent if choice.out else exports_folder()):
        if isinstance(choice.config, DataConfig):
            return call("workbench.export.hub.publishing:write_data", choice.config), ""
        export = call("workbench.export.writing:export_in_turn", choice.subject, choice.config, choice.out or None)
    return export.folder, _checks(export)


def run_has_changed(choice: Choice) -> bool:
    """Whether the chosen run has been trained further, evaluated or deleted since."""
    if isinstance(choice.config, DataConfig):
        return False
    folder = Path(choice.subject)
    return not folder.is_dir() or _version(Run(folder)) != choice.version


def _version(run: Run) -> object:
    return run.status().updated, stored.stored(run)[:1]  # the card quotes the newest evaluation


def _show_kind(kind: str) -> tuple[gr.Column, gr.Column, gr.Button]:
    label = "Export and verify" if kind == _RUN else "Prepare and scan"
    return gr.Column(visible=kind == _RUN), gr.Column(visible=kind == _DATA), gr.Button(label)


def _precisions(format: str) -> gr.Dropdown:
    return gr.Dropdown(choices=list(PRECISIONS[format]), value="auto")


def _checks(export: Export) -> str:
    notes = [views.note(str(check), "good" if check.verified else "warning") for check in export.checks]
    notes = notes or [views.note("Not verified.", "warning")]
    return "".join(notes + [views.note(notice, "warning") for notice in export.notices])


@contextmanager
def _tidy_if_killed(parent: Path) -> Iterator[None]:
    """A subprocess that is cancelled can't remove its scratch folder."""
    before = set(parent.glob(f"{PARTIAL}*"))
    try:
        yield
    except SubprocessStopped:
        for scratch in set(parent.glob(f"{PARTIAL}*")) - before:
            shutil.rmtree(scratch, ignore_errors=True)
        raise
