"""What a name stands for: a run, one of its checkpoints, an adapter or a model."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from workbench.errors import InputError
from workbench.macos import without_finder_files
from workbench.models import hub_adapter
from workbench.runs.store.folder import Run

_SAMPLED_BYTES = 2**20


@dataclass(frozen=True)
class Source:
    location: str  # a folder or a Hub id
    name: str  # holds no local path
    run: Run | None = None

    def fingerprint(self) -> str:
        """Changes when the weights do, as after a resume. It reads only the ends of each file, to stay quick."""
        digest = hashlib.sha256()
        for path in without_finder_files(Path(self.location).glob("*.safetensors")):
            with path.open("rb") as file:
                digest.update(file.read(_SAMPLED_BYTES))
                file.seek(max(0, path.stat().st_size - _SAMPLED_BYTES))
                digest.update(file.read())
        return digest.hexdigest()[:24]


def find_source(given: str | Path | Run) -> Source:
    """From a run, `RUN@STEP`, `RUN@best`, `RUN@last`, or the folder or Hub id of an adapter or a model."""
    if run := _run(given):
        return Source(str(run.result()), run.name, run)
    text = str(given)
    if not text.strip():
        raise InputError("Model", "none was given", "Give a run, an adapter's folder or a model.")
    name, _, checkpoint = text.rpartition("@")
    if name and (run := _run(name)):
        found = run.checkpoint(checkpoint)
        return Source(str(found.path), f"{run.name}@{found.step}", run)
    folder = Path(text).expanduser()
    with suppress(OSError):  # such as a name that is too long
        if folder.is_dir():
            return Source(str(folder.absolute()), folder.resolve().name)
    try:
        return Source(str(hub_adapter(text) or text), text)
    except InputError:
        if "/" in text:
            raise
        raise InputError(text, "is not a run, folder or model", "Give a name that `workbench runs` lists.") from None


def _run(given: str | Path | Run) -> Run | None:
    if isinstance(given, Run):
        return given
    with suppress(InputError):
        return Run.find(given) if given else None
    return None
