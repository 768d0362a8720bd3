"""Images on MLX: their way through a tower and back, and into mlx-lm's language models."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from workbench.config.engine import EngineConfig
from workbench.data.examples import ImageInput
from workbench.data.packing import PackedImages
from workbench.engines.image_features import Features
from workbench.engines.mlx import device
from workbench.engines.mlx.device import Pacer
from workbench.engines.mlx.model.corrections import expect_length, wrapped
from workbench.engines.mlx.model.parameters import differentiate
from workbench.engines.mlx.model.towers import Tower
from workbench.engines.mlx.optimizer import Optimizer
from workbench.models.vision import VisionShape, part_of


class EncodedImages:
    """`PackedImages`, with the features."""

    def __init__(self, packed_images: PackedImages, features: mx.array) -> None:
        self.packed_images, self.features = packed_images, features

    def insert(self, x: mx.array, level: int, nodes: range) -> mx.array:
        """The input of the layer with this number, for these tokens and any padding after them."""
        rows = self.packed_images.rows[nodes.start : nodes.stop]
        if level >= len(self.features) or rows.max() < 0:
            return x
        padded = mx.array(np.pad(rows, (0, len(x) - len(rows)), constant_values=-1).astype(np.int32))
        features = self.features[level][mx.maximum(padded, 0)]  # (tokens, width)
        return mx.where(padded[:, None] < 0, x, x + features if level else features)

    def backward(self, grad_output: mx.array, level: int, nodes: range) -> tuple[mx.array, mx.array]:
        """The gradients of the `x` of `insert`, and of the features."""

        def insert(x: mx.array, features: mx.array) -> mx.array:
            return EncodedImages(self.packed_images, features).insert(x, level, nodes)

        return tuple(mx.vjp(insert, [mx.zeros_like(grad_output), self.features], [grad_output])[1])


def with_images(model: nn.Module, tokens: mx.array, encoded: EncodedImages, nodes: range, **options: Any) -> mx.array:
    """mlx-lm's forward pass over one row. It knows neither levels nor axes, so its layers are told of them."""
    axes = encoded.packed_images.axes
    expect_length(model, nodes.stop, None if axes is None else mx.array(axes[:, nodes.start : nodes.stop]))

    def inserting(level: int) -> Callable[..., mx.array]:
        return lambda call, x, *more, **named: call(encoded.insert(x.squeeze(0), level, nodes)[None], *more, **named)

    with ExitStack() as stack:
        for level, layer in enumerate(model.layers[: len(encoded.features)]):
            stack.enter_context(wrapped(layer, inserting(level)))
        return model(tokens, **options)


class MlxFeatures(Features):
    def __init__(
        self, tower: Tower, optimizer: Optimizer, config: EngineConfig, shape: VisionShape, folder: Path
    ) -> None:
        super().__init__(config, shape, folder, device.KIND)
        self._tower, self._optimizer, self._dtype, self._pace = tower, optimizer, getattr(mx, config.dtype), Pacer()
        self._weights = [weight for weight in optimizer.parameters.values() if part_of(weight.name) != "language"]

    def _encode(self, images: Sequence[ImageInput], pixels: Sequence[np.ndarray]) -> mx.array:
        states = []
        for image, image_pixels in zip(images, pixels, strict=True):
            outputs = self._outputs(image, mx.array(image_pixels).astype(self._dtype), self._shape.taps)
            states.append(self._tower.states([outputs[tap] for tap in self._shape.taps]))
        return self._join(states)

    def _project(self, states: mx.array) -> mx.array:
        return self._tower.project(states)

    def _back_through_projector(self, states: mx.array, gradient: mx.array) -> None:
        self._back(self._tower.project, [states], gradient)

    def _back_through_both(
        self, images: Sequence[ImageInput], pixels: Sequence[np.ndarray], gradient: mx.array
    ) -> None:
        ends = np.cumsum([image.count for image in images]).tolist()
        for image, image_pixels, end in zip(images, pixels, ends, strict=True):
            self._back_through_tower(
                image, mx.array(image_pixels).astype(self._dtype), gradient[:, end - image.count : end]
            )

    def _back_through_tower(self, image: ImageInput, pixels: mx.array, gradient: mx.array) -> None:
        """A block at a time, which bounds memory."""
        tower, taps = self._tower, self._shape.taps
        outputs = self._outputs(image, pixels, range(-1, self._shape.depth))
        grad_taps = self._back(
            lambda *tapped: tower.project(tower.states(tapped)), [outputs[tap] for tap in taps], gradient
        )
        grad_output = mx.zeros_like(grad_taps[0])
        for index, (block, step) in reversed(list(enumerate(tower.steps(image)))):
            grad_output = sum((grad for tap, grad in zip(taps, grad_taps, strict=True) if tap == index), grad_output)
            (grad_output,) = self._back(step, [outputs.pop(index - 1)], grad_output, block)
        self._back(lambda: tower.embed(image, pixels), [], grad_output)

    def _outputs(self, image: ImageInput, pixels: mx.array, wanted: Iterable[int]) -> dict[int, mx.array]:
        """Those of the wanted blocks. The embedding counts as -1."""
        x = self._tower.embed(image, pixels)
        outputs = {-1: x}
        for index, (_, step) in enumerate(self._tower.steps(image)):
            self._pace(x := step(x))
            if index in wanted:
                outputs[index] = x
        return outputs

    def _back(
        self, function: Callable[..., mx.array], inputs: list[mx.array], grad_output: mx.array, block: Any = None
    ) -> list[mx.array]:
        """Adds the gradients of the trained weights in the block, or of those in none. Returns the inputs'."""
        if block is None:
            trained = [weight for weight in self._weights if not _in_block(weight.name)]
        else:
            inside = {id(module) for module in block.modules()}
            trained = [weight for weight in self._weights if id(weight.module) in inside]
        if not (inputs or trained):
            return []
        _, grad_inputs, grad_weights = differentiate(
            lambda *arrays: [function(*arrays)], inputs, trained, [grad_output]
        )
        self._pace(grad_inputs if self._tower_trained else (), self._optimizer.add(trained, grad_weights))
        return grad_inputs

    def _join(self, arrays: Sequence[mx.array]) -> mx.array:
        return mx.concatenate(list(arrays), axis=1)

    def _copy(self, array: mx.array) -> mx.array:
        self._pace(copy := array * 1)
        return copy

    def _to_bytes(self, array: mx.array) -> np.ndarray:
        return np.array(array.view(mx.uint8), order="C")

    def _from_bytes(self, array: np.ndarray) -> mx.array:
        return mx.array(array).view(self._dtype)


def _in_block(name: str) -> bool:
    return ".blocks." in name or ".encoder." in name
