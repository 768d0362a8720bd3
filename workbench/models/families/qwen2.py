"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values, and a sliding window that is usually off."""

from typing import ClassVar

from workbench.models.families.family import Config, Family, LayerKind


class Qwen2(Family):
    title = "Qwen2 and Qwen2.5"
    model_types: ClassVar[tuple[str, ...]] = ("qwen2",)
    defaults: ClassVar[Config] = {"max_window_layers": 28}
    text_class = "Qwen2ForCausalLM"
    gguf_architecture: ClassVar[str | None] = "qwen2"

    @property
    def window(self) -> int | None:
        return super().window if self.text.get("use_sliding_window") else None

    def kind(self, index: int) -> LayerKind:
        if self.text.get("layer_types"):
            return super().kind(index)
        return "sliding" if self.window and index >= self.text["max_window_layers"] else "full"
