"""The work that every contender of a row is given, and the clock that each is timed with."""

import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from benchmarks import workloads
from benchmarks.profiling import Profile
from workbench.data.examples import Example
from workbench.paths import home

LR, RANK, ALPHA, GENERATIONS = 2e-4, 16, 32, 8


def stored(name: str) -> Path:
    """Where a model with random weights, or its first adapter, is kept."""
    return home() / "benchmarks" / name


@dataclass(frozen=True)
class Case:
    engine: Literal["torch", "mlx"]
    model: str
    workload: str
    task: Literal["sft", "dpo", "grpo", "kto", "generate"] = "sft"
    warm_up: int = 1  # steps that are run but not counted
    timed: int = 3
    batch_size: int = 8
    new_tokens: int = 64  # in GRPO and generation, the length of every reply
    rehearsed: bool = False  # the timed steps repeat the warm-up's, so that no contender is timed building a new shape

    def __str__(self) -> str:
        return f"{self.engine}/{self.model}/{self.workload}/{self.task}"

    def steps(self, folder: Path) -> list[list[Example]]:
        steps = workloads.steps(self.workload, folder, self.warm_up + self.timed, self.batch_size)
        return [steps[index % self.warm_up] for index in range(len(steps))] if self.rehearsed else steps


@dataclass
class Clock:
    """Start it just before the first step, and `tick` after each, once the device has finished."""

    case: Case
    to_beat: list[float]  # the steps of the peer's best setting so far
    profiled: bool = False  # whether the timed steps are profiled, into `notes`
    seconds: list[float] = field(default_factory=list)
    losses: list[float | None] = field(default_factory=list)
    notes: dict[str, Any] = field(default_factory=dict)
    started: float = 0.0

    def start(self) -> None:
        self._switch_profiler()
        self.started = self._last = time.perf_counter()

    def tick(self, loss: float | None = None) -> bool:
        """Whether to go on: a setting that is clearly slower than the best need not run to the end."""
        self.seconds.append(time.perf_counter() - self._last)
        self.losses.append(loss)
        self._switch_profiler()
        self._last = time.perf_counter()
        ratios = [took / best for took, best in zip(self.seconds, self.to_beat, strict=False)][
            bool(self.case.warm_up) :
        ]
        # The later half, since the first steps may still compile.
        return len(ratios) < max(1, self.case.warm_up // 2) or statistics.median(ratios[len(ratios) // 2 :]) < 1.03

    def _switch_profiler(self) -> None:
        if self.profiled and len(self.seconds) == self.case.warm_up:
            self._profile = Profile()
        elif self.profiled and len(self.seconds) == self.case.warm_up + self.case.timed:
            self.notes["profile"] = self._profile.finish()
