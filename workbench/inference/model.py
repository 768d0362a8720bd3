"""A loaded model with its renderer: requests go in, and growing replies come out."""

import dataclasses
import functools
import json
import logging
import secrets
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from workbench.config.chat import LoadSettings, ReplySettings
from workbench.config.engine import EngineConfig
from workbench.data.examples import TokenSequence
from workbench.data.render import Renderer
from workbench.engines import load_for_inference, require_loadable
from workbench.engines.adapter import is_adapter, read_adapter, read_settings
from workbench.engines.heap import return_freed_memory
from workbench.engines.protocol import OnPrefill, Prefill, Sampling
from workbench.errors import InputError, OutOfMemory
from workbench.inference.constraints import Constraints, Requirements
from workbench.inference.conversation import Reply
from workbench.inference.sampling import Sampler, needs_sampler
from workbench.inference.source import Source
from workbench.models import context_length, model_config, model_folder
from workbench.models.base_weights import base_of
from workbench.models.rope import scaled_config
from workbench.progress import OnProgress, Progress, ignore
from workbench.public_names import public_name
from workbench.replies.parsing import Message, Tools, split_reasoning
from workbench.replies.streaming import GrowingText

log = logging.getLogger(__name__)

_NO_LIMIT = 2**31


@dataclass(frozen=True)
class Request:
    """All that decides a reply."""

    messages: list[Message]
    tools: Tools = None
    settings: ReplySettings = field(default_factory=ReplySettings)
    requirements: Requirements = field(default_factory=Requirements)
    thinking: str = "auto"  # "on" or "off" overrides the model's `--thinking`
    variables: dict[str, Any] = field(default_factory=dict)  # for the chat template
    text: str | list[int] = ""  # to be continued: the start of the reply, or without messages the whole prompt
    logit_bias: dict[int, float] = field(default_factory=dict)
    top_logprobs: int | None = None  # asks for log-probabilities, with this many rivals of each token


class TooLong(InputError):
    """A conversation that leaves no room for a reply."""

    def __init__(self, tokens: int, context: int) -> None:
        what = f"its {tokens} tokens leave no room in the model's context of {context}"
        super().__init__("The conversation", what, "Shorten or clear it.")
        self.tokens, self.context = tokens, context

    def __reduce__(self) -> tuple[Any, ...]:
        return TooLong, (self.tokens, self.context)


