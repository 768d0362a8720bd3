"""How much memory a run needs, and how to cut its work so that it fits. From the model's config alone."""

import bisect
import dataclasses
import functools
import typing
from dataclasses import dataclass
from typing import Literal

from workbench.config.engine import EngineConfig
from workbench.engines.adapter import choose_layers
from workbench.machine import GIB, MIB, choose_dtype, choose_engine, host_memory, this_machine
from workbench.models import model_config
from workbench.models.architecture import Architecture, LayerShape

Recomputed = Literal["none", "attention", "mlp", "all"]
_LEAST_CHUNK = 256
_PLANNED_SHARE = 0.95  # of the limit, since the estimate may be a little low


@dataclass(frozen=True)
class _Habits:
    """How an engine's use of memory differs from the arithmetic. Measured with `benchmarks.fit`."""

    libraries: int  # bytes of the process itself on a CPU, and of workspaces on a GPU
    kept: float  # factor on what a layer keeps for its backward pass
    working: float  # factor on what one layer needs for the whole pack while it runs
    chunked: float  # and on what it needs for a chunk; on a GPU, MLX may have two under way
    logits: float  # bytes for each logit of a loss chunk, in float32; in bf16 a rounded copy comes on top
    saving: int  # further bytes for each trained weight while it is saved; MLX has freed its gradient by then
    quantizer: int = 0  # further bytes of the process, with quantized weights


# By engine, and whether it runs on a CPU. Metal and MPS are taken to be like CUDA.
_HABITS = {
    ("torch", False): _Habits(64 * MIB, kept=1.1, working=1.0, chunked=1.0, logits=4, saving=14),
    ("torch", True): _Habits(450 * MIB, kept=1.1, working=1.0, chunked=1.0, logits=4, saving=14, quantizer=200 * MIB),
    ("mlx", False): _Habits(256 * MIB, kept=1.05, working=1.0, chunked=3.0, logits=2, saving=8),
    ("mlx", True): _Habits(450 * MIB, kept=1.6, working=1.6, chunked=1.6, logits=12, saving=8),
}


