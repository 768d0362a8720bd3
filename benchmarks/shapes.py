"""The models of the benchmarks: SmolLM2 as published, and Qwen2.5's shapes with random weights."""

import json
import math
from collections.abc import Callable
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from workbench.config.engine import EngineConfig
from workbench.engines.adapter import new_adapter, write_adapter
from workbench.models import model_config, model_folder
from workbench.models.architecture import Architecture, Shapes
from workbench.paths import home
from workbench.storage import new_folder

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Hidden size, MLP size, layers, heads, key-value heads, tied embeddings.
QWEN = {
    "qwen-0.5b": (896, 4864, 24, 14, 2, True),
    "qwen-3b": (2048, 11008, 36, 16, 2, True),
    "qwen-7b": (3584, 18944, 28, 28, 4, False),
    "qwen-toy": (128, 256, 2, 2, 1, True),  # to try a benchmark out
}


def model(name: str) -> Path:
    if name in QWEN:
        return made_once(name, lambda folder: _write_qwen(folder, *QWEN[name]))
    return model_folder(SMOLLM2 if name == "smollm2" else name)


def made_once(name: str, write: Callable[[Path], None]) -> Path:
    folder = home() / "benchmarks" / name
    if not folder.exists():
        with new_folder(folder) as scratch:
            write(scratch)
    return folder


def random_matrices(largest: int) -> Callable[..., np.ndarray]:
    """Draws by shape. Billions of new numbers would take minutes, so each matrix is a stretch of one pool."""
    random = np.random.default_rng(0)
    pool = np.resize((random.standard_normal(8_000_009, np.float32) * 0.02).astype(ml_dtypes.bfloat16), largest + 2**23)
    return lambda *shape: pool[random.integers(2**23) :][: math.prod(shape)].reshape(shape)


def first_adapter(name: str) -> Path:
    """The adapter that our run starts from, for the peers to start from too."""

    def write(folder: Path) -> None:
        base = str(model(name))
        layers = _linear_layers(Architecture.from_config(model_config(base)))
        write_adapter(new_adapter(layers, EngineConfig(model=base)), folder, layers)

    return made_once(f"{name.replace('/', '-')}-adapter", write)


def _linear_layers(architecture: Architecture) -> Shapes:
    return {
        f"model.layers.{index}.{owner}.{name}": shape
        for index, layer in enumerate(architecture.layers)
        for owner, shapes in (("self_attn", layer.attention), ("mlp", layer.mlp))
        for name, shape in shapes.items()
    }


def _write_qwen(folder: Path, hidden: int, mlp: int, layers: int, heads: int, key_heads: int, tied: bool) -> None:
    config = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "dtype": "bfloat16", "vocab_size": 151936}
    config |= {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers, "hidden_act": "silu"}
    config |= {"num_attention_heads": heads, "num_key_value_heads": key_heads, "tie_word_embeddings": tied}
    config |= {"rms_norm_eps": 1e-6, "rope_theta": 1e6, "max_position_embeddings": 131072, "eos_token_id": 2}
    (folder / "config.json").write_text(json.dumps(config, indent=2))

    draw, number = random_matrices(151936 * hidden), ml_dtypes.bfloat16
    weights = {"model.embed_tokens.weight": draw(151936, hidden), "model.norm.weight": np.ones(hidden, number)}
    if not tied:
        weights["lm_head.weight"] = draw(151936, hidden)
    for name, shape in _linear_layers(Architecture.from_config(config)).items():
        weights[f"{name}.weight"] = draw(*shape)
        if name.endswith(("q_proj", "k_proj", "v_proj")):
            weights[f"{name}.bias"] = draw(shape[0])
    for index in range(layers):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            weights[f"model.layers.{index}.{norm}.weight"] = np.ones(hidden, number)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
