"""Prepared data on disk: written once as a stream, then memory-mapped."""

import array
import dataclasses
import hashlib
import json
import logging
import mmap
import shutil
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self, overload

import numpy as np

from workbench import legacy, paths, storage
from workbench.checksums import changed_files, write_checksums
from workbench.data.examples import Example, ImageInput, TokenSequence
from workbench.data.images import parts
from workbench.data.images.finding import MISSING
from workbench.data.quality.duplicates import Duplicate
from workbench.data.rows import Problem, Row
from workbench.data.tokenization.row_tokenizer import Tokenized
from workbench.errors import Damaged, InputError
from workbench.legacy import CACHED_IMAGE_VERSIONS, CACHED_IMAGES

log = logging.getLogger(__name__)

VERSION = 1  # part of each cache's name: raise it when the same rows come to give other tokens
MOST_BYTES = 20 * 2**30
PROBLEMS_KEPT = 100  # of each kind in the summary; problems.jsonl has them all

# An example's `images` is where they stand in CACHED_IMAGES; -1 for none.
# `original` is the earlier row that this one repeats, and `group` the first row of its group; -1 for none.
ROW = np.dtype([(name, np.int64) for name in ("offset", "source", "group", "original", "exact")])
EXAMPLE = np.dtype(
    [(name, np.int64) for name in ("row", "first", "sequences", "tokens", "trained", "longest", "images")]
)


def folder_for(key: Any) -> Path:
    """The cache for a key, which is any JSON value."""
    return _root() / hashlib.sha256(json.dumps([VERSION, key]).encode()).hexdigest()[:24]


class Writer:
    """Appends rows and their examples to the files of a new cache."""

    def __init__(self, folder: Path, files: ExitStack) -> None:
        self._folder = folder
        self._tokens, self._texts, self._problems, self._rows, self._examples, self._images = (
            files.enter_context((folder / name).open("wb"))
            for name in ("tokens.bin", "rows.jsonl", "problems.jsonl", "rows.bin", "examples.bin", CACHED_IMAGES)
        )
        self._image_files: dict[str, list[int] | None] = {}
        self._image_facts = {"images": 0, "image_tokens": 0, "image_side": 0}
        self._bounds = array.array("q", [0])
        self._digest = hashlib.sha256()
        self._counts: Counter[str] = Counter()
        self._entries: Counter[str] = Counter()
        self._kept: list[dict[str, Any]] = []
        self._offset = self.rows = 0

    def add_row(self, result: Tokenized, source: int, group: int, repeats: Duplicate | None) -> None:
        for sequences in result.examples:
            lengths = [len(sequence) for sequence in sequences]
            trained = sum(int(sequence.trained.sum()) for sequence in sequences)
            first, images = len(self._bounds) - 1, self._add_images(sequences)
            entry = (self.rows, first, len(lengths), sum(lengths), trained, max(lengths), images)
            self._examples.write(array.array("q", entry))
            for sequence in sequences:
                stored = np.where(sequence.trained, ~sequence.tokens, sequence.tokens)  # trained ones are negative
                self._tokens.write(stored.data)
                self._digest.update(stored.data)
                self._bounds.append(self._bounds[-1] + len(sequence))
        self._image_files |= {path: _version(path) for path in parts.sources(parts.messages_of(result.row.content))}
        for problem in result.problems:
            self.add_problem(problem, self.rows)
        original, exact = (repeats.of, repeats.exact) if repeats else (-1, False)
        self._rows.write(array.array("q", (self._offset, source, group, original, exact)))
        line = json.dumps([result.row.content, result.row.where, result.row.group]).encode() + b"\n"
        self._offset += self._texts.write(line)
        self.rows += 1

    def _add_images(self, sequences: list[TokenSequence]) -> int:
        most = max((sequence.images for sequence in sequences), key=len)
        if not most:
            return -1
        facts, offset = self._image_facts, self._images.tell()
        facts["images"] += len(most)
        facts["image_tokens"] += sum(image.count for sequence in sequences for image in sequence.images)
        facts["image_side"] = max(facts["image_side"], *(image.side for image in most))
        self._digest.update(repr(most).encode())
        self._images.write(json.dumps([list(map(vars, sequence.images)) for sequence in sequences]).encode() + b"\n")
        return offset

    def add_problem(self, problem: Problem, row: int | None = None) -> None:
        entry = vars(problem) | {"row": row}
        self._problems.write(json.dumps(entry).encode() + b"\n")
        self._counts[problem.kind] += problem.count
        self._entries[problem.kind] += 1
        if self._entries[problem.kind] <= PROBLEMS_KEPT:
            self._kept.append(entry)

    def finish(self, **summary: Any) -> None:
        (self._folder / "bounds.bin").write_bytes(self._bounds)
        (self._folder / CACHED_IMAGE_VERSIONS).write_text(json.dumps(self._image_files))
        self._digest.update(self._bounds)
        summary |= self._image_facts
        summary |= {"digest": self._digest.hexdigest(), "problems": self._kept, "problem_counts": self._counts}
        storage.write_versioned(self._folder / "summary.json", legacy.stored_keys(summary), VERSION)


