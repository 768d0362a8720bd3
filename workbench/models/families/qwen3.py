"""Qwen3, alone or inside Qwen3-VL: Qwen2 with a norm on each query and key."""

from workbench.models.families.family import Config, Modules
from workbench.models.families.qwen2 import Qwen2


class Qwen3(Qwen2):
    title = "Qwen3 and Qwen3-VL"
    model_types = ("qwen3", "qwen3_vl_text")
    text_class = "Qwen3ForCausalLM"
    gguf_architecture = "qwen3"
    modules = Modules(query_key_norms=("q_norm", "k_norm"))

    def mlx_keys(self) -> Config:
        return {"head_dim": self.head_size}

    def text_only_config(self) -> Config:
        return super().text_only_config() | {"model_type": "qwen3"}
