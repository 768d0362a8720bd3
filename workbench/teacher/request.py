"""What a teacher is asked, and what it answers."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

from workbench.replies.parsing import Message, Tools, strict_json

_CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True)
class TeacherRequest:
    messages: list[Message]
    tools: Tools = None
    fields: dict[str, Any] | None = None  # the JSON schema of each field, where the reply is to be a JSON object
    temperature: float = 0.0
    seed: int = 0  # requests that differ in nothing else get separate answers
    variables: dict[str, Any] | None = None  # for the chat template

    @classmethod
    def form(cls, prompt: str, fields: dict[str, Any], temperature: float = 0.0, seed: int = 0) -> Self:
        """A single prompt that is answered by filling in the fields."""
        return cls([{"role": "user", "content": prompt}], None, fields, temperature, seed)

    @property
    def schema(self) -> dict[str, Any] | None:
        if not self.fields:
            return None
        required = list(self.fields)
        return {"type": "object", "properties": self.fields, "required": required, "additionalProperties": False}

    @property
    def estimated_tokens(self) -> int:
        return sum(len(str(part)) for part in [*self.messages, *(self.tools or ())]) // _CHARACTERS_PER_TOKEN


@dataclass(frozen=True)
class Answer:
    message: Message | None
    fault: str | None = None  # why the message is missing or not whole, in words that are the same for its kind

    def filled(self, request: TeacherRequest) -> dict[str, Any] | None:
        """The fields of the request's form, or None unless all are there and of the right kind."""
        content = self.message["content"] or "" if self.message and not self.fault else ""
        try:  # without a schema, models put words or a code fence around it
            value = strict_json(content[content.index("{") : content.rindex("}") + 1])
        except ValueError:
            return None
        for name, schema in (request.fields or {}).items():
            given = value.get(name)
            if not (given in schema["enum"] if "enum" in schema else isinstance(given, str) and given.strip()):
                return None
        return value


CUT_OFF = "the reply was cut off at its limit of tokens"
TOO_LONG = "the prompt is too long for the model"
NOT_THE_FORM = "the reply is not in the form that was asked for"


class Backend(Protocol):
    """Where the answers come from."""

    @property
    def name(self) -> str:
        """For people. It holds no path and no key."""

    @property
    def identity(self) -> str:
        """The same as long as the same request would get the same answer."""

    def answer(self, requests: Sequence[TeacherRequest]) -> Generator[tuple[int, Answer], None, None]:
        """Each request's index with its answer, as they arrive."""

    def close(self) -> None: ...


def text_field(longest: int) -> dict[str, Any]:
    """The limit keeps a small model from writing on and on."""
    return {"type": "string", "minLength": 1, "maxLength": longest}
