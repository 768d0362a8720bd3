"""What the Train tab says before a run: whether it fits, what a dry run measures, and how rewards score."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import gradio as gr

from tabs.components import notices, views
from tabs.components.forms import Form
from tabs.components.jobs import Call, Job
from tabs.components.page import Widgets
from tabs.components.wording import Fix
from workbench import units
from workbench.config.train import TrainConfig
from workbench.models.support import outlook
from workbench.runs.preflight.fit_check import Advice, Remedy
from workbench.training.schedule import resolve

ReadConfig = Callable[..., TrainConfig]  # from the values of the form's fields


def verdict(config: TrainConfig, advice: Advice, form: Form) -> str:
    """Whether the run fits, with a button for each change that would make it fit."""
    fit = notices.notice(str(advice), [form], "good" if advice.fits else "warning")
    return fit + _remedies(advice.remedies) + prospects(config) + rate_warning(config)


def prospects(config: TrainConfig) -> str:
    """The speed and the exports that this model will get."""
    found = outlook(config)
    shown = views.note(found.speed, "warning") if found.path == "plain" else views.note(found.speed)
    shown += views.facts({"Exports as": ", ".join(found.exports)})
    if found.ready_copy:
        shown += views.note("This model has a ready 4-bit copy, which is less than a third of the download.")
        shown += notices.buttons([Fix("Use the 4-bit copy", {"model": found.ready_copy})])
    return shown


def rate_warning(config: TrainConfig) -> str:
    """A rate that a preset has left under Advanced may not suit the method or the objective that was chosen since."""
    usual = resolve(config.replace(lr=None), 1).lr
    if not (config.lr and usual and config.lr > 10 * usual):
        return ""
    times = f"The learning rate is {config.lr / usual:,.0f} times the default for this method and objective."
    return views.note(times, "warning") + notices.buttons([Fix("Use the default learning rate", {"lr": None})])


def _remedies(remedies: Iterable[Remedy]) -> str:
    return notices.buttons(
        Fix(f"{remedy.label}: about {units.size(remedy.memory)}", remedy.changes) for remedy in remedies
    )


class DryRun:
    """Measures the heaviest step."""

    def __init__(self, form: Form) -> None:
        self.job = Job(form, fills_fixes=False, elem_id="dry-run")

    def wire(self, button: gr.Button, config: ReadConfig, fields: Widgets) -> None:
        def measure(call: Call, *shown: Any) -> dict[Any, Any]:
            measured = call("workbench.runs.preflight.dry_run:dry_run", config(*shown))
            text = dataclasses.replace(measured, remedies=())  # they become buttons
            outcome = views.note(f"Dry run. {text}", "good" if measured.fits else "warning")
            return {self.job.status: outcome + _remedies(measured.remedies)}

        self.job.on(button.click, measure, fields)


class RewardPreview:
    """Scores typed replies with the form's rewards."""

    def __init__(self) -> None:
        with gr.Accordion("Try the reward", open=False):
            info = "One on each line, with \\n for a line break. Empty: the row's own answer."
            self._replies = gr.Textbox(label="Replies to score", info=info, lines=3)
            self._row = gr.Number(0, label="Row of the data", precision=0)
            self._score = gr.Button("Score", size="md")
            self._job = Job(elem_id="reward-trial")

    def wire(self, config: ReadConfig, fields: Widgets) -> None:
        def score(call: Call, text: str, row: int | None, *shown: Any) -> dict[Any, Any]:
            replies = [line.replace("\\n", "\n") for line in text.splitlines() if line.strip()]
            preview = call("workbench.training.reward_preview:try_rewards", config(*shown), replies, row or 0)
            names = list(preview.replies[0]["rewards"])
            rows = ([scored["reply"], scored["reward"], *scored["rewards"].values()] for scored in preview.replies)
            asked = views.note(f"Prompt: {preview.prompt}\nReference: {preview.reference}")
            return {self._job.status: asked + views.table(["Reply", "Reward", *names], rows)}

        self._job.on(self._score.click, score, [self._replies, self._row, *fields])
