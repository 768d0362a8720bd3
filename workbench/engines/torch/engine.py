"""The engine protocol on PyTorch."""

import functools
import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.config.engine import EngineConfig
from workbench.data.packing import Pack, PackedImages
from workbench.engines import check
from workbench.engines.adapter import Adapter
from workbench.engines.base import BaseEngine, Slot
from workbench.engines.generation import Decoder
from workbench.engines.heap import returning_freed_memory
from workbench.engines.image_features import Features
from workbench.engines.protocol import Arrays, Scores, Weights
from workbench.engines.torch import plain
from workbench.engines.torch.device import Device, guard_memory
from workbench.engines.torch.fast.flash_attention import FlashAttention, plan_calls
from workbench.engines.torch.fast.graphs import Graphs
from workbench.engines.torch.fast.stack import Attention, PackTensors, Stack
from workbench.engines.torch.fast.tiled_attention import TiledAttention
from workbench.engines.torch.fast.trunk_attention import TrunkAttention, split_trunk
from workbench.engines.torch.generation import FastDecoder, copy_tokens
from workbench.engines.torch.images import EncodedImages, TorchFeatures
from workbench.engines.torch.library_generation import LibraryDecoder, example_cache
from workbench.engines.torch.model import loading
from workbench.engines.torch.model.lora import Adapters
from workbench.engines.torch.model.quantized import QuantizedLinear
from workbench.engines.torch.optimizer import Parameters
from workbench.models.architecture import Shapes
from workbench.models.rope import long_rope_threshold
from workbench.models.vision import VisionShape, is_trained


