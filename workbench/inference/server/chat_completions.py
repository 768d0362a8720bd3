"""OpenAI's chat completions: what a request means, and how a reply is written back."""

import json
import time
import uuid
from dataclasses import dataclass, field
from typing import Any, Self

from workbench.config.chat import ReplySettings
from workbench.data.records import BadRow, parse_json
from workbench.data.schemas.messages import conversation
from workbench.errors import InputError
from workbench.inference.conversation import Reply, read_tools
from workbench.replies.parsing import Message, Tools, parse_reply, settled_part, split_reasoning

Json = dict[str, Any]

# Parameters that would change the reply, with the values that are honoured. Others, such as `user`, change nothing.
_HONOURED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "logprobs": (False,),
    "logit_bias": ({},),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
    "functions": ([],),
    "stream": (True, False),
}
_SETTINGS = {name: name for name in ("temperature", "top_p", "top_k", "stop", "seed", "max_tokens")} | {
    "max_completion_tokens": "max_tokens"
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


@dataclass
class Completion:
    """One request, and what has been sent in answer to it."""

    model: str
    messages: list[Message]
    tools: Tools
    settings: ReplySettings
    stream: bool
    with_usage: bool  # in a stream
    one_call: bool
    id: str = field(default_factory=lambda: f"chatcmpl-{uuid.uuid4().hex}")
    created: int = field(default_factory=lambda: int(time.time()))
    _sent: Message = field(default_factory=dict)

    @classmethod
    def read(cls, body: bytes, defaults: ReplySettings) -> Self:
        try:
            given = parse_json(body.decode())
        except (ValueError, BadRow) as error:
            raise ApiError(400, f"The body is not valid JSON ({error}).") from None
        if not isinstance(given, dict):
            raise ApiError(400, "The body must be a JSON object.")
        given = {name: value for name, value in given.items() if value is not None}
        if not isinstance(given.get("model"), str):
            raise ApiError(400, "Give a model that /v1/models lists.", "model")
        for name, honoured in _HONOURED.items():
            if name in given and given[name] not in honoured:
                allowed = " or ".join(map(json.dumps, honoured))
                raise ApiError(400, f"This server supports {name} only as {allowed}.", name, "unsupported_value")
        options = given.get("stream_options")
        return cls(
            model=given["model"],
            messages=_messages(given.get("messages")),
            tools=None if given.get("tool_choice") == "none" else _tools(given.get("tools")),
            settings=_settings(given, defaults),
            stream=bool(given.get("stream")),
            with_usage=isinstance(options, dict) and bool(options.get("include_usage")),
            one_call=given.get("parallel_tool_calls") is False,
        )

    def whole(self, reply: Reply) -> Json:
        message, finish = self._message(reply)
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": finish}
        return self._envelope("chat.completion", [choice]) | {"usage": _usage(reply)}

    def chunks(self, reply: Reply) -> list[Json]:
        """What is new in a growing reply. A tool call is held back until it is whole."""
        message, finish = self._message(reply) if reply.finish else (settled_part(reply.text, self.tools), None)
        delta: Json = {} if self._sent else {"role": "assistant", "content": ""}
        for key in ("reasoning_content", "content"):
            if new := (message.get(key) or "").removeprefix(self._sent.get(key, "")):
                delta[key] = new
            self._sent[key] = message.get(key) or ""
        if "tool_calls" in message:
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(message["tool_calls"])]
        choices: list[Json] = [{"delta": delta, "finish_reason": None}] if delta else []
        choices += [{"delta": {}, "finish_reason": finish}] if finish else []
        chunks = [self._envelope("chat.completion.chunk", [{"index": 0, **choice}]) for choice in choices]
        if finish and self.with_usage:
            chunks.append(self._envelope("chat.completion.chunk", []) | {"usage": _usage(reply)})
        return chunks

    def _message(self, reply: Reply) -> tuple[Message, str | None]:
        message = parse_reply(reply.text, self.tools)
        calls = message.pop("tool_calls", [])[: 1 if self.one_call else None]
        if not calls:
            return message, reply.finish
        if not self.tools:  # a client that offers no tools expects no calls
            return message | {"content": split_reasoning(reply.text)[1].strip()}, reply.finish
        message |= {"content": message["content"] or None, "tool_calls": [_call(call["function"]) for call in calls]}
        return message, "tool_calls" if reply.finish == "stop" else reply.finish

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model, "choices": choices}


def _messages(given: Any) -> list[Message]:
    if not isinstance(given, list) or not given or not all(isinstance(message, dict) for message in given):
        raise ApiError(400, "Give a list of at least one message.", "messages")
    try:
        # As context, an earlier reply may be empty.
        return conversation([message | {"weight": 0} for message in given])
    except BadRow as bad:
        raise ApiError(
            400, str(InputError("messages", bad.what.replace("trained", "read"), bad.fix)), "messages"
        ) from None


def _tools(given: Any) -> Tools:
    try:
        return read_tools(given, "tools")
    except InputError as error:
        raise ApiError(400, str(error), "tools") from None


def _settings(given: Json, settings: ReplySettings) -> ReplySettings:
    for param, name in _SETTINGS.items():
        if param in given:
            value = given[param] % 2**31 if name == "seed" and isinstance(given[param], int) else given[param]
            try:
                settings = settings.replace(**{name: value})
            except InputError as error:
                raise ApiError(400, str(InputError(param, error.what, error.fix)), param) from None
    return settings


def _call(function: Json) -> Json:
    written = {"name": function["name"], "arguments": json.dumps(function["arguments"], ensure_ascii=False)}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": written}


def _usage(reply: Reply) -> Json:
    total = reply.prompt_tokens + reply.tokens
    return {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.tokens, "total_tokens": total}
