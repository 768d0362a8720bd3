"""Choosing what to chat with, to evaluate or to export."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import gradio as gr

from tabs.components.page import QUIET, Page
from workbench.errors import InputError


class SourcePicker:
    """A run and its checkpoint. Unless `runs_only`, an adapter or a model can be typed in place of the run."""

    def __init__(self, page: Page, runs_only: bool = False) -> None:
        self._page = page
        others = "Or type an adapter's folder (PEFT or mlx-lm), or a model."
        self.run = page.run_picker(any_source=not runs_only, info=None if runs_only else others)
        self._checkpoint = gr.Dropdown(
            [("Result", "")],
            value="",
            label="Checkpoint",
            info=None if runs_only else "The result, or an earlier save.",
            interactive=True,
            allow_custom_value=True,
        )
        self.widgets = [self.run, self._checkpoint]
        self.run.change(self._checkpoints, self.run, self._checkpoint, **QUIET)
        page.on_open(self._checkpoints, self.widgets, [self._checkpoint])

    def read(self, shown: Mapping[Any, Any]) -> str:
        """The name for `find_source`, from the values of `widgets`."""
        name, step = (shown[self.run] or "").strip(), shown[self._checkpoint]
        if not name:
            raise InputError("Run", "none is chosen", "Start one in the Train tab, or type a model's name.")
        return self._page.access.source(f"{name}@{step}" if step else name)

    def _checkpoints(self, name: str | None, chosen: str = "") -> gr.Dropdown:
        steps = []
        with suppress(InputError):  # an adapter or a model has none
            run = self._page.find_run(name)
            best = run.status().best_step
            for step in (checkpoint.step for checkpoint in run.checkpoints()):
                steps.append((f"Step {step} · best" if step == best else f"Step {step}", str(step)))
        return gr.Dropdown(choices=[("Result", ""), *steps], value=chosen if chosen in dict(steps).values() else "")
