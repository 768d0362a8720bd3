"""From an agent's usual folder to rows that hold what the agent sends, in a made-up home."""

import shutil
import sys

import gradio as gr
import pytest
from playwright.sync_api import expect

from benchmarks.settings_tasks import SAMPLE
from tabs.components.page import Page
from tabs.data.capture import CapturePanel
from tabs.server.access import Access
from tests.browser import button, choose, type_into, unfold
from tests.inference.test_agents import STAND_IN
from workbench.errors import InputError


def test_the_logs_of_a_project_get_the_preamble_that_the_page_captures(open_app, tiny_model, tmp_path, monkeypatch):
    project = tmp_path / ".pi/agent/sessions/--srv-shop--"
    project.mkdir(parents=True)
    shutil.copy(SAMPLE / "session-00.jsonl", project)
    for name in ("CLAUDE_CONFIG_DIR", "PI_CODING_AGENT_DIR", "CODEX_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {"HOME": tmp_path, "PATH": tmp_path, "SYSTEM": "You mind the settings."}.items():
        monkeypatch.setenv(name, str(value))
    page = open_app("Data")
    type_into(page, "Model", tiny_model)
    page.get_by_role("tab", name="Agent logs").click()
    choose(page, "Agent and project", "pi: srv-shop")
    button(page, "Use these logs").click()
    expect(page.locator("#data-row")).to_contain_text("Set page_size to 40")
    expect(page.locator("#data-row")).not_to_contain_text("You mind the settings.")
    expect(page.locator("#data-findings")).to_contain_text("workbench agent capture pi")

    unfold(page, "Agent logs")
    button(page, "Capture its prompt and tools").click()
    expect(page.locator("#capture")).to_contain_text("is not installed")
    (tmp_path / "pi").write_text(f"#!{sys.executable}\n{STAND_IN}")
    (tmp_path / "pi").chmod(0o755)
    button(page, "Capture its prompt and tools").click()
    expect(page.locator("#capture")).to_contain_text("Characters of the system prompt22")
    expect(page.locator("#data-row")).to_contain_text("You mind the settings.")


def test_a_visitor_starts_no_agent():
    with gr.Blocks() as blocks:
        panel = CapturePanel(Page(blocks, Access(owner=False), {}))
    with pytest.raises(InputError, match="a shared app starts none"):
        next(panel._capture("pi", 0))
