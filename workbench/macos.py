"""What macOS does behind a program's back: files that Finder leaves, and GPU work that the system ends."""

import os
from collections.abc import Iterable
from pathlib import Path

GPU_INTERRUPTED = (
    "macOS ended the GPU's work to keep the display responsive (“Impacting Interactivity”). Checkpoints are unharmed: "
    "resume to go on. If it happens again, let the display sleep while the run trains, or lower --pack-tokens."
)


def without_finder_files(paths: Iterable[Path]) -> list[Path]:
    """Sorted. Finder leaves `.DS_Store` in a folder that it has shown, and macOS writes `._NAME` beside each file on a
    drive that can't hold its attributes. Neither is content."""
    return sorted(path for path in paths if path.name != ".DS_Store" and not path.name.startswith("._"))


def is_empty(folder: Path) -> bool:
    """Whether it holds nothing but Finder's files."""
    return not without_finder_files(folder.iterdir())


def reports_gpu_interruption(text: str) -> bool:
    """Metal's words for it, which both engines pass on."""
    return "Impacting Interactivity" in text or "ImpactingInteractivity" in text


def log_ends_in_gpu_interruption(log: Path) -> bool:
    """MLX may meet the error on a thread of Metal's. The process then aborts, and only its last lines say why."""
    try:
        with log.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 2000))
            last_lines = file.read().decode(errors="replace").splitlines()[-6:]
    except OSError:
        return False
    return any("libc++abi" in line or "kIOGPU" in line for line in last_lines if reports_gpu_interruption(line))
