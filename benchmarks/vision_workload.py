"""The models and examples of `benchmarks.vision`. Text is random tokens, so neither side needs a real tokenizer."""

import io
import json
import re
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

from benchmarks import shapes
from benchmarks.case import Case
from workbench.data.examples import Example, TokenSequence
from workbench.data.images.processor import Processor
from workbench.engines.adapter import PREFIX, A, Adapter, B, read_adapter, write_adapter
from workbench.models import model_config, model_folder
from workbench.models.architecture import Architecture

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
EPOCHS, ANSWER = 3, 8  # an example's last tokens are its answer, and the others its question
SPECIAL = {
    "idefics3": {"<global-img>": 49152, "<fake_token_around_image>": 49189, "<image>": 49190},
    "qwen3_vl": {"<|vision_start|>": 151652, "<|vision_end|>": 151653, "<|image_pad|>": 151655},
}
IMAGE = {"idefics3": (512, 384), "qwen3_vl": (768, 576)}  # one tile; 432 tokens
# The language model's hidden size, MLP size, layers, heads and key-value heads; the tower's width, heads and depth.
QWEN = {"qwen3-vl-2b": (2048, 6144, 28, 16, 8, 1024, 16, 24), "qwen3-vl-toy": (64, 128, 4, 2, 1, 32, 1, 4)}


def model(name: str) -> Path:
    if name in QWEN:
        return shapes.made_once(name, lambda folder: _write_qwen(folder, *QWEN[name]))
    return model_folder(name)


def first_adapter(base: str) -> Path:
    """For both sides to start from: that of `shapes`, under the names that a model with a tower has."""
    text = shapes.first_adapter(base)

    def write(folder: Path) -> None:
        prefix, given = Architecture.from_config(model_config(base)).prefix, read_adapter(text)
        weights = {
            name.replace(".model.layers.", f".{prefix}layers."): weight for name, weight in given.weights.items()
        }
        adapter = Adapter(given.settings, weights)
        layers = {
            name: (len(weights[PREFIX + name + B]), weights[PREFIX + name + A].shape[1]) for name in adapter.layers
        }
        write_adapter(adapter, folder, layers)

    return shapes.made_once(f"{text.name}-seeing", write)


def with_images(case: Case, steps: list[list[Example]]) -> list[list[Example]]:
    """Each example gets an image of its own. SFT's timed steps are three epochs over examples not seen before."""
    kind = model_config(case.model)["model_type"]
    processor = Processor.of(model_config(case.model))
    distinct = case.warm_up + (case.timed // EPOCHS if case.task == "sft" else case.timed)
    random = np.random.default_rng(0)

    def illustrated(example: Example) -> Example:
        blots = Image.fromarray(random.integers(0, 256, (12, 16, 3), np.uint8)).resize(IMAGE[kind])
        blots.save(file := io.BytesIO(), "JPEG", quality=90)
        image, words = processor.image(file.getvalue()), example.sequences[0].tokens
        text = opening(kind, processor.text(image))
        start = [SPECIAL[kind][name] for name in re.findall(r"<.*?>", text)]
        prompt = TokenSequence.prompt([*start, *words[:-ANSWER]], [image])
        return Example((prompt.followed_by(words[-ANSWER:]),))

    steps = [[illustrated(example) for example in step] for step in steps[:distinct]]
    return steps + steps[case.warm_up :] * (EPOCHS - 1) if case.task == "sft" else steps


def opening(kind: str, image: str) -> str:
    """What the model's chat template writes around an image."""
    return f"<|vision_start|>{image}<|vision_end|>" if kind == "qwen3_vl" else image


def _write_qwen(folder: Path, *sizes: int) -> None:
    hidden, mlp, layers, heads, key_heads, width, tower_heads, depth = sizes
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    text = {"model_type": "qwen3_vl_text", "vocab_size": 151936, "hidden_size": hidden, "intermediate_size": mlp}
    text |= {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": key_heads}
    text |= {"head_dim": 128, "rms_norm_eps": 1e-6, "max_position_embeddings": 262144, "eos_token_id": 2}
    tower: dict[str, object] = {
        "depth": depth,
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_heads": tower_heads,
    }
    tower |= {"patch_size": 16, "temporal_patch_size": 2, "spatial_merge_size": 2, "num_position_embeddings": 2304}
    tower |= {"out_hidden_size": hidden, "deepstack_visual_indexes": [depth * part // 4 - 1 for part in (1, 2, 3)]}
    config = {"model_type": "qwen3_vl", "dtype": "bfloat16", "tie_word_embeddings": True, "image_token_id": 151655}
    config |= {"architectures": ["Qwen3VLForConditionalGeneration"], "text_config": text | {"rope_parameters": rope}}
    config |= {"vision_config": tower | {"hidden_act": "gelu_pytorch_tanh"}}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    images = {"image_processor_type": "Qwen2VLImageProcessor", "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(images | {"patch_size": 16, "merge_size": 2}))

    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    with torch.device("meta"):
        empty = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder))
    sample = shapes.random_matrices(151936 * hidden)
    weights = {name: sample(*weight.shape) for name, weight in empty.named_parameters()}
    weights |= {name: np.ones_like(weight) for name, weight in weights.items() if re.search(r"norm\d?\.weight", name)}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
