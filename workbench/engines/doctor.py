"""Each engine's fast path against its plain one on this machine, on loss and gradients, with no download."""

import io
import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from workbench.config.engine import EngineConfig
from workbench.data.examples import Example, TokenSequence
from workbench.data.images.processor import Processor
from workbench.data.packing import Pack, make_pack
from workbench.engines import check, load_engine
from workbench.machine import choose_dtype

_SHAPE = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 64}
_SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
_TEXT = _SHAPE | {"initializer_range": 0.1, "rms_norm_eps": 1e-6, "rope_theta": 1e4, "tie_word_embeddings": False}
_TOWER = {"depth": 2, "hidden_size": 64, "intermediate_size": 128, "num_heads": 1, "out_hidden_size": 128}
_TOWER |= {"patch_size": 4, "temporal_patch_size": 2, "spatial_merge_size": 2, "num_position_embeddings": 16}
_KINDS: dict[str, dict[str, object]] = {
    "full attention": {"model_type": "qwen3", **_TEXT},
    "sliding windows": {"model_type": "mistral", "sliding_window": 12, **_TEXT},
    "images": {
        "model_type": "qwen3_vl",
        "image_token_id": 3,
        "text_config": {"model_type": "qwen3_vl_text", **_TEXT},
        "vision_config": {"hidden_act": "gelu_pytorch_tanh", "deepstack_visual_indexes": [0], **_TOWER},
    },
}


@dataclass(frozen=True)
class Check:
    engine: str
    name: str
    passed: bool
    finding: str


def examine(engine: str) -> Iterator[Check]:
    with tempfile.TemporaryDirectory() as scratch:
        for kind, family in _KINDS.items():
            for dtype in dict.fromkeys(["float32", choose_dtype("auto", engine)]):
                try:
                    model = _random_model(Path(scratch, kind), family, engine)
                    device, values, gradients = _differences(
                        EngineConfig.from_dict({"model": model, "engine": engine, "dtype": dtype})
                    )
                    passed = values <= check.TOLERANCE[dtype] and gradients <= check.TOLERANCE[dtype]
                    finding = f"on {device}, log-probabilities differ by {values:.1e} and gradients by {gradients:.1e}"
                except Exception as error:  # finding faults is the job
                    passed, finding = False, f"{type(error).__name__}: {error}"
                yield Check(engine, f"{kind}, {dtype}", passed, finding)


def _random_model(folder: Path, family: dict[str, object], engine: str) -> Path:
    if not folder.exists():
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(family))
        settings = {"model": folder, "engine": engine, "method": "full", "from_scratch": True, "packing": "off"}
        load_engine(EngineConfig.from_dict(settings)).save(folder)
    return folder


def _after_an_image(pack: Pack, processor: Processor) -> Pack:
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 48, 3), np.uint8)).save(file := io.BytesIO(), "PNG")
    image = processor.image(file.getvalue())
    start = TokenSequence.prompt([image.token] * image.count, [image])
    return make_pack([Example((start.followed_by(sequence.tokens),)) for sequence in pack.sequences])


def _differences(config: EngineConfig) -> tuple[str, float, float]:
    pack, results = check.tiny_tree(_SHAPE["vocab_size"]), []
    if processor := Processor.load(config.model):
        pack, config = _after_an_image(pack, processor), config.replace(vision="all")
    for packing in ("tree", "off"):
        engine = load_engine(config.replace(packing=packing))
        if engine.config.packing != packing:
            raise RuntimeError("the fast path failed its check at load, so training would run unpacked")
        logprobs = engine.forward_backward(pack, pack.collect([1.0] * len(pack.sequences)))()
        results.append((logprobs, np.concatenate([array.ravel() for _, array in sorted(engine.gradients().items())])))
    values, gradients = (check.difference(fast, plain) for fast, plain in zip(*results, strict=True))
    return engine.device, values, gradients
