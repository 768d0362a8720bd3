"""Will a run fit, and if not, what would? Reckoned from the model's config, without its weights."""

import bisect
import dataclasses
import functools
import itertools
import json
import math
import shutil
import statistics
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench import units
from workbench.config.settings import describe, flag
from workbench.config.source import SourceConfig
from workbench.config.train import TrainConfig
from workbench.data import sources
from workbench.data.images.parts import image_parts, messages_of
from workbench.data.images.processor import Processor
from workbench.data.rows import Row
from workbench.data.sources import library
from workbench.engines.memory import memory_limit
from workbench.engines.planning import Estimate, estimate, frozen_bytes
from workbench.errors import InputError
from workbench.machine import GIB, choose_dtype, choose_engine, this_machine
from workbench.models import length_limit, model_folder
from workbench.runs.store.folder import runs_folder

_BYTES_IN_A_TOKEN = 3  # on the low side, to rather guess too many tokens
_TEMPLATE_TOKENS = 64
_MOST_ROWS, _MOST_TOKENS, _MOST_IMAGES = 2000, 500_000, 50  # that are read
_LENGTH_STEP = 128
# Left to the planner, these change no result.
_PLANNED: dict[str, Any] = {
    "recompute": "auto",
    "offload": True,
    "pack_tokens": None,
    "block_size": None,
    "chunk_size": None,
    "loss_chunk": None,
}


@dataclass(frozen=True)
class Remedy:
    label: str
    changes: dict[str, Any]  # settings
    memory: int

    def __str__(self) -> str:
        flags = ", ".join(_as_flag(name, value) for name, value in self.changes.items())
        return f"{self.label} ({flags}): about {units.size(self.memory)}"


def _as_flag(name: str, value: Any) -> str:
    if value is True:
        return flag(name)
    return f"{flag(name)} {value}" if value else f"no {flag(name)}"


@dataclass(frozen=True)
class Advice:
    memory: int
    limit: int
    longest: int
    trainable_parameters: int
    disk_needed: int
    disk_free: int
    remedies: tuple[Remedy, ...]  # each would fit, the mildest first
    enough_limit: float | None = None  # GiB, where it is only the user's limit that keeps the run from fitting

    @property
    def fits(self) -> bool:
        return self.memory <= self.limit and self.disk_needed <= self.disk_free

    def __str__(self) -> str:
        text = (
            f"{'Fits' if self.fits else 'Does not fit'}: about {units.size(self.memory)} of {units.size(self.limit)} "
            f"of memory for sequences of up to about {self.longest:,} tokens, and {units.size(self.disk_needed)} of "
            f"{units.size(self.disk_free)} free on disk. It trains {self.trainable_parameters:,} parameters."
        )
        if self.enough_limit:
            return f"{text} The machine has room for it: use --memory-limit {self.enough_limit:g} or more."
        if self.memory > self.limit and not self.remedies:
            return f"{text} Choose a smaller model."
        return text


def advise(config: TrainConfig, longest: int | None = None, step_tokens: int | None = None) -> Advice:
    """Needs no weights. Without the `longest` sequence's tokens, it guesses them from the start of the data."""
    if longest is None:
        longest, mean = _guess_lengths(config, length_limit(config))
        step_tokens = longest + round((_sequences_in_a_step(config) - 1) * mean)
    guess = _estimate(config, longest, step_tokens)
    needed, free = _disk(config, runs_folder(), guess.trainable_parameters)
    remedies = tuple(remedies_within(config, longest, guess.limit)) if guess.bytes > guess.limit else ()
    usual_limit = memory_limit(config.replace(engine=choose_engine(config.engine), memory_limit=None))
    enough = math.ceil(10 * guess.bytes / GIB) / 10 if guess.limit < guess.bytes <= usual_limit else None
    return Advice(guess.bytes, guess.limit, longest, guess.trainable_parameters, needed, free, remedies, enough)


def check_disk(config: TrainConfig, folder: Path) -> None:
    """Refuse a run whose checkpoints would fill the disk."""
    needed, free = _disk(config, folder, _estimate(config, length_limit(config)).trainable_parameters)
    needed -= folder_size(folder)
    if needed > free:
        what = f"the run needs about {units.size(needed)} more, and the disk has {units.size(free)} free"
        raise InputError(folder, what, "Free some space, lower --keep-last, or train on another disk with --out.")


def folder_size(folder: Path) -> int:
    """Bytes. A file with several hard links counts once."""
    sizes = {}
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):  # a checkpoint that was pruned just now
            status = path.lstat()
            sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def _estimate(config: TrainConfig, longest: int, step_tokens: int | None = None) -> Estimate:
    """For all of the run's workers that share one memory."""
    engine = choose_engine(config.engine)
    sharing = 1 if this_machine().device == "cuda" and not this_machine().on_cpu(engine) else config.workers
    limit = memory_limit(config.replace(engine=engine))
    tokens = (step_tokens or _sequences_in_a_step(config) * longest) // config.workers
    second = frozen_bytes(model, longest) if (model := config.workload.second_model) else 0
    per_rank = estimate(config.replace(memory_limit=limit / sharing / GIB), longest, tokens, reserved=second)
    needed = per_rank.bytes + second
    if config.method == "full" and config.workload.needs_reference:  # a second copy of the model
        needed += per_rank.trainable_parameters * (2 if per_rank.plan.config.dtype == "bfloat16" else 4)
    return dataclasses.replace(per_rank, bytes=needed * sharing, limit=limit)


