"""Where the app listens, and who may reach it."""

import socket

import gradio as gr
import httpx
import pytest

from tabs import launcher
from tabs.server.access import Access
from tests.modes.helpers import app, connect, web
from workbench.errors import InputError


@pytest.fixture(autouse=True)
def built(monkeypatch):
    """A small page in place of the tabs. Holds the access that it was built with."""
    seen = []

    def build(access):
        seen.append(access)
        with gr.Blocks(analytics_enabled=False) as blocks:
            gr.Button().click(lambda: "pressed", outputs=gr.Textbox(), api_name="press")
        return blocks

    monkeypatch.setattr(launcher, "build", build)
    return seen


def test_a_local_app_answers_only_its_own_page(built):
    with app(GRADIO_SERVER_NAME="127.0.0.2") as (blocks, printed):
        address = blocks.local_url

        def status(**headers):
            return web.get(address + "config", headers=headers).status_code

        assert address.startswith("http://127.0.0.1:") and "Password" not in printed and built == [Access()]
        assert status() == status(origin=address.rstrip("/")) == status(host="localhost:1") == 200
        assert status(host="site.example") == status(host="127.0.0.1.site.example") == status(host="[") == 403
        assert status(origin="https://site.example") == status(origin="null") == 403
        assert status(origin="http://127.0.0.1:1") == 403
        policy = web.get(address).headers["content-security-policy"]
        assert "default-src 'self'" in policy and "frame-ancestors 'self'" in policy

        with connect(address) as client:
            assert client.predict(api_name="/press") == "pressed"
            with pytest.raises(httpx.HTTPStatusError, match="403"):
                client.submit(api_name="/press", headers={"origin": "https://site.example"}).result()


@pytest.mark.parametrize(("flags", "variable"), [(["--host", "0.0.0.0"], ""), ([], "True")])
def test_the_other_ways_of_sharing_get_a_password_and_the_limits(built, monkeypatch, flags, variable):
    passwords = []
    monkeypatch.setattr(launcher, "launch", lambda blocks, host, port, share, password, *_: passwords.append(password))
    with app(*flags, "--allow-code", GRADIO_SHARE=variable, WORKBENCH_PASSWORD="chosen") as (_, printed):
        assert built == [Access(paths=False, code=True, hub_login=False, owner=False)]
        assert passwords == ["chosen"] and "chosen" not in printed


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")  # the server that finds no port
def test_bad_flags_get_one_message():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, message in [
            (["--port", str(taken.getsockname()[1])], "Choose another --port"),
            (["--port", "0"], "is not a port"),
            (["--demo", "--allow-paths"], "can't be lifted"),
            (["--demo-model", "owner/name"], "Add --demo"),
            (["--demo", "--demo-model", "/no/such/folder"], "neither a model's folder"),
        ]:
            with pytest.raises(InputError, match=message), app(*flags):
                pass
