"""Exact and near duplicates, found as the rows go by.

A row's MinHash signature estimates which share of its 8-byte pieces another row has too. Rows whose signatures agree
in a whole band are compared, so the cost of a row does not grow with the number of rows.
"""

import hashlib
import json
import string
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.data.images import files, parts
from workbench.data.records import BadRow
from workbench.data.schemas.messages import text_of

NEAR = 0.85  # the least share of pieces that near duplicates have in common

_BINS, _BANDS = 64, 8
_MIX = np.uint64(0x9E3779B97F4A7C15)
_EMPTY = np.iinfo(np.uint64).max
_IGNORED = (string.whitespace + ".,;:!?\"'`").encode()


@dataclass(frozen=True)
class Duplicate:
    of: int  # an earlier row, counted in calls of `add` from 0
    exact: bool


class Finder:
    """Keeps about 300 bytes for each row."""

    def __init__(self) -> None:
        self._count = 0
        self._first_with: dict[int, int] = {}
        self._signatures = np.zeros((512, _BINS), np.uint8)
        self._index()

    def add(self, content: dict[str, Any]) -> Duplicate | None:
        number = self._count
        self._count += 1
        if number == len(self._signatures):
            self._signatures = np.concatenate([self._signatures, np.zeros_like(self._signatures)])
            self._index()
        content = parts.written(content, _identity)
        digest = _digest(json.dumps(_without_ids(content), sort_keys=True))
        if (first := self._first_with.setdefault(digest, number)) != number:
            return Duplicate(first, exact=True)
        signature = self._signatures[number] = _signature(_spoken(content), str(content.get("images", "")))
        slots = self._slots(signature)
        near = None
        for other in sorted(set(self._table[slots].tolist()) - {-1}):
            differing = np.count_nonzero(signature != self._signatures[other])
            if differing <= (1 - NEAR) * np.count_nonzero(signature | self._signatures[other]):
                near = Duplicate(other, exact=False)
                break
        self._table[slots] = number
        return near

    def _index(self) -> None:
        """A slot holds the last row with a band that hashes to it. Losing a few to collisions keeps it this small."""
        self._table = np.full(4 * _BANDS * len(self._signatures), -1, np.int32)
        for start in range(0, len(self._signatures), 2**16):
            rows = start + np.flatnonzero(self._signatures[start : start + 2**16].any(axis=1))
            self._table[self._slots(self._signatures[rows])] = rows[:, None]

    def _slots(self, signatures: np.ndarray) -> np.ndarray:
        bands = signatures.view(np.uint64) + np.arange(_BANDS, dtype=np.uint64)
        return _hashed(bands) % np.uint64(len(self._table))


def _signature(text: str, images: str) -> np.ndarray:
    """One hash for all bins: its top bits choose the bin, which keeps a byte of its least hash, or 0 while empty."""
    data = text.casefold().encode(errors="replace").translate(None, _IGNORED).ljust(8)
    salt = np.uint64(_digest(images) if images else 0)  # other images make it another row
    hashes = _hashed(np.ndarray(len(data) - 7, "<u8", data, strides=(1,)) ^ salt)
    least = np.full(_BINS, _EMPTY, np.uint64)
    np.minimum.at(least, (hashes >> np.uint64(58)).astype(np.intp), hashes)
    return ((least % np.uint64(255) + np.uint64(1)) * (least != _EMPTY)).astype(np.uint8)


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def _hashed(values: np.ndarray) -> np.ndarray:
    mixed = values * _MIX
    mixed = (mixed ^ (mixed >> np.uint64(32))) * _MIX
    return mixed ^ (mixed >> np.uint64(32))


def _spoken(content: dict[str, Any]) -> str:
    """A row's text without its system prompt and tools, which whole datasets have in common."""
    pieces = [content.get("text", "")]
    for key in ("messages", "prompt", "chosen", "rejected"):
        for message in content.get(key, ()):
            if message["role"] != "system":
                calls = [json.dumps(call["function"], sort_keys=True) for call in message.get("tool_calls", ())]
                pieces += [message.get("reasoning_content", ""), text_of(message["content"]), *calls]
    return "".join(pieces)


def _identity(image: str) -> str:
    with suppress(BadRow):  # it is reported when it is decoded
        return files.digest(files.read(image))
    return image


def _without_ids(content: dict[str, Any]) -> dict[str, Any]:
    """The ids of tool calls are random."""

    def bare(message: dict[str, Any]) -> dict[str, Any]:
        return message | {
            "tool_call_id": None,
            "tool_calls": [call["function"] for call in message.get("tool_calls", ())],
        }

    return content | {"messages": [bare(message) for message in content.get("messages", ())]}
