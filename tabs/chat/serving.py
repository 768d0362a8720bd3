"""Serve the chosen model, and show the line that starts a coding agent on it."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait

import gradio as gr

from tabs.components import notices, views
from tabs.components.forms import Form
from tabs.components.page import QUIET, Page, Shown, handler
from tabs.components.source_picker import SourcePicker
from workbench.agents.connections import AGENTS, Endpoint
from workbench.config.chat import LoadSettings, ReplySettings, ServeSettings
from workbench.errors import Failure, InputError
from workbench.inference.server import TUNED
from workbench.inference.server.background import page_server
from workbench.progress import Progress
from workbench.subprocesses import SubprocessStopped

_FRAME_SECONDS = 0.3


class ServerPanel:
    """It uses the tab's own choice of model, and its forms for sampling and loading."""

    def __init__(self, page: Page) -> None:
        self._page = page
        with gr.Accordion("Serve to a coding agent", open=False, visible=page.access.owner, elem_id="serving"):
            with gr.Row(elem_classes="fields"):
                choices = [(agent.title, name) for name, agent in AGENTS.items()]
                self._agent = gr.Dropdown(choices, value="pi", label="Agent", interactive=True)
                self._port = gr.Textbox("8000", label="Port", max_lines=1)
            self._form = Form(ServeSettings)
            self._form.add("context_length", "record", "constrain")
            self._start = gr.Button("Start the server", size="md")
            self._stop = gr.Button("Stop the server", variant="stop", size="md", visible=False)
            self._status = gr.HTML()

    def wire(self, source: SourcePicker, sampling: Form, loading: Form) -> None:
        self._source, self._sampling, self._loading = source, sampling, loading
        inputs = {self._agent, self._port, *self._form.widgets, *source.widgets, *sampling.widgets, *loading.widgets}
        outputs = [self._start, self._stop, self._status]
        self._start.click(handler(self._start_server), inputs, outputs, **QUIET)
        self._stop.click(handler(self._stop_server), self._agent, outputs, **QUIET)
        self._agent.change(self._state, self._agent, outputs, **QUIET)
        self._page.on_open(self._state, [self._agent], outputs)

    def _start_server(self, shown: Shown) -> Iterator[Shown]:
        self._page.access.serving()
        port = shown[self._port].strip()
        if not port.isdecimal():
            raise InputError("Port", f"{port!r} is not a number", "Give one such as 8000.")
        settings = (
            self._page.config(LoadSettings, self._loading.read_from(shown)),
            ReplySettings(**self._sampling.read_from(shown)),
            ServeSettings(**self._form.read_from(shown)),
        )
        progress, buttons = [Progress("Starting")], self._buttons(running=True)
        with ThreadPoolExecutor(1) as thread:
            starting = thread.submit(page_server.start, self._source.read(shown), int(port), settings, progress.append)
            while not wait([starting], _FRAME_SECONDS).done:
                yield buttons | {self._status: views.progress(progress[-1].task, progress[-1].done, progress[-1].total)}
        error, state = starting.exception(), self._state(shown[self._agent])
        if isinstance(error, InputError | Failure) and not isinstance(error, SubprocessStopped):
            state[self._status] = notices.notice(str(error), [self._form, self._loading]) + state[self._status]
        yield state
        if isinstance(error, SubprocessStopped) or not isinstance(error, InputError | Failure):
            starting.result()

    def _stop_server(self, agent: str) -> Shown:
        self._page.access.serving()
        page_server.stop()
        return self._state(agent)

    def _state(self, name: str) -> Shown:
        serving = page_server.serving if self._page.access.owner else None
        if not serving:
            return self._buttons(running=False) | {self._status: ""}
        agent, endpoint = AGENTS[name], Endpoint(serving.address, TUNED, serving.context, serving.takes_images)
        parts = [
            views.facts({"Model": serving.name, "Address": serving.address, "Context length": serving.context}),
            views.note(
                "Paste this into a terminal, in your project's folder. The agent's own settings stay as they are."
            ),
            views.command(agent.shell_line(endpoint)),
            views.note(agent.approvals, "warning"),
            views.note("The server keeps its model in memory until you stop it. Stop it before you train."),
        ]
        return self._buttons(running=True) | {self._status: "".join(parts)}

    def _buttons(self, running: bool) -> Shown:
        return {self._start: gr.Button(visible=not running), self._stop: gr.Button(visible=running)}
