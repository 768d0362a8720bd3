"""Trying a teacher, agreeing to a judge, editing a row's JSON, naming a base model and filtering runs, by clicks."""

import json

import pytest
from playwright.sync_api import expect

from tabs.components.page import Page
from tests.browser import button, choose, type_into, unfold
from tests.taught import GREETING, exchange, write_rows
from workbench.config.train import TrainConfig
from workbench.data.sources import library
from workbench.runs.store.folder import Run


@pytest.fixture
def data_tab(open_app, tiny_model, monkeypatch):
    monkeypatch.setattr("tabs.launcher.default_model", lambda: str(tiny_model))

    def upload(path):
        page = open_app("Data")
        page.locator("#new-source input[type=file]").set_input_files(path)
        expect(page.locator("#data-summary")).to_contain_text("Rows")
        return page

    return upload


def test_a_few_rows_are_tried_and_not_paid_for_twice(data_tab, stand_in, tmp_path):
    (tmp_path / "asked.csv").write_bytes(("prompt\n" + "".join(f"Où est {n}?\n" for n in range(12))).encode("cp1252"))
    page = data_tab(tmp_path / "asked.csv")
    status = page.locator("#generate-status")
    unfold(page, "Write a dataset with a teacher")
    type_into(page, "Teacher", stand_in.address)
    button(page, "Show what would be sent").click()
    stand_in.faults = [(401, "No key")] * 12
    button(page, "Try a few rows").click()
    expect(status).to_contain_text("refuses the key")
    stand_in.faults.clear(), stand_in.requests.clear()
    button(page, "Try a few rows").click()
    expect(status).to_contain_text("OÙ EST")
    expect(status).to_contain_text("If that looks wrong, give “Encoding”")
    assert 0 < len(stand_in.requests) < 12
    button(page, "Write the dataset").click()
    expect(status).to_contain_text("wrote 12 rows")
    assert len(stand_in.requests) == 12


def test_a_row_is_edited_as_json(data_tab, tmp_path):
    page = data_tab(write_rows(tmp_path / "rows.jsonl", [exchange("One?", "1"), exchange("Two\r\n?", "2")]))
    unfold(page, "Review and edit rows")
    button(page, "Open the chosen dataset").click()
    button(page, "Edit row 1").click()
    unfold(page, "The whole row")
    text = page.get_by_label("Row as JSON")
    expect(text).to_have_value(json.dumps(exchange("Two\r\n?", "2"), indent=2))
    text.fill('{"messages": [')
    button(page, "Apply the edit").click()
    expect(page.get_by_text("is not valid JSON")).to_be_visible()
    expect(text).to_have_value('{"messages": [')
    text.fill(json.dumps(exchange("Three?", "3")))
    button(page, "Apply the edit").click()
    expect(page.locator("#review-table")).to_contain_text("Three?")
    button(page, "Edit row 0").click()
    expect(text).to_have_value(json.dumps(exchange("One?", "1"), indent=2))


@pytest.mark.thorough
def test_a_judge_gets_nothing_until_it_is_agreed(open_app, taught, stand_in, tmp_path, monkeypatch):
    monkeypatch.setattr("tabs.evaluate.tab.destination", lambda judge: "another machine")
    library.add_files("held", [write_rows(tmp_path / "held.jsonl", [exchange("Hello", "hi")])])
    stand_in.reply = lambda prompt: {"reason": "Both fail.", "better": "tie"}
    page = open_app("Evaluate")
    choose(page, "Held-out data", "held")
    unfold(page, "A judge, and benchmarks")
    page.get_by_role("textbox", name="Judge").fill(stand_in.address)
    page.get_by_label("Key").fill("made-up-key")
    button(page, "Evaluate").click()
    send = button(page, "Send to the judge and evaluate")
    expect(send).to_be_visible()
    assert not stand_in.requests
    send.click()
    expect(page.locator("#evaluation")).to_contain_text("Model-judged by stand-in")
    expect(send).to_be_hidden()
    assert [headers["Authorization"] for headers in stand_in.headers] == ["Bearer made-up-key"] * 2


@pytest.mark.thorough
def test_a_base_model_that_has_moved_is_named(open_app, taught, tmp_path):
    moved, gone = taught.config.model, str(tmp_path / "gone")
    for file in taught.path.rglob("*.json"):
        file.write_text(file.read_text().replace(moved, gone))
    library.add_files("held", [write_rows(tmp_path / "held.jsonl", [exchange("Hello", GREETING)])])
    page = open_app("Evaluate")
    choose(page, "Held-out data", "held")
    button(page, "Evaluate").click()
    expect(page.locator("#evaluate-status")).to_contain_text("“Base model” (under Advanced → Loading)")
    unfold(page, "Advanced")
    unfold(page, "Loading")
    page.locator("#evaluate").get_by_label("Base model").first.fill(moved)
    button(page, "Evaluate").click()
    expect(page.locator("#evaluation")).to_contain_text("Exact match")
    unfold(page, "Predict a whole file")
    choose(page, "Rows to answer", "held")
    unfold(page, "Prediction settings")
    unfold(page, "Loading", within="#predict")
    page.locator("#predict").get_by_label("Base model").fill(moved)
    button(page, "Predict and download").click()
    expect(page.locator("#predict-status")).to_contain_text("Predicted 1 row")


def test_runs_are_filtered_without_waiting_for_the_timer(open_app, tiny_model, monkeypatch):
    timer = Page.timer
    monkeypatch.setattr(Page, "timer", lambda page, seconds: timer(page, 3600))
    for name in ("First", "second"):
        Run.create(TrainConfig(model=tiny_model, data="pirate-chat"), name=name)
    page = open_app("Runs")
    table = page.locator("#runs-table")
    expect(table).to_contain_text("2 runs")
    for words, count in (("pirate FIRST", 1), ("absent", 0)):
        page.get_by_label("Filter").fill(words)
        expect(table).to_contain_text(f"{count} of 2 runs match")
