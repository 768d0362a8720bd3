"""Writing that is whole or absent after a crash, and JSON that carries its format's version."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from workbench.errors import Damaged, InputError
from workbench.macos import is_empty

PARTIAL = ".partial-"


def write_text(path: Path, text: str) -> None:
    """Replace a file in one step."""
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


def write_versioned(path: Path, content: Mapping[str, Any], version: int) -> None:
    write_text(path, json.dumps({"format_version": version, **content}, indent=2, ensure_ascii=False) + "\n")


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """The content of a file from `write_versioned`, without its version. One with no version counts as the first."""
    content = read_json_object(path)
    version = content.pop("format_version", 1)
    if not isinstance(version, int) or version > newest:
        raise InputError(path, f"format version {version} is unknown to this release", "Upgrade Fine-tune Workbench.")
    return content


def read_json_object(path: Path) -> dict[str, Any]:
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
