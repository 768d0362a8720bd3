"""GLM-4.7-Flash: DeepSeek-V3's layers, with a list of those that have experts."""

from workbench.models.families.deepseek_v3 import DeepseekV3
from workbench.models.families.family import Config


class Glm4MoeLite(DeepseekV3):
    title = "GLM-4.7-Flash"
    model_types = ("glm4_moe_lite",)
    text_class = "Glm4MoeLiteForCausalLM"

    @property
    def dense_layers(self) -> int:
        return (self.text.get("mlp_layer_types") or ["dense"]).count("dense")

    def mlx_keys(self) -> Config:
        """mlx-lm doesn't read the list."""
        return {"first_k_dense_replace": self.dense_layers}
