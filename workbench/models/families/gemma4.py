"""Gemma 4: Gemma 3 with larger heads in its full layers, and in the small models two savings.

The last layers have no keys and values of their own, and attend to those of the last earlier layer of their kind.
Each layer also takes an input of its own, made from a second embedding of the token.
"""

import dataclasses

from workbench.models.families.family import Config, FeedForward, Mixing
from workbench.models.families.gemma3 import Gemma3


class Gemma4(Gemma3):
    title = "Gemma 4"
    model_types = ("gemma4_text",)
    defaults = Gemma3.defaults | {
        "vocab_size": 262144,
        "global_head_dim": 512,
        "sliding_window": 512,
        "vocab_size_per_layer_input": 262144,
        "hidden_size_per_layer_input": 256,
    }
    text_class = "Gemma4ForCausalLM"
    gguf_architecture = "gemma4"

    norms_add_one = False
    expert_layout = "stacked"
    mlx_rounds_embedding_scale = False
    mlx_rotary_corrected = ()

    @property
    def layer_input_width(self) -> int:
        return self.number("hidden_size_per_layer_input")

    def key_source(self, index: int) -> int:
        """The layer whose keys and values this one attends to."""
        first_sharing = self.layer_count - self.number("num_kv_shared_layers")
        if index < first_sharing:
            return index
        return max(earlier for earlier in range(first_sharing) if self.kind(earlier) == self.kind(index))

    def values_are_keys(self, index: int) -> bool:
        """Whether `k_proj` serves as `v_proj` too."""
        return bool(self.text.get("attention_k_eq_v")) and self.kind(index) == "full"

    def shared_columns(self) -> dict[int, slice]:
        """On the fast path, shared keys and values travel behind the hidden state. These are each source's columns."""
        sources = {self.key_source(index) for index in range(self.layer_count) if self.key_source(index) != index}
        columns, start = {}, self.hidden
        for source in sorted(sources):
            key_heads, head_size = self._heads(source)
            columns[source] = slice(start, start + 2 * key_heads * head_size)
            start = columns[source].stop
        return columns

    @property
    def stream_width(self) -> int:
        return max((columns.stop for columns in self.shared_columns().values()), default=self.hidden)

    def mixing(self, index: int) -> Mixing:
        attention = self.attention(*self._heads(index))
        absent: tuple[str, ...] = ()
        if self.key_source(index) != index:
            absent = ("k_proj", "v_proj")
        elif self.values_are_keys(index):
            absent = ("v_proj",)
        shapes = {name: shape for name, shape in attention.shapes.items() if name not in absent}
        return dataclasses.replace(attention, shapes=shapes)

    def feed_forward(self, index: int) -> FeedForward:
        width = self.number("intermediate_size")
        if self.text.get("use_double_wide_mlp") and self.key_source(index) != index:
            width *= 2
        half = self.mlp(width)
        if self.text.get("enable_moe_block"):
            half = self.mixture(self.number("num_experts"), self.number("moe_intermediate_size"), width)
        if size := self.layer_input_width:
            gate = {"per_layer_input_gate": (size, self.hidden), "per_layer_projection": (self.hidden, size)}
            half = dataclasses.replace(half, shapes=half.shapes | gate)
        return half

    @property
    def embedding_parameters(self) -> int:
        rows = self.number("vocab_size_per_layer_input") + self.hidden
        return super().embedding_parameters + rows * self.layer_count * self.layer_input_width

    @property
    def mlx_misreads_config(self) -> bool:
        return "per_layer_config" in self.text or self.config.get("vocab_size", 262144) != self.text["vocab_size"]

    def mlx_rotary_keys(self) -> Config:
        return {}  # here mlx-lm reads `rope_parameters`

    def mlx_keys(self) -> Config:
        """Besides the heads of the full layers, all for which mlx-lm's default is not transformers'."""
        key_heads, head_size = self._heads(self.full_attention_period() - 1)
        return {
            "global_head_dim": head_size,
            "num_global_key_value_heads": key_heads,
            "num_key_value_heads": self.number("num_key_value_heads"),
            "num_kv_shared_layers": self.number("num_kv_shared_layers"),
            "use_double_wide_mlp": bool(self.text.get("use_double_wide_mlp")),
            "final_logit_softcapping": self.logit_softcap,
            "layer_types": [f"{self.kind(index)}_attention" for index in range(self.layer_count)],
        }

    def _heads(self, index: int) -> tuple[int, int]:
        """The number of key heads, and their size."""
        key_heads = self.number("num_key_value_heads")
        if "per_layer_config" in self.text:  # as transformers 5 saves it
            changes = {int(key): value for key, value in (self.text["per_layer_config"] or {}).items()}.get(index, {})
            return changes.get("num_key_value_heads", key_heads), changes.get("head_dim", self.head_size)
        if self.kind(index) != "full":
            return key_heads, self.head_size
        if self.values_are_keys(index):
            key_heads = self.number("num_global_key_value_heads") or key_heads
        return key_heads, self.number("global_head_dim")


class Gemma4Unified(Gemma4):
    """Takes images and sound without towers, and has no inputs for each layer."""

    title = "Gemma 4 Unified"
    model_types = ("gemma4_unified_text",)
    defaults = Gemma4.defaults | {"hidden_size_per_layer_input": 0, "sliding_window": 1024}
    text_class = "Gemma4UnifiedForCausalLM"

    def mlx_keys(self) -> Config:
        return super().mlx_keys() | {"hidden_size_per_layer_input": 0}

    def mlx_overrides(self) -> Config:
        return {} if self.nested else {"model_type": "gemma4_text"}
