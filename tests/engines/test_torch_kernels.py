"""The PyTorch paths that depend on the device."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, example, given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from tests.engines.reference import (
    assert_matches_library,
    assert_same,
    engine_pass,
    library_model,
    library_pass,
    sample_examples,
    trained_engine,
)
from tests.engines.test_depth_first import comb, packs
from tests.tiny import make_model
from workbench.data.examples import Example, TokenSequence
from workbench.data.packing import make_pack
from workbench.data.pieces import Tree, make_piece
from workbench.engines import planning
from workbench.engines.memory import Plan
from workbench.engines.torch import compat
from workbench.engines.torch.fast import attention, cuda_attention, graphs, kernels, offload, tiled_attention

on_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


def dense_attention(q, k, v, visible, scale):
    """out and lse, from (tokens, heads, size) and a mask of (queries, keys)."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = (torch.einsum("qhd,khd->hqk", q, k) * scale).masked_fill(~visible, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v), scores.logsumexp(-1)


def dense_backward(grad_out, q, k, v, out, lse, visible, scale):
    """As the kernels go back: by the `out` and `lse` that they are given, which may be those of more keys."""
    with torch.enable_grad():
        inputs = [x.detach().requires_grad_() for x in (q, k, v)]
        part, part_lse = dense_attention(*inputs, visible, scale)
        merged = (part - out.detach()) * (part_lse - lse).exp().T[..., None]
        return torch.autograd.grad(merged, inputs, grad_out)


@pytest.fixture
def gpu_kernels_on_the_cpu(monkeypatch):
    """The kernels' documented masks, spelt out. The tests marked `on_cuda` run the real ones."""

    def flash_mask(layout):
        blocks = []
        for queries, keys in zip(layout.query_bounds.diff().tolist(), layout.key_bounds.diff().tolist(), strict=True):
            ahead = torch.arange(keys) - (torch.arange(queries)[:, None] + keys - queries)
            reach = keys + queries if layout.reach is None else layout.reach
            blocks.append((ahead >= -reach) & (ahead <= (0 if layout.causal else keys + queries)))
        return torch.block_diag(*blocks)

    def cudnn_mask(q, k, causal):
        everything = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool)
        return everything.tril() if causal else everything

    def cudnn(q, k, v, causal, scale):
        out, lse = dense_attention(*(x[0].transpose(0, 1) for x in (q, k, v)), cudnn_mask(q, k, causal), scale)
        return out.transpose(0, 1)[None], lse[None], None

    def cudnn_backward(grad_out, q, k, v, out, lse, state, causal, scale):
        inputs = (x[0].transpose(0, 1) for x in (grad_out, q, k, v, out))
        return [x.transpose(0, 1)[None] for x in dense_backward(*inputs, lse[0], cudnn_mask(q, k, causal), scale)]

    def flash(q, k, v, layout, scale):
        return *dense_attention(q, k, v, flash_mask(layout), scale), None

    def flash_backward(grad_out, q, k, v, out, lse, state, layout, scale):
        return dense_backward(grad_out, q, k, v, out, lse, flash_mask(layout), scale)

    for name, stand_in in {"flash_attention": flash, "cudnn_attention": cudnn}.items():
        monkeypatch.setattr(compat, name, stand_in)
    monkeypatch.setattr(compat, "flash_attention_backward", flash_backward)
    monkeypatch.setattr(compat, "cudnn_attention_backward", cudnn_backward)
    small = {"LEAST_TRUNK": 16, "LEAST_LEAF": 20, "_LEAST_UNIT": 8, "_LEAST_GATHERED": 60, "_MOST_GATHERED": 0}
    small |= {"LEAST_ANCESTORS": 8, "MOST_ANCESTORS_AT_ONCE": 32, "CUDNN_HEAD_SIZES": (16,)}
    for name, value in small.items():
        monkeypatch.setattr(cuda_attention, name, value)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real kernels are tested")
@pytest.mark.parametrize("pack_tokens", [7, 45, 1000])
def test_the_tiles_that_cuda_uses(gpu_kernels_on_the_cpu, family_model, pack_tokens, tmp_path):
    engine = trained_engine(family_model("gemma3"), "torch", pack_tokens=pack_tokens)
    engine._flash = engine._cudnn = True
    assert_matches_library(engine, tmp_path, sample_examples() + comb())


def behind_a_stem(stem, *leaves):
    rows = [np.r_[np.arange(stem), 100 + index + np.arange(size)] for index, size in enumerate(leaves)]
    return [Example((TokenSequence(row, np.ones(len(row))),)) for row in rows]


