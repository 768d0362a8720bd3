"""The device, its memory, and the other ranks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as dist

from workbench.config.engine import EngineConfig
from workbench.engines.memory import memory_limit
from workbench.errors import Failure, OutOfMemory
from workbench.machine import this_machine


class Device:
    def __init__(self, config: EngineConfig) -> None:
        self._limit, self._mps_peak = memory_limit(config), 0
        if torch.cuda.is_available():
            self.place = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
            torch.cuda.set_device(self.place)
            total = torch.cuda.get_device_properties(self.place).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, self._limit / total) if config.memory_limit else 1.0)
        elif torch.backends.mps.is_available():
            self.place = torch.device("mps")
            # By default MPS may take 1.7 times what Metal grants, and the whole Mac then swaps.
            granted = torch.mps.recommended_max_memory()
            low = float(os.environ["PYTORCH_MPS_LOW_WATERMARK_RATIO"])
            torch.mps.set_per_process_memory_fraction(max(low, min(1.0, self._limit / granted)))
        elif this_machine().device == "cuda":
            raise Failure(
                f"This build of PyTorch can't use the {this_machine().name}. Install one for your driver's CUDA "
                "version, or set CUDA_VISIBLE_DEVICES to nothing to train on the CPU."
            )
        else:
            self.place = torch.device("cpu")
        self.worker, self.workers = self._join_workers()

    def send(self, array: np.ndarray) -> torch.Tensor:
        """Copy to the device without waiting for the work that is queued there."""
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        if self.place.type == "cuda":
            return tensor.pin_memory().to(self.place, non_blocking=True)
        return tensor.to(self.place)

    def sum_over_workers(self, tensor: torch.Tensor) -> None:
        if self.workers > 1:
            reachable = tensor.cpu() if tensor.is_mps else tensor
            dist.all_reduce(reachable)
            tensor.copy_(reachable)

    def peak_memory(self) -> int | None:
        """None on the CPU."""
        if self.place.type == "cuda":
            return torch.cuda.max_memory_allocated()
        self.bound_cache()
        return self._mps_peak if self.place.type == "mps" else None

    def bound_cache(self) -> None:
        """MPS keeps buffers for every shape that it has seen."""
        if self.place.type == "mps":
            held = torch.mps.driver_allocated_memory()
            self._mps_peak = max(self._mps_peak, held)
            if held > 0.8 * self._limit:
                torch.mps.empty_cache()

    def release(self) -> None:
        if self.place.type != "cpu":
            getattr(torch, self.place.type).empty_cache()

    def _join_workers(self) -> tuple[int, int]:
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return 0, 1
        if not dist.is_initialized():
            # NCCL needs a card for each rank.
            enough_cards = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            dist.init_process_group("cpu:gloo,cuda:nccl" if enough_cards else "gloo")
        return dist.get_rank(), dist.get_world_size()


@contextmanager
def guard_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        text = str(error)
        if isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text:
            raise OutOfMemory(f"Out of memory: {text.partition('. ')[0]}.") from None
        raise