@contextmanager
def writing(folder: Path) -> Iterator[Writer]:
    """The cache appears whole, or not at all."""
    _make_room()
    with storage.new_folder(folder, replace=True) as scratch:
        with ExitStack() as files:
            yield Writer(scratch, files)
        write_checksums(scratch)


class Cache:
    """Every file is mapped at once, so that a run goes on even if its cache is removed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.summary = legacy.current_keys(storage.read_versioned(folder / "summary.json", VERSION))
        self.rows = np.frombuffer(_map(folder / "rows.bin"), ROW)
        self.examples = np.frombuffer(_map(folder / "examples.bin"), EXAMPLE)
        self._bounds = np.frombuffer(_map(folder / "bounds.bin"), np.int64)
        self._tokens = np.frombuffer(_map(folder / "tokens.bin"), np.int32)
        self._texts, self._images = _map(folder / "rows.jsonl"), _map(folder / CACHED_IMAGES)
        self._image_versions = storage.read_json_object(folder / CACHED_IMAGE_VERSIONS)

    @classmethod
    def checked(cls, folder: Path) -> Self:
        """Raises `Damaged` unless its checksums hold. One of the first release has none: only its sizes tell."""
        try:
            cache = cls(folder)
            ends = cache.examples["first"] + cache.examples["sequences"]
            sizes_agree = len(cache._tokens) == cache._bounds[-1] and ends.max(initial=0) == len(cache._bounds) - 1
            damaged = changed_files(folder) or ([] if sizes_agree else ["the sizes of its files disagree"])
        except (InputError, OSError, ValueError, IndexError):
            damaged = changed_files(folder) or ["a file can't be read"]
        if damaged:
            raise Damaged(folder, f"is damaged ({', '.join(damaged)})", "Delete it.")
        return cache

    @classmethod
    def exists(cls, folder: Path) -> bool:
        """Whether a cache is there and sound, and its images are as they were. If so, it counts as used just now."""
        if not folder.is_dir():
            return False
        try:
            cache = cls.checked(folder)
        except Damaged as error:
            log.warning("The cache of this data %s, so the data is prepared again.", error.what)
            return False
        if any(_version(path) != version for path, version in cache._image_versions.items()):
            return False
        folder.touch()
        return MISSING not in cache.summary["problem_counts"]  # those images may be there by now

    def has_its_images(self) -> bool:
        """Whether their files are still there. Their content is checked when they are read."""
        return all(_version(path) for path, version in self._image_versions.items() if version)

    @property
    def problems(self) -> list[Problem]:
        """The first of each kind."""
        return [Problem(**{key: entry[key] for key in entry if key != "row"}) for entry in self.summary["problems"]]

    def example(self, index: int) -> Example:
        row, first, count = (int(self.examples[name][index]) for name in ("row", "first", "sequences"))
        stored = (self._tokens[self._bounds[at] : self._bounds[at + 1]] for at in range(first, first + count))
        offset = int(self.examples["images"][index])
        images = [[]] * count if offset < 0 else _line_at(self._images, offset)
        sequences = (
            TokenSequence(np.where(ids < 0, ~ids, ids), ids < 0, tuple(ImageInput(**image) for image in shown))
            for ids, shown in zip(stored, images, strict=True)
        )
        return Example(tuple(sequences), row)

    def row(self, index: int) -> Row:
        return Row(*_line_at(self._texts, int(self.rows["offset"][index])))


@dataclasses.dataclass(frozen=True, eq=False)
class Examples(Sequence[Example]):
    """A selection of a cache's examples, each read when it is asked for."""

    cache: Cache
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> "Examples": ...
    def __getitem__(self, index: int | slice) -> "Example | Examples":
        if isinstance(index, slice):
            return Examples(self.cache, self.indices[index])
        return self.cache.example(self.indices[index])

    def column(self, name: str) -> np.ndarray:
        """Each example's "row", "tokens", "trained" or "longest", without reading its tokens."""
        return self.cache.examples[name][self.indices]


def all_caches() -> Iterator[Cache]:
    """Those that are sound, the most recently used first."""
    for folder in _by_last_use():
        with suppress(InputError):
            yield Cache.checked(folder)


def _root() -> Path:
    return paths.home() / "cache" / "data"


def _by_last_use() -> list[Path]:
    return sorted(_root().glob("*/"), key=lambda folder: -folder.stat().st_mtime)


def _line_at(lines: mmap.mmap | bytes, offset: int) -> Any:
    return json.loads(lines[offset : lines.find(b"\n", offset)])


def _version(image: str) -> list[int] | None:
    try:
        status = Path(image).stat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


def _map(path: Path) -> mmap.mmap | bytes:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""


def _make_room() -> None:
    """Remove the least recently used caches past the limit, and what a killed preparation left behind."""
    total = 0
    with suppress(FileNotFoundError):  # another process is tidying too
        for folder in _by_last_use():
            files = [file.stat() for file in folder.iterdir()]
            if folder.name.startswith(storage.PARTIAL):
                stale = time.time() - max(status.st_mtime for status in [folder.stat(), *files]) > 3600
            else:
                total += sum(file.st_size for file in files)
                stale = total > MOST_BYTES
            if stale:
                shutil.rmtree(folder, ignore_errors=True)
