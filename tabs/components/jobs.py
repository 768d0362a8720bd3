"""A long call in a subprocess, with a progress bar and a Cancel button."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import gradio as gr

from tabs import compat
from tabs.components import notices, views
from tabs.components.forms import Form
from tabs.components.page import QUIET, Widgets
from tabs.components.results import Result
from workbench.errors import Failure, InputError
from workbench.progress import Progress
from workbench.subprocesses import Subprocess

Call = Callable[..., Any]
_FRAME_SECONDS = 0.3


class Job:
    """Lays out a progress bar, a Cancel button, and `status` for the outcome or the error.

    The outcome shows only while the job's inputs are unchanged, and so does all that is laid out in `with job.result:`.
    An error's exact fixes become buttons, where their settings are in `forms`. To apply them otherwise than by filling
    the fields, give `fills_fixes=False` and use `notices.on_fix`.
    """

    def __init__(self, *forms: Form, fills_fixes: bool = True, **status_options: Any) -> None:
        self._forms: Sequence[Form] = forms
        self._fixes_to_wire = bool(forms) and fills_fixes
        self._progress = gr.HTML(elem_classes="job-progress")
        self._cancel = gr.Button("Cancel", variant="stop", size="md", visible=False)
        with Result() as self.result:
            self.status = gr.HTML(js_on_load=notices.SEND_FIX, **status_options)
        self.subprocesses = gr.State([])  # holds the current one
        self._cancel.click(cancel, self.subprocesses, **QUIET)

    def on(
        self, event: Callable[..., Any], work: Callable[..., dict[Any, Any]], inputs: Widgets, outputs: Widgets = ()
    ) -> Any:
        """At `event`, run `work(call, *inputs)`, which returns updates by widget; `status` may be among them.

        `call("module:function", ...)` runs a function that takes `on_progress`. Its subprocess ends with the job.
        """

        def run(subprocesses: list[Subprocess], *values: Any) -> Iterator[dict[Any, Any]]:
            yield self.result.withdraw()
            try:
                updates = yield from self._follow(work, values, subprocesses)
            except (InputError, Failure) as error:
                updates = self.refusal(error)
            # Where the job itself has changed an input, its result belongs to the new value.
            shown = {
                widget: compat.value_after(updates.get(widget, value), value)
                for widget, value in zip(inputs, values, strict=True)
            }
            idle = {self._progress: "", self._cancel: gr.Button(visible=False), self.status: ""}
            yield idle | updates | self.result.stamp(shown)

        self.result.belongs_to(inputs)
        if self._fixes_to_wire:
            notices.fill_on_fix(self.status, self._forms)
            self._fixes_to_wire = False
        outputs = [self._progress, self._cancel, self.status, *self.result.outputs, *outputs]
        return event(run, [self.subprocesses, *inputs], outputs, show_progress="hidden", api_visibility="private")

    def refusal(self, error: Exception) -> dict[Any, Any]:
        """The update that shows an error."""
        return {self.status: notices.notice(str(error), self._forms)}

    def _follow(self, work: Callable[..., Any], values: Sequence[Any], subprocesses: list[Subprocess]) -> Any:
        """Yields the progress of `work`, and returns what it returns."""
        latest, shown = Progress("Starting"), None

        def report(progress: Progress) -> None:
            nonlocal latest
            latest = progress

        def call(function: str, *args: Any, **kwargs: Any) -> Any:
            return subprocess.call(function, *args, on_progress=report, **kwargs)

        # The subprocess closes first, which ends the thread too when the reader has left.
        with ThreadPoolExecutor(1) as thread, Subprocess(reopens=False) as subprocess:
            subprocesses[:] = [subprocess]
            outcome = thread.submit(work, call, *values)
            while not wait([outcome], timeout=_FRAME_SECONDS).done:
                if latest != shown:
                    shown = latest
                    bar = views.progress(shown.task, shown.done, shown.total)
                    yield {self._progress: bar, self._cancel: gr.Button(visible=True)}
        return outcome.result()


def cancel(subprocesses: list[Subprocess]) -> None:
    """End the job whose `subprocesses` state this is."""
    for subprocess in subprocesses:
        subprocess.close()
