"""The form and the live view in a browser. The runs are folders written here; test_app.py has real ones."""

import json
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.browser import button, choose, type_into, unfold
from workbench.config.train import TrainConfig
from workbench.runs.store.folder import Run, all_runs

HOSTILE = '<img src="x" onerror="throw 1"> ${throw 2} {{value}}'


@pytest.fixture
def large_model(tmp_path, monkeypatch):
    """The config of a model with 7 billion parameters, as the page's default. The form needs no weights."""
    sizes = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 151936}
    heads = {"num_attention_heads": 28, "num_key_value_heads": 4}
    (tmp_path / "large").mkdir()
    (tmp_path / "large/config.json").write_text(json.dumps({"model_type": "qwen2", **sizes, **heads}))
    monkeypatch.setattr("tabs.launcher.default_model", lambda: str(tmp_path / "large"))
    return str(tmp_path / "large")


def test_the_form_names_its_blocker_and_shows_what_it_would_run(open_app, large_model, tmp_path):
    page = open_app("Train")
    verdict, start = page.locator("#verdict"), button(page, "Start training")
    expect(verdict).to_contain_text("of memory")
    unfold(page, "Command and config file")
    command = page.locator("#command")
    expect(command).to_have_text(f"workbench train --model {large_model} --data pirate-chat --steps 30 --lr 0.0005")

    type_into(page, "Model", "/nowhere/<b>x</b>")
    expect(verdict).to_contain_text("/nowhere/<b>x</b>: is neither a model's folder nor a Hub id")
    expect(start).to_be_disabled()
    type_into(page, "Model", large_model)

    (tmp_path / "empty.jsonl").touch()
    (tmp_path / "broken.jsonl").write_text('{"text": "Fine."}\n{"text": oops}\n{"text": "Fine too."}\n')
    data = page.get_by_role("combobox", name="Data", exact=True)
    for name, blocker in (("missing", "missing.jsonl: "), ("empty", "empty.jsonl: is empty"), ("broken", "line 2")):
        data.press("Backspace")
        type_into(page, "Data", tmp_path / f"{name}.jsonl")
        expect(verdict).to_contain_text(blocker)
        expect(start).to_be_disabled()
    data.press("Backspace")
    choose(page, "Data", "pirate-chat")
    data.blur()

    unfold(page, "Advanced")
    unfold(page, "Method")
    page.get_by_role("textbox", name="Rank The").fill("many")
    expect(verdict).to_contain_text("“Rank” (under Method): 'many' is not allowed")
    page.get_by_role("textbox", name="Rank The").fill("4")
    expect(start).to_be_enabled()
    taken = Run.create(TrainConfig(model="m", data=("d",)), name="taken")
    page.get_by_role("textbox", name="Run name").fill("taken")
    start.click()
    expect(page.locator(".toast-message-text")).to_contain_text("taken: is the name of another run")
    assert [run.config.model for run in all_runs()] == ["m"] and taken.status().state == "new"

    grpo = page.get_by_text("GRPO", exact=True)
    expect(grpo).to_be_hidden()
    choose(page, "Preset", "Rewards: answers")
    expect(grpo).to_be_visible()
    expect(page.get_by_text("DPO", exact=True)).to_be_hidden()
    with page.expect_download() as download:
        button(page, "Save config").click()
    saved = TrainConfig.load(download.value.path())
    assert (saved.objective, saved.rank, saved.steps, saved.reward) == ("grpo", 4, None, ("final_number",))

    TrainConfig(model=large_model, data=("lighthouse-log",), memory_limit=14).save(tmp_path / "config.json")
    page.locator("input[type=file]").set_input_files(tmp_path / "config.json")
    expect(verdict).to_contain_text(re.compile("Does not fit.* of 14.0 GiB"))
    expect(grpo).to_be_hidden()
    page.locator(".fix").filter(has_text="Hold the model in 8 bits").click()
    expect(verdict).to_contain_text("Fits")

    page.wait_for_function("() => JSON.parse(localStorage.train).bits")
    page.reload()
    unfold(page, "Command and config file")
    expect(command).to_contain_text("--data lighthouse-log")
    expect(command).to_contain_text("--bits")
    unfold(page, "Advanced")
    button(page, "Reset all but the model and the data").click()
    expect(command).to_have_text(f"workbench train --model {large_model} --data lighthouse-log --steps 30 --lr 0.0005")


