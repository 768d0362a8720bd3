"""A stand-in for the Hugging Face Hub on loopback, with as much of its protocol as the real client needs."""

import base64
import hashlib
import json
import re
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml
from huggingface_hub import constants

TOKEN, READ_TOKEN = "stand-in-write-token", "stand-in-read-token"
ACCOUNT = {"name": "ada", "orgs": [{"name": "lab", "roleInOrg": "write"}, {"name": "guests", "roleInOrg": "read"}]}
PART_SIZE = 1 << 20  # larger files arrive in parts
COMMIT = "c" * 40
_FILE_ADDRESS = "/{repo_id}/resolve/{revision}/{filename}"


@dataclass
class Repo:
    private: bool
    files: dict = field(default_factory=dict)  # name → bytes
    commit: str = COMMIT
    earlier: dict = field(default_factory=dict)  # commit → files

    def write_to(self, folder):
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return folder


class Hub(ThreadingHTTPServer):
    """`repos` maps "ada/name", "datasets/ada/name" or "spaces/ada/name" to what was uploaded."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.environment = {"HF_ENDPOINT": self.url, "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1"}
        self.repos, self.objects, self.parts, self.requests, self.faults = {}, {}, {}, [], []
        self.cuts, self.sent = [], Counter()  # bytes of each downloaded file
        self.offline, self.flowing = threading.Event(), threading.Event()
        self.flowing.set()
        self.paid_plan = True

    def __enter__(self):
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.flowing.set()
        self.shutdown()
        self.server_close()

    def add_model(self, name, folder):
        """Offer a model's folder for download, to anyone. A second call makes a new revision."""
        repo = self.repos.setdefault(name, Repo(private=False))
        repo.earlier[repo.commit] = repo.files
        repo.files = {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
        repo.commit = hashlib.sha1(b"".join(repo.files.values())).hexdigest()

    def cut(self, file, after, then="drop"):
        """The next download of `file` gets `after` bytes. Then its connection drops ("drop"), all connections do until
        `offline` is cleared ("offline"), or it hangs until `flowing` is set ("stall")."""
        self.cuts.append((file, after, then))
        if then == "stall":
            self.flowing.clear()

    def fail(self, path, status=None, times=1, headers=None):
        """Answer the next requests whose path holds `path` with `status`, or without one drop their connection."""
        self.faults += [(path, status, headers or {})] * times


@pytest.fixture
def hub(monkeypatch):
    """A running stand-in. This process and those that it starts are logged in to it as "ada"."""
    with Hub() as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + _FILE_ADDRESS)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        yield server


