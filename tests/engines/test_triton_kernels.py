"""Our Triton kernels: compiled on an NVIDIA card, and elsewhere run in float32 by Triton's interpreter."""

import numpy as np
import pytest
import torch

from tests.engines.reference import assert_matches_library, engine_pass, sample_examples, trained_engine
from tests.tiny import make_model
from workbench.config.engine import EngineConfig
from workbench.data.packing import make_pack
from workbench.engines import load_engine

pytest.importorskip("triton")

from workbench.engines.torch.fast import fused_mlp, kernels, triton_kernels

DEVICE, DTYPE = ("cuda", "bfloat16") if torch.cuda.is_available() else ("cpu", "float32")
TOLERANCE = 0.08 if DEVICE == "cuda" else 1e-4


def with_triton(engine):
    if DEVICE == "cpu":
        engine._triton = True
        del engine._stack
    assert engine._triton
    return engine


def fused_layers(engine):
    return [bool(layer._fused_mlp) for layer in engine._stack.layers]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", {"recompute": "mlp", "chunk_size": 70}),
        ("gemma3", {"rank": 20}),  # GELU
        ("phi3", {"rank": 16}),  # the gate and up share an A
        ("qwen3", {"bits": 4}),
    ],
    ids=str,
)
def test_loss_and_gradients_equal_the_librarys(family_model, family, settings, tmp_path):
    engine = with_triton(trained_engine(family_model(family), "torch", dtype=DTYPE, **settings))
    assert all(fused_layers(engine))
    assert_matches_library(engine, tmp_path, tolerance=TOLERANCE)


def test_the_kernels_see_what_a_step_has_changed(family_model, tmp_path):
    engine = with_triton(trained_engine(family_model("qwen2"), "torch", dtype=DTYPE))
    engine_pass(engine, sample_examples())
    engine.step(0.02)
    assert_matches_library(engine, tmp_path, tolerance=TOLERANCE)


def test_biases_and_a_width_that_ends_inside_a_tile(tmp_path, monkeypatch):
    for name in ("_FORWARD", "_BACKWARD"):  # so that each program goes through several tiles
        monkeypatch.setattr(triton_kernels, name, getattr(triton_kernels, name)._replace(programs=1))
    model = make_model(tmp_path / "model", "llama", intermediate_size=200, mlp_bias=True)
    engine = with_triton(trained_engine(model, "torch", dtype=DTYPE))
    assert_matches_library(engine, tmp_path / "saved", tolerance=TOLERANCE)


@pytest.mark.parametrize(
    "settings", [{"rank": fused_mlp.MOST_RANK + 1}, {"targets": ("up_proj", "down_proj")}, {"method": "dora"}], ids=str
)
def test_other_adapters_keep_their_products_apart(family_model, settings, tmp_path):
    engine = with_triton(trained_engine(family_model("qwen2"), "torch", dtype=DTYPE, **settings))
    assert not any(fused_layers(engine))


def test_the_reference_is_exactly_a_new_adapter(family_model):
    """So DPO starts at ln 2, and a KL term at 0."""
    model, pack = family_model("qwen2"), make_pack(sample_examples())
    new = with_triton(load_engine(EngineConfig(model=model, engine="torch", dtype=DTYPE, rank=4), longest=256))
    trained = with_triton(trained_engine(model, "torch", dtype=DTYPE))
    np.testing.assert_array_equal(trained.score(pack, reference=True).logprobs, new.score(pack).logprobs)
    assert not np.allclose(trained.score(pack).logprobs, new.score(pack).logprobs)


def test_a_failed_check_gives_the_kernels_up(family_model):
    engine = with_triton(trained_engine(family_model("qwen2"), "torch", dtype=DTYPE))
    engine._flash = True
    assert all(fused_layers(engine)) and engine._use_portable_kernels()
    assert not any(fused_layers(engine)) and not engine._stack.head.triton


def test_triton_needs_pythons_headers(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "cc")
    monkeypatch.setattr(kernels.sysconfig, "get_path", lambda *_: str(tmp_path))
    assert not kernels.has_triton.__wrapped__()
    (tmp_path / "Python.h").touch()
    assert kernels.has_triton.__wrapped__()


def test_cross_entropy_over_several_blocks():
    torch.manual_seed(0)
    logits = (8 * torch.randn(4, 20_001, device=DEVICE)).to(getattr(torch, DTYPE))
    targets = torch.tensor([0, 8192, 20_000, 7], device=DEVICE)
    logits[3, 7] = 200  # exp overflows
    exact = logits.double().log_softmax(-1)
    logprobs = triton_kernels.cross_entropy(logits, targets)
    torch.testing.assert_close(logprobs, exact.gather(1, targets[:, None])[:, 0].float())
    torch.testing.assert_close(logits, (exact.exp() - torch.nn.functional.one_hot(targets, 20_001)).to(logits.dtype))
