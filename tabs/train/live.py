"""The live view of one run. All that it shows is read from the run's folder, so a reload or a restart loses nothing."""

from typing import Any

import gradio as gr

from tabs.components import notices, run_views, views
from tabs.components.forms import Form
from tabs.components.page import LATEST, Page, handler
from tabs.components.results import Result
from tabs.runs.widgets import Sent
from workbench.errors import InputError
from workbench.runs import queue
from workbench.runs.create import extend
from workbench.runs.store.folder import Run

_EMPTY = views.empty(
    "No run yet. Press Start training: its curves and its log appear here, and it goes on if you leave."
)


class _Watch:
    """What one browser tab has been shown, so that it is sent only what changed."""

    def __init__(self) -> None:
        self.name: str | None = None
        self.run: Run | None = None
        self.version: object = None  # changes whenever the run has something new to show, besides its log
        self.sent = Sent()


class LiveView:
    """`picker` chooses the run. `state` offers a failed run's fixes, where their settings are in `form`."""

    def __init__(self, page: Page, form: Form) -> None:
        self._page, self._form, self._result = page, form, Result()
        with gr.Row():
            self.picker = page.run_picker(elem_id="watched", container=False, min_width=280)
            action = {"scale": 0, "min_width": 150, "visible": False}
            self._chat = page.link("Chat with it", "Chat", variant="primary", **action)
            self._stop = gr.Button("Stop and save", variant="stop", **action)
            self._resume = gr.Button("Resume", **action)
        with self._result:
            self.state = gr.HTML(_EMPTY, elem_id="run-state", js_on_load=notices.SEND_FIX)
            with gr.Row(visible=False, elem_id="extending") as self._extending:
                self._more_steps = gr.Number(30, label="More steps", precision=0, min_width=200)
                self._extend = gr.Button("Train further", size="md", scale=0, min_width=150)
            self._curves = gr.HTML(elem_id="run-curves")
            self._replies = gr.HTML(elem_id="run-replies")
            self._log = gr.HTML(elem_id="run-log")
        self._switched = [self._chat, self._stop, self._resume, self._extending]  # each is visible or not
        self._wire()

    def _wire(self) -> None:
        page, watch = self._page, gr.State(_Watch())
        outputs = [self.state, self._curves, self._replies, self._log, *self._switched, *self._result.outputs]
        self._result.belongs_to([self.picker])
        page.timer(0.5).tick(self._refresh, [self.picker, watch], outputs, **LATEST, queue=False)
        page.on_open(self._refresh_all, [self.picker, watch], outputs)
        self._stop.click(handler(lambda name: queue.stop(page.find_run(name))), self.picker, api_name="stop")
        self._resume.click(handler(lambda name: queue.submit(self._runnable(name))), self.picker, api_name="resume")
        gr.on(
            [self._extend.click, self._more_steps.submit],
            handler(lambda name, steps: extend(self._runnable(name), steps or 0)),
            [self.picker, self._more_steps],
            api_name="extend",
        )

    def _runnable(self, name: str | None) -> Run:
        run = self._page.find_run(name)
        self._page.access.runnable(run.config)
        return run

    def _refresh_all(self, name: str | None, watch: _Watch) -> Any:
        watch.version, watch.sent = None, Sent()
        return self._refresh(name, watch)

    def _refresh(self, name: str | None, watch: _Watch) -> Any:
        fresh: dict[Any, Any] = {}
        if name != watch.name:
            watch.name, watch.run = name, None
            fresh |= self._result.stamp({self.picker: name})
        try:
            if not watch.run or not watch.run.path.exists():
                watch.run = self._page.find_run(name)
            fresh |= self._contents(watch.run, watch)
        except InputError as error:
            watch.version = None
            fresh |= dict.fromkeys(self._switched, False) | dict.fromkeys([self._curves, self._replies, self._log], "")
            fresh[self.state] = views.note(str(error), "warning") if name else _EMPTY
        return watch.sent.changes(fresh)

    def _contents(self, run: Run, watch: _Watch) -> dict[Any, Any]:
        status, metrics, log = run.status(), run.metrics(), run.log_tail()
        fresh: dict[Any, Any] = {self._log: views.log(log) if log else ""}
        version = (run.path, status, run.stop_requested(), queue.position(run), len(metrics))
        if version == watch.version:
            return fresh
        watch.version = version
        active, finished = status.state in queue.ACTIVE, status.state == "finished"
        fixes = notices.buttons_for(status.message, [self._form]) if status.state == "failed" else ""
        return fresh | {
            self.state: run_views.state(run, status, metrics, fixes),
            self._chat: not active and (run.result_folder.is_dir() or bool(run.checkpoints())),
            self._stop: active and not run.stop_requested(),
            self._resume: not active and not finished,
            self._extending: finished and bool(run.checkpoints()),
            self._curves: run_views.curves(run, metrics),
            self._replies: run_views.replies(run),
        }
