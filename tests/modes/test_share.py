"""What a visitor of a shared app may do, through the handlers of every tab."""

import json
import os
import re
from pathlib import Path

import httpx
import pytest
from gradio_client.exceptions import AppError

from tabs.server.access import Access
from tests.modes.helpers import app, connect, press, web
from workbench.config.evaluation import EvalConfig
from workbench.config.train import TrainConfig
from workbench.errors import InputError
from workbench.runs import queue
from workbench.runs.store.folder import Run, all_runs
from workbench.runs.studies.sweep import Search, Sweep
from workbench.subprocesses import Subprocess

VISITOR = Access(paths=False, code=False, hub_login=False)
PRIVATE = "the owner's private text"


@pytest.fixture(scope="module")
def owners(tmp_path_factory):
    folder = tmp_path_factory.mktemp("owner")
    (folder / "private.jsonl").write_text(json.dumps({"text": PRIVATE}))
    (folder / "config.json").write_text('{"model_type": "llama"}')
    (folder / "token").write_text("stored-token")
    return folder


@pytest.fixture(scope="module")
def shared(owners):
    variables = {"WORKBENCH_HOME": str(owners / "home"), "HF_HOME": str(owners), "HF_TOKEN": "owners-token"}
    with app("--share", **variables, GRADIO_ALLOWED_PATHS=str(owners)) as (blocks, printed):
        assert f"Share link: {blocks.share_url}" in printed
        yield blocks, re.search(r"Password: (\S{16})\n", printed)[1]


@pytest.fixture(scope="module")
def client(shared):
    blocks, password = shared
    with connect(blocks.local_url, auth=("workbench", password)) as client:
        yield client


def test_nothing_is_served_without_the_password(shared):
    address = shared[0].local_url
    assert web.get(address + "config").status_code == 401
    for route in ("queue/join", "run/train", "upload"):
        assert web.post(f"{address}gradio_api/{route}", json={"data": []}).status_code == 401
    with pytest.raises(ValueError, match=r"(?i)credentials|login"):
        connect(address, auth=("workbench", "wrong"))


def test_no_tab_opens_a_path(shared, client, owners):
    def answer(*arguments):
        return press(client, shared[0], *arguments)

    file, folder = str(owners / "private.jsonl"), str(owners)
    run = Run.create(TrainConfig(model=folder)).name
    train = {"Data": ["pirate-chat"], "Model": "owner/name"}
    answers = [answer("Data", "Read again", {"Data": [file], "Model": "owner/name"})]
    for fields in ({"Data": [file]}, {"Model": folder}, {"Chat template": "pyproject.toml"}, {"Start from": folder}):
        answers += [answer("Train", button, train | fields) for button in ("Start training", "Dry run")]
    answers += [
        answer("Chat", "Send", {"Run": folder, "Message": "Hello"}),
        answer("Chat", "Send", {"Run": run, "Base model": folder, "Message": "Hello"}),
        answer("Evaluate", "Evaluate", {"Run": run, "Held-out data": file}),
        answer("Evaluate", "Evaluate", {"Run": run, "Against": folder}),
        answer("Publish", "Export and verify", {"Run": run, "Folder": f"{folder}/out"}),
        answer("Publish", "Export and verify", {"Run": run, "Base model": folder}),
        answer("Publish", "Export and verify", {"What to publish": "A dataset", "Dataset": file}),
        answer("Runs", "Clone", {"Chosen runs": [folder]}),
    ]
    assert [text for text in answers if "--allow-paths" not in text or "private text" in text] == []
    assert "own machine" in answer("Runs", "Open in Trackio")
    assert [found.name for found in all_runs()] == [run] and not (owners / "out").exists()


