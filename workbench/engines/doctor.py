"""Each engine's fast path against its plain one on this machine, on loss and gradients, with no download."""

import io
import json
import os
import platform
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from workbench.config.engine import EngineConfig
from workbench.data.examples import Example, TokenSequence
from workbench.data.images.processor import Processor
from workbench.data.packing import LEAST_SHARED, Pack, make_pack
from workbench.engines import check, load_engine
from workbench.engines.base import BaseEngine
from workbench.machine import choose_dtype

_TEXT = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "tie_word_embeddings": False,
}
# Qwen3.5-2B's heads, since MLX has kernels only for the published shapes.
_LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
_TOWER = {
    "depth": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_heads": 1,
    "out_hidden_size": 128,
    "patch_size": 4,
    "temporal_patch_size": 2,
    "spatial_merge_size": 2,
    "num_position_embeddings": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "deepstack_visual_indexes": [0],
}
_QWEN3 = _TEXT | {"model_type": "qwen3"}
_QWEN3_VL = {
    "model_type": "qwen3_vl",
    "image_token_id": 3,
    "text_config": _TEXT | {"model_type": "qwen3_vl_text"},
    "vision_config": _TOWER,
}


@dataclass(frozen=True)
class _Case:
    name: str
    model_config: dict[str, Any]
    settings: dict[str, Any] = field(default_factory=dict)
    prefix_length: int = LEAST_SHARED


_CASES = (
    _Case("full attention", _QWEN3),
    _Case("sliding windows", _TEXT | {"model_type": "mistral", "sliding_window": 12}),
    _Case("images", _QWEN3_VL, {"vision": "all"}),
    _Case("head size 128", _QWEN3 | {"head_dim": 128}),
    # Past 1,024 keys Metal changes kernels, and its backward pass works in several tiles.
    _Case("1,100 keys, depth first", _QWEN3 | {"head_dim": 128}, {"pack_tokens": 600}, prefix_length=1056),
    _Case("4 bits", _QWEN3, {"bits": 4}),
    _Case("linear attention", _TEXT | _LINEAR_ATTENTION | {"model_type": "qwen3_5_text"}),
)


@dataclass(frozen=True)
class Check:
    engine: str
    name: str
    passed: bool
    finding: str


def examine(engine: str) -> Iterator[Check]:
    """Each case in float32, and in the dtype that a run on this machine would choose."""
    with tempfile.TemporaryDirectory() as scratch:
        for number, case in enumerate(_CASES):
            for dtype in dict.fromkeys(["float32", choose_dtype("auto", engine)]):
                try:
                    model = _random_model(Path(scratch, str(number)), case.model_config, engine)
                    config = EngineConfig.from_dict({"model": model, "engine": engine, "dtype": dtype} | case.settings)
                    passed, finding = _compare_paths(config, case.prefix_length)
                except Exception as error:  # finding faults is the job
                    passed, finding = False, f"{type(error).__name__}: {error}"
                finding = " ".join(finding.replace(scratch, "…").replace(str(Path.home()), "~").split())
                yield Check(engine, f"{case.name}, {dtype}", passed, finding)


def environment() -> dict[str, str]:
    """The system, the libraries' versions and the variables that change kernels. It names no user and no path."""
    system = f"macOS {platform.mac_ver()[0]}" if platform.system() == "Darwin" else platform.system()
    found = {"system": f"{system}, {platform.machine()}", "python": platform.python_version()}
    for name in ("finetune-workbench", "mlx", "mlx-lm", "torch", "transformers", "peft", "bitsandbytes", "fla-core"):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    for name, value in sorted(os.environ.items()):
        if name.startswith(("AGX_", "MLX_", "PYTORCH_")) and value.replace(".", "").isdigit():
            found[name] = value
    return found


def _random_model(folder: Path, model_config: dict[str, Any], engine: str) -> Path:
    if not folder.exists():
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(model_config))
        settings = {"model": folder, "engine": engine, "method": "full", "from_scratch": True, "packing": "off"}
        load_engine(EngineConfig.from_dict(settings)).save(folder)
    return folder


def _compare_paths(config: EngineConfig, prefix_length: int) -> tuple[bool, str]:
    engine = load_engine(config)
    assert isinstance(engine, BaseEngine)
    if engine.check_fault:
        return False, f"on {engine.device}, at load, {engine.check_fault}"
    pack = check.tiny_tree(engine.architecture.vocabulary, prefix_length)
    if processor := Processor.load(config.model):
        pack = _after_an_image(pack, processor)
    found = check.Differences.between(*(engine.run_for_check(pack, fast, backward=True) for fast in (True, False)))
    # These small models round less than a published one, so their gradients are held to the tighter bound.
    passed = all(difference <= check.TOLERANCE[config.dtype] for difference in found)
    finding = f"log-probabilities differ by {found.logprobs:.1e} and gradients by {found.gradients:.1e}"
    return passed, f"on {engine.device}, {finding}"


def _after_an_image(pack: Pack, processor: Processor) -> Pack:
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 48, 3), np.uint8)).save(file := io.BytesIO(), "PNG")
    image = processor.image(file.getvalue())
    start = TokenSequence.prompt([image.token] * image.count, [image])
    return make_pack([Example((start.followed_by(sequence.tokens),)) for sequence in pack.sequences])
