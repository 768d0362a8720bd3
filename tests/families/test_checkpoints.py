"""Checkpoints as people download them: whatever trains also gets out."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import workbench
from tests.engines.reference import assert_matches_library, trained_engine
from tests.families.layouts import (
    as_mlx_community,
    as_published,
    quantized_elsewhere,
    with_config,
    with_experts_in_mxfp4,
    with_stale_index,
)
from tests.families.test_sweep import make_tiny
from tests.taught import exchange, write_rows
from tests.tiny import make_model, make_tokenizer
from workbench.config.engine import EngineConfig
from workbench.engines import check, load_engine, load_for_inference
from workbench.errors import InputError
from workbench.export.record import ExportConfig
from workbench.export.writing import export
from workbench.machine import this_machine
from workbench.models.architecture import Architecture

pytestmark = pytest.mark.skipif(len(this_machine().engines) < 2, reason="compares both engines")
thorough = pytest.mark.thorough


def train(model, tmp_path, **settings):
    rows = [exchange(question, "The weather is good.") for question in ("Hello!", "Which city is that?", "What time?")]
    usual = {"steps": 2, "lr": 1e-2, "rank": 4, "batch_size": 3, "val_fraction": 0, "dtype": "float32"}
    run = workbench.train(model=model, data=write_rows(tmp_path / "rows.jsonl", rows), **usual | settings)
    assert run.config.packing == settings.get("packing", "tree")
    return run


def assert_exports(run, formats, tolerance=1e-4):
    """In each format, every consumer computes the trained model."""
    for format in formats:
        result = export(run, ExportConfig(format=format))
        assert result.checks and all(each.verified and each.error < tolerance for each in result.checks), str(result)
    return result


def logprobs(model, engine):
    return load_for_inference(model, engine, "float32").score(check.tiny_tree(512)).logprobs


@pytest.mark.parametrize(
    ("family", "engine", "layers"),
    [
        ("gemma4", "mlx", "model.language_model.layers"),
        ("granite4", "mlx", "model.layers"),
        ("ministral3", "torch", "model.language_model.layers"),
        ("gemma3", "mlx", "model.language_model.layers"),
        pytest.param("gemma3", "torch", "model.language_model.layers", marks=thorough),
        pytest.param("gemma4", "torch", "model.language_model.layers", marks=thorough),
        pytest.param("ministral3", "mlx", "model.language_model.layers", marks=thorough),
        pytest.param("granite4", "torch", "model.layers", marks=thorough),
        pytest.param("lfm2", "mlx", "model.layers", marks=thorough),
        pytest.param("smollm3", "mlx", "model.layers", marks=thorough),
        pytest.param("qwen3_5_moe", "mlx", "model.language_model.layers", marks=thorough),
        pytest.param("qwen3_5_moe", "torch", "model.language_model.layers", marks=thorough),
    ],
)
def test_a_published_model_trains_chats_on_the_other_engine_and_exports(family, engine, layers, tmp_path):
    run = train(as_published(tmp_path / "model", family), tmp_path, engine=engine)
    names = load_file(run.result() / "adapter_model.safetensors")
    assert all(name.startswith(f"base_model.model.{layers}.") for name in names)
    np.testing.assert_allclose(logprobs(run.result(), "mlx"), logprobs(run.result(), "torch"), atol=2e-4)
    assert_exports(run, ["peft", "mlx", "merged"])


@pytest.mark.parametrize(
    ("family", "bits", "tower"),
    [
        ("qwen3_5_vl", 4, True),
        ("granite4", 4, False),
        ("gemma3", 4, True),
        pytest.param("qwen3_5_vl", None, True, marks=thorough),
        pytest.param("qwen3_5_vl", 4, False, marks=thorough),
        pytest.param("qwen3_vl", 4, True, marks=thorough),
        pytest.param("qwen3_vl", 4, False, marks=thorough),
        pytest.param("qwen3_5_moe", 4, True, marks=thorough),
        pytest.param("gemma4", 4, True, marks=thorough),
        pytest.param("gemma4", None, False, marks=thorough),
        pytest.param("ministral3", 4, True, marks=thorough),
        pytest.param("lfm2", 4, False, marks=thorough),
        pytest.param("deepseek_v3", 8, False, marks=thorough),
    ],
)
def test_a_copy_from_mlx_community_merges_into_a_model_for_transformers(family, bits, tower, tmp_path):
    changes = {"tie_word_embeddings": False} if family == "qwen3_vl" else {}
    original = as_published(tmp_path / "original", family, **changes)
    run = train(as_mlx_community(original, tmp_path / "model", bits, tower), tmp_path)
    assert run.config.engine == "mlx"
    usual = export(run)
    assert usual.format == "mlx" and usual.verified and usual.checks[0].error < 1e-4
    assert "PEFT can't load this base model" in usual.verdict
    with pytest.raises(InputError, match="Use --format mlx"):
        export(run, ExportConfig(format="peft"))

    merged = assert_exports(run, ["merged"])
    keeps_tower = tower and family in ("qwen3_5_vl", "qwen3_vl")
    assert ("language model alone" in merged.verdict) == (not keeps_tower and "text_config" in config_of(original))
    if keeps_tower:
        weights, expected = (load_file(folder / "model.safetensors") for folder in (merged.folder, original))
        assert weights.keys() == expected.keys()
        for name in (name for name in expected if "visual" in name or "norm" in name or "conv1d" in name):
            np.testing.assert_allclose(weights[name], expected[name], atol=1e-6)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("family", ["qwen3_5_moe", pytest.param("gemma4", marks=thorough)])
def test_experts_that_a_run_quantized_are_merged_as_the_checkpoint_holds_them(engine_name, family, tmp_path):
    mixture = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
    model = as_published(tmp_path / "model", family, **mixture if family == "gemma4" else {})
    merged = assert_exports(train(model, tmp_path, engine=engine_name, bits=8), ["merged"])
    assert load_file(merged.folder / "model.safetensors").keys() == load_file(model / "model.safetensors").keys()


def test_a_tied_model_drops_a_quantized_copy_of_its_head(tmp_path):
    import mlx.core as mx

    model = as_mlx_community(make_model(tmp_path / "original", "gemma3"), tmp_path / "model")
    expected, weights = logprobs(model, "mlx"), mx.load(model / "model.safetensors")
    head = {name.replace("model.embed_tokens", "lm_head"): weights[name] for name in weights if "embed_tokens" in name}
    assert len(head) == 3
    mx.eval(weights)
    mx.save_safetensors(str(model / "model.safetensors"), weights | head)
    np.testing.assert_array_equal(logprobs(model, "mlx"), expected)


def test_a_stale_index_beside_a_whole_set_of_shards(engine_name, tiny_model, tmp_path):
    model = with_stale_index(shutil.copytree(tiny_model, tmp_path / "model"))
    assert_exports(train(model, tmp_path, engine=engine_name), ["peft", "merged"])
    (model / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(InputError, match="lacks safetensors"):
        load_engine(EngineConfig(model=model, engine=engine_name))


@pytest.mark.parametrize(("method", "engine"), [("awq", "auto"), ("gptq", "auto"), ("fp8", "mlx"), ("fp8", "torch")])
def test_a_checkpoint_that_was_quantized_elsewhere(method, engine, tmp_path):
    plain = make_model(tmp_path / "plain", "ministral3" if method == "fp8" else "llama")
    model = quantized_elsewhere(plain, tmp_path / "model", method)
    np.testing.assert_allclose(logprobs(model, engine), logprobs(plain, "torch"), atol=1e-4)
    run = train(model, tmp_path, engine=engine)
    assert run.config.engine == engine.replace("auto", "mlx")
    assert_exports(run, ["merged"])


def test_gpt_oss_with_its_experts_in_mxfp4(engine_name, tmp_path):
    plain = make_tokenizer(make_tiny("gpt_oss", tmp_path / "plain"))
    model = with_experts_in_mxfp4(plain, tmp_path / "model")
    np.testing.assert_allclose(logprobs(model, engine_name), logprobs(plain, engine_name), atol=1e-4)
    assert Architecture.of(str(model)).layers == Architecture.of(str(plain)).layers
    run = train(model, tmp_path, engine=engine_name, packing="off")
    assert export(run, ExportConfig(format="merged")).checks[0].error < 1e-2


def test_gptq_with_reordered_inputs_is_refused(tmp_path):
    model = quantized_elsewhere(make_model(tmp_path / "plain", "llama"), tmp_path / "model", "gptq")
    with_config(model, quantization_config=config_of(model)["quantization_config"] | {"desc_act": True})
    with pytest.raises(InputError, match="desc_act"):
        load_engine(EngineConfig(model=model))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("lfm2", {"conv_bias": True}),
        ("granite4", {"position_embedding_type": None}),
        ("gemma4", {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "num_kv_shared_layers": 0}),
        ("gemma4", {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}),
        ("ministral3", {"sliding_window": 12}),
    ],
    ids=str,
)
def test_variants_of_a_family(engine_name, family, changes, tmp_path):
    model = make_model(tmp_path / "model", family, **changes)
    assert_matches_library(trained_engine(model, engine_name), tmp_path / "adapter")


@thorough
@pytest.mark.parametrize("family", ["granite4", "gemma4", "lfm2", "smollm3", "starcoder2"])
@pytest.mark.parametrize(
    "settings",
    [{"bits": 4, "method": "dora", "pack_tokens": 24}, {"bits": 8, "quantize_embeddings": True}, {"layers": 1}],
    ids=str,
)
def test_methods_on_the_newer_families(engine_name, family_model, family, settings, tmp_path):
    assert_matches_library(trained_engine(family_model(family), engine_name, **settings), tmp_path)


@pytest.mark.parametrize("family", ["granite4", "gemma4", "lfm2", pytest.param("qwen3_5_moe", marks=thorough)])
def test_full_fine_tuning_has_transformers_names_and_gradients(engine_name, family_model, family, tmp_path):
    engine = trained_engine(family_model(family), engine_name, method="full")
    assert_matches_library(engine, tmp_path)
    state = engine.state()
    engine.load_state(state)
    for name, array in engine.state().items():
        np.testing.assert_allclose(array, state[name], atol=1e-6)
