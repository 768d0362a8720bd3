import re
import socket

import openai
import pytest
from playwright.sync_api import expect

from tabs.chat.serving import ServerPanel
from tabs.server.access import Access
from tests.browser import button, choose, unfold
from tests.taught import GREETING
from workbench.errors import InputError
from workbench.inference.server.background import page_server


def test_the_page_starts_and_stops_the_server(taught, open_app, request):
    request.addfinalizer(page_server.stop)
    page = open_app("Chat")
    unfold(page, "Serve to a coding agent")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        page.get_by_label("Port", exact=True).fill(str(taken.getsockname()[1]))
        button(page, "Start the server").click()
        expect(page.locator("#serving")).to_contain_text("can't listen there")
    page.get_by_label("Port", exact=True).fill("0")
    button(page, "Start the server").click()
    line = page.locator("#serving .command")
    expect(line).to_contain_text("--model workbench/tuned")
    expect(page.locator("#serving")).to_contain_text("without asking")
    choose(page, "Agent", "Codex")
    expect(line).to_contain_text("model_provider")

    client = openai.OpenAI(
        base_url=re.search(r"http://[\d.:]+/v1", line.inner_text())[0], api_key="none", max_retries=0
    )
    assert client.responses.create(model="tuned", input="Hello").output_text == GREETING
    button(page, "Stop the server").click()
    expect(line).to_have_count(0)
    with pytest.raises(openai.APIConnectionError):
        client.models.list()


def test_visitors_start_and_stop_nothing():
    panel = ServerPanel.__new__(ServerPanel)
    panel._page = type("Page", (), {"access": Access(owner=False)})
    for handler in (lambda: next(panel._start_server({})), lambda: panel._stop_server("pi")):
        with pytest.raises(InputError, match="a shared app starts and stops none"):
            handler()
