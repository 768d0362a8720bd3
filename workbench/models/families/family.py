"""What the engines, the estimates and the exports need to know about a family of models.

`Family` describes a model that is built like Llama. Each family's file overrides what it does differently.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from workbench.models import text_config
from workbench.models.stored import StoredTensors, is_language, layer_key, unnested

Config = dict[str, Any]
Shapes = dict[str, tuple[int, int]]  # a linear layer's name: its outputs and inputs
LayerKind = Literal["full", "sliding", "linear", "conv"]
# Tuned: packed, through our own layers. General: packed, through the library's layers. Plain: one example at a time.
TrainingPath = Literal["tuned", "general", "plain"]
# How transformers' files hold a mixture's experts. `engines/mlx/model/names.py` spells each of these.
ExpertLayout = Literal["numbered", "mixtral", "stacked", "granite", "interleaved"]

# What the libraries call the norm before the head.
FINAL_NORMS = ("norm", "embedding_norm", "ln_f", "final_layernorm", "final_layer_norm", "norm_f")
SMOLVLM_TYPES = ("idefics3", "smolvlm")
_KINDS: dict[str, LayerKind] = {
    "sliding_attention": "sliding",
    "linear_attention": "linear",
    "mamba": "linear",
    "hybrid": "linear",
    "conv": "conv",
}


@dataclass(frozen=True)
class Modules:
    """The names of a decoder layer's modules, which are the same on both engines once a model is loaded."""

    attention: str = "self_attn"
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    attention_out: str = "o_proj"
    query_key_norms: tuple[str, str] | None = None
    recurrent: str = "linear_attn"  # takes the place of `attention` in a recurrent layer
    mlp: str = "mlp"
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"
    norm_before_attention: str = "input_layernorm"
    norm_after_attention: str | None = None
    norm_before_mlp: str = "post_attention_layernorm"
    norm_after_mlp: str | None = None
    final_norm: str = "norm"  # of the model, not of a layer


@dataclass(frozen=True)
class Mixing:
    """The half of a layer in which tokens see each other: attention, or a recurrence."""

    shapes: Shapes
    width: int  # numbers for each token in queries, keys, values and the output
    key_heads: int = 0
    head_size: int = 0
    state_size: int = 0  # numbers that a recurrence carries from token to token


@dataclass(frozen=True)
class FeedForward:
    """The half of a layer that treats each token alone: an MLP, or a mixture of experts."""

    shapes: Shapes
    width: int  # hidden units that one token passes through
    experts: int = 0  # parameters in stacked experts


