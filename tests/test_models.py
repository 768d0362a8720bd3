"""Finding models, with the real Hub client against stand-ins."""

import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from workbench import models
from workbench.errors import Failure, InputError
from workbench.models import model_folder


class Refusing(BaseHTTPRequestHandler):
    def do_GET(self):
        gated = "gated" in self.path
        self.send_response(403 if gated else 404)
        self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET


def train(model, port, tmp_path, **more):
    environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(tmp_path / "hub")} | more
    command = [sys.executable, "-m", "workbench", "train", "--model", model, "--data", "pirate-chat"]
    result = subprocess.run([*command, "--out", tmp_path / "run"], env=environment, capture_output=True, text=True)
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert not (tmp_path / "run").exists()
    return result.stderr


def test_unknown_and_gated_models(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        assert "no model of that name" in train("owner/unknown", server.server_port, tmp_path)
        assert "Accept its terms" in train("owner/gated", server.server_port, tmp_path)
        server.shutdown()


@pytest.mark.parametrize("offline", ["0", "1"])
def test_no_network(tmp_path, offline):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "can't be reached" in train("owner/model", deaf.getsockname()[1], tmp_path, HF_HUB_OFFLINE=offline)


def test_folders_that_hold_no_usable_model(tmp_path):
    with pytest.raises(InputError, match="neither a model's folder nor a Hub id"):
        model_folder(str(tmp_path / "absent"))
    with pytest.raises(InputError, match="has no config"):
        model_folder(str(tmp_path))


def test_an_adapter_from_the_hub_names_no_model_on_this_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(models, "download", lambda *_: tmp_path)
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "owner/base"}')
    assert models.hub_adapter("owner/adapter") == tmp_path
    (tmp_path / "tuning.json").write_text(json.dumps({"model": str(tmp_path)}))
    with pytest.raises(InputError, match="names a base model on this machine"):
        models.hub_adapter("owner/adapter")


WEIGHTS = "model.safetensors"


@pytest.fixture
def weights(hub, empty_hub_cache, tiny_model):
    """The content of a file that the stand-in offers in "ada/tiny", long enough to arrive in several chunks."""
    hub.add_model("ada/tiny", tiny_model)
    content = hub.repos["ada/tiny"].files[WEIGHTS] = os.urandom(2**21)
    return content


def test_a_download_shows_its_progress_and_then_needs_no_network(hub, weights):
    hub.cut(WEIGHTS, 2**20, "stall")
    seen = []

    def listen(progress):
        assert threading.current_thread() is threading.main_thread()
        seen.append(progress)
        if progress.done >= 2**20:
            hub.flowing.set()

    folder = model_folder("ada/tiny", on_progress=listen)
    assert (folder / WEIGHTS).read_bytes() == weights
    assert any(0.4 < progress.done / progress.total < 0.6 for progress in seen if progress.total)
    assert (seen[-1].task, seen[-1].done) == ("Downloading ada/tiny (2 MiB)", seen[-1].total)
    hub.requests.clear()
    assert model_folder("ada/tiny") == folder and not hub.requests


@pytest.mark.parametrize("after", [0, 2**20])
def test_a_download_waits_for_the_network_and_goes_on_where_it_was(hub, weights, after):
    hub.cut(WEIGHTS, after, "offline")

    def reconnect(progress):
        if "waiting for the network" in progress.task:
            hub.offline.clear()

    assert (model_folder("ada/tiny", on_progress=reconnect) / WEIGHTS).read_bytes() == weights
    assert not hub.cuts and hub.sent[WEIGHTS] == len(weights)


def test_a_download_gives_up_on_a_network_that_stays_away(hub, weights, monkeypatch):
    model_folder("ada/tiny", weights=False)
    monkeypatch.setattr("workbench.models.hub.PATIENCE", 0)
    hub.cut(WEIGHTS, 2**20, "offline")
    with pytest.raises(Failure, match="broke off"):
        model_folder("ada/tiny")


def test_a_download_that_hangs_can_be_stopped_and_leaves_no_partial_file(hub, weights, empty_hub_cache):
    hub.cut(WEIGHTS, 2**20, "stall")

    def interrupt(progress):
        if progress.done >= 2**20:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        model_folder("ada/tiny", on_progress=interrupt)
    assert not list(empty_hub_cache.rglob("*.incomplete"))
    assert (model_folder("ada/tiny") / WEIGHTS).read_bytes() == weights


def test_a_download_that_was_stopped_before_the_chat_template_goes_on(weights):
    (model_folder("ada/tiny", weights=False) / "chat_template.jinja").unlink()
    assert (model_folder("ada/tiny", weights=False) / "chat_template.jinja").is_file()
