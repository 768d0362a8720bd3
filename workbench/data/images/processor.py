"""How a model takes images: their size, the text that stands for them, and the numbers that its tower reads.

It gives what transformers' processors give, with no framework and without ever scaling a small image up into more
tokens.
"""

import dataclasses
import hashlib
import json
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from PIL import Image

from workbench import storage
from workbench.data.examples import ImageInput
from workbench.data.images.pixels import BadImage, open_image, read_image
from workbench.errors import InputError

_SIZE_KEY = "longest_side"  # ours, in a saved processor


@dataclass(frozen=True)
class Processor(ABC):
    marker: ClassVar[str]  # what the chat template writes for an image

    model_config: dict[str, Any] = dataclasses.field(repr=False)
    files: dict[str, dict[str, Any]] = dataclasses.field(repr=False)  # the model's own processor files
    size: int  # an image's longest side, at most

    @staticmethod
    def load(folder: str | Path, size: int | None = None) -> "Processor | None":
        """From a model's folder, or one written by `save`. None where the model takes no images."""
        names = "config", "preprocessor_config", "processor_config", "video_preprocessor_config"
        paths = {name: Path(folder, f"{name}.json") for name in names}
        files = {name: storage.read_json_object(path) for name, path in paths.items() if path.is_file()}
        # transformers 5 writes the image settings inside the processor's.
        settings = files.pop("preprocessor_config", {}) | files.get("processor_config", {}).pop("image_processor", {})
        config = files.pop("config", None) or settings.get("model_config", {})
        if not takes_images(config):
            return None
        processor = dataclasses.replace(Processor.of(config), files=files | {"preprocessor_config": settings})
        return processor.sized(size or settings.get(_SIZE_KEY))

    @staticmethod
    def of(config: dict[str, Any]) -> "Processor":
        """From the config of a model that takes images, with its family's usual settings."""
        kind = _KINDS[config["model_type"]]
        kept = {name: config[name] for name in _MODEL_KEYS if name in config} | {"vision_config": tower_config(config)}
        return kind(kept, {"preprocessor_config": {}}, 0).sized(None)

    def sized(self, size: int | None) -> Self:
        return dataclasses.replace(self, size=size or self._default_size)

    def save(self, folder: Path) -> None:
        """As transformers' `AutoProcessor` reads it, beside the tokenizer and the chat template."""
        settings = {_SIZE_KEY: self.size, "model_config": self.model_config}
        files = self.files | {"preprocessor_config": self._settings | self._saved_settings() | settings}
        for name, content in files.items():
            storage.write_text(folder / f"{name}.json", json.dumps(content, indent=2) + "\n")

    def within(self, side: int) -> Self:
        """For data in which no `ImageInput.side` is longer. It takes that data alike, and saves tighter settings."""
        return self

    def image(self, source: str | bytes) -> ImageInput:
        """Reads all of it, so that a broken one shows now. Raises `BadImage`."""
        content = read_image(source)
        width, height = open_image(content).size
        token = self.model_config["image_token_id"]
        side, height, width, count, columns = self._fit(height, width)
        return ImageInput(source, hashlib.sha256(content).hexdigest(), side, height, width, token, count, columns)

    def pixels(self, image: ImageInput) -> np.ndarray:
        """Float32, as the library's tower takes them."""
        try:
            content = read_image(image.source)
            if hashlib.sha256(content).hexdigest() != image.digest:
                raise BadImage("has changed since the data was read", "Put it back, or start a new run.")
            return self._cut(open_image(content), image)
        except BadImage as error:
            raise InputError(str(image.source), error.what, error.fix) from None

    @abstractmethod
    def text(self, image: ImageInput) -> str:
        """What takes the marker's place. Its control tokens count."""

    @property
    def most_tokens(self) -> int:
        """The placeholders of the largest image."""
        return self._fit(self.size, self.size)[3]

    @property
    @abstractmethod
    def _default_size(self) -> int: ...

    @abstractmethod
    def _fit(self, height: int, width: int) -> tuple[int, int, int, int, int]:
        """An image's side, height, width, count and columns."""

    @abstractmethod
    def _cut(self, upright: Image.Image, image: ImageInput) -> np.ndarray: ...

    @abstractmethod
    def _saved_settings(self) -> dict[str, Any]: ...

    @property
    def _settings(self) -> dict[str, Any]:
        return self.files["preprocessor_config"]

    @property
    def _tower(self) -> dict[str, Any]:
        return self.model_config["vision_config"]

    def _normalized(self, upright: Image.Image) -> np.ndarray:
        """(height, width, colours)"""
        mean, spread = (np.array(self._settings.get(name, 0.5), np.float32) for name in ("image_mean", "image_std"))
        return (np.asarray(upright) / np.float32(255) - mean) / spread


