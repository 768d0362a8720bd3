"""The models of the benchmarks: SmolLM2 as published, and larger models' shapes with random weights."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from benchmarks.case import stored
from workbench.config.engine import EngineConfig
from workbench.engines.adapter import new_adapter, write_adapter
from workbench.models import model_folder
from workbench.models.architecture import Architecture, Shapes
from workbench.storage import new_folder

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
Config = dict[str, Any]


def _config(model_type: str, hidden: int, mlp: int, layers: int, heads: int, key_heads: int, **more: Any) -> Config:
    config = {"model_type": model_type, "dtype": "bfloat16", "vocab_size": 151936, "tie_word_embeddings": True}
    config |= {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers, "hidden_act": "silu"}
    config |= {"num_attention_heads": heads, "num_key_value_heads": key_heads, "rms_norm_eps": 1e-6, "rope_theta": 1e6}
    return config | {"max_position_embeddings": 131072, "eos_token_id": 2} | more


def _qwen2(*sizes: int, **more: Any) -> Config:
    return _config("qwen2", *sizes, architectures=["Qwen2ForCausalLM"], **more)


def _qwen3_5(*sizes: int, value_heads: int) -> Config:
    linear = {"linear_num_key_heads": 16, "linear_num_value_heads": value_heads, "linear_conv_kernel_dim": 4}
    linear |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "full_attention_interval": 4}
    rope = {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
    return _config("qwen3_5_text", *sizes, vocab_size=248320, head_dim=256, rope_parameters=rope, **linear)


# Hidden size, MLP size, layers, heads, key-value heads.
SHAPES = {
    "qwen-0.5b": _qwen2(896, 4864, 24, 14, 2),
    "qwen-3b": _qwen2(2048, 11008, 36, 16, 2),
    "qwen-7b": _qwen2(3584, 18944, 28, 28, 4, tie_word_embeddings=False),
    "qwen3.5-2b": _qwen3_5(2048, 6144, 24, 8, 2, value_heads=16),
    "qwen3.5-4b": _qwen3_5(2560, 9216, 32, 16, 4, value_heads=32),
    "smollm3-3b": _config("smollm3", 2048, 11008, 36, 16, 4, vocab_size=128256, no_rope_layer_interval=4),
    # StarCoder2-3B has no family's file, and takes the general fast path.
    "starcoder2-3b": _config("starcoder2", 3072, 12288, 30, 24, 2, vocab_size=49152, sliding_window=4096)
    | {"hidden_act": "gelu_pytorch_tanh", "bos_token_id": 1},
    # To try a benchmark out.
    "starcoder2-toy": _config("starcoder2", 128, 256, 2, 2, 1, vocab_size=49152, sliding_window=4096, bos_token_id=1),
    "qwen-toy": _qwen2(128, 256, 2, 2, 1),
    "qwen3.5-toy": _qwen3_5(128, 256, 4, 2, 1, value_heads=16),
}


def model(name: str) -> Path:
    if name in SHAPES:
        return made_once(name, lambda folder: _write_model(folder, SHAPES[name]))
    return model_folder(SMOLLM2 if name == "smollm2" else name)


def made_once(name: str, write: Callable[[Path], None]) -> Path:
    folder = stored(name)
    if not folder.exists():
        with new_folder(folder) as scratch:
            write(scratch)
    return folder


def random_matrices(largest: int) -> Callable[..., np.ndarray]:
    """Takes a shape. Billions of new numbers would take minutes, so each matrix is a stretch of one pool."""
    random = np.random.default_rng(0)
    pool = np.resize((random.standard_normal(8_000_009, np.float32) * 0.02).astype(ml_dtypes.bfloat16), largest + 2**23)
    return lambda *shape: pool[random.integers(2**23) :][: math.prod(shape)].reshape(shape)


def first_adapter(name: str) -> Path:
    """The adapter that our run starts from, for the peers to start from too."""

    def write(folder: Path) -> None:
        base = str(model(name))
        architecture = Architecture.of(base)
        layers = _linear_layers(architecture)
        write_adapter(new_adapter(layers, EngineConfig(model=base), architecture.family), folder, layers)

    return made_once(f"{name.replace('/', '-')}-adapter", write)


def _linear_layers(architecture: Architecture) -> Shapes:
    return {
        f"model.layers.{index}.{name if '.' in name else f'{owner}.{name}'}": shape
        for index, layer in enumerate(architecture.layers)
        for owner, shapes in (
            ("linear_attn" if layer.kind == "linear" else "self_attn", layer.attention),
            ("mlp", layer.mlp),
        )
        for name, shape in shapes.items()
    }


def _random_weights_of_any_model(config: Config, sample: Callable[..., np.ndarray]) -> dict[str, np.ndarray]:
    """transformers tells their names and shapes."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    return {
        name: np.ones(weight.shape, ml_dtypes.bfloat16) if name.endswith("norm.weight") else sample(*weight.shape)
        for name, weight in empty.named_parameters()
    }


def _write_model(folder: Path, config: Config) -> None:
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    architecture, hidden = Architecture.from_config(config), config["hidden_size"]
    sample = random_matrices(config["vocab_size"] * hidden)

    if architecture.path != "tuned":
        save_file(_random_weights_of_any_model(config, sample), folder / "model.safetensors", {"format": "pt"})
        return

    def norm(size: int) -> np.ndarray:
        """Qwen3.5 adds one to its norms' weights."""
        return np.full(size, 0 if "linear_key_head_dim" in config else 1, ml_dtypes.bfloat16)

    weights = {"model.embed_tokens.weight": sample(config["vocab_size"], hidden), "model.norm.weight": norm(hidden)}
    if not config["tie_word_embeddings"]:
        weights["lm_head.weight"] = sample(config["vocab_size"], hidden)
    for name, shape in _linear_layers(architecture).items():
        weights[f"{name}.weight"] = sample(*shape)
        if config["model_type"] == "qwen2" and name.endswith(("q_proj", "k_proj", "v_proj")):
            weights[f"{name}.bias"] = sample(shape[0])
    for index, layer in enumerate(architecture.layers):
        small = {"input_layernorm.weight": norm(hidden), "post_attention_layernorm.weight": norm(hidden)}
        if layer.kind == "linear":
            heads, ones = config["linear_num_value_heads"], np.ones(config["linear_value_head_dim"], ml_dtypes.bfloat16)
            small["linear_attn.conv1d.weight"] = sample(layer.attention["in_proj_qkv"][0], 1, 4)
            small |= {"linear_attn.A_log": sample(heads), "linear_attn.dt_bias": sample(heads)}
            small["linear_attn.norm.weight"] = ones
        elif "linear_key_head_dim" in config:
            small |= {f"self_attn.{part}_norm.weight": norm(config["head_dim"]) for part in "qk"}
        weights |= {f"model.layers.{index}.{name}": array for name, array in small.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
