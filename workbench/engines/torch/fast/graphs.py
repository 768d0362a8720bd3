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
from workbench.engines.torch.fast.flash_attention import Call, FlashAttention, plan_calls
from workbench.engines.torch.fast.stack import Attention, PackTensors, Stack
from workbench.engines.torch.fast.trunk_attention import TrunkAttention, split_trunk

# Up to this many tokens times a layer's weights, a large card finishes a layer sooner than Python launches it.
_LAUNCH_BOUND = 2.5e11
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
        return all(own >= size for own, size in zip(self, other, strict=True)) and self.trunk == other.trunk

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

        def forward() -> tuple[Tensor, Callable[[Tensor], None]]:
            call = Call(slice(None), key_nodes, query_bounds.int(), key_bounds.int(), shape.longest, shape.longest)
            attention: Attention = TrunkAttention(shape.trunk, call) if shape.trunk else FlashAttention([call])
            return stack.forward(PackTensors(pack, tokens, positions, nodes, targets, attention), plan, 0)

        self.forward, (self.logprobs, backward) = recorder.record(forward)
        self.backward, _ = recorder.record(lambda: backward(self.weights))


class Graphs:
    def __init__(self, stack: Stack, device: Device, trunks: bool) -> None:
        self._stack, self._device, self._trunks, self._recorder = stack, device, trunks, Recorder()
        self._seen: Counter[tuple[int, int]] = Counter()
        self._recordings: dict[_Shape, _Recording] = {}

    def forward(self, pack: Pack, plan: Plan) -> tuple[Tensor, Callable[[Tensor], None]] | None:
        """As `Stack.forward`, or None where this pack is better run directly."""
        layer, tokens = plan.architecture.layers[0], _round_up(len(pack.tokens))
        most = int(_LAUNCH_BOUND / sum(rows * columns for rows, columns in (layer.attention | layer.mlp).values()))
        # The graphs' memory is held apart from that of the packs that run directly.
        if tokens > most or 3 * plan.peak(tokens) - 2 * plan.peak(0) > plan.limit:
            return None
        trunk, rest = (self._trunks and split_trunk(pack)) or (0, pack)
        call, *more = plan_calls(rest)
        count, ancestors = len(pack.target_nodes), int(call.key_bounds[-1]) - len(rest.tokens)
        needed = _Shape(tokens, count, len(pack.parents), ancestors, call.most_keys, trunk)
        shape = None if more else self._choose(needed, most // 20)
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


def _padded(pack: Pack, call: Call, shape: _Shape) -> np.ndarray:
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
