"""Datasets that are known by name: those a user imported, and the samples."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from workbench import paths, storage
from workbench.checksums import checksums_of, differing
from workbench.data.images import files as image_files
from workbench.data.images import written
from workbench.data.readers import json_text
from workbench.data.readers.files import suffix_of
from workbench.data.records import BadRow
from workbench.data.rows import Row
from workbench.data.schemas.columns import GROUP, WEIGHT
from workbench.data.sources.folders import FILE_SUFFIXES
from workbench.errors import Damaged, InputError

FORMAT_VERSION = 1
_ABOUT = ".set.json"  # hidden, so that it is not read as data
_NAME = re.compile(r"\w([\w .+-]{0,78}\w)?")


@dataclass(frozen=True)
class Dataset:
    name: str
    path: Path
    origin: str
    sample: bool = False


def all_sets() -> list[Dataset]:
    """The imported sets, newest first, and then the samples."""
    abouts = sorted(_root().glob(f"[!.]*/{_ABOUT}"), key=lambda about: -about.stat().st_mtime_ns)
    return [*(_listed(about.parent) for about in abouts), *_samples()]


def find(name: str) -> Dataset | None:
    if _is_imported(name):
        return _imported(_root() / name)
    return next((sample for sample in _samples() if sample.name == name), None)


def free_name(wanted: str) -> str:
    """A valid name that no set has yet, from any text such as a file's name."""
    stem = re.sub(r"[^\w.+-]+", "-", wanted)[:70].strip(".+-") or "data"
    name, number = stem, 1
    while find(name) or (_root() / name).exists():
        number += 1
        name = f"{stem}-{number}"
    return name


def name_for(files: Sequence[Path]) -> str:
    """A free name, after the first of the files that is not an image."""
    return free_name(next((file for file in files if not image_files.is_image_name(file.name)), files[0]).stem)


def add_files(name: str, files: Sequence[Path], replace: bool = False) -> Dataset:
    """Keep copies of files as they are, so that column mappings and log filters can still be chosen."""
    with _new_set(name, ", ".join(file.name for file in files), replace) as folder:
        for number, file in enumerate(files, 1):
            copy = folder / file.name.lstrip(".")
            if suffix_of(copy.name) not in FILE_SUFFIXES and not image_files.is_image_name(copy.name):
                fix = f"Give files that end in {', '.join(FILE_SUFFIXES)}, and any images that they name."
                raise InputError(file.name, "is not a known kind of file", fix)
            if copy.exists():
                copy = copy.with_name(f"{number}-{copy.name}")
            try:
                shutil.copyfile(file, copy)
            except OSError as error:
                raise InputError(file, f"can't be copied ({error.strerror})", "Check the path and the disk.") from None
    return _imported(_root() / name)


def add_text(name: str, text: str, replace: bool = False) -> Dataset:
    """Keep pasted text: JSON, a table with a header, or prose."""
    if not text.strip():
        raise InputError("pasted text", "is empty", "Paste JSON Lines, a table with its header, or plain text.")
    with _new_set(name, "pasted text", replace) as folder:
        suffix = ".jsonl" if json_text.looks_like_json(text) else ".txt"
        (folder / f"pasted{suffix}").write_bytes(text.encode(errors="replace"))
    return _imported(_root() / name)


def add_rows(name: str, parts: Mapping[str, Iterable[Row]], origin: str, replace: bool = False) -> Dataset:
    """Keep canonical rows, by part: "train", and perhaps "validation" and "test"."""
    with _new_set(name, origin, replace) as folder:
        for part, rows in parts.items():
            with (folder / f"{part}.jsonl").open("wb") as file:
                for row in rows:
                    marks = {GROUP: row.group, WEIGHT: None if row.weight == 1 else row.weight}
                    content = row.marked_content | {key: mark for key, mark in marks.items() if mark}
                    file.write(_line(content, folder, row.where))
    return _imported(_root() / name)


