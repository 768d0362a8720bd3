"""`--token-budget`: the part of the training data that is most worth its tokens."""

import itertools
import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from workbench.data.cache import Examples
from workbench.data.examples import Example
from workbench.data.packing import common_prefix
from workbench.data.render import Renderer
from workbench.errors import InputError
from workbench.replies.parsing import parse_reply

_RESULT_TOKENS = 48  # of what follows a call, in which an agent says that it failed
_FAILED = re.compile(
    r"tool_use_error|(?:exit(?:ed with)? code:?) -?[1-9]|\b(?:error|traceback|failed|not found|no such file)\b"
    r"|could not find",
    re.IGNORECASE,
)


class _Worth(NamedTuple):
    cost: int
    failed_share: float  # of its replies
    tools: set[str]


def within_budget(examples: Examples, renderer: Renderer, budget: int, seed: int) -> tuple[np.ndarray, str]:
    """The indices to train on, and a notice of what is left out.

    Examples whose calls worked come first. Among equals the logs take turns, and each gives its rarest tools first.
    """
    worths = [_worth(example, renderer) for example in examples]
    if sum(worth.cost for worth in worths) <= budget:
        return examples.indices, ""
    uses = Counter(tool for worth in worths for tool in worth.tools)
    rarity = [min((uses[tool] for tool in worth.tools), default=len(worths)) for worth in worths]
    tiers = [np.ceil(4 * worth.failed_share) for worth in worths]
    rows = examples.column("row")
    logs = [
        group or ~row for group, row in zip(examples.cache.rows["group"][rows].tolist(), rows.tolist(), strict=True)
    ]
    order = sorted(np.random.default_rng(seed).permutation(len(worths)).tolist(), key=rarity.__getitem__)
    given, turn = Counter[tuple[float, int]](), {}
    for place in order:
        turn[place] = given[tiers[place], logs[place]]
        given[tiers[place], logs[place]] += 1
    chosen, spent = np.zeros(len(worths), bool), 0
    for place in sorted(order, key=lambda place: (tiers[place], turn[place])):
        if spent + worths[place].cost <= budget:
            chosen[place], spent = True, spent + worths[place].cost
    if not chosen.any():
        least = min(worth.cost for worth in worths)
        raise InputError("--token-budget", f"{budget} is less than the smallest example", f"Give {least} or more.")

    left = list(itertools.compress(worths, ~chosen))
    notice = (
        f"The token budget keeps {chosen.sum():,} of {len(worths):,} examples, with {spent:,} tokens. It leaves out "
        f"{sum(worth.cost for worth in left):,} tokens; {sum(worth.failed_share > 0 for worth in left):,} of those "
        "examples have a failed call."
    )
    if lost := uses.keys() - {tool for worth in itertools.compress(worths, chosen) for tool in worth.tools}:
        notice += f" No call of these tools is trained: {', '.join(sorted(lost))}."
    return examples.indices[chosen], notice


def _worth(example: Example, renderer: Renderer) -> _Worth:
    """An example costs its distinct tokens. What it shares with others of its step only makes it cheaper."""
    sequences, tools, failures = example.sequences, set(), []
    shared = sum(common_prefix(first.identities, second.identities) for first, second in itertools.pairwise(sequences))
    longest = max(sequences, key=len)
    for sequence in sequences:
        edges = np.flatnonzero(np.diff(sequence.trained, prepend=False, append=False))
        for start, end in edges.reshape(-1, 2):
            calls = parse_reply(renderer.decode(sequence.tokens[start:end])).get("tool_calls", [])
            tools |= {call["function"]["name"] for call in calls}
            # Where each reply is a sequence of its own, its result stands in a later one.
            following = (sequence if end + 1 < len(sequence) else longest).tokens[end : end + _RESULT_TOKENS]
            failures.append(bool(calls and _FAILED.search(renderer.decode(following))))
    return _Worth(example.tokens - shared, float(np.mean(failures or [False])), tools)
