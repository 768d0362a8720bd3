"""The one renderer: training, chat, evaluation and exports all get their text and tokens from it."""

import functools
import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import numpy as np

from workbench import storage
from workbench.data.examples import TokenSequence
from workbench.data.images.processor import Processor
from workbench.data.records import BadRow
from workbench.data.render.adapt import MessageAdapter
from workbench.data.render.encoder import Encoder, Marked, broken
from workbench.data.render.image_tokens import ImageTokens
from workbench.data.render.jinja import Refusal
from workbench.data.render.layout import lay_out
from workbench.data.render.probes import ANSWER, CALL, QUESTION, TOOLS, Message, Tools
from workbench.data.render.template import Template, bundled
from workbench.data.render.vocabulary import Vocabulary, load_vocabulary, read_saved
from workbench.errors import InputError

__all__ = ["Marked", "Message", "Refusal", "Renderer", "Tools"]


class Renderer:
    """Writes conversations with a model's chat template and tokenizer, and marks the tokens that are trained."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        template: str,
        tool_tags: bool = False,
        thinking: bool = False,
        processor: Processor | None = None,
    ) -> None:
        self.tokenizer = vocabulary.tokenizer
        self.thinking = thinking  # prompts ask for reasoning, where the template gives it only on request
        self._vocabulary, self._tool_tags = vocabulary, tool_tags
        self._template = Template(template, vocabulary.named, tool_tags)
        self.encoder = Encoder(self.tokenizer, self._template.turn_end, processor.marker if processor else "")
        self._messages = MessageAdapter(self._template, self.encoder)
        self.images = ImageTokens(processor, self._template, self.encoder)

    @classmethod
    def load(
        cls,
        folder: str | Path,
        template: str | Path | None = None,
        tool_tags: bool = False,
        image_size: int | None = None,
    ) -> Self:
        """From a model's folder or one written by `save`. `template` is a Jinja file, or "plain"."""
        folder = Path(folder)
        vocabulary, saved = load_vocabulary(folder), read_saved(folder)
        beside = folder / "chat_template.jinja"
        if saved and not template and beside.is_file() and saved["template"].strip() not in _read_template(beside):
            template = beside  # edited since it was saved
        source = _read_template(template) if template else vocabulary.template or bundled("plain")
        if source == bundled("plain") and "eos_token" not in vocabulary.named:
            raise InputError(folder, "has no end token, so a reply could never stop", "Give --chat-template FILE.")
        tool_tags, processor = tool_tags or saved.get("tool_tags", False), Processor.load(folder, image_size)
        try:
            return cls(vocabulary, source, tool_tags, saved.get("thinking", False), processor)
        except Refusal as refusal:
            what = f"the chat template can't write a plain conversation: {refusal}"
            raise InputError(template or folder, what, "Give another with --chat-template FILE.") from None

    def save(self, folder: Path) -> None:
        """Write the tokenizer, template in effect, stop tokens and processor, as transformers and mlx-lm read them."""
        folder.mkdir(parents=True, exist_ok=True)
        settings = {"template": self._template.original, "tool_tags": self._tool_tags, "thinking": self.thinking}
        self._vocabulary.save(folder, **settings)
        storage.write_text(folder / "chat_template.jinja", self.template)
        if self.processor:
            self.processor.save(folder)
        generation = folder / "generation_config.json"
        config = storage.read_json_object(generation) if generation.is_file() else {}
        storage.write_text(generation, json.dumps(config | {"eos_token_id": self.stop_tokens}, indent=2) + "\n")

    @property
    def template(self) -> str:
        """The Jinja source in effect, with its fallbacks."""
        asks = self.thinking and self._template.thinks_on_request
        return (bundled("thinking") if asks else "") + self._template.source

    @property
    def fallbacks(self) -> list[str]:
        """Those of "parts", "header", "system" and "tools" that this template needs."""
        return self._template.fallbacks

    @property
    def processor(self) -> Processor | None:
        return self.images.processor

    @property
    def sees(self) -> bool:
        return self.processor is not None

    @property
    def writes_reasoning(self) -> bool:
        return self._template.reasoning_marks is not None

    @property
    def fingerprint(self) -> str:
        state = self._vocabulary.fingerprint + self._template.source + repr(self.processor)
        return hashlib.sha256(state.encode()).hexdigest()[:24]

    @functools.cached_property
    def stop_tokens(self) -> list[int]:
        """The tokens that end a trained reply, then those that the model declares."""
        ends = [self._end_token(ANSWER, None)]
        if self._template.keeps([QUESTION, CALL], TOOLS):
            ends.append(self._end_token(CALL, TOOLS))
        return list(dict.fromkeys([*(end for end in ends if end is not None), *self._vocabulary.stop_tokens]))

    @property
    def notices(self) -> list[str]:
        """What someone who trains conversations with this template should know."""
        notices = []
        if not self._vocabulary.template and self._template.original == bundled("plain"):
            notices.append("The model has no chat template, so a plain one is used; replies end with its end token.")
        if "system" in self.fallbacks:
            notices.append("The template has no system role, so a system prompt starts the first user message.")
        if (end := self._end_token(ANSWER, None)) not in self._vocabulary.stop_tokens:
            ending = self._template.turn_end if end is None else self.decode([end])
            notices.append(
                f"The template ends a reply with {ending!r}, which is not among the model's end tokens, so the tuned "
                "model may never stop. For a base model, give --chat-template plain."
            )
        return notices

    def prompt(self, messages: list[Message], tools: Tools = None) -> list[int]:
        """The tokens after which the model writes the next reply."""
        return self.prompt_sequence(messages, tools).tokens.tolist()

    def prompt_sequence(self, messages: list[Message], tools: Tools = None) -> TokenSequence:
        """The same with their images, which an engine needs too."""
        try:
            return self.images.fill(self.encoder.encode([self.lay_out_prompt(messages, tools)])[0], messages)
        except BadRow as bad:
            raise InputError("The conversation", bad.what, bad.fix) from None
        except Refusal as refusal:
            what = f"the chat template refuses it: {refusal}"
            raise InputError("The conversation", what, "Change or clear its messages.") from None

    def decode(self, tokens: Iterable[int]) -> str:
        return self.tokenizer.decode([int(token) for token in tokens], skip_special_tokens=False)

    def lay_out(self, messages: list[Message], tools: Tools = None) -> tuple[list[Marked], set[str]]:
        """The texts to train on, for `encoder.encode` and `images.fill`, and what was changed for the template."""
        (adapted, changes), tools = self._messages.adapt(messages), self.encoder.as_text(tools)
        texts = lay_out(self._template, self.images.for_template(adapted, tools), tools)
        return [branch for text in texts for branch in self.encoder.branches(text)], changes

    def lay_out_prompt(self, messages: list[Message], tools: Tools = None) -> Marked:
        tools, thinking = self.encoder.as_text(tools), self.thinking and self._template.thinks_on_request
        adapted = self.images.for_template(self._messages.adapt(messages)[0], tools)
        return [(self._template.write(adapted, tools, True, thinking), False)]

    def document(self, text: str) -> np.ndarray:
        """Plain text between the model's start and end tokens. Control tokens in it count: it may be a chat."""
        end = self._vocabulary.named.get("eos_token", "")
        text = text.removeprefix(self.decode(self.document_start)).removesuffix(end)
        if self.processor:
            text = re.sub(re.escape(self.processor.marker), broken, text)
        return np.concatenate([self.document_start, self.encoder.tokens(text), self.encoder.tokens(end)])

    @functools.cached_property
    def document_start(self) -> np.ndarray:
        """The token that the tokenizer puts before a text, if any."""
        first = self.tokenizer.encode("a").ids[:1]
        return np.array(first if first[0] in self.tokenizer.get_added_tokens_decoder() else [], np.int32)

    def _end_token(self, reply: Message, tools: Tools) -> int | None:
        sequence = self.encoder.encode(self.lay_out([QUESTION, reply], tools)[0])[0]
        last = int(sequence.tokens[sequence.trained][-1])
        return last if last in self.tokenizer.get_added_tokens_decoder() else None


def _read_template(name: str | Path) -> str:
    if name == "plain":
        return bundled("plain")
    try:
        return Path(name).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "it is not UTF-8 text")
        raise InputError(name, f"can't be read ({cause})", "Give --chat-template a Jinja file, or 'plain'.") from None
