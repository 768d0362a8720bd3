"""An agent's system prompt and tools, taken from the first request that it sends to a listener on this machine."""

import dataclasses
import http.server
import json
import secrets as random
import subprocess
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from workbench.agents.connections import Agent, Endpoint
from workbench.config.chat import ReplySettings
from workbench.data.logs.captures import Capture
from workbench.data.quality import secrets
from workbench.data.schemas.messages import text_of
from workbench.errors import Failure
from workbench.inference.model import Request
from workbench.inference.server import LARGEST_BODY, PROTOCOLS, TUNED, read_body
from workbench.inference.server.protocol import ApiError
from workbench.subprocesses import kill_tree

_MESSAGE = "Hello"
_CONTEXT = 131_072  # only so that no agent shortens its prompt


def capture(agent: Agent, arguments: list[str], seconds: float = 120) -> tuple[Capture, Counter[str]]:
    """Start the agent in an empty folder, and end it at its first request with tools. No model answers, so the agent
    runs nothing. Also returns how many secrets of each kind were replaced."""
    key = random.token_urlsafe(24)
    with _Listener(key) as listener, tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as output:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        endpoint = Endpoint(f"http://127.0.0.1:{listener.server_port}/v1", TUNED, _CONTEXT)
        folder = str(Path(scratch).resolve())
        environment = agent.environment(endpoint, key) | {"PWD": folder}
        process = subprocess.Popen(
            agent.command(endpoint, [*agent.ask_once, *arguments, _MESSAGE]),
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
        try:
            deadline = time.monotonic() + seconds
            while not listener.request and process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.05)
        finally:
            _end(process)
            listener.shutdown()
        if not listener.request:
            output.seek(0)
            printed = secrets.redact(output.read().decode(errors="replace").strip()[-600:]) or "nothing"
            raise Failure(f"{agent.title} sent no request with tools. {listener.refusal}It printed: {printed}")
    system = [text_of(message["content"]) for message in listener.request.messages if message["role"] == "system"]
    found = Capture(agent.title, system, listener.request.tools or [], folder, _version(agent, environment))
    redacted, counts = secrets.Scanner().redact(dataclasses.asdict(found))
    return Capture(**redacted), counts


class _Listener(http.server.ThreadingHTTPServer):
    """Reads requests as our server does, so a capture holds just what the model would be shown. It keeps no header."""

    def __init__(self, key: str) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.key, self.refusal = key, ""
        self.request: Request | None = None


class _Handler(http.server.BaseHTTPRequestHandler):
    server: _Listener

    def do_POST(self) -> None:
        length = self.headers.get("content-length", "")
        body = self.rfile.read(min(int(length), LARGEST_BODY)) if length.isdecimal() else b""
        kind = next((kind for kind in PROTOCOLS if kind.path == urlsplit(self.path).path), None)
        offered = self.headers.get("authorization", "").removeprefix("Bearer "), self.headers.get("x-api-key")
        if kind and self.server.key in offered and not self.server.request:
            try:
                request = kind(read_body(body), ReplySettings()).request
                if request.tools:  # a side request, as for a title, has none
                    self.server.request = request
            except ApiError as error:
                self.server.refusal = f"A request could not be read: {error.message} "
        answer = json.dumps({"error": {"type": "invalid_request_error", "message": "No model answers here."}}).encode()
        with suppress(OSError):  # the agent may have been ended by now
            self.send_response(400)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer)

    def log_message(self, format: str, *args: object) -> None:
        pass


def _end(process: subprocess.Popen[bytes]) -> None:
    """An agent that is refused soon ends by itself, and cleans up as it does."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(3)
    kill_tree(process)


def _version(agent: Agent, environment: dict[str, str]) -> str:
    try:
        done = subprocess.run(
            [agent.program(), "--version"], capture_output=True, text=True, timeout=30, env=environment
        )
    except subprocess.TimeoutExpired:
        return ""
    return done.stdout.strip().partition("\n")[0][:80]
