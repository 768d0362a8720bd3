"""CUDA graphs for packs whose time goes into launching kernels rather than running them.

Recording takes about as long as one direct pass, so it pays from the second use. A pack is padded into the smallest
recording that holds it, and a length that keeps coming gets a recording of its own.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from workbench.data.packing import Pack
from workbench.engines.memory import Plan
from workbench.engines.torch.device import Device
from workbench.engines.torch.fast.attention import Tiling
from workbench.engines.torch.fast.cuda_attention import CudnnTile, FlashTile, inner_tiles
from workbench.engines.torch.fast.layers import Layer
from workbench.engines.torch.fast.stack import Forward, PackTensors, Stack

_LONG_SEGMENT = 8192  # from here on, cuDNN's attention saves more than a graph does
_KEEPS_COMING = 16
_MOST_GRAPHS = 32
T = TypeVar("T")


class Recorder:
    """Records graphs that share their memory, so only one may be in use at a time."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        with torch.cuda.stream(self._stream):
            torch.cuda.current_blas_handle()

    def record(self, work: Callable[[], T]) -> tuple[Any, T]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                result = work()
            finally:
                graph.capture_end()
        self._latest = graph  # the memory is reused only while some graph holds it
        return graph, result


class _Shape(NamedTuple):
    tokens: int
    targets: int
    segments: int
    ancestors: int  # keys that are gathered besides each segment's own
    longest: int  # keys of one segment. Flash attention launches blocks for that many in every segment
    trunk: int

    def holds(self, other: "_Shape") -> bool:
        return all(held >= size for held, size in zip(self, other, strict=True)) and self.trunk == other.trunk

    @property
    def queries(self) -> int:
        """Those of flash attention, which leaves the trunk to cuDNN."""
        return self.tokens - self.trunk

    @property
    def keys(self) -> int:
        return self.queries + self.ancestors

    @property
    def bounds(self) -> int:
        """With room for as many spare segments as all keys could fill."""
        return self.segments + 2 + self.keys // self.longest


class _Recording:
    def __init__(self, shape: _Shape, pack: Pack, stack: Stack, plan: Plan, recorder: Recorder) -> None:
        sizes = [shape.tokens] * 2 + [shape.targets] * 2 + [shape.keys] + [shape.bounds] * 2
        self.inputs = torch.zeros(sum(sizes), dtype=torch.int64, device="cuda")
        self.weights = torch.zeros(shape.targets, device="cuda")
        tokens, positions, nodes, targets, key_nodes, query_bounds, key_bounds = self.inputs.split(sizes)

        def forward() -> Forward:
            rest = slice(shape.trunk, shape.tokens), range(shape.trunk, shape.tokens)
            bounds = query_bounds.int(), key_bounds.int()
            trunk = [CudnnTile(slice(0, shape.tokens), range(shape.trunk))] if shape.trunk else []

            def tiling(layer: Layer) -> Tiling:
                reach = layer.window - 1 if layer.window else None
                flash = FlashTile(*rest, key_nodes, *bounds, shape.longest, shape.longest, reach=reach)
                return Tiling([*trunk, flash], torch.bfloat16)

            return stack.forward(PackTensors(pack, tokens, positions, nodes, targets, tiling), plan, 0)

        self.forward, (self.logprobs, backward) = recorder.record(forward)
        self.backward, _ = recorder.record(lambda: backward(self.weights))


class Graphs:
    def __init__(self, stack: Stack, device: Device, trunks: bool) -> None:
        self._stack, self._device, self._trunks, self._recorder = stack, device, trunks, Recorder()
        self._seen: Counter[tuple[int, int]] = Counter()
        self._recordings: dict[_Shape, _Recording] = {}

    def forward(self, pack: Pack, plan: Plan) -> Forward | None:
        """As `Stack.forward`, or None where this pack is better run directly."""
        tokens, most = _round_up(len(pack.tokens)), plan.least_efficient
        # The graphs' memory is held apart from that of the packs that run directly.
        if tokens > most or 3 * plan.peak(tokens) - 2 * plan.peak(0) > plan.limit:
            return None
        if self._trunks and np.diff(pack.bounds).max() >= _LONG_SEGMENT:
            return None
        has_trunk = self._trunks and len(pack.parents) > 1 and (pack.parents[1:] >= 0).all()
        *others, call = inner_tiles(pack, None, for_cudnn=[0] if has_trunk else [])
        if not isinstance(call, FlashTile) or any(isinstance(tile, FlashTile) for tile in others):
            return None
        trunk, count = call.queries.start, len(pack.target_nodes)
        ancestors = int(call.key_bounds[-1] - call.query_bounds[-1])
        shape = self._choose(_Shape(tokens, count, len(pack.parents), ancestors, call.most_keys, trunk), most // 20)
        if shape is None:
            return None
        if shape not in self._recordings:
            self._recordings[shape] = _Recording(shape, pack, self._stack, plan, self._recorder)
        recording = self._recordings[shape]
        recording.inputs.copy_(self._device.send(_padded(pack, call, shape)))
        recording.forward.replay()

        def backward(weights: Tensor) -> None:
            recording.weights.zero_()[:count] = weights
            recording.backward.replay()

        return recording.logprobs[:count].clone(), backward

    def _choose(self, needed: _Shape, cheap: int) -> _Shape | None:
        """A recorded shape or one to record. `cheap` tokens of padding cost far less than a direct pass."""
        warm = any(trunk == needed.trunk for trunk, _ in self._seen)  # the first pass builds the kernels
        self._seen[needed.trunk, needed.tokens] += 1
        best = min((shape for shape in self._recordings if shape.holds(needed)), default=None)
        if best and best.tokens > needed.tokens + 4 * cheap:
            best = None
        common = self._seen[needed.trunk, needed.tokens] >= _KEEPS_COMING
        if not warm or len(self._recordings) == _MOST_GRAPHS or (best and (best.tokens == needed.tokens or not common)):
            return best
        tokens = needed.tokens if common else _round_up(needed.tokens + min(needed.tokens // 4, cheap))
        targets = _round_up(min(needed.targets + min(needed.targets // 2, cheap), max(needed.targets, tokens)))
        longest = min(_round_up(2 * needed.longest), tokens - needed.trunk)
        return _Shape(tokens, targets, 2 * needed.segments, _round_up(2 * needed.ancestors), longest, needed.trunk)


def _round_up(size: int) -> int:
    """To one of sixteen sizes for each doubling, and a multiple of 128."""
    unit = max(128, 2 ** (size.bit_length() - 5))
    return -(-size // unit) * unit


def _padded(pack: Pack, call: FlashTile, shape: _Shape) -> np.ndarray:
    """Spare targets get weight 0. Spare tokens and keys fill further segments, from which no gradient flows."""
    key_nodes = np.arange(call.key_bounds[-1]) if call.key_nodes is None else call.key_nodes
    spare = shape.longest * np.arange(1, shape.bounds - len(call.key_bounds) + 1)

    def pad(array: np.ndarray, length: int) -> np.ndarray:
        return np.pad(array, (0, length - len(array)))

    def extend(bounds: np.ndarray, end: int) -> np.ndarray:
        return np.append(bounds, np.minimum(bounds[-1] + spare, end))

    parts = [
        *(pad(array, shape.tokens) for array in (pack.tokens, pack.positions)),
        *(pad(array, shape.targets) for array in (pack.target_nodes, pack.target_tokens)),
        np.resize(key_nodes, shape.keys),
        extend(call.query_bounds, shape.queries),
        extend(call.key_bounds, shape.keys),
    ]
    return np.concatenate(parts, dtype=np.int64)
