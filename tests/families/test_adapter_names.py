"""One naming for adapters, whichever engine or library made them."""

import json

import numpy as np
import pytest

from tests.engines.reference import trained_engine
from tests.families.layouts import as_mlx_community, as_published
from workbench.config.engine import EngineConfig
from workbench.engines import check, load_engine, load_for_inference
from workbench.engines.adapter import new_adapter
from workbench.engines.adapter_names import layers_without_stored_weight
from workbench.errors import InputError
from workbench.machine import this_machine
from workbench.models.architecture import Architecture
from workbench.models.families.family import Family
from workbench.models.families.granite import Granite4

pytestmark = pytest.mark.skipif(len(this_machine().engines) < 2, reason="compares both engines")
PACK = check.tiny_tree(512)


def made_by_mlx_lm(model, folder, keys, dora=False):
    """An adapter from mlx-lm's own tuner. Returns the log-probabilities that mlx-lm computes with it."""
    import mlx.core as mx
    from mlx.utils import tree_flatten
    from mlx_lm import utils
    from mlx_lm.tuner.utils import linear_to_lora_layers

    loaded, settings = utils.load_model(model)[0].freeze(), {"rank": 4, "scale": 3.0, "dropout": 0.0, "keys": keys}
    linear_to_lora_layers(loaded, 2, settings, dora)
    mx.random.seed(0)
    weights = {
        name: old + 0.05 * mx.random.normal(old.shape) for name, old in tree_flatten(loaded.trainable_parameters())
    }
    loaded.load_weights(list(weights.items()), strict=False)
    folder.mkdir()
    mx.save_safetensors(str(folder / "adapters.safetensors"), weights)
    config = {"model": str(model), "fine_tune_type": "dora" if dora else "lora", "lora_parameters": settings}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    scores = []
    for sequence in PACK.sequences:
        logits = loaded(mx.array(sequence.tokens)[None])[0, :-1]
        every = np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))
        scores.append(every[np.arange(len(every)), sequence.tokens[1:]][sequence.trained[1:]])
    return np.concatenate(scores)


@pytest.mark.parametrize(
    ("keys", "dora"),
    [(["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj", "self_attn.q_proj"], True), (["mlp.up_proj"], False)],
)
def test_granites_gate_and_up_adapters_become_one_of_twice_the_rank(engine_name, family_model, keys, dora, tmp_path):
    model = as_mlx_community(family_model("granite4"), tmp_path / "model", bits=None)
    expected = made_by_mlx_lm(model, tmp_path / "adapter", keys, dora)
    engine = load_for_inference(tmp_path / "adapter", engine_name, "float32", model=str(family_model("granite4")))
    assert (engine.config.rank, engine.config.alpha) == (8, 24)
    np.testing.assert_allclose(np.concatenate(PACK.spread(engine.score(PACK).logprobs)), expected, atol=1e-4)


def test_a_state_under_mlx_lms_names_resumes_with_its_moments(engine_name, tmp_path):
    model = as_published(tmp_path / "model", "ministral3")
    before, after = (trained_engine(model, engine_name) for _ in range(2))
    before.forward_backward(PACK, np.ones(len(PACK.target_nodes)))
    before.step(0.01)
    state = before.state()
    after.load_state({name.replace("model.language_model.", "language_model.model."): state[name] for name in state})
    assert after.state().keys() == state.keys()
    for name, array in after.state().items():
        np.testing.assert_array_equal(array, state[name])


def test_a_state_of_another_rank_and_other_layers_takes_the_adapters_place(engine_name, tiny_model):
    saved, engine = trained_engine(tiny_model, engine_name, rank=8, layers=1), trained_engine(tiny_model, engine_name)
    engine.score(PACK)
    engine.load_state(saved.state())
    np.testing.assert_allclose(engine.score(PACK).logprobs, saved.score(PACK).logprobs, atol=1e-5)


def test_targets_under_mlx_lms_names_choose_transformers_layers(engine_name, family_model):
    engine = trained_engine(family_model("granite4"), engine_name, targets=("gate_proj,down_proj",))
    assert {name.split(".")[-3] for name in engine.gradients()} == {"input_linear", "output_linear"}


def test_a_layer_with_another_shape_or_none_in_the_files_is_found(tiny_model):
    family = Architecture.of(str(tiny_model)).family
    shapes = {"self_attn.q_proj": (64, 64), "self_attn.k_proj": (64, 64), "mlp.fused": (64, 64)}
    adapter = new_adapter({f"model.layers.0.{name}": shape for name, shape in shapes.items()}, EngineConfig(), family)
    assert layers_without_stored_weight(adapter, family) == [
        "model.layers.0.self_attn.k_proj",
        "model.layers.0.mlp.fused",
    ]


def test_a_run_whose_adapter_could_not_be_exported_does_not_start(family_model, monkeypatch):
    """As if nobody had told the family that mlx-lm splits its MLP."""
    monkeypatch.setattr(Granite4, "__init__", Family.__init__)
    monkeypatch.setattr(Granite4, "path", "general")
    with pytest.raises(InputError, match=r"no matrix for the layer model.layers.0.mlp.down_proj.*--engine torch"):
        load_engine(EngineConfig(model=family_model("granite4"), engine="mlx"))
