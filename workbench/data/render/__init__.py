"""The one renderer: training, chat, evaluation and exports all get their text and tokens from it."""

import functools
import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from workbench import storage
from workbench.data.examples import TokenSequence
from workbench.data.images.processor import Processor
from workbench.data.records import BadRow
from workbench.data.render.adapt import MessageAdapter
from workbench.data.render.encoder import Encoder, Marked, broken
from workbench.data.render.image_tokens import ImageTokens
from workbench.data.render.jinja import Refusal
from workbench.data.render.layout import is_trained, lay_out
from workbench.data.render.probes import ANSWER, CALL, QUESTION, TOOLS, Message, Tools
from workbench.data.render.reply_format import ReplyFormat
from workbench.data.render.template import Template, bundled
from workbench.data.render.vocabulary import Vocabulary, load_vocabulary, read_response_template, read_saved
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
        *,
        thinking_mode: str = "auto",
        variables: dict[str, Any] | None = None,
        response_template: dict[str, Any] | None = None,
    ) -> None:
        """`thinking_mode` is that of `--thinking`, and `variables` are further ones for the template."""
        self.tokenizer = vocabulary.tokenizer
        # Under "auto": the data has reasoning, so prompts ask for it where the template gives it only on request.
        self.thinking, self.thinking_mode = thinking, thinking_mode
        self._vocabulary, self._tool_tags = vocabulary, tool_tags
        self._template = Template(template, (variables or {}) | vocabulary.named, tool_tags, thinking_mode)
        self.encoder = Encoder(self.tokenizer, self._template.turn_end, processor.marker if processor else "")
        self._messages = MessageAdapter(self._template, self.encoder, keeps_reasoning=thinking_mode != "off")
        self.images = ImageTokens(processor, self._template, self.encoder)
        self._replaced_calls = False
        self.replies = ReplyFormat(self, self._template.turn_end, response_template)

    @classmethod
    def load(
        cls,
        folder: str | Path,
        template: str | Path | None = None,
        tool_tags: bool = False,
        image_size: int | None = None,
        thinking: str = "auto",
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
        build = functools.partial(
            cls,
            vocabulary,
            source,
            thinking=saved.get("thinking", False),
            processor=Processor.load(folder, image_size),
            thinking_mode=saved.get("thinking_mode", "auto") if thinking == "auto" else thinking,
            response_template=saved.get("response_template") if saved else read_response_template(folder),
        )
        try:
            renderer = build(tool_tags=tool_tags or saved.get("tool_tags", False))
            # A saved renderer writes calls as its model was taught to, whether or not they can be read.
            if not saved and "tools" not in renderer.fallbacks and not renderer.replies.reads_calls:
                renderer = build(tool_tags=True)
                renderer._replaced_calls = True
            return renderer
        except Refusal as refusal:
            what = f"the chat template can't write a plain conversation: {refusal}"
            raise InputError(template or folder, what, "Give another with --chat-template FILE.") from None

    def variant(self, thinking: str, variables: dict[str, Any]) -> "Renderer":
        """The same with another `--thinking`, and with further variables for the template."""
        try:
            return Renderer(
                self._vocabulary,
                self._template.original,
                self._tool_tags,
                self.thinking,
                self.processor,
                thinking_mode=thinking,
                variables=self.encoder.as_text(variables),
                response_template=self.replies.response_template,
            )
        except Refusal as refusal:
            raise InputError("The chat template", f"refuses these variables: {refusal}", "Change them.") from None

    def save(self, folder: Path) -> None:
        """Write the tokenizer, template in effect, stop tokens and processor, as transformers and mlx-lm read them."""
        folder.mkdir(parents=True, exist_ok=True)
        self._vocabulary.save(
            folder,
            template=self._template.original,
            tool_tags=self._tool_tags,
            thinking=self.thinking,
            thinking_mode=self.thinking_mode,
            response_template=self.replies.response_template,
        )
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
        """Those of "parts", "header", "reasoning", "system" and "tools" that this template needs."""
        return self._template.fallbacks

    @property
    def processor(self) -> Processor | None:
        return self.images.processor

    @property
    def takes_images(self) -> bool:
        return self.processor is not None

    @property
    def writes_reasoning(self) -> bool:
        return self._template.reasoning_marks is not None

    @property
    def writes_parallel_calls(self) -> bool:
        return self._messages.parallel_calls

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
        if self._replaced_calls:
            notices.append("The template's tool calls can't be read back, so they are written in <tool_call> tags.")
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

    def decode_reply(self, prompt: TokenSequence, tokens: Sequence[int]) -> str:
        """What the model wrote after the prompt, as `parse_reply` and the rewards read it."""
        return self.replies.decode(prompt, tokens)

    def lay_out(self, messages: list[Message], tools: Tools = None) -> tuple[list[Marked], set[str]]:
        """The texts to train on, for `encoder.encode` and `images.fill`, and what was changed for the template."""
        texts, changes = self._lay_out(messages, tools)
        for message in filter(is_trained, messages):
            if message.get("tool_calls"):
                changes |= self.replies.check_calls(message["tool_calls"], tools)
        return [branch for text in texts for branch in self.encoder.branches(text)], changes

    def encode_reply(self, before: list[Message], reply: Message, tools: Tools) -> TokenSequence:
        """One reply under its prompt, as it is trained."""
        return self.encoder.encode(self._lay_out([*before, reply], tools)[0])[-1]

    def lay_out_prompt(self, messages: list[Message], tools: Tools = None) -> Marked:
        tools, thinking = self.encoder.as_text(tools), self.thinking and self._template.thinks_on_request
        adapted = self.images.for_template(self._messages.adapt(messages)[0], tools)
        return [(self._template.write(adapted, tools, True, thinking), False)]

    def document(self, text: str) -> np.ndarray:
        """Plain text between the model's start and end tokens. Control tokens in it count: it may be a chat."""
        end = self._vocabulary.named.get("eos_token", "")
        text = text.removeprefix(self.decode(self.document_start))
        # A rendered chat ends in its own end token, often with a line break after it.
        ends = [end, *(self.decode([token]) for token in self._vocabulary.stop_tokens)]
        if written := next((token for token in ends if token and text.rstrip().endswith(token)), None):
            text, end = text.rstrip().removesuffix(written), written
        if self.processor:
            text = re.sub(re.escape(self.processor.marker), broken, text)
        return np.concatenate([self.document_start, self.encoder.tokens(text), self.encoder.tokens(end)])

    @functools.cached_property
    def document_start(self) -> np.ndarray:
        """The token that the tokenizer puts before a text, if any."""
        first = self.tokenizer.encode("a").ids[:1]
        return np.array(first if first[0] in self.tokenizer.get_added_tokens_decoder() else [], np.int32)

    def _lay_out(self, messages: list[Message], tools: Tools) -> tuple[list[Marked], set[str]]:
        (adapted, changes), tools = self._messages.adapt(messages), self.encoder.as_text(tools)
        return lay_out(self._template, self.images.for_template(adapted, tools), tools), changes

    def _end_token(self, reply: Message, tools: Tools) -> int | None:
        sequence = self.encode_reply([QUESTION], reply, tools)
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
