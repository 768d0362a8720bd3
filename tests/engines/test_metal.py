"""The branches that MLX takes only on a GPU, run on the CPU's kernels, and what a Mac's memory needs."""

import logging

import numpy as np
import pytest

from tests.engines.reference import assert_matches_library, sample_examples, trained_engine
from tests.tiny import make_model
from workbench.config.train import TrainConfig
from workbench.data.examples import Example, TokenSequence
from workbench.engines import load_engine, load_for_inference
from workbench.errors import OutOfMemory
from workbench.machine import GIB, MIB
from workbench.training.loop import Trainer

device = pytest.importorskip("workbench.engines.mlx.device")
mx = pytest.importorskip("mlx.core")
pytestmark = pytest.mark.skipif(device.KIND != "cpu", reason="on a GPU, the other tests take its branches")


class Gpu:
    """Records the calls that only a GPU gets, and refuses what its kernels refuse."""

    def __init__(self, monkeypatch):
        self.granted, self.wired, self.attended, self.delta_lengths = 64 * GIB, [], [], []
        self.broken = False
        self._monkeypatch = monkeypatch
        self._attention, self._delta = mx.fast.scaled_dot_product_attention, mx.fast.gated_delta_update
        monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": self.granted})
        monkeypatch.setattr(mx, "set_wired_limit", self.wired.append)
        monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", self._attend)
        monkeypatch.setattr(mx.fast, "gated_delta_update", self._update)

    def become(self, kind):
        self._monkeypatch.setattr(device, "KIND", kind)

    def _attend(self, queries, keys, values, **options):
        if "window_size" in options:  # ours, not mlx-lm's
            self.attended.append((queries.shape[1], queries.shape[2], keys.shape[2], options["window_size"]))
            if self.broken:
                raise RuntimeError("[metal::Device] Unable to load kernel")
        return self._attention(queries, keys, values, **options)

    def _update(self, queries, *more):
        self.delta_lengths.append(queries.shape[1])
        output, state = self._delta(queries, *more)
        return output + 1 if self.broken else output, state


@pytest.fixture
def gpu(monkeypatch):
    mx.disable_compile()  # which would call g++ for each kernel. Padding and shared stages stay
    found = Gpu(monkeypatch)
    found.become("metal")
    yield found
    mx.enable_compile()
    mx.set_cache_limit(0)


@pytest.fixture(scope="module")
def fused_model(tmp_path_factory):
    """With a head size for which Metal has a kernel."""
    return make_model(tmp_path_factory.mktemp("fused"), "qwen3", head_dim=64)


