"""Every model without a family's file. It trains through the library's own layers, which the check at load guards.

Its shapes come from the safetensors headers. The tables hold what a config doesn't say about the better-known types.
"""

import functools
import math
from collections import defaultdict

from workbench.models.families.family import (
    Config,
    ExpertLayout,
    Family,
    FeedForward,
    LayerKind,
    Mixing,
    Shapes,
    TrainingPath,
)
from workbench.models.stored import StoredTensors, is_language, layer_key, matrix_shapes

# The list of layers in transformers and in mlx-lm.
_LAYERS = {
    "gpt2": ("transformer.h", "model.h"),
    "gptj": ("transformer.h", "model.h"),
    "gpt_bigcode": ("transformer.h", "transformer.h"),
    "gpt_neox": ("gpt_neox.layers", "model.h"),
    "exaone": ("model.layers", "transformer.h"),
    "dbrx": ("transformer.blocks", "transformer.blocks"),
    "mamba": ("backbone.layers", "backbone.layers"),
    "mamba2": ("backbone.layers", "backbone.layers"),
    "falcon_mamba": ("backbone.layers", "backbone.layers"),
    "nemotron_h": ("model.layers", "backbone.layers"),
}
_RENAMED = {
    "laguna": {"mlp.shared_expert": "mlp.shared_experts"},
    "lfm2_moe": {
        f"feed_forward.{name}_proj": f"feed_forward.w{n}" for name, n in (("gate", 1), ("down", 2), ("up", 3))
    },
    "exaone": {f"attn.attention.{name}_proj": f"self_attn.{name}_proj" for name in "qkv"}
    | {"attn.attention.out_proj": "self_attn.o_proj", "mlp.c_proj": "mlp.down_proj"}
    | {"mlp.c_fc_0": "mlp.gate_proj", "mlp.c_fc_1": "mlp.up_proj"},
}
_EXPERT_LAYOUTS: dict[str, ExpertLayout] = {
    "mixtral": "mixtral",
    "phimoe": "mixtral",
    "minimax_m2": "mixtral",
    "lfm2_moe": "mixtral",
    "granitemoe": "granite",
    "gpt_oss": "interleaved",
}
_WINDOW_IN_EVERY_LAYER = ("mixtral", "phimoe", "starcoder2")
_TIED_BY_DEFAULT = ("gpt2", "gpt_bigcode", "gemma", "cohere", "cohere2", "starcoder2")
# Config keys of layers that tree attention can't stand in for: recurrences, and attention to other tokens or by other
# scores than a causal window and a dot product give.
_NOT_PLAIN_ATTENTION = (
    *("state_size", "mamba_d_state", "ssm_state_size", "linear_attn_config", "lru_width"),
    *("attention_chunk_size", "index_topk", "alibi", "altup_num_inputs"),
)
_ATTENDS_TWICE_IN_A_LAYER = ("longcat_flash",)
_MLP_WORDS = ("mlp", "feed_forward", "ffn", "moe", "expert", "fc1", "fc2")


