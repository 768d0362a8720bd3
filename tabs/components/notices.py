"""Messages about a form's settings, with a button for each fix that they state exactly."""

import json
from collections.abc import Callable, Iterable, Sequence
from html import escape
from typing import Any

import gradio as gr

from tabs.components import views, wording
from tabs.components.forms import Form
from tabs.components.page import QUIET, Widgets
from tabs.components.wording import Fix

# The `js_on_load` of a `gr.HTML` that holds such buttons.
SEND_FIX = """element.addEventListener('click', event => {
    const button = event.target.closest('[data-fix]');
    if (button) trigger('submit', {changes: JSON.parse(button.dataset.fix)});
});"""


def notice(message: str, forms: Sequence[Form], kind: views.Kind = "error") -> str:
    """A note that says where the fields are, and offers the fixes that can be made in these forms."""
    sections = {name: title for form in forms for name, title in form.sections.items()}
    return views.note(wording.reword(message, sections), kind) + buttons_for(message, forms)


def buttons_for(message: str, forms: Sequence[Form]) -> str:
    """The buttons alone."""
    fields = {name for form in forms for name in form.fields}
    return buttons(fix for fix in wording.exact_fixes(message) if fix.changes.keys() <= fields)


def buttons(fixes: Iterable[Fix]) -> str:
    """A button for each fix. `on_fix` makes them work."""
    shown = "".join(
        f'<button class="fix" data-fix="{escape(json.dumps(fix.changes))}">{escape(fix.label)}</button>'
        for fix in fixes
    )
    return f'<div class="fixes">{shown}</div>' if shown else ""


def on_fix(
    places: Sequence[gr.HTML], apply: Callable[..., Any], inputs: Widgets, outputs: Widgets, **options: Any
) -> None:
    """When a fix is chosen in one of `places`, call `apply` with its changes, and then the inputs."""

    def choose(event: gr.EventData, *values: Any) -> Any:
        return apply(event.changes, *values)

    gr.on([place.submit for place in places], choose, list(inputs), list(outputs), **QUIET | options)


def fill_on_fix(place: gr.HTML, forms: Sequence[Form]) -> None:
    """The usual way to apply a fix: put its values into the fields."""

    def fill(changes: dict[str, Any]) -> Any:
        return {field: value for form in forms for field, value in form.updates(changes).items()} or gr.skip()

    on_fix([place], fill, [], [field for form in forms for field in form.widgets])
