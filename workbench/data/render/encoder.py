"""From marked text to tokens and masks."""

import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from workbench.data.examples import TokenSequence

# Text in parts, each with whether it is trained.
Marked = list[tuple[str, bool]]

# Two Unicode noncharacters. Put inside a control token, they hide it from the template and from the tokenizer's search
# for added tokens; they are taken out before the rest is tokenized.
_BREAK = "\ufdd0\ufdef"
_SPELT_OUT = re.compile(r"\\ufdd0\\ufdef(?<=[<\[].{12})")  # the break, as a template's JSON or repr may write it
_REPLY_TAG = re.compile(r"think|tool_call", re.IGNORECASE)
_WORD_START = re.compile(r"(?<=\w) \w")
_MOST_REMEMBERED = 4_000_000  # characters
_BLOCK = 100_000  # characters; the tokenizer needs some hundred bytes for each one that it holds at once


class Encoder:
    """Tokenizes text a turn at a time, so that a turn which rows or branches repeat is tokenized once."""

    def __init__(self, tokenizer: Tokenizer, turn_end: str, image_marker: str = "") -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder().values()
        control = [token for token in added if token.special or re.fullmatch(r"[<\[]\S+[>\]]", token.content)]
        self._control = _any_of(token.content for token in control)
        # A reply may hold its own tags, but nothing that would end or start a turn, or stand for an image.
        self._control_in_reply = _any_of(
            token.content
            for token in control
            if token.content in turn_end + image_marker or (token.special and not _REPLY_TAG.search(token.content))
        )
        # The tokenizer cuts the text before a control token anyway, unless that token takes the space before it.
        self._cuts = [token.content for token in control if turn_end.endswith(token.content) and not token.lstrip]
        self._tokenized: dict[str, np.ndarray] = {}
        self._remembered = 0

    def as_text(self, value: Any, in_reply: bool = False) -> Any:
        """A string, or those in a list or dict, with control tokens made to stay text."""
        if isinstance(value, str):
            pattern = self._control_in_reply if in_reply else self._control
            return pattern.sub(broken, value)
        if isinstance(value, dict):
            return {self.as_text(key): self.as_text(item) for key, item in value.items()}
        return [self.as_text(item) for item in value] if isinstance(value, list) else value

    def encode(self, texts: Sequence[Marked]) -> list[TokenSequence]:
        """Each part starts a new token, as a reply does that is generated after its prompt."""
        if self._remembered > _MOST_REMEMBERED:
            self._tokenized, self._remembered = {}, 0
        cut = [self._pieces(text) for text in texts]
        self._tokenize(text for pieces in cut for context, piece, _ in pieces for text in (context, context + piece))
        sequences = []
        for pieces in cut:
            tokens = [self._after(context, piece) for context, piece, _ in pieces]
            trained = np.repeat([trained for _, _, trained in pieces], [len(piece) for piece in tokens])
            sequences.append(TokenSequence(np.concatenate(tokens), trained))
        return sequences

    def tokens(self, text: str) -> np.ndarray:
        return self.encode([[(text, False)]])[0].tokens

    def branches(self, text: Marked) -> list[Marked]:
        """Once a reply is history, a token may span its start or end. Later replies then need a text of their own."""
        done: list[Marked] = []
        current: Marked = []
        last = max(index for index, (_, trained) in enumerate(text) if trained)
        for index, (part, trained) in enumerate(text):
            if current and not current[-1][1] and not trained:
                part = current.pop()[0] + part
            current.append((part, trained))
            if (
                trained
                and index < last
                and (self._merges(text[index - 1][0], part) or self._merges(part, text[index + 1][0]))
            ):
                done.append(current)
                current = [("".join(part for part, _ in current), False)]
        return [*done, current]

    def _merges(self, before: str, after: str) -> bool:
        context = self._context(before[-48:])
        self._tokenize([context, context + after[:4]])
        return not self._starts_with(context + after[:4], context)

    def _starts_with(self, text: str, start: str) -> bool:
        return self._tokenized[text].tobytes().startswith(self._tokenized[start].tobytes())

    def _pieces(self, text: Marked) -> list[tuple[str, str, bool]]:
        """Each piece with the text just before it, since a tokenizer treats the start of a text specially."""
        pieces, before = [], ""
        for part, trained in text:
            part = _SPELT_OUT.sub(_BREAK, part)
            first, *rest = part.split(self._cuts[0]) if self._cuts and not trained else [part]
            for number, turn in enumerate([first, *(self._cuts[0] + later for later in rest)]):
                before = "" if number else before
                for block in _blocks(turn):
                    pieces.append((self._context(before[-48:]), block, trained))
                    before = block or before
        return pieces

    def _context(self, before: str) -> str:
        return before[max((found.start() for found in self._control.finditer(before)), default=-8) :]

    def _after(self, context: str, piece: str) -> np.ndarray:
        if self._starts_with(context + piece, context):
            return self._tokenized[context + piece][len(self._tokenized[context]) :]
        # One token would span the boundary. Take the piece after other text, with which it doesn't merge.
        if context == "\n":
            self._tokenize([piece])
            return self._tokenized[piece]
        other = "\n" if context == "." else "."
        self._tokenize([other, other + piece])
        return self._after(other, piece)

    def _tokenize(self, texts: Iterable[str]) -> None:
        new = [text for text in dict.fromkeys(texts) if text not in self._tokenized]
        batches: dict[tuple[bool, int], list[str]] = {}
        for text, size_so_far in zip(new, itertools.accumulate(map(len, new)), strict=True):
            batches.setdefault((_BREAK in text, size_so_far // (8 * _BLOCK)), []).append(text)
        for (has_breaks, _), batch in batches.items():
            tokenizer = self._break_removing_tokenizer if has_breaks else self._tokenizer
            encodings = tokenizer.encode_batch_fast(batch, add_special_tokens=False)
            self._tokenized.update(zip(batch, (np.array(found.ids, np.int32) for found in encodings), strict=True))
        self._remembered += sum(len(text) + 100 for text in new)

    @functools.cached_property
    def _break_removing_tokenizer(self) -> Tokenizer:
        """A copy that looks for added tokens first, and then takes the breaks out."""
        spec = json.loads(self._tokenizer.to_str())
        for token in spec["added_tokens"]:
            token["normalized"] = False
        removal = {"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}
        spec["normalizer"] = {"type": "Sequence", "normalizers": [removal, *filter(None, [spec["normalizer"]])]}
        return Tokenizer.from_str(json.dumps(spec))


def broken(found: re.Match[str]) -> str:
    """A control token that is to stay text."""
    return found[0][0] + _BREAK + found[0][1:]


def _blocks(text: str) -> Iterator[str]:
    """A long text in parts that start at a word, where it has words."""
    start = 0
    while len(text) - start > 2 * _BLOCK:
        word = _WORD_START.search(text, start + _BLOCK, start + 2 * _BLOCK)
        end = word.start() if word else start + 2 * _BLOCK
        yield text[start:end]
        start = end
    yield text[start:]


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted((token for token in tokens if len(token) > 1), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
