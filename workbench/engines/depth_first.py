"""A pack that is too large for one pass, scored and trained piece by piece. `data/pieces.py` explains the order."""

from collections.abc import Callable, Sequence

import numpy as np

from workbench.data.packing import Pack
from workbench.data.pieces import Outline, Piece, make_piece, parts_an_example
from workbench.engines.planning import Route
from workbench.engines.protocol import Scores, Traversal, Weights


def score(
    traversal: Traversal, pack: Pack, outlines: Sequence[Outline], seeds: dict[Outline, int] | None = None
) -> Scores:
    """Every target's score. Without `seeds` there is no dropout."""
    count = len(pack.target_nodes)
    scores = Scores(np.zeros(count, np.float32), np.zeros(count, bool))
    for outline in outlines:
        piece = make_piece(pack, outline)
        found = traversal.forward(piece, seeds[outline] if seeds else None)()
        for whole, part in zip(scores, found, strict=True):
            whole[piece.places] = part[: len(piece.places)]
    return scores


def train(
    traversal: Traversal, pack: Pack, route: Route, weights: Weights, next_seed: Callable[[], int]
) -> Callable[[], np.ndarray]:
    """As `Engine.forward_backward`."""
    # A trunk's two forward passes must drop the same inputs. A joined piece exists only where there is no dropout.
    seeds = {outline: next_seed() for outline in route.outlines}
    if callable(weights) and parts_an_example(pack, route.outlines):
        weights = weights(score(traversal, pack, route.outlines, seeds).logprobs)
    logprobs = np.full(len(pack.target_nodes), np.nan, np.float32)
    results = []
    for outline, backward in route.visits:
        piece, seed = make_piece(pack, outline), seeds.get(outline, 0)
        if backward:
            results.append((piece.places, traversal.backward(piece, _weights_in(piece, weights, logprobs), seed)))
        elif callable(weights) and len(piece.places):
            logprobs[piece.places] = traversal.forward(piece, seed)().logprobs
        else:
            traversal.forward(piece.without_targets(), seed)

    def fetch_all() -> np.ndarray:
        for places, fetch in results:
            logprobs[places] = fetch()[: len(places)]
        return logprobs

    return fetch_all


def _weights_in(piece: Piece, weights: Weights, logprobs: np.ndarray) -> Weights:
    """The piece's share of the pack's weights. `logprobs` holds those found so far, and NaN for the rest."""
    if not len(piece.places):
        return np.zeros(1, np.float32)
    if not callable(weights):
        return weights[piece.places]

    def weigh(found: np.ndarray) -> np.ndarray:
        logprobs[piece.places] = found
        return weights(logprobs)[piece.places]

    return weigh
