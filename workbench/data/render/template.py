"""A chat template, with fallbacks for what it can't write. What it can is found by trying it on short conversations."""

import functools
import json
import re
from pathlib import Path
from typing import Any

from workbench.data.render import jinja, probes
from workbench.data.render.jinja import Refusal
from workbench.data.render.probes import ANSWER, CALL, QUESTION, RESULT, SYSTEM, THOUGHT, TOOLS, Message, Tools
from workbench.replies.parsing import REASONING_TAGS, opened_reasoning

_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")


def bundled(name: str) -> str:
    return (Path(__file__).parent / "templates" / f"{name}.jinja").read_text(encoding="utf-8")


class Template:
    """`source` is the `original` with its fallbacks in front."""

    def __init__(
        self, original: str, variables: dict[str, Any], tool_tags: bool = False, thinking: str = "auto"
    ) -> None:
        """`variables` are the named tokens, and whatever else the template is to be given."""
        self.original = original
        switch = {"auto": "", "on": bundled("thinking"), "off": bundled("no_thinking")}[thinking]
        self.source = self._source_without_tools = switch + original
        self.fallbacks: list[str] = []
        self._named = {"bos_token": "", "eos_token": ""} | variables

        if not self.keeps([QUESTION, ANSWER]):
            self._fall_back("parts")
            if not self.keeps([QUESTION, ANSWER]):
                jinja.render(original, self._variables([QUESTION, ANSWER], None, False))  # its own words, if it has any
                raise Refusal("it leaves out the text of a question or of its reply")
        self._complete_prompt()
        if thinking == "off":
            self._close_reasoning()
        if not self.keeps([SYSTEM, QUESTION]):
            self._fall_back("system")
        if tool_tags or "parts" in self.fallbacks or not self.keeps([QUESTION, CALL, RESULT], TOOLS):
            self._fall_back("tools")

        self.turn_end, self._trailer = self._find_turn_end()
        asked = self.write([QUESTION], prompt=True, thinking=True)
        self.thinks_on_request = thinking == "auto" and asked != self.write([QUESTION], prompt=True)

    def write(self, messages: list[Message], tools: Tools = None, prompt: bool = False, thinking: bool = False) -> str:
        """With `prompt`, the text ends where the next reply would start."""
        uses_tools = tools or any(message["role"] == "tool" or "tool_calls" in message for message in messages)
        switch = {"enable_thinking": True, "thinking": True} if thinking else {}
        source = self.source if uses_tools else self._source_without_tools
        return jinja.render(source, self._variables(messages, tools, prompt) | switch)

    def keeps(self, messages: list[Message], tools: Tools = None, thinking: bool = False) -> bool:
        """Whether all that is in these probe messages and tools is written."""
        try:
            text = self.write(messages, tools, messages[-1]["role"] != "assistant", thinking)
        except Refusal:
            return False
        return all(word in text for word in probes.words([messages, tools]))

    def close_reply(self, text: str, reply: Message) -> str:
        """From the text of a conversation that ends in `reply`, the text up to where the model is to stop."""
        if self.turn_end:
            return text.removesuffix(self._trailer)
        return text.removesuffix(self._trailer) + self._next_tags["tool_calls" in reply]

    def answer_alone(self, before: list[Message], reply: Message, tools: Tools, thinking: bool) -> str:
        """What is written for a reply after its header and its reasoning, to where the model is to stop."""
        bare = {key: value for key, value in reply.items() if key not in ("reasoning_content", "thinking")}
        text = self.close_reply(self.write([*before, bare], tools, thinking=thinking), bare)
        lead = self.write([*before, ANSWER], tools, thinking=thinking).rpartition(ANSWER["content"])[0]
        start = shared_length(lead, text)
        opened = text.rfind("<", 0, start)
        if start < len(lead) and (tag := _TAG.match(text, max(opened, 0))) and tag.end() > start:
            start = opened  # the two only share the first letters of different tags
        return text[start:]

    @functools.cached_property
    def header(self) -> str:
        """What a prompt ends with."""
        prompt = self.write([QUESTION], prompt=True)
        added = prompt[shared_length(prompt, self.write([QUESTION])) :]
        return added or prompt.rpartition(QUESTION["content"])[2]

    @functools.cached_property
    def reasoning_marks(self) -> tuple[str, str] | None:
        """What the template puts before and after a reply's reasoning. None if it never writes any."""
        for reply, tools in ((ANSWER, None), (CALL, TOOLS)):
            if not self.keeps([QUESTION, reply | THOUGHT], tools, self.thinks_on_request):
                continue
            text = self.write([QUESTION, reply | THOUGHT], tools, thinking=self.thinks_on_request)
            before, _, after = text.partition(THOUGHT["thinking"])
            prompt = self.write([QUESTION], tools, True, self.thinks_on_request)
            answer = self.answer_alone([QUESTION], reply, tools, self.thinks_on_request)
            opening = before[shared_length(prompt, before) :] or before[before.rfind("<") :]
            return opening, self.close_reply(after, reply).removesuffix(answer)
        return None

    @functools.cached_property
    def _next_tags(self) -> list[str]:
        """Without an end-of-turn token, a model stops by opening the next turn: after an answer, and after a call."""
        tags = []
        for reply, following, tools in ((ANSWER, QUESTION, None), (CALL, RESULT, TOOLS)):
            done = self.write([QUESTION, reply], tools).removesuffix(self._trailer)
            tag = _TAG.match(self.write([QUESTION, reply, following], tools).rpartition(done[-12:])[2])
            tags.append(tag[0] if tag else self._named["eos_token"])
        return tags

    def _find_turn_end(self) -> tuple[str, str]:
        """What ends a reply, and what the template adds after that when the conversation is over."""
        last = self.write([QUESTION, ANSWER]).rpartition(ANSWER["content"])[2]
        going_on = [QUESTION, ANSWER, QUESTION]
        inner = self.write(going_on, prompt=True).rpartition(ANSWER["content"])[2] if self.keeps(going_on) else last
        end = last.rstrip()
        if self.write([QUESTION]) == self.write([QUESTION], prompt=True):  # some always open another reply
            opening = self.write([QUESTION]).rpartition(QUESTION["content"])[2]
            tags = list(_TAG.finditer(end))
            if len(tags) > 1 and opening.rstrip().endswith(end[tags[0].end() :]):
                end = end[: tags[0].end()]
        without_eos = end.removesuffix(self._named["eos_token"]).rstrip()
        if without_eos and not inner.startswith(end):  # that token ends the document, not the turn
            end = without_eos
        return end, last[len(end) :]

    def _complete_prompt(self) -> None:
        """A template that ignores `add_generation_prompt` would have the model write the reply's header itself."""
        prompt = self.write([QUESTION], prompt=True)
        lead = self.write([QUESTION, ANSWER]).rpartition(ANSWER["content"])[0]
        if prompt == self.write([QUESTION]) and lead.startswith(prompt) and lead[len(prompt) :].strip():
            self._extend_prompt("header", lead[len(prompt) :].rstrip(" "))

    def _close_reasoning(self) -> None:
        """A template without a switch may open the reasoning in every prompt. Then the prompt closes it too."""
        prompt = self.write([QUESTION], prompt=True)
        if opening := opened_reasoning(prompt):
            closing = REASONING_TAGS[opening]
            self._extend_prompt("reasoning", f"\n{closing}\n\n" if prompt.endswith("\n") else closing)

    def _extend_prompt(self, fallback: str, text: str) -> None:
        ending = "{% if add_generation_prompt %}{{ " + json.dumps(text, ensure_ascii=False) + " }}{% endif %}"
        self.source = self._source_without_tools = self.source.removesuffix("\n") + ending
        self.fallbacks.append(fallback)

    def _fall_back(self, name: str) -> None:
        """Fallbacks are Jinja in front of the template, so they travel with it into every export."""
        self.fallbacks.append(name)
        self.source = bundled(name) + self.source
        if name != "tools":
            self._source_without_tools = self.source

    def _variables(self, messages: list[Message], tools: Tools, prompt: bool) -> dict[str, Any]:
        return self._named | {"messages": messages, "tools": tools or None, "add_generation_prompt": prompt}


def shared_length(first: str, second: str) -> int:
    """The length of the start that two texts have in common."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low
