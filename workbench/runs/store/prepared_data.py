"""A run keeps its prepared data, so that it resumes whatever becomes of its sources, the cache or our readers."""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from workbench.config.train import TrainConfig
from workbench.data import split
from workbench.data.cache import Cache, Examples, all_caches
from workbench.data.logs.captures import capture_file, read_captures, use_notice, write_capture
from workbench.data.prepare import Prepared, example_families
from workbench.data.render import Renderer
from workbench.errors import Damaged, InputError
from workbench.macos import without_finder_files
from workbench.runs.store.checkpoints import Checkpoint
from workbench.runs.store.folder import Run
from workbench.storage import link_files, new_folder

log = logging.getLogger(__name__)

KEEPS_DATA = "keeps_data"  # in a checkpoint's record; those of the first release lack it
CAPTURES = "captures"  # in a run's folder: those that its logs were given
_SPLIT, FORMAT_VERSION = "split.safetensors", 1


def keep(run: Run, data: Prepared) -> None:
    """Put the cache's files into the run's folder, as links where the disk allows, with the examples that it uses."""
    if data.cache.folder == run.prepared_folder:
        return
    # A cache that was removed since it was opened can't be kept. The run then reads its sources again on resume.
    with suppress(FileNotFoundError), new_folder(run.prepared_folder, replace=True) as scratch:
        link_files(data.cache.folder, scratch)
        arrays = {"train": data.train.indices, "validation": data.validation.indices, "limit": np.array([data.limit])}
        save_file(arrays, scratch / _SPLIT, {"format_version": str(FORMAT_VERSION)})
    for agent, capture in read_captures(run.config.captures).items():
        if use_notice(agent) in data.cache.summary["problem_counts"]:
            write_capture(capture, run.path / CAPTURES / capture_file(agent).name)


def kept(run: Run, checkpoint: Checkpoint) -> Prepared | None:
    """The data that the checkpoint was trained on, with its tokenizer and chat template. None if that is lost."""
    try:
        record = checkpoint.record()
    except Damaged:
        return None
    renderer = Renderer.load(checkpoint.path)
    for data in _candidates(run, renderer, search_caches=KEEPS_DATA not in record):
        if data.fingerprint == record["data"] and data.cache.has_its_images():
            return data
    return None


def changed_sources(run: Run) -> list[str]:
    """The local files and folders that were written to after the run had kept its data."""
    changed, config = [], run.config
    for source in filter(None, (*config.data, config.val_data)):
        with suppress(OSError):
            kept_at, path = (run.prepared_folder / _SPLIT).stat().st_mtime, Path(source)
            files = without_finder_files(path.rglob("*")) if path.is_dir() else [path]
            if any(file.is_file() and file.stat().st_mtime > kept_at for file in files):
                changed.append(source)
    return changed


def _candidates(run: Run, renderer: Renderer, search_caches: bool) -> Iterator[Prepared]:
    def prepared(cache: Cache, train: np.ndarray, validation: np.ndarray, limit: int) -> Prepared:
        return Prepared(Examples(cache, train), Examples(cache, validation), renderer, limit, [])

    if os.path.lexists(run.prepared_folder):
        try:
            cache, arrays = Cache.checked(run.prepared_folder), load_file(run.prepared_folder / _SPLIT)
            yield prepared(cache, arrays["train"], arrays["validation"], int(arrays["limit"][0]))
        except (InputError, OSError, SafetensorError, KeyError):
            log.warning("The data that %s has kept is damaged.", run.name)
    # A cache's name hashes how its sources were read, which has changed. Its content still tells which one it is.
    config = run.config
    for cache in all_caches() if search_caches else ():
        yield prepared(cache, *_first_split(cache, config), config.max_length or 0)


def _first_split(cache: Cache, config: TrainConfig) -> tuple[np.ndarray, np.ndarray]:
    """The training and the validation examples that the first release chose."""
    source = cache.rows["source"][cache.examples["row"]]
    held_out = source >= len(config.data)
    if not (config.val_data or held_out.any()) and len(source):
        usual = 0.05 if len(source) >= 10 else 0
        fraction = usual if config.val_fraction is None else config.val_fraction
        held_out = split.held_out(example_families(cache), fraction, config.seed)
    train = split.mix(np.flatnonzero(~held_out), source[~held_out], config.data_weights, config.seed)
    return train, np.flatnonzero(held_out)
