"""The engine protocol on MLX."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from workbench.config.engine import EngineConfig
from workbench.data.packing import Pack, PackedImages
from workbench.engines import check
from workbench.engines.adapter import Adapter
from workbench.engines.base import BaseEngine, Slot
from workbench.engines.generation import Decoder
from workbench.engines.image_features import Features
from workbench.engines.memory import Plan, memory_limit
from workbench.engines.mlx import LACKS_BLAS, device, plain
from workbench.engines.mlx.device import compiles, is_out_of_memory, limit_memory
from workbench.engines.mlx.fast.parts import take_apart
from workbench.engines.mlx.fast.tape import Tape
from workbench.engines.mlx.fast.traversal import StagedModel, Traversal
from workbench.engines.mlx.generation import LibraryDecoder, copy_tokens
from workbench.engines.mlx.images import EncodedImages, MlxFeatures
from workbench.engines.mlx.model.loading import load_model
from workbench.engines.mlx.model.lora import replace_linear_layers, unpacked
from workbench.engines.mlx.model.methods import Adaptation, FullTuning, Method
from workbench.engines.mlx.model.names import as_stored, to_transformers, transformers_name
from workbench.engines.protocol import Arrays, Scores, Weights
from workbench.errors import OutOfMemory
from workbench.models.architecture import Shapes
from workbench.models.vision import VisionShape
from workbench.progress import Progress

log = logging.getLogger(__name__)


class MlxEngine(BaseEngine):
    def __init__(self, config: EngineConfig, folder: Path, model_config: dict[str, Any]) -> None:
        super().__init__(config, folder, model_config)
        self.device = device.KIND
        if device.KIND == "cpu" and LACKS_BLAS:
            log.warning("MLX is very slow on this CPU without OpenBLAS. Install it (Debian: libopenblas0-pthread).")
        if "MLX_RANK" in os.environ:
            group = mx.distributed.init(strict=True)
            self.worker, self.workers = group.rank(), group.size()
        limit_memory(memory_limit(config))
        self._ceiling: int | None = None
        with self._guard():
            self.model = load_model(config, folder, self.architecture)
        self._tape = Tape()
        self._linear = replace_linear_layers(self.model, self._tape)
        self._use(Method([], config))

    def linear_layers(self) -> Shapes:
        return {
            transformers_name(name, self.architecture.family): unpacked(layer).shape
            for name, layer in self._linear.items()
        }

    def base_weights(self) -> Iterator[tuple[str, np.ndarray]]:
        lazy = {f"{name}.weight": unpacked(module) for name, module in self.model.named_modules() if "scales" in module}
        lazy = as_stored(to_transformers(lazy, self.architecture.family), self.architecture.family)
        for name in list(lazy):
            yield name, np.array(lazy.pop(name).astype(mx.float32))

    def attach(self, adapter: Adapter | None) -> None:
        with self._guard():
            if adapter is None:
                self._use(FullTuning(self.model, self.config, self.architecture, self.folder))
            else:
                self._use(Adaptation(self.model, self.config, self.architecture, adapter))

    def prepare(self, longest: int, trains: bool = False) -> None:
        if device.KIND == "cuda":  # where the check at load compiles each kernel that it meets
            self.on_progress(Progress("Compiling kernels, which takes minutes the first time"))
        super().prepare(longest, trains)
        if trains:
            self._ceiling = self._memory_ceiling()

    def sum_over_workers(self, values: np.ndarray) -> np.ndarray:
        if self.workers == 1:
            return values
        return np.array(mx.distributed.all_sum(mx.array(values.astype(np.float32)))).astype(values.dtype)

    def peak_memory(self) -> int:
        return super().peak_memory() if device.KIND == "cpu" else mx.get_peak_memory()

    def _memory_ceiling(self) -> int | None:
        """A limit that the user gave holds on any GPU. Otherwise a Mac may use all that it can without swapping, and
        CUDA raises by itself."""
        if device.KIND == "cpu":
            return None
        if self.config.memory_limit:
            return memory_limit(self.config) // self.ranks_on_device
        if device.KIND == "metal":
            return device.granted_memory() // self.ranks_on_device
        return None

    def _use(self, method: Method) -> None:
        self._method, self._optimizer = method, method.optimizer
        vars(self).pop("_staged", None)

    @functools.cached_property
    def _staged(self) -> StagedModel:
        parts = take_apart(self.model, self.architecture, self._tape)
        return StagedModel(parts, self._optimizer, self._tape, compiles(self.config))

    def _weights(self, reference: bool) -> AbstractContextManager[None]:
        return self._method.as_reference(self.start) if reference else nullcontext()

    def _new_features(self, shape: VisionShape) -> Features:
        return MlxFeatures(self.model.vision, self._optimizer, self.config, shape, self.folder)

    def _encode(self, packed_images: PackedImages | None, reference: bool = False) -> EncodedImages | None:
        if packed_images is None:
            return None
        return EncodedImages(packed_images, self._features.of(packed_images.images, reference))

    @property
    def _trained_features(self) -> Features | None:
        return self._features if self.config.vision != "frozen" else None

    @property
    def _has_dropout(self) -> bool:
        return bool(self.config.dropout) and not self._checking

    def _traverse(self, plan: Plan, length: int, reference: bool) -> Traversal:
        weights, encode = (
            functools.partial(self._weights, reference),
            functools.partial(self._encode, reference=reference),
        )
        return Traversal(self._staged, plan, weights, encode, self._trained_features, self._has_dropout)

    def _score(self, pack: Pack, fast: bool, reference: bool) -> Scores:
        if fast:
            return self._traverse(self.plan, 0, reference).forward(pack, None)()
        with self._weights(reference):
            return plain.score(self.model, pack, self._encode(pack.packed_images, reference))

    def _backward(self, pack: Pack, fast: bool, weights: Weights, seed: int) -> Callable[[], np.ndarray]:
        if fast:
            return self._traverse(self.plan, 0, reference=False).backward(pack, weights, seed)
        assert not callable(weights)
        # The check is not planned for, and mlx-lm's linear attention takes megabytes for each token and layer.
        plan = dataclasses.replace(self.plan, recompute="all") if self._checking else self.plan
        encoded, modes = self._encode(pack.packed_images), plan.recomputed(len(pack.tokens))
        with self._tape.replaying(mx.random.key(seed) if self._has_dropout else None, []):
            logprobs, grad_features = plain.train(self.model, pack, encoded, weights, self._optimizer, modes)
        if self._trained_features and pack.packed_images and pack.packed_images.images:
            self._trained_features.backward(pack.packed_images.images, grad_features)
        return lambda: np.array(logprobs)

    def _use_portable_kernels(self) -> bool:
        if "_staged" not in vars(self):  # the model could not be taken apart, whatever the kernels
            return False
        had_fused, self._staged.fused = self._staged.fused and device.KIND != "cpu", False
        return had_fused

    def _update(self, lr: float) -> float:
        if self.workers > 1:
            gradients = self._optimizer.read("gradients")
            mx.eval(gradients)  # so that every worker's sums run in the same order
            self._optimizer.write("gradients", {name: mx.distributed.all_sum(grad) for name, grad in gradients.items()})
        norm = self._optimizer.update(lr, self.steps)
        self._method.refresh()
        return norm

    def _new_decoder(self, reference: bool) -> Decoder:
        weights = functools.partial(self._weights, reference)
        return LibraryDecoder(self.model, weights, functools.partial(self._encode, reference=reference))

    _copy_tokens = staticmethod(copy_tokens)

    def _read(self, slot: Slot) -> Arrays:
        return {name: np.array(array, order="C") for name, array in self._method.read(slot).items()}

    def _take_gradient_sample(self) -> list[np.ndarray]:
        gradients = self._optimizer.read("gradients").values()
        sample = [gradient.flatten()[:: check.sample_stride(gradient.size)] for gradient in gradients]
        mx.eval(sample)
        self._optimizer.clear()
        return [np.array(entries) for entries in sample]

    def _write(self, slot: Slot, arrays: Arrays) -> None:
        self._method.write(slot, {name: mx.array(array) for name, array in arrays.items()})
        self._method.refresh()

    def _save_model(self, folder: Path) -> None:
        assert isinstance(self._method, FullTuning)
        self._method.save(folder, self.model_config)

    def _release(self) -> None:
        self._optimizer.clear()
        mx.clear_cache()
        mx.reset_peak_memory()  # or the next attempt's peak would hide below this one's

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            with device.watching_memory(self._ceiling):
                yield
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise OutOfMemory(f"MLX ran out of memory ({error})") from None
            raise
