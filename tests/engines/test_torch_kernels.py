"""The PyTorch paths that depend on the device."""

import numpy as np
import pytest
import torch

from tests.engines.reference import (
    assert_matches_library,
    assert_same,
    engine_pass,
    library_model,
    library_pass,
    sample_examples,
    trained_engine,
)
from tests.tiny import make_model
from workbench.data.packing import make_pack
from workbench.engines.torch.fast import flash_attention, graphs, kernels, tiled_attention, trunk_attention

on_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


@pytest.mark.parametrize("family", ["gemma3", "deepseek_v3"])
def test_the_tiles_that_mps_uses(family_model, family, tmp_path, monkeypatch):
    monkeypatch.setattr(tiled_attention, "_cpu_forward", tiled_attention._portable_forward)
    monkeypatch.setattr(tiled_attention, "_cpu_backward", tiled_attention._portable_backward)
    assert_matches_library(trained_engine(family_model(family), "torch", block_size=16), tmp_path)


def test_padding_for_a_graph_leaves_the_tree_as_it_is():
    pack = make_pack(sample_examples())
    (call,) = flash_attention.plan_calls(pack)
    shape = graphs._Shape(tokens=128, targets=128, segments=len(pack.parents), ancestors=384, longest=64, trunk=0)
    tokens, _, _, _, nodes, queries, keys = np.split(
        graphs._padded(pack, call, shape), np.cumsum([128] * 4 + [512, shape.bounds])
    )
    assert tokens[: len(pack.tokens)].tolist() == pack.tokens.tolist()
    assert (queries[-1], keys[-1]) == (128, 512)
    assert np.diff(keys).max() <= 64
    assert (np.diff(queries) <= np.diff(keys)).all()
    for segment in range(len(pack.parents)):
        seen = [node for part in pack.path(segment) for node in range(*pack.bounds[part : part + 2])]
        assert nodes[keys[segment] : keys[segment + 1]].tolist() == seen


@pytest.mark.parametrize("rows", [1, 8, 65])
def test_products_with_few_rows(rows):
    torch.manual_seed(0)
    x, weight, start = torch.randn(rows, 80)[:, :40], torch.randn(24, 40), torch.randn(rows, 24)
    torch.testing.assert_close(kernels.multiply(x, weight), x @ weight.T)
    torch.testing.assert_close(kernels.multiply(x, weight, onto=start.clone()), start + x @ weight.T)


def test_the_diagonal_in_strips(family_model, tmp_path, monkeypatch):
    monkeypatch.setattr(tiled_attention, "_STRIP", 5)
    assert_matches_library(trained_engine(family_model("gemma3"), "torch", block_size=16), tmp_path)


@on_cuda
@pytest.mark.parametrize("family", ["qwen2", "qwen3", "gemma3", "phi3"])
@pytest.mark.parametrize("recompute", ["none", "all"])
def test_replayed_graphs_equal_direct_passes(family_model, family, recompute):
    settings = {"dtype": "bfloat16", "recompute": recompute}
    replayed, direct = (trained_engine(family_model(family), "torch", compile=on, **settings) for on in (True, False))
    for step in range(8):
        examples = sample_examples(step, scale=1 + step % 2)[step % 3 :]
        assert_same(engine_pass(replayed, examples), engine_pass(direct, examples), 0.03)
        direct.step(1e-3)
        replayed.step(1e-3)
        replayed.load_state(direct.state())
    assert replayed._graphs._recordings


@on_cuda
def test_a_long_trunk(tmp_path):
    engine = trained_engine(make_model(tmp_path / "model", "qwen3", head_dim=64), "torch", dtype="bfloat16")
    examples = sample_examples(scale=110)[:5]
    assert trunk_attention.split_trunk(make_pack(examples))
    expected = library_pass(library_model(engine, tmp_path / "saved"), examples)
    for _ in range(3):  # directly, while it is recorded, and replayed
        assert_same(engine_pass(engine, examples, budget=20_000), expected, 0.08)
        engine.step(0.0)
    assert [shape.trunk for shape in engine._graphs._recordings] == [2048]


@on_cuda
@pytest.mark.parametrize("family", ["qwen3_moe", "gemma3", "deepseek_v3", "qwen3_5"])
def test_flash_attention_in_several_calls(family, tmp_path, monkeypatch):
    monkeypatch.setattr(flash_attention, "_LEAST_GATHERED", 60)
    monkeypatch.setattr(flash_attention, "_MOST_GATHERED", 0)
    # In bf16 a random linear layer's gradients are a third off, in the library too, which would hide any fault here.
    changes = {"layer_types": ["full_attention"] * 2} if family == "qwen3_5" else {}
    engine = trained_engine(make_model(tmp_path / "model", family, **changes), "torch", dtype="bfloat16")
    assert_matches_library(engine, tmp_path / "saved", tolerance=0.25 if "moe" in family or "deep" in family else 0.08)
