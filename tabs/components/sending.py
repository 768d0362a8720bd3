"""Asking before anything is sent to a teacher or a judge on another machine."""

from html import escape
from typing import Any

import gradio as gr

from tabs.components import views
from tabs.components.jobs import Job
from workbench.teacher.estimate import Estimate


class Sending:
    """A key field, and in a job's result an estimate with the buttons that go ahead.

    As part of the result, the buttons vanish when an input changes, so what is sent is what was shown.
    """

    def __init__(self) -> None:
        info = "For an address. It is kept in no file. Default: WORKBENCH_TEACHER_KEY."
        self.key = gr.Textbox(label="Key", info=info, type="password", max_lines=1)

    def lay_out(self, job: Job, *labels: str) -> list[gr.Button]:
        with job.result:
            self._estimate = gr.HTML(elem_classes="estimate")
            with gr.Row(visible=False) as self._buttons:
                buttons = [
                    gr.Button(label, variant="primary" if label == labels[-1] else "secondary") for label in labels
                ]
        self.outputs = [self._estimate, self._buttons]
        return buttons

    def ask(self, estimate: Estimate) -> dict[Any, Any]:
        prompts = "".join(f'<pre class="command">{escape(prompt)}</pre>' for prompt in estimate.first_prompts)
        state = " open" if estimate.destination else ""
        folded = f"<details{state}><summary>The first requests</summary>{prompts}</details>"
        shown = views.note(str(estimate), "warning" if estimate.destination else "hint") + folded
        return {self._estimate: shown, self._buttons: gr.Row(visible=True)}

    def done(self) -> dict[Any, Any]:
        return {self._estimate: "", self._buttons: gr.Row(visible=False)}
