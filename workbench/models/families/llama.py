"""Llama 2 and 3, and the many models that borrow their architecture, such as SmolLM2 and SmolVLM."""

from workbench.models.families.family import SMOLVLM_TYPES, Config, Family, LayerKind


class Llama(Family):
    title = "Llama"
    model_types = ("llama",)
    text_class = "LlamaForCausalLM"
    gguf_architecture = "llama"

    def kind(self, index: int) -> LayerKind:
        return "full"

    @property
    def mlx_layers_name(self) -> str:
        return "model.layers" if self._inside_smolvlm else super().mlx_layers_name

    def mlx_overrides(self) -> Config:
        return dict(self.mlx_config()["text_config"]) if self._inside_smolvlm else {}

    @property
    def _inside_smolvlm(self) -> bool:
        """mlx-lm knows only the Llama inside it."""
        return self.config.get("model_type") in SMOLVLM_TYPES
