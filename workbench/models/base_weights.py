"""Which weights a result was trained on. An adapter on any others gives wrong replies, and no library notices."""

import hashlib
import json
import logging
import os
import re
import struct
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from workbench.errors import Damaged, InputError
from workbench.macos import without_finder_files
from workbench.models import downloaded_folder, model_folder
from workbench.progress import OnProgress, ignore
from workbench.storage import read_versioned, write_versioned

log = logging.getLogger(__name__)

FILE, FORMAT_VERSION = "base_weights.json", 1
_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/([0-9a-f]{40})$")  # a folder in the Hub's cache
_SAMPLES, _SAMPLE_BYTES = 4, 4096  # of each tensor; one of up to 16 times as much is read whole
_GIVE_AGAIN = (
    "Restore them, or give their new place: with --base-model, or for good with `workbench resume RUN --model FOLDER`."
)


@dataclass(frozen=True)
class BaseWeights:
    """Stands beside a result. It holds no path, since results get shared."""

    fingerprint: str
    repo: str | None = None  # for a model from the Hub, with the commit that was downloaded
    revision: str | None = None

    @classmethod
    def of(cls, model: str) -> Self:
        folder = model_folder(model)
        snapshot = _SNAPSHOT.search(str(folder))
        return cls(fingerprint(folder), *(snapshot[1].replace("--", "/"), snapshot[2]) if snapshot else ())

    @classmethod
    def read(cls, result: Path) -> Self | None:
        """None for a result of the first release or of another tool."""
        if not (result / FILE).is_file():
            return None
        try:
            return cls(**read_versioned(result / FILE, FORMAT_VERSION))
        except TypeError:
            raise Damaged(result / FILE, "holds no fingerprint", "Delete it, to use the base unchecked.") from None

    def save(self, result: Path) -> None:
        write_versioned(result / FILE, asdict(self), FORMAT_VERSION)


def base_of(result: Path, model: str, on_progress: OnProgress = ignore) -> str:
    """The model to load for a result that names `model` as its base, checked to hold the weights of its training.

    That is `model` itself, or the folder of the pinned revision where a Hub id has come to mean another.
    """
    if not (trained_on := BaseWeights.read(result)):
        return model
    if trained_on.repo and (model == trained_on.repo or model.endswith(f"/snapshots/{trained_on.revision}")):
        if not Path(model).is_dir():
            pinned = model_folder(trained_on.repo, on_progress=on_progress, revision=trained_on.revision)
            model = trained_on.repo if pinned == downloaded_folder(trained_on.repo) else str(pinned)
    elif Path(model).is_absolute() and not os.path.lexists(model):
        raise InputError(model, "the base weights that the run was trained on are no longer there", _GIVE_AGAIN)
    if fingerprint(model_folder(model, on_progress=on_progress)) != trained_on.fingerprint:
        raise InputError(model, "its weights are not those that the run was trained on", _GIVE_AGAIN)
    return model


def chosen_base(result: Path, model: str, on_progress: OnProgress = ignore) -> str:
    """`model`, which the user gives in place of a result's own base. Other weights are allowed, with a warning."""
    trained_on = BaseWeights.read(result)
    if trained_on and fingerprint(model_folder(model, on_progress=on_progress)) != trained_on.fingerprint:
        log.warning("%s does not hold the weights that the run was trained on, so its replies will differ.", model)
    return model


def fingerprint(folder: Path) -> str:
    """Of a model's or an adapter's weights, wherever they lie and however they are sharded.

    It reads each tensor's name, type and shape, and samples of its bytes: a few megabytes, whatever the model's size.
    Training, merging and quantizing change a tensor throughout, so the samples show them.
    """
    digests: dict[str, str] = {}
    for path in without_finder_files([*folder.glob("model*.safetensors"), *folder.glob("adapter*.safetensors")]):
        try:
            digests |= _tensor_digests(path)
        except (OSError, ValueError, KeyError, struct.error):
            raise Damaged(path, "is damaged", "Restore it, or delete it if it was downloaded.") from None
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()[:32]


def _tensor_digests(path: Path) -> dict[str, str]:
    """A safetensors file is the length of its header, that header as JSON, and the tensors' bytes."""
    digests, size = {}, path.stat().st_size
    with path.open("rb") as file:
        (header_bytes,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(min(header_bytes, size)))
        header.pop("__metadata__", None)
        for name, tensor in header.items():
            start, end = (8 + header_bytes + offset for offset in tensor["data_offsets"])
            if end > size:
                raise ValueError("the file is cut short")
            spans = [(start, end - start)]
            if end - start > 16 * _SAMPLES * _SAMPLE_BYTES:
                stride = (end - start - _SAMPLE_BYTES) // (_SAMPLES - 1)
                spans = [(start + number * stride, _SAMPLE_BYTES) for number in range(_SAMPLES)]
            digest = hashlib.sha256(f"{tensor['dtype']} {tensor['shape']}".encode())
            for offset, length in spans:
                digest.update(os.pread(file.fileno(), length, offset))
            digests[name] = digest.hexdigest()
    return digests
