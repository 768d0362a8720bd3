"""A request's work in the thread that owns the model: from a `Request` to deltas and an answer, in no protocol."""

import dataclasses
import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

from workbench.data.schemas.messages import text_of
from workbench.engines.protocol import Prefill
from workbench.errors import Failure, InputError
from workbench.inference.conversation import Reply, TokenLogprob
from workbench.inference.model import Model, Request, TooLong
from workbench.inference.server.protocol import Answer, ApiError, Delta, Token
from workbench.inference.server.recording import Recorder
from workbench.replies.parsing import Message, parse_reply, settled_part, split_reasoning

log = logging.getLogger(__name__)

Event = Prefill | Delta | Answer | ApiError  # an `Answer` or an `ApiError` is the last
_NO_IMAGE = "[An image, which this model can't see.]"


class _Abandoned(Exception):
    """The client has left."""


@dataclass
class Job:
    """`deliver` gets one `Prefill` once the request is accepted, then the rest. With `count_only`, that is all."""

    request: Request
    base: bool
    deliver: Callable[[Event], object]
    count_only: bool = False
    abandoned: bool = False
    _accepted: bool = False

    def run(self, model: Model, recorder: Recorder | None) -> None:
        try:
            if not model.renderer.takes_images:
                self.request = dataclasses.replace(
                    self.request, messages=list(map(_without_result_images, self.request.messages))
                )
            if self.count_only:
                self.deliver(Prefill(0, 0, len(model.prompt(self.request))))
            elif not self.abandoned:
                self._answer(model, recorder)
        except _Abandoned:
            log.info("A client left before its reply was written.")
        except TooLong as error:
            # Agents compact their conversation when they find their provider's words here.
            words = (
                f"prompt is too long: {error.tokens} tokens > {error.context - 1} maximum. "
                f"This model's maximum context length is {error.context} tokens. Shorten the conversation."
            )
            self.deliver(ApiError(400, words, "messages", "context_length_exceeded"))
        except InputError as error:
            self.deliver(ApiError(400, str(error), _parameter_of(error)))
        except Exception as error:  # one request's failure must not end the server
            log.error("A request failed: %s", error, exc_info=not isinstance(error, Failure))
            self.deliver(ApiError(500, str(error)))

    def _answer(self, model: Model, recorder: Recorder | None) -> None:
        sent, tokens, sent_tokens = {"reasoning_content": "", "content": ""}, list[Token](), 0
        with closing(model.stream(self.request, self.base, self._note_prefill)) as replies:
            for reply in replies:
                self._check_client()
                if reply.logprob and (reply.finish != "stop" or reply.stop_text):
                    tokens.append(_token(model, reply.logprob))
                message = self._message(reply)
                new = {key: message.get(key, "")[len(text) :] for key, text in sent.items()}
                if any(new.values()) or (reply.finish and len(tokens) > sent_tokens):
                    self.deliver(Delta(new["reasoning_content"], new["content"], tokens[sent_tokens:]))
                    sent, sent_tokens = {key: sent[key] + new[key] for key in sent}, len(tokens)
        counts = reply.prompt_tokens, reply.cached_tokens, reply.tokens
        log.info("%s: %d tokens in (%d cached), %d out.", "base" if self.base else model.name, *counts)
        if recorder and self.request.messages and not self.request.text:
            _record(recorder, self.request, message, reply)
        calls = [call["function"] for call in message.get("tool_calls", [])]
        self.deliver(Answer(message.get("reasoning_content", ""), message["content"], calls, tokens, reply))

    def _message(self, reply: Reply) -> Message:
        """As much of the reply as is sure."""
        request = self.request
        if request.text:  # the client joins it to its own text, so no space may be lost
            return {"role": "assistant", "content": reply.text}
        if not reply.finish:
            return settled_part(reply.text, request.tools)
        message = parse_reply(reply.text, request.tools)
        calls = message.pop("tool_calls", [])
        if calls and not request.tools:  # a client that offers no tools expects no calls
            return message | {"content": split_reasoning(reply.text)[1].strip()}
        if not request.requirements.parallel_calls:
            calls = calls[:1]
        return message | {"tool_calls": calls} if calls else message

    def _note_prefill(self, prefill: Prefill) -> None:
        self._check_client()
        if not self._accepted:
            self._accepted = True
            self.deliver(prefill)

    def _check_client(self) -> None:
        if self.abandoned:
            raise _Abandoned


def _without_result_images(message: Message) -> Message:
    """An agent's tool may return a screenshot, which then stays in every later request."""
    if message["role"] != "tool" or isinstance(message["content"], str):
        return message
    parts = [part if part["type"] == "text" else {"type": "text", "text": _NO_IMAGE} for part in message["content"]]
    return message | {"content": text_of(parts)}


def _parameter_of(error: InputError) -> str | None:
    known = {"The conversation": "messages", "The JSON schema": "response_format"}
    return known.get(error.where, error.where if error.where.isidentifier() else None)


def _token(model: Model, sampled: TokenLogprob) -> Token:
    rivals = tuple(Token(model.token_bytes(token), logprob) for token, logprob in sampled.likeliest)
    return Token(model.token_bytes(sampled.token), sampled.logprob, rivals)


def _record(recorder: Recorder, request: Request, message: Message, reply: Reply) -> None:
    is_empty = not (message["content"] or message.get("tool_calls"))
    try:
        recorder.add(request.messages, request.tools, message, cut_off=reply.finish == "length" or is_empty)
    except (OSError, InputError, Failure) as error:  # the client still gets its reply
        log.error("The conversation could not be recorded: %s", error)
