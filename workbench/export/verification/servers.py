"""llama.cpp and Ollama, each started privately on loopback to try a GGUF export."""

import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2

from workbench.errors import Failure
from workbench.export.record import GGUF_FILE
from workbench.public_names import without_paths
from workbench.subprocesses import kill_tree

OLLAMA_MODEL = "export"


@dataclass(frozen=True)
class Server:
    client: httpx2.Client
    environment: dict[str, str]  # under which the program's own commands reach this server

    def ask(self, path: str, **content: Any) -> Any:
        try:
            answer = self.client.post(path, json=content)
        except httpx2.TransportError:
            raise Failure("the server stops answering") from None
        if answer.is_error:
            raise Failure(f"it does not run ({_first_error([answer.text])})")
        return answer.json()


@contextmanager
def llama_server(folder: Path, context: int) -> Iterator[Server]:
    port = _free_port()
    command = ["llama-server", "--model", str(folder / GGUF_FILE), "--host", "127.0.0.1", "--port", str(port)]
    command += ["--ctx-size", str(context), "--parallel", "1", "--jinja", "--no-warmup"]
    if threads := os.environ.get("OMP_NUM_THREADS"):
        command += ["--threads", threads]
    with _serving(folder, command, port, "/health", _without("LLAMA_")) as server:
        yield server


@contextmanager
def ollama_server(folder: Path) -> Iterator[Server]:
    """With a store of its own, which holds just the folder's model. The user's Ollama is not touched."""
    port = _free_port()
    with tempfile.TemporaryDirectory(dir=folder) as home:
        environment = _without("OLLAMA_") | {"HOME": home, "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
        with _serving(folder, ["ollama", "serve"], port, "/", environment) as server:
            command = ["ollama", "create", OLLAMA_MODEL, "--file", "Modelfile"]
            created = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
            if created.returncode:
                raise Failure(f"it does not load ({_first_error(created.stderr.splitlines())})")
            yield server


@contextmanager
def _serving(folder: Path, command: list[str], port: int, health: str, environment: dict[str, str]) -> Iterator[Server]:
    patience = 90 + 60 * (folder / GGUF_FILE).stat().st_size / 2**30  # seconds; Ollama hangs when its runner crashes
    client = httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=patience, trust_env=False)

    def is_ready() -> bool:
        with suppress(httpx2.TransportError):
            return client.get(health).is_success
        return False

    with client, tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + patience
            while not is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise Failure(f"it does not load ({_first_error(log)})")
                time.sleep(0.05)
            yield Server(client, environment)
        finally:
            kill_tree(process)


def _first_error(lines: Iterable[str]) -> str:
    return without_paths(next((line.strip() for line in lines if "error" in line.lower()), "no cause is given"))[:300]


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _without(prefix: str) -> dict[str, str]:
    """The user's own settings for the program could open it to the network, or load another model."""
    return {name: value for name, value in os.environ.items() if not name.startswith(prefix)}
