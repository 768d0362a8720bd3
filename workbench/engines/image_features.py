"""Images' features, on either engine. What training can't change is computed once, and kept."""

import logging
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import numpy as np

from workbench import paths
from workbench.config.engine import EngineConfig
from workbench.data.examples import ImageInput
from workbench.data.images.processor import Processor
from workbench.engines.memory import memory_limit
from workbench.models.vision import GROUP_PATCHES, VisionShape, cache_bytes

log = logging.getLogger(__name__)

Array = Any  # the framework's, as (levels, tokens, numbers)
MOST_ON_DISK = 32 * 2**30  # and at most a quarter of what is free


class Features(ABC):
    def __init__(self, config: EngineConfig, shape: VisionShape, folder: Path, device: str) -> None:
        self.trained = config.vision != "frozen"
        self._shape, self._tower_trained = shape, config.vision == "all"
        self._processor = Processor.load(folder) or shape.processor
        self._group = GROUP_PATCHES["cpu" if device == "cpu" else "gpu"] // shape.merge**2
        self._room = cache_bytes(memory_limit(config))
        self._in_memory: dict[Hashable, Array] = {}  # the least recently used first
        self._held = 0
        self._on_disk = _Spill()

    @abstractmethod
    def _encode(self, images: Sequence[ImageInput], pixels: Sequence[np.ndarray]) -> Array:
        """The tower's states of the images, end to end."""

    @abstractmethod
    def _project(self, states: Array) -> Array: ...

    @abstractmethod
    def _back_through_projector(self, states: Array, gradient: Array) -> None: ...

    @abstractmethod
    def _back_through_both(
        self, images: Sequence[ImageInput], pixels: Sequence[np.ndarray], gradient: Array
    ) -> None: ...

    @abstractmethod
    def _join(self, arrays: Sequence[Array]) -> Array: ...

    @abstractmethod
    def _copy(self, array: Array) -> Array:
        """Evaluated, and with memory of its own."""

    @abstractmethod
    def _to_bytes(self, array: Array) -> np.ndarray:
        """With the last axis as bytes."""

    @abstractmethod
    def _from_bytes(self, array: np.ndarray) -> Array: ...

    def of(self, images: Sequence[ImageInput], reference: bool = False) -> Array:
        """End to end. `reference` says which weights are in place."""
        if not images:
            return self._from_bytes(np.zeros((1, 1, 4), np.uint8))[:0]  # no levels, so nothing is shown
        kept = self._kept(images, reference and self._tower_trained)
        return self._join([self._project(states) for states in kept] if self.trained else kept)

    def backward(self, images: Sequence[ImageInput], gradient: Array) -> None:
        """Adds the trained weights' gradients, from that of `of(images)`. No dropout applies to them."""
        start = 0
        for group in self._groups(images):
            part = gradient[:, start : (start := start + sum(image.count for image in group))]
            if self._tower_trained:
                self._back_through_both(group, self._pixels(group), part)
            else:
                self._back_through_projector(self._join(self._kept(group, False)), part)

    def weights_changed(self) -> None:
        if self._tower_trained:
            self._in_memory, self._held = {}, 0

    def release(self) -> None:
        """After running out of memory, keep images on disk alone."""
        self._room = 0
        self._make_room()

    def _kept(self, images: Sequence[ImageInput], reference: bool) -> list[Array]:
        """Each image's features, or its states where the projector changes."""
        found = {image: self._look_up((image, reference)) for image in images}
        for group in self._groups([image for image, array in found.items() if array is None]):
            states, start = self._encode(group, self._pixels(group)), 0
            joined = states if self.trained else self._project(states)
            for image in group:
                found[image] = self._copy(joined[:, start : (start := start + image.count)])
                self._keep((image, reference), found[image])
        return [found[image] for image in images]

    def _look_up(self, key: Hashable) -> Array | None:
        if key in self._in_memory:
            self._in_memory[key] = self._in_memory.pop(key)
            return self._in_memory[key]
        stored = self._on_disk.read(key)
        return None if stored is None else self._from_bytes(stored)

    def _keep(self, key: Hashable, array: Array) -> None:
        self._in_memory[key] = array
        self._held += array.nbytes
        self._make_room()

    def _make_room(self) -> None:
        while self._held > self._room:
            array = self._in_memory.pop(key := next(iter(self._in_memory)))
            self._held -= array.nbytes
            if not self._tower_trained:
                self._on_disk.write(key, self._to_bytes(array))

    def _groups(self, images: Sequence[ImageInput]) -> Iterator[list[ImageInput]]:
        group: list[ImageInput] = []
        for image in images:
            if group and sum(member.count for member in group) + image.count > self._group:
                yield group
                group = []
            group.append(image)
        yield from [group] if group else ()

    def _pixels(self, images: Sequence[ImageInput]) -> list[np.ndarray]:
        with ThreadPoolExecutor(8) as threads:
            return list(threads.map(self._processor.pixels, images))


class _Spill:
    """Arrays in a file without a name, which the system deletes however the process ends."""

    def __init__(self) -> None:
        self._places: dict[Hashable, tuple[int, tuple[int, ...]]] = {}
        self._file: IO[bytes] | None = None
        self._end, self._room = 0, MOST_ON_DISK

    def read(self, key: Hashable) -> np.ndarray | None:
        if self._file is None or key not in self._places:
            return None
        start, shape = self._places[key]
        self._file.seek(start)
        return np.fromfile(self._file, np.uint8, int(np.prod(shape))).reshape(shape)

    def write(self, key: Hashable, array: np.ndarray) -> None:
        if not self._room:
            return
        try:
            if self._file is None:
                (folder := paths.home() / "cache").mkdir(parents=True, exist_ok=True)
                self._room = min(self._room, shutil.disk_usage(folder).free // 4)
                self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
            if self._end + array.nbytes > self._room:
                raise OSError(f"it holds {self._end / 2**30:.1f} GiB")
            self._file.seek(self._end)
            array.tofile(self._file)
        except OSError as error:
            log.warning("The cache of encoded images is full (%s). Further ones are encoded each time.", error)
            self._room = 0
            return
        self._places[key] = self._end, array.shape
        self._end += array.nbytes
