"""Checkpoints. Each is a result that can be chatted with or exported, plus what resuming needs."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

from workbench.checksums import changed_files, write_checksums
from workbench.data.render.vocabulary import SAVED
from workbench.errors import Damaged
from workbench.storage import PARTIAL, new_folder, read_versioned, write_versioned

FORMAT_VERSION = 1
_RECORD, _STATE = "checkpoint.json", "state.safetensors"
FOR_RESUMING = (_RECORD, _STATE)  # the files that a result lacks


@dataclass(frozen=True)
class Checkpoint:
    """A folder named after its step."""

    path: Path

    @property
    def step(self) -> int:
        return int(self.path.name.removeprefix("step-"))

    def record(self) -> dict[str, Any]:
        """Where the run stood: its best validation so far, and what it was training on."""
        record = read_versioned(self.path / _RECORD, FORMAT_VERSION) if (self.path / _RECORD).is_file() else {}
        if not record.keys() >= {"step", "best_step", "data", "objective"}:
            raise Damaged(self.path / _RECORD, "is missing or incomplete", "Use another checkpoint.")
        return record

    def state(self) -> dict[str, np.ndarray]:
        """The trained weights in float32, with the optimizer's and the objective's state."""
        try:
            return load_file(self.path / _STATE)
        except (OSError, SafetensorError) as error:
            raise Damaged(self.path / _STATE, f"is damaged ({error})", "Use another checkpoint.") from None

    def damaged_files(self) -> list[str]:
        """Those that keep a run from resuming here. Without checksums, only a file that can't be opened shows."""
        damaged = changed_files(self.path)
        try:
            self.record()
        except Damaged:
            damaged.append(_RECORD)
        try:
            with safe_open(self.path / _STATE, "np"):
                pass
        except (OSError, SafetensorError):
            damaged.append(_STATE)
        return sorted(set(damaged))

    def set_aside(self) -> None:
        """Take it out of the run's checkpoints, but delete nothing."""
        aside = self.path.with_name(f"damaged-{self.path.name}")
        shutil.rmtree(aside, ignore_errors=True)
        self.path.rename(aside)

    def copy_result(self, folder: Path) -> None:
        """Replace `folder` with this checkpoint's result."""
        with new_folder(folder, replace=True) as scratch:
            shutil.copytree(self.path, scratch, ignore=shutil.ignore_patterns(*FOR_RESUMING), dirs_exist_ok=True)


def damaged_result_files(folder: Path) -> list[str]:
    """Those that make a result or a checkpoint unfit to load. Its config and chat template may be edited by hand."""
    return [name for name in changed_files(folder, FOR_RESUMING) if not _looks_edited(folder / name)]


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
        write_checksums(scratch)


def prune_checkpoints(folder: Path, keep_last: int, best_step: int | None) -> None:
    """Delete all but the last ones and the best."""
    for checkpoint in list_checkpoints(folder)[:-keep_last]:
        if checkpoint.step != best_step:
            # Renamed first, so that a crash can't leave half a checkpoint under its name.
            shutil.rmtree(checkpoint.path.rename(folder / f"{PARTIAL}{checkpoint.step}"))


def _looks_edited(path: Path) -> bool:
    if path.suffix not in (".json", ".jinja"):
        return False
    try:
        text = path.read_text(encoding="utf-8")
        if path.suffix == ".json":
            json.loads(text)
            return True
        original = json.loads(path.with_name(SAVED).read_bytes())["template"]
    except (OSError, ValueError, KeyError):
        return False
    is_cut_short = original.strip().startswith(text.strip()) and text.strip() != original.strip()
    return not is_cut_short and "\0" not in text
