"""What the server's core asks of a protocol, and the parts of a request that all protocols read alike."""

import dataclasses
import functools
import json
import logging
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

from workbench.config.chat import ReplySettings
from workbench.data.logs.log import logged_call
from workbench.data.records import BadRow, excerpt
from workbench.data.schemas.messages import conversation
from workbench.engines.protocol import Prefill
from workbench.errors import InputError
from workbench.inference.constraints import Requirements
from workbench.inference.conversation import Reply, read_tools
from workbench.inference.model import Request
from workbench.inference.server.unread import ACCEPTED, REFUSED
from workbench.replies.call_formats import Message, Tools, functions_by_name

log = logging.getLogger(__name__)

Json = dict[str, Any]
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


class ApiError(Exception):
    """A refusal or a failure, which each protocol words in its own shape."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.code = status, message, param, code


@dataclass(frozen=True)
class Token:
    """A token of the reply with its log-probability."""

    piece: bytes
    logprob: float
    rivals: tuple["Token", ...] = ()

    @property
    def text(self) -> str:
        return self.piece.decode(errors="replace")


@dataclass(frozen=True)
class Delta:
    """What is new in a growing reply. Calls are held back until the reply is whole."""

    reasoning: str
    content: str
    tokens: list[Token]


@dataclass(frozen=True)
class Answer:
    """A whole reply."""

    reasoning: str
    content: str
    calls: list[Json]  # each with `name` and `arguments`
    tokens: list[Token]
    reply: Reply  # how it ended, and its counts


class Parameters:
    """A request's body, which notes the parameters that have been read, so that none is ignored unseen."""

    def __init__(self, body: Json, within: str = "") -> None:
        self._given = {name: value for name, value in body.items() if value is not None}
        self._unread, self._within = set(self._given), within

    def get(self, name: str, kind: Any = object, default: Any = None) -> Any:
        self._unread.discard(name)
        value = self._given.get(name, default)
        if value is not None and not isinstance(value, kind):
            raise self.refusal(name, f"can't be {excerpt(value)}")
        return value

    def section(self, name: str) -> "Parameters":
        """An object within the body."""
        return Parameters(self.get(name, dict, {}), f"{self._within}{name}.")

    def only(self, name: str, *supported: Any) -> None:
        """Refuse the parameter unless it is absent or has one of these values."""
        if (value := self.get(name)) is not None and value not in supported:
            allowed = " or ".join(map(json.dumps, supported))
            what = f"is supported only as {allowed}" if supported else "is not supported on this route"
            raise self.refusal(name, what, "unsupported_value")

    def refusal(self, name: str, what: str, code: str | None = None) -> ApiError:
        return ApiError(400, f"{self._within}{name} {what}.", self._within + name, code)

    def settings(self, defaults: ReplySettings, spellings: Mapping[str, str]) -> ReplySettings:
        """`spellings` maps the protocol's own names to those of the settings."""
        for param, name in {**{name: name for name in (*_SAMPLING, "seed")}, **spellings}.items():
            if (value := self.get(param)) is None:
                continue
            try:
                defaults = defaults.replace(**{name: value % 2**31 if name == "seed" and type(value) is int else value})
            except InputError as error:
                raise ApiError(400, str(InputError(param, error.what, error.fix)), param) from None
        return defaults

    def finish(self) -> None:
        """Refuse what is known to change a reply. Agents add parameters with every release, so others only warn."""
        for name in sorted(self._unread.intersection(REFUSED)):
            self.only(name, *REFUSED[name])
        for name in sorted(self._unread - ACCEPTED):
            warn_once(f"Requests have the parameter {excerpt(name)}, which this server doesn't know and ignores.")