def _sequences_in_a_step(config: TrainConfig) -> int:
    return config.batch_size * config.workload.sequences


def remedies_within(config: TrainConfig, longest: int, limit: float) -> Iterator[Remedy]:
    def remedy(label: str, changes: dict[str, Any], length: int = longest) -> Remedy:
        changes = {name: value for name, value in changes.items() if getattr(config, name) != value}
        return Remedy(label, changes, _estimate(config.replace(**changes), length).bytes)

    def shortened(label: str, changes: dict[str, Any]) -> list[Remedy]:
        lengths = range(_LENGTH_STEP, longest, _LENGTH_STEP)
        fitting = bisect.bisect_right(lengths, limit, key=lambda length: remedy("", changes, length).memory)
        return [remedy(label.format(n), changes | {"max_length": n}, n) for n in lengths[:fitting][-1:]]

    lean = _PLANNED | {"packing": "tree"}
    if (recomputing := remedy("Recompute as needed", lean)).changes and recomputing.memory <= limit:
        yield recomputing
        return
    options = []
    if config.dtype == "float32" and choose_dtype("auto", choose_engine(config.engine)) == "bfloat16":
        options.append(remedy("Compute in bf16", lean | {"dtype": "bfloat16"}))
    smaller = lean
    if config.method == "full" and not config.from_scratch:
        smaller = lean | {"method": "lora"}
        options.append(remedy("Train an adapter", smaller))
    quantized = _estimate(config, longest).plan.architecture.bits
    fewer = [] if config.from_scratch or quantized else [bits for bits in (8, 4) if bits < (config.bits or 16)]
    options += [remedy(f"Hold the model in {bits} bits", smaller | {"bits": bits}) for bits in fewer]
    shorter = shortened("Cut at {:,} tokens", lean)
    four_bits = smaller | {"bits": 4}
    if not (config.from_scratch or quantized) and remedy("", four_bits).memory > limit:
        options.append(remedy("4 bits for the embedding and head too", four_bits | {"quantize_embeddings": True}))
        shorter += shortened("4 bits, and cut at {:,} tokens", four_bits) if fewer else []
    if config.workload.second_model and config.teacher_bits != 4:
        options.append(remedy("Hold the teacher in 4 bits", lean | {"teacher_bits": 4}))
    yield from (option for option in options + shorter if option.memory <= limit)


def _disk(config: TrainConfig, folder: Path, trainable: int) -> tuple[int, int]:
    """Bytes needed and free on the folder's disk."""
    # A checkpoint holds the result, and in float32 the weights and two moments. Besides the last ones there are the
    # best and the one being written.
    needed = (min(config.keep_last, config.steps or config.keep_last) + 2) * 16 * trainable + 4 * trainable
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    model = model_folder(config.model, weights=False)
    if not (config.from_scratch or any(model.glob("*.safetensors"))) and model.stat().st_dev == existing.stat().st_dev:
        whole = _estimate(config.replace(method="full", bits=None, quantize_embeddings=False), _LENGTH_STEP)
        stored = sum(tensor.bytes for tensor in whole.plan.architecture.family.tensors.values())
        needed += stored or whole.trainable_parameters * (whole.plan.architecture.bits or 16) // 8
    return needed, shutil.disk_usage(existing).free


def _guess_lengths(config: TrainConfig, limit: int) -> tuple[int, float]:
    """The longest and the mean sequence, from each source's first rows and without a tokenizer.

    Where those can't be had at once, every sequence counts as `limit` long.
    """
    options = SourceConfig.from_dict({name: getattr(config, name) for name in describe(SourceConfig)})
    options = options.replace(fetch_images=False)
    lengths: list[int] = []
    with suppress(InputError, OSError):  # preparing the data reports what is wrong with it
        if all(Path(source).expanduser().exists() or library.find(source) for source in config.data):
            samples = [_first_rows(source, options, sources.fingerprint(source, options)) for source in config.data]
            reply = config.workload.new_tokens + config.workload.tool_tokens
            processor = Processor.load(model_folder(config.model, weights=False), config.image_size)
            image = processor.most_tokens if processor else 0
            lengths = [min(limit, text + count * image + reply) for sample in samples for text, count in sample]
    return (max(lengths), statistics.fmean(lengths)) if lengths else (limit, limit)


@functools.lru_cache(maxsize=16)
def _first_rows(source: str, options: SourceConfig, fingerprint: str) -> list[tuple[int, int]]:
    """For each row, the tokens of its text and the number of its images."""
    lengths: list[int] = []
    counts: list[int] = []
    for row in itertools.islice(sources.read_rows(source, options), _MOST_ROWS):
        if isinstance(row, Row):
            size = len(json.dumps(row.content, ensure_ascii=False, default=str).encode(errors="replace"))
            lengths.append(math.ceil(size / _BYTES_IN_A_TOKEN) + _TEMPLATE_TOKENS)
            counts.append(len(image_parts(messages_of(row.content))))
            if len(lengths) == _MOST_ROWS or sum(lengths) > _MOST_TOKENS or sum(counts) > _MOST_IMAGES:
                lengths, counts = [*lengths, 2 * max(lengths)], [*counts, max(counts)]  # for the rows that weren't read
                break
    return list(zip(lengths, counts, strict=True))
