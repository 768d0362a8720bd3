"""Writing that is whole or absent after a crash, and JSON that carries its format's version."""

import json
import os
import shutil
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from workbench.errors import Damaged, DiskError, InputError, as_disk_error
from workbench.macos import is_empty, without_finder_files

PARTIAL = ".partial-"


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Turn a full, read-only or forbidden disk into a `DiskError` that names `path`."""
    try:
        yield
    except PermissionError as error:
        raise DiskError(error.errno, error.strerror, str(path)) from None
    except OSError as error:
        raise as_disk_error(error, path) or error from None


def write_text(path: Path, text: str) -> None:
    """Replace a file in one step."""
    with writing_to(path):
        scratch = _beside(path)
        try:
            scratch.write_text(text, encoding="utf-8")
            _flush(scratch)
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path, replace: bool = False) -> Iterator[Path]:
    """Yield a scratch folder that becomes `path` if the block succeeds, and vanishes if it fails.

    With `replace`, a crash between the two renames leaves no `path`, but never a half-written one.
    """
    with writing_to(path):
        scratch, old = _beside(path), _beside(path)
        scratch.mkdir()
    try:
        yield scratch
        for file in scratch.rglob("*"):
            if file.is_file():
                _flush(file)
        if replace and path.exists():
            path.rename(old)
        elif path.is_dir() and is_empty(path):  # a rename replaces only a folder that holds nothing at all
            for file in path.iterdir():
                file.unlink(missing_ok=True)
        scratch.rename(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        shutil.rmtree(old, ignore_errors=True)


def link_files(source: Path, target: Path, leaving_out: Collection[str] = ()) -> None:
    """Give `target` the files of `source` without using space, or as copies where the disk has no hard links.

    This is safe for what we store, since a stored file is replaced and never written to again.
    """
    for file in without_finder_files(source.iterdir()):
        if file.is_file() and file.name not in leaving_out:
            try:
                (target / file.name).hardlink_to(file)
            except OSError:
                shutil.copyfile(file, target / file.name)


def write_versioned(path: Path, content: Mapping[str, Any], version: int) -> None:
    """Write a JSON object, with `format_version` as its first key."""
    write_text(path, json.dumps({"format_version": version, **content}, indent=2, ensure_ascii=False) + "\n")


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """The content of a file from `write_versioned`, without its version. One with no version counts as the first."""
    content = read_json_object(path)
    version = content.pop("format_version", 1)
    if not isinstance(version, int) or version > newest:
        raise InputError(path, f"format version {version} is unknown to this release", "Upgrade Fine-tune Workbench.")
    return content


def read_json_object(path: Path) -> dict[str, Any]:
    """Raises `Damaged` for any other content, and `InputError` for a file that can't be read."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(path, f"can't be read ({error.strerror})", "Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise Damaged(path, f"is not valid JSON ({error})", "Repair the file.") from None
    if not isinstance(content, dict):
        raise Damaged(path, "holds no JSON object", 'It should look like {"name": value}.')
    return content


def _beside(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f"{PARTIAL}{uuid.uuid4().hex[:8]}")


def _flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
