"""What an export is held against: the trained and the base model's log-probabilities on sample rows."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from workbench.data.examples import Example, TokenSequence
from workbench.data.packing import make_pack
from workbench.engines import load_for_inference
from workbench.engines.protocol import Engine, Sampling
from workbench.errors import InputError
from workbench.export.tuned import Tuned
from workbench.machine import this_machine
from workbench.models import text_config
from workbench.progress import Progress

log = logging.getLogger(__name__)

TOKENS, ROWS, IMAGES = 160, 16, 6  # rows are added until they hold so many of one of these
LEAST_TOKENS = 8  # for a verdict
CONTEXT, TARGETS = 384, 48  # of each row, so many tokens before its first trained one, and from there on
_QUESTIONS = (
    "Introduce yourself.",
    "What is 17 + 25?",
    "Write a function that reverses a list.",
    "Why is the sky blue?",
)


@dataclass(frozen=True)
class Reference:
    """The log-probabilities are those of the rows' trained tokens."""

    rows: list[TokenSequence]
    dtype: str
    trained: np.ndarray
    base: np.ndarray


def make_reference(tuned: Tuned, dtype: str) -> Reference:
    samples = _sample_rows(tuned)
    tuned.on_progress(Progress("Scoring the trained model"))
    trained_on = tuned.settings.engine
    engine_name = trained_on if trained_on in this_machine().engines else "auto"
    engine = load_for_inference(tuned.folder, engine_name, dtype, tuned.base_model if tuned.adapter else "")
    rows = [_window(row if row.trained.any() else _answered(row, engine, tuned)) for row in samples]
    if sum(row.trained.sum() for row in rows) < LEAST_TOKENS:
        rows = list(map(_with_end_of_prompt, rows))
    pack = make_pack([Example((row,)) for row in rows])
    trained = np.concatenate(pack.spread(engine.score(pack).logprobs))
    if tuned.settings.from_scratch:
        base = np.full_like(trained, -np.log(text_config(tuned.config)["vocab_size"]))
    else:
        base = np.concatenate(pack.spread(engine.score(pack, reference=True).logprobs))
    return Reference(rows, engine.config.dtype, trained, base)


def _sample_rows(tuned: Tuned) -> Sequence[TokenSequence]:
    """From the training data, where the fine-tune shows most. A row with nothing trained is a prompt."""
    try:
        examples = tuned.examples
    except InputError as error:
        log.warning("Verifying on general questions: the run's data can't be read (%s: %s).", error.where, error.what)
        return [tuned.renderer.prompt_sequence([{"role": "user", "content": question}]) for question in _QUESTIONS]
    places = np.random.default_rng(0).choice(len(examples), min(ROWS, len(examples)), replace=False)
    rows = [examples[int(place)].sequences[0] for place in places]
    tokens = np.cumsum([min(row.trained.sum(), TARGETS) or TARGETS for row in rows])
    images = np.cumsum([len(row.images) for row in rows])
    return rows[: min(np.searchsorted(tokens, TOKENS), np.searchsorted(images, IMAGES)) + 1]


def _answered(prompt: TokenSequence, engine: Engine, tuned: Tuned) -> TokenSequence:
    sampling = Sampling(max_tokens=TARGETS, stop_tokens=tuple(tuned.renderer.stop_tokens))
    return prompt.followed_by([sampled.token for sampled in engine.sample([prompt], sampling)])


def _with_end_of_prompt(row: TokenSequence) -> TokenSequence:
    """A few one-word replies are too little to judge by."""
    is_late_word = (np.arange(len(row)) >= len(row) - LEAST_TOKENS) & (row.identities == row.tokens)
    return TokenSequence(row.tokens, row.trained | is_late_word, row.images)


def _window(row: TokenSequence) -> TokenSequence:
    first = int(np.argmax(row.trained))
    row = row.truncated(first + TARGETS)
    if row.images:
        return row
    kept = np.r_[0, max(first - CONTEXT, 1) : len(row)]  # models lean on their first token
    return TokenSequence(row.tokens[kept], row.trained[kept])
