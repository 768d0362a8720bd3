"""A process among several workers. The first leads: it alone writes the run. The others follow."""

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


def own_rank() -> int | None:
    """This process's place, if torchrun or mlx.launch started it."""
    rank = os.environ.get("RANK") or os.environ.get("MLX_RANK")
    return int(rank) if rank else None


def follows(config: TrainConfig) -> bool:
    if config.workers == 1 and (own_rank() or int(os.environ.get("WORLD_SIZE", 1)) > 1):
        raise InputError("--workers", "a launcher started several processes, but it is 1", "Give their number.")
    return bool(own_rank())


@contextmanager
def stand_in(config: TrainConfig, run: Run | None = None) -> Iterator[Run]:
    """A follower's own short-lived folder, through which it reads what `run` has saved."""
    with tempfile.TemporaryDirectory() as scratch:
        own = Run(Path(scratch), run.name if run else None)
        own.save_config(config.with_absolute_paths())
        for folder in (run.checkpoint_folder, run.start_folder) if run else ():
            (own.path / folder.name).symlink_to(folder)
        yield own


def check_agreement(engine: Engine, config: TrainConfig, step: int, fingerprint: str) -> None:
    """Workers on several hosts read their own files. If those differ, the sum of their gradients means nothing."""
    if engine.workers != config.workers:
        what = f"{config.workers} were asked for, but {engine.workers} started"
        raise InputError("--workers", what, "Give the number of processes that the launcher starts.")
    shared = (one for one in describe(TrainConfig).values() if one.name not in describe(DeviceConfig))
    # Free text is left out: a path may differ from host to host.
    settings = [getattr(config, one.name) for one in shared if one.kind is not str or one.choices]
    for what, own, fix in (
        ("data, tokenizers or chat templates", fingerprint, "Give every host the same files."),
        ("settings", settings, "Give every host the same command."),
        ("checkpoints", step, "Keep the run on a shared disk, or copy its folder from the first host to the others."),
    ):
        digest = np.frombuffer(hashlib.sha256(repr(own).encode()).digest(), np.uint8).astype(np.float32)
        if (engine.sum_over_workers(digest.copy()) != engine.workers * digest).any():
            raise InputError("--workers", f"their {what} differ", fix)
