"""What a comparison found, as tables, Markdown, JSON and charts."""

import dataclasses
import hashlib
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from workbench import legacy, units
from workbench.engines.memory import memory_limit
from workbench.machine import GIB, this_machine
from workbench.runs.store.manage import format_number
from workbench.runs.studies.compare import Cell, Comparison
from workbench.storage import write_text, write_versioned

FORMAT_VERSION = 1
_LIBRARIES = {"mlx": ("mlx", "mlx-lm"), "torch": ("torch", "transformers")}


@dataclass(frozen=True)
class Result:
    label: str
    engine: str
    model: str
    bits: int | None
    max_length: int | None
    outcome: str  # "finished", "does not fit", or the run's state
    note: str = ""
    tokens_per_second: float | None = None
    peak_memory: int | None = None
    start_val_loss: float | None = None
    val_loss: float | None = None
    steps_digest: str | None = None  # of the data's tokens and masks, and of the size of each step
    losses: tuple[float, ...] = ()


@dataclass(frozen=True)
class Effect:
    """One cell against another that differs from it in one thing."""

    cell: str
    against: str
    speed: float  # ratios
    memory: float
    val_loss: float  # a difference


class Table(NamedTuple):
    title: str
    headers: tuple[str, ...]
    rows: list[list[str]]


@dataclass(frozen=True)
class Report:
    name: str
    method: str
    same_steps: bool  # in all finished cells of one model and length
    cells: tuple[Result, ...]
    quantization: tuple[Effect, ...]
    framework: tuple[Effect, ...]

    def to_dict(self) -> dict[str, Any]:
        return legacy.both_keys(dataclasses.asdict(self))

    def tables(self) -> list[Table]:
        headers = ("Cell", "Model", "Length", "Tokens/s", "Peak memory", "Val loss before", "after", "Outcome")
        rows = [
            [
                cell.label,
                Path(cell.model).name,
                str(cell.max_length),
                format_number(cell.tokens_per_second, ",.0f"),
                units.size(cell.peak_memory) if cell.peak_memory else "",
                format_number(cell.start_val_loss, ".4f"),
                format_number(cell.val_loss, ".4f"),
                f"{cell.outcome}: {cell.note}" if cell.note else cell.outcome,
            ]
            for cell in self.cells
        ]
        tables = [Table("Results", headers, rows)]
        for title, effects in ("Cost of quantization", self.quantization), ("Cost of the framework", self.framework):
            rows = [[e.cell, e.against, f"{e.speed:.2f}×", f"{e.memory:.2f}×", f"{e.val_loss:+.4f}"] for e in effects]
            if rows:
                tables.append(Table(title, ("Cell", "Against", "Speed", "Memory", "Val loss"), rows))
        return tables

    def markdown(self) -> str:
        parts = [f"# {_plain(self.name)}", _plain(self.method)]
        for title, headers, rows in self.tables():
            lines = [headers, ["---"] * len(headers), *rows]
            parts += [f"## {title}", "\n".join(f"| {' | '.join(map(_plain, line))} |" for line in lines)]
        return "\n\n".join(parts) + "\n"

    def charts(self) -> bytes:
        """A PNG."""
        from matplotlib.figure import Figure

        image = Figure(figsize=(11, 5 + 0.25 * len(self.cells)), layout="constrained")
        panels = image.subplot_mosaic("abc;ddd", height_ratios=[1 + 0.25 * len(self.cells), 3])
        colours = [f"C{index}" for index in range(len(self.cells))]
        labels = [cell.label.replace("$", r"\$") for cell in self.cells]
        bars = {
            "a": ("Tokens a second", "{:,.0f}", [cell.tokens_per_second for cell in self.cells]),
            "b": ("Peak memory, GiB", "{:.2f}", [cell.peak_memory and cell.peak_memory / GIB for cell in self.cells]),
            "c": ("Validation loss", "{:.3f}", [cell.val_loss for cell in self.cells]),
        }
        for key, (title, form, values) in bars.items():
            drawn = panels[key].barh(labels, [value or 0 for value in values], color=colours)
            texts = [form.format(value) if value else c.outcome for value, c in zip(values, self.cells, strict=True)]
            panels[key].bar_label(drawn, texts, padding=3)
            panels[key].set(title=title, xticks=[], xmargin=0.25, yticks=labels if key == "a" else [])
            panels[key].invert_yaxis()
        for cell, label, colour in zip(self.cells, labels, colours, strict=True):
            style = "--" if cell.engine == "torch" else "-"  # the engines' curves often lie on each other
            panels["d"].plot(range(1, len(cell.losses) + 1), cell.losses, style, label=label, color=colour)
        panels["d"].set(title="Training loss", xlabel="step")
        panels["d"].xaxis.get_major_locator().set_params(integer=True)
        panels["d"].legend(frameon=False)
        for panel in panels.values():
            panel.spines[["top", "right"]].set_visible(False)
        image.savefig(png := io.BytesIO(), format="png", dpi=100)
        return png.getvalue()

    def write(self, folder: Path) -> None:
        (folder / "charts.png").write_bytes(self.charts())
        write_text(folder / "report.md", self.markdown() + "\n![Speed, memory and loss of each cell](charts.png)\n")
        write_versioned(folder / "report.json", self.to_dict(), FORMAT_VERSION)