@pytest.fixture
def empty_hub_cache(tmp_path, monkeypatch):
    """Nothing has been downloaded, for this process and those that it starts."""
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("HF_HUB_CACHE", str(cache := tmp_path / "hf" / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    return cache


def _key(kind, name):
    return name if kind == "model" else f"{kind}s/{name}"


class _Refused(Exception):
    pass


class _Handler(BaseHTTPRequestHandler):
    server: Hub

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = self.path.partition("?")[0]
        self.server.requests.append(path)
        if self.server.offline.is_set():
            return
        if fault := next((fault for fault in self.server.faults if fault[0] in path), None):
            self.server.faults.remove(fault)
            if fault[1]:
                self.answer(fault[1], {"error": "Injected fault"}, fault[2])
            return
        try:
            for pattern, route in _ROUTES.items():
                if match := re.fullmatch(pattern, path):
                    content = route(self, *match.groups())
                    return None if route is _Handler.download else self.answer(200, content, {"ETag": '"part"'})
            raise _Refused(404, {"error": "Not found"})
        except _Refused as refusal:
            self.answer(*refusal.args)

    do_POST = do_PUT = do_HEAD = do_GET

    def answer(self, status, content, headers=()):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass

    def whoami(self):
        if self.headers.get("Authorization") not in (f"Bearer {TOKEN}", f"Bearer {READ_TOKEN}"):
            raise _Refused(401, {"error": "Invalid credentials in Authorization header"})
        return ACCOUNT

    def check_may_write(self, owner):
        self.whoami()
        if self.headers["Authorization"] != f"Bearer {TOKEN}" or owner not in ("ada", "lab"):
            raise _Refused(403, {"error": f"You don't have the rights to write under the namespace {owner}"})

    def repo(self, kind, name):
        key = _key(kind, name)
        if key not in self.server.repos or self.server.repos[key].private:
            self.whoami()
        if key not in self.server.repos:
            raise _Refused(404, {"error": "Repository not found"}, {"X-Error-Code": "RepoNotFound"})
        return self.server.repos[key]

    def create(self):
        asked = json.loads(self.body)
        self.check_may_write(asked["organization"])
        key = _key(asked.get("type", "model"), f"{asked['organization']}/{asked['name']}")
        if asked.get("type") == "space" and not self.server.paid_plan:
            raise _Refused(402, {"error": "A subscription is required to host Gradio Spaces"})
        if key in self.server.repos:
            raise _Refused(409, {"error": "You already created this repo", "url": f"{self.server.url}/{key}"})
        self.server.repos[key] = Repo(private=asked.get("visibility") == "private")
        return {"url": f"{self.server.url}/{key}"}

    def info(self, kind, name):
        repo = self.repo(kind, name)
        siblings = [{"rfilename": path} for path in repo.files]
        return {"id": name, "sha": repo.commit, "private": repo.private, "siblings": siblings}

    def files(self, kind, name, revision):
        repo = self.repo(kind, name)
        if revision in ("main", repo.commit):
            return repo.commit, repo.files
        if revision not in repo.earlier:
            raise _Refused(404, {"error": "Invalid rev id"}, {"X-Error-Code": "RevisionNotFound"})
        return revision, repo.earlier[revision]

    def tree(self, kind, name, revision):
        return [
            {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for path, content in self.files(kind, name, revision)[1].items()
        ]

    def download(self, name, revision, path):
        commit, files = self.files("model", name, revision)
        if path not in files:
            raise _Refused(404, {"error": "Entry not found"}, {"X-Error-Code": "EntryNotFound"})
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):  # a safetensors header
            return self.answer(206, files[path][int(part[1]) : int(part[2]) + 1])
        content, start = files[path], int(re.search(r"\d+", self.headers.get("Range", "0"))[0])
        self.send_response(206 if start else 200)
        self.send_header("ETag", f'"{hashlib.sha1(content).hexdigest()}"')
        self.send_header("X-Repo-Commit", commit)
        self.send_header("Content-Length", str(len(content) - start))
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # the download was stopped
                self.send_file(path, content[start:])

    def send_file(self, path, content):
        hub = self.server
        if cut := next((cut for cut in hub.cuts if cut[0] == path), None):
            hub.cuts.remove(cut)
            _, after, then = cut
            hub.sent[path] += self.wfile.write(content[:after])
            if then == "offline":
                hub.offline.set()
            if then != "stall":
                return
            hub.flowing.wait()
            content = content[after:]
        hub.sent[path] += self.wfile.write(content)

    def validate_card(self):
        front_matter = re.match(r"---\n(.*?)\n---", json.loads(self.body)["content"], re.DOTALL)
        try:
            yaml.safe_load(front_matter[1] if front_matter else "")
        except yaml.YAMLError:
            raise _Refused(400, {"errors": [{"message": "Invalid YAML"}]}) from None
        return {}

    def preupload(self, kind, name):
        self.repo(kind, name)
        self.check_may_write(name.partition("/")[0])
        modes = []
        for file in json.loads(self.body)["files"]:
            large = file["size"] > PART_SIZE or b"\0" in base64.b64decode(file["sample"])
            modes.append({"path": file["path"], "uploadMode": "lfs" if large else "regular", "shouldIgnore": False})
        return {"files": modes}

    def batch(self):
        objects = json.loads(self.body)["objects"]
        for one in objects:
            address = f"{self.server.url}/storage/{one['oid']}"
            upload = {"href": address}
            if one["size"] > PART_SIZE:
                parts = {str(part): f"{address}/{part}" for part in range(1, -(-one["size"] // PART_SIZE) + 1)}
                upload = {"href": f"{address}/complete", "header": {"chunk_size": str(PART_SIZE), **parts}}
            if one["oid"] not in self.server.objects:
                one["actions"] = {"upload": upload}
        return {"objects": objects}

    def store(self, oid, content=None):
        content = content or self.body
        if hashlib.sha256(content).hexdigest() != oid:
            raise _Refused(400, {"error": "The content does not match its hash"})
        self.server.objects[oid] = content

    def store_part(self, oid, part):
        self.server.parts[oid, int(part)] = self.body

    def complete(self, oid):
        self.store(oid, b"".join(self.server.parts[oid, part["partNumber"]] for part in json.loads(self.body)["parts"]))

    def commit(self, kind, name):
        files = self.repo(kind, name).files
        self.check_may_write(name.partition("/")[0])
        for line in map(json.loads, self.body.splitlines()):
            value = line["value"]
            if line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                files[value["path"]] = self.server.objects[value["oid"]]
            elif line["key"] == "deletedFile":
                del files[value["path"]]
        return {"commitUrl": f"{self.server.url}/{name}/commit/{COMMIT}", "commitOid": COMMIT}


_REPO = r"/api/(model|dataset|space)s/([^/]+/[^/]+)"
_ROUTES = {
    "/api/whoami-v2": _Handler.whoami,
    "/api/repos/create": _Handler.create,
    "/api/validate-yaml": _Handler.validate_card,
    _REPO + "(?:/revision/main)?": _Handler.info,
    _REPO + r"/tree/(\w+)": _Handler.tree,
    r"/([^/]+/[^/]+)/resolve/(\w+)/(.+)": _Handler.download,
    _REPO + "/preupload/main": _Handler.preupload,
    _REPO + "/commit/main": _Handler.commit,
    r"/.+\.git/info/lfs/objects/batch": _Handler.batch,
    r"/storage/(\w+)": _Handler.store,
    r"/storage/(\w+)/(\d+)": _Handler.store_part,
    r"/storage/(\w+)/complete": _Handler.complete,
}