class General(Family):
    title = "Other"
    model_types = ()
    mlx_rotary_corrected = ()

    def __init__(self, config: Config, tensors: StoredTensors | None = None) -> None:
        super().__init__(config, tensors)
        self.text.setdefault("tie_word_embeddings", self.model_type in _TIED_BY_DEFAULT)
        self.renamed = _RENAMED.get(self.model_type, {})
        self.expert_layout = _EXPERT_LAYOUTS.get(self.model_type, "numbered")
        self.linear_weights_transposed = self.model_type in ("gpt2", "openai-gpt")
        self.mlx_ignores_window = self.model_type in (*_WINDOW_IN_EVERY_LAYER, "qwen2_moe")
        self.mlx_ignores_partial_rotary = self.model_type == "glm"
        self.mlx_takes_one_offset = self.model_type == "gpt_bigcode"

    @property
    def path(self) -> TrainingPath:
        recurrent = any(self.kind(index) in ("linear", "conv") for index in range(self.layer_count))
        unusual = any(self.text.get(key) for key in _NOT_PLAIN_ATTENTION)
        # LongRoPE chooses its frequencies by the length of what the library is given, which is not a sequence's.
        unusual = unusual or "long_factor" in self.mlx_rotary_keys().get("rope_scaling", ())
        return "plain" if recurrent or unusual or self.model_type in _ATTENDS_TWICE_IN_A_LAYER else "general"

    def kind(self, index: int) -> LayerKind:
        listed = self.text.get("layer_types")
        if listed and index < len(listed):
            return super().kind(index)
        return "sliding" if self.window and self.model_type in _WINDOW_IN_EVERY_LAYER else "full"

    def mixing(self, index: int) -> Mixing:
        like_llama = super().mixing(index)
        shapes = {name: shape for name, shape in self._matrices(index).items() if not _is_in_mlp(name)}
        if not shapes:
            return like_llama
        width = sum(outputs for outputs, _ in shapes.values())
        return Mixing(shapes, width, like_llama.key_heads, like_llama.head_size)

    def feed_forward(self, index: int) -> FeedForward:
        stored = {name: shape for name, shape in self._stored_layers[index].items() if _is_in_mlp(name)}
        count = self.number("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
        expert_width = self.number("moe_intermediate_size", "intermediate_size")
        if not self._stored_layers[index]:
            return self.mixture(count, expert_width) if count else super().feed_forward(index)
        shapes = {name: shape for name, shape in self._matrices(index).items() if _is_in_mlp(name)}
        width = max((outputs for outputs, _ in shapes.values()), default=0)
        experts = sum(math.prod(shape) for name, shape in stored.items() if name not in shapes)
        if experts:
            width += self.mixture(count, expert_width).width
        return FeedForward(shapes, width, experts)

    @property
    def embedding_parameters(self) -> int:
        outside = [
            math.prod(shape)
            for name, shape in matrix_shapes(self.tensors, self.config).items()
            if is_language(name) and not layer_key(name) and not (self.tied and name.endswith("lm_head"))
        ]
        return sum(outside) or super().embedding_parameters

    @property
    def logit_multiplier(self) -> float:
        if self.model_type == "minicpm3":
            return float(self.text.get("dim_model_base") or 256) / self.hidden
        return float(self.text.get("logit_scale") or 1) / float(self.text.get("logits_scaling") or 1)

    @property
    def nested(self) -> bool:
        return super().nested and self.config.get("model_type") != "llama4"

    @property
    def prefix(self) -> str:
        return self.layers_name.rpartition(".")[0] + "." if self.model_type in _LAYERS else super().prefix

    @property
    def layers_name(self) -> str:
        return _LAYERS[self.model_type][0] if self.model_type in _LAYERS else super().layers_name

    @property
    def mlx_layers_name(self) -> str:
        if self.config.get("model_type") == "gemma3n":
            return self.layers_name
        return _LAYERS[self.model_type][1] if self.model_type in _LAYERS else super().mlx_layers_name

    def mlx_keys(self) -> Config:
        rotary = self.mlx_rotary_keys()
        by_type: dict[str, Config] = {
            "gpt2": {"n_ctx": self.text.get("n_positions")},
            "gpt_bigcode": {"n_inner": self.number("n_inner") or 4 * self.hidden},
            "gpt_neox": {
                "rotary_emb_base": rotary.get("rope_theta"),
                "rotary_pct": rotary.get("partial_rotary_factor"),
            },
        }
        return {key: value for key, value in by_type.get(self.model_type, {}).items() if self.text.get(key) is None}

    def mlx_overrides(self) -> Config:
        """mlx-lm has no defaults for some keys that transformers 5 no longer saves."""
        scaling = {"head_dim": self.head_size, "rope_scaling": self.mlx_rotary_keys().get("rope_scaling")}
        experts = {"num_experts": self.number("num_experts", "num_local_experts")}
        by_type: dict[str, Config] = {
            "apertus": {"mlp_bias": False, "post_norm": False, "qk_norm": True},
            "exaone": {"num_layers": self.layer_count, "layer_norm_epsilon": self.text.get("rms_norm_eps")},
            "exaone4": scaling,
            "glm4_moe": scaling,
            "mamba2": {"intermediate_size": self.number("expand") * self.hidden},
            "mellum": experts,
        }
        return {key: value for key, value in by_type.get(self.model_type, {}).items() if key not in self.text}

    @functools.cached_property
    def _stored_layers(self) -> dict[int, dict[str, tuple[int, ...]]]:
        """The shapes of each layer's matrices and stacks of matrices."""
        layers: dict[int, dict[str, tuple[int, ...]]] = defaultdict(dict)
        for name, shape in matrix_shapes(self.tensors, self.config).items():
            if is_language(name) and (key := layer_key(name)):
                layers[key[0]][key[1]] = shape
        return layers

    def _matrices(self, index: int) -> Shapes:
        step = -1 if self.linear_weights_transposed else 1
        return {
            name: (shape[::step][0], shape[::step][1])
            for name, shape in self._stored_layers[index].items()
            if len(shape) == 2 and ".experts." not in name
        }


def _is_in_mlp(name: str) -> bool:
    return any(word in name for word in _MLP_WORDS)
