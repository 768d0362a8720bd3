"""Choosing tokens in NumPy, for all that the engines' own samplers don't do: grammars, penalties, log-probabilities."""

from collections import Counter

import numpy as np

from workbench.config.chat import ReplySettings
from workbench.inference.constraints import Constraint
from workbench.inference.conversation import TokenLogprob


def needs_sampler(settings: ReplySettings) -> bool:
    """Whether these settings go beyond what an engine does on its device."""
    penalties = settings.frequency_penalty, settings.presence_penalty, settings.repetition_penalty - 1
    return bool(settings.min_p) or any(penalties)


class Sampler:
    """A `Chooser` for one reply. With `top_logprobs`, it keeps each token's log-probability and that many rivals."""

    def __init__(
        self,
        settings: ReplySettings,
        prompt: np.ndarray,
        seed: int,
        constraint: Constraint | None = None,
        logit_bias: dict[int, float] | None = None,
        top_logprobs: int | None = None,
    ) -> None:
        self._settings, self._constraint, self._top_logprobs = settings, constraint, top_logprobs
        self._bias, self._random = logit_bias or {}, np.random.default_rng(seed)
        self._in_prompt, self._counts = np.unique(prompt), Counter[int]()
        self.last_logprob: TokenLogprob | None = None

    def __call__(self, logits: np.ndarray) -> int:
        scores = self._penalized(logits)
        if self._constraint:
            self._constraint.mask(scores)
        token = self._sample(scores) if self._settings.temperature else int(scores.argmax())
        self._counts[token] += 1
        if self._constraint:
            self._constraint.accept(token)
        if self._top_logprobs is not None:
            self.last_logprob = _token_logprob(logits, token, self._top_logprobs)
        return token

    def _penalized(self, logits: np.ndarray) -> np.ndarray:
        settings, scores = self._settings, logits.copy()
        written, counts = (np.fromiter(values, np.int64) for values in (self._counts, self._counts.values()))
        if settings.repetition_penalty != 1:  # as in transformers: over the prompt and the reply
            seen = np.union1d(self._in_prompt, written)
            scores[seen] *= np.where(scores[seen] > 0, 1 / settings.repetition_penalty, settings.repetition_penalty)
        scores[written] -= settings.presence_penalty + settings.frequency_penalty * counts  # as OpenAI's: the reply
        for token, bias in self._bias.items():
            scores[token] += bias
        return scores

    def _sample(self, scores: np.ndarray) -> int:
        settings = self._settings
        weights = np.exp((scores.astype(np.float64) - scores.max()) / settings.temperature)  # the likeliest has 1
        least = settings.min_p
        if settings.top_k or settings.top_p < 1:
            ranked = np.sort(weights)[::-1][: settings.top_k or None]
            sums = ranked.cumsum()
            least = max(least, ranked[np.searchsorted(sums, settings.top_p * sums[-1])])
        sums = np.where(weights >= least, weights, 0).cumsum()
        return int(np.searchsorted(sums, (1 - self._random.random()) * sums[-1]))


def _token_logprob(logits: np.ndarray, token: int, rivals: int) -> TokenLogprob:
    shifted = logits - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    top = np.argpartition(-logprobs, rivals)[:rivals].tolist()
    likeliest = sorted(((rival, float(logprobs[rival])) for rival in top), key=lambda pair: -pair[1])
    return TokenLogprob(token, float(logprobs[token]), likeliest)
