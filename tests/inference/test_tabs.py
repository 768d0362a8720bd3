import os

import pytest
from playwright.sync_api import expect

from tabs.server.access import Access
from tests.browser import button, choose, open_tab, type_into, unfold
from tests.page.audit import audit
from tests.processes import running
from tests.runs.helpers import wait_until
from tests.taught import GREETING, IMAGE_QUESTION, IMAGES, MARKUP, ROWS, write_rows
from workbench.config.source import SourceConfig
from workbench.data.sources import read_rows
from workbench.inference.host import chat_host
from workbench.runs.queue.device_lock import holding_device


@pytest.fixture(autouse=True)
def no_model_is_left():
    yield
    chat_host.unload()


def say(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    button(page, "Send").click()


def clear(page):
    button(page, "Clear").click()
    expect(page.locator("#chat-tuned")).to_have_count(0)


def workers():
    return {process for process in running("workbench.subprocesses") if process.info["ppid"] == os.getpid()}


def chat_about_images(page):
    page.get_by_label("Tool definitions (JSON)").fill("")
    choose(page, "Run", "sighted")
    expect(page.get_by_label("Checkpoint", exact=True)).to_have_value("Result")
    attached, chooser = page.locator("#attached img"), page.locator("#chat input[type=file]")
    chooser.set_input_files({"name": "cut.png", "mimeType": "image/png", "buffer": IMAGES["city"][:200]})
    expect(page.get_by_text("cut.png is broken")).to_be_visible()
    chooser.set_input_files({"name": "good.png", "mimeType": "image/png", "buffer": IMAGES["good"]})
    button(page, "Remove images").click()
    expect(attached).to_have_count(0)

    chooser.set_input_files({"name": "<b>.png", "mimeType": "image/png", "buffer": IMAGES["city"]})
    expect(attached).to_have_count(1)
    say(page, IMAGE_QUESTION)
    expect(page.locator("#chat-tuned .words")).to_have_text("city")
    expect(page.locator("#transcript img")).to_have_js_property("naturalWidth", 30)
    expect(attached).to_have_count(0)


def test_chat_in_the_browser(taught, sighted, open_app):
    (taught.path / "config.json").touch()  # the newest run is chosen at first
    of_other_tests = workers()  # such as the row viewers of their Data tabs
    page = open_app("Chat", access=Access(paths=False))
    tuned, base = page.locator("#chat-tuned"), page.locator("#chat-base")
    expect(page.get_by_label("Run", exact=True)).to_have_value("taught")
    unfold(page, "Sampling")
    page.get_by_label("Max tokens").fill("8000")
    page.get_by_label("Frequency penalty").fill("-1")  # the base model falls into a loop, so there is time to stop it
    say(page, "Hello")
    expect(tuned).to_contain_text(GREETING)
    expect(base).to_contain_text("a second")  # it babbles on, and is shown while it does
    button(page, "Stop").click()
    expect(base).to_contain_text("stopped")

    page.get_by_label("Frequency penalty").fill("")
    page.get_by_label("Max tokens").fill("5")
    button(page, "Retry").click()
    expect(tuned).to_contain_text("cut off")
    expect(page.locator("#transcript .said")).to_have_count(3)
    button(page, "👍 Good reply").click()
    expect(page.get_by_text("this reply was cut off")).to_be_visible()
    button(page, "👎 Bad reply").click()
    expect(button(page, "👍 Good reply")).to_be_disabled()
    page.get_by_label("Max tokens").fill("100")
    page.get_by_label("The base model answers too").uncheck()

    clear(page)
    say(page, "Image")
    expect(tuned).to_contain_text(MARKUP)
    expect(page.locator("#transcript img")).to_have_count(0)

    clear(page)
    say(page, "3+4?")
    expect(tuned).to_contain_text("It is 7")
    expect(tuned.get_by_text("Add.")).to_be_hidden()
    button(page, "👍 Good reply").click()
    expect(button(page, "👎 Bad reply")).to_be_disabled()
    bad, good = (row.content for row in read_rows("ratings", SourceConfig()))
    assert (bad["label"], good["label"], good["prompt"]) == (False, True, [{"role": "user", "content": "3+4?"}])
    assert good["completion"][0]["reasoning_content"] == "Add."
    unfold(page, "Correct the last reply")
    tuned.get_by_text("Reasoning").click()
    expect(tuned.get_by_text("Add.")).to_be_visible()
    page.get_by_label("Corrected reply").fill("Seven.")
    button(page, "Save the correction").click()
    expect(tuned).to_contain_text("Seven.")
    assert [row.content["messages"][-1]["content"] for row in read_rows("corrections", SourceConfig())] == ["Seven."]

    clear(page)
    button(page, "Take prompt and tools from the run's data").click()
    expect(page.get_by_label("Message", exact=True)).to_have_value("Weather?")
    button(page, "Send").click()
    expect(tuned).to_contain_text("<tool_call>")
    page.get_by_label("Tool result").fill("rain")
    button(page, "Give the result").click()
    expect(tuned).to_contain_text("It rains.")

    clear(page)
    choose(page, "Checkpoint", "Step 5")
    say(page, "Hello")
    expect(tuned).to_contain_text("taught@5")
    clear(page)

    chat_about_images(page)
    assert workers() - of_other_tests
    with holding_device():
        wait_until(lambda: not workers() - of_other_tests, seconds=60)
        say(page, "Still there?")
        expect(page.get_by_text("needs the device")).to_be_visible()
        expect(page.get_by_label("Message", exact=True)).to_have_value("Still there?")
    # Gradio's own message nests one button in another.
    page.locator(".toast-close").evaluate_all("buttons => buttons.forEach(button => button.click())")
    expect(page.locator(".toast-header")).to_have_count(0)
    audit(page)


def test_evaluation_in_the_browser(taught, open_app, tmp_path):
    page = open_app("Evaluate", "Chat", access=Access(paths=False))
    expect(page.get_by_label("Run", exact=True).first).to_have_value("taught")
    data = write_rows(tmp_path / "held.jsonl", ROWS)
    type_into(page, "Held-out data", data)
    button(page, "Evaluate").click()
    expect(page.locator("#evaluate-status")).to_contain_text("opens no path")

    page.locator("#evaluate input[type=file]").set_input_files(data)
    expect(page.get_by_label("Held-out data", exact=True)).not_to_have_value(str(data))
    button(page, "Evaluate").click()
    expect(page.locator("#evaluation")).to_contain_text("5 of the 5 rows are in the training data")
    page.reload()
    expect(page.get_by_role("row", name="Exact match")).to_contain_text("0.0%100.0%+100.0 points")
    button(page, "Show more").click()
    expect(page.locator("#evaluation-cases .tuned")).to_have_count(6)
    expect(page.locator("#evaluation-cases")).to_contain_text(MARKUP)
    audit(page)
    page.get_by_label("Most worsened").check()
    expect(page.locator("#evaluation-cases")).to_contain_text("no such case")

    open_tab(page, "Chat")
    type_into(page, "Run", taught.result())
    say(page, "Hello")
    expect(page.get_by_text("opens no path")).to_be_visible()
