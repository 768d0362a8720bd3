"""A new user's way through each mode, in Chromium, with the app as its own process and every cache empty.

The default model comes from the stand-in Hub, the tunnel is a stand-in too, and there is no network but loopback.
"""

import json
import os
import re
import socket
import subprocess
import sys
import zipfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from gradio import tunneling
from playwright.sync_api import expect

from tests.browser import button, choose, open_tab, press, unfold, wait_for_tab
from tests.page.audit import audit
from workbench.cli import main
from workbench.demo.limits import MODEL
from workbench.machine import default_model
from workbench.runs.store.folder import all_runs

HERE = Path(__file__).parent
APP = HERE.parents[1] / "app.py"


@pytest.fixture
def app(hub, tiny_model, tmp_path):
    """`with app(*flags) as printed:` runs `python app.py`, always on the same port, and yields what it printed."""
    for name in {default_model(), MODEL}:
        hub.add_model(name, tiny_model)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # Gradio downloads its tunnel's program only where it is missing.
    tunnel = tmp_path / "hf" / Path(tunneling.BINARY_PATH).relative_to(tunneling.HF_HOME)
    tunnel.parent.mkdir(parents=True)
    tunnel.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{HERE / "tunnel.py"}" "$@"\n')
    tunnel.chmod(0o755)
    for folder in ("home", "tmp"):
        (tmp_path / folder).mkdir()
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "XDG_", "GRADIO_"))}
    environment |= hub.environment | {
        "HOME": str(tmp_path / "home"),
        "HF_HOME": str(tmp_path / "hf"),
        "TMPDIR": str(tmp_path / "tmp"),
        "PYTHONPATH": str(HERE / "offline"),
        "NETWORK_LOG": str(tmp_path / "network"),
        "GRADIO_SHARE_SERVER_ADDRESS": hub.url.removeprefix("http://"),  # only handed to the stand-in tunnel
    }

    @contextmanager
    def running(*flags, script=APP, **variables):
        command = [sys.executable, "-X", "importtime", script, "--no-browser", "--port", str(port), *flags]
        with (tmp_path / "stderr").open("a") as errors:
            streams = {"stdout": subprocess.PIPE, "stderr": errors}
            process = subprocess.Popen(command, text=True, env=environment | variables, **streams)
        with process:
            try:
                printed = ""
                while "Ctrl-C" not in printed:
                    printed += (line := process.stdout.readline())
                    assert line, (tmp_path / "stderr").read_text()[-3000:]
                yield printed
            finally:
                process.terminate()

    yield running
    for run in all_runs():
        run.request_stop()
    assert set((tmp_path / "network").read_text().split()) == {"127.0.0.1"}
    # The option -X holds for the page's process alone, and lists every module that it ever imported.
    errors = (tmp_path / "stderr").read_text()
    imported = set(re.findall(r"^import time:.*\| +(\w+)", errors, re.MULTILINE))
    assert "gradio" in imported and not imported & {"torch", "mlx", "mlx_lm", "transformers", "peft"}
    assert "Traceback" not in errors


def address_in(printed):
    return re.search(r"is at (\S+)", printed)[1]


def log_in_by_share_link(page, printed):
    page.goto(re.search(r"Share link: (\S+)", printed)[1].replace("https:", "http:"))  # the stand-in has no TLS
    page.get_by_label("username").fill("workbench")
    page.get_by_label("password").fill(re.search(r"Password: (\S+)", printed)[1])
    button(page, "Login").click()


def set_steps(page, steps):
    expect(page.locator("#verdict")).to_contain_text("Fits")
    unfold(page, "Advanced")
    unfold(page, "Training")
    page.get_by_role("textbox", name="Steps Optimizer").fill(str(steps))


def chat(page):
    button(page, "Chat with it").click()
    wait_for_tab(page, "Chat")
    unfold(page, "Sampling")
    page.get_by_role("textbox", name="Max tokens").fill("8")
    page.get_by_role("textbox", name="Message").fill("Hello")
    press(page, "Send")
    expect(button(page, "Retry")).to_be_enabled()
    for side in ("#chat-tuned", "#chat-base"):
        expect(page.locator(side)).to_contain_text("token")


