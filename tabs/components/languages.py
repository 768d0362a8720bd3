"""The page in other languages. Tabs are written in English, and each catalogue is keyed on that text."""

import json
from collections.abc import Iterator
from typing import Any

import gradio as gr

from tabs import compat
from workbench.paths import ASSETS

FOLDER = ASSETS / "page" / "languages"
# Gradio also looks up what stands in a field, so a bare English key would translate what a user typed.
_KEY = "page:{}".format


def catalogues() -> dict[str, dict[str, str]]:
    """For each language, the entries of all files in its folder. A file holds those of one tab or area."""
    merged: dict[str, dict[str, str]] = {}
    for path in sorted(FOLDER.glob("*/[!.]*.json")):
        merged.setdefault(path.parent.name, {}).update(json.loads(path.read_text(encoding="utf-8")))
    return merged


def translate(blocks: gr.Blocks) -> gr.I18n:
    """Replace each text of the blocks that a catalogue holds by Gradio's marker, which the browser resolves."""
    languages = catalogues()
    english = {text: text for catalogue in languages.values() for text in catalogue}
    keyed = {
        language: {_KEY(text): translation for text, translation in catalogue.items()}
        for language, catalogue in {"en": english, **languages}.items()
    }
    i18n = gr.I18n(**keyed)

    def marked(text: str) -> str:
        return str(i18n(_KEY(text))) if text in english else text

    for block, name in _places(blocks):
        value = getattr(block, name)
        if name == "choices":
            block.choices = [(marked(text), choice) for text, choice in value]
        else:
            setattr(block, name, marked(value))
    return i18n


def texts(blocks: gr.Blocks) -> Iterator[str]:
    """All that `translate` looks up."""
    for block, name in _places(blocks):
        value = getattr(block, name)
        yield from (text for text, _ in value) if name == "choices" else [value]


def _places(blocks: gr.Blocks) -> Iterator[tuple[Any, str]]:
    for block in compat.all_widgets(blocks):
        names = ["label", "info", "placeholder", "choices"]
        if isinstance(block, gr.Button):
            names.append("value")
        yield from ((block, name) for name in names if getattr(block, name, None))