class Tiles(Processor):
    """SmolVLM: square tiles, and after several of them the whole image once more."""

    marker = "<image>"
    _MOST_ACROSS = 6  # the tokenizer names no later row or column

    def within(self, side: int) -> Self:
        return self.sized(min(self.size, side))

    def text(self, image: ImageInput) -> str:
        edge, tile = "<fake_token_around_image>", self.marker * self._tile_tokens
        whole = f"{edge}<global-img>{tile}{edge}"
        if image.count == self._tile_tokens:
            return whole
        rows, columns = (range(1, length // self._tile + 1) for length in (image.height, image.width))
        lines = ("".join(f"{edge}<row_{row}_col_{column}>{tile}" for column in columns) for row in rows)
        return "\n".join([*lines, "", whole])

    @property
    def _tile(self) -> int:
        return self._tower["image_size"]

    @property
    def _tile_tokens(self) -> int:
        return (self._tile // self._tower["patch_size"] // self.model_config.get("scale_factor", 2)) ** 2

    @property
    def _default_size(self) -> int:
        return self._tile

    def _fit(self, height: int, width: int) -> tuple[int, int, int, int, int]:
        side = min(self.size, _round_up(max(height, width), self._tile), self._MOST_ACROSS * self._tile)
        long, short = sorted(_scaled(height, width, side), reverse=True)
        stretched = _round_up(long, self._tile)
        sides = stretched, _round_up(max(1, int(stretched / (long / short))), self._tile)
        tiles = math.prod(sides) // self._tile**2
        height, width = sides if height > width else sides[::-1]
        if tiles > 1:
            tiles += 1  # and one that shows the whole image
        return side, height, width, tiles * self._tile_tokens, 0

    def _cut(self, upright: Image.Image, image: ImageInput) -> np.ndarray:
        """(tiles, colours, height, width)"""
        tile, method = self._tile, Image.Resampling.LANCZOS
        upright = upright.resize(_scaled(upright.height, upright.width, image.side)[::-1], method)
        upright = upright.resize((image.width, image.height), method)
        tiles = self._normalized(upright).reshape(-1, tile, image.width // tile, tile, 3).transpose(0, 2, 4, 1, 3)
        tiles = tiles.reshape(-1, 3, tile, tile)
        if len(tiles) == 1:
            return tiles
        return np.concatenate([tiles, self._normalized(upright.resize((tile, tile), method)).transpose(2, 0, 1)[None]])

    def _saved_settings(self) -> dict[str, Any]:
        side = min(self.size, self._MOST_ACROSS * self._tile)
        return {"size": {"longest_edge": side}, "do_image_splitting": side > self._tile}


class Cells(Processor):
    """Qwen: the image keeps its shape, and each cell of 2 × 2 patches is one token."""

    marker = "<|image_pad|>"

    def text(self, image: ImageInput) -> str:
        return self.marker * image.count

    @property
    def _cell(self) -> int:
        return self._tower["patch_size"] * self._tower["spatial_merge_size"]

    @property
    def _default_size(self) -> int:
        return 1024

    def _fit(self, height: int, width: int) -> tuple[int, int, int, int, int]:
        cell, scale = self._cell, min(1, self.size / max(height, width))
        rows, columns = (max(1, min(round(length * scale / cell), self.size // cell)) for length in (height, width))
        return max(rows, columns) * cell, rows * cell, columns * cell, rows * columns, columns

    def _cut(self, upright: Image.Image, image: ImageInput) -> np.ndarray:
        """(patches, numbers). Patches go cell by cell, and each is repeated as if it were a short film."""
        patch, merge = self._tower["patch_size"], self._tower["spatial_merge_size"]
        pixels = self._normalized(upright.resize((image.width, image.height), Image.Resampling.BICUBIC))
        cells = pixels.reshape(-1, merge, patch, image.columns, merge, patch, 3).transpose(0, 3, 1, 4, 6, 2, 5)
        frames = cells.reshape(-1, 3, 1, patch * patch).repeat(self._tower["temporal_patch_size"], axis=2)
        return frames.reshape(len(frames), -1)

    def _saved_settings(self) -> dict[str, Any]:
        least, most = self._cell**2, self.most_tokens * self._cell**2  # the library bounds the area, not the side
        return {"size": {"shortest_edge": least, "longest_edge": most}, "min_pixels": least, "max_pixels": most}


_KINDS: dict[str, type[Tiles | Cells]] = {"idefics3": Tiles, "smolvlm": Tiles, "qwen3_vl": Cells, "qwen3_5": Cells}
_MODEL_KEYS = ("model_type", "image_token_id", "scale_factor")


def takes_images(model_config: dict[str, Any]) -> bool:
    return model_config.get("model_type") in _KINDS and bool(model_config.get("vision_config"))


def tower_config(model_config: dict[str, Any]) -> dict[str, Any]:
    """Some of SmolVLM's configs leave out what is as usual."""
    usual = {"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 16}
    left_out = usual | {"hidden_act": "gelu_pytorch_tanh"} if _KINDS[model_config["model_type"]] is Tiles else {}
    return left_out | model_config["vision_config"]


def _scaled(height: int, width: int, side: int) -> tuple[int, int]:
    """With `side` as the longer, and the shorter rounded as transformers rounds it."""
    short = int(side * (width / height)) if height > width else int(side / (width / height))
    short = min(side, max(1, short + short % 2))
    return (side, short) if height > width else (short, side)


def _round_up(length: int, unit: int) -> int:
    return -(-length // unit) * unit