class Model:
    """Use it from the thread that loaded it: MLX binds its streams to a thread."""

    def __init__(self, source: Source, settings: LoadSettings, on_progress: OnProgress = ignore) -> None:
        self.name = source.name
        base = base_model(source, settings, on_progress)
        self.base_name = base and public_name(base)  # None for a model that was tuned from nothing known
        weights = base if base and is_adapter(Path(source.location)) else source.location
        self.renderer = load_renderer(source, settings)
        require_loadable(EngineConfig(model=weights, engine=settings.engine))
        model_folder(weights, on_progress=on_progress)
        on_progress(Progress(f"Loading {self.name}"))
        self.engine = load_for_inference(source.location, settings.engine, settings.dtype, settings.base_model or "")
        self.longest_context = context_length(scaled_config(model_config(weights), self.engine.config)) or _NO_LIMIT
        self._constraints_of = functools.lru_cache(8)(self._new_constraints)

    @functools.cached_property
    def context(self) -> int:
        """The tokens of the longest conversation: the model's limit, or fewer where memory holds no more."""
        return min(self.longest_context, self.engine.context_capacity)

    def set_context(self, length: int) -> None:
        """Apply `--context-length`."""
        if length > self.longest_context:
            what = f"{length} is more than the model's {self.longest_context} tokens"
            raise InputError("--context-length", what, f"Give {self.longest_context} or less.")
        if length > self.context:
            log.warning("Memory is estimated to hold a context of %d tokens. %d may exhaust it.", self.context, length)
        self.context = length

    def prompt(self, request: Request) -> TokenSequence:
        """The tokens that the model is to continue."""
        renderer = self._constraints(request).renderer
        if isinstance(request.text, list):
            return TokenSequence.prompt(self._checked_tokens(request.text, "prompt"))
        if not request.messages:
            text = request.text.removeprefix(renderer.decode(renderer.document_start))
            return TokenSequence.prompt(np.append(renderer.document_start, renderer.encoder.tokens(text)))
        prompt = renderer.prompt_sequence(request.messages, request.tools)
        if request.text:
            return prompt.followed_by(renderer.encoder.tokens(renderer.encoder.as_text(request.text, True)), False)
        return prompt

    def reply(
        self, messages: list[Message], tools: Tools, settings: ReplySettings, base: bool = False
    ) -> Generator[Reply, None, None]:
        """`stream` for a conversation, without constraints."""
        return self.stream(Request(messages, tools, settings), base)

    def stream(
        self, request: Request, base: bool = False, on_prefill: OnPrefill | None = None
    ) -> Generator[Reply, None, None]:
        """The reply after each of its tokens. With `base`, the untuned model gets the very same prompt."""
        writer, settings = self._writer(request), request.settings
        stops = tuple(self.renderer.stop_tokens)
        sampling = Sampling(writer.max_tokens, settings.temperature, settings.top_p, settings.top_k, stops, writer.seed)

        def note_prefill(progress: Prefill) -> None:
            writer.reply = dataclasses.replace(writer.reply, cached_tokens=progress.cached)
            if on_prefill:
                on_prefill(progress)

        choosers = None if writer.samples_on_device else [writer.choose]
        try:
            with closing(self.engine.sample([writer.prompt], sampling, base, choosers, note_prefill)) as tokens:
                for sampled in tokens:
                    yield writer.add(sampled.token)
                    if writer.reply.finish:
                        return
        except OutOfMemory:
            what = f"Out of memory with a conversation of {len(writer.prompt)} tokens. Shorten it."
            raise OutOfMemory(what) from None
        finally:
            return_freed_memory()

    def reply_batch(self, requests: Sequence[Request], base: bool = False) -> Iterator[tuple[int, Reply]]:
        """Each request's index and whole reply, as they finish. A reply doesn't depend on the others in its batch,
        and a batch that doesn't fit in memory is written in halves."""
        writers = [self._writer(request) for request in requests]
        longest = max((writer.max_tokens for writer in writers), default=1)
        sampling = Sampling(longest, stop_tokens=(*self.renderer.stop_tokens, _ReplyWriter.DONE))
        prompts, choosers = [writer.prompt for writer in writers], [writer.choose for writer in writers]
        try:
            for row, token, _ in self.engine.sample(prompts, sampling, base, choosers):
                if token != _ReplyWriter.DONE and writers[row].add(token).finish:
                    yield row, writers[row].reply
            return
        except OutOfMemory:
            if len(requests) == 1:
                raise
        left = [row for row, writer in enumerate(writers) if not writer.reply.finish]
        for half in (left[: len(left) // 2], left[len(left) // 2 :]):
            yield from ((half[row], reply) for row, reply in self.reply_batch([requests[row] for row in half], base))

    def token_bytes(self, token: int) -> bytes:
        """A token's text, which may be part of a character."""
        pieces = self._constraints_of("auto", "{}").vocabulary.pieces
        return pieces[token] if token < len(pieces) else b""

    def _writer(self, request: Request) -> "_ReplyWriter":
        prompt, constraints = self.prompt(request), self._constraints(request)
        if len(prompt) >= self.context:
            raise TooLong(len(prompt), self.context)
        if not len(prompt):
            raise InputError("prompt", "is empty", "Give a text to continue.")
        self._checked_tokens(list(request.logit_bias), "logit_bias")
        return _ReplyWriter(request, prompt, self.context - len(prompt), constraints)

    def _checked_tokens(self, tokens: list[int], where: str) -> list[int]:
        size = self.renderer.tokenizer.get_vocab_size()
        if not all(type(token) is int and 0 <= token < size for token in tokens):
            raise InputError(where, "holds what is not a token of this model", f"Give ids from 0 to {size - 1}.")
        return tokens

    def _constraints(self, request: Request) -> Constraints:
        return self._constraints_of(request.thinking, json.dumps(request.variables, sort_keys=True))

    def _new_constraints(self, thinking: str, variables: str) -> Constraints:
        thinking = self.renderer.thinking_mode if thinking == "auto" else thinking
        if thinking == self.renderer.thinking_mode and variables == "{}":
            return Constraints(self.renderer)
        return Constraints(self.renderer.variant(thinking, json.loads(variables)))


class _ReplyWriter:
    """One reply, from its tokens as they come."""

    DONE = -1  # in place of a token, for a row of a batch that has ended at a stop text or its own limit

    def __init__(self, request: Request, prompt: TokenSequence, room: int, constraints: Constraints) -> None:
        settings, self._renderer = request.settings, constraints.renderer
        self.prompt, self.max_tokens = prompt, min(settings.max_tokens, room)
        self.seed = secrets.randbelow(2**31) if settings.seed is None else settings.seed
        self.reply = Reply(prompt_tokens=len(prompt))
        self._is_chat, self._stops = bool(request.messages), settings.stop
        self._opening = self._renderer.replies.opening(prompt) if self._is_chat else ""
        self._text = GrowingText(self._renderer.decode, [*settings.stop, self._renderer.replies.closing])
        constraint = constraints.for_reply(request.requirements, request.tools, self._opening)
        self._sampler = Sampler(
            settings, prompt.tokens, self.seed, constraint, request.logit_bias, request.top_logprobs
        )
        steered = constraint or request.logit_bias or request.top_logprobs is not None
        self.samples_on_device = not steered and not needs_sampler(settings)
        self._started = 0.0

    def choose(self, logits: np.ndarray) -> int:
        return self.DONE if self.reply.finish else self._sampler(logits)

    def add(self, token: int) -> Reply:
        self._started = self._started or time.perf_counter()
        count, finish = self.reply.tokens + 1, None
        if token in self._renderer.stop_tokens:
            finish = "stop"
        else:
            self._text.add(token)
            if self._text.stop:
                finish = "stop"
            elif count == self.max_tokens:
                finish = "length"
        text = self._opening + (self._text.whole() if finish else self._text.so_far())
        if self._is_chat and self._renderer.replies.needs_translation:
            text = self._renderer.replies.translated(text) if finish else ""
        reasoning, answer = split_reasoning(text)
        is_reasoning = bool(reasoning) and not answer and finish != "stop"
        self.reply = dataclasses.replace(
            self.reply,
            text=text,
            finish=finish,
            tokens=count,
            reasoning_tokens=count if is_reasoning else self.reply.reasoning_tokens,
            seconds=time.perf_counter() - self._started,
            stop_text=self._text.stop if self._text.stop in self._stops else None,
            logprob=self._sampler.last_logprob,
        )
        return self.reply


def model_context(source: Source, settings: LoadSettings) -> int:
    """The limit in the model's config, which needs no weights."""
    is_whole = not is_adapter(Path(source.location))
    return (
        context_length(model_config(source.location if is_whole else base_model(source, settings) or "")) or _NO_LIMIT
    )


def base_model(source: Source, settings: LoadSettings, on_progress: OnProgress = ignore) -> str | None:
    """The model that the source was tuned from, where that is known."""
    folder = Path(source.location)
    trained = read_settings(folder)
    if not trained and not is_adapter(folder):
        if settings.base_model:
            raise InputError("--base-model", f"{source.name} is not an adapter", "Drop it.")
        return None
    if settings.base_model:
        return settings.base_model
    if base := (trained or read_adapter(folder)).model:
        return base_of(folder, base, on_progress) if is_adapter(folder) else base
    raise InputError(folder, "names no base model", "Give it with --base-model.")


def load_renderer(source: Source, settings: LoadSettings) -> Renderer:
    """That of training. An adapter from elsewhere may have no tokenizer, and then uses its base model's."""
    folder = Path(source.location)
    if not is_adapter(folder):
        folder = model_folder(source.location, weights=False)
    elif not (folder / "tokenizer.json").is_file():
        folder = model_folder(base_model(source, settings) or "", weights=False)
    return Renderer.load(folder, thinking=settings.thinking)
