"""Generating, reviewing, judging and predicting, by clicks."""

import pytest
from playwright.sync_api import expect

from tabs.server.access import Access
from tests.browser import button, choose, type_into, unfold
from tests.taught import GREETING, exchange, write_rows
from workbench.config.evaluation import EvalConfig
from workbench.config.teacher import GenerateConfig
from workbench.data.sources import library
from workbench.errors import InputError


def test_from_a_document_to_a_reviewed_dataset(open_app, stand_in, tiny_model, monkeypatch, tmp_path):
    monkeypatch.setattr("tabs.launcher.default_model", lambda: str(tiny_model))
    (tmp_path / "kettle.md").write_text("# Kettle\nThe kettle holds two <b>litres</b>. The lid of it is green.")
    facts = {"litres": ("How much?", "two <b>litres</b>"), "green": ("Which colour?", "green")}

    def quiz(prompt):
        question, answer = next((fact for word, fact in facts.items() if word in prompt.splitlines()[-1]), ("?", "?"))
        return {"question": question, "answer": answer}

    stand_in.reply = quiz
    page = open_app("Data")
    page.locator("#new-source input[type=file]").set_input_files(tmp_path / "kettle.md")
    expect(page.locator("#data-summary")).to_contain_text("Rows")
    unfold(page, "Write a dataset with a teacher")
    type_into(page, "Teacher", "https://teacher.invalid/v1")
    button(page, "Show what would be sent").click()
    expect(page.locator("#generate")).to_contain_text("Your data is sent to teacher.invalid")
    type_into(page, "Teacher", stand_in.address)
    expect(button(page, "Write the dataset")).to_be_hidden()  # it belonged to the other address
    page.locator("#generate").get_by_label("Key").fill("made-up-key")
    button(page, "Show what would be sent").click()
    expect(button(page, "Write the dataset")).to_be_visible()
    assert not stand_in.requests
    button(page, "Write the dataset").click()
    expect(page.locator("#generate-status")).to_contain_text("Kept as kettle-questions")
    assert stand_in.headers[0]["Authorization"] == "Bearer made-up-key"

    unfold(page, "Review and edit rows")
    button(page, "Open the chosen dataset").click()
    table = page.locator("#review-table")
    expect(table).to_contain_text("two <b>litres</b>")
    page.get_by_label("Search", exact=True).fill("colour")
    expect(table).to_contain_text("Rows 1 to 1 of 1")
    button(page, "Edit row 1").click()
    expect(page.locator("#review-editor")).to_contain_text("The lid of it is green.")
    page.get_by_label("Last reply").fill("dark green")
    button(page, "Apply the edit").click()
    expect(table).to_contain_text("1 edited")
    button(page, "Drop all listed rows").click()
    expect(table).to_contain_text("1 dropped")
    button(page, "Undo").click()
    expect(table).to_contain_text("dark green")
    button(page, "Save as a new version").click()
    expect(table).to_be_hidden()  # the new version is chosen now
    assert "dark green" in (library.find("kettle-questions-v2").path / "train.jsonl").read_text()


def test_a_judge_elsewhere_is_announced_and_predictions_are_downloaded(open_app, taught, stand_in, tmp_path):
    rows = [exchange("Hello", "hi"), exchange("Some JSON", "json")] * 2
    library.add_files("labelled", [write_rows(tmp_path / "labelled.jsonl", rows)])
    stand_in.reply = lambda prompt: {"reason": "Both <i>fail</i>.", "better": "tie"}
    page = open_app("Evaluate")
    choose(page, "Held-out data", "labelled")
    unfold(page, "A judge, and benchmarks")
    judge = page.get_by_role("textbox", name="Judge")
    judge.fill("https://judge.invalid/v1")
    button(page, "Evaluate").click()
    expect(page.locator("#evaluate .prose.estimate")).to_contain_text("8 requests")
    expect(button(page, "Send to the judge and evaluate")).to_be_visible()
    judge.fill(stand_in.address)
    button(page, "Evaluate").click()
    for text in ("Confusion matrix", "Majority baseline", "Model-judged by stand-in"):
        expect(page.locator("#evaluation")).to_contain_text(text)
    choose_worsened = page.get_by_label("Most worsened")
    choose_worsened.check()
    expect(page.locator("#evaluation-cases")).to_contain_text("Both <i>fail</i>.")

    unfold(page, "Predict a whole file")
    choose(page, "Rows to answer", "labelled")
    with page.expect_download(timeout=180_000) as download:
        button(page, "Predict and download").click()
    assert download.value.path().read_text(encoding="utf-8-sig").count(GREETING) == 2


@pytest.mark.parametrize(
    "config",
    [
        GenerateConfig(data="robot-manual", teacher="http://teacher.invalid/v1"),
        EvalConfig(judge="http://teacher.invalid/v1"),
        EvalConfig(benchmark="task.yaml"),
    ],
)
def test_visitors_give_no_address_and_no_task_file(config):
    Access().settings(config)
    with pytest.raises(InputError, match="a shared app"):
        Access(paths=True, code=False, hub_login=True, owner=False).settings(config)
