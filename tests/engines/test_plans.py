"""What is read from a config, and the memory plans made from it."""

import json

import pytest
from safetensors.numpy import load_file

from tests.engines.reference import trained_engine
from tests.tiny import TUNED
from workbench.config.engine import EngineConfig
from workbench.engines.planning import estimate
from workbench.machine import GIB
from workbench.models.architecture import Architecture


@pytest.fixture
def three_billion(tmp_path):
    config = {"model_type": "qwen2", "hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36}
    config |= {"num_attention_heads": 16, "num_key_value_heads": 2, "vocab_size": 151936, "tie_word_embeddings": True}
    (tmp_path / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 32768}))
    return EngineConfig(model=tmp_path, engine="torch", dtype="bfloat16")


@pytest.mark.parametrize("family", TUNED)
def test_parameters_are_counted_from_the_config(family_model, family):
    config = EngineConfig(model=family_model(family), engine="torch", rank=4)
    adapter = trained_engine(config.model, "torch").gradients()
    assert estimate(config, 64).trainable_parameters == sum(array.size for array in adapter.values())
    whole = sum(array.size for array in load_file(family_model(family) / "model.safetensors").values())
    assert estimate(config.replace(method="full"), 64).trainable_parameters == pytest.approx(whole, rel=0.02)


def test_layer_kinds_from_configs_that_list_none():
    def kinds(**config):
        return [layer.kind for layer in Architecture.from_config({"num_hidden_layers": 3} | config).layers]

    assert kinds(model_type="mistral", sliding_window=None) == ["full"] * 3
    assert kinds(model_type="qwen2", sliding_window=9, use_sliding_window=False, max_window_layers=1) == ["full"] * 3
    assert kinds(model_type="qwen2", sliding_window=9, use_sliding_window=True, max_window_layers=1)[:2] == [
        "full",
        "sliding",
    ]
    assert kinds(model_type="gemma3_text", sliding_window_pattern=3) == ["sliding", "sliding", "full"]


def test_auto_recomputes_only_as_much_as_the_limit_needs(three_billion):
    counts = []
    for limit in (60, 20, 14, 10):
        found = estimate(three_billion.replace(memory_limit=limit), 8192, 8192)
        assert found.bytes <= limit * GIB
        assert found.plan.peak(found.plan.pack_tokens) <= limit * GIB
        counts.append(found.plan.recomputed(8192).count("all"))
    assert counts[0] == 0 and counts == sorted(set(counts))


def test_what_cannot_fit_gets_the_leanest_plan(three_billion):
    found = estimate(three_billion.replace(memory_limit=4), 8192)
    assert found.bytes > found.limit
    assert (found.plan.pack_tokens, found.plan.chunk_size, set(found.plan.recomputed(8192))) == (8192, 256, {"all"})
    assert estimate(three_billion.replace(memory_limit=4, bits=4), 2048).bytes <= 4 * GIB
