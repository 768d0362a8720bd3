"""A model behind OpenAI's API. HTTP runs in its own thread, and hands requests to the one that owns the model."""

import asyncio
import json
import logging
import queue
import secrets
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import closing, suppress
from dataclasses import dataclass

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from workbench.config.chat import ReplySettings
from workbench.errors import Failure, InputError
from workbench.inference.conversation import Reply
from workbench.inference.model import Model, TooLong
from workbench.inference.server.chat_completions import ApiError, Completion, Json
from workbench.loopback import LOOPBACK, is_own_request

log = logging.getLogger(__name__)

BASE = "base"  # the name under which the untuned model answers
_LARGEST_BODY = 32 * 2**20
_MOST_WAITING = 64


@dataclass
class _Job:
    completion: Completion
    deliver: Callable[[Reply | ApiError], object]
    abandoned: bool = False


class Server:
    def __init__(self, host: str, port: int, key: str | None, defaults: ReplySettings) -> None:
        """Takes the address at once, so that a bad one is known before a model is loaded."""
        self._shared, self._key, self._defaults = host not in LOOPBACK, key, defaults
        if self._shared and not key:
            raise InputError("--host", f"others can reach {host}, so a key is needed", "Set WORKBENCH_API_KEY.")
        try:
            self._socket = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except (OSError, OverflowError) as error:
            what = f"the server can't listen there ({getattr(error, 'strerror', None) or error})"
            raise InputError(f"{host}:{port}", what, "Choose another --port or --host.") from None
        self.address = f"http://{f'[{host}]' if ':' in host else host}:{self._socket.getsockname()[1]}/v1"
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._models: dict[str, Json] = {}

    def serve(self, model: Model, name: str) -> None:
        """Answer one request after another until `stop`. Call it in the thread that loaded the model."""
        names = [name, BASE] if model.base_name else [name]
        about = {"object": "model", "created": int(time.time()), "owned_by": "workbench"}
        self._models = {one: {"id": one, **about} for one in names}
        routes = [
            Route("/v1/models", self._list_models),
            Route("/v1/models/{name:path}", self._show_model),
            Route("/v1/chat/completions", self._complete, methods=["POST"]),
        ]
        handlers = dict.fromkeys((ApiError, HTTPException, ClientDisconnect, Exception), _error_response)
        app = Starlette(routes=routes, exception_handlers=handlers)
        http = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none"))
        thread = threading.Thread(target=http.run, args=([self._socket],), daemon=True)
        thread.start()
        try:
            while job := self._jobs.get():
                _answer(job, model, base=job.completion.model != name)
        finally:
            http.should_exit = http.force_exit = True
            thread.join(5)

    def stop(self) -> None:
        self._jobs.put(None)

    def close(self) -> None:
        self._socket.close()

    async def _list_models(self, request: Request) -> Response:
        self._admit(request)
        return _json_response({"object": "list", "data": list(self._models.values())})

    async def _show_model(self, request: Request) -> Response:
        self._admit(request)
        return _json_response(self._model(request.path_params["name"]))

    async def _complete(self, request: Request) -> Response:
        self._admit(request)
        completion = Completion.read(await _body(request), self._defaults)
        self._model(completion.model)
        replies = self._replies(completion, request)
        reply = await anext(replies)  # a request that is refused still gets its status code
        if completion.stream:
            return StreamingResponse(_events(completion, reply, replies), media_type="text/event-stream")
        async for later in replies:
            reply = later
        return _json_response(completion.whole(reply))

    def _admit(self, request: Request) -> None:
        if not is_own_request(request.headers, self._shared):
            raise ApiError(403, "This server answers only at its own address, and no web page.")
        given = request.headers.get("authorization", "").removeprefix("Bearer ")
        if self._key and not secrets.compare_digest(given.encode("latin-1"), self._key.encode()):
            raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")

    def _model(self, name: str) -> Json:
        if name not in self._models:
            choices = " or ".join(map(repr, self._models))
            raise ApiError(404, f"There is no model {name!r} here. Ask for {choices}.", "model", "model_not_found")
        return self._models[name]

    async def _replies(self, completion: Completion, request: Request) -> AsyncIterator[Reply]:
        """The growing reply. When the client goes away, the model stops writing it."""
        if self._jobs.qsize() >= _MOST_WAITING:
            raise ApiError(429, "Too many requests are waiting for the model.", code="rate_limit_exceeded")
        loop, arrived = asyncio.get_running_loop(), asyncio.Queue[Reply | ApiError]()
        job = _Job(completion, lambda item: loop.call_soon_threadsafe(arrived.put_nowait, item))

        async def notice_leaving() -> None:
            await request.receive()  # after the body, only the disconnection is left to come
            job.abandoned = True
            arrived.put_nowait(ApiError(400, "The client has left."))

        watcher = asyncio.create_task(notice_leaving())
        self._jobs.put(job)
        try:
            while isinstance(item := await arrived.get(), Reply):
                yield item
                if item.finish:
                    return
            raise item
        finally:
            job.abandoned = True
            watcher.cancel()


def _answer(job: _Job, model: Model, base: bool) -> None:
    asked = job.completion
    try:
        with closing(model.reply(asked.messages, asked.tools, asked.settings, base)) as replies:
            while not job.abandoned and (reply := next(replies, None)):
                job.deliver(reply)
                if reply.finish:
                    log.info("%s: %d tokens in, %d out.", asked.model, reply.prompt_tokens, reply.tokens)
    except InputError as error:
        code = "context_length_exceeded" if isinstance(error, TooLong) else None
        job.deliver(ApiError(400, str(error), "messages", code))
    except Exception as error:  # one request's failure must not end the server
        log.error("A request failed: %s", error, exc_info=not isinstance(error, Failure))
        job.deliver(ApiError(500, str(error)))


async def _events(completion: Completion, reply: Reply, later: AsyncIterator[Reply]) -> AsyncIterator[str]:
    try:
        with suppress(StopAsyncIteration):
            while True:
                for chunk in completion.chunks(reply):
                    yield f"data: {json.dumps(chunk)}\n\n"
                reply = await anext(later)
    except ApiError as error:
        yield f"data: {json.dumps(error.body)}\n\n"
    yield "data: [DONE]\n\n"


async def _body(request: Request) -> bytes:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > _LARGEST_BODY:
            raise ApiError(413, f"The request is larger than {_LARGEST_BODY // 2**20} MiB.")
    return bytes(body)


def _json_response(content: Json, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}. This server has /v1/models and /v1/chat/completions.")
    elif not isinstance(error, ApiError):
        error = ApiError(500, f"The server failed ({type(error).__name__}).")
    return _json_response(error.body, error.status)