class Exchange(ABC):
    """One request and its answer in some protocol. A stream is `begin`, any number of `delta`, and `end`."""

    path: ClassVar[str]
    last_line: ClassVar[str] = ""  # of a stream
    names_events: ClassVar[bool] = True  # whether a stream's events have their `type` in an `event:` line

    def __init__(self, body: Json, defaults: ReplySettings) -> None:
        given = Parameters(body)
        self.model: str = given.get("model", str)
        if self.model is None:
            raise ApiError(400, "Give a model that /v1/models lists.", "model")
        self.stream: bool = given.get("stream", bool, False)
        self.request = self.read(given, defaults)
        given.finish()

    @abstractmethod
    def read(self, given: Parameters, defaults: ReplySettings) -> Request: ...

    @abstractmethod
    def whole(self, answer: Answer) -> Json:
        """The body of a response that is not streamed."""

    @abstractmethod
    def begin(self, prefill: Prefill) -> list[Json]: ...

    @abstractmethod
    def delta(self, delta: Delta) -> list[Json]: ...

    @abstractmethod
    def end(self, answer: Answer) -> list[Json]: ...

    def keep_alive(self) -> list[Json]:
        """For a long silence. Without any event, the stream gets a comment."""
        return []

    def failure(self, error: ApiError) -> list[Json]:
        """The events that end a stream which has begun."""
        return [self.error_body(error)]

    def refuses_in_stream(self, error: ApiError) -> bool:
        """Whether clients expect this refusal as `failure` events, although nothing has been sent yet."""
        return False

    @staticmethod
    def error_body(error: ApiError) -> Json:
        """OpenAI's shape."""
        kind = "server_error" if error.status >= 500 else "invalid_request_error"
        return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def read_messages(given: Any, param: str) -> list[Message]:
    """Canonical messages, made by the very reader that training uses."""
    if not isinstance(given, list) or not given or not all(isinstance(message, dict) for message in given):
        raise ApiError(400, "Give a list of at least one message.", param)
    with malformed(param):
        # As context, an earlier reply may be empty.
        messages = conversation([item | {"weight": 0} if item.get("role") == "assistant" else item for item in given])
    return [{key: value for key, value in message.items() if key != "weight"} for message in messages]


def read_tool_definitions(given: list[Any], kinds: tuple[str | None, ...]) -> Tools:
    """Tools of other kinds, such as web search, are run by a provider's servers. Agents offer them unasked."""
    with malformed("tools"):
        for tool in given:
            if tool.get("type") not in kinds:
                warn_once(f"Requests offer the hosted tool {excerpt(tool['type'])}, which the model is not told of.")
        return read_tools([tool for tool in given if tool.get("type") in kinds], "tools")


def repaired_arguments(arguments: Any) -> Json:
    """A model's broken JSON must not end the conversation. It is kept as a call's `input`, as in a log."""
    return logged_call("any", arguments, None)["function"]["arguments"]


def with_tools(request: Request, tools: Tools, choice: str, names: list[str] | None, parallel: bool) -> Request:
    """`choice` is "none", "auto" or "required", and `names` are the tools that it allows."""
    if choice not in ("none", "auto", "required"):
        raise ApiError(400, f"tool_choice can't be {excerpt(choice)}.", "tool_choice", "unsupported_value")
    if unknown := [name for name in names or () if name not in functions_by_name(tools)]:
        raise ApiError(400, f"tool_choice names {excerpt(unknown[0])}, which is not among the tools.", "tool_choice")
    if choice == "required" and not (tools if names is None else names):
        raise ApiError(400, "tool_choice requires a call, but there are no tools.", "tool_choice")
    if choice == "none" or not tools or names == []:
        return request
    calls: Any = choice
    allowed = None if names is None else tuple(names)
    requirements = dataclasses.replace(request.requirements, calls=calls, tool_names=allowed, parallel_calls=parallel)
    return dataclasses.replace(request, tools=tools, requirements=requirements)


def read_format(given: Json | None, param: str) -> Requirements:
    """OpenAI's `response_format` or `text.format`, or Anthropic's `output_config.format`."""
    kind = (given or {}).get("type", "text")
    if given is None or kind == "text":
        return Requirements()
    if kind == "json_object":
        return Requirements(json_schema={"type": "object"})
    with malformed(param):
        schema = given.get("json_schema", given).get("schema")
    if kind != "json_schema" or not isinstance(schema, dict):
        raise ApiError(400, f"{param} must be text, json_object, or json_schema with a schema.", param)
    return Requirements(json_schema=schema)


def thinking_for(effort: str | None) -> str:
    """A template has only a switch, so every effort but "none" turns it on."""
    if effort is None:
        return "auto"
    return "off" if effort == "none" else "on"


def new_id(prefix: str) -> str:
    return f"{prefix}{uuid.uuid4().hex[:24]}"


@contextmanager
def malformed(param: str) -> Iterator[None]:
    """Lets a protocol assume the shape of a parameter."""
    try:
        yield
    except BadRow as bad:
        raise ApiError(400, str(InputError(param, bad.what.replace("trained", "read"), bad.fix)), param) from None
    except InputError as error:
        raise ApiError(400, str(error), param) from None
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else "a field has an unexpected value"
        raise ApiError(400, f"{param} is malformed: {cause}.", param) from None


@functools.lru_cache(256)
def warn_once(message: str) -> None:
    log.warning("%s", message)
