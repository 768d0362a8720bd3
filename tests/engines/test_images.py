"""Vision-language models, against transformers' own: pixels in, its own positions, one sequence at a time."""

import functools
import json
import shutil

import numpy as np
import pytest
import torch

from tests.engines.reference import (
    assert_matches_library,
    assert_same,
    engine_pass,
    library_logits,
    library_model,
    trained_engine,
)
from tests.engines.test_sampling import replies
from tests.tiny import PLACEHOLDER, SEEING, VOCABULARY, image_bytes
from workbench.config.engine import EngineConfig
from workbench.data.examples import Example, TokenSequence
from workbench.data.images.processor import Processor
from workbench.data.packing import make_pack
from workbench.engines import image_features, load_engine, load_for_inference
from workbench.errors import InputError

SMALL_PIECES = {"recompute": "all", "block_size": 16, "chunk_size": 24, "loss_chunk": 7}


@functools.cache
def images(model):
    """The first two differ only in their pixels."""
    processor = Processor.load(model, 32)
    return [
        processor.image(image_bytes(seed, size)) for seed, size in enumerate([(32, 16), (32, 16), (16, 30), (9, 9)])
    ]


def sequence(*parts):
    """Of images, and of texts given as their seed and length. The last part is trained."""
    tokens = [
        np.random.default_rng(part[0]).integers(20, VOCABULARY, part[1])
        if isinstance(part, tuple)
        else [4, *[PLACEHOLDER] * part.count, 5]
        for part in parts
    ]
    shown = [part for part in parts if not isinstance(part, tuple)]
    return TokenSequence.prompt(np.concatenate(tokens[:-1]), shown).followed_by(tokens[-1])


def examples(model):
    wide, other, tall, small = images(model)
    system, question = (0, 20), (1, 17)
    every = [
        sequence(system, wide, question, (2, 5)),
        sequence(system, wide, question, (3, 7)),  # shares the image
        sequence(system, other, question, (2, 5)),  # the tokens of the first, but another image
        sequence(tall, (4, 3), small, wide, (5, 6)),
        sequence(system, question, (6, 4)),
    ]
    return [Example((tokens,), row) for row, tokens in enumerate(every)]


@pytest.mark.parametrize("family", SEEING)
@pytest.mark.parametrize(
    "settings",
    [{}, {"vision": "all"} | SMALL_PIECES, {"vision": "projector", "packing": "off", "recompute": "all"}],
    ids=["frozen", "all-leanest", "projector-plain"],
)
def test_families(engine_name, family_model, family, settings, tmp_path):
    model = family_model(family)
    assert_matches_library(trained_engine(model, engine_name, **settings), tmp_path, examples(model))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("idefics3", {"bits": 4, "vision": "projector", "layers": 1}),
        ("idefics3", {"method": "full", "vision": "all"}),
        ("qwen3_vl", {"bits": 4, "method": "dora", "vision": "all"}),
        ("qwen3_vl", {"method": "full", "vision": "all"}),
        ("qwen3_vl", {"layers": 1, "rope_scaling": "yarn", "rope_factor": 4}),
        ("qwen3_5_vl", {"method": "full", "vision": "projector"}),
    ],
    ids=str,
)
def test_methods(engine_name, family_model, family, settings, tmp_path):
    engine = trained_engine(family_model(family), engine_name, **settings)
    assert_matches_library(engine, tmp_path, examples(family_model(family)))
    names = " ".join(engine.gradients())
    assert ("connector" in names or "merger" in names) == ("vision" in settings)
    assert (".encoder." in names or ".blocks." in names) == (settings.get("vision") == "all")
    assert all("_model.layers." in name and "vision" not in name for name, _ in engine.base_weights())


def test_bfloat16_stays_near_float32(engine_name, family_model, tmp_path):
    engine = trained_engine(family_model("qwen3_vl"), engine_name, dtype="bfloat16", vision="all")
    assert_matches_library(engine, tmp_path, examples(family_model("qwen3_vl")), tolerance=0.1)


def test_the_loss_depends_on_the_image(engine_name, family_model):
    pack = make_pack(examples(family_model("idefics3")))
    first, _, third, *_ = pack.spread(trained_engine(family_model("idefics3"), engine_name).score(pack).logprobs)
    assert np.abs(first - third).max() > 0.01


@pytest.mark.parametrize(("vision", "room"), [("frozen", 10**6), ("frozen", 0), ("projector", 0)])
def test_a_frozen_tower_sees_each_image_once(engine_name, family_model, vision, room, monkeypatch):
    """With no room in memory, from the disk."""
    model, read, pixels = family_model("qwen3_vl"), [], Processor.pixels
    monkeypatch.setattr(Processor, "pixels", lambda self, image: read.append(image) or pixels(self, image))
    monkeypatch.setattr(image_features, "cache_bytes", lambda limit: room)
    engine = trained_engine(model, engine_name, vision=vision)
    first = engine_pass(engine, examples(model))
    engine.step(0.0)
    assert_same(engine_pass(engine, examples(model)), first, 1e-6)
    replies(engine, [examples(model)[0].sequences[0]] * 3, max_tokens=2)
    assert len(read) == 4


