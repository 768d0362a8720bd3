"""The vision part of a VLM: a tower that turns pixels into states, and a projector that makes image features of them.

Features are (levels, tokens, hidden). Level 0 takes the place of the placeholders' embeddings, and Qwen3-VL adds each
further level to the input of the layer with its number.
"""

import math
import re
from dataclasses import dataclass
from typing import Any, Literal

from workbench.config.engine import EngineConfig
from workbench.data.images.processor import Processor, takes_images, tower_config

Part = Literal["language", "projector", "tower"]
_TRAINED = {"frozen": ("language",), "projector": ("language", "projector"), "all": ("language", "projector", "tower")}
GROUP_PATCHES = {"cpu": 1024, "gpu": 8192}  # images go through the tower together up to this many patches


def part_of(name: str) -> Part:
    """Of a layer or a weight, by its name."""
    if re.search(r"\.(connector|merger|deepstack_merger_list|multi_modal_projector)\.", name):
        return "projector"
    return "tower" if re.search(r"\.(visual|vision_model|vision_tower)\.", name) else "language"


def is_trained(name: str, config: EngineConfig) -> bool:
    return part_of(name) in _TRAINED[config.vision]


def cache_bytes(memory_limit: int) -> int:
    """How much of the memory holds encoded images."""
    return min(memory_limit // 20, 2**30)


@dataclass(frozen=True)
class VisionShape:
    tiled: bool  # SmolVLM's, not Qwen's
    width: int
    mlp_width: int
    depth: int
    heads: int
    patch: tuple[int, ...]  # the shape of one patch's numbers
    grid: int  # learnt positions along a side
    merge: int  # patches along a side of one token
    taps: tuple[int, ...]  # the blocks whose outputs make the levels
    hidden: int  # the language model's
    activation: str
    processor: Processor

    @classmethod
    def from_config(cls, config: dict[str, Any], hidden: int) -> "VisionShape | None":
        if not takes_images(config):
            return None
        tower, tiled = tower_config(config), config["model_type"] in ("idefics3", "smolvlm")
        patch, depth = tower["patch_size"], tower["num_hidden_layers" if tiled else "depth"]
        deep = tower["deepstack_visual_indexes"] if config["model_type"] == "qwen3_vl" else ()
        return cls(
            tiled=tiled,
            width=tower["hidden_size"],
            mlp_width=tower["intermediate_size"],
            depth=depth,
            heads=tower["num_attention_heads" if tiled else "num_heads"],
            patch=(3, patch, patch) if tiled else (3, tower["temporal_patch_size"], patch, patch),
            grid=tower["image_size"] // patch if tiled else math.isqrt(tower["num_position_embeddings"]),
            merge=config.get("scale_factor", 2) if tiled else tower["spatial_merge_size"],
            taps=(depth - 1, *(index for index in deep if index < depth)),
            hidden=hidden,
            activation=tower["hidden_act"],
            processor=Processor.of(config),
        )

    def parameters(self, parts: tuple[str, ...] = ("projector", "tower")) -> int:
        embeddings = self.width * (math.prod(self.patch) + self.grid**2) if "tower" in parts else 0
        return embeddings + sum(rows * columns for rows, columns in self._linear_shapes(parts))

    def trained_parameters(self, config: EngineConfig) -> int:
        parts = _TRAINED[config.vision]
        if config.method == "full":
            return self.parameters(parts)
        shapes = self._linear_shapes(parts)
        magnitudes = sum(rows for rows, _ in shapes) if config.method == "dora" else 0
        return magnitudes + sum(config.rank * (rows + columns) for rows, columns in shapes)

    def held_bytes(self, config: EngineConfig, memory_limit: int) -> int:
        """The frozen weights, and the cache."""
        frozen = self.parameters() - (self.trained_parameters(config) if config.method == "full" else 0)
        return frozen * (2 if config.dtype == "bfloat16" else 4) + cache_bytes(memory_limit)

    def working_bytes(self, config: EngineConfig, longest: int, on_cpu: bool) -> int:
        """While the largest image goes through the tower, which it never does while the language model runs."""
        size = 2 if config.dtype == "bfloat16" else 4
        largest = min(longest, self.processor.sized(config.image_size).most_tokens) * self.merge**2
        patches = max(largest, GROUP_PATCHES["cpu" if on_cpu else "gpu"])
        numbers = patches * (12 * self.width + 3 * self.mlp_width + 2 * math.prod(self.patch))
        trained = config.vision == "all"
        if trained:
            numbers = 2 * numbers + patches * self.depth * self.width
        if config.engine == "mlx" and (on_cpu or trained):  # no fused attention
            numbers += (4 if trained else 2) * self.heads * largest * (self.grid**2 if self.tiled else largest)
        return numbers * size

    def _linear_shapes(self, parts: tuple[str, ...]) -> list[tuple[int, int]]:
        width, wide = self.width, self.width * self.merge**2
        projector = [(self.hidden, wide)] if self.tiled else [(wide, wide), (self.hidden, wide)] * len(self.taps)
        attention = [(width, width)] * 4 if self.tiled else [(3 * width, width), (width, width)]
        tower = [*attention, (self.mlp_width, width), (width, self.mlp_width)] * self.depth
        return (projector if "projector" in parts else []) + (tower if "tower" in parts else [])
