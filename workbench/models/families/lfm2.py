"""LFM2: a gated short convolution in most layers, and attention in the others."""

import math
from typing import ClassVar

from workbench.models.families.family import Config, Family, FeedForward, LayerKind, Mixing, Modules


class Lfm2(Family):
    title = "LFM2"
    model_types = ("lfm2",)
    defaults: ClassVar[Config] = {
        "conv_L_cache": 3,
        "block_multiple_of": 256,
        "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": True,
        "tie_word_embeddings": True,
    }
    text_class = "Lfm2ForCausalLM"
    gguf_architecture = "lfm2"

    modules = Modules(
        attention_out="out_proj",
        query_key_norms=("q_layernorm", "k_layernorm"),
        recurrent="conv",
        mlp="feed_forward",
        gate_up=("w1", "w3"),
        down="w2",
        norm_before_attention="operator_norm",
        norm_before_mlp="ffn_norm",
        final_norm="embedding_norm",
    )

    def kind(self, index: int) -> LayerKind:
        if self.text.get("layer_types") or self.text.get("full_attn_idxs") is None:
            return super().kind(index)
        return "full" if index in self.text["full_attn_idxs"] else "conv"

    def mixing(self, index: int) -> Mixing:
        if self.kind(index) != "conv":
            return super().mixing(index)
        hidden = self.hidden
        shapes = {"in_proj": (3 * hidden, hidden), "out_proj": (hidden, hidden)}
        return Mixing(shapes, 6 * hidden, state_size=(self.text["conv_L_cache"] - 1) * hidden)

    def feed_forward(self, index: int) -> FeedForward:
        width = self.number("block_ff_dim", "intermediate_size")
        if self.text["block_auto_adjust_ff_dim"]:
            unit = self.text["block_multiple_of"]
            width = unit * math.ceil(int(self.text["block_ffn_dim_multiplier"] * (2 * width // 3)) / unit)
        return self.mlp(width)

    @property
    def mlx_misreads_config(self) -> bool:
        return "block_dim" not in self.text

    def mlx_keys(self) -> Config:
        attending = [index for index in range(self.layer_count) if self.kind(index) == "full"]
        return {key: self.text[key] for key in self.defaults} | {"block_dim": self.hidden, "full_attn_idxs": attending}
