"""The demo's one page: data, a short run and a chat. Its handlers pass what was typed to `Demo`, and nothing else."""

import asyncio
import dataclasses
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import gradio as gr

from tabs.chat import views as chat_views
from tabs.components import run_views, views
from tabs.components.page import handler
from tabs.data import views as data_views
from workbench.demo.limits import SAMPLES
from workbench.demo.service import Demo, Visit
from workbench.errors import InputError
from workbench.inference.dialogue import Dialogue
from workbench.paths import ASSETS
from workbench.public_names import public_name, without_paths

_FRAME_SECONDS = 0.3
# A frame may be denied storage; then the visit lasts until a reload.
_VISIT_KEY = """() => {
    const key = [...crypto.getRandomValues(new Uint8Array(16))].map(n => n.toString(16).padStart(2, "0")).join("");
    try { return localStorage.visit ??= key; } catch { return key; }
}"""


def build(blocks: gr.Blocks, demo: Demo) -> None:
    page = _DemoPage(demo)
    page.lay_out()
    page.wire(blocks)


class _DemoPage:
    def __init__(self, demo: Demo) -> None:
        self.demo, self.key = demo, gr.Textbox(label="key", visible="hidden")

    def lay_out(self) -> None:
        limits = self.demo.limits
        gr.HTML(
            views.note(
                f"This demo really trains {public_name(self.demo.model)}: up to {limits.steps} steps on up to "
                f"{limits.max_length} tokens a row. Only this browser sees your data and your run, and they are "
                f"deleted {limits.lifetime_seconds / 60:.0f} minutes after you last use them."
            )
        )
        self.notes = {}
        with gr.Row():
            with gr.Column(min_width=320):
                gr.HTML(views.heading("1. Data"))
                self.sample = gr.Radio(SAMPLES, label="Sample")
                label = f"Or upload JSON Lines, JSON, CSV or text, up to {limits.upload_bytes / 2**20:g} MiB"
                self.upload = gr.UploadButton(label, size="md")
                self.notes["data"] = gr.HTML(elem_id="data-status")
                style = (ASSETS / "page" / "data.css").read_text(encoding="utf-8")
                self.data = gr.HTML(css_template=style, elem_id="data-row")
            with gr.Column(min_width=320):
                gr.HTML(views.heading("2. Train"))
                self.steps = gr.Slider(1, limits.steps, min(20, limits.steps), step=1, label="Steps")
                with gr.Row():
                    self.start = gr.Button("Start training", variant="primary", interactive=False)
                    self.stop = gr.Button("Stop and save", variant="stop", visible=False)
                    self.download = gr.DownloadButton("Download the adapter", visible=False)
                self.notes["train"] = gr.HTML(elem_id="train-status")
                self.run, self.log = gr.HTML(elem_id="run-state"), gr.HTML(elem_id="run-log")
        gr.HTML(views.heading("3. Chat"))
        self.transcript = gr.HTML(css_template=chat_views.STYLE, elem_id="transcript")
        self.notes["chat"] = gr.HTML(elem_id="chat-status")
        self.message = gr.Textbox(label="Message", max_lines=4, max_length=limits.message_characters)
        with gr.Row():
            self.send = gr.Button("Send", variant="primary", interactive=False)
            self.clear = gr.Button("Clear", interactive=False)

    def wire(self, blocks: gr.Blocks) -> None:
        demo, key = self.demo, self.key
        # An action only joins a line. What comes of it is followed until the visitor's job has ended.
        shown = list(self.view(None))
        following = {"show_progress": "hidden", "concurrency_limit": None, "trigger_mode": "multiple"}
        blocks.load(None, outputs=key, js=_VISIT_KEY)
        key.change(self.follow, key, shown, api_name="follow", **following)

        def on(events: list[Any], name: str, action: Callable[..., Any], *inputs: Any, **options: Any) -> None:
            done = gr.on(events, handler(action), [key, *inputs], api_name=name, show_progress="hidden", **options)
            done.success(self.follow, key, shown, api_visibility="private", **following)

        def ask(key: str, message: str) -> str:
            demo.ask(key, message)
            return ""

        def upload(key: str, file: str | None) -> None:
            if not file:
                raise InputError("Upload", "it holds no file", "Choose one.")
            demo.use_upload(key, Path(file))

        on([self.sample.input], "sample", demo.use_sample, self.sample)
        on([self.upload.upload], "upload", upload, self.upload, outputs=self.sample)
        on([self.start.click], "train", demo.train, self.steps)
        on([self.stop.click], "stop", demo.stop)
        on([self.send.click, self.message.submit], "ask", ask, self.message, outputs=self.message)
        on([self.clear.click], "clear", demo.clear)

    async def follow(self, key: str) -> AsyncIterator[dict[Any, Any]]:
        """Waits without a thread, as every visitor in a line is here at once. A visit's newest follower ends others."""
        sent: dict[Any, Any] = {}
        visit, follower = self.demo.find(key), object()
        if visit:
            visit.follower = follower
        while True:
            busy = visit and visit.busy and visit.follower is follower
            fresh = await asyncio.to_thread(self.view, visit)
            if changed := {widget: value for widget, value in fresh.items() if not busy or sent.get(widget) != value}:
                yield {widget: gr.update(**value) for widget, value in changed.items()}
            if not busy:
                return
            sent = fresh
            await asyncio.sleep(_FRAME_SECONDS * (4 if visit and self.demo.ahead_of(visit) else 1))

    def view(self, visit: Visit | None) -> dict[Any, dict[str, Any]]:
        """The properties of each widget that shows something of the visit."""
        run, busy = visit and visit.run, bool(visit and visit.busy)
        training = bool(visit and busy and visit.task == "train")
        waiting = bool(visit and self.demo.ahead_of(visit))
        archive = visit.archive if visit and not training and visit.archive.is_file() else None
        can_chat = bool(run and not busy and run.checkpoints())
        texts = {note: self._note(visit) if visit and visit.task == task else "" for task, note in self.notes.items()}
        texts |= {self.data: _data(visit), self.run: "", self.log: ""}
        texts[self.transcript] = chat_views.transcript(visit.dialogue if visit else Dialogue())
        if run and (status := run.status()).state != "new":
            status = dataclasses.replace(status, message=without_paths(status.message))
            texts[self.run] = run_views.state(run, status, metrics := run.metrics()) + _loss(metrics)
            texts[self.log] = views.log(without_paths(run.log_tail()))
        return {widget: {"value": text} for widget, text in texts.items()} | {
            self.start: {"interactive": bool(visit and visit.report and not busy)},
            self.stop: {"visible": training and (waiting or bool(run and run.is_locked()))},
            self.download: {"value": archive and str(archive), "visible": bool(archive)},
            self.send: {"interactive": can_chat},
            self.clear: {"interactive": can_chat},
        }

    def _note(self, visit: Visit) -> str:
        if not visit.busy:
            return views.note(visit.error, "error") if visit.error else ""
        if ahead := self.demo.ahead_of(visit):
            return views.progress(f"You are number {ahead} in the queue. A reload keeps your place.")
        if visit.task == "data":
            return views.progress("Reading the data")
        state = visit.run.status().state if visit.run else "new"
        if visit.task == "chat" or state == "running":  # they show their own progress
            return ""
        return views.progress("Starting" if state == "new" else "Checking and packing the adapter")


def _data(visit: Visit | None) -> str:
    report, row = (visit.report, visit.row) if visit else (None, None)
    if not (report and row):
        return views.note("Choose a sample, or upload conversations, questions and answers, or plain text.")
    skipped = [f"{problem['where']}: {problem['what']}" for problem in report["problems"] if problem["bad"]][:5]
    note = views.note("\n".join([f"Bad rows left out: {report['bad_rows']:,}", *skipped]), "warning") if skipped else ""
    return data_views.summary(report) + note + data_views.row(row, 0)


def _loss(metrics: list[dict[str, Any]]) -> str:
    if not metrics:
        return ""
    curves = {"training": run_views.points(metrics, "loss"), "validation": run_views.points(metrics, "val_loss")}
    return views.chart("Loss", curves)