def test_each_blocker_offers_its_fix_and_no_verdict_outlasts_its_settings(open_app, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("tabs.launcher.default_model", lambda: str(tiny_model))
    pairs = tmp_path / "pairs.jsonl"
    pairs.write_text('{"prompt": "Why?", "chosen": "Because.", "rejected": "No."}\n' * 9)
    page = open_app("Train")
    verdict, start = page.locator("#verdict"), button(page, "Start training")
    unfold(page, "Advanced")
    for section in ("Training", "Speed and memory"):
        unfold(page, section)
    steps, rate, limit = (
        page.get_by_role("textbox", name=name) for name in ("Steps Opti", "Learning rate Peak", "Memory limit Most")
    )

    button(page, "Dry run").click()
    measured = page.get_by_text("Dry run. Fits")
    expect(measured).to_be_visible()
    steps.fill("50")
    expect(measured).to_be_hidden()
    expect(rate).to_have_value("0.0005")
    choose(page, "Preset", "Preferences")
    expect(rate).to_have_value("")
    expect(verdict).to_contain_text("where a preference pair is needed")
    button(page, "Set “Objective” to sft").click()

    expect(page.get_by_text("Fits: about")).to_be_visible()
    page.get_by_role("combobox", name="Data", exact=True).press("Backspace")
    type_into(page, "Data", pairs)
    expect(verdict).to_contain_text("pairs.jsonl, line 1: it is a preference pair")
    page.wait_for_function("() => localStorage.train.includes('pairs.jsonl')")
    page.reload()
    expect(button(page, "Set “Objective” to dpo")).to_be_visible()
    expect(start).to_be_disabled()
    button(page, "Set “Objective” to dpo").click()
    expect(page.get_by_text("Fits: about")).to_be_visible()
    expect(start).to_be_enabled()

    unfold(page, "Advanced")
    unfold(page, "Speed and memory")
    limit.fill("0.1")
    expect(verdict).to_contain_text("“Memory limit” (under Speed and memory)")
    assert "smaller model" not in verdict.inner_text()
    page.get_by_role("button", name="Set “Memory limit” to").click()
    expect(page.get_by_text("Fits: about")).to_be_visible()


def test_the_live_view_keeps_its_zoom_and_its_place_in_the_log(open_app):
    run = Run.create(TrainConfig(model="m", data=("d",), objective="grpo", reward=("json",)))

    def advance(steps):
        for step in steps:
            metrics = {"loss": 0, "reward": step / 100, "kl": 0.1, "equal_groups": 0.5, "completion_length": 9}
            run.metrics_journal.append({"step": step, "tokens": 600, "seconds": 2, "peak_memory": 2**31, **metrics})
            with run.log_path.open("a") as log:
                print(f"line {step}.", HOSTILE, file=log)
        run.update_status(state="running", phase="train", step=step, steps=100, seconds_left=600, metrics=metrics)

    with run.lock():
        advance(range(1, 51))
        run.save_rollouts([{"step": 50, "prompt": "Count.", "reply": HOSTILE, "reward": 1}])
        page = open_app("Train")
        state, log, chart = page.locator("#run-state"), page.get_by_role("log"), page.locator("workbench-chart").first
        for text in ("50 of 100", "300", "2.0 GiB", "10 min"):
            expect(state).to_contain_text(text)
        expect(page.locator("#run-replies")).to_contain_text(HOSTILE)
        expect(page.locator("#run-curves b")).to_contain_text(["Reward", "Reply length", "KL", "equal rewards"])
        assert page.locator("#train img").count() == 0

        box = chart.bounding_box()
        page.mouse.move(box["x"] + 150, box["y"] + 100)
        page.mouse.down()
        page.mouse.move(box["x"] + 300, box["y"] + 100)
        page.mouse.up()
        zoomed = chart.locator("text").all_text_contents()
        assert "50" not in zoomed
        log.evaluate("log => new Promise(done => { log.addEventListener('scroll', done); log.scrollTop = 40 })")

        advance(range(51, 81))
        expect(state).to_contain_text("80 of 100")
        expect(page.locator("workbench-log")).to_have_attribute("data-text", run.log_tail())
        assert chart.locator("text").all_text_contents() == zoomed
        assert log.evaluate("log => log.scrollTop") == 40
        button(page, "Show all").click()
        expect(chart.locator("svg").first).to_contain_text("80")
        chart.locator("svg").first.press("ArrowLeft")
        expect(chart).to_contain_text("step 78training 0.78")
        log.evaluate("log => log.scrollTop = log.scrollHeight")
        expect(log).to_contain_text("line 80.")

    expect(state).to_contain_text("killed")
    expect(button(page, "Resume")).to_be_visible()


def test_the_form_says_which_speed_and_exports_a_model_will_get(open_app, large_model, tmp_path):
    page = open_app("Train")
    verdict, file = page.locator("#verdict"), Path(large_model, "config.json")
    expect(verdict).to_contain_text("on the tuned fast path")
    expect(verdict).to_contain_text("peft, mlx, merged, gguf")
    for name, changes, words in (
        ("mamba", {"model_type": "mamba", "state_size": 16}, "one example at a time"),
        ("bert", {"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "is not a causal language model"),
    ):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(json.loads(file.read_text()) | changes))
        type_into(page, "Model", tmp_path / name)
        expect(verdict).to_contain_text(words)
    expect(button(page, "Start training")).to_be_disabled()
