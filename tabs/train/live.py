"""The live view of one run. All that it shows is read from the run's folder, so a reload or a restart loses nothing."""

from typing import Any

import gradio as gr

from tabs.components import run_views, views
from tabs.components.page import LATEST, Page, handler
from tabs.runs.widgets import Sent
from workbench.errors import InputError
from workbench.runs import queue
from workbench.runs.store.folder import Run

_EMPTY = views.empty(
    "No run yet. Press Start training: its curves and its log appear here, and it goes on if you leave."
)


class _Watch:
    """What one browser tab has been shown, so that it is sent only what changed."""

    def __init__(self) -> None:
        self.run: Run | None = None
        self.mark: object = None
        self.sent = Sent()


def build(page: Page) -> gr.Dropdown:
    """Returns the picker of the run that is watched."""
    watch = gr.State(_Watch())
    with gr.Row():
        picker = page.run_picker(elem_id="watched", container=False, min_width=280)
        action = {"scale": 0, "min_width": 150, "visible": False}
        chat = page.link("Chat with it", "Chat", variant="primary", **action)
        stop = gr.Button("Stop and save", variant="stop", **action)
        resume = gr.Button("Resume", **action)
    state = gr.HTML(_EMPTY, elem_id="run-state")
    curves, replies, log = gr.HTML(elem_id="run-curves"), gr.HTML(elem_id="run-replies"), gr.HTML(elem_id="run-log")
    outputs = [state, chat, stop, resume, curves, replies, log]

    def contents(run: Run, seen: _Watch) -> dict[Any, Any]:
        status = run.status()
        mark = (run.path, status, run.stop_requested(), queue.position(run), len(metrics := run.metrics()))
        fresh = {log: views.log(text) if (text := run.log_tail()) else ""}
        if mark != seen.mark:
            seen.mark = mark
            active = status.state in queue.ACTIVE
            fresh |= {
                state: run_views.state(run, status, metrics),
                chat: not active and (run.result_folder.is_dir() or bool(run.checkpoints())),
                stop: active and not run.stop_requested(),
                resume: not active and status.state != "finished",
                curves: run_views.curves(run, metrics),
                replies: run_views.replies(run),
            }
        return fresh

    def refresh(name: str | None, seen: _Watch) -> Any:
        try:
            if not seen.run or seen.run.name != name or not seen.run.path.exists():
                seen.run = page.find_run(name)
            fresh = contents(seen.run, seen)
        except InputError as error:
            seen.mark = None
            fresh = dict.fromkeys([chat, stop, resume], False) | dict.fromkeys([curves, replies, log], "")
            fresh[state] = views.note(str(error), "warning") if name else _EMPTY
        return seen.sent.changes(fresh)

    def refresh_all(name: str | None, seen: _Watch) -> Any:
        seen.mark, seen.sent = None, Sent()
        return refresh(name, seen)

    def go_on(name: str | None) -> None:
        run = page.find_run(name)
        page.access.runnable(run.config)
        queue.submit(run)

    page.timer(0.5).tick(refresh, [picker, watch], outputs, **LATEST, queue=False)
    page.on_open(refresh_all, [picker, watch], outputs)
    stop.click(handler(lambda name: queue.stop(page.find_run(name))), picker, api_name="stop")
    resume.click(handler(go_on), picker, api_name="resume")
    return picker
