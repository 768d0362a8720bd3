"""Choosing a model and data."""

from collections.abc import Iterator
from pathlib import Path

import gradio as gr
from huggingface_hub import HfApi, constants

from tabs import compat
from tabs.components.forms import ASIDE
from tabs.components.page import handler
from workbench.data.sources.library import all_sets
from workbench.errors import Failure, InputError
from workbench.machine import default_model, this_machine
from workbench.models.suggested import suggestions
from workbench.models.support import WRITERS

_TASKS = ("text-generation", "image-text-to-text")
_MOST_FOUND = 8


def model_picker(label: str = "Model") -> gr.Dropdown:
    """Suggestions that fit and downloaded models; any id or folder can be typed. Put it in `form.fields["model"]`."""
    info = "Choose one, or type a Hub id or a folder."
    return gr.Dropdown(
        model_choices(), value=default_model(), label=label, info=info, allow_custom_value=True, interactive=True
    )


def hub_search() -> gr.Radio:
    """Lays out a search box, and returns the list of what it finds. Nothing is sent before Enter."""

    def search(words: str) -> gr.Radio:
        return gr.Radio(choices=find_models(words), value=None, visible=True)

    box = gr.Textbox(label="Search the Hub", info="Words from a model's name, then Enter.", max_lines=1)
    results = gr.Radio([], label="Most downloaded", visible=False, interactive=True)
    box.submit(handler(search), box, results, api_visibility="private")
    return results


def find_models(words: str) -> list[str]:
    """The most downloaded language models on the Hub whose names hold these words."""
    try:
        found = list(HfApi().list_models(search=words.strip(), filter="safetensors", sort="downloads", limit=100))
    except Exception as error:  # the client raises its own errors, and those of its HTTP library
        raise Failure("The Hub can't be searched. Check the network, or type the model's id.") from error
    names = [model.id for model in found if model.pipeline_tag in _TASKS][:_MOST_FOUND]
    if not names:
        raise InputError(repr(words), "no language model on the Hub has that in its name", "Try fewer words.")
    return names


def data_choices() -> list[tuple[str, str]]:
    """The samples and the imported datasets, as a dropdown's choices."""
    return [
        (f"{dataset.name}{ASIDE}sample" if dataset.sample else dataset.name, dataset.name) for dataset in all_sets()
    ]


def model_choices() -> list[tuple[str, str]]:
    """Suggestions that fit this machine, and the models that are downloaded, as a dropdown's choices."""
    notes = suggestions(this_machine())
    for model in _downloaded():
        notes.setdefault(model, []).append("downloaded")
    return [(model + ASIDE + ", ".join(words), model) for model, words in notes.items()]


def _downloaded() -> Iterator[str]:
    for folder in sorted(Path(constants.HF_HUB_CACHE).glob("models--*")):
        configs = [weights.with_name("config.json") for weights in folder.glob("snapshots/*/*.safetensors")]
        described = "".join(path.read_text(errors="replace") for path in set(configs) if path.is_file())
        if any(kind in described for kind in WRITERS):
            yield folder.name.removeprefix("models--").replace("--", "/")


def data_dropdown(chosen: str | None, *first: tuple[str, str]) -> gr.Dropdown:
    """The update for a list of datasets. A chosen upload shows its file's name, and keeps its path as the value."""
    if chosen and Path(chosen).is_relative_to(compat.upload_folder()):
        return gr.Dropdown(choices=[(Path(chosen).name, chosen), *first, *data_choices()], value=chosen)
    return gr.Dropdown(choices=[*first, *data_choices()])
