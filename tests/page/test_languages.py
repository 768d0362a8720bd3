"""`pytest tests/page/test_languages.py -k cover` lists what the catalogues lack, ready to paste."""

import ast
import json
import re
from pathlib import Path

import gradio as gr
import pytest
from playwright.sync_api import expect

from tabs import launcher
from tabs.components import languages
from tabs.server.access import Access
from tests.browser import button, unfold
from workbench.config.train import TrainConfig
from workbench.runs.store.folder import Run
from workbench.training.objectives import OBJECTIVES

ROOT = Path(__file__).parents[2]
VIEWS = r"views\.(note|empty|heading|progress|chart|facts|table)"
CATALOGUES = languages.catalogues()


def nodes(*packages):
    for package in packages:
        for path in (ROOT / package).rglob("*.py"):
            yield from ast.walk(ast.parse(path.read_text(encoding="utf-8")))


def parts(text):
    """A sentence may be put together from several strings."""
    return re.split(r"\{\}|[:·,.]", text.lower())


def strings(found):
    return {node.value for node in found if isinstance(node, ast.Constant) and isinstance(node.value, str)}


@pytest.fixture(scope="module")
def wanted():
    """The texts that the page is built with, and the fixed ones that its handlers put into views."""
    blocks = launcher.build(Access())
    texts = set(languages.texts(blocks))
    for block in blocks.blocks.values():
        if isinstance(block, gr.HTML) and (note := re.search(r'class="note .*?>([^<&]+)<', block.value or "")):
            texts.add(note[1])
    for call in nodes("tabs"):
        if isinstance(call, ast.Call) and re.fullmatch(VIEWS, ast.unparse(call.func)):
            first = call.args[0]
            texts |= strings(getattr(first, "elts", None) or getattr(first, "keys", None) or [first])
    legends = {"tokens a second", "rate", "norm", "trained", "context", "shared"}
    for title, curves in (chart for objective in OBJECTIVES.values() for chart in objective.charts.items()):
        legends |= {title, *curves} - {"KL"}
    # What is left out are values, examples and names, such as cosine, 2e-4, DPO or a model's id.
    return legends | {
        text for text in texts if re.match(r"[A-Z]", text) and not re.fullmatch(r"[A-Z]+|\S+/\S+( · .*)?", text)
    }


@pytest.mark.parametrize("language", ["ja", "zh-CN"])
def test_the_catalogues_cover_the_page(language, wanted):
    missing = dict.fromkeys(sorted(wanted - CATALOGUES[language].keys()), "")
    assert not missing, f"Add to a file in {language}/:\n{json.dumps(missing, indent=1, ensure_ascii=False)}"


def test_the_catalogues_cover_nothing_that_is_gone_and_keep_every_number(wanted):
    scripts = [path.read_text(encoding="utf-8") for path in (ROOT / "assets/page/scripts").iterdir()]
    source = "\n".join([*strings(nodes("tabs", "workbench")), *scripts, *wanted]).lower()
    first, *others = CATALOGUES.values()
    gone = [text for text in first if any(part.strip() not in source for part in parts(text))]
    assert not gone, "Remove from the catalogues:\n" + "\n".join(gone)
    assert [other.keys() ^ first.keys() for other in others] == [set()] * len(others)
    for catalogue in CATALOGUES.values():
        for text, translation in catalogue.items():
            assert translation and sorted(map(int, re.findall(r"\{(\d)\}", translation))) == list(
                range(1, text.count("{}") + 1)
            ), text


@pytest.mark.parametrize("locale", ["ja-JP"])
def test_the_page_speaks_the_browsers_language_and_leaves_the_users_words_alone(open_app):
    run = Run.create(TrainConfig(model="m", data=("d",)), name="Data")
    run.metrics_journal.append({"step": 1, "loss": 1, "tokens": 9, "seconds": 1, "peak_memory": 1})
    run.samples_journal.append({"step": 1, "prompt": "Loss", "reply": "Resume"})
    run.update_status(state="finished", step=1200, steps=1200, message="Finished after 1,200 steps.")
    page, ja = open_app("Train"), CATALOGUES["ja"]

    expect(page.get_by_role("tab")).to_have_text([ja["Train"]])
    expect(button(page, ja["Start training"])).to_be_visible()
    expect(page.locator("#run-state")).to_contain_text(ja["Finished after {} steps."].replace("{1}", "1,200"))
    expect(page.locator("#run-curves b").first).to_have_text(ja["Loss"])
    expect(page.locator("#run-replies th")).to_have_text([ja["Step"], ja["Prompt"], ja["Reply"]])
    expect(page.locator("#run-replies td")).to_have_text(["1", "Loss", "Resume"])
    expect(page.get_by_role("combobox", name=ja["Run"])).to_have_value("Data")
    unfold(page, ja["Advanced"])
    expect(page.get_by_text(ja["Default: from the model and the data."])).to_be_visible()
