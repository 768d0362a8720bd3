"""A long call in a worker process, with a progress bar and a Cancel button."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import gradio as gr

from tabs.components import views
from tabs.components.page import QUIET, Widgets
from workbench.errors import Failure, InputError
from workbench.progress import Progress
from workbench.subprocesses import Subprocess

Call = Callable[..., Any]


class Job:
    """Lays out `status`, which shows progress and errors, and the Cancel button."""

    def __init__(self, **status_options: Any) -> None:
        self.status = gr.HTML(**status_options)
        self._cancel = gr.Button("Cancel", variant="stop", size="md", visible=False)
        self.workers = gr.State([])  # holds the current one
        self._cancel.click(_close, self.workers, **QUIET)

    def on(
        self, event: Callable[..., Any], work: Callable[..., dict[Any, Any]], inputs: Widgets, outputs: Widgets = ()
    ) -> Any:
        """At `event`, run `work(call, *inputs)`, which returns updates by widget; `status` may be among them.

        `call("module:function", ...)` runs a function that takes `on_progress`. Its worker ends with the job.
        """

        def run(workers: list[Subprocess], *values: Any) -> Iterator[dict[Any, Any]]:
            reports = [Progress("Starting")]

            def call(function: str, *args: Any, **kwargs: Any) -> Any:
                return worker.call(function, *args, on_progress=lambda new: reports.__setitem__(0, new), **kwargs)

            # The worker closes first, which ends the thread too when the reader has left.
            with ThreadPoolExecutor(1) as thread, Subprocess(reopens=False) as worker:
                workers[:] = [worker]
                result, shown = thread.submit(work, call, *values), None
                while not wait([result], timeout=0.3).done:
                    if shown != (shown := reports[0]):
                        bar = views.progress(shown.task, shown.done, shown.total)
                        yield {self.status: bar, self._cancel: gr.Button(visible=True)}
            try:
                updates = result.result()
            except (InputError, Failure) as error:
                updates = {self.status: views.note(str(error), "error")}
            yield {self.status: "", self._cancel: gr.Button(visible=False), **updates}

        outputs = [self.status, self._cancel, *outputs]
        return event(run, [self.workers, *inputs], outputs, show_progress="hidden", api_visibility="private")


def _close(workers: list[Subprocess]) -> None:
    for worker in workers:
        worker.close()
