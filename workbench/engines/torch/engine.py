"""The engine protocol on PyTorch."""

import functools
import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.config.engine import EngineConfig
from workbench.data.packing import Pack, PackedImages
from workbench.data.pieces import Piece
from workbench.engines import check
from workbench.engines.adapter import Adapter
from workbench.engines.base import BaseEngine, Slot
from workbench.engines.generation import Decoder
from workbench.engines.heap import returning_freed_memory
from workbench.engines.image_features import Features
from workbench.engines.memory import Plan
from workbench.engines.protocol import Arrays, Scores, Traversal, Weights
from workbench.engines.torch import compat, plain
from workbench.engines.torch.device import Device, guard_memory
from workbench.engines.torch.fast import cuda_attention, kernels, tiled_attention
from workbench.engines.torch.fast.attention import Tiling
from workbench.engines.torch.fast.graphs import Graphs
from workbench.engines.torch.fast.layers import Layer
from workbench.engines.torch.fast.offload import in_main_memory
from workbench.engines.torch.fast.parts import take_apart
from workbench.engines.torch.fast.stack import Forward, PackTensors, Stack
from workbench.engines.torch.fast.traversal import Ancestors, Place
from workbench.engines.torch.generation import FastDecoder, copy_tokens
from workbench.engines.torch.images import EncodedImages, TorchFeatures
from workbench.engines.torch.library_generation import LibraryDecoder, probe_cache
from workbench.engines.torch.model import loading
from workbench.engines.torch.model.lora import Adapters
from workbench.engines.torch.model.quantized import QuantizedLinear, quantize_embeddings
from workbench.engines.torch.optimizer import Parameters
from workbench.models.architecture import Shapes
from workbench.models.rope import long_rope_threshold
from workbench.models.vision import VisionShape, is_trained
from workbench.progress import Progress


