"""SmolLM3: Llama in which every fourth layer has no rotary positions."""

from typing import ClassVar

from workbench.models.families.family import Config, Family


class SmolLm3(Family):
    title = "SmolLM3"
    model_types = ("smollm3",)
    defaults: ClassVar[Config] = {"no_rope_layer_interval": 4, "tie_word_embeddings": True}
    text_class = "SmolLM3ForCausalLM"
    gguf_architecture = "smollm3"

    def has_rotary(self, index: int) -> bool:
        if listed := self.text.get("no_rope_layers"):
            return bool(listed[index])  # despite the name, 1 marks a layer that has them
        return bool((index + 1) % self.text["no_rope_layer_interval"])
