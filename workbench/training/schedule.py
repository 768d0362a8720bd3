"""What each step gets: its examples, their length and its learning rate. The settings and the step's number decide."""

import functools
import math
from typing import Any

import numpy as np

from workbench.config.train import TrainConfig
from workbench.data.examples import Example, TokenSequence

_SCRATCH_LR = 1e-3
_CLASSIFIER_STEPS, _MOST_CLASSIFIER_EPOCHS = 150, 10


def resolve(config: TrainConfig, examples: int, updates: int | None = None) -> TrainConfig:
    """Choose the settings that were left open. `updates` is as for `total_steps`."""
    defaults = _defaults(config, total_steps(config, examples, updates))
    return config.replace(**{name: value for name, value in defaults.items() if getattr(config, name) is None})


def for_classifier(config: TrainConfig, examples: int) -> TrainConfig:
    """A label is a token or two, so one pass over a small table is too few steps for a model to learn the task."""
    passes = math.ceil(_CLASSIFIER_STEPS / batches_per_epoch(config, examples))
    return config.replace(epochs=min(passes, _MOST_CLASSIFIER_EPOCHS))


def reopened(config: TrainConfig, steps: int | None) -> TrainConfig:
    """The reverse, for a run of so many steps. One that never began has chosen nothing."""
    defaults = _defaults(config, steps) | {"alpha": 2 * config.rank} if steps else {}
    return config.replace(**{name: None for name, value in defaults.items() if getattr(config, name) == value})


def _defaults(config: TrainConfig, steps: int) -> dict[str, Any]:
    objective = config.objective_class
    lr = objective.full_lr if config.method == "full" else objective.adapter_lr
    return {
        "epochs": None if config.steps else 1,
        "lr": _SCRATCH_LR if config.from_scratch else lr,
        "warmup_steps": steps // 20,
        "curriculum_steps": math.ceil(steps / 2) if config.curriculum_length else None,
        "eval_every": max(5, math.ceil(steps / 10)),
        **objective.defaults,
    }


def total_steps(config: TrainConfig, examples: int, updates: int | None = None) -> int:
    """A run's optimizer steps, with `updates` on each batch: by default those of the objective that `config` names."""
    batches = math.ceil(round((config.epochs or 1) * batches_per_epoch(config, examples), 6))
    return config.steps or max(1, batches) * (updates or config.workload.updates)


def batches_per_epoch(config: TrainConfig, examples: int) -> int:
    """The last batch counts, even if it is short."""
    return math.ceil(examples / config.batch_size)


def batch_indices(config: TrainConfig, examples: int, batch: int) -> list[int]:
    """The examples of a batch, counted from 0. Each epoch has every example once, so its last batch may be short."""
    epoch, place = divmod(batch, batches_per_epoch(config, examples))
    return shuffled(examples, config.seed, epoch)[place * config.batch_size :][: config.batch_size].tolist()


@functools.lru_cache(maxsize=2)
def shuffled(count: int, seed: int, epoch: int = 0) -> np.ndarray:
    """The order of an epoch's examples."""
    return np.random.default_rng([seed, epoch]).permutation(count)


def learning_rate(config: TrainConfig, step: int, steps: int) -> float:
    """For steps from 1. No step has a rate of zero: it would be wasted."""
    peak, warmup = config.lr or 0.0, config.warmup_steps or 0
    if step <= warmup:
        return peak * step / warmup
    done = min(1.0, (step - warmup - 1) / max(1, steps - warmup))
    return peak * {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}[config.schedule]


def curriculum_limit(config: TrainConfig, step: int) -> int | None:
    """The longest piece of a document at this step. It grows by the same factor each step."""
    first, last, steps = config.curriculum_length, config.max_length, config.curriculum_steps
    if not (first and last and steps) or step > steps:
        return None
    return round(first * (last / first) ** ((step - 1) / steps))


def is_document(sequence: TokenSequence) -> bool:
    """A reply can't be cut from its prompt, but plain text can be cut anywhere."""
    return bool(sequence.trained[1:].all())


def cut_documents(example: Example, limit: int) -> Example:
    """Each piece starts with the last token of the one before, so every token is still trained once."""
    pieces = []
    for sequence in example.sequences:
        if len(sequence) <= limit or not is_document(sequence):
            pieces.append(sequence)
            continue
        for start in range(0, len(sequence) - 1, limit - 1):
            pieces.append(TokenSequence(sequence.tokens[start : start + limit], sequence.trained[start:][:limit]))
    return Example(tuple(pieces), example.row)
