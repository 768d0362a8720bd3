"""Consent to a model's own Python code."""

from typing import Any

import gradio as gr

from tabs.components import views
from tabs.components.page import Page, handler
from tabs.components.results import Result
from workbench.models import model_code

_WARNING = (
    "Some models come with Python code, which can do anything that you can. It runs only once you allow it, "
    "and only until it changes."
)


def lay_out(page: Page, picker: gr.Dropdown) -> None:
    """For the model in `picker`."""

    def allow(model: str | None) -> dict[Any, Any]:
        page.access.consent()
        files = model_code.trust(page.access.source(model or ""))
        note = views.note("\n".join(["These files may now run:", *map(str, files)]), "warning")
        return {outcome: note} | result.stamp({picker: model})

    def withdraw(model: str | None) -> dict[Any, Any]:
        page.access.consent()
        model_code.distrust(page.access.source(model or ""))
        return {outcome: views.note("The model's code no longer runs.", "good")} | result.stamp({picker: model})

    with gr.Accordion("The model's own code", open=False):
        gr.HTML(views.note(_WARNING))
        with Result() as result:
            outcome = gr.HTML(elem_id="model-code")
        result.belongs_to([picker])
        outputs = [outcome, *result.outputs]
        with gr.Row():
            gr.Button("Allow its code", size="md").click(handler(allow), picker, outputs, api_name="trust")
            gr.Button("Withdraw consent", size="md").click(handler(withdraw), picker, outputs, api_name="distrust")
