"""The private names of mlx-lm that the engine leans on."""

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
