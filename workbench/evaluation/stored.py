"""Evaluations, kept in the folder of the run that was measured."""

from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from workbench.errors import InputError
from workbench.evaluation.result import Evaluation
from workbench.inference.source import find_source
from workbench.macos import without_finder_files
from workbench.runs.store.folder import Run
from workbench.storage import read_versioned, write_versioned

FORMAT_VERSION = 2  # version 1 lacks the fields that have a default


def store(run: Run, evaluation: Evaluation) -> None:
    name = datetime.fromtimestamp(evaluation.created, UTC).strftime("%Y-%m-%d_%H-%M-%S.%f")
    write_versioned(run.path / "evaluations" / f"{name}.json", evaluation.to_dict(), FORMAT_VERSION)


def stored(run: Run) -> list[Path]:
    """Newest first."""
    return without_finder_files((run.path / "evaluations").glob("*.json"))[::-1]


def read(path: Path) -> Evaluation:
    try:
        return Evaluation.from_dict(read_versioned(path, FORMAT_VERSION))
    except (KeyError, TypeError):
        raise InputError(path, "holds no evaluation", "Delete it, and evaluate again.") from None


def latest(run: Run, checkpoint: int | str | None = None) -> Evaluation | None:
    """The newest evaluation of just these weights against the base model. Training on makes one obsolete."""
    with suppress(InputError):
        weights = find_source(run.result(checkpoint)).fingerprint()
        return next(
            (found for found in map(read, stored(run)) if found.against_base and found.weights == weights), None
        )
    return None
