"""How llama.cpp wants each architecture: its settings, and its tensors' names and order.

`Layout` is Qwen's, which needs the least. A family's `gguf_architecture` chooses among `LAYOUTS`.
"""

import math
from collections.abc import Iterator
from typing import Any

import gguf
import numpy as np

from workbench.errors import InputError
from workbench.export.formats.gguf.vocabulary import CONVERT_ELSEWHERE
from workbench.models.architecture import Architecture
from workbench.models.families.gemma4 import Gemma4
from workbench.models.stored import layer_key

Tensors = Iterator[tuple[str, np.ndarray]]


class Layout:
    """`config` is transformers' config object of the language model, which has its defaults filled in."""

    def __init__(self, writer: gguf.GGUFWriter, architecture: Architecture, config: Any) -> None:
        self.writer, self.config, self.family, self.layers = writer, config, architecture.family, architecture.layers
        self.head_size = max(layer.head_size for layer in self.layers)

    @property
    def rope(self) -> dict[str, Any]:
        """The rotary positions of the layers that attend to all tokens."""
        return self.config.rope_parameters.get("full_attention", self.config.rope_parameters)

    @property
    def rotary_size(self) -> int:
        return int(self.head_size * self.rope.get("partial_rotary_factor", 1))

    @property
    def context(self) -> int:
        """llama.cpp has no sliding window for most architectures, so only the length that the window spans is right."""
        return min([self.config.max_position_embeddings, *(layer.window for layer in self.layers if layer.window)])

    @property
    def key_heads(self) -> list[int]:
        return [max(layer.key_heads for layer in self.layers)]

    def add_settings(self) -> None:
        writer, family = self.writer, self.family
        writer.add_context_length(self.context)
        writer.add_vocab_size(self.config.vocab_size)
        writer.add_block_count(len(self.layers))
        writer.add_embedding_length(family.hidden)
        writer.add_feed_forward_length(_by_layer([layer.mlp[family.modules.down][1] for layer in self.layers]))
        writer.add_head_count(family.heads)
        writer.add_head_count_kv(_by_layer(self.key_heads))
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(getattr(self.config, "rms_norm_eps", None) or self.config.norm_eps)
        writer.add_rope_dimension_count(self.rotary_size)
        writer.add_rope_freq_base(self.rope["rope_theta"])
        if (kind := self.rope.get("rope_type", "default")) != "default":
            self.add_rotary_scaling(kind)

    def add_rotary_scaling(self, kind: str) -> None:
        writer, rope = self.writer, self.rope
        if kind in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
            writer.add_rope_scaling_factor(rope["factor"])
            if kind == "yarn":
                writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        elif kind == "llama3":
            writer.add_tensor("rope_freqs.weight", _llama3_divisors(rope, self.head_size))
        else:
            raise InputError("--format", f"GGUF is not written for RoPE of the type {kind}", CONVERT_ELSEWHERE)

    def tensors(self, name: str, weight: np.ndarray) -> Tensors:
        """What one of transformers' weights becomes. A name that starts with "blk." is final, and the gguf library
        translates the others."""
        yield name, weight


