"""Decides which requests reach Gradio at all."""

import json
import re
from dataclasses import dataclass
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from workbench.loopback import is_own_request

# Whatever a reply or a row holds, the browser loads nothing from elsewhere.
_POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:"
# The routes that the page and its login use. Among Gradio's others, some fetch addresses or write files for anyone.
_ROUTES = re.compile(
    r"/(|config|login|theme\.css|favicon\.ico|manifest\.json|(assets|static|svelte)/.+)"
    r"|/gradio_api/(info|app_id|startup-events|queue/(join|data)|run/\w+|heartbeat/[\w-]+|cancel|reset"
    r"|upload|upload_progress|file=.+)",
    re.DOTALL,
)
_LARGEST_EVENT = 2**26
_FORM_ROOM = 2**16  # for what surrounds a file in an upload


class _Refused(Exception):
    """With a message and an HTTP status."""


@dataclass(frozen=True)
class Guard:
    """ASGI middleware."""

    app: ASGIApp
    shared: bool  # it goes by names that it can't know
    framed: bool  # other sites may show it in a frame
    largest_upload: int | None  # bytes; None for the owner alone, whose requests are taken as they come

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                policy = _POLICY if self.framed else f"{_POLICY}; frame-ancestors 'self'"
                message["headers"] = [*message.get("headers", ()), (b"content-security-policy", policy.encode())]
            await send(message)

        if scope["type"] == "websocket":  # the page opens none
            return await send({"type": "websocket.close"})
        try:
            if scope["type"] == "http":
                receive = await self._admit(Request(scope, receive))
        except _Refused as refusal:
            await PlainTextResponse(*refusal.args)(scope, receive, send)
        except ClientDisconnect:
            pass
        else:
            await self.app(scope, receive, send_with_policy)

    async def _admit(self, request: Request) -> Receive:
        """Returns the way to the request's body, which may have been read here."""
        if not is_own_request(request.headers, self.shared):
            raise _Refused("This app answers only its own page, at its own address.", 403)
        path = request.scope["path"]
        if not _ROUTES.fullmatch(path) or "://" in path:  # `file=` would redirect to an address
            raise _Refused("This app has no such page.", 404)
        if self.largest_upload is None or request.method != "POST":
            return request.receive
        largest = self.largest_upload + _FORM_ROOM
        if path.endswith("/gradio_api/upload"):
            _check_size(int(request.headers.get("content-length", largest + 1)), largest)
            return request.receive
        body = bytearray()
        async for piece in request.stream():
            body += piece
            _check_size(len(body), min(largest, _LARGEST_EVENT))
        _refuse_remote_files(body)
        unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]

        async def receive() -> Message:
            return unread.pop() if unread else await request.receive()

        return receive


def _check_size(size: int, largest: int) -> None:
    if size > largest:
        raise _Refused(f"That is more than the maximum allowed size of {largest // 2**20:,} MiB.", 413)


def _refuse_remote_files(body: bytearray) -> None:
    """Gradio would download, at any size, a file that an event names by its address."""

    def check(value: dict[str, Any]) -> None:
        if "://" in str(value.get("path")):
            raise _Refused("This app downloads no file. Upload it.", 403)

    try:
        json.loads(body, object_hook=check)
    except RecursionError:
        raise _Refused("That is nested too deeply.", 400) from None
    except ValueError:  # a form, as for the login
        pass
