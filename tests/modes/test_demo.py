"""The demo, started from the folder that `workbench space` writes, as a Space would start it."""

import gzip
import io
import json
import os
import re
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from gradio_client import handle_file
from gradio_client.exceptions import AppError
from safetensors.numpy import load

from tests.modes.helpers import DemoVisitor, connect, web
from workbench.cli import main


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("server")


@pytest.fixture(scope="module")
def address(tiny_model, scratch):
    assert main(["space", "--out", str(scratch / "space"), "--model", str(tiny_model)]) == 0
    (scratch / "tmp").mkdir()
    variables = {"SPACE_ID": "owner/demo", "GRADIO_SERVER_NAME": "127.0.0.1", "HF_TOKEN": "owners-token"}
    environment = os.environ | variables | {"TMPDIR": str(scratch / "tmp"), "WORKBENCH_HOME": str(scratch / "home")}
    with subprocess.Popen(
        [sys.executable, "app.py"], cwd=scratch / "space", env=environment, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            yield next(found[0] for line in server.stdout if (found := re.search(r"http://127\S+", line)))
        finally:
            server.terminate()
    assert not list(scratch.glob("tmp/workbench-*")) and not (scratch / "home").exists()


@pytest.fixture
def visitor(address):
    with connect(address) as client:
        yield DemoVisitor(client)


def upload(visitor, path, content):
    path.write_bytes(content)
    return visitor.do("upload", handle_file(path))


def test_a_visitor_trains_on_an_upload_chats_and_downloads(visitor, address, scratch, tiny_model, tmp_path):
    rows = "".join(json.dumps({"question": f"Word {n}?", "answer": "<b>quokka</b>"}) + "\n" for n in range(30))
    pages = [upload(visitor, tmp_path / "mine.jsonl", rows.encode() + b"{broken\n")]
    assert "quokka" in pages[-1] and "<b>quokka" not in pages[-1] and "mine.jsonl, line 31" in pages[-1]
    pages.append(visitor.do("train", 5))
    assert "Finished after 5 steps" in pages[-1] and "note error" not in pages[-1]
    pages.append(visitor.do("ask", "Word 3?"))
    assert "chat-tuned" in pages[-1] and "chat-base" in pages[-1]

    with zipfile.ZipFile(io.BytesIO(web.get(visitor.download_address()).content)) as packed:
        files = {name.removeprefix("adapter/"): packed.read(name) for name in packed.namelist()}
    assert any(array.any() for name, array in load(files["adapter_model.safetensors"]).items() if "lora_B" in name)
    assert json.loads(files["export.json"])["checks"][0]["verified"]
    # Gradio names the download by its place, which is a random folder.
    texts = [re.sub(r"[^']*/adapter\.zip", "", page).encode() for page in pages] + list(files.values())
    assert not [text for text in texts if str(scratch).encode() in text or str(tiny_model.parent).encode() in text]

    with connect(address) as client:
        stranger = DemoVisitor(client)
        assert not re.search("quokka|Finished|Word 3|adapter.zip", stranger.do("sample", "pirate-chat"))
        with pytest.raises(AppError, match="no tuned model yet"):
            stranger.start("ask", "Hello")
    (weights,) = scratch.glob("tmp/*/visits/*/runs/your-data/adapter/adapter_model.safetensors")
    assert web.get(f"{address}gradio_api/file={weights}").status_code == 403


def test_the_limits_hold_in_the_handlers(visitor, address, tmp_path):
    actions = {event["api_name"] for event in visitor.client.config["dependencies"] if event["backend_fn"]}
    assert {name.rstrip("_0123456789") for name in actions} - {"_header"} == {
        *("sample", "upload", "train", "stop", "ask", "clear", "follow")
    }
    for action, value, message in [
        ("train", 5, "none is chosen"),
        ("train", 31, "30"),
        ("train", 2.5, "Give 1 to 30"),
        ("sample", "pyproject.toml", "pirate-chat"),
        ("ask", "x" * 501, "500"),
    ]:
        with pytest.raises(AppError, match=message):
            visitor.start(action, value)
    with pytest.raises(AppError, match="hexadecimal"):
        visitor.client.predict("../visit", "pirate-chat", api_name="/sample")
    with pytest.raises(Exception, match="maximum"):
        upload(visitor, tmp_path / "large.txt", b"x" * (2**20 + 1))
    for route, body in (
        ("upload", {"files": [("files", ("a.txt", b"x" * 2**20))] * 2}),
        ("queue/join", {"json": "x" * 2**21}),
    ):
        assert web.post(f"{address}gradio_api/{route}", **body).status_code == 413
    assert "no packed file" in upload(visitor, tmp_path / "packed.jsonl", gzip.compress(b'{"text": "a"}'))
    assert "needs answers" in upload(visitor, tmp_path / "prompts.jsonl", b'{"prompt": "Why?"}')
    (tmp_path / "long.txt").write_text("The weather is good. " * 1000)
    lengths = re.findall(r"(\d+) tokens, ", visitor.do("upload", handle_file(tmp_path / "long.txt")))
    assert lengths and max(map(int, lengths)) <= 512


@pytest.mark.thorough
def test_twenty_visitors_at_once_are_served_in_turn(address):
    def train(visitor):
        visitor.start("train", 1)
        following = visitor.follow()
        following.result()
        return [str(frame) for frame in following.outputs()]

    with ExitStack() as stack, ThreadPoolExecutor(20) as threads:
        visitors = [DemoVisitor(stack.enter_context(connect(address))) for _ in range(20)]
        assert all(
            "Trained tokens" in page
            for page in threads.map(lambda visitor: visitor.do("sample", "pirate-chat"), visitors)
        )
        seen = list(threads.map(train, visitors))
        assert all("Finished after 1 step" in frames[-1] for frames in seen)
        assert any("in the queue" in frame for frames in seen for frame in frames)
        assert len({visitor.download_address() for visitor in visitors}) == 20
