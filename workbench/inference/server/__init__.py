"""A model behind HTTP. This is the core: it admits requests, queues them for the model, and streams what comes back.

HTTP runs in a thread of its own, and hands jobs to the thread that owns the model. Each protocol is a file beside this
one, and a line in `PROTOCOLS`.
"""

import asyncio
import dataclasses
import functools
import json
import logging
import queue
import secrets
import socket
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from typing import cast

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response as HttpResponse
from starlette.responses import StreamingResponse
from starlette.routing import Route

from workbench.config.chat import LoadSettings, ReplySettings, ServeSettings
from workbench.data.records import BadRow, parse_json
from workbench.engines.protocol import Prefill
from workbench.errors import InputError
from workbench.inference.model import Model
from workbench.inference.server.chat_completions import ChatCompletion, TextCompletion
from workbench.inference.server.jobs import Event, Job
from workbench.inference.server.messages import Messages
from workbench.inference.server.protocol import Answer, ApiError, Delta, Exchange, Json
from workbench.inference.server.recording import Recorder
from workbench.inference.server.responses import Response
from workbench.inference.source import Source
from workbench.loopback import LOOPBACK, is_own_request
from workbench.progress import OnProgress, ignore

log = logging.getLogger(__name__)

PROTOCOLS: tuple[type[Exchange], ...] = (ChatCompletion, TextCompletion, Response, Messages)

BASE = "base"  # the name under which the untuned model answers
TUNED = "tuned"  # a second name for the model. Agents write the name into their prompts, so they all get this one.
_COUNT_TOKENS = "/v1/messages/count_tokens"
LARGEST_BODY = 32 * 2**20
_MOST_WAITING = 64
_KEEP_ALIVE_SECONDS = 5
_Events = AsyncGenerator[Event | None, None]


class Server:
    """Takes its address at once, so that a bad one is known before a model is loaded."""

    def __init__(
        self, host: str, port: int, key: str | None, defaults: ReplySettings, settings: ServeSettings | None = None
    ) -> None:
        self._shared, self._key, self._defaults = host not in LOOPBACK, key, defaults
        self._settings = settings or ServeSettings()
        self._recorder = None if self._settings.record is None else Recorder(self._settings.record)
        if self._shared and not key:
            raise InputError("--host", f"others can reach {host}, so a key is needed", "Set WORKBENCH_API_KEY.")
        try:
            self._socket = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except (OSError, OverflowError) as error:
            what = f"the server can't listen there ({getattr(error, 'strerror', None) or error})"
            raise InputError(f"{host}:{port}", what, "Choose another port, or check the address.") from None
        self.address = f"http://{f'[{host}]' if ':' in host else host}:{self._socket.getsockname()[1]}/v1"
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._models: dict[str, Json] = {}
        self._name = ""

    def load(self, source: Source, loading: LoadSettings, on_progress: OnProgress = ignore) -> Model:
        """The model to `serve`, with this server's context length."""
        model = Model(source, loading, on_progress)
        if self._settings.context_length:
            model.set_context(self._settings.context_length)
        elif model.context < model.longest_context:
            log.info("Memory holds a context of %d of the model's %d tokens.", model.context, model.longest_context)
        return model

    def serve(self, model: Model, name: str) -> None:
        """Answer one request after another until `stop`. Call it in the thread that loaded the model."""
        self._name = name
        self._models = {listed: _describe(listed, model) for listed in ([name, BASE] if model.base_name else [name])}
        routes = [
            Route("/v1/models", self._list_models),
            Route("/v1/models/{name:path}", self._show_model),
            Route(_COUNT_TOKENS, self._count_tokens, methods=["POST"]),
            *(Route(kind.path, functools.partial(self._answer, kind), methods=["POST"]) for kind in PROTOCOLS),
        ]
        handlers = dict.fromkeys((ApiError, HTTPException, ClientDisconnect, Exception), _error_response)
        app = Starlette(routes=routes, exception_handlers=handlers)
        http = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none"))
        thread = threading.Thread(target=http.run, args=([self._socket],), daemon=True)
        thread.start()
        try:
            while job := self._next_job():
                job.run(model, self._recorder)
        finally:
            http.should_exit = http.force_exit = True
            thread.join(5)

    def _next_job(self) -> Job | None:
        """Python misses a Ctrl-C that comes just as a wait begins, until that wait ends."""
        while True:
            with suppress(queue.Empty):
                return self._jobs.get(timeout=1)

    def stop(self) -> None:
        """From any thread."""
        self._jobs.put(None)

    def close(self) -> None:
        self._socket.close()

    async def _list_models(self, http: HttpRequest) -> HttpResponse:
        self._admit(http)
        return _json_response({"object": "list", "data": list(self._models.values()), "has_more": False})

    async def _show_model(self, http: HttpRequest) -> HttpResponse:
        self._admit(http)
        return _json_response(self._model(http.path_params["name"]))

    async def _count_tokens(self, http: HttpRequest) -> HttpResponse:
        self._admit(http)
        async with aclosing(self._events(Messages(await _body(http), self._defaults), http, count_only=True)) as events:
            counted = await _next_event(events)
        if isinstance(counted, ApiError):
            raise counted
        return _json_response({"input_tokens": cast(Prefill, counted).total})

    async def _answer(self, kind: type[Exchange], http: HttpRequest) -> HttpResponse:
        self._admit(http)
        exchange = kind(await _body(http), self._defaults)
        events = self._events(exchange, http)
        event = await _next_event(events)  # a request that is refused still gets its status code
        if exchange.stream and (not isinstance(event, ApiError) or exchange.refuses_in_stream(event)):
            return StreamingResponse(_stream(exchange, event, events), media_type="text/event-stream")
        async with aclosing(events):
            while not isinstance(event, Answer | ApiError):
                event = await _next_event(events)
        if isinstance(event, ApiError):
            raise event
        return _json_response(exchange.whole(event))

    def _admit(self, http: HttpRequest) -> None:
        if not is_own_request(http.headers, self._shared):
            raise ApiError(403, "This server answers only at its own address, and no web page.")
        offered = http.headers.get("authorization", "").removeprefix("Bearer "), http.headers.get("x-api-key", "")
        if self._key and not any(secrets.compare_digest(key.encode("latin-1"), self._key.encode()) for key in offered):
            raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")

    def _model(self, name: str) -> Json:
        if name not in self._models and name != TUNED:
            choices = " or ".join(map(repr, self._models))
            raise ApiError(404, f"There is no model {name!r} here. Ask for {choices}.", "model", "model_not_found")
        return self._models.get(name) or self._models[self._name]

    async def _events(self, exchange: Exchange, http: HttpRequest, count_only: bool = False) -> _Events:
        """What the job delivers, and None after each silence. When the client goes away, the model stops."""
        base, request = self._model(exchange.model)["id"] != self._name, exchange.request
        if self._jobs.qsize() >= _MOST_WAITING:
            raise ApiError(429, "Too many requests are waiting for the model.", code="rate_limit_exceeded")
        required = request.requirements
        if not self._settings.constrain and (required.calls, required.tool_names, required.json_schema) == (
            "auto",
            None,
            None,
        ):
            request = dataclasses.replace(request, requirements=dataclasses.replace(required, calls="free"))
        loop, arrived = asyncio.get_running_loop(), asyncio.Queue[Event]()
        job = Job(request, base, lambda event: loop.call_soon_threadsafe(arrived.put_nowait, event), count_only)

        async def notice_leaving() -> None:
            await http.receive()  # after the body, only the disconnection is left to come
            job.abandoned = True
            arrived.put_nowait(ApiError(400, "The client has left."))

        watcher = asyncio.create_task(notice_leaving())
        self._jobs.put(job)
        try:
            while True:
                try:
                    yield await asyncio.wait_for(arrived.get(), _KEEP_ALIVE_SECONDS)
                except TimeoutError:
                    yield None
        finally:
            job.abandoned = True
            watcher.cancel()


