"""The demo as the files of a Hugging Face Space. They are taken from this installation, with its versions."""

import shutil
import sys
from collections.abc import Iterator
from importlib import metadata, resources
from pathlib import Path

from packaging.requirements import Requirement

from workbench.errors import InputError
from workbench.macos import is_empty
from workbench.paths import ASSETS, DISTRIBUTION
from workbench.storage import new_folder

_README = """---
title: Fine-tune Workbench
emoji: 🛠️
colorFrom: green
colorTo: gray
sdk: gradio
sdk_version: {gradio}
python_version: "{python}"
app_file: app.py
license: apache-2.0
short_description: Fine-tune a small model on your data, and chat with it
---

A demo of Fine-tune Workbench. It trains a LoRA adapter for `{model}`, on a sample or an upload.
`workbench space` wrote these files.
"""
_APP = '''"""Start the demo."""

import sys

from workbench.cli import main

if __name__ == "__main__":
    sys.exit(main(["ui", "--demo", "--demo-model", {model!r}, *sys.argv[1:]]))
'''


def write_space(folder: Path, model: str) -> None:
    skipped = shutil.ignore_patterns("__pycache__", ".*", "assets")
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    texts = {
        "README.md": _README.format(gradio=metadata.version("gradio"), python=python, model=model),
        "app.py": _APP.format(model=model),
        "requirements.txt": "".join(f"{line}\n" for line in _requirements()),
        "LICENSE": metadata.distribution(DISTRIBUTION).read_text("licenses/LICENSE") or "",
    }
    try:
        if folder.exists() and (folder.is_file() or not is_empty(folder)):
            raise InputError(folder, "is not empty", "Choose a new or empty folder.")
        with new_folder(folder.resolve()) as scratch:
            for package in ("workbench", "tabs"):
                shutil.copytree(str(resources.files(package)), scratch / package, ignore=skipped)
            shutil.copytree(ASSETS, scratch / "workbench" / "assets", ignore=skipped)
            for name, text in texts.items():
                (scratch / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(folder, f"can't be written ({error.strerror})", "Choose another folder.") from None


def _requirements() -> Iterator[str]:
    """A Space runs PyTorch on Linux, whatever runs here."""
    for wanted in map(Requirement, metadata.requires(DISTRIBUTION) or ()):
        if not wanted.marker or wanted.marker.evaluate({"extra": "torch", "sys_platform": "linux"}):
            try:
                yield f"{wanted.name}=={metadata.version(wanted.name).partition('+')[0]}"
            except metadata.PackageNotFoundError:
                yield f"{wanted.name}{wanted.specifier}"
