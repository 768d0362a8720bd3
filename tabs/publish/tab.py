"""Export a run or prepare a dataset, look at the files, and download them or push them to the Hub."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gradio as gr

from tabs.components import views
from tabs.components.download import Download
from tabs.components.forms import Form
from tabs.components.jobs import Call, Job
from tabs.components.page import QUIET, Page, Shown, Widgets, handler
from tabs.components.results import Result
from tabs.publish import source
from workbench.errors import Failure, InputError
from workbench.export.hub.upload import Destination, owners
from workbench.units import size

_CHANGED = "The choice or its source has changed, so the files and the card are new. Look them over, and press again."
_FIRST_STEP = "Export to see the files, edit the card and download them. Or push at once, which exports first."
_CARD_KEPT = "Your edited card is kept. It may still describe the export before this one."


@dataclass(frozen=True)
class _Staged:
    """The export that is on show."""

    choice: source.Choice
    folder: Path
    card: str  # as it was written, before any edit


def build(page: Page) -> None:
    tab = _Publish(page)
    with gr.Row():
        with gr.Column(min_width=320):
            tab.lay_out_source()
        with gr.Column(min_width=320):
            tab.lay_out_destination()
    tab.lay_out_result()
    tab.wire()


class _Publish:
    def __init__(self, page: Page) -> None:
        self.page, self.staged = page, gr.State(None)
        self.edited_cards = gr.State({})  # by the run or dataset that they are about

    def lay_out_source(self) -> None:
        gr.HTML(views.heading("Export"))
        self.source = source.Source(self.page)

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
            self.find_owners = gr.Button("List my organizations")
            self.push = gr.Button("Push to the Hub", variant="primary")

    def lay_out_result(self) -> None:
        self.job = Job(self.hub, *self.source.forms, value=views.empty(_FIRST_STEP), elem_id="publish-status")
        with Result() as self.exported, gr.Row(visible=False) as self.files:
            with gr.Column(min_width=320):
                self.download = gr.Button("Download as a zip file", variant="primary")
                self.report = gr.HTML(elem_id="publish-report")
            with gr.Column(min_width=320):
                self.card_note = gr.HTML(elem_id="card-note")
                self.new_card = gr.Button("Use the new card instead", size="md", visible=False)
                info = "Edits apply to the download and the upload."
                self.card = gr.Textbox(label="Card", info=info, lines=20, max_lines=20, autoscroll=False)
        self.archive = Download()

    def wire(self) -> None:
        self.exported.belongs_to(self.source.inputs)
        inputs = [self.staged, self.edited_cards, self.card, *self.source.inputs]
        self.on(self.source.button, self.stage, inputs)
        self.on(self.download, functools.partial(self.with_export, self.pack), [*inputs, self.archive.folder])
        self.on(self.push, self.publish, [*inputs, self.token, self.owner, self.name, *self.hub.widgets])
        self.source.wire()
        self.page.on_open(self.opened, [self.staged], [*self.exported.outputs, *self.job.result.outputs])
        self.new_card.click(self.use_new_card, self.staged, [self.card, self.card_note, self.new_card], **QUIET)
        gr.on([self.find_owners.click, self.token.submit], handler(self.list_owners), self.token, self.owner, **QUIET)

    def on(self, button: gr.Button, work: Callable[[Call, Shown], Shown], inputs: Widgets) -> None:
        def by_widget(call: Call, *values: Any) -> Shown:
            return work(call, dict(zip(inputs, values, strict=True)))

        outputs = [self.staged, self.files, self.report, self.card, self.card_note, self.new_card]
        outputs += [*self.archive.outputs, *self.exported.outputs]
        self.job.on(button.click, by_widget, inputs, outputs)

    def opened(self, staged: _Staged | None) -> Any:
        if staged and source.run_has_changed(staged.choice):
            return self.exported.withdraw() | self.job.result.withdraw()
        return gr.skip()

    def list_owners(self, token: str) -> gr.Dropdown:
        names = owners(self.page.access.hub_token(token))
        return gr.Dropdown(choices=names, value=names[0])

    def stage(self, call: Call, shown: Shown) -> Shown:
        """Export, and show the files and the card."""
        choice = self.source.read(call, shown)
        folder, report = source.write(call, choice)
        preview = call("workbench.export.hub.publishing:preview", folder)
        if preview.findings:
            report += views.note("Likely secrets or home paths:\n" + "\n".join(preview.findings), "warning")
        if self.page.access.paths:
            report += views.note(f"Written to {folder}")
        report += views.table(["File", "Size"], [(name, size(amount)) for name, amount in preview.files.items()])
        edited = self.edited_card(shown, choice)
        return self.exported.stamp(shown) | {
            self.staged: _Staged(choice, folder, preview.card),
            self.files: gr.Row(visible=True),
            self.report: report,
            self.card: edited or preview.card,
            self.card_note: views.note(_CARD_KEPT, "warning") if edited else "",
            self.new_card: gr.Button(visible=bool(edited)),
        }

    def edited_card(self, shown: Shown, choice: source.Choice) -> str | None:
        """Put by the card on show if it was edited, and return the edit that belongs to this choice, if any."""
        cards, before = shown[self.edited_cards], shown[self.staged]
        if before and shown[self.card] != before.card:
            cards[before.choice.subject] = shown[self.card]
        elif before:
            cards.pop(before.choice.subject, None)
        return cards.get(choice.subject)

    def use_new_card(self, staged: _Staged) -> tuple[str, str, gr.Button]:
        return staged.card, "", gr.Button(visible=False)

    def with_export(self, send: Callable[[Call, Shown], Shown], call: Call, shown: Shown) -> Shown:
        """Call `send` on the export that was looked at, or on a first one."""
        staged, updates = shown[self.staged], {}
        if not (staged and staged.choice == self.source.read(call, shown) and staged.folder.is_dir()):
            updates = self.stage(call, shown)
            if staged:  # what was looked at is no longer what would go
                return updates | {self.job.status: views.note(_CHANGED, "warning")}
        try:
            return updates | send(call, shown | updates)
        except (InputError, Failure) as error:  # what was exported stays, for the next try
            return updates | self.job.refusal(error)

    def pack(self, call: Call, shown: Shown) -> Shown:
        folder = shown[self.staged].folder
        archive, updates = self.archive.new_file(shown, f"{folder.name}.zip")
        call("workbench.export.archive:write_archive", folder, archive, shown[self.card])
        return updates

    def publish(self, call: Call, shown: Shown) -> Shown:
        name, owner = (shown[self.name] or "").strip(), (shown[self.owner] or "").strip()
        if not name:
            raise InputError("Repository", "it is empty", "Type a name for it.")
        repo = f"{owner}/{name}" if owner and "/" not in name else name
        destination = Destination(repo=repo, **self.hub.read_from(shown))
        token = self.page.access.hub_token(shown[self.token])
        owners(token)  # a bad token should show before a long export, not after it

        def upload(call: Call, shown: Shown) -> Shown:
            folder, card = shown[self.staged].folder, shown[self.card]
            address = call("workbench.export.hub.publishing:publish", folder, destination, card, token)
            done = "Published for everyone at" if destination.public else "Published privately at"
            return {self.job.status: views.link(done, address)}

        return self.with_export(upload, call, shown)
