"""Constrained decoding with llguidance: which tokens may come next, so that calls and JSON are always well formed."""

import functools
import json
import logging
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from workbench.data.render import Renderer
from workbench.errors import Failure, InputError
from workbench.replies.call_formats import Tools, functions_by_name
from workbench.replies.grammar import Grammar, literal
from workbench.replies.parsing import REASONING_TAGS

log = logging.getLogger(__name__)

_SPACE = r"/[ \n]{1,2}/?"
_SPECIAL = b"\xff"  # llguidance's mark on a token that no text matches


@dataclass(frozen=True)
class Requirements:
    """What a reply must be, after its reasoning."""

    # "auto": any calls are well formed. "required": there is at least one. "free": calls are not constrained.
    calls: Literal["free", "auto", "required"] = "free"
    tool_names: tuple[str, ...] | None = None  # those that may be called; None is all
    parallel_calls: bool = True
    json_schema: dict[str, Any] | None = None  # of an answer that is not a call


class Constraints:
    """Makes the constraints for one renderer's replies."""

    def __init__(self, renderer: Renderer) -> None:
        self.renderer = renderer
        self._compiled = functools.lru_cache(8)(self._compile)  # an agent sends the same tools with every request

    def for_reply(self, requirements: Requirements, tools: Tools, opening: str) -> "Constraint | None":
        """`opening` is the reasoning tag that the prompt ends in, if any."""
        if requirements.tool_names is not None:
            tools = [{"function": functions_by_name(tools)[name]} for name in requirements.tool_names]
        if requirements.calls == "free":
            tools = None
        if not tools and requirements.json_schema is None:
            return None
        schema = None if requirements.calls == "required" else requirements.json_schema
        optional = requirements.calls == "auto" and schema is None
        try:
            matcher = self._compiled(json.dumps([tools, schema, requirements.parallel_calls, optional]))
        except InputError as error:
            if not optional or requirements.tool_names is not None:
                raise
            log.warning("Calls are not held to a grammar. %s", error)  # the request itself asked for none
            return None
        trigger = self.renderer.replies.call_syntax.opening if optional else None
        may_reason = self.renderer.writes_reasoning and self.renderer.thinking_mode != "off"
        return Constraint(self.vocabulary, matcher.deep_copy(), trigger, opening, may_reason)

    @functools.cached_property
    def vocabulary(self) -> "ByteVocabulary":
        return ByteVocabulary(self.renderer)

    def _compile(self, key: str) -> LLMatcher:
        tools, schema, parallel, optional = json.loads(key)
        grammar, options = Grammar(), []
        if tools:
            try:
                syntax = self.renderer.replies.call_syntax
            except ValueError:
                fix = "Train the model with --tool-format tags."
                raise InputError("tools", "this template's calls can't be held to a grammar", fix) from None
            closing = literal(self.renderer.replies.closing)
            options.append(f"{grammar.calls(syntax, tools, parallel, opened=optional)} {closing}")
        if schema is not None:
            before, after = map(literal, self.renderer.replies.around_answer)
            try:
                options.append(f"{before} {grammar.json(schema)} {after}")
            except ValueError as error:
                raise InputError("The JSON schema", f"can't be enforced ({error})", "Simplify it.") from None
        start = options[0] if optional else f"{_SPACE} ({' | '.join(options)})"
        matcher = LLMatcher(self.vocabulary.tokenizer, grammar.source(start), log_level=0)
        if matcher.is_error():
            what = f"can't be enforced ({matcher.get_error().splitlines()[0]})"
            raise InputError("The schemas of the tools or the reply", what, "Simplify them.")
        return matcher


