"""Give a template a message's images, and put each one's tokens in the place that the template marks for it."""

import functools
from contextlib import suppress
from pathlib import Path

import numpy as np

from workbench.data.examples import ImageInput, TokenSequence
from workbench.data.images import files
from workbench.data.images.parts import image_parts
from workbench.data.images.processor import Processor
from workbench.data.records import BadRow
from workbench.data.render.encoder import Encoder
from workbench.data.render.jinja import Refusal
from workbench.data.render.probes import QUESTION, Message, Tools
from workbench.data.render.template import Template

_TEXT_MODEL = "Choose a vision-language model (SmolVLM, Qwen3-VL, Qwen3.5), or leave the images out."


class ImageTokens:
    def __init__(self, processor: Processor | None, template: Template, encoder: Encoder) -> None:
        self.processor, self._template, self._encoder = processor, template, encoder
        self._read = functools.lru_cache(32)(self._read_anew)  # windows and chats meet an image again and again

    def for_template(self, messages: list[Message], tools: Tools) -> list[Message]:
        """Templates space an image in their own ways, so they get parts where they take them. Elsewhere it is text."""
        if not (count := len(image_parts(messages))):
            return messages
        marker, written = self._vlm_processor.marker, []
        for before, message in zip([None, *messages], messages, strict=False):
            role = before and before["role"]
            joined = role == "tool" or (role == "system" and "system" in self._template.fallbacks)
            if isinstance(message["content"], list) and (joined or message["role"] != "user" or not self._takes_parts):
                text = "".join(part.get("text", self._as_written) for part in message["content"])
                message = message | {"content": text}
            written.append(message)
        if self._template.write(written, tools).count(marker) != count:
            raise Refusal("it doesn't write each image once")
        return written

    def fill(self, sequence: TokenSequence, messages: list[Message]) -> TokenSequence:
        """`sequence` is of these messages, or of their start."""
        if not (parts := image_parts(messages)):
            return sequence
        places = np.flatnonzero(sequence.tokens == self._marker_token)
        images = [self._image(part) for part in parts[: len(places)]]
        tokens = np.split(sequence.tokens, np.stack([places, places + 1], axis=1).ravel())
        tokens[1::2] = (self._encoder.tokens(self._vlm_processor.text(image)) for image in images)
        repeats = np.ones(len(sequence), int)
        repeats[places] = [len(filled) for filled in tokens[1::2]]
        return TokenSequence(np.concatenate(tokens), sequence.trained.repeat(repeats), tuple(images))

    def narrow_to(self, side: int) -> None:
        """For data with no longer side than this, so that a saved processor doesn't scale its images up either."""
        self.processor = self._vlm_processor.within(side)
        self._read.cache_clear()

    def _image(self, part: Message) -> ImageInput:
        if not (source := part.get("image")):
            raise BadRow("missing image", "an image is not in its message", "Give it as a data URL.")
        version = None
        with suppress(OSError, TypeError, ValueError):  # it is not a file, or reading it will say what is wrong
            version = Path(source).stat().st_mtime_ns
        return self._read(source, version)

    @property
    def _vlm_processor(self) -> Processor:
        if not self.processor:
            raise BadRow("images for a text model", "it has an image, but the model takes only text", _TEXT_MODEL)
        return self.processor

    def _read_anew(self, source: str | bytes, version: int | None) -> ImageInput:
        with files.as_bad_row(source):
            return self._vlm_processor.image(files.unwrapped(source))

    @functools.cached_property
    def _marker_token(self) -> int:
        tokens = self._encoder.tokens(self._vlm_processor.marker)
        if len(tokens) != 1:
            raise Refusal(f"the tokenizer has no token {self._vlm_processor.marker}")
        return int(tokens[0])

    @functools.cached_property
    def _takes_parts(self) -> bool:
        return self._written_between_words is not None

    @functools.cached_property
    def _as_written(self) -> str:
        return self._written_between_words or self._vlm_processor.marker

    @functools.cached_property
    def _written_between_words(self) -> str | None:
        parts = [{"type": "text", "text": "Qzbefore"}, {"type": "image"}, {"type": "text", "text": "Qzafter"}]
        with suppress(Refusal):
            text = self._template.write([QUESTION | {"content": parts}])
            between, found, _ = text.partition("Qzbefore")[2].partition("Qzafter")
            if found and self._vlm_processor.marker in between:
                return between
        return None
