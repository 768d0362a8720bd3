"""A teacher behind an OpenAI-style address. The `openai` client retries, and waits as long as a rate limit asks."""

import functools
import json
import queue
import threading
from collections.abc import Generator, Sequence
from typing import Any

import openai

from workbench.config.teacher import TeacherSettings
from workbench.data.images import embedded
from workbench.errors import Failure, InputError
from workbench.replies.parsing import Message, parse_reply, strict_json
from workbench.teacher.request import CUT_OFF, NOT_THE_FORM, TOO_LONG, Answer, TeacherRequest

KEY_VARIABLE = "WORKBENCH_TEACHER_KEY"
_GOES_ON = "The answers so far are kept, so the same job goes on from here."


class RemoteTeacher:
    def __init__(self, address: str, settings: TeacherSettings, key: str | None) -> None:
        self._address, self._settings, self._key = address.rstrip("/"), settings, key
        self._limit_name = "max_tokens"
        # The client would otherwise send the OPENAI_… variables of the environment to any address.
        unsent = (
            ["OpenAI-Organization", "OpenAI-Project"]
            if key
            else ["OpenAI-Organization", "OpenAI-Project", "Authorization"]
        )
        self._headers: Any = dict.fromkeys(unsent, openai.omit)
        self._client = openai.OpenAI(
            base_url=self._address,
            api_key=key or "none",
            timeout=settings.teacher_timeout,
            max_retries=settings.teacher_retries,
        )

    @functools.cached_property
    def name(self) -> str:
        if self._settings.teacher_model:
            return self._settings.teacher_model
        try:
            listed = self._client.with_options(max_retries=1).models.list(extra_headers=self._headers).data
        except openai.APIError as error:
            raise self._explained(error) from None
        except (AttributeError, ValueError):  # a web page, say
            listed = []
        if not listed:
            raise InputError(self._address, "lists no model", "Check the address, or give --teacher-model.")
        return listed[0].id

    @property
    def identity(self) -> str:
        settings = self._settings
        return f"{self._address} {self.name} {settings.teacher_max_tokens} {settings.teacher_schema}"

    def answer(self, requests: Sequence[TeacherRequest]) -> Generator[tuple[int, Answer], None, None]:
        """After a failure no request is started, but those under way are awaited, as they have been paid for."""
        waiting, stopped = iter(list(enumerate(requests))), threading.Event()
        arrived: queue.SimpleQueue[tuple[int, Answer] | Exception | None] = queue.SimpleQueue()

        def work() -> None:
            try:
                while not stopped.is_set() and (numbered := next(waiting, None)):
                    arrived.put((numbered[0], self._ask(numbered[1])))
            except Exception as error:
                stopped.set()
                arrived.put(error)
            arrived.put(None)

        failure, running = None, min(self._settings.teacher_requests, len(requests))
        for _ in range(running):  # not a ThreadPoolExecutor, for whose requests Ctrl-C would have to wait
            threading.Thread(target=work, daemon=True).start()
        try:
            while running:
                if (result := arrived.get()) is None:
                    running -= 1
                elif isinstance(result, Exception):
                    failure = failure or result
                else:
                    yield result
        finally:
            stopped.set()
        if failure:
            raise self._explained(failure) if isinstance(failure, openai.APIError) else failure

    def close(self) -> None:
        self._client.close()

    def _ask(self, request: TeacherRequest) -> Answer:
        limit_name = self._limit_name
        body: dict[str, Any] = {"model": self.name, "messages": list(map(_sent, request.messages))}
        body |= {
            "temperature": request.temperature,
            "seed": request.seed,
            limit_name: self._settings.teacher_max_tokens,
        }
        if request.tools:
            body["tools"] = request.tools
        if request.variables:
            body["extra_body"] = {"chat_template_kwargs": request.variables}
        if request.schema and self._settings.teacher_schema:
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "form", "schema": request.schema}}
        try:
            completion = self._client.chat.completions.create(**body, extra_headers=self._headers)
        except openai.BadRequestError as error:
            if limit_name == "max_tokens" and "max_completion_tokens" in error.message:  # OpenAI's newer name
                self._limit_name = "max_completion_tokens"
                return self._ask(request)
            if "context" in error.message.lower():
                return Answer(None, TOO_LONG)
            raise
        if not getattr(completion, "choices", None):
            raise Failure(f"{self._address} answers, but not with a chat completion. Check the address. {_GOES_ON}")
        choice = completion.choices[0]
        return Answer(None, CUT_OFF) if choice.finish_reason == "length" else _received(choice.message)

    def _explained(self, error: openai.APIError) -> Exception:
        said = " ".join((error.message.replace(self._key, "…") if self._key else error.message).split())[:300]
        if isinstance(error, openai.AuthenticationError | openai.PermissionDeniedError):
            return InputError(self._address, f"refuses the key ({said})", f"Give a valid one, in {KEY_VARIABLE}.")
        if isinstance(error, openai.NotFoundError):
            fix = "Check --teacher-model, and the address, which usually ends in /v1."
            return InputError(self._address, f"has no such model or route ({said})", fix)
        if isinstance(error, openai.BadRequestError):
            fix = "If it takes no JSON schema, add --no-teacher-schema."
            return InputError(self._address, f"refuses the request ({said})", fix)
        if isinstance(error, openai.APITimeoutError):
            return Failure(f"{self._address} did not answer in time. Raise --teacher-timeout. {_GOES_ON}")
        if isinstance(error, openai.APIConnectionError):
            return Failure(f"{self._address} can't be reached. Check that its server is running. {_GOES_ON}")
        return Failure(f"{self._address} keeps failing ({said}). Lower --teacher-requests, or try later. {_GOES_ON}")


def _sent(message: Message) -> Message:
    """A canonical message as the API spells it."""
    sent: Message = {key: message[key] for key in ("role", "content", "tool_call_id") if key in message}
    if isinstance(sent.get("content"), list):
        sent["content"] = [
            {"type": "image_url", "image_url": {"url": embedded(part["image"])}} if part["type"] == "image" else part
            for part in sent["content"]
        ]
    for number, call in enumerate(message.get("tool_calls", ())):
        function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
        sent.setdefault("tool_calls", []).append({"id": f"call_{number}"} | call | {"function": function})
    return sent


def _received(reply: Any) -> Answer:
    message = parse_reply(reply.content or "", None)
    if reasoning := getattr(reply, "reasoning_content", None) or getattr(reply, "reasoning", None):
        message["reasoning_content"] = reasoning
    try:
        for call in reply.tool_calls or ():
            function = {"name": call.function.name, "arguments": strict_json(call.function.arguments or "{}")}
            message.setdefault("tool_calls", []).append({"type": "function", "function": function})
    except ValueError:
        return Answer(None, NOT_THE_FORM)
    return Answer(message)
