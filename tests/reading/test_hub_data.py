"""The real `datasets` and Hub clients, against a stand-in on loopback."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote

import pytest

from tests.reading.helpers import assistant, call, chat, jsonl, user
from tests.reading.test_files import parquet
from tests.tiny import image_bytes

COMMIT = "c" * 40
IMAGE = image_bytes()
CARD = """---
configs:
- config_name: chat
  data_files:
  - {split: train_sft, path: chat/a.jsonl}
  - {split: test_sft, path: chat/b.jsonl}
- config_name: other
  data_files: other/*.jsonl
---
"""
CALLS = [{"messages": [user("Go"), assistant("", tool_calls=[call("f", **{key: 1})])]} for key in "ab"]
REPOS = {
    "ada/configs": {
        "README.md": CARD.encode(),
        "chat/a.jsonl": (jsonl(CALLS[0]) + "{broken\n" + jsonl(CALLS[1])).encode(),
        "chat/b.jsonl": jsonl(chat("held", "out")).encode(),
        "other/c.jsonl": jsonl({"text": "c"}).encode(),
    },
    "ada/tables": {f"data/{split}-00000-of-00001.parquet": parquet([chat(split, "b")]) for split in ("train", "test")},
    "ada/large": {"train.jsonl": jsonl({"text": "x" * 1000}).encode() * 20_000},
    "ada/images": {"train/metadata.csv": b"file_name,text\nin/a.png,A cat\nb.png,Gone\n", "train/in/a.png": IMAGE},
    "ada/gated": {"train.jsonl": b"{}"},
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(self.path.partition("?")[0])
        api, name, verb, rest = re.fullmatch(r"(/api)?/datasets/([^/]+/[^/]+)/?([^/]*)(?:/[^/]+/?)?(.*)", path).groups()
        files = REPOS.get(name)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if files is None:
            return self.answer(404, {}, {"X-Error-Code": "RepoNotFound"})
        if verb == "auth-check":
            return self.answer(403, {}, {"X-Error-Code": "GatedRepo"})
        entries = [{"type": "file", "path": path, "size": len(files[path]), "oid": COMMIT} for path in files]
        entries += [
            {"type": "directory", "path": path, "oid": COMMIT} for path in {f.rpartition("/")[0] for f in files} - {""}
        ]
        if verb == "paths-info":
            return self.answer(200, [entry for entry in entries if entry["path"] in parse_qs(body.decode())["paths"]])
        if verb == "tree" and (not rest or any(path.startswith(rest + "/") for path in files)):
            below = [entry for entry in entries if entry["path"].startswith(rest + "/" if rest else "")]
            deep = "recursive=true" in self.path.lower()
            return self.answer(200, [entry for entry in below if deep or "/" not in entry["path"][len(rest) + 1 :]])
        if api and verb in ("", "revision"):
            siblings = [{"rfilename": path, "size": len(files[path])} for path in files]
            return self.answer(200, {"id": name, "sha": COMMIT, "siblings": siblings, "gated": name == "ada/gated"})
        if api or rest not in files:
            return self.answer(404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(rest.encode()).hexdigest()}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.answer(206, files[rest][int(wanted[1]) : int(wanted[2]) + 1], headers)
        return self.answer(200, files[rest], headers)

    do_HEAD = do_POST = do_GET

    def answer(self, status, content, headers=()):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.server.sent += len(body)
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


# The clients read their address when they are imported, so they get a process of their own.
CLIENT = """
import json, sys
from huggingface_hub import constants
from tests.reading.helpers import Read
from workbench.config.source import SourceConfig
from workbench.data import sources
from workbench.errors import InputError

def read(source, *part, **options):
    try:
        found = Read(source, *part, **options)
        return [found.contents, [problem.where for problem in found.bad]]
    except InputError as error:
        return str(error)

results = {
    "train": read("ada/configs", subset="chat", split="train_sft"),
    "held out": read("ada/configs", "test", subset="chat", split="train_sft"),
    "no subset": read("ada/configs"),
    "no split": read("ada/configs", subset="chat"),
    "parquet": read("ada/tables"),
    "parts": sources.parts("ada/tables", SourceConfig()),
    "preview": next(sources.read_rows("ada/large", SourceConfig())).where,
    "images": read("ada/images"),
    "missing": read("ada/missing"),
    "gated": read("ada/gated"),
    "frameworks": sorted({"torch", "mlx", "transformers"} & sys.modules.keys()),
}
constants.HF_HUB_OFFLINE = True
print(json.dumps(results | {"offline": read("ada/tables")}))
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.sent = 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path_factory.mktemp("hf")),
            "WORKBENCH_HOME": str(tmp_path_factory.mktemp("home")),
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        command = [sys.executable, "-c", CLIENT]
        done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
        server.shutdown()
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout) | {"bytes sent": server.sent}


def test_hub_datasets(results):
    assert results["train"] == [CALLS, ["ada/configs/chat/a.jsonl, line 2"]]
    assert results["held out"] == [[chat("held", "out")], []]
    assert results["parquet"] == [[chat("train", "b")], []]
    assert results["parts"] == ["train", "test"]
    assert results["frameworks"] == []
    (content,), bad = results["images"]
    assert Path(content["messages"][0]["content"][0]["image"]).read_bytes() == IMAGE
    assert bad == ["ada/images/train/metadata.csv, line 3"]

    assert results["preview"] == "ada/large/train.jsonl, line 1"
    assert results["bytes sent"] < len(REPOS["ada/large"]["train.jsonl"]) / 2

    assert all(word in results["no subset"] for word in ("chat", "other", "--subset"))
    assert "--split with one of: train_sft, test_sft" in results["no split"]
    assert "no such file, folder, imported set or Hub dataset" in results["missing"]
    assert "is gated" in results["gated"]
    assert "HF_HUB_OFFLINE" in results["offline"]
