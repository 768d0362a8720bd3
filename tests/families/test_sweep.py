"""Every causal model type that both libraries know, as a tiny model. The table in docs/models.md comes from here.

`THOROUGH=1 pytest tests/families/test_sweep.py` holds each type to what that table and the form say of it.
"""

import dataclasses
import importlib.util
import json
import re
from pathlib import Path

import numpy as np
import pytest

from tests.engines.reference import assert_matches_library, assert_same, engine_pass, sample_examples, trained_engine
from tests.tiny import SMALL, save_model
from workbench.engines.adapter_names import mlx_lm_weights
from workbench.errors import InputError
from workbench.machine import this_machine
from workbench.models.families import FAMILIES, family_of

pytestmark = pytest.mark.skipif(len(this_machine().engines) < 2, reason="compares both engines")
DOCS = Path(__file__).parents[2] / "docs" / "models.md"

# Each is given to the config classes that have it.
SIZES = SMALL | {"num_hidden_layers": 4, "head_dim": 16, "rotary_dim": 8, "sliding_window": 12}
SIZES |= dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4)
SIZES |= dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"), 32)
SIZES |= {"num_experts_per_tok": 2, "moe_k": 2, "n_shared_experts": 1, "n_group": 1, "topk_group": 1}
SIZES |= {"first_k_dense_replace": 1, "kv_lora_rank": 32, "q_lora_rank": 32, "v_head_dim": 16}
SIZES |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "mamba_n_heads": 8, "mamba_d_state": 16, "mamba_d_ssm": 128}
SIZES |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 2048}
YARN |= {"mscale": 0.707, "mscale_all_dim": 0.707}
# What a type needs besides, to be built at all or as its published models are.
FURTHER = {
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "d_model": 64,
        "ffn_config": {"ffn_hidden_size": 32, "hidden_size": 64},
    },
    "deepseek_v2": {"rope_parameters": YARN},
    "exaone4": {"sliding_window_pattern": "LLLG", "layer_types": ["sliding_attention"] * 3 + ["full_attention"]},
    "gpt_oss": {"rope_parameters": YARN},  # mlx-lm always rounds the ends of YaRN's ramp
    "gpt_neox": {"intermediate_size": 256},
    "falcon_h1": {"head_dim": 16},
    "glm": {"partial_rotary_factor": 0.5},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"num_layers": 2, "ffn_hidden_size": 64, "expert_ffn_hidden_size": 32, "moe_topk": 2}
    | {"zero_expert_num": 2, "head_dim": 8},
    "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 16, "chunk_size": 16},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 1, "chunk_size": 16},
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
    "recurrent_gemma": {"num_key_value_heads": 1},
}
# mlx-lm takes the exact GELU for the approximate one, or the reverse. These are held against its own forward pass.
OTHER_GELU = ("gemma", "gpt_bigcode", "gpt_neox", "starcoder2")
LOST_BY_PEFT = ("laguna",)  # it garbles the names of the shared experts as it loads an adapter


def shared_types():
    """Without those that have a family's file, and those whose text model lies inside another config."""
    from mlx_lm.utils import MODEL_REMAPPING
    from transformers import CONFIG_MAPPING
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL

    tuned = {model_type for family in FAMILIES for model_type in family.model_types}
    known = [name for name in CAUSAL if importlib.util.find_spec(f"mlx_lm.models.{MODEL_REMAPPING.get(name, name)}")]
    return [name for name in known if name not in tuned and "text_config" not in CONFIG_MAPPING[name].sub_configs]


def documented():
    """Each type's words for PyTorch and for MLX."""
    rows = re.findall(r"^\| (`.+`) \| ([a-z]+) \| ([a-z]+) \|$", DOCS.read_text(), re.MULTILINE)
    return {
        name: dict(zip(("torch", "mlx"), words, strict=True))
        for names, *words in rows
        for name in re.findall(r"`(\w+)`", names)
    }


def make_tiny(model_type, folder):
    import torch
    from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

    config_class = CONFIG_MAPPING[model_type]
    fields = {field.name for field in dataclasses.fields(config_class)} | config_class.attribute_map.keys()
    settings = {name: value for name, value in SIZES.items() if name in fields}
    if "kv_lora_rank" in fields:
        settings = {name: value for name, value in settings.items() if name != "head_dim"} | {"num_key_value_heads": 4}
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **json.loads(json.dumps(settings | FURTHER.get(model_type, {}))))
    save_model(AutoModelForCausalLM.from_config(config), folder, "float32")
    return folder


def outcome(model, engine_name, folder):
    """The path that the model trains on, or "refused". Whatever trains has the library's own loss and gradients."""
    try:
        engine = trained_engine(model, engine_name, packing="off")
    except InputError:
        return "refused"
    family = engine.architecture.family
    if engine_name == "mlx":  # an export for mlx-lm names modules that its model has
        adapted = {name.rpartition(".")[0] for name in mlx_lm_weights(engine.fitted(engine.gradients()), family)}
        assert adapted <= dict(engine.model.named_modules()).keys()
    if family.path == "plain":
        assert np.isfinite(engine_pass(engine, sample_examples()[-1:])[0])
        return "plain"
    packed = trained_engine(model, engine_name, recompute="all", pack_tokens=24)
    if (engine_name == "mlx" and family.model_type in OTHER_GELU) or family.model_type in LOST_BY_PEFT:
        assert_same(engine_pass(packed, sample_examples()), engine_pass(engine, sample_examples()))
    else:
        assert_matches_library(packed, folder)
    return "general"


def test_the_table_lists_every_family_and_every_shared_type():
    assert sorted(documented()) == sorted(shared_types())
    assert not [family.title for family in FAMILIES if f"| {family.title} |" not in DOCS.read_text()]
    assert all(family_of({"model_type": name}).title == "Other" for name in documented())


@pytest.mark.thorough
@pytest.mark.parametrize("model_type", documented())
def test_each_type_trains_as_the_table_says(engine_name, model_type, tmp_path):
    found = outcome(make_tiny(model_type, tmp_path / "model"), engine_name, tmp_path / "adapter")
    assert found == documented()[model_type][engine_name]
