"""Granite: Llama with multipliers on its embeddings, attention scores, residuals and logits."""

from typing import ClassVar

from workbench.models.families.family import Config, Family, FeedForward, LayerKind, Modules, TrainingPath
from workbench.models.stored import StoredTensors


class Granite(Family):
    title = "Granite 3"
    model_types = ("granite",)
    text_class = "GraniteForCausalLM"
    gguf_architecture = "granite"

    @property
    def embedding_multiplier(self) -> float:
        return float(self.text.get("embedding_multiplier") or 1)

    @property
    def residual_multiplier(self) -> float:
        return float(self.text.get("residual_multiplier") or 1)

    @property
    def logit_multiplier(self) -> float:
        return 1 / float(self.text.get("logits_scaling") or 1)


class Granite4(Granite):
    """One type for dense and hybrid models, with or without experts. Mamba layers train one example at a time."""

    title = "Granite 4"
    model_types = ("granitemoehybrid",)
    defaults: ClassVar[Config] = {"num_local_experts": 8, "shared_intermediate_size": 1024}
    text_class = "GraniteMoeHybridForCausalLM"

    modules = Modules(mlp="shared_mlp", gate_up=("input_linear",), down="output_linear")
    expert_layout = "granite"

    def __init__(self, config: Config, tensors: StoredTensors | None = None) -> None:
        super().__init__(config, tensors)
        if not self.number("num_local_experts"):  # then mlx-lm holds the MLP as Llama's
            self.renamed = {"mlp.down_proj": "shared_mlp.output_linear"}
            self.mlx_split = {"shared_mlp.input_linear": ("mlp.gate_proj", "mlp.up_proj")}

    @property
    def path(self) -> TrainingPath:
        if any(self.kind(index) == "linear" for index in range(self.layer_count)):
            return "plain"
        return "general" if self.number("num_local_experts") else "tuned"

    def kind(self, index: int) -> LayerKind:
        return super().kind(index) if self.text.get("layer_types") else "linear"

    def has_rotary(self, index: int) -> bool:
        return self.text.get("position_embedding_type") == "rope"

    def feed_forward(self, index: int) -> FeedForward:
        shared = self.number("shared_intermediate_size")
        if experts := self.number("num_local_experts"):
            return self.mixture(experts, self.number("intermediate_size"), shared)
        return self.mlp(shared)

    @property
    def mlx_misreads_config(self) -> bool:
        return any(self.text.get(key) != value for key, value in self.mlx_keys().items())

    def mlx_keys(self) -> Config:
        kinds = ["mamba" if self.kind(index) == "linear" else "attention" for index in range(self.layer_count)]
        keys: Config = {"layer_types": kinds, "position_embedding_type": "rope" if self.has_rotary(0) else "nope"}
        if self.mlx_split:  # transformers doesn't read this of a dense model, and mlx-lm reads nothing else
            keys["intermediate_size"] = self.number("shared_intermediate_size")
        return keys
