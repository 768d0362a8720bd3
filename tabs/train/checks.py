"""What the Train tab can try before a run: its input, the heaviest step, settings that would fit, and rewards."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gradio as gr

from tabs.components import views
from tabs.components.jobs import Call, Job
from tabs.components.page import QUIET, Widgets
from workbench.config.train import TrainConfig
from workbench.data import sources
from workbench.data.rows import Problem
from workbench.data.sources import library
from workbench.data.tokenization import pipeline
from workbench.runs.preflight.fit_check import Advice, Remedy, advise
from workbench.training.schedule import resolve

ReadConfig = Callable[..., TrainConfig]  # from the values of the form's fields
_MOST_FIXES = 4
_FIRST_ROWS = 50
_sound: set[str] = set()  # fingerprints of sources whose first rows are good


def check(config: TrainConfig) -> Advice:
    """Refuse all that can be refused at once, from the model's config and the first rows of local data."""
    for source in filter(None, (*config.data, config.val_data)):
        fingerprint = sources.fingerprint(source, config)
        if fingerprint not in _sound and (Path(source).expanduser().exists() or library.find(source)):
            first = itertools.islice(sources.read_rows(source, config), _FIRST_ROWS)
            problems = [one for one in first if isinstance(one, Problem) and one.bad]
            pipeline.check(problems, config)
            if not problems:
                _sound.add(fingerprint)
    return advise(config)


def rate_warning(config: TrainConfig) -> str:
    """A rate that a preset has left under Advanced may not suit the method or the objective that was chosen since."""
    usual = resolve(config.replace(lr=None), 1).lr
    if not (config.lr and usual and config.lr > 10 * usual):
        return ""
    times = f"The learning rate is {config.lr / usual:,.0f} times the default for this method and objective."
    return views.note(f"{times} Empty it under Advanced to use the default.", "warning")


class Fixes:
    """A button for each change of settings that would make a run fit."""

    def __init__(self) -> None:
        self._offered = gr.State(())
        self._buttons = [gr.Button(visible=False, size="md", elem_classes="fix") for _ in range(_MOST_FIXES)]
        self.outputs = [self._offered, *self._buttons]

    def offer(self, remedies: Sequence[Remedy]) -> dict[Any, Any]:
        hidden = {button: gr.Button(visible=False) for button in self._buttons}
        shown = {
            button: gr.Button(str(one), visible=True) for button, one in zip(self._buttons, remedies, strict=False)
        }
        return {self._offered: remedies, **hidden, **shown}

    def on_choice(self, apply: Callable[..., Any], inputs: Widgets, outputs: Widgets) -> None:
        """`apply` gets the changes, and then the inputs."""
        for place, button in enumerate(self._buttons):

            def choose(offered: Sequence[Remedy], *shown: Any, place: int = place) -> Any:
                return apply(offered[place].changes, *shown) if place < len(offered) else gr.skip()

            button.click(choose, [self._offered, *inputs], outputs, **QUIET)


class DryRun:
    def __init__(self) -> None:
        self._job = Job(elem_id="dry-run")

    def wire(self, button: gr.Button, config: ReadConfig, fields: Widgets, fixes: Fixes) -> None:
        def measure(call: Call, *shown: Any) -> dict[Any, Any]:
            measured = call("workbench.runs.preflight.dry_run:dry_run", config(*shown))
            verdict = views.note(f"Dry run. {measured}", "good" if measured.fits else "warning")
            return {self._job.status: verdict, **fixes.offer(measured.remedies)}

        self._job.on(button.click, measure, fields, fixes.outputs)


class RewardTrial:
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
            trial = call("workbench.training.reward_preview:try_rewards", config(*shown), replies, row or 0)
            names = list(trial.replies[0]["rewards"])
            rows = ([one["reply"], one["reward"], *one["rewards"].values()] for one in trial.replies)
            asked = views.note(f"Prompt: {trial.prompt}\nReference: {trial.reference}")
            return {self._job.status: asked + views.table(["Reply", "Reward", *names], rows)}

        self._job.on(self._score.click, score, [self._replies, self._row, *fields])
