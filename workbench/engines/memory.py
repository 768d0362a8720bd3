"""How much memory a pass needs, and what it must recompute to fit. From the model's config alone."""

import bisect
import dataclasses
import functools
import importlib.util
import os
import typing
from dataclasses import dataclass
from typing import Literal

from workbench.config.engine import EngineConfig
from workbench.engines.adapter import choose_layers
from workbench.machine import GIB, MIB, host_memory, this_machine
from workbench.models.architecture import Architecture, LayerShape

# What a layer computes again in the backward pass (gradient checkpointing). "offload" is "all", with the layer's input
# waiting in main memory.
Recomputed = Literal["none", "attention", "mlp", "all", "offload"]
LEAST_CHUNK = 256
MOST_ANCESTORS_AT_ONCE = 8192  # in one call of an attention kernel on PyTorch
_PLANNED_SHARE = 0.95  # of the limit, since the estimate may be a little low
_OFFLOADED_SHARE = 0.4  # of main memory
# Up to this many tokens times a layer's weights, a large card finishes a layer sooner than Python launches it.
_LAUNCH_BOUND = 2.5e11


@dataclass(frozen=True)
class _Habits:
    """How an engine's use of memory differs from the arithmetic. Measured with `benchmarks.fit`."""

    libraries: int  # bytes of the process itself on a CPU, and of workspaces on a GPU
    kept: float  # factor on what a layer keeps for its backward pass
    working: float  # factor on what one layer needs for the whole pack while it runs
    chunked: float  # and on what it needs for a chunk
    logits: float  # bytes for each logit of a loss chunk, in float32; in bf16 a rounded copy comes on top
    saving: int  # further bytes for each trained weight while it is saved; MLX has freed its gradient by then
    quantizer: int = 0  # further bytes of the process, with quantized weights


