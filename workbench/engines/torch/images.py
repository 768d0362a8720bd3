"""Images on PyTorch, through transformers' own towers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from workbench.config.engine import EngineConfig
from workbench.data.examples import ImageInput
from workbench.data.packing import PackedImages
from workbench.engines.image_features import Features
from workbench.engines.torch.model.overriding import checkpointed, overridden
from workbench.models.vision import VisionShape


@dataclass(frozen=True)
class EncodedImages:
    """`PackedImages` on the device, with the features."""

    features: Tensor
    nodes: Tensor  # the tokens that images fill
    rows: Tensor  # and their rows of the features
    axes: Tensor | None

    @classmethod
    def send(
        cls, packed_images: PackedImages, features: Tensor, send: Callable[[np.ndarray], Tensor]
    ) -> "EncodedImages":
        nodes = np.flatnonzero(packed_images.rows >= 0)
        axes = None if packed_images.axes is None else send(packed_images.axes.astype(np.int64))
        sent = send(np.stack([nodes, packed_images.rows[nodes]], dtype=np.int64))
        return cls(features, sent[0], sent[1], axes)

    def part(self, start: int, stop: int) -> "EncodedImages":
        inside = (self.nodes >= start) & (self.nodes < stop)
        axes = None if self.axes is None else self.axes[:, start:stop]
        return EncodedImages(self.features, self.nodes[inside] - start, self.rows[inside], axes)

    def show(self, x: Tensor, level: int) -> Tensor:
        """The input of the layer with this number."""
        if level >= len(self.features):
            return x
        return (x.index_add if level else x.index_copy)(0, self.nodes, self.features[level, self.rows])


class TorchFeatures(Features):
    def __init__(self, model: nn.Module, config: EngineConfig, shape: VisionShape, folder: Path) -> None:
        super().__init__(config, shape, folder, model.device.type)
        self._device, self._dtype, inner = model.device, getattr(torch, config.dtype), model.model
        if shape.tiled:
            self._tower, self._connector = inner.vision_model, inner.connector
            self._blocks, self._projectors = self._tower.encoder.layers, [inner.connector.modality_projection]
        else:
            self._tower, self._blocks = inner.visual, inner.visual.blocks
            self._projectors = [self._tower.merger, *getattr(self._tower, "deepstack_merger_list", ())]

    def _encode(self, images: Sequence[ImageInput], pixels: Sequence[np.ndarray]) -> Tensor:
        inputs = torch.cat([torch.from_numpy(array).to(self._device) for array in pixels]).to(self._dtype)
        shape = self._shape
        if shape.tiled:
            return self._connector.pixel_shuffle(self._tower(inputs).last_hidden_state, shape.merge).flatten(0, 1)[None]
        grids = torch.tensor([[1, image.height // shape.patch[-1], image.width // shape.patch[-1]] for image in images])
        patches = self._tower.patch_embed.proj
        # Qwen's tower ends in its projectors, which are to run apart. Its convolution is slow, and only a product.
        changes = dict.fromkeys(self._projectors, lambda states: states)
        changes[self._tower.patch_embed] = lambda x: nn.functional.linear(x, patches.weight.flatten(1), patches.bias)
        with overridden(changes):
            # With the images' bounds on the host, no block waits for the device.
            bounds = nn.functional.pad(grids.prod(1).cumsum(0), (1, 0))
            result = self._tower(inputs, grids.to(self._device), cu_seqlens=bounds)
        levels = torch.stack([result.pooler_output, *result.get("deepstack_features", ())])
        return levels.reshape(len(levels), -1, shape.width * shape.merge**2)

    def _project(self, states: Tensor) -> Tensor:
        patches = states if self._shape.tiled else states.reshape(len(states), -1, self._shape.width)
        return torch.stack([project(level) for project, level in zip(self._projectors, patches, strict=False)])

    @torch.enable_grad()
    def _back_through_projector(self, states: Tensor, gradient: Tensor) -> None:
        self._project(states).backward(gradient)

    @torch.enable_grad()
    def _back_through_both(self, images: Sequence[ImageInput], pixels: Sequence[np.ndarray], gradient: Tensor) -> None:
        with checkpointed(self._blocks):
            self._project(self._encode(images, pixels)).backward(gradient)

    def _join(self, arrays: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(arrays), dim=1)

    def _copy(self, array: Tensor) -> Tensor:
        return array.clone(memory_format=torch.contiguous_format)

    def _to_bytes(self, array: Tensor) -> np.ndarray:
        return array.view(torch.uint8).cpu().numpy()

    def _from_bytes(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device).view(self._dtype)
