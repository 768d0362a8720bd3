"""Looking over many runs, and tidying them."""

import functools
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench import units
from workbench.errors import InputError
from workbench.runs import queue, tracking
from workbench.runs.preflight.fit_check import folder_size
from workbench.runs.store.folder import Run, Status, all_runs, check_name, runs_folder

HEADERS = ("Run", "State", "Step", "Training", "Validation", "Tokens/s", "Memory", "Disk", "Model", "Data")


@dataclass(frozen=True)
class Summary:
    name: str
    folder: str
    state: str
    message: str
    place_in_queue: int | None
    step: int
    steps: int | None
    loss: float | None
    val_loss: float | None
    reward: float | None
    val_reward: float | None
    tokens_per_second: float | None
    peak_memory: float | None
    disk: int
    model: str
    data: tuple[str, ...]

    def cells(self) -> list[str]:
        """What stands under `HEADERS`. Where a run has rewards, its loss says nothing about its progress."""
        if self.reward is None:
            name, values = "loss", (self.loss, self.val_loss)
        else:
            name, values = "reward", (self.reward, self.val_reward)
        scores = ["" if value is None else f"{name} {value:.4f}" for value in values]
        return [
            self.name,
            f"{self.state} ({self.place_in_queue})" if self.place_in_queue else self.state,
            f"{self.step}/{self.steps}" if self.steps else "",
            *scores,
            format_number(self.tokens_per_second, ",.0f"),
            units.size(self.peak_memory) if self.peak_memory else "",
            units.size(self.disk),
            Path(self.model).name,
            ", ".join(Path(source).name for source in self.data),
        ]


def summaries() -> list[Summary]:
    """Every run, newest first. No metrics file is read."""
    places = {ticket.job: place for place, ticket in enumerate(queue.tickets(), 1)}
    return [_summary(run, places.get(run.path)) for run in all_runs()]


def differences(runs: Sequence[Run]) -> list[list[str]]:
    """For each setting on which the runs disagree, its name and each run's value."""
    configs = [run.config.to_dict() for run in runs]
    values = {name: [config[name] for config in configs] for name in (configs[0] if configs else ())}
    return [[name, *map(_setting_text, row)] for name, row in values.items() if len(set(row)) > 1]


def rename(run: Run, name: str) -> Run:
    """A run that was made with `--out` keeps its folder, and is only listed under the new name."""
    check_name(name)
    _require_unused(run)
    entry = runs_folder() / run.name
    if entry.resolve() != run.path:
        raise InputError(run.path, "is not in the list of runs", "Rename its folder yourself.")
    if not entry.is_symlink():
        _require_no_adapter_on([run])
        _require_no_run_inside([run])
    tracking.forget(run)
    with run.lock():
        renamed = Run(entry.rename(entry.with_name(name)))
    for other in all_runs() if renamed.path != run.path else ():
        with suppress(InputError):  # a damaged config
            _follow_move(other, run.path, renamed.path)
    return renamed


def delete(runs: Sequence[Run]) -> None:
    """All of them, or none if one is in use."""
    distinct = {run.path: run for run in runs}.values()
    for run in distinct:
        _require_unused(run)
    _require_no_adapter_on(distinct)
    _require_no_run_inside(distinct)
    for run in sorted(distinct, key=lambda run: run.path, reverse=True):  # a run inside another goes first
        tracking.forget(run)
        run.delete()


def format_number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _setting_text(value: Any) -> str:
    return ", ".join(map(str, value)) if isinstance(value, tuple) else "none" if value is None else str(value)


def _follow_move(run: Run, old: Path, new: Path) -> None:
    """Correct the settings that name something in a renamed folder: a result to start from, or a script's rows."""

    def moved(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(moved, value))
        is_inside = isinstance(value, str) and Path(value).is_relative_to(old)
        return str(new / Path(value).relative_to(old)) if is_inside else value

    settings = run.config.to_dict()
    if changes := {name: moved(value) for name, value in settings.items() if moved(value) != value}:
        run.update_config(**changes)


def _require_no_run_inside(runs: Collection[Run]) -> None:
    for run in runs:
        if others := set(run.runs_inside()) - {run.path for run in runs}:
            raise InputError(
                run.name, f"its folder holds another run ({min(others)})", "Delete or move that run first."
            )


def _require_unused(run: Run) -> None:
    queue.require_idle(run)
    if waiting := _dependants(run, (Run(ticket.job) for ticket in queue.tickets())):
        raise InputError(run.name, f"{waiting[0].name} waits to start from it", "Let that run begin, or stop it.")


def _require_no_adapter_on(runs: Collection[Run]) -> None:
    """A run that was trained on another's whole model is of no use without that model, at that place."""
    whole = [run for run in runs if (run.path / "model").exists() or any(run.path.glob("checkpoints/*/config.json"))]
    others = [other for other in all_runs() if other.path not in {run.path for run in runs}] if whole else []
    for run in whole:
        if adapters := _dependants(run, others, "model"):
            raise InputError(run.name, f"its model is the base of {adapters[0].name}", "Delete that run first.")


def _dependants(run: Run, others: Iterable[Run], setting: str = "start_from") -> list[Run]:
    def names_it(other: Run) -> bool:
        try:
            return Path(getattr(other.config, setting) or "").is_relative_to(run.path)
        except InputError:
            return False

    return list(filter(names_it, others))


def _summary(run: Run, place: int | None) -> Summary:
    try:
        status = run.status()
        state: str = status.state
        disk, model, data = _rarely_changing(run.path, run.path.stat().st_mtime_ns)
    except (InputError, OSError) as error:  # one damaged run must not hide the others
        status, state, disk, model, data = Status(message=str(error)), "unreadable", 0, "", ()
    metrics = status.metrics
    return Summary(
        name=run.name,
        folder=str(run.path),
        state=state,
        message=status.message,
        place_in_queue=place,
        step=status.step,
        steps=status.steps,
        loss=metrics.get("loss"),
        val_loss=metrics.get("val_loss"),
        reward=metrics.get("reward"),
        val_reward=metrics.get("val_reward"),
        tokens_per_second=metrics["tokens"] / metrics["seconds"] if metrics.get("seconds") else None,
        peak_memory=metrics.get("peak_memory"),
        disk=disk,
        model=model,
        data=data,
    )


@functools.lru_cache(maxsize=4096)
def _rarely_changing(folder: Path, changed: int) -> tuple[int, str, tuple[str, ...]]:
    """`changed` is there for the cache: each new status or config changes the folder's time."""
    config = Run(folder).config
    return folder_size(folder), config.model, config.data
