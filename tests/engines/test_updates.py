"""The optimizer, saved state, the reference model, and what an engine writes."""

import json

import numpy as np
import pytest
import torch
from safetensors import safe_open

from tests.engines.reference import engine_pass, library_model, library_pass, sample_examples, trained_engine
from tests.tiny import make_model
from workbench.config.engine import EngineConfig
from workbench.data.packing import make_pack
from workbench.engines import load_engine, load_for_inference
from workbench.machine import this_machine

PACK = make_pack(sample_examples())


def curve(engine, steps, first=0):
    losses = []
    for step in range(first, first + steps):
        losses.append(engine_pass(engine, sample_examples(step % 2))[0])
        engine.step(3e-3)
    return losses


def test_steps_equal_pytorchs_adamw_with_clipping(engine_name, tiny_model, tmp_path):
    engine = trained_engine(tiny_model, engine_name, weight_decay=0.1, max_grad_norm=0.5)
    model = library_model(engine, tmp_path)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2, weight_decay=0.1)
    for step in range(4):
        examples = sample_examples(step % 2)
        assert engine_pass(engine, examples)[0] == pytest.approx(library_pass(model, examples)[0], rel=1e-4)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()
        assert norm > 0.5
        assert engine.step(1e-2) == pytest.approx(norm, rel=1e-3)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.skipif(len(this_machine().engines) < 2, reason="needs both engines")
@pytest.mark.parametrize("method", ["lora", "dora", "full"])
def test_the_engines_give_one_curve_and_take_over_from_each_other(tiny_model, method):
    def fresh(engine):
        return load_engine(EngineConfig(model=tiny_model, engine=engine, dtype="float32", method=method), longest=64)

    on_torch, on_mlx = fresh("torch"), fresh("mlx")
    losses = curve(on_torch, 6)
    assert losses[4] < losses[0] - 0.1
    np.testing.assert_allclose(curve(on_mlx, 6), losses, atol=1e-3)
    heir = fresh("torch")
    heir.load_state(on_mlx.state())
    np.testing.assert_allclose(curve(heir, 3, 6), curve(on_torch, 3, 6), atol=1e-3)


def test_state_goes_on_exactly_with_dropout(engine_name, tiny_model):
    unbroken, resumed = (trained_engine(tiny_model, engine_name, dropout=0.2) for _ in range(2))
    curve(unbroken, 2)
    resumed.load_state(unbroken.state())
    np.testing.assert_allclose(curve(resumed, 3, 2), curve(unbroken, 3, 2), atol=1e-5)


@pytest.mark.parametrize("method", ["lora", "dora", "full"])
def test_the_reference_is_the_model_at_the_start(engine_name, tiny_model, method, tmp_path):
    config = EngineConfig(model=tiny_model, engine=engine_name, dtype="float32", method=method)
    engine = load_engine(config, longest=64)
    base = engine.score(PACK).logprobs
    curve(engine, 2)
    tuned = engine.score(PACK).logprobs
    assert np.abs(tuned - base).max() > 0.01
    np.testing.assert_allclose(engine.score(PACK, reference=True).logprobs, base, atol=1e-4)

    engine.save(tmp_path)
    for_chat = load_for_inference(tmp_path, engine_name, "float32")
    np.testing.assert_allclose(for_chat.score(PACK).logprobs, tuned, atol=1e-4)
    np.testing.assert_allclose(for_chat.score(PACK, reference=True).logprobs, base, atol=1e-4)

    further = load_engine(config.replace(start_from=tmp_path, rank=2), longest=64)
    curve(further, 2)
    np.testing.assert_allclose(further.score(PACK, reference=True).logprobs, tuned, atol=1e-4)
    assert np.abs(further.score(PACK).logprobs - tuned).max() > 0.01


def test_chat_carries_the_rope_scaling(engine_name, tiny_model, tmp_path):
    engine = trained_engine(tiny_model, engine_name, rope_scaling="yarn", max_length=32768)
    assert engine.config.rope_factor == 4
    engine.save(tmp_path)
    scaled = engine.score(PACK).logprobs
    np.testing.assert_allclose(
        load_for_inference(tmp_path, engine_name, "float32").score(PACK).logprobs, scaled, atol=1e-4
    )
    assert np.abs(trained_engine(tiny_model, engine_name).score(PACK).logprobs - scaled).max() > 0.01


def test_a_bfloat16_model_is_saved_as_bfloat16(engine_name, tmp_path):
    engine = trained_engine(make_model(tmp_path / "model", dtype="bfloat16"), engine_name, method="full")
    engine.save(tmp_path)
    with safe_open(tmp_path / "model.safetensors", "np") as file:
        assert {file.get_slice(name).get_dtype() for name in file.keys()} == {"BF16"}  # noqa: SIM118
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "bfloat16"


def test_reducing_memory_changes_no_result(engine_name, tiny_model):
    engine = trained_engine(tiny_model, engine_name)
    loss, gradients = engine_pass(engine, sample_examples())
    changes = list(iter(engine.reduce_memory, None))
    assert "recomputing every layer" in changes
    assert engine.pack_tokens == 256
    again, leaner = engine_pass(engine, sample_examples())
    assert again == pytest.approx(loss, rel=1e-5)
    for name, gradient in gradients.items():
        np.testing.assert_allclose(leaner[name], gradient, atol=1e-5)


def test_a_new_adapter_changes_no_bit_in_bfloat16(engine_name, tiny_model):
    """Or DPO's first loss would not be ln 2."""
    engine = load_engine(EngineConfig(model=tiny_model, engine=engine_name, dtype="bfloat16"), longest=64)
    pack = make_pack(sample_examples())
    trained = engine.forward_backward(pack, np.ones(len(pack.target_nodes)))()
    np.testing.assert_allclose(trained, engine.score(pack, reference=True).logprobs, atol=1e-5)
