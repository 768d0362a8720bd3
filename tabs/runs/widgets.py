"""Widgets that the parts of the Runs tab share."""

from collections.abc import Callable
from typing import Any, Literal

import gradio as gr

from tabs import compat
from tabs.components import views
from tabs.components.page import QUIET, Widgets, handler


class Sent(dict[Any, Any]):
    """What one browser tab has been shown, so that it is sent only what changed."""

    def changes(self, fresh: dict[Any, Any]) -> Any:
        """`fresh` has each widget's value, or for buttons and layouts whether they are visible."""
        changed = {widget: value for widget, value in fresh.items() if self.get(compat.widget_id(widget)) != value}
        self.update({compat.widget_id(widget): value for widget, value in changed.items()})
        return {w: gr.update(visible=v) if isinstance(v, bool) else v for w, v in changed.items()} or gr.skip()


def action_button(label: str, variant: Literal["secondary", "stop"] = "secondary") -> gr.Button:
    """It is hidden until it applies."""
    return gr.Button(label, variant=variant, size="md", scale=0, min_width=60 + 8 * len(label), visible=False)


def after_check(button: gr.Button, check: Callable[..., object], inputs: Widgets, api_name: str) -> Any:
    """The event of a click that `check` didn't refuse."""

    def checking(*values: Any) -> None:
        check(*values)

    return button.click(handler(checking), inputs, api_name=api_name).success


def confirmed_delete(
    button: gr.Button, chosen: gr.Dropdown, question: Callable[[Any], str], delete: Callable[[Any], None]
) -> Any:
    """Ask before what is `chosen` is deleted. Returns the event that deletes."""
    named = gr.State()  # what the question named, whatever has been chosen since
    with gr.Column(visible=False) as asking:
        text = gr.HTML()
        with gr.Row():
            yes, no = gr.Button("Delete for good", variant="stop", size="md"), gr.Button("Keep", size="md")

    def ask(what: Any) -> tuple[Any, str, gr.Column]:
        return what, views.note(question(what), "warning"), gr.Column(visible=True)

    button.click(handler(ask), chosen, [named, text, asking], **QUIET)
    gr.on([yes.click, no.click, chosen.change], lambda: gr.Column(visible=False), outputs=asking, **QUIET)
    return yes.click(handler(delete), named, **QUIET)
