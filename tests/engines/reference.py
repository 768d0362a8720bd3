"""What the engines are held against: each sequence alone, through transformers and PEFT with nothing of ours."""

import copy
import re

import numpy as np
import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.tiny import VOCABULARY
from workbench.config.engine import EngineConfig
from workbench.data.examples import Example, TokenSequence
from workbench.data.images.processor import Processor
from workbench.data.packing import make_packs
from workbench.engines import load_engine
from workbench.models.vision import is_trained


def sample_examples(seed=0, scale=1):
    """A shared prefix with nested branches, a duplicate, a prefix of another, and a stranger."""
    random = np.random.default_rng(seed)

    def tokens(size):
        return random.integers(3, VOCABULARY, size * scale)

    system, question = tokens(20), tokens(19)
    first = np.concatenate([system, question, tokens(9)])
    every = [first, first, first[: 44 * scale], np.concatenate([system, question, tokens(5)])]
    every += [np.concatenate([system, tokens(23)]), tokens(14)]
    return [Example((TokenSequence(ids, random.random(len(ids)) < 0.6),), row) for row, ids in enumerate(every)]


def trained_engine(model, engine, **settings):
    """An engine whose adapter already does something: with B at zero, A would have no gradient."""
    config = EngineConfig(**{"model": model, "engine": engine, "dtype": "float32", "rank": 4} | settings)
    loaded = load_engine(config, longest=256)
    assert loaded.config.packing == config.packing or not loaded.architecture.has_fast_path
    if config.method != "full":
        random, state = np.random.default_rng(1), loaded.state()
        for name in sorted(state):
            if name.startswith("weights/") and "lora_A" not in name:
                state[name] = state[name] + random.normal(0, 0.03, state[name].shape).astype(np.float32)
        loaded.load_state(state)
    return loaded


def engine_pass(engine, examples, budget=10_000):
    """The mean loss and its gradients."""
    count, loss = sum(example.trained_tokens for example in examples), 0.0
    for pack in make_packs(examples, budget, share=engine.config.packing == "tree"):
        weights = pack.collect([1 / count] * len(pack.sequences))
        loss -= float(engine.forward_backward(pack, weights)() @ weights)
    return loss, engine.gradients()


def library_model(engine, folder):
    """What the engine saves, as its consumers load it."""
    folder.mkdir(exist_ok=True)
    engine.save(folder)
    if engine.architecture.vision:
        Processor.load(engine.folder).save(folder)
    maker = AutoModelForImageTextToText if engine.architecture.vision else AutoModelForCausalLM
    if engine.config.method == "full":
        model = maker.from_pretrained(folder, dtype=torch.float32)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(is_trained(name, engine.config))
        return model
    # transformers' default attention leaves a soft cap out.
    eager = {"attn_implementation": "eager"} if engine.model_config.get("attn_logit_softcapping") else {}
    config = AutoConfig.for_model(**copy.deepcopy(engine.model_config))
    base = maker.from_pretrained(engine.config.model, config=config, dtype=torch.float32, **eager)
    for name, weight in engine.base_weights():
        _place_of(base, name).copy_(torch.tensor(weight))
    return PeftModel.from_pretrained(base, folder, is_trainable=True).eval()


def _place_of(model, name):
    """Of a checkpoint's weight. In memory, transformers stacks the experts, and joins their gates and ups."""
    if not (match := re.fullmatch(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight", name)):
        return model.get_parameter(name).data
    experts, number, kind = model.get_submodule(match[1]), int(match[2]), match[3]
    return (
        experts.down_proj.data[number] if kind == "down" else experts.gate_up_proj.data[number].chunk(2)[kind == "up"]
    )


def library_logits(model, sequence):
    """With pixels, and with the positions that the library works out from them."""
    given = {"input_ids": torch.tensor(sequence.tokens)[None].long()}
    if sequence.images:
        processor, tiled = Processor.load(model.name_or_path), not sequence.images[0].columns
        pixels = torch.from_numpy(np.concatenate([processor.pixels(image) for image in sequence.images]))
        given["pixel_values"] = pixels[None] if tiled else pixels
        if not tiled:
            patch = model.config.vision_config.patch_size
            grids = [(1, image.height // patch, image.width // patch) for image in sequence.images]
            given["image_grid_thw"] = torch.tensor(grids)
            given["mm_token_type_ids"] = (given["input_ids"] == model.config.image_token_id).long()
    return model(**given).logits[0]


def library_logprobs(model, sequence):
    sequence = sequence.truncated(np.flatnonzero(sequence.trained)[-1] + 1)
    tokens = torch.tensor(sequence.tokens).long()
    every = library_logits(model, sequence.truncated(len(tokens) - 1)).log_softmax(-1)
    return every.gather(1, tokens[1:, None])[:, 0][torch.tensor(sequence.trained[1 : len(tokens)])]


def library_pass(model, examples):
    logprobs = [library_logprobs(model, sequence) for example in examples for sequence in example.sequences]
    loss = -torch.cat(logprobs).mean()
    loss.backward()
    gradients = {
        name.replace(".default", "").replace("magnitude_vector.weight", "magnitude_vector"): parameter.grad.numpy()
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }
    return loss.item(), gradients


def assert_same(actual, expected, tolerance=1e-4):
    assert abs(actual[0] - expected[0]) <= tolerance * abs(expected[0])
    assert actual[1].keys() == expected[1].keys()
    total = np.sqrt(sum(np.sum(gradient**2) for gradient in expected[1].values()))
    assert total > 0
    for name, gradient in expected[1].items():
        # A gradient that is zero but for rounding, such as a key's bias has, is judged against the whole.
        error = np.linalg.norm(actual[1][name] - gradient) / max(np.linalg.norm(gradient), 0.003 * total)
        assert error <= tolerance, f"{name} is off by {error:.1e}"


def assert_matches_library(engine, folder, examples=None, budget=10_000, tolerance=1e-4):
    examples = examples or sample_examples()
    expected = library_pass(library_model(engine, folder), examples)
    assert_same(engine_pass(engine, examples, budget), expected, tolerance)
