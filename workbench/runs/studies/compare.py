"""Controlled comparison: a grid of runs that differ in engine, model, bits and length, and in nothing else."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from workbench.config.settings import Settings, setting
from workbench.config.train import TrainConfig
from workbench.errors import InputError
from workbench.machine import choose_dtype, choose_engine, this_machine
from workbench.models import length_limit
from workbench.runs import queue
from workbench.runs.store.folder import Run
from workbench.runs.studies.study import Study

DEFAULT_STEPS = 20


@dataclass(frozen=True, kw_only=True)
class Grid(Settings):
    title = "Grid"

    engine: tuple[Literal["mlx", "torch"], ...] = setting((), "An engine to compare. Default: all that are installed.")
    model: tuple[str, ...] = setting((), "A model to compare.")
    bits: tuple[Literal["none", "8", "4"], ...] = setting((), "A quantization to compare. Default: none and 4.")
    max_length: tuple[int, ...] = setting((), "A length limit to compare.", least=8)
    untimed_steps: int = setting(2, "Steps at the start that are left out of the timings.", least=0)


@dataclass(frozen=True)
class Cell:
    label: str
    config: TrainConfig


class Comparison(Study[Grid]):
    kind, plan_type = "comparison", Grid

    @classmethod
    def create(cls, base: TrainConfig, grid: Grid, name: str | None = None) -> Self:
        """An axis that the grid leaves empty takes its default, or else the value in `base`."""
        models = [base.replace(model=model).with_absolute_paths() for model in grid.model or [base.model]]
        grid = grid.replace(
            engine=[choose_engine(engine) for engine in grid.engine or this_machine().engines],
            model=[config.model for config in models],
            bits=grid.bits or (("none",) if base.method == "full" else ("none", "4")),
            max_length=grid.max_length or min(length_limit(config) for config in models),
        )
        # Left to itself, each engine would take its own fastest dtype.
        types = {choose_dtype(base.dtype, engine) for engine in grid.engine}
        base = base.replace(dtype=types.pop() if len(types) == 1 else "float32", patience=None)
        if not (base.steps or base.epochs):
            base = base.replace(steps=DEFAULT_STEPS)
        if base.steps and base.steps <= grid.untimed_steps:
            raise InputError("--steps", "no step is left to be timed", "Give more than --untimed-steps.")
        if base.eval_every is None:
            base = base.replace(eval_every=0)
        for cell in _cells(base, grid):
            length_limit(cell.config)  # refuses a model or a length before anything is written
        comparison = cls._new(base, grid, name)
        for cell in comparison.cells():
            Run.create(cell.config, out=comparison.run_folder(cell.label))
        return comparison

    def cells(self) -> list[Cell]:
        return _cells(self.base, self.plan)

    def run(self, cell: Cell) -> Run | None:
        """None if it was deleted."""
        folder = self.run_folder(cell.label)
        return Run(folder) if folder.is_dir() else None

    def runs(self) -> list[Run]:
        return [run for cell in self.cells() if (run := self.run(cell))]

    def state(self) -> str:
        """A cell that failed or was killed has its result too."""
        states = {run.status().state for run in self.runs()}
        found = next((state for state in ("running", "queued", "stopped", "new") if state in states), "finished")
        return "stopped" if found == "new" else found

    def submit(self) -> None:
        for run in self.runs():
            if run.status().state in ("new", "stopped", "killed"):  # a kill may have had another cause than memory
                queue.submit(run)

    def stop(self) -> None:
        for run in reversed(self.runs()):  # the waiting ones first, lest one of them start
            with suppress(InputError):
                queue.stop(run)


def _cells(base: TrainConfig, grid: Grid) -> list[Cell]:
    axes: list[Sequence[Any]] = [grid.model, grid.max_length, grid.engine, grid.bits]
    models, lengths, engines, widths = (list(dict.fromkeys(axis)) for axis in axes)
    cells = []
    for model, length, engine, bits in itertools.product(models, lengths, engines, widths):
        parts = [
            f"{models.index(model) + 1}-{Path(model).name[:40]}" if len(models) > 1 else "",
            str(length) if len(lengths) > 1 else "",
            engine,
            f"{bits}bit" if bits != "none" else "",
        ]
        config = base.replace(model=model, max_length=length, engine=engine, bits=None if bits == "none" else bits)
        cells.append(Cell("-".join(filter(None, parts)), config))
    return cells
