"""The private names of mlx-lm that the engine leans on."""

import numpy as np
import pytest

from tests.engines.reference import assert_matches_library, trained_engine
from tests.tiny import make_model
from workbench.errors import Failure

compat = pytest.importorskip("workbench.engines.mlx.compat")


@pytest.mark.parametrize("model_type", ["qwen2", "mistral"])
def test_the_public_way_finds_the_same_classes(model_type, monkeypatch):
    private = compat.utils._get_classes({"model_type": model_type})
    monkeypatch.delattr(compat.utils, "_get_classes")
    assert compat.model_classes({"model_type": model_type}) == private
    with pytest.raises(ValueError, match="not supported"):
        compat.model_classes({"model_type": "unheard_of"})


@pytest.mark.parametrize(
    ("family", "rope"),
    [
        ("llama", {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}),
        ("phi3", {"rope_type": "longrope", "short_factor": [2.0] * 8, "long_factor": [4.0] * 8}),
    ],
)
def test_a_configs_attention_factor_takes_effect(family, rope, tmp_path):
    rope = rope | {"rope_theta": 500.0, "attention_factor": 1.7}
    model = make_model(tmp_path / "model", family, rope_parameters=rope)
    assert_matches_library(trained_engine(model, "mlx"), tmp_path / "saved")


def test_a_rotary_module_with_no_place_for_it_fails_loudly():
    with pytest.raises(Failure, match="attention_factor"):
        compat.set_attention_factor(compat.nn.RoPE(16), 1.7)


def test_a_prompt_in_strides_equals_the_librarys_loop():
    from workbench.engines.mlx.fast.linear_attention import prefill_in_strides

    mx, random, by_token = compat.mx, np.random.default_rng(0), compat.gated_delta.gated_delta_ops
    queries, keys = mx.array(random.normal(0, 0.3, (2, 1, 150, 2, 8)))
    values, state = mx.array(random.normal(size=(1, 150, 4, 8))), mx.array(random.normal(size=(1, 4, 8, 8)))
    decay, strength = mx.array(random.uniform(0.5, 1, (2, 1, 150, 4)))
    decay[0, 70] = 0
    arguments = queries, keys, values, decay, strength, state, None
    with compat.delta_rule_replaced_by(prefill_in_strides):
        assert compat.gated_delta.gated_delta_ops is not by_token
        in_strides = compat.gated_delta.gated_delta_ops(*arguments)
    assert compat.gated_delta.gated_delta_ops is by_token
    for found, wanted in zip(in_strides, by_token(*arguments), strict=True):
        np.testing.assert_allclose(np.array(found), np.array(wanted), atol=1e-4)
