"""A model's own Python code runs only after consent to those very files.

Consent is not a setting: a config file, or an adapter from elsewhere, could then grant it to itself.
"""

import hashlib
import os
import re
from pathlib import Path

from workbench.errors import InputError
from workbench.macos import without_finder_files
from workbench.models import model_folder
from workbench.paths import home
from workbench.storage import read_json_object, read_versioned, write_versioned

FORMAT_VERSION = 1
FORBIDDEN = "WORKBENCH_NO_MODEL_CODE"  # a shared app sets it for all its subprocesses
_NAMING_CODE = ("config.json", "tokenizer_config.json")


def require_consent(model: str, folder: Path) -> None:
    """Call it before a library is told to trust the code in `folder`."""
    if os.environ.get(FORBIDDEN):
        fix = "Choose another model, or ask the owner to start the app with --allow-code."
        raise InputError(model, "needs its own Python code, which a shared app doesn't run", fix)
    if not is_trusted(model, folder):
        fix = f"If you trust it, run `workbench trust {model}`, or allow it under Advanced in the Train tab."
        raise InputError(model, "needs its own Python code, which can do anything that you can", fix)


def is_trusted(model: str, folder: Path) -> bool:
    """By content, so that a tuned model's copies of the files count too, and changed ones don't."""
    allowed = {digest for digests in trusted_models().values() for digest in digests}
    return bool(found := _digests(model, folder)) and allowed.issuperset(found.values())


def trust(model: str) -> list[Path]:
    """Allow the model's code as it is now. Returns its files."""
    folder = model_folder(model, weights=False)
    if not (found := _digests(model, folder)):
        raise InputError(model, "has no Python code of its own", "It needs no consent.")
    _save(trusted_models() | {_name(model): sorted(found.values())})
    return list(found)


def distrust(model: str) -> None:
    models = trusted_models()
    if not models.pop(_name(model), None):
        raise InputError(model, "is not trusted", "`workbench trust` lists those that are.")
    _save(models)


def trusted_models() -> dict[str, list[str]]:
    """The SHA-256 of each one's files."""
    return read_versioned(_record(), FORMAT_VERSION)["models"] if _record().exists() else {}


def _digests(model: str, folder: Path) -> dict[Path, str]:
    for name in _named_files(folder):
        if not re.fullmatch(r"\w+\.py", name) or not (folder / name).is_file():
            fix = "Put that file into the model's folder, and name it there without a repository."
            raise InputError(model, f"names code that is not among its files ({name})", fix)
    return {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in without_finder_files(folder.rglob("*.py"))}


def _named_files(folder: Path) -> list[str]:
    """transformers' `auto_map` names MODULE.CLASS, alone or in lists; mlx-lm's `model_file` names a file."""
    names = []
    for config in (read_json_object(folder / name) for name in _NAMING_CODE if (folder / name).is_file()):
        mapped = config.get("auto_map") or []
        for entry in mapped.values() if isinstance(mapped, dict) else [mapped]:
            classes = entry if isinstance(entry, list) else [entry]
            names += [str(dotted).rpartition(".")[0] + ".py" for dotted in classes if dotted]
        names += [str(config["model_file"])] if config.get("model_file") else []
    return names


def _name(model: str) -> str:
    path = Path(model).expanduser()
    return str(path.resolve()) if path.is_dir() else model


def _save(models: dict[str, list[str]]) -> None:
    write_versioned(_record(), {"models": models}, FORMAT_VERSION)


def _record() -> Path:
    return home() / "trusted.json"