def test_a_full_cache_says_so_and_changes_nothing(family_model, monkeypatch, caplog):
    model = family_model("idefics3")
    expected = engine_pass(trained_engine(model, "torch"), examples(model))
    monkeypatch.setattr(image_features, "cache_bytes", lambda limit: 0)
    monkeypatch.setattr(image_features, "MOST_ON_DISK", 4000)
    engine = trained_engine(model, "torch")
    engine.score(make_pack(examples(model)))
    assert_same(engine_pass(engine, examples(model)), expected)
    assert caplog.text.count("cache of encoded images is full") == 1


@pytest.mark.parametrize("vision", ["projector", "all"])
def test_features_follow_the_weights(engine_name, family_model, vision, tmp_path):
    model = family_model("idefics3")
    engine = load_engine(EngineConfig(model=model, engine=engine_name, dtype="float32", vision=vision), longest=256)
    pack = make_pack(examples(model))
    base = engine.score(pack).logprobs
    engine_pass(engine, examples(model))
    engine.step(0.03)
    np.testing.assert_allclose(engine.score(pack, reference=True).logprobs, base, atol=1e-4)
    assert_matches_library(engine, tmp_path, examples(model))
    for_chat = load_for_inference(tmp_path, engine_name, "float32")
    np.testing.assert_allclose(for_chat.score(pack, reference=True).logprobs, base, atol=1e-4)
    np.testing.assert_allclose(for_chat.score(pack).logprobs, engine.score(pack).logprobs, atol=1e-4)


@torch.no_grad()
def greedy(model, prompt, count=5):
    for _ in range(count):
        logits = library_logits(model, prompt)[-1]
        assert logits.argmax() != PLACEHOLDER
        prompt = prompt.followed_by([logits.argmax().item()])
    return prompt.tokens[-count:].tolist()


@pytest.mark.parametrize("family", SEEING)
def test_replies_equal_the_librarys_in_a_batch_and_over_turns(engine_name, family_model, family, tmp_path):
    engine = trained_engine(family_model(family), engine_name)
    model, (wide, other, tall, _) = library_model(engine, tmp_path), images(family_model(family))
    first, _, *rest = (example.sequences[0] for example in examples(family_model(family)))
    whole = [greedy(model, prompt) for prompt in (first, *rest)]
    stop = whole[2][1]
    expected = [reply[: reply.index(stop) + 1] if stop in reply else reply for reply in [*whole, whole[0]]]
    assert replies(engine, [first, *rest, first], max_tokens=5, stop_tokens=(stop,)) == expected

    assert replies(engine, [first], max_tokens=5) == whole[:1]
    on = first.followed_by([*whole[0], 30, 31])
    more = sequence(tall, (7, 3))
    with_more = TokenSequence.prompt(np.append(on.tokens, more.tokens), [wide, tall])
    swapped = TokenSequence.prompt(with_more.tokens, [other, tall])
    for turn in (on, with_more, swapped):
        assert replies(engine, [turn], max_tokens=5) == [greedy(model, turn)]


def test_a_placeholder_that_the_model_wrote_is_a_token(engine_name, family_model):
    model = family_model("qwen3_vl")
    pack = make_pack([Example((examples(model)[0].sequences[0].followed_by([PLACEHOLDER, 40, 41]),))])
    fast, plain = (trained_engine(model, engine_name, packing=kind).score(pack).logprobs for kind in ("tree", "off"))
    np.testing.assert_allclose(fast, plain, atol=1e-4)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_a_quantized_checkpoint_in_the_layout_of_mlx_vlm(family_model, family, tmp_path):
    mx = pytest.importorskip("mlx.core")
    folder, weights = shutil.copytree(family_model(family), tmp_path / "model"), {}
    renamed = {"model.text_model": "language_model", "model.language_model": "language_model.model"}
    renamed |= {"lm_head": "language_model.lm_head", "model.visual": "vision_tower", "model.": ""}
    for name, array in mx.load(family_model(family) / "model.safetensors").items():
        name = next(name.replace(old, new, 1) for old, new in renamed.items() if name.startswith(old))
        if array.ndim == 2:
            parts = (name, name.replace(".weight", ".scales"), name.replace(".weight", ".biases"))
            weights |= zip(parts, mx.quantize(array, group_size=32, bits=8), strict=True)
        else:
            weights[name] = array.moveaxis(1, -1) if array.ndim > 3 else array
    mx.save_safetensors(folder / "model.safetensors", weights)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization": {"group_size": 32, "bits": 8}}))
    pack = make_pack(examples(family_model(family)))
    found, original = (trained_engine(model, "mlx").score(pack).logprobs for model in (folder, family_model(family)))
    assert 0 < np.abs(found - original).max() < 0.1


def test_a_text_model_refuses_images(engine_name, family_model, tiny_model):
    with pytest.raises(InputError, match="takes no images"):
        trained_engine(tiny_model, engine_name).score(make_pack(examples(family_model("idefics3"))))
    with pytest.raises(InputError, match="no vision tower"):
        trained_engine(tiny_model, engine_name, vision="projector")
