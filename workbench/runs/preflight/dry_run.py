"""Trying a run's heaviest step for real, to measure its memory and time."""

import functools
import heapq
import math
import statistics
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from workbench import units
from workbench.config.train import TrainConfig
from workbench.errors import OutOfMemory
from workbench.progress import OnProgress, Progress, ignore
from workbench.runs.preflight.fit_check import Advice, Remedy, advise, remedies_within
from workbench.runs.queue.device_lock import device_is_held, holding_device
from workbench.runs.starting_weights import resolve_start
from workbench.training.batch import Batch
from workbench.training.schedule import batches_per_epoch

if TYPE_CHECKING:
    from workbench.training.loop import Trainer


@dataclass(frozen=True)
class Measured:
    """What a dry run found. The measurements are None if the step ran out of memory."""

    fits: bool
    advice: Advice
    peak_memory: int | None = None
    steps: int | None = None
    step_seconds: float | None = None  # of a typical step
    total_seconds: float | None = None
    remedies: tuple[Remedy, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """What `--dry-run --json` prints."""
        measured = ("fits", "peak_memory", "steps", "step_seconds", "total_seconds")
        advised = ("longest", "trainable_parameters", "disk_needed", "disk_free")
        return (
            {name: getattr(self, name) for name in measured}
            | {"estimated_memory": self.advice.memory, "memory_limit": self.advice.limit}
            | {name: getattr(self.advice, name) for name in advised}
            | {"remedies": [remedy.changes for remedy in self.remedies]}
        )

    def __str__(self) -> str:
        advice = self.advice
        lines = ["Does not fit: it ran out of memory, even at the leanest setting."]
        if self.peak_memory and self.step_seconds and self.total_seconds:
            lines = [
                f"{'Fits' if self.fits else 'Does not fit'}: the heaviest step took {units.size(self.peak_memory)} "
                f"of {units.size(advice.limit)} (the estimate was {units.size(advice.memory)}).",
                f"{self.steps:,} steps of {units.duration(self.step_seconds)} take about "
                f"{units.duration(self.total_seconds)}, with loading and validation.",
            ]
        lines.append(
            f"It trains {advice.trainable_parameters:,} parameters, and needs {units.size(advice.disk_needed)} of "
            f"{units.size(advice.disk_free)} free on disk."
        )
        return "\n".join(lines + [f"Would fit: {remedy}." for remedy in self.remedies])


def dry_run(config: TrainConfig, on_progress: OnProgress = ignore) -> Measured:
    """Load the data and the model, and take the heaviest step and a typical one. Nothing is saved."""
    from workbench.training.loop import Trainer

    if device_is_held():
        on_progress(Progress("Waiting for another job to leave the device"))
    config = resolve_start(config).replace(workers=1)
    advice = advise(config)
    with holding_device():
        try:
            start = time.perf_counter()
            trainer = Trainer.load(config, on_progress)
            loading = time.perf_counter() - start
            heaviest, typical, longest, tokens = _survey(trainer)
            advice = advise(config, longest, tokens)
            seconds: list[float] = []
            # The first step compiles, and only from the second on are the optimizer's moments there.
            for task, step in (("Warming up", typical), ("The heaviest step", heaviest), ("A typical step", typical)):
                on_progress(Progress(task, len(seconds), 4))
                start = time.perf_counter()
                trainer.train_step(trainer.examples(step))
                seconds.append(time.perf_counter() - start)
            on_progress(Progress("Validating", 3, 4))
            start = time.perf_counter()
            trainer.validate()
            validating = time.perf_counter() - start
            trainer.state()  # the copies that a save makes
        except OutOfMemory:
            remedies = tuple(remedies_within(config, advice.longest, min(advice.limit, 0.8 * advice.memory)))
            return Measured(False, advice, remedies=remedies)
    peak, steps, every = trainer.engine.peak_memory(), trainer.steps, trainer.config.eval_every
    total = loading + seconds[0] + (steps - 1) * seconds[-1] + (1 + math.ceil(steps / (every or steps))) * validating
    # Where the estimate proved too low, a remedy must leave that much more room.
    room = advice.limit * min(1, advice.memory / peak)
    remedies = tuple(remedies_within(config, longest, room)) if peak > advice.limit else ()
    fits = peak <= advice.limit and advice.disk_needed <= advice.disk_free
    return Measured(fits, advice, peak, steps, seconds[-1], total, remedies)


def _survey(trainer: "Trainer") -> tuple[int, int, int, int]:
    """The heaviest step, a step of about the mean size, the longest sequence, and the heaviest step's tokens."""
    held, longest = {}, {}
    looked_at = max(2000, batches_per_epoch(trainer.config, len(trainer.train)))
    for step in range(trainer.steps, 0, -1)[:looked_at]:
        lengths = [len(sequence) for example in trainer.examples(step) for sequence in example.sequences]
        held[step], longest[step] = sum(lengths), max(lengths)

    @functools.cache
    def demand(step: int) -> tuple[int, int]:
        """The peak that the plan expects, and the tokens of the largest pack."""
        packs = Batch(trainer.engine, trainer.examples(step), trainer.objective.whole).packs
        tokens = max([longest[step], *(len(pack.tokens) for pack in packs if trainer.config.packing != "off")])
        return max(map(trainer.engine.planned_peak, packs), default=0), tokens

    candidates = [max(longest, key=longest.__getitem__), *heapq.nlargest(16, held, key=held.__getitem__)]
    heaviest, mean = max(candidates, key=demand), statistics.fmean(held.values())
    return heaviest, min(held, key=lambda step: abs(held[step] - mean)), max(longest.values()), demand(heaviest)[1]