@pytest.fixture(scope="module")
def linear_model(tmp_path_factory):
    """With the heads of Qwen3.5-2B's linear attention."""
    heads = {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    return make_model(tmp_path_factory.mktemp("linear"), "qwen3_5", **heads, **sizes)


def random_examples(*lengths):
    random = np.random.default_rng(0)
    return [Example((TokenSequence(random.integers(3, 100, size), np.ones(size)),)) for size in lengths]


@pytest.mark.parametrize(
    "settings",
    [{}, {"pack_tokens": 24, "recompute": "all", "chunk_size": 16, "loss_chunk": 7}, {"block_size": 10}, {"bits": 4}],
    ids=str,
)
def test_the_fused_kernel_never_gets_eight_queries_or_fewer(gpu, fused_model, settings, tmp_path):
    assert_matches_library(trained_engine(fused_model, "mlx", **settings), tmp_path)
    assert min(queries for _, queries, _, _ in gpu.attended) > 8
    assert any(queries < keys for _, queries, keys, _ in gpu.attended)


def test_sequences_of_one_length_go_through_one_call(gpu, fused_model, tmp_path):
    assert_matches_library(trained_engine(fused_model, "mlx"), tmp_path, random_examples(30, 30, 30, 30, 30))
    assert (5 * 4, 29, 29, -1) in gpu.attended


def test_a_window_is_tiled_once_it_hides_a_key(gpu, tmp_path):
    model = make_model(tmp_path / "model", "mistral", head_dim=64, sliding_window=24)
    assert_matches_library(trained_engine(model, "mlx"), tmp_path / "saved")
    assert gpu.attended and all(keys <= 24 and window == -1 for _, _, keys, window in gpu.attended)


@pytest.mark.parametrize("family", ["gemma3", "deepseek_v3"])
def test_other_head_sizes_are_tiled(gpu, family_model, family, monkeypatch, tmp_path):
    monkeypatch.setattr("workbench.engines.mlx.fast.attention.KEY_TILE", 8)
    assert_matches_library(trained_engine(family_model(family), "mlx", block_size=7, pack_tokens=40), tmp_path)
    assert not gpu.attended


def test_cudnn_gets_multiples_of_128_queries(gpu, fused_model, tmp_path):
    gpu.become("cuda")
    assert_matches_library(trained_engine(fused_model, "mlx", dtype="bfloat16"), tmp_path, tolerance=0.08)
    assert {queries % 128 for _, queries, _, _ in gpu.attended} == {0}


@pytest.mark.parametrize(("kind", "told"), [("cuda", True), ("metal", False)])
def test_the_wait_for_cudas_compiler_is_a_phase(gpu, tiny_model, kind, told):
    gpu.become(kind)
    heard = []
    load_engine(TrainConfig(model=tiny_model, engine="mlx"), longest=64, on_progress=heard.append)
    assert any(progress.task.startswith("Compiling") for progress in heard) == told


@pytest.mark.parametrize("ancestors", [0, 3616, 20_000, 31_231])
def test_padding_for_cudnn_adds_little_to_a_long_branch_and_leaves_few_shapes(ancestors):
    from workbench.engines.mlx.fast.attention import _cudnn_padding

    shapes = set()
    for queries in range(2048, 4097):
        before, after = _cudnn_padding(queries, ancestors + queries)
        assert before + after < queries / 4 and (before + queries + after) % 128 == 0
        assert before <= ancestors  # or the first queries would see no key
        shapes.add((before + queries + after, ancestors + queries + after))
    assert len(shapes) <= 10


def test_linear_attention_goes_through_the_kernel_in_short_blocks(gpu, linear_model, tmp_path):
    assert_matches_library(trained_engine(linear_model, "mlx", pack_tokens=48), tmp_path, sample_examples()[3:5])
    assert gpu.delta_lengths and max(gpu.delta_lengths) <= 128


@pytest.mark.parametrize("model", ["fused_model", "linear_model"])
def test_a_faulty_kernel_costs_only_that_kernel(gpu, model, request, caplog, tmp_path):
    gpu.broken = True
    engine = trained_engine(request.getfixturevalue(model), "mlx")
    assert engine.config.packing == "tree" and "without this device's fused kernels" in caplog.text
    assert_matches_library(engine, tmp_path, sample_examples()[3:5])


@pytest.mark.thorough
def test_compiled_stages(gpu, family_model, tmp_path):
    mx.enable_compile()
    assert_matches_library(trained_engine(family_model("qwen3_5"), "mlx", pack_tokens=48), tmp_path)


def test_no_more_is_wired_than_metal_grants(gpu, tiny_model):
    gpu.granted = 2 * GIB
    for limit in (1, 3):
        trained_engine(tiny_model, "mlx", memory_limit=limit)
    assert gpu.wired == [GIB, 2 * GIB]


def step(model, examples, **settings):
    engine = trained_engine(model, "mlx", **settings)
    load_for_inference(model, "mlx")  # as a teacher is loaded, which must not end the watch
    config = TrainConfig(model=model, steps=1, batch_size=len(examples), warmup_steps=0)
    mx.reset_peak_memory()
    return Trainer(config, engine, examples).train_step(examples)


@pytest.mark.parametrize("packing", ["tree", "off"])
def test_a_low_estimate_is_caught_although_metal_raises_nothing(gpu, fused_model, packing, caplog):
    examples = random_examples(*[250] * 8)
    unbounded = step(fused_model, examples, packing=packing)
    gpu.granted = 1  # the plan knows nothing of it
    with pytest.raises(OutOfMemory, match=r"even at the leanest setting.*MLX took"):
        step(fused_model, examples, packing=packing)
    if packing == "tree":
        gpu.granted = unbounded["peak_memory"] - 8 * MIB
        caplog.clear()
        with caplog.at_level(logging.WARNING):
            bounded = step(fused_model, examples)
        assert "trying again" in caplog.text and bounded["peak_memory"] <= gpu.granted
        assert (bounded["loss"], bounded["grad_norm"]) == pytest.approx(
            (unbounded["loss"], unbounded["grad_norm"]), 1e-4
        )


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("smollm3", {}),
        ("gemma4", {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3}),
        ("lfm2", {}),
        ("gpt2", {}),
    ],
    ids=["smollm3", "gemma4", "lfm2", "general"],
)
def test_layers_share_a_trace_only_if_they_compute_alike(gpu, family, changes, tmp_path):
    """SmolLM3's layers without rotary positions have the others' weights, and Gemma 4's read different inputs."""
    engine = trained_engine(make_model(tmp_path / "model", family, **changes), "mlx", pack_tokens=24)
    assert_matches_library(engine, tmp_path / "adapter")