class TorchEngine(BaseEngine):
    _parameters: Parameters

    def __init__(self, config: EngineConfig, folder: Path, model_config: dict[str, Any]) -> None:
        super().__init__(config, folder, model_config)
        self._device = Device(config)
        self.device, self.worker, self.workers = self._device.place.type, self._device.worker, self._device.workers
        self._dtype = getattr(torch, config.dtype)
        with guard_memory(), returning_freed_memory():
            self.model = loading.load_model(config, folder, self.architecture, self._device.place)
            if config.quantize_embeddings and config.bits:
                quantize_embeddings(self.model, config.bits)
        self._linear_layers = loading.linear_layers(self.model, bool(self.architecture.vision))
        self._adapters: Adapters | None = None
        self._full = False
        generation = torch.cuda.get_device_capability()[0] if self.device == "cuda" else 0
        self._flash = config.dtype == "bfloat16" and generation >= 8
        self._cudnn = self._flash and config.compile and generation == 9  # where it is known to be the faster
        self._triton = self._flash and config.compile and kernels.has_triton()
        self._fla = False

    def linear_layers(self) -> Shapes:
        return {name: loading.matrix_shape(layer) for name, layer in self._linear_layers.items()}

    def base_weights(self) -> Iterator[tuple[str, np.ndarray]]:
        for name, layer in self.model.named_modules():
            is_tied_head = self.architecture.tied and layer is self.model.get_output_embeddings()
            if isinstance(layer, QuantizedLinear) and not is_tied_head:
                yield f"{name}.weight", layer.dequantize().float().cpu().numpy()

    def attach(self, adapter: Adapter | None) -> None:
        with guard_memory():
            if adapter is None:
                self._full = True
                trained = {
                    name: weight for name, weight in self.model.named_parameters() if is_trained(name, self.config)
                }
                self._parameters = Parameters(trained, self._dtype, self._device.place)
            else:
                self._forget_adapters()
                self._adapters = Adapters(adapter, self._linear_layers, self._dtype, self._device.place)
                self._parameters = self._adapters.parameters

    def _forget_adapters(self) -> None:
        """A resumed state may bring an adapter of another shape."""
        if self._adapters:
            self._adapters.remove()
            for built_on_them in ("_stack", "_graphs"):
                vars(self).pop(built_on_them, None)

    def prepare(self, longest: int, trains: bool = False) -> None:
        self._start_weights = self._parameters.snapshot() if self.start else None
        if self.device == "cuda" and any(layer.kind == "linear" for layer in self.architecture.layers):
            from workbench.engines.torch.fast import linear_attention  # which imports the model's own code

            if linear_attention.prepare_kernels():  # the check at load is their first use
                self._fla = True
                self.on_progress(Progress("Compiling the kernels for linear attention"))
        if not trains:  # there are no layer inputs to keep, and generation is faster with its embedding at hand
            self.config = self.config.replace(offload=False)
        super().prepare(longest, trains)
        if self.plan.offloads_embedding:
            weight = self.model.get_input_embeddings().weight
            weight.data = in_main_memory(weight.data)
            self._device.release()

    def sum_over_workers(self, values: np.ndarray) -> np.ndarray:
        total = torch.tensor(values)
        self._device.sum_over_workers(total)
        return total.numpy()

    def peak_memory(self) -> int:
        return self._device.peak_memory() or super().peak_memory()

    @functools.cached_property
    def _stack(self) -> Stack:
        long_rope = self.model.get_decoder().rotary_emb if long_rope_threshold(self.model_config) else None
        parts = take_apart(self.model, self.architecture, self._adapters, self._triton)
        return Stack(parts, self._adapters, self._full, long_rope)

    @functools.cached_property
    def _replayable(self) -> bool:
        """Whether the layers launch the same kernels whatever the tokens."""
        layers = self._stack.layers
        return self.device == "cuda" and self.config.compile and all(layer.replayable for layer in layers)

    @functools.cached_property
    def _graphs(self) -> Graphs | None:
        fused = all(projection.fused for layer in self._stack.layers for projection in layer.projections)
        layers = self._stack.layers
        if not (self._replayable and fused and all(map(self._takes_flash, layers))):
            return None
        if self.architecture.family.latent_attention:
            return None
        trunks = all(self._takes_cudnn(layer) and not layer.window for layer in layers)
        return Graphs(self._stack, self._device, trunks)

    def _takes_flash(self, layer: Layer) -> bool:
        return self._flash and layer.head_size in cuda_attention.FLASH_HEAD_SIZES and not layer.softcap

    def _takes_cudnn(self, layer: Layer) -> bool:
        return self._cudnn and layer.head_size in cuda_attention.CUDNN_HEAD_SIZES

    def _use_portable_kernels(self) -> bool:
        if not (self._flash or self._fla):
            return False
        if self._fla:
            compat.stop_using_fla()
        self._flash = self._cudnn = self._triton = self._fla = False
        vars(self).pop("_stack", None)
        self._graphs = None
        return True

    def _new_features(self, shape: VisionShape) -> Features:
        return TorchFeatures(self.model, self.config, shape, self.folder)

    @torch.no_grad()
    def _encode_images(self, packed: PackedImages | None, reference: bool = False) -> EncodedImages | None:
        if packed is None:
            return None
        return EncodedImages.send(packed, self._features.of(packed.images, reference), self._device.send)

    def _send(self, pack: Pack, images: EncodedImages | None, place: Place | None = None) -> PackTensors:
        arrays = pack.tokens, pack.positions, pack.target_nodes, pack.target_tokens
        joined = self._device.send(np.concatenate(arrays, dtype=np.int64))
        tokens, positions, nodes, targets = joined.split([len(array) for array in arrays])

        @functools.cache
        def of_kind(flash: bool, cudnn: bool, window: int | None, softcap: float | None) -> Tiling:
            portable = pack, positions, self.plan.block_size, window, softcap
            if not flash:
                return Tiling(tiled_attention.cut(*portable), torch.float32)
            tiles = cuda_attention.cut(pack, self._device.send, window, cudnn)
            return Tiling(tiles + tiled_attention.cut_ancestors(*portable) if window else tiles, self._dtype)

        def tiling(layer: Layer) -> Tiling:
            return of_kind(self._takes_flash(layer), self._takes_cudnn(layer), layer.window, layer.softcap)

        return PackTensors(pack, tokens, positions, nodes, targets, tiling, images, place)

    @torch.no_grad()
    def _score(self, pack: Pack, fast: bool, reference: bool) -> Scores:
        with self._as_reference() if reference else nullcontext():
            batch = self._send(pack, self._encode_images(pack.packed_images, reference))
            return _fetch(self._stack.score(batch, self.plan) if fast else plain.score(self.model, batch))

    def _backward(self, pack: Pack, fast: bool, weights: Weights, seed: int) -> Callable[[], np.ndarray]:
        def forward(images: EncodedImages | None) -> Forward:
            if not fast:
                return plain.forward(self.model, self._send(pack, images), self.plan, seed)
            replayed = (
                self._graphs.forward(pack, self.plan) if self._graphs and not (images or self._checking) else None
            )
            return replayed or self._stack.forward(self._send(pack, images), self.plan, seed)

        return self._add_gradient(pack, forward, weights)

    def _traverse(self, plan: Plan, length: int, reference: bool) -> Traversal:
        return _Traversal(self, plan, Ancestors(length), reference)

    def _add_gradient(
        self, pack: Pack, forward: Callable[[EncodedImages | None], Forward], weights: Weights
    ) -> Callable[[], np.ndarray]:
        if images := self._encode_images(pack.packed_images):
            images.features.requires_grad_(self._features.trained)
        # Each stage is a backward pass of its own, which would otherwise wait for autograd's thread.
        with self._parameters.gathering(), torch.autograd.set_multithreading_enabled(False):
            with self._training():
                logprobs, backward = forward(images)
                chosen = weights(logprobs.cpu().numpy()) if callable(weights) else weights
                backward(self._device.send(np.asarray(chosen, np.float32)))
            if pack.packed_images and images and images.features.grad is not None:
                self._features.backward(pack.packed_images.images, images.features.grad)
        self._device.bound_cache()
        return lambda: logprobs.cpu().numpy()

    def _update(self, lr: float) -> float:
        self._device.sum_over_workers(self._parameters.all_gradients())
        return self._parameters.update(self.steps, lr, self.config.weight_decay, self.config.max_grad_norm).item()

    def _new_decoder(self, reference: bool) -> Decoder:
        weights = self._as_reference if reference else nullcontext
        images = functools.partial(self._encode_images, reference=reference)
        recurrent = any(layer.recurrent for layer in self.architecture.layers)
        tuned = self.config.packing != "off" and self.architecture.path == "tuned"
        if not tuned or recurrent or long_rope_threshold(self.model_config):
            return LibraryDecoder(self.model, self._cache_probe, weights, images)
        return FastDecoder(self._stack, self._replayable, weights, images)

    @functools.cached_property
    def _cache_probe(self) -> Any:
        return probe_cache(self.model)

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