async def _next_event(events: _Events) -> Event:
    while (event := await anext(events)) is None:
        pass
    return event


async def _stream(exchange: Exchange, event: Event | None, later: _Events) -> AsyncIterator[str]:
    async with aclosing(later):
        while True:
            if isinstance(event, Prefill):
                written = exchange.begin(event)
            elif isinstance(event, Delta):
                written = exchange.delta(event)
            elif isinstance(event, Answer):
                written = exchange.end(event)
            else:
                written = exchange.failure(event) if event else exchange.keep_alive()
            names = [f"event: {part['type']}\n" if exchange.names_events else "" for part in written]
            lines = [f"{name}data: {json.dumps(part)}\n\n" for name, part in zip(names, written, strict=True)]
            yield "".join(lines) or ": waiting\n\n"
            if isinstance(event, Answer | ApiError):
                break
            event = await anext(later)
    yield exchange.last_line


async def _body(http: HttpRequest) -> Json:
    body = bytearray()
    async for piece in http.stream():
        body += piece
        if len(body) > LARGEST_BODY:
            raise ApiError(413, f"The request is larger than {LARGEST_BODY // 2**20} MiB.")
    return read_body(bytes(body))


def read_body(body: bytes) -> Json:
    try:
        given = parse_json(body.decode())
    except (ValueError, BadRow) as error:
        raise ApiError(400, f"The body is not valid JSON ({error}).") from None
    if not isinstance(given, dict):
        raise ApiError(400, "The body must be a JSON object.")
    return given


def _describe(name: str, model: Model) -> Json:
    """With the fields that OpenAI's and Anthropic's clients read, and the context under each of its usual names."""
    now = time.time()
    openai = {"id": name, "object": "model", "created": int(now), "owned_by": "workbench"}
    anthropic = {"type": "model", "display_name": name, "created_at": time.strftime("%FT%TZ", time.gmtime(now))}
    return openai | anthropic | dict.fromkeys(("context_length", "max_model_len", "max_input_tokens"), model.context)


def _json_response(content: Json, status: int = 200) -> HttpResponse:
    return HttpResponse(json.dumps(content), status, media_type="application/json")


async def _error_response(http: HttpRequest, error: Exception) -> HttpResponse:
    if isinstance(error, HTTPException):
        paths = ", ".join(["/v1/models", *(kind.path for kind in PROTOCOLS)])
        error = ApiError(error.status_code, f"{error.detail}. This server has {paths} and {_COUNT_TOKENS}.")
    elif not isinstance(error, ApiError):
        error = ApiError(500, f"The server failed ({type(error).__name__}).")
    kind = next((kind for kind in PROTOCOLS if http.url.path.startswith(kind.path)), Exchange)
    return _json_response(kind.error_body(error), error.status)
