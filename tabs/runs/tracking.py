"""Trackio's dashboard and Space, in the Runs tab."""

from typing import Any

import gradio as gr

from tabs.components import views
from tabs.components.jobs import Call, Job
from tabs.components.page import Page, handler
from tabs.runs.widgets import after_check
from workbench.errors import InputError
from workbench.subprocesses import Subprocess

_dashboard = Subprocess()  # serves for as long as the app does


def build(page: Page) -> None:
    def open_dashboard() -> tuple[str, str]:
        if not page.access.paths:
            raise InputError("Trackio", "its dashboard is only for the app's own machine", "Use the curves above.")
        address = _dashboard.call("workbench.runs.tracking:dashboard")
        return address, views.link("Trackio's dashboard is at", address)

    def checked(space: str, public: bool, typed: str) -> tuple[str, bool, str | None]:
        return (space or "").strip(), public, page.access.hub_token(typed)

    def sync(call: Call, *shown: Any) -> dict[Any, Any]:
        return {job.status: views.link("Synced to", call("workbench.runs.tracking:sync", *checked(*shown)))}

    with gr.Row():
        opener = gr.Button("Open in Trackio", size="md", scale=0, min_width=180)
    outcome = gr.HTML(elem_id="trackio")
    with gr.Accordion("Sync Trackio to a Space", open=False):
        with gr.Row(elem_classes="fields"):
            fields = [
                gr.Textbox(label="Space", info="As OWNER/NAME. It gets every run's metrics and settings.", max_lines=1),
                gr.Checkbox(label="Public Space", info="Let everyone see a new Space."),
                gr.Textbox(label="Token for the Space", info="Default: this machine's login.", type="password"),
            ]
        button, job = gr.Button("Sync", size="md"), Job()
    job.on(after_check(button, checked, fields, "sync_trackio"), sync, fields)
    address = gr.Textbox(visible="hidden")
    opened = opener.click(handler(open_dashboard), outputs=[address, outcome], api_name="trackio")
    opened.success(None, address, js="address => { window.open(address, '_blank', 'noopener'); }")
