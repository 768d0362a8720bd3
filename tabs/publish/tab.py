"""Export a run or prepare a dataset, look at what would be uploaded, and push it to the Hub."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

import gradio as gr

from tabs.components import pickers, views
from tabs.components.forms import Form
from tabs.components.jobs import Call, Job
from tabs.components.page import QUIET, Page, Values, handler
from tabs.components.source_picker import SourcePicker
from workbench.config.data import DataConfig
from workbench.config.settings import describe
from workbench.config.source import SourceConfig
from workbench.errors import Failure, InputError
from workbench.evaluation import stored
from workbench.export.hub.upload import Destination, owners
from workbench.export.record import PRECISIONS, Export, ExportConfig, exports_folder
from workbench.storage import PARTIAL
from workbench.subprocesses import SubprocessStopped
from workbench.units import size

_FORMATS = {
    "peft": "PEFT adapter",
    "mlx": "mlx-lm adapter",
    "merged": "Merged model",
    "gguf": "GGUF (Ollama, llama.cpp)",
}
_RUN, _DATA = "A run", "A dataset"
_CHANGED = "The choice or its source has changed, so the files and the card are new. Look them over, and push again."
_FIRST_STEP = "Export to see the files and edit the card, or push at once, which exports first."


@dataclass(frozen=True)
class _Staged:
    choices: object  # what the folder was made from, and in which version
    folder: Path


def build(page: Page) -> None:
    tab = _Publish(page)
    with gr.Row():
        with gr.Column(min_width=320):
            tab.lay_out_source()
        with gr.Column(min_width=320):
            tab.lay_out_destination()
    tab.lay_out_result()


class _Publish:
    def __init__(self, page: Page) -> None:
        self.page, self.staged, self.carried = page, gr.State(None), gr.State(None)

    def lay_out_source(self) -> None:
        gr.HTML(views.heading("Export"))
        self.kind = gr.Radio([_RUN, _DATA], value=_RUN, label="What to publish", interactive=True)
        with gr.Column() as of_run:
            with gr.Row(elem_classes="fields"):
                self.run, self.checkpoint = SourcePicker(self.page, runs_only=True).widgets
                self.format = gr.Dropdown([(text, name) for name, text in _FORMATS.items()], label="Format")
                self.precision = gr.Dropdown(["auto"], label="Precision", allow_custom_value=True)
            self.out = gr.Textbox(label="Folder", info="New or empty. Default: among the app's own files.", max_lines=1)
            self.checking = Form(ExportConfig)
            self.checking.add("verify")
        with gr.Column(visible=False) as of_data:
            self.data = gr.Dropdown([], label="Dataset", allow_custom_value=True, interactive=True)
            self.cleaning = Form(DataConfig)
            self.cleaning.add("redact", "dedupe", "skip_bad_rows")
        self.export_button = gr.Button("Export and verify")

        def show(kind: str) -> tuple[gr.Column, gr.Column, gr.Button]:
            label = "Export and verify" if kind == _RUN else "Prepare and scan"
            return gr.Column(visible=kind == _RUN), gr.Column(visible=kind == _DATA), gr.Button(label)

        self.kind.input(show, self.kind, [of_run, of_data, self.export_button], **QUIET)
        self.run.change(handler(self._usual_format), self.run, self.format, **QUIET)
        self.format.change(_precisions, self.format, self.precision, **QUIET)
        carried = [self.carried, self.data, *self.cleaning.widgets]
        self.page.on_open(self._carry_data, [self.page.settings, self.carried], carried)

    def lay_out_destination(self) -> None:
        gr.HTML(views.heading("Hugging Face Hub"))
        info = "Leave it empty to use this machine's login. It is never stored."
        self.token = gr.Textbox(label="Hub token", info=info, type="password")
        with gr.Row(elem_classes="fields"):
            self.owner = gr.Dropdown([("My account", "")], value="", label="Owner", allow_custom_value=True)
            self.name = gr.Textbox(label="Repository", placeholder="NAME, or OWNER/NAME", max_lines=1)
        self.hub = Form(Destination)
        self.hub.add("public", "overwrite", "allow_findings")
        with gr.Row():
            find = gr.Button("List my organizations")
            self.push_button = gr.Button("Push to the Hub", variant="primary")

        def find_owners(token: str) -> gr.Dropdown:
            names = owners(self.page.access.hub_token(token))
            return gr.Dropdown(choices=names, value=names[0])

        gr.on([find.click, self.token.submit], handler(find_owners), self.token, self.owner, **QUIET)

    def lay_out_result(self) -> None:
        self.job = Job(value=views.empty(_FIRST_STEP), elem_id="publish-status")
        with gr.Row(visible=False) as self.result:
            with gr.Column(min_width=320):
                self.report = gr.HTML(elem_id="publish-report")
            with gr.Column(min_width=320):
                info = "Edits apply to the upload."
                self.card = gr.Textbox(label="Card", info=info, lines=20, max_lines=20, autoscroll=False)
        source = [self.kind, self.run, self.checkpoint, self.format, self.precision, self.out, self.data]
        hub = [self.token, self.owner, self.name, self.card, *self.hub.widgets]
        inputs = [self.page.settings, self.staged, *source, *self.checking.widgets, *self.cleaning.widgets, *hub]
        outputs = [self.staged, self.result, self.report, self.card]
        for button, work in ((self.export_button, self._stage), (self.push_button, self._push)):

            def by_widget(call: Call, *values: Any, work: Any = work) -> dict[Any, Any]:
                try:
                    return work(call, dict(zip(inputs, values, strict=True)))
                except (InputError, Failure) as error:
                    return self._refusal(error)

            self.job.on(button.click, by_widget, inputs, outputs)

    def _usual_format(self, name: str | None) -> str:
        return "merged" if name and self.page.find_run(name).config.method == "full" else "peft"

    def _carry_data(self, settings: Values, carried: list[Any] | None) -> dict[Any, Any]:
        """The Data tab's choice, where it is new. Otherwise what was chosen here stays."""
        data, *cleaning = now = [next(iter(settings.get("data") or ()), None), *self.cleaning.fill(settings)]
        if now == carried:
            return {self.data: gr.Dropdown(choices=pickers.data_choices())}
        picker = gr.Dropdown(choices=pickers.data_choices(), value=data)
        return {self.carried: now, self.data: picker, **dict(zip(self.cleaning.widgets, cleaning, strict=True))}

    def _refusal(self, error: Exception) -> dict[Any, Any]:
        text = str(error).replace("add --no-verify", "untick --verify").replace("--out:", "Folder:")
        for form in (self.hub, self.cleaning, self.checking):
            text = form.in_own_words(Exception(text))
        return {self.job.status: views.note(text, "error")}

    def _choices(self, call: Call, shown: dict[Any, Any]) -> tuple[Any, ...]:
        if shown[self.kind] == _DATA:
            settings = shown[self.page.settings]
            # The Data tab's column mapping and filters belong to the data that is chosen there.
            reading = describe(SourceConfig) if shown[self.data] in (settings.get("data") or ()) else ()
            cleaning = self.cleaning.read([shown[widget] for widget in self.cleaning.widgets])
            values = {name: settings[name] for name in reading if name in settings} | cleaning
            data = self.page.config(DataConfig, values | {"data": shown[self.data]})
            return data, call("workbench.export.hub.publishing:data_version", data)
        run = self.page.find_run(shown[self.run])
        values = {name: shown[getattr(self, name)] for name in ("format", "precision", "checkpoint")}
        config = ExportConfig(**values, verify=shown[self.checking.fields["verify"]])
        version = run.status().updated, stored.stored(run)[:1]
        return config, run.path, self.page.access.destination(shown[self.out].strip()), version

    def _stage(self, call: Call, shown: dict[Any, Any]) -> dict[Any, Any]:
        choices = self._choices(call, shown)
        if isinstance(choices[0], DataConfig):
            with _tidy_if_killed(exports_folder()):
                folder, report = call("workbench.export.hub.publishing:write_data", choices[0]), ""
        else:
            config, run, out, _ = choices
            with _tidy_if_killed(Path(out).expanduser().parent if out else exports_folder()):
                export = call("workbench.export.writing:export_in_turn", run, config, out or None)
            folder, report = export.folder, _checks(export)
        seen = call("workbench.export.hub.publishing:preview", folder)
        if seen.findings:
            report += views.note("Likely secrets or home paths:\n" + "\n".join(seen.findings), "warning")
        report += views.table(["File", "Size"], [(name, size(amount)) for name, amount in seen.files.items()])
        return {
            self.staged: _Staged(choices, folder),
            self.result: gr.Row(visible=True),
            self.report: report,
            self.card: seen.card,
            self.job.status: views.note(f"Written to {folder}" if self.page.access.paths else "Ready to push."),
        }

    def _push(self, call: Call, shown: dict[Any, Any]) -> dict[Any, Any]:
        name, owner = shown[self.name].strip(), (shown[self.owner] or "").strip()
        repo = f"{owner}/{name}" if owner and "/" not in name else name
        destination = Destination(repo=repo, **self.hub.read([shown[widget] for widget in self.hub.widgets]))
        token = self.page.access.hub_token(shown[self.token])
        owners(token)  # a bad token should show before a long export, not after it
        staged, updates = shown[self.staged], {}
        if not (staged and staged.choices == self._choices(call, shown) and staged.folder.is_dir()):
            updates = self._stage(call, shown)
            if staged:  # what was looked at, or edited, is no longer what would go
                return updates | {self.job.status: views.note(_CHANGED, "warning")}
        now = shown | updates
        try:
            address = call(
                "workbench.export.hub.publishing:publish", now[self.staged].folder, destination, now[self.card], token
            )
        except (InputError, Failure) as error:  # what was exported stays, for the next try
            return updates | self._refusal(error)
        link = f'<a href="{escape(address)}" target="_blank" rel="noopener">{escape(address)}</a>'
        done = f"Published {'for everyone' if destination.public else 'privately'} at {link}"
        return updates | {self.job.status: f'<p class="note good" role="status">{done}</p>'}


def _precisions(format: str) -> gr.Dropdown:
    return gr.Dropdown(choices=list(PRECISIONS[format]), value="auto")


def _checks(export: Export) -> str:
    notes = [views.note(str(check), "good" if check.verified else "warning") for check in export.checks]
    notes = notes or [views.note("Not verified.", "warning")]
    return "".join(notes + [views.note(notice, "warning") for notice in export.notices])


@contextmanager
def _tidy_if_killed(parent: Path) -> Iterator[None]:
    """A worker that is cancelled can't remove its own scratch folder."""
    before = set(parent.glob(f"{PARTIAL}*"))
    try:
        yield
    except SubprocessStopped:
        for scratch in set(parent.glob(f"{PARTIAL}*")) - before:
            shutil.rmtree(scratch, ignore_errors=True)
        raise
