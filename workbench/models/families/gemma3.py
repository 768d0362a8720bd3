"""Gemma 3: sliding and full layers with rotary positions of their own, and a norm before and after each half."""

from typing import ClassVar

from workbench.models.families.family import Config, Family, LayerKind, Modules


class Gemma3(Family):
    title = "Gemma 3"
    model_types = ("gemma3_text",)
    defaults: ClassVar[Config] = {
        "vocab_size": 262208,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "tie_word_embeddings": True,
    }
    text_class = "Gemma3ForCausalLM"
    gguf_architecture: ClassVar[str | None] = "gemma3"

    modules = Modules(
        query_key_norms=("q_norm", "k_norm"),
        norm_after_attention="post_attention_layernorm",
        norm_before_mlp="pre_feedforward_layernorm",
        norm_after_mlp="post_feedforward_layernorm",
    )
    norms_add_one = True
    rotary_by_kind = True
    mlx_rounds_embedding_scale = True
    mlx_ignores_window = False
    mlx_rotary_corrected: tuple[LayerKind, ...] = ("full",)

    def kind(self, index: int) -> LayerKind:
        if self.text.get("layer_types"):
            return super().kind(index)
        return "sliding" if (index + 1) % self.text["sliding_window_pattern"] else "full"

    @property
    def embedding_scale(self) -> float:
        return float(self.hidden**0.5)

    def mlx_keys(self) -> Config:
        return {"sliding_window_pattern": self.full_attention_period(), "sliding_window": self.window}
