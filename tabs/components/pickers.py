"""Choosing a model and data."""

from collections.abc import Iterator
from pathlib import Path

import gradio as gr
from huggingface_hub import HfApi, constants

from tabs.components.forms import ASIDE
from tabs.components.page import handler
from workbench.data.sources.library import all_sets
from workbench.errors import Failure, InputError
from workbench.machine import default_model, this_machine

# Billions of parameters.
_SUGGESTED = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": 0.135,
    "HuggingFaceTB/SmolVLM-256M-Instruct": 0.256,
    "Qwen/Qwen3-0.6B": 0.6,
    "Qwen/Qwen3-1.7B": 1.7,
    "Qwen/Qwen3-VL-2B-Instruct": 2.1,
    "Qwen/Qwen2.5-Coder-3B-Instruct": 3.1,
    "Qwen/Qwen3-4B-Instruct-2507": 4.0,
    "Qwen/Qwen2.5-Coder-7B-Instruct": 7.6,
    "Qwen/Qwen3-14B": 14.8,
}
_SHARE_FOR_WEIGHTS = 0.45
_MOST_ON_A_CPU = 1  # larger ones may fit, but take days
_CAUSAL_MODELS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")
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
    machine = this_machine()
    room = machine.memory * _SHARE_FOR_WEIGHTS / 1e9
    notes: dict[str, list[str]] = {}
    for model, size in _SUGGESTED.items():
        # A parameter takes 2 bytes in bf16, and about 0.65 in 4 bits.
        if 0.65 * size <= room and (machine.device != "cpu" or size <= _MOST_ON_A_CPU):
            notes[model] = ["images"] if "VL" in model else []
            notes[model].append("fits" if 2 * size <= room else "fits in 4 bits")
    for model in _downloaded():
        notes.setdefault(model, []).append("downloaded")
    return [(model + ASIDE + ", ".join(words), model) for model, words in notes.items()]


def _downloaded() -> Iterator[str]:
    for folder in sorted(Path(constants.HF_HUB_CACHE).glob("models--*")):
        configs = [weights.with_name("config.json") for weights in folder.glob("snapshots/*/*.safetensors")]
        described = "".join(path.read_text(errors="replace") for path in set(configs) if path.is_file())
        if any(kind in described for kind in _CAUSAL_MODELS):
            yield folder.name.removeprefix("models--").replace("--", "/")
