"""The whole app as its own process, with real workers, an empty home folder and no network."""

import os
import re
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.browser import button, open_tab, press, type_into, unfold, wait_for_tab
from tests.page.audit import audit
from workbench.runs.store.folder import all_runs

APP = Path(__file__).parents[2] / "app.py"


@pytest.fixture
def app(hub, tmp_path):
    """`with app() as address:` runs `python app.py`, always on the same port, and then kills it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (tmp_path / "home").mkdir()
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "XDG_", "GRADIO_"))}
    offline = {"PYTHONPATH": str(Path(__file__).parent / "offline"), "NETWORK_LOG": str(tmp_path / "network")}
    environment = inherited | hub.environment | offline | {"HOME": str(tmp_path / "home")}

    @contextmanager
    def running():
        command = [sys.executable, "-X", "importtime", APP, "--no-browser", "--port", str(port)]
        with (tmp_path / "stderr").open("a") as errors:
            process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True, env=environment)
        with process:
            try:
                yield re.search(r"http://\S+", process.stdout.readline())[0]
            finally:
                process.kill()

    yield running
    for run in all_runs():
        run.request_stop()


def test_from_a_sample_to_the_hub(app, browser_page, tiny_model, hub, tmp_path, subtests):
    page = browser_page
    state = page.locator("#run-state")

    def check(tab):
        with subtests.test(f"{tab} is accessible"):
            audit(page)

    with app() as address:
        page.goto(address)
        wait_for_tab(page)
        type_into(page, "Model", tiny_model)
        press(page, "Start with a sample")
        expect(page.locator("#data-row")).to_contain_text("Arr, matey!")
        expect(button(page, "Next: train on this")).to_be_enabled()
        check("Data")
        press(page, "Next: train on this")
        expect(page.locator("#verdict")).to_contain_text("Fits")
        unfold(page, "Advanced")
        unfold(page, "Training")
        page.get_by_role("textbox", name="Steps Optimizer").fill("100000")
        button(page, "Start training").click()
        expect(state).to_contain_text(re.compile(r"Step[1-9]\d* of 100,000.*Tokens a second.*Peak memory.*Time left"))
        page.reload()
        expect(page.locator("#run-curves workbench-chart").first).to_contain_text(re.compile(r"validation \d"))

    [run] = all_runs()
    page.goto("about:blank")
    steps_before = run.status().step
    with app() as address:
        page.goto(address)
        expect(page.get_by_role("log")).to_contain_text("Training 100,000 steps")
        button(page, "Stop and save").click()
        expect(button(page, "Resume")).to_be_visible()
        stopped = run.status()
        assert stopped.state == "stopped" and stopped.step > steps_before
        check("Train")

        button(page, "Chat with it").click()
        wait_for_tab(page, "Chat")
        unfold(page, "Sampling")
        page.get_by_role("textbox", name="Max tokens").fill("8")
        page.get_by_role("textbox", name="Message").fill("Hello")
        press(page, "Send")
        expect(button(page, "Retry")).to_be_enabled()
        for side in ("#chat-tuned", "#chat-base"):
            expect(page.locator(side)).to_contain_text("token")
        check("Chat")
        assert not hub.requests

        button(page, "Next: measure it").click()
        wait_for_tab(page, "Evaluate")
        check("Evaluate")
        button(page, "Next: publish it").click()
        wait_for_tab(page, "Publish")
        page.get_by_label("Repository").fill("pirate")
        press(page, "Push to the Hub")
        expect(page.locator("#publish-status")).to_contain_text("Published privately")
        check("Publish")
        open_tab(page, "Runs")
        expect(page.locator("#runs-curves")).to_contain_text("Loss")
        check("Runs")

    repo = hub.repos["ada/pirate"]
    assert repo.private and "README.md" in repo.files
    assert repo.files["adapter_model.safetensors"] == (run.result() / "adapter_model.safetensors").read_bytes()
    assert set((tmp_path / "network").read_text().split()) == {"127.0.0.1"}

    # The option -X holds for the page's process alone, and lists every module that it ever imported.
    errors = (tmp_path / "stderr").read_text()
    imported = set(re.findall(r"^import time:.*\| +(\w+)", errors, re.MULTILINE))
    assert "gradio" in imported and not imported & {"torch", "mlx", "mlx_lm", "transformers", "peft"}
    assert "Traceback" not in errors