def test_no_tab_runs_code(shared, client, owners):
    reward = {"Data": ["find-the-number"], "Model": "owner/name", "Objective": "grpo", "Reward": "reward.py:score"}
    for button in ("Start training", "Dry run", "Allow its code"):
        assert "--allow-code" in press(client, shared[0], "Train", button, reward)
    config = TrainConfig(model=owners, data="find-the-number", objective="grpo", reward="reward.py:score")
    run, sweep = Run.create(config), Sweep.create(config, Search())
    for name, endpoint in ((run.name, "/resume"), ([run.name], "/resume_runs"), (sweep.name, "/resume_sweep")):
        with pytest.raises(AppError, match="--allow-code"):
            client.predict(name, api_name=endpoint)
    assert not queue.tickets()


def test_the_owners_token_is_out_of_reach(shared, client):
    for tab, button, fields in [
        ("Publish", "Push to the Hub", {"Repository": "owner/name"}),
        ("Publish", "List my organizations", {}),
        ("Runs", "Push the comparison", {"Repository": "owner/name"}),
        ("Runs", "Sync", {"Space": "owner/name"}),
    ]:
        assert "--allow-hub-login" in press(client, shared[0], tab, button, fields)
    with Subprocess() as worker:
        assert worker.call("huggingface_hub:get_token") is None


def test_gradios_routes_serve_uploads_and_nothing_else(shared, client, owners):
    address, private = shared[0].local_url, owners / "private.jsonl"
    with httpx.Client(base_url=f"{address}gradio_api/", cookies=client.cookies, timeout=None) as visitor:
        (upload,) = visitor.post("upload", files={"files": ("mine.txt", b"mine")}).json()
        assert visitor.get(f"file={upload}").text == "mine"
        for path in (
            private,
            "pyproject.toml",
            f"{Path(upload).parent}/{os.path.relpath(private, Path(upload).parent)}",
        ):
            assert visitor.get(f"file={str(path).replace('/', '%2F')}").status_code == 403
        unlisted = ("deep_link?session_hash=1", "openapi.json", "call/train", "../monitoring", "../runs")
        for route in (f"file={address}robots.txt", f"proxy={address}robots.txt", *unlisted):
            assert visitor.get(route).text == "This app has no such page."
        by_address = {"path": f"{address}robots.txt", "meta": {"_type": "gradio.FileData"}}
        assert "downloads no file" in visitor.post("queue/join", json={"data": [by_address], "fn_index": 0}).text


def test_visitors_give_names_and_uploads_but_no_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path / "uploads"))
    monkeypatch.chdir(tmp_path)
    for folder in ("uploads/1", "work/notes", "a@b", "train"):
        (tmp_path / folder).mkdir(parents=True)
    for file in ("uploads/1/data.csv", "work/file"):
        (tmp_path / file).touch()
    (tmp_path / "uploads/1/link").symlink_to(tmp_path / "work/file")

    for allowed in ("pirate-chat", "owner/name", "my run@30", f"{tmp_path}/uploads/1/data.csv"):
        assert VISITOR.source(allowed) == allowed
    climbing = [f"{tmp_path}/uploads/{rest}" for rest in ("../work/file", "1/link", "1", "x" * 300, "\0")]
    for refused in ("work", "work/notes", "work@3", "a@b@3", "~", "../x", ".", "a/../work", str(tmp_path), *climbing):
        with pytest.raises(InputError, match="--allow-paths"):
            VISITOR.source(refused)
        assert Access().source(refused) == refused

    words = TrainConfig(objective="grpo", reward=["regex:a/b.py:c", "json"], sample_prompt="What is /etc?")
    for config in (words.replace(targets="q_proj,v_proj", split="train"), Search(vary="rank=4,8")):
        VISITOR.settings(config)
    for config in (words.replace(reward="json:work"), EvalConfig(tools_file="work"), TrainConfig(fetch_images=True)):
        with pytest.raises(InputError, match="--allow-paths"):
            VISITOR.settings(config)
    assert (VISITOR.hub_token(" typed "), Access().hub_token("")) == ("typed", None)