def append_row(name: str, content: Mapping[str, Any]) -> Dataset:
    """Add one canonical row to a set's training data. A new name starts a new set."""
    with _growing_set(name, "saved rows") as folder:
        added = folder / "added.jsonl"
        line = _line(dict(content), folder, name)
        storage.write_text(added, ((added.read_bytes() if added.exists() else b"") + line).decode())
    return _imported(folder)


def put_row(name: str, key: str, content: Mapping[str, Any], origin: str) -> None:
    """Keep a row in a file of its own, in place of any earlier row with this key. A new name starts a new set."""
    with _growing_set(name, origin) as folder:
        storage.write_text(folder / f"{key}.jsonl", _line(dict(content), folder, name).decode())


@contextmanager
def _growing_set(name: str, origin: str) -> Iterator[Path]:
    check_name(name)
    _root().mkdir(parents=True, exist_ok=True)
    with FileLock(_root() / ".lock"):
        if not find(name):
            with _new_set(name, origin, replace=False):
                pass
        yield _root() / name


def remove(name: str) -> None:
    check_name(name)
    if not _is_imported(name):
        raise InputError(name, "is not an imported dataset", "Check the name.")
    shutil.rmtree(_root() / name)


def check_new_name(name: str, replace: bool = False) -> None:
    check_name(name)
    if (_root() / name).exists() and not replace:
        raise InputError(name, "a dataset of this name exists", "Choose another name, or remove that set first.")


@contextmanager
def _new_set(name: str, origin: str, replace: bool) -> Iterator[Path]:
    check_new_name(name, replace)
    with storage.new_folder(_root() / name, replace) as folder:
        yield folder
        about = {"origin": origin, "checksums": checksums_of(folder.iterdir())}
        storage.write_versioned(folder / _ABOUT, about, FORMAT_VERSION)


def check_files(dataset: Dataset) -> None:
    """Refuse an imported set whose files are no longer as they were kept. One that is cut short may still parse."""
    about = {} if dataset.sample else storage.read_versioned(dataset.path / _ABOUT, FORMAT_VERSION)
    if changed := differing(dataset.path, about.get("checksums", {})):
        fix = "Import it again. If you have edited it, import its folder."
        raise Damaged(dataset.path / changed[0], "is damaged, or has changed since it was imported", fix)


def check_name(name: str) -> None:
    """Refuse a name under which no set can be kept."""
    if not _NAME.fullmatch(name) or len(name.encode()) > 240:
        raise InputError(repr(name), "can't name a dataset", "Use up to 80 letters, digits, spaces, dots and dashes.")
    if any(sample.name == name for sample in _samples()):
        raise InputError(name, "is a sample, which can't be changed", "Choose another name.")


def _line(content: dict[str, Any], folder: Path, where: str) -> bytes:
    """A row for a file in `folder`, which gets copies of its images."""

    def copied(source: str) -> str:
        return "images/" + image_files.keep(image_files.read(source), folder / "images").name

    try:
        return json.dumps(written(content, copied), ensure_ascii=False).encode(errors="replace") + b"\n"
    except BadRow as bad:
        raise InputError(where, bad.what, bad.fix) from None


def _is_imported(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and (_root() / name / _ABOUT).is_file()


def _imported(folder: Path) -> Dataset:
    return Dataset(folder.name, folder, storage.read_versioned(folder / _ABOUT, FORMAT_VERSION).get("origin", ""))


def _listed(folder: Path) -> Dataset:
    """A damaged or newer set is listed with its fault, so that it hides no other and can be removed."""
    try:
        return _imported(folder)
    except InputError as error:
        return Dataset(folder.name, folder, str(error))


def _samples() -> list[Dataset]:
    files = sorted(file for file in (paths.ASSETS / "samples").glob("[!.]*") if file.suffix != ".md")
    return [Dataset(file.stem, file, "model-written sample", sample=True) for file in files]


def _root() -> Path:
    return paths.home() / "datasets"