def make_report(comparison: Comparison) -> Report:
    """Of the cells as they stand now."""
    cells = tuple(_result(comparison, cell) for cell in comparison.cells())
    done = [cell for cell in cells if cell.steps_digest]
    steps = {(cell.model, cell.max_length, cell.steps_digest) for cell in done}
    same_steps = len(steps) == len({(model, length) for model, length, _ in steps})
    quantization = tuple(_effects(done, "bits", None))
    # Each engine has its own quantizer, so only unquantized cells show the framework alone.
    plain = [cell for cell in done if cell.bits is None]
    framework = tuple(_effects(plain or done, "engine", comparison.plan.engine[0]))
    return Report(comparison.name, _method(comparison, same_steps), same_steps, cells, quantization, framework)


def _result(comparison: Comparison, cell: Cell) -> Result:
    config, run = cell.config, comparison.run(cell)
    result = Result(cell.label, config.engine, config.model, config.bits, config.max_length, "deleted")
    if run is None:
        return result
    status, metrics = run.status(), run.metrics()
    result = dataclasses.replace(result, outcome=status.state, losses=tuple(line["loss"] for line in metrics))
    if status.cause == "memory":
        return dataclasses.replace(result, outcome="does not fit", note="out of memory")
    if status.state == "killed":
        return dataclasses.replace(result, note="the cause is not known")
    if status.state != "finished":
        return dataclasses.replace(result, note=status.message if status.state == "failed" else "")
    timed, peak = metrics[comparison.plan.untimed_steps :], max(line["peak_memory"] for line in metrics)
    if peak > (limit := memory_limit(config)):
        result = dataclasses.replace(result, outcome="does not fit", note=f"over the limit of {units.size(limit)}")
    # Where the model samples what it trains on, the sizes of the steps differ from cell to cell.
    sizes = [(line["tokens"], line["trained_tokens"]) for line in metrics if not config.workload.new_tokens]
    steps = f"{run.checkpoint('last').record()['data']} {sizes}"
    return dataclasses.replace(
        result,
        tokens_per_second=sum(line["tokens"] for line in timed) / sum(t["seconds"] for t in timed) if timed else None,
        peak_memory=peak,
        start_val_loss=metrics[0].get("start_val_loss"),
        val_loss=metrics[-1].get("val_loss"),
        steps_digest=hashlib.sha256(steps.encode()).hexdigest()[:16],
    )


def _effects(cells: list[Result], axis: str, usual: object) -> Iterator[Effect]:
    def rest(cell: Result) -> tuple[object, ...]:
        return tuple(getattr(cell, name) for name in ("engine", "model", "bits", "max_length") if name != axis)

    references = {rest(cell): cell for cell in cells if getattr(cell, axis) == usual}
    for cell in cells:
        other = references.get(rest(cell), cell)
        pairs = [(getattr(cell, n), getattr(other, n)) for n in ("tokens_per_second", "peak_memory", "val_loss")]
        if other is not cell and not any(None in pair for pair in pairs):
            speed, memory, loss = pairs
            yield Effect(cell.label, other.label, speed[0] / speed[1], memory[0] / memory[1], loss[0] - loss[1])


def _method(comparison: Comparison, same_steps: bool) -> str:
    base, grid = comparison.base, comparison.plan
    libraries = [name for engine in dict.fromkeys(grid.engine) for name in _LIBRARIES[engine]]
    adapter = "Full fine-tuning" if base.method == "full" else f"{base.method} of rank {base.rank}"
    checked = "took the same steps" if same_steps else "did NOT take the same steps: the data changed meanwhile"
    return (
        f"{base.objective_class.title} on {', '.join(Path(source).name for source in base.data)}: "
        f"{adapter}, {base.dtype}, "
        f"{f'{base.steps} steps' if base.steps else f'{base.epochs:g} epochs'} at batch size {base.batch_size}, "
        f"seed {base.seed}. Each cell ran in its own process. Finished cells of one model and length {checked}. "
        f"Timings leave out validation and start at step {grid.untimed_steps + 1}. "
        f"Machine: {this_machine().name}; {', '.join(f'{name} {metadata.version(name)}' for name in libraries)}."
    )


def _plain(text: str) -> str:
    """Names and messages stay text in Markdown."""
    return re.sub(r"([\\|<>\[\]*`])", r"\\\1", " ".join(text.split()))
