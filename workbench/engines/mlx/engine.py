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
from workbench.engines.memory import memory_limit
from workbench.engines.mlx import LACKS_BLAS, device, plain
from workbench.engines.mlx.device import compiles, is_out_of_memory, limit_memory
from workbench.engines.mlx.fast.stack import Pass, StagedModel
from workbench.engines.mlx.fast.tape import Tape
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
        device.watch_memory(None)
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
        lazy = {f"{name}.weight": unpacked(one) for name, one in self.model.named_modules() if "scales" in one}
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
        super().prepare(longest, trains)
        if trains:
            device.watch_memory(self._memory_ceiling())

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
            return self.plan.limit
        if device.KIND == "metal":
            return device.granted_memory() // self.ranks_on_device
        return None

    def _use(self, method: Method) -> None:
        self._method, self._optimizer = method, method.optimizer
        vars(self).pop("_staged", None)

    @functools.cached_property
    def _staged(self) -> StagedModel:
        return StagedModel(self.model, self.architecture, self._optimizer, self._tape, compiles(self.config))

    def _weights(self, reference: bool) -> AbstractContextManager[None]:
        return self._method.as_reference(self.start) if reference else nullcontext()

    def _new_features(self, shape: VisionShape) -> Features:
        return MlxFeatures(self.model.vision, self._optimizer, self.config, shape, self.folder)

    def _see(self, packed_images: PackedImages | None, reference: bool = False) -> EncodedImages | None:
        return (
            EncodedImages(packed_images, self._features.of(packed_images.images, reference)) if packed_images else None
        )

    def _score(self, pack: Pack, fast: bool, reference: bool) -> Scores:
        staged = self._staged if fast else None  # built from the tuned weights, which the reference may lack
        with self._weights(reference):
            seen = self._see(pack.packed_images, reference)
            return Pass(staged, pack, self.plan, seen).score() if staged else plain.score(self.model, pack, seen)

    def _backward(self, pack: Pack, fast: bool, weights: Weights, seed: int) -> Callable[[], np.ndarray]:
        seen = self._see(pack.packed_images)
        dropout_seed = seed if self.config.dropout and not self._checking else None
        images = seen.packed_images.images if seen and self._features.trained else ()
        if fast:
            logprobs, of_features = Pass(self._staged, pack, self.plan, seen).train(weights, dropout_seed, bool(images))
        else:
            assert not callable(weights)
            with self._tape.replaying(None if dropout_seed is None else mx.random.key(dropout_seed), []):
                # The check is not planned for, and mlx-lm's linear attention takes megabytes for each token and layer.
                plan = dataclasses.replace(self.plan, recompute="all") if self._checking else self.plan
                modes = plan.recomputed(len(pack.tokens))
                logprobs, of_features = plain.train(self.model, pack, seen, weights, self._optimizer, modes)
        if images:
            self._features.backward(images, of_features)
        return lambda: np.array(logprobs)

    def _update(self, lr: float) -> float:
        if self.workers > 1:
            gradients = self._optimizer.read("gradients")
            mx.eval(gradients)  # so that every worker's sums run in the same order
            self._optimizer.write("gradients", {name: mx.distributed.all_sum(one) for name, one in gradients.items()})
        norm = self._optimizer.update(lr, self.steps)
        self._method.refresh()
        return norm

    def _new_decoder(self, reference: bool) -> Decoder:
        weights = functools.partial(self._weights, reference)
        return LibraryDecoder(self.model, weights, functools.partial(self._see, reference=reference))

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
            yield
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise OutOfMemory(f"MLX ran out of memory ({error})") from None
            raise
