"""How a model's replies read under its template. Chat, the server, evaluation and rewards all decode them here."""

import functools
import json
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from workbench.data.examples import TokenSequence
from workbench.data.render.jinja import Refusal
from workbench.data.render.probes import ANSWER, CALL, QUESTION, TOOLS, Message, Tools
from workbench.replies.call_formats import make_call
from workbench.replies.parsing import REASONING_TAGS, opened_reasoning, parse_reply, tagged_text

if TYPE_CHECKING:
    from workbench.data.render import Renderer
    from workbench.replies.grammar import CallSyntax

_LEADING_REASONING = re.compile(
    "|".join(rf"\A\s*{re.escape(opening)}\s*{re.escape(closing)}" for opening, closing in REASONING_TAGS.items())
)


class ReplyFormat:
    """`response_template` is the model's own description of its replies, which transformers reads. It is used where
    our parser can't read the template's calls."""

    def __init__(self, renderer: "Renderer", turn_end: str, response_template: dict[str, Any] | None) -> None:
        self._renderer, self._turn_end, self.response_template = renderer, turn_end, response_template

    def decode(self, prompt: TokenSequence, tokens: Sequence[int]) -> str:
        """The reply's text with its tags, as `parse_reply` reads it: with a `<think>` that the prompt ends in, and
        without the end of the turn."""
        return self.translated(self._raw_text(prompt, tokens))

    def opening(self, prompt: TokenSequence) -> str:
        """What belongs to a reply although it stands at the end of the prompt."""
        return opened_reasoning(self._renderer.decode(prompt.tokens[-24:]))

    @functools.cached_property
    def closing(self) -> str:
        """What a template writes at the end of a turn before the stop token, such as Cohere's `<|END_RESPONSE|>`."""
        stops = [self._renderer.decode([token]) for token in self._renderer.stop_tokens]
        stop = next((stop for stop in stops if self._turn_end.endswith(stop)), "")
        return self._turn_end.removesuffix(stop).strip()

    @functools.cached_property
    def needs_translation(self) -> bool:
        """Whether replies are read by transformers, and so only once they are whole."""
        return bool(self.response_template) and not self._reads_back(CALL["tool_calls"], TOOLS, translate=False)

    def translated(self, text: str) -> str:
        """A whole reply, in tags that `parse_reply` knows."""
        if not self.needs_translation:
            return text
        from transformers.utils.chat_parsing import parse_response

        try:
            message = parse_response(text, self.response_template, prefix=self._probe_prompt)
            functions = [call["function"] for call in message.get("tool_calls") or ()]
            calls = [make_call(function["name"], function["arguments"]) for function in functions]
        except Exception:  # a template is a program, and a broken reply can make it fail in any way
            return text
        reasoning = message.get("reasoning_content") or message.get("thinking") or ""
        return tagged_text(str(message.get("content") or ""), str(reasoning), calls)

    @functools.cached_property
    def reads_calls(self) -> bool:
        """Whether a call that the template writes is read back as it was."""
        return self._reads_back(CALL["tool_calls"], TOOLS)

    def check_calls(self, calls: list[Message], tools: Tools) -> set[str]:
        """A notice where the template writes these arguments unescaped. Raises `Refusal` if that changes them."""
        arguments = json.dumps([call["function"]["arguments"] for call in calls], ensure_ascii=False)
        if not re.search(r"['\\]", arguments) or self._escapes:
            return set()
        if not self._reads_back(calls, tools):
            raise Refusal("it doesn't escape a call's arguments, so these would be read back changed")
        return {
            "the template doesn't escape quotes in a call, so other programs may misread it; --tool-format tags does"
        }

    @functools.cached_property
    def call_syntax(self) -> "CallSyntax":
        """For the grammar of calls. Raises `ValueError` if the template's calls have no such shape."""
        from workbench.replies.grammar import CallSyntax

        def write(calls: list[Message]) -> str:
            return self._answer(CALL | {"tool_calls": calls}, TOOLS)

        return CallSyntax.learn(write, self._renderer.writes_parallel_calls)

    @functools.cached_property
    def around_answer(self) -> tuple[str, str]:
        """What a reply has before and after its text, apart from reasoning and the stop token."""
        before, _, after = self._answer(ANSWER, None).partition(ANSWER["content"])
        return before.lstrip(), after + self.closing

    @property
    def syntax_sample(self) -> str:
        """A text with every tag that calls and answers are written with."""
        calls = CALL["tool_calls"] * (2 if self._renderer.writes_parallel_calls else 1)
        return self._answer(CALL | {"tool_calls": calls}, TOOLS) + "".join(self.around_answer)

    @functools.cached_property
    def _escapes(self) -> bool:
        """Some of LFM2's templates put a string between quotes as it is."""
        texts = ("a\\nb", "'), Qztool(key='", '"), Qztool(key="')
        return not self.reads_calls or all(self._reads_back([make_call("Qztool", {"key": t})], TOOLS) for t in texts)

    @functools.cached_property
    def _probe_prompt(self) -> str:
        """transformers looks for a reply's header in the prompt. An opening `<think>` is in our text already."""
        prompt = self._renderer.decode(self._renderer.prompt([QUESTION]))
        opening = opened_reasoning(prompt)
        return prompt.rpartition(opening)[0] if opening else prompt

    def _reads_back(self, calls: list[Message], tools: Tools, translate: bool = True) -> bool:
        try:
            text = self._written(CALL | {"tool_calls": calls}, tools)
        except Refusal:
            return False
        read = parse_reply(self.translated(text) if translate else text, tools).get("tool_calls", [])
        return [call["function"] for call in read] == [call["function"] for call in calls]

    def _answer(self, reply: Message, tools: Tools) -> str:
        return _LEADING_REASONING.sub("", self._written(reply, tools))

    def _written(self, reply: Message, tools: Tools) -> str:
        """The text that training would teach for this reply to a question."""
        sequence = self._renderer.encode_reply([QUESTION], reply, tools)
        prompt = sequence.truncated(int(sequence.trained.argmax()))
        return self._raw_text(prompt, sequence.tokens[sequence.trained].tolist())

    def _raw_text(self, prompt: TokenSequence, tokens: Sequence[int]) -> str:
        if len(tokens) and tokens[-1] in self._renderer.stop_tokens:
            tokens = tokens[:-1]
        return self.opening(prompt) + self._renderer.decode(tokens).removesuffix(self.closing)