@dataclass(frozen=True)
class _Traversal:
    """The protocol's `Traversal`."""

    engine: TorchEngine
    plan: Plan
    ancestors: Ancestors
    reference: bool

    def forward(self, piece: Piece, seed: int | None) -> Callable[[], Scores]:
        engine = self.engine
        with engine._as_reference() if self.reference else nullcontext():
            batch = self._send(piece, engine._encode_images(piece.packed_images, self.reference), descending=True)
            with nullcontext() if seed is None else engine._training():
                scores = engine._stack.score(batch, self.plan, seed)
        engine._device.bound_cache()
        return functools.partial(_fetch, scores)

    def backward(self, piece: Piece, weights: Weights, seed: int) -> Callable[[], np.ndarray]:
        def forward(images: EncodedImages | None) -> Forward:
            return self.engine._stack.forward(self._send(piece, images, descending=False), self.plan, seed)

        return self.engine._add_gradient(piece, forward, weights)

    def _send(self, piece: Piece, images: EncodedImages | None, descending: bool) -> PackTensors:
        if not (piece.depth or len(piece.spine)):  # it is a tree of its own
            return self.engine._send(piece, images)
        place = Place(self.ancestors, self.engine._device.send(piece.spine), piece.tip, descending)
        return self.engine._send(piece, images, place)


def _fetch(scores: tuple[Tensor, Tensor]) -> Scores:
    return Scores(*(tensor.cpu().numpy() for tensor in scores))
