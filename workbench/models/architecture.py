"""What a model's config says about its shape. Needs neither its weights nor a framework."""

from dataclasses import dataclass
from typing import Any, Literal

from workbench.models import text_config
from workbench.models.vision import VisionShape

# A family joins this list once its test against the plain path passes on both engines.
FAST_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gemma3", "phi3", "deepseek_v3", "qwen3_5")

LayerKind = Literal["full", "sliding", "linear"]
Shapes = dict[str, tuple[int, int]]  # a linear layer's name: its outputs and inputs


@dataclass(frozen=True)
class LayerShape:
    kind: LayerKind
    attention: Shapes
    mlp: Shapes
    experts: int  # parameters in stacked experts
    attention_width: int  # numbers for each token in queries, keys, values and attention's output
    mlp_width: int  # hidden units that one token passes through


@dataclass(frozen=True)
class Architecture:
    family: str
    hidden: int
    vocabulary: int
    tied: bool
    window: int | None  # a sliding layer's token sees this many, itself included
    layers: tuple[LayerShape, ...]
    bits: int | None  # of a checkpoint that is already quantized
    vision: VisionShape | None = None
    prefix: str = "model."  # of the language model's weights in transformers, where it may be a part of a larger whole

    @property
    def has_fast_path(self) -> bool:
        return self.family in FAST_FAMILIES

    @property
    def torch_quantizes_experts(self) -> bool:
        """Other families lay their experts out in other ways, and a quantized checkpoint is used as it is."""
        return self.has_fast_path and not self.bits

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Architecture":
        """Exact for the fast families. Any other is taken to be built like Llama, which serves for estimates."""
        text = text_config(config)
        family = str(text.get("model_type", "")).removesuffix("_text")
        family = "qwen3" if family == "qwen3_vl" else family
        hidden = _first(text, "hidden_size", "n_embd", "d_model") or 1024
        count = _first(text, "num_hidden_layers", "n_layer", "n_layers", "num_layers") or 1
        window = text.get("sliding_window", 4096 if family in ("mistral", "gemma3") else None)
        if family.startswith("qwen") and not text.get("use_sliding_window"):
            window = None
        layers = []
        for index in range(count):
            kind = _kind(text, family, index, window)
            attention, attention_width = _attention(text, family, hidden, kind)
            mlp, experts, mlp_width = _mlp(text, family, hidden, index)
            layers.append(LayerShape(kind, attention, mlp, experts, attention_width, mlp_width))
        tied = config.get("tie_word_embeddings", text.get("tie_word_embeddings", family in ("gemma3", "gpt2")))
        vocabulary, vision = text.get("vocab_size", 262208), VisionShape.from_config(config, hidden)
        inside = vision or config.get("model_type") == "gemma3"
        prefix = "model.text_model." if vision and vision.tiled else "model.language_model." if inside else "model."
        return cls(family, hidden, vocabulary, bool(tied), window, tuple(layers), _bits(config), vision, prefix)


def head_size(text: dict[str, Any]) -> int:
    hidden = _first(text, "hidden_size", "n_embd", "d_model") or 1024
    default = 256 if text.get("model_type") == "gemma3_text" else hidden // _heads(text)
    return _first(text, "qk_rope_head_dim", "head_dim") or default


def _first(config: dict[str, Any], *names: str) -> int:
    return next((config[name] for name in names if isinstance(config.get(name), int)), 0)


def _heads(text: dict[str, Any]) -> int:
    return _first(text, "num_attention_heads", "n_head", "n_heads") or 8


def _kind(text: dict[str, Any], family: str, index: int, window: int | None) -> LayerKind:
    if text.get("layer_types") and family not in ("mistral", "phi3", "qwen3_moe"):
        kinds: dict[str, LayerKind] = {"sliding_attention": "sliding", "linear_attention": "linear"}
        return kinds.get(text["layer_types"][index], "full")
    if family == "qwen3_5":
        return "linear" if (index + 1) % text.get("full_attention_interval", 4) else "full"
    if family == "gemma3":
        return "sliding" if (index + 1) % text.get("sliding_window_pattern", 6) else "full"
    if family in ("qwen2", "qwen3") and index < text.get("max_window_layers", 28):
        return "full"
    return "sliding" if window and family != "llama" else "full"


def _attention(text: dict[str, Any], family: str, hidden: int, kind: LayerKind) -> tuple[Shapes, int]:
    heads = _heads(text)
    if kind == "linear" and "linear_num_value_heads" in text:
        gates = text["linear_num_value_heads"]
        keys, values = text["linear_num_key_heads"] * text["linear_key_head_dim"], gates * text["linear_value_head_dim"]
        outputs = {"in_proj_qkv": 2 * keys + values, "in_proj_z": values, "in_proj_b": gates, "in_proj_a": gates}
        shapes = {name: (size, hidden) for name, size in outputs.items()} | {"out_proj": (hidden, values)}
        return shapes, 6 * (2 * keys + values) + 8 * values
    if latent := text.get("kv_lora_rank"):
        plain, turned, value = text["qk_nope_head_dim"], text["qk_rope_head_dim"], text["v_head_dim"]
        queries, rank = heads * (plain + turned), text.get("q_lora_rank")
        shapes = {"q_a_proj": (rank, hidden), "q_b_proj": (queries, rank)} if rank else {"q_proj": (queries, hidden)}
        shapes["kv_a_proj_with_mqa"], shapes["kv_b_proj"] = (latent + turned, hidden), (heads * (plain + value), latent)
        return shapes | {"o_proj": (hidden, heads * value)}, 5 * queries
    queries, keys = heads * head_size(text), (text.get("num_key_value_heads") or heads) * head_size(text)
    gated = 2 if family == "qwen3_5" else 1
    shapes = {"q_proj": (gated * queries, hidden), "k_proj": (keys, hidden), "v_proj": (keys, hidden)}
    if family == "phi3":
        shapes = {"qkv_proj": (queries + 2 * keys, hidden)}
    normed = queries + 2 * keys if family in ("qwen3", "qwen3_moe", "gemma3", "qwen3_5") else 0
    return shapes | {"o_proj": (hidden, queries)}, 2 * gated * queries + 2 * keys + normed


def _mlp(text: dict[str, Any], family: str, hidden: int, index: int) -> tuple[Shapes, int, int]:
    def gated(width: int) -> Shapes:
        if family == "phi3":
            return {"gate_up_proj": (2 * width, hidden), "down_proj": (hidden, width)}
        return {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}

    width = _first(text, "intermediate_size", "ffn_dim") or 8 * hidden // 3
    experts = _first(text, "n_routed_experts", "num_experts", "num_local_experts")
    dense = (
        index < text.get("first_k_dense_replace", 0)
        or index in (text.get("mlp_only_layers") or ())
        or (index + 1) % text.get("decoder_sparse_step", 1)
    )
    if dense or not experts:
        return gated(width), 0, width
    width = _first(text, "moe_intermediate_size") or width
    shared = width * _first(text, "n_shared_experts")
    active = _first(text, "num_experts_per_tok") * 2 * (width + hidden) + shared
    return gated(shared) if shared else {}, experts * 3 * width * hidden, active


def _bits(config: dict[str, Any]) -> int | None:
    quantization = config.get("quantization") or config.get("quantization_config") or {}
    return (
        4 if quantization.get("load_in_4bit") else 8 if quantization.get("load_in_8bit") else quantization.get("bits")
    )
