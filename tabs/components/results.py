"""What the page shows belongs to the inputs that it shows.

A handler sends each result with a stamp: the values of the widgets that it was computed from. The browser shows the
result only while those widgets still hold those values (see `results.js`). So it doesn't matter how late an answer
arrives, or in which order.
"""

import itertools
import json
from collections.abc import Callable, Mapping
from typing import Any, Self

import gradio as gr

from tabs import compat
from tabs.components.page import LATEST, Widgets

_FIELDS = (gr.Textbox, gr.Dropdown, gr.Checkbox, gr.CheckboxGroup, gr.Radio, gr.Number, gr.Slider)
_numbers = itertools.count()


class Result:
    """Lay out a result's widgets in `with result:`, call `belongs_to`, and send `stamp` with every update of them.

    A `Job` has one, and does all this by itself. There may be several `with` blocks, anywhere in the tab. With
    `keeps_space`, nothing below moves when the result is hidden.
    """

    def __init__(self, keeps_space: bool = False) -> None:
        self._name = f"result-{next(_numbers)}"
        self._keeps_space = keeps_space
        self._inputs: list[gr.components.Component] = []
        self._stamp = gr.Textbox(visible="hidden", container=False)
        self._outdated = gr.Textbox(visible="hidden", container=False)  # changes whenever a comparison fails
        self.outputs = [self._stamp]  # for the handlers that send a stamp

    def __enter__(self) -> Self:
        self._column = gr.Column(elem_classes=["result", self._name])
        self._column.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._column.__exit__(*exception)

    def belongs_to(self, inputs: Widgets) -> None:
        """Watch these widgets. Call it before others listen to their `change`, since listeners take turns."""
        watched = [widget for widget in inputs if _can_be_stamped(widget) and widget not in self._inputs]
        self._inputs += watched
        about = {"name": self._name, "keepsSpace": self._keeps_space, "ids": list(map(compat.widget_id, watched))}
        compare = f"(stamp, ...values) => compareResult({json.dumps(about)}, stamp, values)"
        changes = [widget.change for widget in (self._stamp, *watched)]
        gr.on(changes, None, [self._stamp, *watched], self._outdated, js=compare)

    def stamp(self, shown: Mapping[Any, Any]) -> dict[Any, str]:
        """The update which says that the result was computed from `shown`, the values by widget."""
        values = {compat.widget_id(widget): shown[widget] for widget in self._inputs if widget in shown}
        # The number makes each stamp a change, so that the browser always compares anew.
        return {self._stamp: json.dumps({"number": next(_numbers), "values": values})}

    def withdraw(self) -> dict[Any, str]:
        """The update that hides the result until its next stamp."""
        return {self._stamp: json.dumps({"values": None})}

    def keep_current(self, compute: Callable[..., Any], outputs: Widgets, also_at: Callable[..., Any]) -> None:
        """Run `compute` on the inputs whenever the result is outdated, and at the event `also_at`."""
        # In turn, so that a slow answer never replaces a later one.
        in_turn = LATEST | {"concurrency_limit": 1, "concurrency_id": self._name}
        for event in (self._outdated.change, also_at):
            event(compute, self._inputs, [*outputs, self._stamp], **in_turn)


def _can_be_stamped(widget: gr.components.Component) -> bool:
    """The browser doesn't have a state's value, and a password should not travel more than it must."""
    return isinstance(widget, _FIELDS) and getattr(widget, "type", None) != "password"
