"""Qwen3.5, dense or with experts: linear attention (the gated delta rule) in most layers, gated attention in others."""

from typing import ClassVar

from workbench.models import text_config
from workbench.models.families.family import Config, Family, FeedForward, LayerKind, Mixing, Modules


class Qwen35(Family):
    title = "Qwen3.5"
    model_types = ("qwen3_5_text", "qwen3_5")
    defaults: ClassVar[Config] = {"full_attention_interval": 4, "linear_conv_kernel_dim": 4}
    text_class = "Qwen3_5ForCausalLM"
    gguf_architecture: ClassVar[str | None] = "qwen35"

    modules = Modules(query_key_norms=("q_norm", "k_norm"))
    gated_queries = True
    norms_add_one = True
    mlx_shifted_norms = ("layernorm.weight", "model.norm.weight", "q_norm.weight", "k_norm.weight")

    def kind(self, index: int) -> LayerKind:
        if self.text.get("layer_types"):
            return super().kind(index)
        return "linear" if (index + 1) % self.text["full_attention_interval"] else "full"

    def mixing(self, index: int) -> Mixing:
        if self.kind(index) != "linear":
            return super().mixing(index)
        heads, key_size = self.number("linear_num_value_heads"), self.number("linear_key_head_dim")
        keys, values = self.number("linear_num_key_heads") * key_size, heads * self.number("linear_value_head_dim")
        convolved = 2 * keys + values
        outputs = {"in_proj_qkv": convolved, "in_proj_z": values, "in_proj_b": heads, "in_proj_a": heads}
        shapes = {name: (size, self.hidden) for name, size in outputs.items()} | {"out_proj": (self.hidden, values)}
        state = key_size * values + (self.text["linear_conv_kernel_dim"] - 1) * convolved
        return Mixing(shapes, 6 * convolved + 8 * values, state_size=state)

    @property
    def nested(self) -> bool:
        return bool(self.config.get("vision_config"))  # without it, transformers loads the language model alone

    @property
    def mlx_layers_name(self) -> str:
        return "language_model.model.layers"

    @property
    def mlx_misreads_config(self) -> bool:
        return "full_attention_interval" not in text_config(self.config) or "text_config" not in self.config

    def mlx_keys(self) -> Config:
        return {"full_attention_interval": self.full_attention_period()}

    def mlx_overrides(self) -> Config:
        return {"model_type": self.model_type.removesuffix("_text")}

    def text_only_config(self) -> Config:
        """Still nested, since mlx-lm doesn't know the inner type."""
        inner = super().text_only_config()
        outer = {key: inner[key] for key in ("architectures", "tie_word_embeddings")}
        return outer | self.mlx_overrides() | {"text_config": inner}


class Qwen35Moe(Qwen35):
    title = "Qwen3.5-MoE"
    model_types = ("qwen3_5_moe_text", "qwen3_5_moe")
    text_class = "Qwen3_5MoeForCausalLM"
    gguf_architecture = None
    expert_layout = "stacked"

    def feed_forward(self, index: int) -> FeedForward:
        sizes = "num_experts", "moe_intermediate_size", "shared_expert_intermediate_size"
        return self.mixture(*map(self.number, sizes))
