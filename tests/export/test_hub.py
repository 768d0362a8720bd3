import json
import logging
import random
import time

import pytest
from huggingface_hub import constants

from tests.hub import PART_SIZE, READ_TOKEN, TOKEN, Repo
from workbench.errors import Failure, InputError
from workbench.export.hub.upload import Destination, owners, upload_folder
from workbench.paths import home
from workbench.public_names import public_name, without_paths

WEIGHTS = b"\0" + random.Random(0).randbytes(3 * PART_SIZE + 17)
TUNED = Destination(repo="ada/tuned")


@pytest.fixture
def folder(tmp_path):
    files = {"README.md": b"# Tuned\n", "model.safetensors": WEIGHTS, "logs/notes.txt": b"fine\n", ".env": b"hidden"}
    return Repo(True, files).write_to(tmp_path / "folder")


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    asked = []
    monkeypatch.setattr(time, "sleep", asked.append)
    return asked


def test_a_folder_arrives_whole_and_private_with_progress(hub, folder):
    seen = []
    assert upload_folder(folder, TUNED, on_progress=seen.append) == f"{hub.url}/ada/tuned"
    files = {"README.md": b"# Tuned\n", "model.safetensors": WEIGHTS, "logs/notes.txt": b"fine\n"}
    assert hub.repos == {"ada/tuned": Repo(True, files)}
    shares = [progress.done / progress.total for progress in seen if progress.task == "Uploading"]
    assert shares == sorted(shares) and shares[0] < 0.5 and shares[-1] == 1


def test_owner_visibility_and_kind_are_chosen(hub, folder):
    assert owners() == ["ada", "lab"]
    upload_folder(folder, Destination(repo="mine", public=True), card=lambda repo: f"# {repo}")
    assert upload_folder(folder, Destination(repo="lab/rows"), "dataset") == f"{hub.url}/datasets/lab/rows"
    assert {name: repo.private for name, repo in hub.repos.items()} == {"ada/mine": False, "datasets/lab/rows": True}
    assert hub.repos["ada/mine"].files["README.md"] == b"# ada/mine"


def test_nothing_is_overwritten_unasked_and_stale_weights_go(hub, folder):
    old = {"README.md": b"old", "adapter_model.safetensors": b"old", "other.gguf": b"kept"}
    hub.repos["ada/tuned"] = Repo(True, dict(old))
    with pytest.raises(InputError, match=r"overwrite README.md, adapter_model.safetensors.*--overwrite"):
        upload_folder(folder, TUNED)
    assert hub.repos["ada/tuned"].files == old
    upload_folder(folder, TUNED.replace(overwrite=True))
    assert set(hub.repos["ada/tuned"].files) == {"README.md", "model.safetensors", "logs/notes.txt", "other.gguf"}


def test_a_private_push_never_lands_in_a_public_repository(hub, folder):
    hub.repos["ada/tuned"] = Repo(private=False)
    with pytest.raises(InputError, match="exists and is public"):
        upload_folder(folder, TUNED.replace(overwrite=True))
    assert not hub.repos["ada/tuned"].files


@pytest.mark.parametrize(
    ("token", "repo", "message"),
    [
        ("mistyped-token", "ada/tuned", "does not accept it"),
        ("mistyped-token", "tuned", "does not accept it"),
        ("two\nlines", "ada/tuned", "unusual characters"),
        (READ_TOKEN, "ada/tuned", "may not write there"),
        (TOKEN, "guests/tuned", "may not write there"),
        (TOKEN, "a/b/c", "not a repository name"),
    ],
)
def test_a_refusal_is_explained_without_the_token(hub, folder, caplog, waits, token, repo, message):
    caplog.set_level(logging.DEBUG)
    with pytest.raises(InputError, match=message) as raised:
        upload_folder(folder, Destination(repo=repo), token=token)
    assert token not in str(raised.value) + caplog.text
    assert not hub.repos and not waits


def test_no_login_and_offline_mode_are_explained(hub, folder, monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="HF_HUB_OFFLINE"):
        upload_folder(folder, TUNED)
    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
    with pytest.raises(InputError, match="hf auth login"):
        upload_folder(folder, TUNED)


