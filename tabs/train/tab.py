"""The Train tab: a form that says what it would do, beside the run that it started."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import gradio as gr
from gradio.utils import get_upload_folder

from tabs.components import consent, views
from tabs.components.forms import Form
from tabs.components.page import LATEST, QUIET, Page, Values, handler, run_choices
from tabs.components.pickers import data_choices, hub_search, model_choices, model_picker
from tabs.components.presets import for_objective, parsed
from tabs.train import checks as train_checks
from tabs.train import live
from workbench.config.command import as_command
from workbench.config.presets import PRESETS, apply_preset, preset_of
from workbench.config.settings import describe
from workbench.config.train import TrainConfig, foreign_settings
from workbench.errors import Failure, InputError
from workbench.runs import queue
from workbench.runs.store.folder import all_runs

_FIRST_DATA = "pirate-chat"
_OBJECTIVES_SECTIONS = [describe(TrainConfig)[name].group for name in reversed(foreign_settings("sft"))]
_FIRST_SECTIONS = ("Training", *_OBJECTIVES_SECTIONS, "Method", "Validation and saves", "Speed and memory")
_OWN_SETTINGS = "Your own settings"
_DOWNLOAD = "file => Object.assign(document.createElement('a'), {href: file.url, download: 'config.json'}).click()"
_SHOW_RUN = "() => document.getElementById('watched').scrollIntoView({block: 'center', behavior: 'smooth'})"
_KEEP = "text => text && localStorage.setItem('train', text)"
_RECALL = "values => [values, localStorage.getItem('train')]"


def build(page: Page) -> None:
    with gr.Row():
        with gr.Column(scale=2, min_width=320):
            tab = _TrainForm(page)
        with gr.Column(scale=3, min_width=320, elem_id="live"):
            watched = live.build(page)
    tab.wire(watched)


class _TrainForm:
    def __init__(self, page: Page) -> None:
        self.page = page
        self.form = form = Form(TrainConfig)
        form.fields["model"] = model_picker()
        form.fields["data"] = gr.Dropdown(
            label="Data",
            info="A sample or a set from the Data tab; or type a path or a Hub id.",
            multiselect=True,
            allow_custom_value=True,
            interactive=True,
        )
        self.preset = gr.Dropdown(list(PRESETS), label="Preset", interactive=True, allow_custom_value=True)
        with gr.Column(visible=False) as self.rewards:
            form.add("reward")
            self.reward_trial = train_checks.RewardTrial()
        self.verdict = gr.HTML(elem_id="verdict")
        self.fixes = train_checks.Fixes()
        with gr.Row():
            self.start = gr.Button("Start training", variant="primary", scale=2)
            self.dry_run = gr.Button("Dry run", min_width=100)
        self.dry_trial = train_checks.DryRun()
        with gr.Accordion("Find a model on the Hub", open=False):
            self.found = hub_search()
        with gr.Accordion("Advanced", open=False):
            self._lay_out_advanced()
        with gr.Accordion("Command and config file", open=False):
            self.command = gr.HTML(elem_id="command")
            with gr.Row():
                self.save = gr.Button("Save config", size="md")
                self.load = gr.UploadButton("Load config", size="md", file_types=[".json"])
            self.saved = gr.DownloadButton(visible="hidden")
        self.kept = gr.Textbox(visible="hidden")  # the last good settings, on their way to or from the browser

    def _lay_out_advanced(self) -> None:
        form = self.form
        with gr.Row(elem_classes="fields"):
            self.name = gr.Textbox(label="Run name", info="Default: from the model and the data.", max_lines=1)
            self.after = gr.Dropdown(
                [], label="Wait for", info="Start from this run's result, once it ends.", allow_custom_value=True
            )
        sections = form.add_rest(first=_FIRST_SECTIONS)
        self.sections = {title: one for title, one in sections.items() if not _serves(title, "sft")}
        consent.lay_out(self.page, form.fields["model"])
        self.reset = gr.Button("Reset all but the model and the data", size="md")

    def wire(self, watched: gr.Dropdown) -> None:
        page, form = self.page, self.form
        whole = [page.settings, *form.widgets]
        reviewed = [self.verdict, self.start, self.command, self.kept, self.preset, *self.fixes.outputs]
        reviewed += [self.rewards, *self.sections.values()]
        # Where values are typed, `input` misses some edits, such as deleting and pasting.
        typed = [one for one in form.widgets if isinstance(one, gr.Textbox) or getattr(one, "multiselect", False)]
        edits = [widget.change if widget in typed else widget.input for widget in form.widgets]
        gr.on(edits, self.edit, whole, page.settings, **QUIET)
        opened = page.on_open(self.opened, [page.settings, self.kept], [*whole, self.after], js=_RECALL)
        for event in (page.settings.change, opened.then):  # in turn, or a slow review would overwrite a later one
            event(self.review, page.settings, reviewed, **LATEST | {"concurrency_limit": 1}, concurrency_id="review")
        self.kept.change(None, self.kept, js=_KEEP)

        self.preset.input(handler(self.use_preset), [self.preset, *form.widgets], whole, **QUIET)
        self.fixes.on_choice(lambda changes, *shown: self.show(form.read(shown) | changes), form.widgets, whole)
        self.found.input(self.use_model, [self.found, page.settings], whole, **QUIET)
        self.reset.click(self.start_afresh, page.settings, [*whole, self.name, self.after], **QUIET)
        self.load.upload(handler(self.load_file), self.load, whole, **QUIET)
        self.save.click(handler(self.save_file), form.widgets, self.saved, **QUIET).success(
            None, self.saved, js=_DOWNLOAD
        )
        self.dry_trial.wire(self.dry_run, self.shown_config, form.widgets, self.fixes)
        self.reward_trial.wire(self.shown_config, form.widgets)
        self.start.click(
            handler(self.begin),
            [self.name, self.after, *form.widgets],
            [page.run, watched, self.name, self.after],
            api_name="train",
        ).success(None, js=_SHOW_RUN)

    def config(self, values: Values) -> TrainConfig:
        """What the form shows: the fields of another objective are hidden, and so don't count."""
        foreign = foreign_settings(values.get("objective", "sft"))
        config = self.page.config(TrainConfig, {name: values[name] for name in values.keys() - foreign})
        if not config.data:
            raise InputError("Data", "none is chosen", "Choose a sample, or bring your own in the Data tab.")
        if config.objective == "grpo" and not config.reward:
            raise InputError("Reward", "GRPO needs one", "Name one, such as final_number.")
        return config

    def shown_config(self, *shown: Any) -> TrainConfig:
        return self.config(self.form.read(shown))

    def edit(self, event: gr.EventData, values: Values, *shown: Any) -> Values:
        return values | self.form.edited(event, shown)

    def show(self, values: Values) -> list[Any]:
        return [values, *self.form.fill(values)]

    def use_model(self, model: str, values: Values) -> list[Any]:
        return self.show(values | {"model": model})

    def start_afresh(self, values: Values) -> list[Any]:
        chosen: Values = {name: values[name] for name in ("model", "data") if name in values}
        return [*self.show(for_objective(chosen, "sft")), "", ""]

    def opened(self, values: Values, kept: str | None) -> dict[Any, Any]:
        """Someone who has chosen nothing yet gets the settings that this browser last had, or else a sample."""
        if kept and not values.get("data") and values["model"] == self.page.settings.value["model"]:
            with suppress(InputError, ValueError):
                values = TrainConfig.from_dict(json.loads(kept)).to_dict()
        if not values.get("data"):
            values = values | {"data": [_FIRST_DATA]}
        values = for_objective(values, values.get("objective", "sft"))
        updates = dict(zip([self.page.settings, *self.form.widgets], self.show(values), strict=True))
        model, data = self.form.fields["model"], self.form.fields["data"]
        waitable = [(run.name, run.name) for run in all_runs()]
        return updates | {
            model: gr.Dropdown(choices=model_choices(), value=updates[model]),
            data: gr.Dropdown(choices=data_choices(), value=updates[data]),
            self.after: gr.Dropdown(choices=[("nothing", ""), *waitable]),
        }

    def review(self, values: Values) -> Iterator[dict[Any, Any]]:
        objective = values.get("objective", "sft")
        preset = preset_of(parsed(values)) or _OWN_SETTINGS
        yield {
            self.preset: preset,
            self.rewards: gr.Column(visible="reward" not in foreign_settings(objective)),
            **{section: gr.Accordion(visible=_serves(title, objective)) for title, section in self.sections.items()},
        }
        shown: dict[Any, Any] = {self.command: ""}
        try:
            config = self.config(values)
            shown[self.command] = views.command(as_command("train", config))
            advice = train_checks.check(config)  # may wait for the Hub
        except (InputError, Failure) as error:
            blocker = views.note(f"Can't start yet. {self.form.in_own_words(error)}", "error")
            yield shown | {self.verdict: blocker, self.start: gr.Button(interactive=False)} | self.fixes.offer(())
        else:
            shown |= {self.start: gr.Button(interactive=True), self.kept: json.dumps(config.to_dict())}
            verdict = views.note(str(advice), "good" if advice.fits else "warning") + train_checks.rate_warning(config)
            yield shown | {self.verdict: verdict} | self.fixes.offer(advice.remedies)

    def use_preset(self, name: str, *shown: Any) -> Any:
        values = parsed(self.form.read(shown))
        # The event also comes when the keyboard only passes through the field.
        return self.show(apply_preset(name, values)) if name in PRESETS.keys() - {preset_of(values)} else gr.skip()

    def load_file(self, file: str) -> list[Any]:
        try:
            return self.show(TrainConfig.load(file).to_dict())
        except InputError as error:  # the upload's own place means nothing to the user
            raise InputError(Path(error.where).name, error.what, error.fix) from None

    def save_file(self, *shown: Any) -> str:
        config = self.shown_config(*shown)
        Path(get_upload_folder()).mkdir(parents=True, exist_ok=True)
        path = Path(tempfile.mkdtemp(dir=get_upload_folder())) / "config.json"
        config.save(path)
        return str(path)

    def begin(self, name: str | None, after: str | None, *shown: Any) -> tuple[str, gr.Dropdown, str, str]:
        config = self.shown_config(*shown)
        train_checks.check(config)
        earlier = self.page.find_run(after) if after else None
        run = queue.submit_new(config, earlier, (name or "").strip() or None)
        return run.name, run_choices(run.name), "", ""


def _serves(group: str, objective: str) -> bool:
    """Whether the objective reads any setting of the group with this title."""
    foreign = foreign_settings(objective)
    return any(setting.group == group for name, setting in describe(TrainConfig).items() if name not in foreign)
