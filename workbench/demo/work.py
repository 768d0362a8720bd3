"""What the demo's subprocesses do. Each job makes its visitor's folder the home, so all that it keeps expires too."""

import os
import shutil
import time
from pathlib import Path
from typing import Any

from workbench.config.data import DataConfig
from workbench.config.train import TrainConfig
from workbench.data.inspection import report as inspection
from workbench.data.inspection import row_view
from workbench.data.readers.unpacking import is_compressed
from workbench.data.sources import library
from workbench.errors import InputError
from workbench.export.archive import write_archive
from workbench.export.writing import export
from workbench.runs.execution.in_process import train_in_process
from workbench.runs.store.folder import Run
from workbench.training.loop import Trainer

_CONTAINERS = (b"PAR1", b"PK\x03\x04", b"ARROW1", b"\xff\xff\xff\xff")


def look(home: Path, config: DataConfig, upload: Path | None) -> tuple[inspection.Report, dict[str, Any]]:
    """The report on the data, and its first row. An upload is kept under the name that `config` gives it."""
    os.environ["WORKBENCH_HOME"] = str(home)
    if upload:
        _refuse_packed(upload)
        library.add_files(config.data[0], [upload], replace=True)
    shutil.rmtree(home / "cache" / "data", ignore_errors=True)  # or each upload would add to it
    report = inspection.inspect(config)
    if report["kind"] == "prompt":
        raise InputError("Data", "it holds prompts without answers, for GRPO", "The demo needs answers.")
    if not report["train_examples"]:
        cause = next(iter(report["problems"]), {"where": "Data", "what": "no row can be trained", "fix": ""})
        raise InputError(cause["where"], cause["what"], cause["fix"])
    return report, row_view.show(config)


def train(home: Path, config: TrainConfig, seconds: float, archive: Path) -> None:
    """Train for at most `seconds` in a run named after the data, and pack the verified adapter."""
    os.environ["WORKBENCH_HOME"] = str(home)
    deadline = time.monotonic() + seconds

    def watch_clock(trainer: Trainer, metrics: dict[str, Any]) -> None:
        if time.monotonic() > deadline:
            trainer.stop("The demo's time for one run is over")

    run = Run.create(config, name=config.data[0])
    train_in_process(run, [watch_clock])
    if run.checkpoints():
        folder = export(run).folder
        write_archive(folder, archive)
        shutil.rmtree(folder)


def _refuse_packed(upload: Path) -> None:
    """A small packed file can hold far more than the limit on uploads."""
    with upload.open("rb") as file:
        if file.peek(8).startswith(_CONTAINERS) or is_compressed(file.peek(10)):
            raise InputError(upload.name, "the demo reads no packed file", "Give JSON Lines, JSON, CSV or text.")