@dataclass(frozen=True)
class Plan:
    """How the work is cut. No choice here changes the result."""

    config: EngineConfig
    architecture: Architecture
    longest: int
    limit: int  # bytes
    recompute: str
    pack_tokens: int
    block_size: int
    chunk_size: int
    loss_chunk: int

    @property
    def room(self) -> float:
        return self.limit * _PLANNED_SHARE

    def recomputed(self, tokens: int) -> tuple[Recomputed, ...]:
        """What each layer computes again, for a pack of this size. `auto` recomputes as few layers as will fit."""
        layers = self.architecture.layers
        if self.recompute != "auto":
            return tuple(_recomputed(self.recompute, index, layer) for index, layer in enumerate(layers))

        def first(count: int) -> tuple[Recomputed, ...]:
            return tuple("all" if index < count else "none" for index in range(len(layers)))

        def fits(count: int) -> bool:
            return self._bytes(tokens, first(count)) <= self.room

        return first(0 if fits(0) else bisect.bisect_left(range(len(layers)), True, key=fits))

    def peak(self, tokens: int) -> int:
        """Bytes, for a pack of this size."""
        return self._bytes(tokens, self.recomputed(tokens))

    def leaner(self) -> "tuple[Plan, str] | None":
        """The next plan to try after running out of memory, and what it changes."""
        if self.pack_tokens > self.longest:
            tokens = max(self.longest, self.pack_tokens // 2)
            return dataclasses.replace(self, pack_tokens=tokens), f"packs of at most {tokens} tokens"
        if self.recompute != "all":
            return dataclasses.replace(self, recompute="all"), "recomputing every layer"
        if max(self.chunk_size, self.block_size, 4 * self.loss_chunk) > _LEAST_CHUNK:
            size = max(_LEAST_CHUNK, self.chunk_size // 4)
            block, loss = min(size, self.block_size), min(size // 4, self.loss_chunk)
            smaller = dataclasses.replace(self, chunk_size=size, block_size=block, loss_chunk=loss)
            return smaller, f"chunks of {size} tokens"
        return None

    @functools.cached_property
    def trainable_parameters(self) -> int:
        vision = self.architecture.vision
        return self._trained_in_language() + (vision.trained_parameters(self.config) if vision else 0)

    def _trained_in_language(self) -> int:
        if self.config.method == "full":
            return sum(self._parameters())
        shapes = {
            f"layers.{index}.{name}": shape
            for index, layer in enumerate(self.architecture.layers)
            for name, shape in (layer.attention | layer.mlp).items()
        }
        # Other families' layers have names that only the loaded model knows.
        config = self.config if self.architecture.has_fast_path else self.config.replace(targets=())
        magnitude = self.config.method == "dora"
        chosen = choose_layers(shapes, config).values()
        return sum(self.config.rank * (outputs + inputs) + magnitude * outputs for outputs, inputs in chosen)

    def _parameters(self) -> tuple[int, int, int]:
        """In embeddings, linear layers and stacked experts."""
        shape = self.architecture
        linear = sum(rows * columns for layer in shape.layers for rows, columns in _linear_shapes(layer))
        return shape.vocabulary * shape.hidden * (2 - shape.tied), linear, sum(layer.experts for layer in shape.layers)

    @property
    def _habits(self) -> _Habits:
        return _HABITS[self.config.engine, this_machine().on_cpu(self.config.engine)]

    @functools.cached_property
    def _fixed_bytes(self) -> float:
        config, size = self.config, _number_size(self.config)
        embeddings, linear, experts = self._parameters()
        bits = self.architecture.bits or config.bits
        quantized = (bits + 0.5) / 8 if bits else size
        expert = quantized if config.engine == "mlx" or self.architecture.torch_quantizes_experts else size
        weights = embeddings * size + linear * quantized + experts * expert
        # Masters, gradients and two moments in float32. In bf16 the weights have a copy, and on PyTorch the gradients.
        copies = 0 if size == 4 else 2 if config.engine == "mlx" else 4
        trained = self.trainable_parameters * (16 + copies)
        seeing = self.architecture.vision.held_bytes(config, self.limit) if self.architecture.vision else 0
        process = self._habits.libraries + (self._habits.quantizer if bits else 0)
        return process + trained + seeing + (0 if config.method == "full" else weights)

    def _bytes(self, tokens: int, modes: tuple[Recomputed, ...]) -> int:
        config, shape, habits = self.config, self.architecture, self._habits
        size, hidden = _number_size(config), shape.hidden
        plain = config.packing == "off" or not shape.has_fast_path
        fused = config.method == "lora" and not config.dropout and not plain
        kept = layers = tower = 0.0
        if shape.vision:  # a pack's features, and their gradient
            kept = 2 * len(shape.vision.taps) * hidden
            tower = shape.vision.working_bytes(config, self.longest, this_machine().on_cpu(config.engine))
        last = config.layers if config.vision == "frozen" else None
        for layer, mode in list(zip(shape.layers, modes, strict=True))[-(last or len(modes)) :]:
            attention = (2 * hidden + layer.attention_width) * (1 if fused else 2)
            mlp = (2 * hidden + 2 * layer.mlp_width) * (1 if fused else 2.2)
            kept += {"none": attention + mlp, "attention": hidden + mlp, "mlp": attention + hidden, "all": hidden}[mode]
            chunk = tokens if plain else min(tokens, self.chunk_size)
            matrix = 2 * layer.mlp_width * hidden if shape.bits or config.bits else 0
            whole = tokens * (attention * (mode in ("attention", "all")) + 2 * hidden) * habits.working
            chunked = (chunk * mlp * (mode in ("mlp", "all")) + matrix) * habits.chunked
            backward = max(
                tokens * 3 * layer.attention_width * habits.working, chunk * 4 * layer.mlp_width * habits.chunked
            )
            # By a layer's turn in the backward pass, those above it have freed what they kept.
            layers = max(layers, (tokens * kept * habits.kept + whole + chunked + backward) * size)
        rows, logit = min(tokens, self.longest if plain else self.loss_chunk), habits.logits + (2 if size == 2 else 0)
        loss = rows * shape.vocabulary * (logit + 8 * plain) + 3 * tokens * hidden * size
        language = max(layers, tokens * kept * size * habits.kept + loss)
        # A checkpoint copies the weights and both moments to main memory, which only an NVIDIA card doesn't share.
        saving = 0 if this_machine().device == "cuda" else habits.saving * self.trainable_parameters
        return int(self._fixed_bytes + max(language, tower, saving))


@dataclass(frozen=True)
class Estimate:
    bytes: int
    limit: int
    trainable_parameters: int
    plan: Plan


def estimate(config: EngineConfig, longest: int, step_tokens: int | None = None) -> Estimate:
    """The peak memory of training on sequences up to `longest`, in steps that compute up to `step_tokens`."""
    engine = choose_engine(config.engine)
    config = config.replace(engine=engine, dtype=choose_dtype(config.dtype, engine))
    plan = make_plan(config, Architecture.from_config(model_config(config.model)), longest)
    tokens = max(longest, min(plan.pack_tokens, step_tokens or plan.pack_tokens))
    plain = config.packing == "off" or not plan.architecture.has_fast_path
    return Estimate(plan.peak(longest if plain else tokens), plan.limit, plan.trainable_parameters, plan)


def memory_limit(config: EngineConfig) -> int:
    machine = this_machine()
    memory = host_memory() if machine.on_cpu(config.engine) else machine.memory
    return int(config.memory_limit * GIB if config.memory_limit else memory * config.memory_fraction)


def make_plan(config: EngineConfig, architecture: Architecture, longest: int, sharing: int = 1) -> Plan:
    """The fastest plan that fits, or else the leanest. `config` names its engine and dtype, and `sharing`
    processes have the device between them."""
    on_cpu = this_machine().on_cpu(config.engine)
    limit = memory_limit(config) // sharing
    # Past these sizes nothing gets faster.
    chunk, enough = (2048, 4096) if on_cpu else (16384, 16384)
    while True:
        loss_chunk = config.loss_chunk or min(chunk // 4, 1024)
        sizes = config.block_size or min(chunk, 1024), config.chunk_size or chunk, loss_chunk
        plan = Plan(config, architecture, longest, limit, config.recompute, longest, *sizes)
        if chunk == _LEAST_CHUNK or plan.peak(max(longest, chunk)) <= plan.room:
            break
        chunk //= 2
    if config.pack_tokens:
        return dataclasses.replace(plan, pack_tokens=config.pack_tokens)
    # A prefix is computed again in every pack, so a few sequences in one pack are worth some recomputation.
    worth_sharing = 4 * longest if config.packing == "tree" else longest
    fastest = dataclasses.replace(plan, recompute="none" if config.recompute == "auto" else config.recompute)
    return dataclasses.replace(plan, pack_tokens=max(_most_tokens(fastest, enough), _most_tokens(plan, worth_sharing)))


def _most_tokens(plan: Plan, wanted: int) -> int:
    lengths = range(plan.longest, max(wanted, plan.longest) + 1)
    fitting = bisect.bisect_right(lengths, plan.room, key=plan.peak)
    return lengths[max(fitting - 1, 0)]


def _recomputed(choice: str, index: int, layer: LayerShape) -> Recomputed:
    by_layer = {
        "alternate": index % 2 == 0,
        "full-layers": layer.kind == "full",
        "sliding-layers": layer.kind == "sliding",
    }
    if choice in by_layer:
        return "all" if by_layer[choice] else "none"
    return typing.cast(Recomputed, choice)


def _linear_shapes(layer: LayerShape) -> list[tuple[int, int]]:
    return [*layer.attention.values(), *layer.mlp.values()]


def _number_size(config: EngineConfig) -> int:
    return 2 if config.dtype == "bfloat16" else 4
