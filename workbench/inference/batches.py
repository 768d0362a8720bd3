"""Which of many prompts are answered together."""

from collections.abc import Iterator, Mapping, Sized

_BATCH_TOKENS = 32_768  # bounds the key-value cache of a batch


def batches(prompts: Mapping[int, Sized], most: int) -> Iterator[list[int]]:
    """Their keys. Prompts of like length go together, the longest first, so that running out of memory shows early."""
    left = sorted(prompts, key=lambda index: -len(prompts[index]))
    while left:
        size = max(1, min(most, _BATCH_TOKENS // len(prompts[left[0]])))
        yield left[:size]
        left = left[size:]
