"""Mistral: Llama with a sliding window in every layer, or in none."""

from typing import ClassVar

from workbench.models.families.family import Config, Family, LayerKind


class Mistral(Family):
    title = "Mistral"
    model_types = ("mistral",)
    defaults: ClassVar[Config] = {"sliding_window": 4096}
    text_class = "MistralForCausalLM"
    gguf_architecture: ClassVar[str | None] = "llama"

    def kind(self, index: int) -> LayerKind:
        return "sliding" if self.window else "full"