@pytest.mark.parametrize("path", ["repos/create", "preupload", "/storage/", "commit"])
@pytest.mark.parametrize("status", [None, 429, 503])
def test_passing_trouble_is_retried(hub, folder, path, status):
    hub.fail(path, status, times=2)
    upload_folder(folder, TUNED)
    assert not hub.faults
    assert hub.repos["ada/tuned"].files["model.safetensors"] == WEIGHTS
    assert sum(path.endswith("/complete") for path in hub.requests) == 1


def test_a_rate_limit_is_waited_out_unless_that_takes_long(hub, folder, waits):
    hub.fail("commit", 429, headers={"RateLimit": '"api";r=0;t=42'})
    upload_folder(folder, TUNED)
    assert waits == [42]
    hub.fail("repos/create", 429, headers={"Retry-After": "3600"})
    with pytest.raises(Failure, match=r"rate limit.* 60 minutes"):
        upload_folder(folder, Destination(repo="ada/other"))


def test_a_connection_that_keeps_dropping_commits_nothing_and_can_be_tried_again(hub, folder):
    hub.fail("/storage/", times=100)
    with pytest.raises(Failure, match="connection to the Hub failed"):
        upload_folder(folder, TUNED)
    assert not hub.repos["ada/tuned"].files
    hub.faults.clear()
    upload_folder(folder, TUNED)
    assert hub.repos["ada/tuned"].files["model.safetensors"] == WEIGHTS


@pytest.mark.parametrize("leak", ["ghp_" + "a1B2c3D4e5F6" * 3, "/Users/grace/project/main.py"])
def test_the_scan_stops_an_upload_before_the_hub_hears_of_it(hub, folder, leak):
    (folder / "train.jsonl").write_text(f'{{"text": "fine"}}\n{{"text": "see {leak}"}}\n')
    with pytest.raises(InputError, match=r"train\.jsonl, line 2") as raised:
        upload_folder(folder, TUNED)
    assert leak not in str(raised.value) and not hub.requests
    upload_folder(folder, TUNED.replace(allow_findings=True))
    assert leak.encode() in hub.repos["ada/tuned"].files["train.jsonl"]


def test_a_home_with_a_space_and_a_schema_leave_no_path(monkeypatch):
    monkeypatch.setenv("HOME", "/Users/Grace Hopper")
    assert without_paths("/Users/Grace Hopper/x.jsonl for json:/srv/client/a.json") == "x.jsonl for json:a.json"
    assert public_name("json:/srv/my client/a.json") == "json:a.json"


def test_local_paths_leave_settings_and_logs(hub, folder):
    cached = "/home/grace/.cache/huggingface/hub/models--Qwen--Qwen3-0.6B/snapshots/abc"
    (folder / "config.json").write_text(json.dumps({"model": cached, "data": ["/Users/grace/My Files/chats.jsonl"]}))
    (folder / "train.log").write_text(f"Read /srv/grace/chats.jsonl at 3 rows/s\nSaved {home()}/runs/first\n")
    upload_folder(folder, TUNED)
    files = hub.repos["ada/tuned"].files
    assert json.loads(files["config.json"]) == {"model": "Qwen/Qwen3-0.6B", "data": ["chats.jsonl"]}
    assert files["train.log"] == b"Read chats.jsonl at 3 rows/s\nSaved WORKBENCH_HOME/runs/first\n"
    assert cached in (folder / "config.json").read_text()


@pytest.mark.parametrize("front_matter", ["tags: [unclosed", "- a list"])
def test_a_card_with_invalid_front_matter_makes_no_repository(hub, tmp_path, front_matter):
    (tmp_path / "README.md").write_text(f"---\n{front_matter}\n---\nText")
    with pytest.raises(InputError, match="front matter is not valid"):
        upload_folder(tmp_path, Destination(repo="ada/new"))
    assert not hub.repos


def test_a_card_that_the_hub_rejects_makes_no_repository(hub, tmp_path):
    (tmp_path / "README.md").write_text("---\nlicense: unheard-of\n---\nText")
    hub.fail("validate-yaml", 400)
    with pytest.raises(InputError, match="Correct that and push again"):
        upload_folder(tmp_path, Destination(repo="ada/new"))
    assert not hub.repos
