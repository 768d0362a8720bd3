"""The Train tab: a form that says what it would do, beside the run that it started."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gradio as gr

from tabs import compat
from tabs.components import consent, notices, views
from tabs.components.forms import Form
from tabs.components.page import QUIET, Page, Shown, Values, handler, run_choices
from tabs.components.pickers import data_choices, hub_search, model_choices, model_picker
from tabs.components.presets import for_objective, parsed, rate_for
from tabs.components.results import Result
from tabs.train import checks, live
from workbench.config.command import as_command
from workbench.config.files import read_config
from workbench.config.presets import PRESETS, apply_preset, preset_of
from workbench.config.settings import describe
from workbench.config.train import TrainConfig, foreign_settings
from workbench.errors import Failure, InputError
from workbench.runs import queue
from workbench.runs.create import settings_of
from workbench.runs.preflight.before_start import check_before_start
from workbench.runs.store.folder import all_runs

_FIRST_DATA = "pirate-chat"
_OBJECTIVES_SECTIONS = [describe(TrainConfig)[name].group for name in reversed(foreign_settings("sft"))]
_FIRST_SECTIONS = ("Training", *_OBJECTIVES_SECTIONS, "Method", "Validation and saves", "Speed and memory")
_NO_PRESET = "Your own settings"
_DOWNLOAD = "file => Object.assign(document.createElement('a'), {href: file.url, download: 'config.json'}).click()"
_SHOW_RUN = "() => document.getElementById('watched').scrollIntoView({block: 'center', behavior: 'smooth'})"


def build(page: Page) -> None:
    with gr.Row():
        with gr.Column(scale=2, min_width=320):
            tab = _TrainForm(page)
        with gr.Column(scale=3, min_width=320, elem_id="live"):
            view = live.LiveView(page, tab.form)
    tab.wire(view)


class _TrainForm:
    def __init__(self, page: Page) -> None:
        self.page = page
        self.form = form = Form(TrainConfig)
        form.fields["model"] = model_picker()
        form.fields["data"] = gr.Dropdown(
            label="Data",
            info="A sample or a dataset from the Data tab; or type a path or a Hub id.",
            multiselect=True,
            allow_custom_value=True,
            interactive=True,
        )
        self.preset = gr.Dropdown(list(PRESETS), label="Preset", interactive=True, allow_custom_value=True)
        with gr.Column(visible=False) as self.rewards:
            form.add("reward", "environment")
            self.reward_preview = checks.RewardPreview()
        with Result(keeps_space=True) as self.reviewed:
            self.verdict = gr.HTML(elem_id="verdict", js_on_load=notices.SEND_FIX)
        with gr.Row():
            self.start = gr.Button("Start training", variant="primary", scale=2, interactive=False)
            self.dry_run_button = gr.Button("Dry run", min_width=100)
        self.dry_run = checks.DryRun(form)
        with gr.Accordion("Find a model on the Hub", open=False):
            self.found = hub_search()
        with gr.Accordion("Advanced", open=False):
            self._lay_out_advanced()
        with gr.Accordion("Command and config file", open=False):
            with self.reviewed:
                self.command = gr.HTML(elem_id="command")
            with gr.Row():
                self.save = gr.Button("Save config", size="md")
                self.load = gr.UploadButton("Load config", size="md", file_types=[".json", ".yaml", ".yml"])
            with Result() as self.loaded:
                self.load_notices = gr.HTML(elem_id="load-notices")
            self.saved = gr.DownloadButton(visible="hidden")

    def _lay_out_advanced(self) -> None:
        form = self.form
        with gr.Row(elem_classes="fields"):
            self.name = gr.Textbox(label="Run name", info="Default: from the model and the data.", max_lines=1)
            self.after = gr.Dropdown(
                [], label="Wait for", info="Start from this run's result, once it ends.", allow_custom_value=True
            )
        sections = form.add_rest(first=_FIRST_SECTIONS)
        self.sections = {title: section for title, section in sections.items() if not _serves(title, "sft")}
        consent.lay_out(self.page, form.fields["model"])
        self.reset = gr.Button("Reset all but the model and the data", size="md")

    def wire(self, view: live.LiveView) -> None:
        page, form = self.page, self.form
        whole = [page.settings, *form.widgets]
        self.reviewed.belongs_to(form.widgets)
        self.loaded.belongs_to([form.fields["model"]])
        self.dry_run.wire(self.dry_run_button, self.shown_config, form.widgets)
        self.reward_preview.wire(self.shown_config, form.widgets)
        # Where values are typed, `input` misses some edits, such as deleting and pasting.
        typed = [
            field for field in form.widgets if isinstance(field, gr.Textbox) or getattr(field, "multiselect", False)
        ]
        edits = [widget.change if widget in typed else widget.input for widget in form.widgets]
        gr.on(edits, self.edit, whole, page.settings, **QUIET)
        opened = page.on_open(self.opened, [page.settings], [*whole, self.after])
        reviewed = [self.verdict, self.start, self.command, self.preset, self.rewards, *self.sections.values()]
        self.reviewed.keep_current(self.review, reviewed, also_at=opened.then)

        self.preset.input(handler(self.use_preset), [self.preset, *whole], whole, **QUIET)
        objective, rate = form.fields["objective"], form.fields["lr"]
        objective.input(rate_for, [objective, rate], rate, **QUIET)
        notices.on_fix([self.verdict, self.dry_run.job.status], self.apply_fix, whole, whole)
        notices.on_fix([view.state], self.retry_with, [view.picker], whole)
        self.found.input(self.use_model, [self.found, page.settings], whole, **QUIET)
        self.reset.click(self.start_afresh, page.settings, [*whole, self.name, self.after], **QUIET)
        self.load.upload(handler(self.load_file), self.load, [*whole, self.load_notices, *self.loaded.outputs], **QUIET)
        self.save.click(handler(self.save_file), form.widgets, self.saved, **QUIET).success(
            None, self.saved, js=_DOWNLOAD
        )
        self.start.click(
            handler(self.begin),
            [self.name, self.after, *form.widgets],
            [page.run, view.picker, self.name, self.after],
            api_name="train",
        ).success(None, js=_SHOW_RUN)

    def config(self, values: Values) -> TrainConfig:
        """What the form shows: the fields of another objective are hidden, and so don't count."""
        foreign = foreign_settings(values.get("objective", "sft"))
        config = self.page.config(TrainConfig, {name: values[name] for name in values.keys() - foreign})
        if not config.data and config.workload.needs_data:
            raise InputError("Data", "none is chosen", "Choose a sample, or bring your own in the Data tab.")
        if config.objective == "grpo" and not (config.reward or config.environment):
            raise InputError("Reward", "GRPO needs one", "Name one, such as final_number.")
        return config

    def shown_config(self, *shown: Any) -> TrainConfig:
        return self.config(self.form.read(shown))

    def edit(self, event: gr.EventData, values: Values, *shown: Any) -> Values:
        return values | self.form.edited(event, shown)

    def show(self, values: Values) -> list[Any]:
        return [values, *self.form.fill(values)]

    def show_changed(self, values: Values, settings: Values, shown: Sequence[Any]) -> Shown:
        """Like `show`, but it leaves the fields that stay the same alone, since someone may be typing in one."""
        before, after = self.form.read(shown), self.form.read(self.form.fill(values))
        changed = {name: value for name, value in after.items() if value != before[name]}
        return {self.page.settings: settings | changed} | self.form.updates(changed)

    def apply_fix(self, changes: Values, settings: Values, *shown: Any) -> Shown:
        return self.show_changed(_fixed(self.form.read(shown), changes), settings, shown)

    def retry_with(self, changes: Values, name: str) -> list[Any]:
        """Fill the form with a failed run's settings, and the fix that its message offered."""
        values = self.form.read(self.form.fill(settings_of(self.page.find_run(name)).to_dict()))
        return self.show(_fixed(values, changes))

    def use_model(self, model: str, values: Values) -> list[Any]:
        return self.show(values | {"model": model})

    def start_afresh(self, values: Values) -> list[Any]:
        chosen: Values = {name: values[name] for name in ("model", "data") if name in values}
        return [*self.show(for_objective(chosen, "sft")), "", ""]

    def opened(self, values: Values) -> dict[Any, Any]:
        """Someone who has chosen no data yet gets a sample."""
        if not values.get("data"):
            values = values | {"data": [_FIRST_DATA]}
        values = for_objective(values, values.get("objective", "sft"))
        updates = dict(zip([self.page.settings, *self.form.widgets], self.show(values), strict=True))
        model, data = self.form.fields["model"], self.form.fields["data"]
        return updates | {
            model: gr.Dropdown(choices=model_choices(), value=updates[model]),
            data: gr.Dropdown(choices=data_choices(), value=updates[data]),
            self.after: gr.Dropdown(choices=_runs_to_wait_for()),
        }

    def review(self, *shown: Any) -> Iterator[dict[Any, Any]]:
        """Show the sections of the objective at once, and then the verdict, which may wait for the Hub."""
        values = self.form.read(shown)
        objective = values.get("objective", "sft")
        preset = preset_of(parsed(values)) or _NO_PRESET
        yield {
            self.preset: preset,
            self.rewards: gr.Column(visible="reward" not in foreign_settings(objective)),
            **{section: gr.Accordion(visible=_serves(title, objective)) for title, section in self.sections.items()},
        }
        command, can_start = "", False
        try:
            config = self.config(values)
            command = views.command(as_command("train", config))
            verdict, can_start = checks.verdict(config, check_before_start(config), self.form), True
        except (InputError, Failure) as error:
            verdict = notices.notice(f"Can't start yet. {error}", [self.form])
        stamp = self.reviewed.stamp(dict(zip(self.form.widgets, shown, strict=True)))
        yield {self.command: command, self.verdict: verdict, self.start: gr.Button(interactive=can_start)} | stamp

    def use_preset(self, name: str, settings: Values, *shown: Any) -> Any:
        values = parsed(self.form.read(shown))
        # The event also comes when the keyboard only passes through the field.
        if name not in PRESETS.keys() - {preset_of(values)}:
            return gr.skip()
        return self.show_changed(apply_preset(name, values), settings, shown)

    def load_file(self, file: str) -> Shown:
        """Also says which keys of another tool's config were not carried over."""
        config, left_out = read_config(file, local_files=self.page.access.paths)
        updates = {self.page.settings: config.to_dict()} | self.form.updates(config.to_dict())
        updates[self.load_notices] = views.note("\n".join(left_out), "warning") if left_out else ""
        return updates | self.loaded.stamp(updates)

    def save_file(self, *shown: Any) -> str:
        config = self.shown_config(*shown)
        compat.upload_folder().mkdir(parents=True, exist_ok=True)
        path = Path(tempfile.mkdtemp(dir=compat.upload_folder())) / "config.json"
        config.save(path)
        return str(path)

    def begin(self, name: str | None, after: str | None, *shown: Any) -> tuple[str, gr.Dropdown, str, gr.Dropdown]:
        config = self.shown_config(*shown)
        check_before_start(config)
        earlier = self.page.find_run(after) if after else None
        run = queue.submit_new(config, earlier, (name or "").strip() or None)
        return run.name, run_choices(run.name), "", gr.Dropdown(choices=_runs_to_wait_for(), value="")


def _runs_to_wait_for() -> list[tuple[str, str]]:
    return [("nothing", ""), *((run.name, run.name) for run in all_runs())]


def _fixed(values: Values, changes: Values) -> Values:
    return for_objective(values, (values | changes)["objective"]) | changes


def _serves(group: str, objective: str) -> bool:
    """Whether the objective reads any setting of the group with this title."""
    foreign = foreign_settings(objective)
    return any(setting.group == group for name, setting in describe(TrainConfig).items() if name not in foreign)