def pieces_of(pack, size):
    return [make_piece(pack, outline) for outline in Tree.of(pack).cut(size)]


@hypothesis_settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(packs(), st.integers(10, 300))
@example(make_pack(behind_a_stem(18, 5, 80, 90)), 100)
@example(make_pack(behind_a_stem(18, 5, 80, 90)), 300)
def test_cudas_tiles_equal_dense_attention(gpu_kernels_on_the_cpu, pack, size):
    torch.manual_seed(0)
    for piece in pieces_of(pack, size):
        tokens, depth = len(piece.tokens), piece.depth
        shapes = (tokens, 2, 4), (depth + tokens, 1, 4), (depth + tokens, 1, 4)
        q, k, v = inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
        on_path = torch.zeros(tokens, tokens, dtype=torch.bool)
        for segment in range(len(piece.parents)):
            for part in piece.path(segment):
                on_path[slice(*piece.bounds[segment : segment + 2]), slice(*piece.bounds[part : part + 2])] = True
        visible = torch.cat([on_path.new_ones(tokens, depth), on_path.tril()], dim=1)
        expected, grad_out = dense_attention(q, k, v, visible, 0.5)[0], torch.randn_like(q)

        stack = attention.KeyValueStack(depth, k, v)
        stack.tensors = [x.detach()[:depth] for x in (k, v)]
        tiling = attention.Tiling(cuda_attention.cut(piece, torch.from_numpy, None, True), torch.float32)
        out = attention.attend(q, k[depth:], v[depth:], tiling, 0.5, attention.Link(stack, depth, torch.zeros(0)))
        found = torch.autograd.grad(out, inputs, grad_out)
        found[1][:depth], found[2][:depth] = stack.gradients
        torch.testing.assert_close((out, *found), (expected, *torch.autograd.grad(expected, inputs, grad_out)))


def test_long_logs_take_their_shared_stem_into_their_own_tiles():
    pack = make_pack(behind_a_stem(80, 5000, 6000, 9000))
    _, *leaves = (cuda_attention.cut(piece, torch.from_numpy, None, True) for piece in pieces_of(pack, 12_000))
    assert [[(tile.queries, tile.stem) for tile in tiles] for tiles in leaves] == [
        [(slice(0, 4999), 80), (slice(4999, 10_998), 80)],
        [(slice(0, 8999), 80)],
    ]


@pytest.mark.parametrize("leaves", [[5000] + [20] * 32, [3000] * 3], ids=["many branches", "no long leaf"])
def test_ancestors_keep_their_tile_where_copies_of_them_would_cost_more(leaves):
    piece = pieces_of(make_pack(behind_a_stem(600, 9500, *leaves)), 9500)[-1]
    *own, of_ancestors = cuda_attention.cut(piece, torch.from_numpy, None, True)
    assert len(piece.parents) == len(leaves)
    assert of_ancestors.keys == range(-600, 0) and all(tile.keys.start >= 0 for tile in own)


def test_a_stem_that_is_long_beside_its_leaf_is_left_to_flash_attention():
    tiles = cuda_attention.cut(make_pack(behind_a_stem(2000, 5000, 9000)), torch.from_numpy, None, True)
    assert [tile.stem for tile in tiles if isinstance(tile, cuda_attention.CudnnTile)] == [0, 2000]


def test_soft_caps_and_sinks():
    torch.manual_seed(0)
    pack = make_pack([Example((TokenSequence(np.arange(41), np.ones(41)),))])
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((40, 4, 8), (40, 2, 8), (40, 2, 8), (4,))]
    q, k, v, sinks = inputs
    tiling = attention.Tiling(tiled_attention.cut(pack, torch.arange(40), 16, None, 2.0), torch.float32)
    out = attention.attend(q, k, v, tiling, 0.5, sinks=sinks)
    scores = 2 * torch.tanh(torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, 1)) * 0.5 / 2)
    scores = torch.cat([scores + torch.full((40, 40), -torch.inf).triu(1), sinks[:, None, None].expand(4, 40, 1)], -1)
    expected = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :-1], v.repeat_interleave(2, 1))
    grad_out = torch.randn_like(out)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(*(torch.autograd.grad(result, inputs, grad_out) for result in (out, expected)))


