"""Settings or files that can't work."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.engines.reference import assert_matches_library, trained_engine
from tests.tiny import FAMILIES, SMALL, TILED, make_model
from workbench.config.engine import EngineConfig
from workbench.engines import check, load_engine, load_for_inference
from workbench.errors import InputError


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_length": 9000}, "Add --rope-scaling"),
        ({"max_length": 90000, "rope_scaling": "yarn", "rope_factor": 2}, "Raise --rope-factor"),
        ({"rope_scaling": "yarn"}, "nothing to stretch"),
        ({"rope_factor": 2}, "Add --rope-scaling"),
        ({"bits": 4, "method": "full"}, "--method lora"),
        ({"from_scratch": True}, "--method full"),
        ({"targets": ["query"]}, "Choose from q_proj"),
        ({"layers": 3}, "only 2 layers"),
    ],
)
def test_settings_that_cannot_work_are_refused_with_the_fix(tiny_model, settings, message):
    with pytest.raises(InputError, match=message):
        load_engine(EngineConfig(model=tiny_model, **settings))


def test_bits_are_refused_for_a_checkpoint_in_fp8(tiny_model, tmp_path):
    file = shutil.copytree(tiny_model, tmp_path / "model") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": {"quant_method": "fp8"}}))
    with pytest.raises(InputError, match="already quantized"):
        load_engine(EngineConfig(model=file.parent, engine="torch", bits=4))


def test_missing_or_broken_weights_are_refused(engine_name, tiny_model, tmp_path):
    file = shutil.copytree(tiny_model, tmp_path / "model") / "model.safetensors"
    config, weights = EngineConfig(model=file.parent, engine=engine_name), load_file(file)
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, file, {"format": "pt"})
    with pytest.raises(InputError, match="up_proj"):
        load_engine(config)
    file.write_bytes(file.read_bytes()[:500])
    with pytest.raises(InputError, match=str(file.parent)):
        load_engine(config)


def test_an_adapter_of_another_model_is_refused(engine_name, tiny_model, tmp_path):
    trained_engine(tiny_model, engine_name).save(tmp_path)
    with pytest.raises(InputError, match="does not fit"):
        load_for_inference(tmp_path, engine_name, model=str(make_model(tmp_path / "other", num_hidden_layers=1)))


def test_gemma_with_a_tower_has_the_librarys_names(engine_name, tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    parts = {"text_config": SMALL | FAMILIES["gemma3"][1], "vision_config": TILED, "mm_tokens_per_image": 4}
    AutoModelForCausalLM.from_config(AutoConfig.for_model("gemma3", **parts)).save_pretrained(tmp_path / "model")
    assert_matches_library(trained_engine(tmp_path / "model", engine_name), tmp_path / "adapter")
    whole = trained_engine(tmp_path / "model", engine_name, method="full")
    assert all(name.startswith("model.language_model.") for name in whole.gradients())


def test_an_adapter_of_the_language_model_alone_fits_the_whole(family_model, tmp_path):
    engine, pack = trained_engine(family_model("qwen3_5_vl"), "torch"), check.tiny_tree(512)
    engine.save(tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    save_file({name.replace(".language_model", ""): array for name, array in load_file(file).items()}, file)
    found = load_for_inference(tmp_path, "torch", "float32").score(pack).logprobs
    np.testing.assert_allclose(found, engine.score(pack).logprobs, atol=1e-4)


def test_a_checkpoint_that_bitsandbytes_quantized(tiny_model, tmp_path):
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    nested = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    AutoModelForCausalLM.from_pretrained(tiny_model, quantization_config=nested).save_pretrained(tmp_path)
    original = load_file(tiny_model / "model.safetensors")
    weights = dict(trained_engine(tmp_path, "torch").base_weights())
    assert len(weights) == 14
    for name, weight in weights.items():
        assert 0.02 < np.linalg.norm(weight - original[name]) / np.linalg.norm(weight) < 0.12
    with pytest.raises(InputError, match="already quantized"):
        load_engine(EngineConfig(model=tmp_path, engine="torch", method="full"))


@pytest.mark.parametrize(("bits", "least", "most"), [(4, 0.02, 0.12), (8, 0.001, 0.01)])
def test_quantized_weights_are_near_the_originals(engine_name, tiny_model, bits, least, most):
    original = load_file(tiny_model / "model.safetensors")
    weights = dict(trained_engine(tiny_model, engine_name, bits=bits).base_weights())
    assert len(weights) == 14
    for name, weight in weights.items():
        assert least < np.linalg.norm(weight - original[name]) / np.linalg.norm(weight) < most
