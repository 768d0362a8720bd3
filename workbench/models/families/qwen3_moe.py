"""Qwen3 with a mixture of experts in place of the MLP."""

from typing import ClassVar

from workbench.models.families.family import Config, FeedForward, LayerKind, Modules
from workbench.models.families.qwen2 import Qwen2


class Qwen3Moe(Qwen2):
    title = "Qwen3-MoE"
    model_types = ("qwen3_moe",)
    defaults: ClassVar[Config] = {"decoder_sparse_step": 1}
    text_class = "Qwen3MoeForCausalLM"
    gguf_architecture = None
    modules = Modules(query_key_norms=("q_norm", "k_norm"))

    def kind(self, index: int) -> LayerKind:
        return "sliding" if self.window else "full"

    def feed_forward(self, index: int) -> FeedForward:
        experts = self.number("num_experts", "num_local_experts")
        skipped = index in (self.text.get("mlp_only_layers") or ()) or (index + 1) % self.text["decoder_sparse_step"]
        if skipped or not experts:
            return super().feed_forward(index)
        return self.mixture(experts, self.number("moe_intermediate_size"))

    def mlx_keys(self) -> Config:
        return {
            "head_dim": self.head_size,
            "num_experts": self.number("num_experts", "num_local_experts"),
            "mlp_only_layers": self.text.get("mlp_only_layers") or [],
        }