class Llama(Layout):
    def tensors(self, name: str, weight: np.ndarray) -> Tensors:
        """llama.cpp rotates neighbouring pairs of a head, where transformers pairs its two halves."""
        if ".q_proj." in name or ".k_proj." in name:
            halves = weight.reshape(-1, 2, self.head_size // 2, *weight.shape[1:])
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        yield name, weight


class SmolLm3(Llama):
    def add_settings(self) -> None:
        if any(self.family.has_rotary(index) != bool((index + 1) % 4) for index in range(len(self.layers))):
            what = (
                "llama.cpp leaves rotary positions out of every fourth layer of SmolLM3, and this model out of others"
            )
            raise InputError("--format", what, "Export with --format merged.")
        super().add_settings()


class Granite(Llama):
    def add_settings(self) -> None:
        super().add_settings()
        self.writer.add_attention_scale(self.config.attention_multiplier)
        self.writer.add_embedding_scale(self.family.embedding_multiplier)
        self.writer.add_residual_scale(self.family.residual_multiplier)
        self.writer.add_logit_scale(1 / self.family.logit_multiplier)
        self.writer.add_rope_scaling_finetuned(self.family.has_rotary(0))  # its switch for rotary positions

    def tensors(self, name: str, weight: np.ndarray) -> Tensors:
        if name.endswith("shared_mlp.input_linear.weight"):
            for part, rows in zip(("gate_proj", "up_proj"), np.split(weight, 2), strict=True):
                yield name.replace("shared_mlp.input_linear", f"mlp.{part}"), rows
        else:
            yield from super().tensors(name.replace("shared_mlp.output_linear", "mlp.down_proj"), weight)


class Phi3(Layout):
    def add_settings(self) -> None:
        super().add_settings()
        self.writer.add_sliding_window(0)

    def add_rotary_scaling(self, kind: str) -> None:
        if kind != "longrope":
            super().add_rotary_scaling(kind)
            return
        short = self.rope["original_max_position_embeddings"]
        stretch = self.rope.get("factor") or self.config.max_position_embeddings / short
        factor = math.sqrt(1 + math.log(stretch) / math.log(short)) if stretch > 1 else 1.0
        self.writer.add_rope_scaling_orig_ctx_len(short)
        self.writer.add_rope_scaling_attn_factors(self.rope.get("attention_factor") or factor)
        for length in ("long", "short"):
            self.writer.add_tensor(f"rope_factors_{length}.weight", np.array(self.rope[f"{length}_factor"], np.float32))


class Lfm2(Layout):
    @property
    def key_heads(self) -> list[int]:
        return [layer.key_heads for layer in self.layers]  # none marks a convolution

    def add_settings(self) -> None:
        super().add_settings()
        self.writer.add_shortconv_l_cache(self.config.conv_L_cache)

    def tensors(self, name: str, weight: np.ndarray) -> Tensors:
        yield name, weight[:, 0] if name.endswith("conv.conv.weight") else weight


class _Gemma(Layout):
    @property
    def context(self) -> int:
        return self.config.max_position_embeddings

    def add_settings(self) -> None:
        super().add_settings()
        self.writer.add_sliding_window(self.family.window)
        self.writer.add_rope_freq_base_swa(self.config.rope_parameters["sliding_attention"]["rope_theta"])
        if self.family.logit_softcap:
            self.writer.add_final_logit_softcapping(self.family.logit_softcap)


class Gemma3(_Gemma):
    def add_settings(self) -> None:
        super().add_settings()
        self.writer.add_sliding_window_pattern(self.family.full_attention_period())

    def tensors(self, name: str, weight: np.ndarray) -> Tensors:
        if name.endswith("norm.weight"):
            weight = weight.astype(np.float32) + 1
        if name.endswith("q_norm.weight"):
            # llama.cpp scales scores by the head size, but in the 27B model, which it knows by its 62 layers.
            assumed = self.family.hidden // self.family.heads if len(self.layers) == 62 else self.head_size
            weight = weight * np.float32(math.sqrt(assumed / self.config.query_pre_attn_scalar))
        yield name, weight


class Gemma4Layout(_Gemma):
    family: Gemma4

    @property
    def rotary_size(self) -> int:
        return self.head_size

    @property
    def key_heads(self) -> list[int]:
        return [layer.key_heads for layer in self.layers]

    def add_settings(self) -> None:
        super().add_settings()
        writer, family = self.writer, self.family
        writer.add_sliding_window_pattern([layer.kind == "sliding" for layer in self.layers])
        writer.add_shared_kv_layers(family.number("num_kv_shared_layers"))
        writer.add_embedding_length_per_layer_input(family.layer_input_width)
        for add in (writer.add_key_length_swa, writer.add_value_length_swa, writer.add_rope_dimension_count_swa):
            add(family.head_size)
        if self.layers[0].experts:
            writer.add_expert_count(family.number("num_experts"))
            writer.add_expert_used_count(family.number("top_k_experts"))
            writer.add_expert_feed_forward_length(family.number("moe_intermediate_size"))

    def add_rotary_scaling(self, kind: str) -> None:
        """The full layers rotate only their fastest pairs. The others' frequencies are divided down to nothing."""
        pairs = np.arange(self.head_size // 2)
        rotated = pairs < int(self.rope.get("partial_rotary_factor", 1) * len(pairs))
        divisors = np.where(rotated, self.rope.get("factor", 1.0), 1e30)
        self.writer.add_tensor("rope_freqs.weight", divisors.astype(np.float32))

    def tensors(self, name: str, weight: np.ndarray) -> Tensors:
        names = {
            "layer_scalar": "layer_output_scale.weight",
            "router.scale": "ffn_gate_inp.scale",
            "router.per_expert_scale": "ffn_down_exps.scale",
            "experts.gate_up_proj": "ffn_gate_up_exps.weight",
            "experts.down_proj": "ffn_down_exps.weight",
        }
        index, inner = layer_key(name) or (0, "")
        yield f"blk.{index}.{names[inner]}" if inner in names else name, weight


class Qwen35(Layout):
    def add_settings(self) -> None:
        super().add_settings()
        writer, config = self.writer, self.config
        writer.add_rope_dimension_sections([*self.rope.get("mrope_section", (11, 11, 10)), 0])
        writer.add_full_attention_interval(self.family.full_attention_period())
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)

    def tensors(self, name: str, weight: np.ndarray) -> Tensors:
        index, inner = layer_key(name) or (0, "")
        if not inner.startswith("linear_attn."):
            yield name, weight.astype(np.float32) + 1 if name.endswith("norm.weight") else weight
            return
        part = inner.removeprefix("linear_attn.")
        if part in ("in_proj_qkv.weight", "conv1d.weight"):  # queries, keys, and then values
            start = 2 * self.config.linear_num_key_heads * self.config.linear_key_head_dim
            weight = np.concatenate([weight[:start], self._tiled(weight[start:])]).reshape(len(weight), -1)
        elif part == "out_proj.weight":
            weight = self._tiled(weight.T).T
        elif part != "norm.weight":
            weight = self._tiled(weight)
        if part == "A_log":
            yield f"blk.{index}.ssm_a", -np.exp(weight.astype(np.float32))
        else:
            yield f"blk.{index}.ssm_dt.bias" if part == "dt_bias" else name, weight

    def _tiled(self, rows: np.ndarray) -> np.ndarray:
        """transformers keeps each key head's value heads together. llama.cpp goes round the key heads."""
        key_heads, value_heads = self.config.linear_num_key_heads, self.config.linear_num_value_heads
        return rows.reshape(key_heads, value_heads // key_heads, -1).swapaxes(0, 1).reshape(rows.shape)


LAYOUTS: dict[str, type[Layout]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4Layout,
    "granite": Granite,
    "lfm2": Lfm2,
    "llama": Llama,
    "phi3": Phi3,
    "qwen2": Layout,
    "qwen3": Layout,
    "qwen35": Qwen35,
    "smollm3": SmolLm3,
}


def _by_layer(values: list[int]) -> int | list[int]:
    return values[0] if len(set(values)) == 1 else values


def _llama3_divisors(rope: dict[str, Any], head_size: int) -> np.ndarray:
    """Llama 3 slows the slow rotations by `factor`, leaves the fast ones, and blends between them."""
    frequencies = rope["rope_theta"] ** -(np.arange(0, head_size, 2) / head_size)
    rotations = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    speed = np.interp(rotations, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1])
    return (1 / speed).astype(np.float32)
