"""The vision towers and projectors of SmolVLM and Qwen, with transformers' names and layouts for their weights."""

import functools
from collections.abc import Callable, Sequence

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from workbench.data.examples import ImageInput
from workbench.models.vision import VisionShape

_ACTIVATIONS = {"gelu_pytorch_tanh": nn.gelu_approx, "gelu_new": nn.gelu_approx, "gelu": nn.gelu, "silu": nn.silu}
Step = Callable[[mx.array], mx.array]  # over (tiles, patches, width)


class SmolTower(nn.Module):
    def __init__(self, shape: VisionShape) -> None:
        super().__init__()
        self._shape, self._activation, width = shape, _ACTIVATIONS[shape.activation], shape.width
        layers = [
            _group(
                layer_norm1=_norm(width),
                self_attn=_group(**{f"{name}_proj": nn.Linear(width, width) for name in ("q", "k", "v", "out")}),
                layer_norm2=_norm(width),
                mlp=_group(fc1=nn.Linear(width, shape.mlp_width), fc2=nn.Linear(shape.mlp_width, width)),
            )
            for _ in range(shape.depth)
        ]
        embeddings = _group(patch_embedding=_Patches(shape), position_embedding=nn.Embedding(shape.grid**2, width))
        self.vision_model = _group(embeddings=embeddings, encoder=_group(layers=layers), post_layernorm=_norm(width))
        projection = nn.Linear(width * shape.merge**2, shape.hidden, bias=False)
        self.connector = _group(modality_projection=_group(proj=projection))

    def embed(self, image: ImageInput, pixels: mx.array) -> mx.array:
        embeddings, grid, patch = self.vision_model.embeddings, self._shape.grid, self._shape.patch[-1]
        patches = pixels[..., : grid * patch, : grid * patch].reshape(-1, 3, grid, patch, grid, patch)
        patches = patches.transpose(0, 2, 4, 1, 3, 5).reshape(len(pixels), grid**2, -1)
        return embeddings.patch_embedding(patches) + embeddings.position_embedding(mx.arange(grid**2))

    def steps(self, image: ImageInput) -> list[tuple[nn.Module, Step]]:
        return [(layer, functools.partial(self._step, layer)) for layer in self.vision_model.encoder.layers]

    def states(self, tapped: Sequence[mx.array]) -> mx.array:
        x, merge = self.vision_model.post_layernorm(tapped[0]), self._shape.merge
        cells = x.reshape(-1, merge, self._shape.grid // merge, merge * x.shape[-1]).swapaxes(1, 2)
        return cells.reshape(1, -1, merge**2 * x.shape[-1])

    def project(self, states: mx.array) -> mx.array:
        return self.connector.modality_projection.proj(states)

    def _step(self, layer: nn.Module, x: mx.array) -> mx.array:
        normed, attention = layer.layer_norm1(x), layer.self_attn
        heads = [mx.unflatten(attention[f"{name}_proj"](normed), -1, (self._shape.heads, -1)) for name in "qkv"]
        x = x + attention.out_proj(_attend(*heads))
        return x + layer.mlp.fc2(self._activation(layer.mlp.fc1(layer.layer_norm2(x))))


class QwenTower(nn.Module):
    def __init__(self, shape: VisionShape) -> None:
        super().__init__()
        self._shape, self._activation = shape, _ACTIVATIONS[shape.activation]
        width, wide = shape.width, shape.width * shape.merge**2

        def mlp(inputs: int, middle: int, outputs: int, **more: nn.Module) -> nn.Module:
            return _group(linear_fc1=nn.Linear(inputs, middle), linear_fc2=nn.Linear(middle, outputs), **more)

        blocks = [
            _group(
                norm1=_norm(width),
                attn=_group(qkv=nn.Linear(width, 3 * width), proj=nn.Linear(width, width)),
                norm2=_norm(width),
                mlp=mlp(width, shape.mlp_width, width),
            )
            for _ in range(shape.depth)
        ]
        self.visual = _group(
            patch_embed=_group(proj=_Patches(shape)),
            pos_embed=nn.Embedding(shape.grid**2, width),
            blocks=blocks,
            merger=mlp(wide, wide, shape.hidden, norm=_norm(width)),
            deepstack_merger_list=[mlp(wide, wide, shape.hidden, norm=_norm(wide)) for _ in shape.taps[1:]],
        )

    def embed(self, image: ImageInput, pixels: mx.array) -> mx.array:
        """The learnt positions are a square grid, stretched over the image."""
        places, grid = self._places(image), self._shape.grid
        exact = places * (grid - 1) / np.maximum(places.max(axis=1, keepdims=True), 1)
        corners = np.floor(exact) + np.indices((2, 2)).reshape(2, 4).T[..., None]  # (4, row or column, patches)
        shares = (1 - np.abs(corners - exact)).prod(axis=1, dtype=np.float32)
        rows, columns = np.minimum(corners, grid - 1).astype(np.int32).swapaxes(0, 1)
        positions = (self.visual.pos_embed(mx.array(rows * grid + columns)) * mx.array(shares)[..., None]).sum(0)
        return (self.visual.patch_embed.proj(pixels) + positions.astype(pixels.dtype))[None]

    def steps(self, image: ImageInput) -> list[tuple[nn.Module, Step]]:
        quarter = self._shape.width // self._shape.heads // 4
        angles = self._places(image).T[..., None] * 1e4 ** (-np.arange(quarter) / quarter)
        angles = angles.reshape(len(angles), 1, -1)  # (patches, 1, head size / 2)
        cos, sin = mx.array(np.cos(angles).astype(np.float32)), mx.array(np.sin(angles).astype(np.float32))
        return [(block, functools.partial(self._step, block, cos, sin)) for block in self.visual.blocks]

    def states(self, tapped: Sequence[mx.array]) -> mx.array:
        return mx.concatenate(list(tapped)).reshape(len(tapped), -1, self._shape.width * self._shape.merge**2)

    def project(self, states: mx.array) -> mx.array:
        levels = []
        for merger, x in zip([self.visual.merger, *self.visual.deepstack_merger_list], states, strict=True):
            normed = merger.norm(x.reshape(-1, merger.norm.dims)).reshape(x.shape)
            levels.append(merger.linear_fc2(nn.gelu(merger.linear_fc1(normed))))
        return mx.stack(levels)

    def _places(self, image: ImageInput) -> np.ndarray:
        """Each patch's row and column, cell by cell."""
        patch, merge = self._shape.patch[-1], self._shape.merge
        places = np.indices((image.height // patch, image.width // patch))
        return places.reshape(2, -1, merge, image.columns, merge).swapaxes(2, 3).reshape(2, -1)

    def _step(self, block: nn.Module, cos: mx.array, sin: mx.array, x: mx.array) -> mx.array:
        def rotated(heads: mx.array) -> mx.array:
            first, second = mx.split(heads, 2, axis=-1)
            return mx.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1).astype(x.dtype)

        joined = mx.unflatten(block.attn.qkv(block.norm1(x)), -1, (3 * self._shape.heads, -1))
        queries, keys, values = mx.split(joined, 3, axis=2)
        x = x + block.attn.proj(_attend(rotated(queries), rotated(keys), values))
        return x + block.mlp.linear_fc2(self._activation(block.mlp.linear_fc1(block.norm2(x))))


Tower = SmolTower | QwenTower


class _Patches(nn.Module):
    """A convolution whose windows don't overlap, which is one product."""

    def __init__(self, shape: VisionShape) -> None:
        super().__init__()
        self.weight, self.bias = mx.zeros((shape.width, *shape.patch)), mx.zeros(shape.width)

    def __call__(self, patches: mx.array) -> mx.array:
        return patches @ self.weight.flatten(1).T + self.bias


def _attend(*heads: mx.array) -> mx.array:
    """From queries, keys and values as (tiles, patches, heads, size)."""
    scale = heads[0].shape[-1] ** -0.5
    mixed = mx.fast.scaled_dot_product_attention(*(part.swapaxes(1, 2) for part in heads), scale=scale)
    return mixed.swapaxes(1, 2).flatten(2)


def _group(**children: nn.Module | list[nn.Module]) -> nn.Module:
    group = nn.Module()
    for name, child in children.items():
        group[name] = child
    return group


def _norm(width: int) -> nn.Module:
    return nn.LayerNorm(width, eps=1e-6)
