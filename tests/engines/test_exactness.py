"""Every fast path against one-by-one passes through the plain library model, on loss and gradients."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.engines.reference import assert_matches_library, assert_same, engine_pass, sample_examples, trained_engine
from tests.tiny import TUNED, make_model
from workbench.config.engine import EngineConfig
from workbench.data.examples import Example, TokenSequence
from workbench.data.packing import make_pack
from workbench.engines import load_engine
from workbench.engines.memory import Plan

SMALL_PIECES = {"block_size": 16, "chunk_size": 24, "loss_chunk": 7}


@pytest.mark.parametrize("family", TUNED)
@pytest.mark.parametrize(
    "settings",
    [{}, {"recompute": "mlp", "pack_tokens": 40} | SMALL_PIECES, {"recompute": "all"} | SMALL_PIECES],
    ids=["fastest", "between", "leanest"],
)
def test_families(engine_name, family_model, family, settings, tmp_path):
    assert_matches_library(trained_engine(family_model(family), engine_name, **settings), tmp_path)


@pytest.mark.parametrize("packing", ["tree", "flat", "off"])
@pytest.mark.parametrize("budget", [50, 10_000])
def test_packing_and_the_cut_into_packs(engine_name, tiny_model, packing, budget, tmp_path):
    assert_matches_library(trained_engine(tiny_model, engine_name, packing=packing), tmp_path, budget=budget)


@pytest.mark.parametrize("family", ["gemma3", "deepseek_v3"])
def test_sequences_of_one_length(engine_name, family_model, family, tmp_path):
    random = np.random.default_rng(0)
    examples = [Example((TokenSequence(random.integers(3, 100, size), np.ones(size)),)) for size in [30] * 5 + [9]]
    assert_matches_library(trained_engine(family_model(family), engine_name, chunk_size=100), tmp_path, examples)


@pytest.mark.parametrize("family", ["gpt2", "gpt_bigcode", "starcoder2"])
@pytest.mark.parametrize("settings", [{}, {"recompute": "all"} | SMALL_PIECES, {"method": "full"}], ids=str)
def test_other_families_train_packed_through_the_librarys_layers(engine_name, family_model, family, settings, tmp_path):
    engine = trained_engine(family_model(family), engine_name, **settings)
    assert (engine.architecture.path, engine.config.packing) == ("general", "tree")
    assert_matches_library(engine, tmp_path)


@pytest.mark.parametrize("recompute", ["none", "all"])
def test_other_recurrences_train_unpacked_and_say_so(engine_name, family_model, recompute, tmp_path, caplog):
    engine = trained_engine(family_model("mamba"), engine_name, recompute=recompute, targets=("in_proj", "x_proj"))
    assert engine.config.packing == "off"
    assert "one example at a time" in caplog.text
    assert_matches_library(engine, tmp_path)


@pytest.mark.parametrize("recompute", ["none", "alternate", "attention", "mlp", "full-layers", "sliding-layers"])
def test_recomputation(engine_name, family_model, recompute, tmp_path):
    engine = trained_engine(family_model("gemma3"), engine_name, recompute=recompute, **SMALL_PIECES)
    assert_matches_library(engine, tmp_path)


def test_each_layer_recomputes_in_its_own_way(engine_name, family_model, tmp_path, monkeypatch):
    monkeypatch.setattr(Plan, "recomputed", lambda *_: ("all", "mlp", "mlp", "none"))
    assert_matches_library(trained_engine(family_model("gemma4"), engine_name, **SMALL_PIECES), tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "dora"},
        {"method": "full"},
        {"method": "full", "recompute": "all"} | SMALL_PIECES,
        {"method": "full", "packing": "off"},
        {"method": "full", "from_scratch": True},
        {"targets": ("q_proj", "v_proj")},
        {"targets": ("down_proj",), "layers": 1, "alpha": 3},
        {"bits": 4},
        {"bits": 8},
        {"bits": 4, "packing": "off"},
        {"bits": 4, "method": "dora", "recompute": "all"} | SMALL_PIECES,
        {"rope_scaling": "yarn", "rope_factor": 4},
        {"rope_scaling": "linear", "rope_factor": 4},
        {"rope_scaling": "ntk", "rope_factor": 4},
    ],
    ids=str,
)
def test_methods(engine_name, family_model, settings, tmp_path):
    assert_matches_library(trained_engine(family_model("qwen3"), engine_name, **settings), tmp_path)


@pytest.mark.parametrize(("family", "bits"), [("qwen3_moe", 4), ("qwen3_moe", 8), ("deepseek_v3", 4)])
def test_quantized_experts(engine_name, family_model, family, bits, tmp_path):
    engine = trained_engine(family_model(family), engine_name, bits=bits, recompute="all", **SMALL_PIECES)
    original, weights = load_file(family_model(family) / "model.safetensors"), dict(engine.base_weights())
    experts = [name for name in original if ".experts." in name]
    assert experts and not any(".experts." in name for name in engine.linear_layers())
    for name in experts:
        assert 0.001 < np.linalg.norm(weights[name] - original[name]) / np.linalg.norm(original[name]) < 0.12
    assert_matches_library(engine, tmp_path)


def test_full_fine_tuning_with_tied_embeddings(engine_name, tiny_model, tmp_path):
    assert_matches_library(trained_engine(tiny_model, engine_name, method="full"), tmp_path)


def test_linear_attention_over_several_of_its_chunks(engine_name, family_model, tmp_path):
    engine = trained_engine(family_model("qwen3_5"), engine_name)
    assert_matches_library(engine, tmp_path, sample_examples(scale=4))


def test_long_rope_turns_each_sequence_by_its_own_length(engine_name, tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 500.0, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    model = make_model(tmp_path / "model", "phi3", rope_parameters=rope, original_max_position_embeddings=44)
    assert_matches_library(trained_engine(model, engine_name, packing="flat"), tmp_path / "saved")
    assert load_engine(EngineConfig(model=model, engine=engine_name), longest=45).config.packing == "flat"


@pytest.mark.parametrize("packing", ["tree", "off"])
def test_weights_may_depend_on_the_logprobs(engine_name, tiny_model, packing):
    pack = make_pack(sample_examples())
    by_function, by_array = (trained_engine(tiny_model, engine_name, packing=packing) for _ in range(2))
    first = by_function.forward_backward(pack, lambda logprobs: np.sin(logprobs))()
    second = by_array.forward_backward(pack, np.sin(by_array.score(pack).logprobs))()
    assert_same((first.sum(), by_function.gradients()), (second.sum(), by_array.gradients()))


@pytest.mark.parametrize("recompute", ["all", "attention", "mlp"])
def test_recomputation_replays_dropout(engine_name, tiny_model, recompute):
    def gradients(**settings):
        return engine_pass(trained_engine(tiny_model, engine_name, **SMALL_PIECES, **settings), sample_examples())

    kept = gradients(dropout=0.3, recompute="none")
    assert_same(gradients(dropout=0.3, recompute=recompute), kept)
    assert abs(kept[0] - gradients()[0]) > 1e-4


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_one_example_never_changes_another(engine_name, family_model, family):
    engine, examples = trained_engine(family_model(family), engine_name), sample_examples()
    changed = examples[3].sequences[0].tokens.copy()
    changed[30:] = 7
    others = [*examples[:3], Example((TokenSequence(changed, np.ones(len(changed))),)), *examples[4:]]
    before, after = (pack.spread(engine.score(pack).logprobs) for pack in map(make_pack, (examples, others)))
    for index in (0, 1, 2, 4, 5):
        np.testing.assert_allclose(after[index], before[index], atol=2e-5)


@pytest.mark.parametrize("family", ["qwen2", "mistral"])
def test_bfloat16_stays_near_float32(engine_name, family_model, family, tmp_path):
    engine = trained_engine(family_model(family), engine_name, dtype="bfloat16")
    assert_matches_library(engine, tmp_path, tolerance=0.08)
