"""Exact and near duplicates, found as the rows go by.

Near duplicates have the same answers, and what differs between the rest of their text is small changes of wording.
A MinHash signature finds the candidates, so the cost of a row does not grow with their number; their texts decide.
"""

import array
import hashlib
import json
import re
import tempfile
import weakref
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.data.images import files, parts
from workbench.data.records import BadRow
from workbench.data.schemas.messages import text_of

NEAR = 0.85  # the least share of words that a changed sentence keeps

_BINS, _BANDS = 64, 8
_MIX = np.uint64(0x9E3779B97F4A7C15)
_EMPTY = np.iinfo(np.uint64).max
_SENTENCE_END = re.compile(r"[.!?:;]\s|[\n\u3002\uff01\uff1f]")
_PUNCTUATION = re.compile(r"""[.,;:!?](?!\d)|["'`]""")
_SHARED_BY, _MOST_COUNTED = 3, 200_000  # a sentence in this many different rows is their common instruction


@dataclass(frozen=True)
class Duplicate:
    of: int  # an earlier row, counted in calls of `add` from 0
    exact: bool


class Finder:
    """Keeps about 300 bytes for each row in memory, and the rows' questions in a temporary file."""

    def __init__(self) -> None:
        self._first_with: dict[int, int] = {}
        self._signatures = np.zeros((512, _BINS), np.uint8)
        self._rows_with: Counter[int] = Counter()  # for each sentence's hash
        self._texts = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._texts.close)
        self._ends = array.array("q", [0])
        self._index()

    def add(self, content: dict[str, Any]) -> Duplicate | None:
        """The earlier row that this one repeats, if any."""
        number = len(self._ends) - 1
        if number == len(self._signatures):
            self._signatures = np.concatenate([self._signatures, np.zeros_like(self._signatures)])
            self._index()
        content = parts.written(content, _identity)
        first = self._first_with.setdefault(_digest(json.dumps(_without_ids(content), sort_keys=True)), number)
        if first != number:
            self._ends.append(self._ends[-1])
            return Duplicate(first, exact=True)
        text = _Text.of(content)
        self._texts.seek(self._ends[-1])
        self._ends.append(self._ends[-1] + self._texts.write(json.dumps(vars(text)).encode()))
        original = self._near_original(text, number)
        if original is not None:
            return Duplicate(original, exact=False)
        self._rows_with.update(set(map(hash, text.asked)))
        if len(self._rows_with) > _MOST_COUNTED:
            self._rows_with = Counter(dict(self._rows_with.most_common(_MOST_COUNTED // 10)))
        return None

    def _near_original(self, text: "_Text", number: int) -> int | None:
        particular = [sentence for sentence in text.asked if self._rows_with[hash(sentence)] < _SHARED_BY]
        signature = self._signatures[number] = _signature("".join(particular or text.asked), text.answers)
        slots = self._slots(signature)
        candidates = set(self._table[slots].tolist())
        self._table[slots] = number
        candidates.add(self._first_with.setdefault(_digest(f"{text.answers} {' '.join(text.asked)}"), number))
        for other in sorted(candidates - {-1, number}):
            self._texts.seek(self._ends[other])
            if text.is_near(_Text(**json.loads(self._texts.read(self._ends[other + 1] - self._ends[other])))):
                return other
        return None

    def _index(self) -> None:
        """A slot holds the last row with a band that hashes to it. Losing a few to collisions keeps it this small."""
        self._table = np.full(4 * _BANDS * len(self._signatures), -1, np.int32)
        for start in range(0, len(self._signatures), 2**16):
            rows = start + np.flatnonzero(self._signatures[start : start + 2**16].any(axis=1))
            self._table[self._slots(self._signatures[rows])] = rows[:, None]

    def _slots(self, signatures: np.ndarray) -> np.ndarray:
        bands = signatures.view(np.uint64) + np.arange(_BANDS, dtype=np.uint64)
        return _hashed(bands) % np.uint64(len(self._table))


@dataclass(frozen=True)
class _Text:
    """A row as it is compared: without letter case, spacing and punctuation."""

    answers: int  # a digest of all that must be equal: replies, calls, labels, images and the columns for rewards
    setting: int  # a digest of the system prompt and the tools; 0 if there are none
    asked: list[str]  # the sentences of its plain text, or of what users and tools say

    @classmethod
    def of(cls, content: dict[str, Any]) -> "_Text":
        lists = parts.message_lists(content)
        answers: list[Any] = [
            {key: value for key, value in content.items() if key not in (*lists, "text", "tools")},
            lists,
        ]
        setting, asked = list(content.get("tools", ())), [content.get("text", "")]
        for message in parts.messages_of(content):
            text = text_of(message["content"])
            if message["role"] == "assistant":
                calls = [call["function"] for call in message.get("tool_calls", ())]
                answers.append([" ".join(text.casefold().split()).rstrip(".!"), calls, message.get("weight")])
                asked.append(message.get("reasoning_content", ""))
            else:
                (setting if message["role"] == "system" else asked).append(text)
        sentences = (_PUNCTUATION.sub("", piece) for piece in _SENTENCE_END.split("\n".join(asked).casefold()))
        return cls(
            _digest(json.dumps(answers, sort_keys=True)),
            _digest(json.dumps(setting)) if setting else 0,
            [" ".join(words) for sentence in sentences if (words := sentence.split())],
        )

    def is_near(self, other: "_Text") -> bool:
        """Only the sentences that differ are weighed, so an instruction that both have makes them no more alike."""
        if self.answers != other.answers or (self.setting and other.setting and self.setting != other.setting):
            return False
        if " ".join(self.asked) == " ".join(other.asked):
            return True
        if len(self.asked) != len(other.asked):
            return False
        changed = ((ours, theirs) for ours, theirs in zip(self.asked, other.asked, strict=True) if ours != theirs)
        return all(_is_reworded(ours, theirs) for ours, theirs in changed)


def _is_reworded(first: str, second: str) -> bool:
    """Text without spaces between its words, such as Chinese, is compared by characters."""
    by_words = " " in first or first.isascii()
    ours, theirs = (Counter(text.split() if by_words else text) for text in (first, second))
    return (ours & theirs).total() >= NEAR * max(ours.total(), theirs.total())


def _signature(text: str, salt: int) -> np.ndarray:
    """One hash for all bins: its top bits choose the bin, which keeps a byte of its least hash, or 0 while empty."""
    data = text.encode(errors="replace").replace(b" ", b"").ljust(8)
    hashes = _hashed(np.ndarray(len(data) - 7, "<u8", data, strides=(1,)) ^ np.uint64(salt))  # of each 8 bytes
    least = np.full(_BINS, _EMPTY, np.uint64)
    np.minimum.at(least, (hashes >> np.uint64(58)).astype(np.intp), hashes)
    return np.where(least == _EMPTY, 0, least % np.uint64(255) + np.uint64(1)).astype(np.uint8)


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest())


def _hashed(values: np.ndarray) -> np.ndarray:
    mixed = values * _MIX
    mixed = (mixed ^ (mixed >> np.uint64(32))) * _MIX
    return mixed ^ (mixed >> np.uint64(32))


def _identity(image: str) -> str:
    with suppress(BadRow):  # it is reported when it is decoded
        return files.digest(files.read(image))
    return image


def _without_ids(content: dict[str, Any]) -> dict[str, Any]:
    """The ids of tool calls are random."""

    def bare(message: dict[str, Any]) -> dict[str, Any]:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        return message | {"tool_call_id": None, "tool_calls": calls}

    return content | {key: list(map(bare, content[key])) for key in parts.message_lists(content)}
