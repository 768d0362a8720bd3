"""Llama 2 and 3, and the many models that borrow their architecture, such as SmolLM2 and SmolVLM."""

from workbench.models.families.family import Config, Family, LayerKind


class Llama(Family):
    title = "Llama"
    model_types = ("llama",)
    text_class = "LlamaForCausalLM"
    gguf_architecture = "llama"

    def kind(self, index: int) -> LayerKind:
        return "full"

    def mlx_overrides(self) -> Config:
        if self.config.get("model_type") in ("idefics3", "smolvlm"):  # mlx-lm knows only the Llama inside these
            return dict(self.mlx_config()["text_config"])
        return {}