# By engine, and whether it runs on a CPU. Metal and MPS are taken to be like CUDA.
_HABITS = {
    ("torch", False): _Habits(64 * MIB, kept=1.1, working=1.0, chunked=1.0, logits=4, saving=14),
    ("torch", True): _Habits(450 * MIB, kept=1.1, working=1.0, chunked=1.0, logits=4, saving=14, quantizer=200 * MIB),
    ("mlx", False): _Habits(256 * MIB, kept=1.05, working=1.0, chunked=1.6, logits=2, saving=8),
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
    pack_tokens: int  # the most in one pass
    block_size: int
    chunk_size: int
    loss_chunk: int
    ancestor_bytes: int = 0  # set aside for the keys, values and states of a depth-first traversal

    @property
    def library_bytes(self) -> int:
        """What the process takes before it holds any model."""
        return self._habits.libraries

    @property
    def room(self) -> float:
        return self.limit * _PLANNED_SHARE

    @property
    def plain(self) -> bool:
        """Whether each sequence goes through the library's own forward pass."""
        return self.config.packing == "off" or not self.architecture.has_fast_path

    @property
    def enough_tokens(self) -> int:
        """A larger pass is no faster for each token."""
        return max(self.longest, 4096 if self._on_cpu else 16384)

    @property
    def recurrent_block(self) -> int:
        """Tokens that a recurrent layer takes at once on PyTorch. fla-core's kernels keep little, and like many."""
        return self.chunk_size if self._on_cuda and _has_fla() else self.block_size

    @property
    def overlaps_chunks(self) -> bool:
        """Whether MLX starts on a chunk while the last one still holds its memory. Small chunks mean it is short."""
        return self.config.engine == "mlx" and not self._on_cpu and self.chunk_size >= 1024

    @functools.cached_property
    def least_efficient(self) -> int:
        """A pass over fewer tokens takes about as long: it waits for launches, or for the weights to be read."""
        if not self._on_cuda:
            return LEAST_CHUNK // 2
        layer = self.architecture.layers[0]
        return int(_LAUNCH_BOUND / (layer.experts + sum(rows * columns for rows, columns in _linear_shapes(layer))))

    @functools.cached_property
    def offloads_embedding(self) -> bool:
        """An embedding that is not also the head is read a row at a time, so where memory is short, it leaves."""
        if not self._may_offload or self.architecture.tied or self.config.method == "full":
            return False
        return not self.config.quantize_embeddings and self._is_short_of_memory

    def recomputed(self, tokens: int) -> tuple[Recomputed, ...]:
        """What each layer computes again, for a pass of this size. `auto` goes down the ladder until it fits."""
        layers = self.architecture.layers
        if self.recompute in ("attention", "mlp") and self._runs_layers_whole:
            return self._modes(self._leanness_of_all)
        if self.recompute not in ("auto", "all"):
            return tuple(_recomputed(self.recompute, index, layer) for index, layer in enumerate(layers))

        def fits(leanness: int) -> bool:
            return self._bytes(tokens, self._modes(leanness)) <= self.room

        choices = range(0 if self.recompute == "auto" else self._leanness_of_all, self._most_leanness(tokens))
        return self._modes(choices.start + (0 if fits(choices.start) else bisect.bisect_left(choices, True, key=fits)))

    def peak(self, tokens: int) -> int:
        """Bytes, for a pass of this size."""
        return self._bytes(tokens, self.recomputed(tokens))

    def least_peak(self, tokens: int) -> int:
        """The same, with as much recomputed as the settings allow."""
        if self.recompute not in ("auto", "all"):
            return self.peak(tokens)
        return self._bytes(tokens, self._modes(self._most_leanness(tokens)))

    def with_ancestors(self, depth: int, states: int) -> "Plan":
        """With room for `depth` tokens' keys and values, for so many recurrent states, and for their gradients."""
        if not depth:
            return self
        layers, size = self.architecture.layers, _number_size(self.config)
        stacks = 2 * depth * sum(layer.key_value_width for layer in layers) * size
        recurrent = (states + 2) * sum(layer.state_size for layer in layers) * 4
        # The running layer's kernel holds each key's and value's gradient once for each query head.
        at_once = min(depth, MOST_ANCESTORS_AT_ONCE) if self.config.engine == "torch" else depth
        fused = (layer for layer in layers if layer.key_value_width and not self._is_tiled(layer))
        widest = max((layer.attention_width for layer in fused), default=0)
        plan = dataclasses.replace(self, ancestor_bytes=stacks + recurrent + at_once * widest * size // 2)
        # Slow to work out, and the same for each of the many routes that are compared.
        vars(plan).update({name: getattr(self, name) for name in ("_fixed_bytes", "trainable_parameters")})
        return plan

    def leaner(self) -> "tuple[Plan, str] | None":
        """The next plan to try after running out of memory, and what it changes."""
        if self.pack_tokens > self.longest:
            tokens = max(self.longest, self.pack_tokens // 2)
            return dataclasses.replace(self, pack_tokens=tokens), f"passes of at most {tokens} tokens"
        if self.recompute != "all":
            return dataclasses.replace(self, recompute="all"), "recomputing every layer"
        if max(self.chunk_size, self.block_size, 4 * self.loss_chunk) > LEAST_CHUNK:
            size = max(LEAST_CHUNK, self.chunk_size // 4)
            block, loss = min(size, self.block_size), min(size // 4, self.loss_chunk)
            smaller = dataclasses.replace(self, chunk_size=size, block_size=block, loss_chunk=loss)
            return smaller, f"chunks of {size} tokens"
        if not self.plain and self.pack_tokens > LEAST_CHUNK:
            tokens = max(LEAST_CHUNK, self.pack_tokens // 4)
            return dataclasses.replace(self, pack_tokens=tokens), f"passes of at most {tokens} tokens"
        return None

    @property
    def _ladder(self) -> tuple[Recomputed, ...]:
        """From fastest to leanest. An MLP is most of what a layer keeps, and costs the same again however long the
        context is. Only of a tuned layer is it known how much that is."""
        return ("none", "mlp", "all", "offload") if self._is_tuned else ("none", "all", "offload")

    def _modes(self, leanness: int) -> tuple[Recomputed, ...]:
        """Each step of leanness takes one more layer down a rung of the ladder, the first layers first."""
        ladder, count = self._ladder, len(self.architecture.layers)
        rung, lowered = divmod(leanness, count)
        return tuple(ladder[rung + 1 if index < lowered else rung] for index in range(count))

    @property
    def _leanness_of_all(self) -> int:
        return self._ladder.index("all") * len(self.architecture.layers)

    def _most_leanness(self, tokens: int) -> int:
        if not self._may_offload:
            return self._leanness_of_all
        main_memory = _OFFLOADED_SHARE * host_memory() / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        layer_input = max(tokens, 1) * self.architecture.stream_width * _number_size(self.config)
        return self._leanness_of_all + min(len(self.architecture.layers), int(main_memory // layer_input))

    @property
    def _is_tuned(self) -> bool:
        return not self.plain and self.architecture.path == "tuned"

    @property
    def _runs_layers_whole(self) -> bool:
        """Whether the library's own layer runs in one call, so that no half of it can be recomputed alone."""
        return self.plain or (self.config.engine == "torch" and not self._is_tuned)

    @property
    def _chunks_at_once(self) -> int:
        return 2 if self.overlaps_chunks else 1

    @property
    def _on_cpu(self) -> bool:
        return this_machine().on_cpu(self.config.engine)

    @property
    def _on_cuda(self) -> bool:
        return this_machine().device == "cuda" and not self._on_cpu

    def _is_tiled(self, layer: LayerShape) -> bool:
        """Whether MLX on a GPU has no fused kernel for the layer's attention, and holds a tile's scores."""
        return (
            self.config.engine == "mlx"
            and not (self._on_cpu or self.plain or layer.recurrent)
            and layer.head_size > 128
        )

    @property
    def _may_offload(self) -> bool:
        """Only an NVIDIA card has a memory of its own."""
        return self.config.offload and self.config.engine == "torch" and self._on_cuda and not self.plain

    @property
    def _is_short_of_memory(self) -> bool:
        """From the run's sizes alone, so that every plan derived from this one gives the same answer."""
        layers, size = self.architecture.layers, _number_size(self.config)
        kept = sum(4 * self.architecture.hidden + layer.attention_width + 2 * layer.mlp_width for layer in layers)
        return self._resident_bytes + self.longest * kept * size > self.room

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
        config = self.config if self.architecture.path == "tuned" else self.config.replace(targets=())
        chosen = choose_layers(shapes, config, self.architecture.family).values()
        magnitudes = sum(outputs for outputs, _ in chosen) if self.config.method == "dora" else 0
        return magnitudes + sum(self.config.rank * (outputs + inputs) for outputs, inputs in chosen)

    def _parameters(self) -> tuple[int, int, int]:
        """In embeddings, linear layers and stacked experts."""
        shape = self.architecture
        linear = sum(rows * columns for layer in shape.layers for rows, columns in _linear_shapes(layer))
        return shape.family.embedding_parameters, linear, sum(layer.experts for layer in shape.layers)

    @property
    def _habits(self) -> _Habits:
        return _HABITS[self.config.engine, self._on_cpu]

    @functools.cached_property
    def _fixed_bytes(self) -> float:
        embedding = self.architecture.vocabulary * self.architecture.hidden * _number_size(self.config)
        return self._resident_bytes - (embedding if self.offloads_embedding else 0)

    @functools.cached_property
    def _resident_bytes(self) -> float:
        """The weights, what is trained with its optimizer, and the libraries."""
        config, size = self.config, _number_size(self.config)
        embeddings, linear, experts = self._parameters()
        bits = self.architecture.bits or config.bits
        quantized = (bits + 0.5) / 8 if bits else size
        expert = quantized if config.engine == "mlx" or self.architecture.torch_quantizes_experts else size
        weights = (
            embeddings * (quantized if config.quantize_embeddings else size) + linear * quantized + experts * expert
        )
        if self.architecture.bits and (config.engine == "mlx" or not experts):  # PyTorch unpacks mxfp4's experts
            weights = self.architecture.stored_bytes(size) or weights
        if config.engine == "torch":
            weights += self.architecture.idle_parameters * size
        # Masters, gradients and two moments in float32. In bf16 the weights have a copy, and on PyTorch the gradients.
        copies = 0 if size == 4 else 2 if config.engine == "mlx" else 4
        trained = self.trainable_parameters * (16 + copies)
        images = self.architecture.vision.held_bytes(config, self.limit) if self.architecture.vision else 0
        process = self._habits.libraries + (self._habits.quantizer if bits else 0)
        return process + trained + images + (0 if config.method == "full" else weights)

    def _bytes(self, tokens: int, modes: tuple[Recomputed, ...]) -> int:
        config, shape, habits = self.config, self.architecture, self._habits
        size = _number_size(config)
        kept = layers = tower = 0.0  # `kept` is numbers for each token; the others are bytes
        if shape.vision:  # a pack's features, and their gradient
            kept = 2 * len(shape.vision.taps) * shape.hidden
            tower = shape.vision.working_bytes(config, self.longest, self._on_cpu)
        if "offload" in modes:  # one input on its way to or from main memory
            kept += shape.hidden
        last = config.layers if config.vision == "frozen" else None
        numbers: dict[tuple[object, ...], tuple[float, float]] = {}  # most layers are alike
        for layer, mode in list(zip(shape.layers, modes, strict=True))[-(last or len(modes)) :]:
            if (key := (layer.kind, layer.attention_width, layer.mlp_width, mode)) not in numbers:
                numbers[key] = self._layer_numbers(layer, mode, tokens)
            more_kept, working = numbers[key]
            kept += more_kept
            # By a layer's turn in the backward pass, those above it have freed what they kept.
            layers = max(layers, (tokens * kept * habits.kept + working) * size)
        rows = min(tokens, self.longest if self.plain else self.loss_chunk * self._chunks_at_once)
        logit = habits.logits + (2 if size == 2 else 0) + (8 if self.plain else 0)
        loss = rows * shape.vocabulary * logit + 3 * tokens * shape.hidden * size
        language = max(layers, tokens * kept * size * habits.kept + loss)
        # A checkpoint copies the weights and both moments to main memory, which only an NVIDIA card doesn't share.
        saving = 0 if this_machine().device == "cuda" else habits.saving * self.trainable_parameters
        return int(self._fixed_bytes + max(self.ancestor_bytes + max(language, tower), saving))

    def _layer_numbers(self, layer: LayerShape, mode: Recomputed, tokens: int) -> tuple[float, float]:
        """What a layer keeps of each token for its backward pass, and what it needs in all while that runs."""
        config, hidden, habits = self.config, self.architecture.hidden, self._habits
        tuned = self._is_tuned
        fused = tuned and config.method == "lora" and not config.dropout
        width, in_block = layer.attention_width, 0
        if layer.recurrent and tuned and config.engine == "torch" and tokens > self.recurrent_block:
            width, in_block = 2 * hidden, 2 * self.recurrent_block * width  # it recomputes a block at a time
        elif layer.recurrent and tuned and config.engine == "mlx":  # which keeps only the projections and the output
            block = 64 if self._on_cpu else 512
            width, in_block = width // 5, 4 * min(tokens, block) * width * self._chunks_at_once
        elif self._is_tiled(layer):  # the scores, their gradient, and the softmax of each
            in_block = 6 * self.architecture.family.heads * min(tokens, self.block_size) * 2048 * self._chunks_at_once
        # Each half keeps its input as it came and normed, and its output if a norm follows.
        stream, modules = self.architecture.stream_width, self.architecture.family.modules
        around_attention = stream + hidden * (2 if modules.norm_after_attention else 1)
        around_mlp = stream + hidden * (2 if modules.norm_after_mlp else 1)
        attention = (around_attention + width) * (1 if fused else 2)
        mlp = (around_mlp + 2 * layer.mlp_width) * (1 if fused else 2.2)
        kept = {"none": attention + mlp, "attention": stream + mlp, "mlp": attention + stream, "all": stream}
        chunk = min(tokens, self.chunk_size) if tuned else tokens
        whole = tokens * (2 * stream + (0 if mode in ("none", "mlp") else attention)) * self._chunks_at_once
        chunked = 0 if mode in ("none", "attention") else chunk * mlp
        multiplies_packed = config.engine == "mlx" and this_machine().device == "apple"
        if (self.architecture.bits or config.bits) and not multiplies_packed:  # one matrix at a time is dequantized
            chunked += 2 * layer.mlp_width * hidden
        per_chunk = habits.chunked * self._chunks_at_once
        in_attention, in_mlp = (
            (tokens * 3 * width + in_block) * habits.working,
            chunk * 4 * layer.mlp_width * per_chunk,
        )
        return kept.get(mode, 0), whole * habits.working + chunked * per_chunk + max(in_attention, in_mlp)


def memory_limit(config: EngineConfig) -> int:
    """Bytes that a run may take of its device."""
    machine = this_machine()
    memory = host_memory() if machine.on_cpu(config.engine) else machine.memory
    return int(config.memory_limit * GIB if config.memory_limit else memory * config.memory_fraction)


def _recomputed(choice: str, index: int, layer: LayerShape) -> Recomputed:
    by_layer = {
        "alternate": index % 2 == 0,
        "full-layers": layer.kind == "full",
        "sliding-layers": layer.kind == "sliding",
    }
    if choice in by_layer:
        return "all" if by_layer[choice] else "none"
    return typing.cast(Recomputed, choice)


@functools.cache
def _has_fla() -> bool:
    return importlib.util.find_spec("fla") is not None


def _linear_shapes(layer: LayerShape) -> list[tuple[int, int]]:
    return [*layer.attention.values(), *layer.mlp.values()]


def _number_size(config: EngineConfig) -> int:
    return 2 if config.dtype == "bfloat16" else 4