class Family:
    """One model's config, read as its family means it."""

    title: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]]  # of the language model's config
    defaults: ClassVar[Config] = {}  # what transformers assumes where a config is silent
    gguf_architecture: ClassVar[str | None] = None  # llama.cpp's name
    text_class: ClassVar[str | None] = None  # transformers' class of the language model alone

    modules = Modules()
    gated_queries = False  # `q_proj` gives a gate for attention's output beside each query
    latent_attention = False  # keys and values are expanded from a latent vector
    norms_add_one = False  # transformers' norms multiply by 1 + weight
    rotary_by_kind = False  # sliding and full layers have rotary positions of their own

    # Where checkpoints and mlx-lm depart from transformers' names and layout.
    renamed: Mapping[str, str] = {}  # their name of a module within a layer: transformers'
    mlx_split: Mapping[str, tuple[str, ...]] = {}  # a linear layer: the equal parts of its outputs in mlx-lm
    expert_layout: ExpertLayout = "numbered"
    linear_weights_transposed = False  # transformers holds (inputs, outputs)
    mlx_shifted_norms: tuple[str, ...] = ()  # endings of the weights to which mlx-lm adds one
    mlx_rounds_embedding_scale = False  # to bf16, in any dtype
    mlx_refuses_rotary_scaling = False
    mlx_ignores_window = True
    mlx_ignores_partial_rotary = False
    mlx_takes_one_offset = False  # for all rows of a batch
    mlx_rotary_corrected: tuple[LayerKind, ...] = ("full", "sliding")  # the layers that get our rotary module

    def __init__(self, config: Config, tensors: StoredTensors | None = None) -> None:
        self.config, self.tensors = config, tensors or {}
        self.text = self.defaults | text_config(config)
        self.model_type = str(self.text.get("model_type", ""))
        self.hidden = self.number("hidden_size", "n_embd", "d_model") or 1024
        self.heads = self.number("num_attention_heads", "n_head", "n_heads") or 8
        self.layer_count = self.number("num_hidden_layers", "n_layer", "n_layers", "num_layers") or 1

    def number(self, *keys: str) -> int:
        """The first of these that the config gives, or 0."""
        return next((self.text[key] for key in keys if isinstance(self.text.get(key), int)), 0)

    @property
    def path(self) -> TrainingPath:
        return "tuned"

    @property
    def has_gguf_layout(self) -> bool:
        """Whether GGUF is written here, and not by llama.cpp's converter."""
        return bool(self.gguf_architecture) and self.path == "tuned"

    # The shape of the layers.

    @property
    def tied(self) -> bool:
        """Whether the head is the embedding."""
        inner = self.text.get("tie_word_embeddings")
        if inner is False and any(name.endswith("lm_head.weight") for name in self.tensors):
            return False  # whatever the outer config says, whose default is to tie
        return bool(self.config.get("tie_word_embeddings", inner))

    @property
    def window(self) -> int | None:
        """How many tokens a sliding layer's token sees, itself included."""
        return self.text.get("sliding_window")

    @property
    def head_size(self) -> int:
        return self.number("head_dim") or self.hidden // self.heads

    @property
    def rotary_size(self) -> int:
        """The part of a head that rotary positions may apply to."""
        return self.head_size

    @property
    def activation(self) -> str:
        return str(self.text.get("hidden_activation") or self.text.get("hidden_act") or "silu")

    def kind(self, index: int) -> LayerKind:
        listed = self.text.get("layer_types")
        return _KINDS.get(listed[index], "full") if listed else "full"

    def has_rotary(self, index: int) -> bool:
        """Whether this attention layer rotates its queries and keys."""
        return True

    def mixing(self, index: int) -> Mixing:
        key_heads = self.number("num_key_value_heads") or self.heads
        return self.attention(key_heads, self.head_size)

    def attention(self, key_heads: int, head_size: int) -> Mixing:
        queries, keys = self.heads * head_size, key_heads * head_size
        projected = 2 * queries if self.gated_queries else queries
        outputs = (projected, keys, keys) if len(self.modules.qkv) == 3 else (projected + 2 * keys,)
        shapes = {name: (size, self.hidden) for name, size in zip(self.modules.qkv, outputs, strict=True)}
        shapes[self.modules.attention_out] = (self.hidden, queries)
        normed = queries + 2 * keys if self.modules.query_key_norms else 0
        return Mixing(shapes, 2 * projected + 2 * keys + normed, key_heads, head_size)

    def feed_forward(self, index: int) -> FeedForward:
        return self.mlp(self.number("intermediate_size", "ffn_dim") or 8 * self.hidden // 3)

    def mlp(self, width: int) -> FeedForward:
        gate_up = self.modules.gate_up
        shapes = dict.fromkeys(gate_up, (2 * width // len(gate_up), self.hidden))
        return FeedForward(shapes | {self.modules.down: (self.hidden, width)}, width)

    def mixture(self, experts: int, width: int, shared_width: int = 0) -> FeedForward:
        """Routed experts of this width, and beside them an MLP for every token."""
        active = self.number("num_experts_per_tok", "top_k_experts") * 2 * (width + self.hidden) + shared_width
        shapes = self.mlp(shared_width).shapes if shared_width else {}
        return FeedForward(shapes, active, experts * 3 * width * self.hidden)

    @property
    def embedding_parameters(self) -> int:
        """All that lie outside the layers."""
        matrices = 1 if self.tied else 2
        return matrices * self.number("vocab_size") * self.hidden

    @property
    def stream_width(self) -> int:
        """The most numbers that the fast path passes from layer to layer for each token."""
        return self.hidden

    # Multipliers and soft caps.

    @property
    def embedding_scale(self) -> float:
        """A factor on the embeddings that transformers applies inside its embedding module."""
        return 1.0

    @property
    def embedding_multiplier(self) -> float:
        """A factor on the embeddings that transformers applies after that module."""
        return 1.0

    @property
    def residual_multiplier(self) -> float:
        """On what each half of a layer adds to its input."""
        return 1.0

    @property
    def logit_multiplier(self) -> float:
        return 1.0

    @property
    def logit_softcap(self) -> float | None:
        """logits = cap · tanh(logits / cap)"""
        return self.text.get("final_logit_softcapping")

    @property
    def attention_softcap(self) -> float | None:
        """The same, on attention's scores."""
        return None

    @property
    def query_scaling(self) -> tuple[float, int] | None:
        """(beta, period): a query is multiplied by 1 + beta · log(1 + position // period)."""
        return None

    # Names.

    @property
    def nested(self) -> bool:
        """Whether transformers loads the language model as a part of a larger whole."""
        return "text_config" in self.config

    @property
    def prefix(self) -> str:
        """Of the language model's weights in transformers."""
        if self.config.get("model_type") in SMOLVLM_TYPES:
            return "model.text_model."
        return "model.language_model." if self.nested else "model."

    @property
    def layers_name(self) -> str:
        """Of the list of layers in transformers."""
        return f"{self.prefix}layers"

    @property
    def mlx_layers_name(self) -> str:
        """Of the list of layers in mlx-lm."""
        return "language_model.model.layers" if "text_config" in self.config else "model.layers"

    def transformers_spelling(self, name: str) -> str:
        """Of a module or a weight within a layer, from a checkpoint's spelling or mlx-lm's."""
        return _respelled(name, self.renamed)

    def mlx_spelling(self, name: str) -> str:
        return _respelled(name, {ours: theirs for theirs, ours in self.renamed.items()})

    def target(self, kind: str) -> str:
        """transformers' kind of linear layer for one that `--targets` gives, which may be mlx-lm's."""
        spellings = {part: whole for whole, parts in self.mlx_split.items() for part in parts} | dict(self.renamed)
        kinds = {theirs.rpartition(".")[2]: ours.rpartition(".")[2] for theirs, ours in spellings.items()}
        return kinds.get(kind, kind)

    def weight_key(self, name: str) -> str:
        """What all names of one weight or module have in common, in any checkpoint and either library."""
        if not is_language(name):
            return name.removeprefix("model.").replace("vision_tower.", "visual.")
        if key := layer_key(name):
            return f"{key[0]}.{self.transformers_spelling(key[1])}"
        return unnested(name).removeprefix("model.").removeprefix("transformer.")

    # Configs for other readers.

    @property
    def mlx_misreads_config(self) -> bool:
        """Whether mlx-lm needs `mlx_config`. It does for most configs that transformers 5 has saved."""
        return "rope_parameters" in self.text

    def mlx_config(self) -> Config:
        """The config with the keys added that mlx-lm reads. It means the same to transformers."""
        config = copy.deepcopy(self.config)
        text = text_config(config)
        text |= self.mlx_rotary_keys() | self.mlx_keys()
        if self.path == "tuned":
            config["tie_word_embeddings"] = text["tie_word_embeddings"] = self.tied
        if "text_config" in config and "vocab_size" in self.text:
            config["vocab_size"] = self.text["vocab_size"]  # mlx-lm's Gemma overrides the inner one with this
        return config

    def mlx_keys(self) -> Config:
        """What mlx-lm needs in the language model's config, and transformers spells otherwise or leaves out."""
        return {}

    def mlx_rotary_keys(self) -> Config:
        """transformers 5's `rope_parameters` in the older spelling. mlx-lm silently ignores the newer one."""
        given: Config = self.text.get("rope_parameters") or {}
        keys: Config = {}
        if "sliding_attention" in given:
            keys["rope_local_base_freq"] = given["sliding_attention"]["rope_theta"]
        rope = dict(self.text.get("rope_scaling") or given.get("full_attention") or given)
        for name in ("rope_theta", "partial_rotary_factor"):
            if value := rope.pop(name, None) or given.get(name):
                keys[name] = value
        kind = rope.get("rope_type") or rope.get("type") or "default"
        if kind != "default":
            keys["rope_scaling"] = rope | {"type": kind, "rope_type": kind}
        return keys

    def mlx_overrides(self) -> Config:
        """Further keys for mlx-lm alone, which would mislead transformers."""
        return {}

    def text_only_config(self) -> Config:
        """The config of the language model saved by itself, under the prefix "model."."""
        text = text_config(self.config) | {"tie_word_embeddings": self.tied}
        return text | {"architectures": [self.text_class]} if self.text_class else text

    def full_attention_period(self) -> int:
        """Every so manyth layer attends to all tokens."""
        kinds = [self.kind(index) for index in range(self.layer_count)]
        return kinds.index("full") + 1 if "full" in kinds else len(kinds)


def _respelled(name: str, spellings: Mapping[str, str]) -> str:
    for old, new in spellings.items():
        if name == old or name.startswith(f"{old}."):
            return new + name.removeprefix(old)
    return name
