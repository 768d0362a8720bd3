"""A rank is one of the processes that `--workers` asks for. The first alone writes the run, and the others follow."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from workbench.config.engine import DeviceConfig
from workbench.config.settings import describe
from workbench.config.train import TrainConfig
from workbench.engines.protocol import Engine
from workbench.errors import InputError
from workbench.runs.store.folder import Run


def launcher_rank() -> int | None:
    """This process's place, if torchrun or mlx.launch started it."""
    rank = os.environ.get("RANK") or os.environ.get("MLX_RANK")
    return int(rank) if rank else None


def is_follower(config: TrainConfig) -> bool:
    """Whether this process is a rank other than the first."""
    if config.workers == 1 and (launcher_rank() or int(os.environ.get("WORLD_SIZE", 1)) > 1):
        raise InputError("--workers", "a launcher started several processes, but it is 1", "Give their number.")
    return bool(launcher_rank())


@contextmanager
def follower_copy(config: TrainConfig, run: Run | None = None) -> Iterator[Run]:
    """A follower's own short-lived folder, through which it reads what `run` has saved."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = Run(Path(scratch), run.name if run else None)
        copy.save_config(config.with_absolute_paths())
        for folder in (run.checkpoint_folder, run.start_folder, run.prepared_folder) if run else ():
            if folder.is_dir():
                (copy.path / folder.name).symlink_to(folder)
        yield copy


def check_agreement(engine: Engine, config: TrainConfig, step: int, fingerprint: str) -> None:
    """Ranks on several hosts read their own files. If those differ, the sum of their gradients means nothing."""
    if engine.workers != config.workers:
        what = f"{config.workers} were asked for, but {engine.workers} started"
        raise InputError("--workers", what, "Give the number of processes that the launcher starts.")
    shared = (field for field in describe(TrainConfig).values() if field.name not in describe(DeviceConfig))
    # Free text is left out: a path may differ from host to host.
    settings = [getattr(config, field.name) for field in shared if field.kind is not str or field.choices]
    for what, value, fix in (
        ("data, tokenizers or chat templates", fingerprint, "Give every host the same files."),
        ("settings", settings, "Give every host the same command."),
        ("checkpoints", step, "Keep the run on a shared disk, or copy its folder from the first host to the others."),
    ):
        digest = np.frombuffer(hashlib.sha256(repr(value).encode()).digest(), np.uint8).astype(np.float32)
        if (engine.sum_over_workers(digest.copy()) != engine.workers * digest).any():
            raise InputError("--workers", f"their {what} differ", fix)
