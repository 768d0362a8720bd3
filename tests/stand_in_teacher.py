"""An OpenAI-style server on loopback that answers by a test's own rule, and fails when it is told to."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class StandInTeacher(ThreadingHTTPServer):
    """`reply` maps the last message to a text or to a JSON value. Each of `faults` is used up by one request: a status
    with its message and headers, "drop", or the seconds to stay silent."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}/v1"
        self.reply, self.faults, self.finish = str.upper, [], "stop"
        self.requests, self.headers, self.times = [], [], []

    def handle_error(self, request, client_address):
        """A client that has timed out is gone."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(200, {"object": "list", "data": [{"id": "stand-in"}, {"id": "second"}]})

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append(body), server.headers.append(self.headers), server.times.append(time.monotonic())
        fault = server.faults.pop(0) if server.faults else None
        if isinstance(fault, tuple):
            self._send(fault[0], {"error": {"message": fault[1]}}, *fault[2:])
        elif fault:
            time.sleep(0 if fault == "drop" else fault)
        else:
            reply = server.reply(body["messages"][-1]["content"])
            message = {"role": "assistant", "content": reply if isinstance(reply, str) else json.dumps(reply)}
            self._send(200, {"choices": [{"index": 0, "message": message, "finish_reason": server.finish}]})

    def _send(self, status, content, headers=()):
        self.send_response(status)
        for header in {"Content-Type": "application/json", **dict(headers)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def stand_in():
    with StandInTeacher() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
