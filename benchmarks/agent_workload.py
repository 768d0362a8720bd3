"""The work of `benchmarks.agents`, in token ids that are written out as words.

Random weights write no tool call, so both contenders take every reply as one. Each then runs its own loop: it calls
the tool, adds the result to the context and samples again.
"""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from benchmarks.case import GENERATIONS, Case
from workbench.data.examples import Example, TokenSequence

TURNS = 6
CALL = {"type": "function", "function": {"name": "look", "arguments": {}}}
_seeds = itertools.count()


class Looking:
    """An environment whose results and rewards are random."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(next(_seeds))

    def reset(self, result_tokens: int, **columns: Any) -> None:
        self._result_tokens = result_tokens

    def get_reward(self) -> float:
        return self._random.random()

    def look(self) -> str:
        """Look around."""
        return words(self._random.integers(3, 49000, self._result_tokens))


def task(case: Case, example: Example) -> dict[str, Any]:
    """A row: the example's tokens, behind the preamble that all tasks share. A result is as long as a reply."""
    preamble = np.random.default_rng(1).integers(3, 49000, preamble_tokens(case))
    content = words([*preamble, *example.sequences[0].tokens])
    return {"prompt": [{"role": "user", "content": content}], "result_tokens": case.new_tokens}


def preamble_tokens(case: Case) -> int:
    """2,000 for replies of 64. A try on a CPU scales it down, since TRL's step there would take minutes."""
    return 2000 * case.new_tokens // 64


def after_prompt(case: Case) -> int:
    """The tokens of a rollout's replies, and of the results between them."""
    return (2 * TURNS - 1) * case.new_tokens


def check_step(case: Case, example: Example, tokens: int, trained: int) -> None:
    """Both contenders must hold and train as many tokens in a step. All tasks are as long as this one."""
    rollouts = case.batch_size * GENERATIONS
    wanted = (
        rollouts * (preamble_tokens(case) + example.tokens + after_prompt(case)),
        rollouts * TURNS * case.new_tokens,
    )
    if (tokens, trained) != wanted:
        raise RuntimeError(f"the step's tokens and trained tokens are {tokens, trained}, not {wanted}")


def labelled(pairs: list[Example]) -> list[tuple[TokenSequence, bool]]:
    """Of each pair in turn the chosen answer or the rejected one, so that no two rows share a prompt."""
    return [(pair.sequences[place % 2], place % 2 == 0) for place, pair in enumerate(pairs)]


def words(tokens: Iterable[int]) -> str:
    return "".join(f" <{token}>" for token in tokens)


def token_ids(text: str) -> list[int]:
    return [int(word[1:-1]) for word in text.split()]
