"""Consent to a model's own Python code."""

import gradio as gr

from tabs.components import views
from tabs.components.page import Page, handler
from workbench.models import model_code

_WARNING = (
    "Some models come with Python code, which can do anything that you can. It runs only once you allow it, "
    "and only until it changes."
)


def lay_out(page: Page, picker: gr.Dropdown) -> None:
    """For the model in `picker`."""

    def allow(model: str | None) -> str:
        page.access.consent()
        files = model_code.trust(page.access.source(model or ""))
        return views.note("\n".join(["These files may now run:", *map(str, files)]), "warning")

    def withdraw(model: str | None) -> str:
        page.access.consent()
        model_code.distrust(page.access.source(model or ""))
        return views.note("The model's code no longer runs.", "good")

    with gr.Accordion("The model's own code", open=False):
        outcome = gr.HTML(views.note(_WARNING), elem_id="model-code")
        with gr.Row():
            gr.Button("Allow its code", size="md").click(handler(allow), picker, outcome, api_name="trust")
            gr.Button("Withdraw consent", size="md").click(handler(withdraw), picker, outcome, api_name="distrust")
