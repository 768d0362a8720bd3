"""Which examples are held out, and how often each of the others is in an epoch."""

from collections.abc import Sequence

import numpy as np


def families(*links: np.ndarray) -> np.ndarray:
    """A label for each row that is the same for all rows joined by links. A link names another row, or is -1."""
    labels = np.arange(len(links[0]))
    rows = np.concatenate([np.flatnonzero(link >= 0) for link in links])
    others = np.concatenate([link[link >= 0] for link in links])
    while (labels[rows] != labels[others]).any():
        np.minimum.at(labels, np.maximum(labels[rows], labels[others]), np.minimum(labels[rows], labels[others]))
        while (labels[labels] != labels).any():
            labels = labels[labels]
    return labels


def held_out(labels: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """A seeded choice of about `fraction` of the examples, which never parts those with the same label.

    It is never all of them, and it is none if every family is far larger than what was asked for.
    """
    _, family_of, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    wanted = min(max(round(fraction * len(labels)), 1), len(labels) - 1) if fraction else 0
    chosen, missing = np.zeros(len(sizes), bool), wanted
    order = np.random.default_rng([seed, 1]).permutation(len(sizes))
    for family in order:
        if missing <= 0:
            break
        if sizes[family] <= missing:
            chosen[family] = True
            missing -= sizes[family]
    if wanted and not chosen.any() and sizes.min() <= len(labels) / 3:
        chosen[order[sizes[order].argmin()]] = True
    return chosen[family_of]


def mix(indices: np.ndarray, sources: np.ndarray, weights: Sequence[float], seed: int) -> np.ndarray:
    """Each source's examples as many times as its weight says; the fraction of a weight takes a seeded sample."""
    generator = np.random.default_rng([seed, 2])
    taken = []
    for source, weight in enumerate(weights):
        examples = indices[sources == source]
        if len(examples):
            taken.append(np.resize(generator.permutation(examples), max(round(weight * len(examples)), 1)))
    return np.sort(np.concatenate(taken)) if taken else indices
