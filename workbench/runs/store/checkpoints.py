"""Checkpoints. Each is a result that can be chatted with or exported, plus what resuming needs."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from workbench.errors import InputError
from workbench.storage import PARTIAL, new_folder, read_versioned, write_versioned

FORMAT_VERSION = 1
_RECORD, _STATE = "checkpoint.json", "state.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @property
    def step(self) -> int:
        return int(self.path.name.removeprefix("step-"))

    def record(self) -> dict[str, Any]:
        """Where the run stood: its best validation so far, and what it was training on."""
        return read_versioned(self.path / _RECORD, FORMAT_VERSION)

    def state(self) -> dict[str, np.ndarray]:
        try:
            return load_file(self.path / _STATE)
        except (OSError, SafetensorError) as error:
            fix = "Delete this checkpoint's folder, to resume from the one before."
            raise InputError(self.path, f"is damaged ({error})", fix) from None

    def copy_result(self, folder: Path) -> None:
        with new_folder(folder, replace=True) as scratch:
            shutil.copytree(self.path, scratch, ignore=shutil.ignore_patterns(_RECORD, _STATE), dirs_exist_ok=True)


def list_checkpoints(folder: Path) -> list[Checkpoint]:
    """Oldest first."""
    found = [Checkpoint(path) for path in folder.glob("step-*") if path.name.removeprefix("step-").isdecimal()]
    return sorted(found, key=lambda checkpoint: checkpoint.step)


def write_checkpoint(
    folder: Path, step: int, record: dict[str, Any], state: dict[str, np.ndarray], save_result: Callable[[Path], None]
) -> None:
    """The checkpoint appears whole, or not at all."""
    with new_folder(folder / f"step-{step:06d}") as scratch:
        save_result(scratch)
        save_file({name: np.asarray(array, order="C") for name, array in state.items()}, scratch / _STATE)
        write_versioned(scratch / _RECORD, record, FORMAT_VERSION)


def prune_checkpoints(folder: Path, keep_last: int, best_step: int | None) -> None:
    for checkpoint in list_checkpoints(folder)[:-keep_last]:
        if checkpoint.step != best_step:
            # Renamed first, so that a crash can't leave half a checkpoint under its name.
            shutil.rmtree(checkpoint.path.rename(folder / f"{PARTIAL}{checkpoint.step}"))
