"""Tokenized data, as training sees it."""

import functools
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workbench import legacy
from workbench.errors import InputError


class BadSequence(InputError, ValueError):
    """Tokens or marks from a script that can't be trained on."""


@dataclass(frozen=True)
class ImageInput:
    """An image as one model takes it, from `Processor.image`. Equal ones give equal features."""

    source: str | bytes = field(compare=False)  # a file's path, or its content
    digest: str  # of that content
    side: int  # the longest side that it is scaled to, before it is stretched to whole tiles or cells
    height: int  # after that
    width: int
    token: int  # the placeholder
    count: int  # how many placeholders it fills
    columns: int  # of those, where positions have axes; else 0

    def __repr__(self) -> str:
        """Fingerprints hash this text, so it must not change."""
        shown = ", ".join(f"{name}={value!r}" for name, value in vars(self).items() if name != "source")
        return f"{legacy.IMAGE_INPUT_CLASS}({shown})"


@legacy.old_fields
@dataclass(frozen=True, eq=False)
class TokenSequence:
    """Tokens, and for each whether it is predicted. The first token has nothing before it, so it never is.

    The images fill the placeholders among the tokens in turn. A placeholder after the last image is just a token.
    """

    tokens: np.ndarray
    trained: np.ndarray
    images: tuple[ImageInput, ...] = ()

    def __post_init__(self) -> None:
        tokens, trained = _token_ids(self.tokens), _marks(self.trained)
        if tokens.ndim != 1 or tokens.shape != trained.shape:
            what = f"{tokens.shape} tokens need as many marks, not {trained.shape}"
            raise BadSequence("trained", what, "Give two flat lists of the same length.")
        trained[:1] = False
        object.__setattr__(self, "tokens", tokens)
        object.__setattr__(self, "trained", trained)
        for image, places in self.placed():
            if len(places) < image.count or trained[places].any():
                raise ValueError(f"an image needs {image.count} placeholders that are not trained")

    def __len__(self) -> int:
        return len(self.tokens)

    @classmethod
    @legacy.old_arguments
    def prompt(cls, tokens: Sequence[int] | np.ndarray, images: Sequence[ImageInput] = ()) -> "TokenSequence":
        return cls(np.asarray(tokens), np.zeros(len(tokens), bool), tuple(images))

    def followed_by(self, tokens: Sequence[int] | np.ndarray, trained: bool = True) -> "TokenSequence":
        marks = np.append(self.trained, np.full(len(tokens), trained))
        return TokenSequence(np.append(self.tokens, tokens), marks, self.images)

    def truncated(self, length: int) -> "TokenSequence":
        """At most `length` tokens. An image that doesn't fit whole is left out, with all that follows it."""
        kept = []
        for image, places in self.placed():
            if places[-1] >= length:
                length = min(length, places[0])
                break
            kept.append(image)
        return TokenSequence(self.tokens[:length], self.trained[:length], tuple(kept))

    def placed(self) -> Iterator[tuple[ImageInput, np.ndarray]]:
        """Each image, with the places of its placeholders."""
        left = np.flatnonzero(self.tokens == self.images[0].token) if self.images else np.zeros(0, np.int64)
        for image in self.images:
            yield image, left[: image.count]
            left = left[image.count :]

    @functools.cached_property
    def identities(self) -> np.ndarray:
        """What to compare in place of `tokens`, in which all images look alike."""
        identities = self.tokens.astype(np.int64) if self.images else self.tokens
        for image, places in self.placed():
            identities[places] = ~int.from_bytes(hashlib.sha256(repr(image).encode()).digest()[:7])
        return identities

    def axes(self) -> np.ndarray:
        """Each token's position in time, row and column. Text moves along all three; an image with `columns` stands
        still in time, and takes up as many positions as its longer side."""
        axes = np.tile(np.arange(len(self), dtype=np.int32), (3, 1))
        for image, places in self.placed():
            if image.columns:
                grid = np.indices((1, image.count // image.columns, image.columns)).reshape(3, -1)
                axes[:, places] = axes[0, places[0]] + grid
                axes[:, places[-1] + 1 :] -= image.count - 1 - grid.max()
        return axes

    @property
    def shift(self) -> int:
        """By how much the position of a token that follows differs from its index."""
        return int(self.axes().max()) + 1 - len(self) if self.images else 0


@dataclass(frozen=True, eq=False)
class Example:
    """What `--batch-size` counts.

    Most hold one sequence. A conversation under a template that rewrites earlier turns holds one for each reply,
    and a preference pair holds its chosen and then its rejected answer.
    """

    sequences: tuple[TokenSequence, ...]
    row: int = 0  # the row of the data that it was made from

    @property
    def tokens(self) -> int:
        return sum(len(sequence) for sequence in self.sequences)

    @property
    def trained_tokens(self) -> int:
        return sum(int(sequence.trained.sum()) for sequence in self.sequences)


def check_vocabulary(examples: Iterable[Example], size: int | None) -> None:
    """Refuse a token that the model doesn't have. MLX would read past its embedding without a word."""
    for number, example in enumerate(examples):
        highest = max((int(sequence.tokens.max(initial=0)) for sequence in example.sequences), default=0)
        if size and highest >= size:
            what = f"example {number} has the token id {highest}, and the model's ids end at {size - 1}"
            raise InputError("examples", what, "Tokenize them with this model's tokenizer.")


def _token_ids(given: Any) -> np.ndarray:
    ids = _numbers(given, "tokens")
    wrong = ids < 0 if ids.dtype == np.int32 else (ids < 0) | (ids >= 2**31) | (ids % 1 != 0)
    if wrong.any():
        fix = "Give the tokenizer's ids. To leave a token untrained, mark it with 0 in `trained`."
        raise BadSequence("tokens", f"{ids[wrong][0]} is not a token id", fix)
    return ids.astype(np.int32, copy=False)


def _marks(given: Any) -> np.ndarray:
    marks = _numbers(given, "trained")
    if marks.dtype != bool and (wrong := (marks != 0) & (marks != 1)).any():
        fix = "From transformers' labels, make them with `[label != -100 for label in labels]`."
        raise BadSequence("trained", f"its marks are 0 or 1, not {marks[wrong][0]}", fix)
    return marks.astype(bool)


def _numbers(given: Any, name: str) -> np.ndarray:
    with suppress(TypeError, ValueError):
        if (values := np.asarray(given)).dtype.kind in "biuf":
            return values
    raise BadSequence(name, "is not a list of numbers", "Give one number for each token.")