def downloaded_files(page, name):
    """Press a button, and return the files in the zip that arrives, without their folder."""
    with page.expect_download() as download:
        page.get_by_text(name, exact=True).click()
    with zipfile.ZipFile(download.value.path()) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def test_locally_from_a_sample_to_the_hub(app, browser_page, hub, subtests):
    page = browser_page
    state = page.locator("#run-state")

    def check(tab):
        with subtests.test(f"{tab} is accessible"):
            audit(page)

    with app() as printed:
        page.goto(address_in(printed))
        wait_for_tab(page)
        press(page, "Start with a sample")
        expect(page.locator("#data-row")).to_contain_text("Arr, matey!")
        expect(button(page, "Next: train on this")).to_be_enabled()
        check("Data")
        press(page, "Next: train on this")
        set_steps(page, 100_000)
        hub.cut("model.safetensors", 1000, "stall")
        button(page, "Start training").click()
        expect(state).to_contain_text(f"Downloading {default_model()}")
        hub.flowing.set()
        expect(state).to_contain_text(re.compile(r"Step[1-9]\d* of 100,000.*Tokens a second.*Peak memory.*Time left"))
        page.reload()
        expect(page.locator("#run-curves workbench-chart").first).to_contain_text(re.compile(r"validation \d"))

    [run] = all_runs()
    page.goto("about:blank")
    steps_before = run.status().step
    with app() as printed:
        page.goto(address_in(printed))
        expect(page.get_by_role("log")).to_contain_text("Training 100,000 steps")
        button(page, "Stop and save").click()
        expect(button(page, "Resume")).to_be_visible()
        stopped = run.status()
        assert stopped.state == "stopped" and stopped.step > steps_before
        check("Train")
        chat(page)
        check("Chat")

        button(page, "Next: measure it").click()
        wait_for_tab(page, "Evaluate")
        check("Evaluate")
        button(page, "Next: publish it").click()
        wait_for_tab(page, "Publish")
        page.get_by_label("Repository").fill("pirate")
        press(page, "Push to the Hub")
        expect(page.locator("#publish-status")).to_contain_text("Published privately")
        expect(page.locator("#publish-report")).to_contain_text("PEFT: verified")
        check("Publish")
        open_tab(page, "Runs")
        expect(page.locator("#runs-curves")).to_contain_text("Loss")
        check("Runs")

    repo = hub.repos["ada/pirate"]
    assert repo.private and "README.md" in repo.files
    assert repo.files["adapter_model.safetensors"] == (run.result() / "adapter_model.safetensors").read_bytes()


def test_by_share_link_from_an_upload_to_a_download(app, browser_page, tmp_path):
    page = browser_page
    state = page.locator("#run-state")
    rows = [{"question": f"Word {number}?", "answer": "quokka"} for number in range(30)]
    (tmp_path / "mine.jsonl").write_text("\n".join(map(json.dumps, rows)))

    with app("--share") as printed:
        log_in_by_share_link(page, printed)
        wait_for_tab(page)
        page.locator("#new-source input[type=file]").set_input_files(tmp_path / "mine.jsonl")
        button(page, "Next: train on this").click()
        set_steps(page, 2)
        button(page, "Start training").click()
        expect(state).to_contain_text("Finished after 2 steps")
        [run] = all_runs()
        choose(page, "Wait for", run.name)
        page.get_by_label("More steps").fill("1")
        button(page, "Train further").click()
        expect(state).to_contain_text("Finished after 3 steps")
        chat(page)
        open_tab(page, "Publish")
        button(page, "Export and verify").click()
        files = downloaded_files(page, "Download as a zip file")
        assert str(tmp_path.parent) not in page.locator("#publish").inner_text()

    assert [line["step"] for line in run.metrics()] == [1, 2, 3]
    assert files["adapter_model.safetensors"] == (run.result() / "adapter_model.safetensors").read_bytes()
    assert json.loads(files["adapter_config.json"])["base_model_name_or_path"] == default_model()
    assert [name for name, content in files.items() if str(tmp_path.parent).encode() in content] == []


def test_as_a_space_from_a_sample_to_a_download(app, browser_page, tmp_path):
    page = browser_page
    assert main(["space", "--out", str(tmp_path / "space")]) == 0
    with app(script=tmp_path / "space" / "app.py", SPACE_ID="ada/demo", GRADIO_SERVER_NAME="127.0.0.1") as printed:
        page.goto(address_in(printed))
        page.get_by_label("short-answers").check()
        page.get_by_role("spinbutton").fill("2")
        button(page, "Start training").click()
        expect(page.locator("#train-status progress, #run-state .facts").first).to_be_visible()
        page.reload()  # which keeps the visit
        files = downloaded_files(page, "Download the adapter")
        page.get_by_label("Message").fill("Hello")
        button(page, "Send").click()
        expect(page.locator("#chat-base")).to_contain_text("token")
    assert json.loads(files["export.json"])["checks"][0]["verified"]


def test_the_demo_opens_by_share_link(app, browser_page):
    with app("--demo", "--share") as printed:
        log_in_by_share_link(browser_page, printed)
        browser_page.get_by_label("pirate-chat").check()
        expect(browser_page.locator("#data-row")).to_contain_text("Arr, matey!")
