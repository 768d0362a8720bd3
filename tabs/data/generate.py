"""Having a teacher write a dataset from the chosen documents, prompts or examples."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gradio as gr

from tabs.components import views, wording
from tabs.components.forms import Form
from tabs.components.jobs import Call, Job
from tabs.components.page import Page, Shown
from tabs.components.pickers import data_choices
from tabs.components.sending import Sending
from tabs.data.sources import instead
from workbench.config.settings import describe
from workbench.config.source import SourceConfig
from workbench.config.teacher import SUGGESTED_TEACHERS, GenerateConfig
from workbench.errors import InputError
from workbench.synthesis.prompts import BUILT_IN

_ABOUT = (
    "A teacher writes questions on the documents that are chosen above, answers to a file of prompts, or more rows "
    "like a few examples."
)
_ENTRY = "workbench.synthesis.generate"


class Generate:
    """It reads the source, and how that is read, from the Data tab's form."""

    def __init__(self, page: Page, data_form: Form) -> None:
        self._page, self._data_form, self._form = page, data_form, Form(GenerateConfig)
        with gr.Accordion("Write a dataset with a teacher", open=False, elem_id="generate"):
            gr.HTML(views.note(_ABOUT))
            with gr.Row(elem_classes="fields"):
                info = "A model, or type an OpenAI-style address such as http://127.0.0.1:11434/v1."
                self._form.fields["teacher"] = gr.Dropdown(
                    list(SUGGESTED_TEACHERS), label="Teacher", info=info, allow_custom_value=True, interactive=True
                )
                self._sending = Sending()
                self._name = gr.Textbox(
                    label="Name for the new dataset", info="Default: from the source's.", max_lines=1
                )
            with gr.Accordion("Teacher settings", open=False):
                self._form.add_rest(
                    skip=["data", "prompts", *describe(SourceConfig)], first=["Generating"], within="Teacher settings"
                )
                with gr.Accordion("The teacher's prompts", open=False):
                    text = BUILT_IN.read_text(encoding="utf-8")
                    self._prompts = gr.Textbox(text, label="Prompts as YAML", lines=14, max_lines=24)
            self._estimate = gr.Button("Show what would be sent")
            self._job = Job(self._form, elem_id="generate-status")
            self._try, self._write = self._sending.lay_out(self._job, "Try a few rows", "Write the dataset")

    def wire(self) -> Any:
        """Returns the event after which the Data tab's fields may name the new dataset."""
        source = self._data_form.widgets_of("data", *describe(SourceConfig))
        inputs = [*source, *self._form.widgets, self._prompts, self._sending.key, self._name]

        def on(button: gr.Button, work: Callable[[Call, GenerateConfig, Shown], Shown]) -> Any:
            def run(call: Call, *values: Any) -> Shown:
                shown = dict(zip(inputs, values, strict=True))
                with self._config(shown) as config:
                    return work(call, config, shown)

            return self._job.on(button.click, run, inputs, [*self._sending.outputs, *self._data_form.widgets])

        on(self._estimate, lambda call, config, shown: self._sending.ask(call(f"{_ENTRY}:estimate", config)))
        on(self._try, self._try_a_few)
        return on(self._write, self._write_dataset)

    def _write_dataset(self, call: Call, config: GenerateConfig, shown: Shown) -> Shown:
        generated = call(f"{_ENTRY}:generate", config, (shown[self._name] or "").strip(), key=shown[self._sending.key])
        chosen = self._data_form.updates(instead(generated.name))
        picker = gr.Dropdown(choices=data_choices(), value=[generated.name], allow_custom_value=True)
        chosen[self._data_form.fields["data"]] = picker
        kept = views.note(f"Kept as {generated.name}.", "good")
        return chosen | self._sending.done() | {self._job.status: kept + _outcome(generated)}

    def _try_a_few(self, call: Call, config: GenerateConfig, shown: Shown) -> Shown:
        return {self._job.status: _outcome(call(f"{_ENTRY}:try_a_few", config, shown[self._sending.key]))}

    @contextmanager
    def _config(self, shown: Shown) -> Iterator[GenerateConfig]:
        """The prompts that stand in the page become a file, as on the command line."""
        data_form = self._data_form
        source = data_form.read([shown.get(widget) for widget in data_form.widgets])
        config = self._page.config(GenerateConfig, source | self._form.read_from(shown))
        with tempfile.TemporaryDirectory() as folder:
            prompts = Path(folder, "prompts.yaml")
            prompts.write_text(shown[self._prompts] or "", encoding="utf-8", errors="replace")
            try:
                yield config.replace(prompts=prompts)
            except InputError as error:
                raise InputError(error.where.replace(str(prompts), "Prompts as YAML"), error.what, error.fix) from None


def _outcome(generated: Any) -> str:
    notes = "".join(map(views.note, wording.reword(str(generated)).splitlines()))
    return notes + views.table(["Prompt", "Reply"], generated.first_rows)
