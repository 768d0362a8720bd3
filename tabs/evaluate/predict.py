"""The chosen model's reply to each row of a file, as a download."""

from typing import Any

import gradio as gr

from tabs.components import views, wording
from tabs.components.download import Download
from tabs.components.forms import Form
from tabs.components.jobs import Call, Job
from tabs.components.page import QUIET, Page, Shown
from tabs.components.pickers import data_dropdown
from tabs.components.source_picker import SourcePicker
from workbench.config.evaluation import PredictConfig
from workbench.units import counted


def build(page: Page, source: SourcePicker) -> None:
    form = Form(PredictConfig)
    with gr.Accordion("Predict a whole file", open=False, elem_id="predict"):
        with gr.Row(elem_classes="fields"):
            info = "Each row is answered on its own. Or type a path."
            data = gr.Dropdown(
                [], label="Rows to answer", info=info, value="", allow_custom_value=True, interactive=True
            )
            suffix = gr.Radio([("CSV", ".csv"), ("JSON Lines", ".jsonl")], value=".csv", label="File format")
        form.fields["data"] = data
        with gr.Accordion("Prediction settings", open=False):
            form.add_rest(within="Prediction settings")
        with gr.Row():
            start = gr.Button("Predict and download", variant="primary")
            upload = gr.UploadButton("Upload rows to answer")
        job, download = Job(form, elem_id="predict-status"), Download()
    inputs = [suffix, download.folder, *source.widgets, *form.widgets]

    def work(call: Call, *values: Any) -> Shown:
        shown = dict(zip(inputs, values, strict=True))
        config = page.config(PredictConfig, form.read_from(shown))
        path, updates = download.new_file(shown, "predictions" + (".csv" if shown[suffix] == ".csv" else ".jsonl"))
        predicted = call("workbench.evaluation.predict:predict", source.read(shown), config, path)
        summary = views.note(f"Predicted {counted(predicted.rows, 'row')}.", "good")
        summary += "".join(views.note(f"{count:,}: {note}.", "warning") for note, count in predicted.notes.items())
        summary += "".join(views.note(wording.reword(notice), "warning") for notice in predicted.notices)
        columns = list(predicted.first_rows[0])
        first_rows = ([str(row.get(name, ""))[:200] for name in columns] for row in predicted.first_rows)
        return updates | {job.status: summary + views.table(columns, first_rows)}

    job.on(start.click, work, inputs, download.outputs)
    upload.upload(data_dropdown, upload, data, **QUIET)
    page.on_open(data_dropdown, [data], [data])
