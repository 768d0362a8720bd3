"""Ministral 3: Mistral whose queries grow with their position. It is published inside a VLM of the type mistral3."""

from typing import ClassVar

from workbench.models.families.family import Config
from workbench.models.families.mistral import Mistral


class Ministral3(Mistral):
    title = "Ministral 3"
    model_types = ("ministral3",)
    defaults: ClassVar[Config] = {"head_dim": 128}
    text_class = "Ministral3ForCausalLM"
    gguf_architecture = None

    @property
    def mlx_misreads_config(self) -> bool:
        return self.text.get("tie_word_embeddings") != self.tied

    @property
    def query_scaling(self) -> tuple[float, int]:
        rope = self.text["rope_parameters"]
        return rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"]