class ByteVocabulary:
    """Each token's bytes. To llguidance every added token is special. Here the tags that replies are written with count
    as text, so that a grammar needn't know whether `</tool_call>` is one token or several."""

    def __init__(self, renderer: Renderer) -> None:
        self._encode, self.stop_tokens = renderer.encoder.tokens, renderer.stop_tokens
        if not self.stop_tokens:
            raise InputError("The model", "has no stop token, so its replies can't be constrained", "Use another.")
        original = LLTokenizer(renderer.tokenizer.to_str(), eos_token=self.stop_tokens[0], slices=[])
        self.pieces = [original.decode_bytes([token]) for token in range(original.vocab_size)]
        self.added = {token: added.content for token, added in renderer.tokenizer.get_added_tokens_decoder().items()}
        self.tokens, syntax = list(self.pieces), renderer.replies.syntax_sample
        for token, content in self.added.items():
            self.pieces[token] = content.encode()
            is_text = content in syntax or not original.is_special_token(token)
            marked = token in self.stop_tokens or not is_text
            self.tokens[token] = _SPECIAL + self.pieces[token] if marked else self.pieces[token]
        # With `tokens` and `__call__`, these are what `TokenizerWrapper` reads.
        self.eos_token_id, self.bos_token_id, self.special_token_ids = self.stop_tokens[0], None, list[int]()
        self.tokenizer = LLTokenizer(TokenizerWrapper(self), eos_token=self.stop_tokens)

    def __call__(self, text: str | bytes) -> list[int]:
        return self._encode(text if isinstance(text, str) else text.decode(errors="replace")).tolist()


class Constraint:
    """Follows one reply. Its reasoning is free. The grammar holds from the end of that, or with a `trigger` only from
    where the model writes that text."""

    def __init__(
        self, vocabulary: ByteVocabulary, matcher: LLMatcher, trigger: str | None, opening: str, may_reason: bool
    ) -> None:
        self._vocabulary, self._matcher, self._trigger = vocabulary, matcher, trigger
        self._text, self._searched = opening.encode(), 0
        self._active = not trigger and not opening
        self._reasoning_starts = [
            token
            for token, content in vocabulary.added.items()
            if may_reason and self._active and any(tag.startswith(content) for tag in REASONING_TAGS)
        ]

    def mask(self, scores: np.ndarray) -> None:
        """Set the scores of the tokens that may not come next to minus infinity."""
        scores[len(self._vocabulary.pieces) :] = -np.inf  # embeddings are padded
        if self._active:
            allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) != 0
            if self._matcher.is_error():
                raise Failure(f"The grammar failed: {self._matcher.get_error().splitlines()[0]}")
            if not self._text.strip():
                allowed[self._reasoning_starts] = True
            scores[: len(allowed)][~allowed[: len(scores)]] = -np.inf
        elif not self._trigger:  # an answer must still follow the reasoning
            scores[self._vocabulary.stop_tokens] = -np.inf

    def accept(self, token: int) -> None:
        if not self._text.strip() and token in self._reasoning_starts:
            self._active = False
        self._text += self._vocabulary.pieces[token]
        if self._active:
            self._matcher.consume_token(token)
        elif (answer := self._answer()) is not None:
            self._start_grammar(answer)

    def _answer(self) -> bytes | None:
        """What follows the reasoning, or None while that is open."""
        text = self._text.lstrip()
        for opening, closing in REASONING_TAGS.items():
            if opening.encode().startswith(text[: len(opening)]):
                _, closed, answer = text.partition(closing.encode())
                return answer if closed else None
        return text

    def _start_grammar(self, answer: bytes) -> None:
        """The token that ends the trigger or the reasoning may hold the first bytes for the grammar too."""
        if not self._trigger:
            self._active = self._matcher.reset()
            self._matcher.try_consume_tokens(self._byte_tokens(answer))
            return
        trigger = self._trigger.encode()
        start = answer.find(trigger, self._searched)
        # Llama 3's calls are plain JSON, so they count only at the start of an answer.
        if start < 0 or (trigger.startswith(b"{") and answer[:start].strip()):
            return
        self._searched = start + len(trigger)
        tokens = self._byte_tokens(answer[self._searched :])
        if self._matcher.validate_tokens(tokens) == len(tokens):
            self._active = self._matcher.consume_tokens(tokens)

    def _byte_tokens(self, text: bytes) -> list[int]:
        return self._vocabulary.tokenizer.greedy_tokenize(text.decode(errors="replace"))