def test_the_allocators_settings_come_before_pytorch():
    """MPS reads its watermark once, at the first question about its memory, and oneDNN its caches' sizes."""
    script = (
        "import os, sys, workbench.engines.torch; print('torch' in sys.modules, *map(os.environ.get, sys.argv[1:]))"
    )
    names = ["PYTORCH_MPS_LOW_WATERMARK_RATIO", "AGX_RELAX_CDM_CTXSTORE_TIMEOUT"]
    names += ["ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"]
    environment = {name: value for name, value in os.environ.items() if name not in names}
    printed = subprocess.check_output([sys.executable, "-c", script, *names], env=environment, text=True)
    assert printed.split() == ["False", "0.7", "1", "64", "64"]


def test_padding_for_a_graph_leaves_the_tree_as_it_is():
    pack = make_pack(sample_examples())
    (call,) = cuda_attention.inner_tiles(pack, None, ())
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
    expected = library_pass(library_model(engine, tmp_path / "saved"), examples)
    for _ in range(3):  # directly, while it is recorded, and replayed
        assert_same(engine_pass(engine, examples, budget=20_000), expected, 0.08)
        engine.step(0.0)
    assert [shape.trunk for shape in engine._graphs._recordings] == [2048]


@on_cuda
@pytest.mark.parametrize("family", ["qwen3_moe", "gemma3", "deepseek_v3", "qwen3_5"])
def test_flash_attention_in_several_calls(family, tmp_path, monkeypatch):
    monkeypatch.setattr(cuda_attention, "_LEAST_GATHERED", 60)
    monkeypatch.setattr(cuda_attention, "_MOST_GATHERED", 0)
    # In bf16 a random linear layer's gradients are a third off, in the library too, which would hide any fault here.
    changes = {"layer_types": ["full_attention"] * 2} if family == "qwen3_5" else {}
    engine = trained_engine(make_model(tmp_path / "model", family, **changes), "torch", dtype="bfloat16")
    assert_matches_library(engine, tmp_path / "saved", tolerance=0.25 if "moe" in family or "deep" in family else 0.08)


@on_cuda
@pytest.mark.parametrize(
    ("family", "changes"),
    [("qwen3", {"head_dim": 128}), ("qwen3", {"head_dim": 256}), ("gemma3", {"head_dim": 64, "sliding_window": 700})],
    ids=str,
)
@pytest.mark.parametrize("pack_tokens", [1500, 5000, 30_000])
def test_long_segments_and_ancestors(family, changes, pack_tokens, tmp_path):
    """Against the same engine's portable tiles, in which bf16 rounds everything else alike."""
    model = make_model(tmp_path / "model", family, initializer_range=0.05, **changes)
    engine, portable = (
        trained_engine(model, "torch", dtype="bfloat16", pack_tokens=size) for size in (pack_tokens, 30_000)
    )
    portable._use_portable_kernels()
    random = np.random.default_rng(0)
    stem, trunk, *leaves = (random.integers(3, 500, size) for size in (100, 3333, 4500, 300, 4200))
    rows = [np.r_[stem, trunk, leaves[0]], np.r_[stem, trunk, leaves[1]], np.r_[stem, leaves[2]]]
    examples = [Example((TokenSequence(row, np.ones(len(row))),)) for row in rows]
    assert_same(engine_pass(engine, examples, 30_000), engine_pass(portable, examples, 30_000), 0.05)
    assert engine._flash


@on_cuda
def test_offloading_changes_nothing(tmp_path, monkeypatch):
    model = make_model(tmp_path / "model", "qwen3", num_hidden_layers=5)
    settings = {"dtype": "bfloat16", "recompute": "all", "compile": False}
    expected = engine_pass(trained_engine(model, "torch", **settings), sample_examples(scale=20))
    monkeypatch.setattr(Plan, "room", 0)
    monkeypatch.setattr(offload, "_SLAB", 2**14)
    engine = trained_engine(model, "torch", chunk_size=16384, **settings)
    monkeypatch.setattr(planning, "_PIECE_SIZES", [])
    assert set(engine.plan.recomputed(1000)) == {"offload"} and engine.plan.offloads_embedding
    assert_same(engine_pass(engine, sample_examples(scale=20)), expected, 0.02)


@on_cuda
@pytest.mark.parametrize("pack_tokens", [100, 10_000])
def test_flas_kernels(pack_tokens, tmp_path):
    pytest.importorskip("fla")
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "initializer_range": 0.02}
    heads = {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
    model = make_model(tmp_path / "model", "qwen3_5", **sizes, **heads)
    engine = trained_engine(model, "torch", dtype="bfloat16", pack_tokens=pack_tokens)
    assert engine._fla
    assert_matches_library(engine, tmp_path / "saved", sample_examples(scale=5), tolerance=0.15)