class TorchEngine(BaseEngine):
    _parameters: Parameters

    def __init__(self, config: EngineConfig, folder: Path, model_config: dict[str, Any]) -> None:
        super().__init__(config, folder, model_config)
        self._device = Device(config)
        self.device, self.worker, self.workers = self._device.place.type, self._device.worker, self._device.workers
        self._dtype = getattr(torch, config.dtype)
        with guard_memory(), returning_freed_memory():
            self.model = loading.load_model(config, folder, self.architecture, self._device.place)
        self._linear_layers = loading.linear_layers(self.model, bool(self.architecture.vision))
        self._adapters: Adapters | None = None
        self._full = False
        self._flash = (
            self.device == "cuda" and config.dtype == "bfloat16" and torch.cuda.get_device_capability()[0] >= 8
        )

    def linear_layers(self) -> Shapes:
        return {name: loading.matrix_shape(layer) for name, layer in self._linear_layers.items()}

    def base_weights(self) -> Iterator[tuple[str, np.ndarray]]:
        for name, layer in self.model.named_modules():
            if isinstance(layer, QuantizedLinear):
                yield f"{name}.weight", layer.dequantize().float().cpu().numpy()

    def attach(self, adapter: Adapter | None) -> None:
        with guard_memory():
            if adapter is None:
                self._full = True
                trained = {name: one for name, one in self.model.named_parameters() if is_trained(name, self.config)}
                self._parameters = Parameters(trained, self._dtype, self._device.place)
            else:
                self._adapters = Adapters(adapter, self._linear_layers, self._dtype, self._device.place)
                self._parameters = self._adapters.parameters

    def prepare(self, longest: int, trains: bool = False) -> None:
        self._start_weights = self._parameters.snapshot() if self.start else None
        super().prepare(longest, trains)

    def sum_over_workers(self, values: np.ndarray) -> np.ndarray:
        total = torch.tensor(values)
        self._device.sum_over_workers(total)
        return total.numpy()

    def peak_memory(self) -> int:
        return self._device.peak_memory() or super().peak_memory()

    @functools.cached_property
    def _stack(self) -> Stack:
        return Stack(self.model, self.architecture, self._adapters, self._full)

    @functools.cached_property
    def _replayable(self) -> bool:
        """Whether the layers launch the same kernels whatever the tokens."""
        layers = self._stack.layers
        return self.device == "cuda" and self.config.compile and all(layer.replayable for layer in layers)

    @functools.cached_property
    def _graphs(self) -> Graphs | None:
        fused = all(projection.fused for layer in self._stack.layers for projection in layer.projections)
        latent = self.architecture.family.latent_attention
        suits = self._flash and self._replayable and fused and not latent
        return Graphs(self._stack, self._device, self._cudnn) if suits else None

    @functools.cached_property
    def _cudnn(self) -> bool:
        suits = all(layer.kind == "full" and layer.head_size in (64, 128) for layer in self._stack.layers)
        return suits and self.config.compile and torch.cuda.get_device_capability()[0] == 9

    def _new_features(self, shape: VisionShape) -> Features:
        return TorchFeatures(self.model, self.config, shape, self.folder)

    @torch.no_grad()
    def _see(self, packed_images: PackedImages | None, reference: bool = False) -> EncodedImages | None:
        return (
            EncodedImages.send(packed_images, self._features.of(packed_images.images, reference), self._device.send)
            if packed_images
            else None
        )

    def _batch(self, pack: Pack, seen: EncodedImages | None = None) -> PackTensors:
        arrays = pack.tokens, pack.positions, pack.target_nodes, pack.target_tokens
        joined = self._device.send(np.concatenate(arrays, dtype=np.int64))
        tokens, positions, nodes, targets = joined.split([len(array) for array in arrays])
        return PackTensors(pack, tokens, positions, nodes, targets, self._attention(pack, positions), seen)

    def _attention(self, pack: Pack, positions: Tensor) -> Attention:
        if not self._flash:
            return TiledAttention(pack, positions, self.plan.block_size)
        trunk = split_trunk(pack) if self._cudnn else None
        if trunk and len(calls := plan_calls(trunk[1])) == 1:
            return TrunkAttention(trunk[0], calls[0].on_device(self._device.send))
        return FlashAttention([call.on_device(self._device.send) for call in plan_calls(pack)])

    @torch.no_grad()
    def _score(self, pack: Pack, fast: bool, reference: bool) -> Scores:
        with self._as_reference() if reference else nullcontext():
            batch = self._batch(pack, self._see(pack.packed_images, reference))
            scores = self._stack.score(batch, self.plan) if fast else plain.score(self.model, batch)
        return Scores(*(tensor.cpu().numpy() for tensor in scores))

    def _backward(self, pack: Pack, fast: bool, weights: Weights, seed: int) -> Callable[[], np.ndarray]:
        if seen := self._see(pack.packed_images):
            seen.features.requires_grad_(self._features.trained)
        # Each stage is a backward pass of its own, which would otherwise wait for autograd's thread.
        with self._parameters.gathering(), torch.autograd.set_multithreading_enabled(False):
            with self._training():
                logprobs, backward = (self._forward if fast else self._forward_plainly)(pack, seed, seen)
                chosen = weights(logprobs.cpu().numpy()) if callable(weights) else weights
                backward(self._device.send(np.asarray(chosen, np.float32)))
            if pack.packed_images and seen and seen.features.grad is not None:
                self._features.backward(pack.packed_images.images, seen.features.grad)
        self._device.bound_cache()
        return lambda: logprobs.cpu().numpy()

    def _forward(self, pack: Pack, seed: int, seen: EncodedImages | None) -> tuple[Tensor, Callable[[Tensor], None]]:
        replayed = self._graphs.forward(pack, self.plan) if self._graphs and not (seen or self._checking) else None
        return replayed or self._stack.forward(self._batch(pack, seen), self.plan, seed)

    def _forward_plainly(
        self, pack: Pack, seed: int, seen: EncodedImages | None
    ) -> tuple[Tensor, Callable[[Tensor], None]]:
        batch = self._batch(pack, seen)
        if self.config.dropout:
            torch.manual_seed(seed)
        with torch.enable_grad(), plain.recomputing(self.model, self.plan.recomputed(len(pack.tokens))):
            logprobs, _ = plain.score(self.model, batch)
        return logprobs.detach(), lambda weights: logprobs.backward(-weights)

    def _update(self, lr: float) -> float:
        self._device.sum_over_workers(self._parameters.all_gradients())
        return self._parameters.update(self.steps, lr, self.config.weight_decay, self.config.max_grad_norm).item()

    def _new_decoder(self, reference: bool) -> Decoder:
        weights = self._as_reference if reference else nullcontext
        images = functools.partial(self._see, reference=reference)
        recurrent = any(layer.recurrent for layer in self.architecture.layers)
        tuned = self.config.packing != "off" and self.architecture.path == "tuned"
        if not tuned or recurrent or long_rope_threshold(self.model_config):
            return LibraryDecoder(self.model, self._example_cache, weights, images)
        return FastDecoder(self._stack, self._replayable, weights, images)

    @functools.cached_property
    def _example_cache(self) -> Any:
        return example_cache(self.model)

    _copy_tokens = staticmethod(copy_tokens)

    @contextmanager
    def _as_reference(self) -> Iterator[None]:
        if self._start_weights is not None:
            with self._parameters.replaced_by(self._start_weights):
                yield
        else:
            with self._switched("enabled", False):
                yield

    def _training(self) -> AbstractContextManager[None]:
        return nullcontext() if self._checking else self._switched("training", True)

    @contextmanager
    def _switched(self, name: str, value: bool) -> Iterator[None]:
        if self._adapters:
            setattr(self._adapters, name, value)
        try:
            yield
        finally:
            if self._adapters:
                setattr(self._adapters, name, not value)

    def _read(self, slot: Slot) -> Arrays:
        return self._parameters.read(slot)

    def _take_gradient_sample(self) -> list[np.ndarray]:
        gradients = self._parameters.views("gradients").values()
        sample = [gradient.flatten()[:: check.sample_stride(gradient.numel())] for gradient in gradients]
        copied = torch.cat(sample).cpu().split([len(entries) for entries in sample])
        self._parameters.clear_gradients()
        return [entries.numpy() for entries in copied]

    def _write(self, slot: Slot, arrays: Arrays) -> None:
        self._parameters.write(slot, arrays)

    def _save_model(self, folder: Path) -> None:
        loading.save_model(self.model, self._parameters.views("weights"), self.model_config, folder)

    def _release(self) -> None:
        self._graphs = None
        gc.collect()  # the failed pass's tensors may still hang on its traceback
        self._device.release()
        self._parameters.clear_gradients()

    def _guard(self) -> AbstractContextManager[None]:
        return guard_memory()
