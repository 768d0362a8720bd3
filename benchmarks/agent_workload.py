"""The work of `benchmarks.agents`, in token ids that are written out as words.

Random weights write no tool call, so both contenders take every reply as one. Each then runs its own loop: it calls
the tool, adds the result to the context and samples again.
"""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from workbench.data.examples import Example, TokenSequence

TURNS, PREAMBLE_TOKENS, RESULT_TOKENS = 6, 2000, 64
CALL = {"type": "function", "function": {"name": "look", "arguments": {}}}
_seeds = itertools.count()


class Looking:
    """An environment whose results and rewards are random."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(next(_seeds))

    def reset(self, **columns: Any) -> None:
        pass

    def get_reward(self) -> float:
        return self._random.random()

    def look(self) -> str:
        """Look around."""
        return words(self._random.integers(3, 49000, RESULT_TOKENS))


def prompt(example: Example) -> list[dict[str, str]]:
    """The example's tokens as a task, behind the preamble that all tasks share."""
    preamble = np.random.default_rng(1).integers(3, 49000, PREAMBLE_TOKENS)
    return [{"role": "user", "content": words([*preamble, *example.sequences[0].tokens])}]


def labelled(pairs: list[Example]) -> list[tuple[TokenSequence, bool]]:
    """Of each pair in turn the chosen answer or the rejected one, so that no two rows share a prompt."""
    return [(pair.sequences[place % 2], place % 2 == 0) for place, pair in enumerate(pairs)]


def words(tokens: Iterable[int]) -> str:
    return "".join(f" <{token}>" for token in tokens)


def token_ids(text: str) -> list[int]:
    return [int(word[1:-1]) for word in text.split()]
