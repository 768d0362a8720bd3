"""What is read from a config, and the memory plans made from it."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.engines.reference import trained_engine
from tests.tiny import TUNED
from workbench.config.engine import EngineConfig
from workbench.data.examples import Example, TokenSequence
from workbench.data.pieces import Tree
from workbench.engines import memory
from workbench.engines.planning import choose_route, estimate, plan_packs
from workbench.machine import GIB, Machine
from workbench.models.architecture import Architecture


def shared_prefix(length, branches):
    return Tree(np.cumsum([0, length, *branches]).tolist(), [-1] + [0] * len(branches))


def with_changes(config, **changes):
    file = Path(config.model, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return config


@pytest.fixture
def on(monkeypatch):
    """Plans as on a machine of this kind, with 64 GiB of main memory."""

    def pretend(device):
        machine = Machine(device, "a GPU", 24 * GIB, ("torch",), True)
        for module in ("memory", "planning"):
            monkeypatch.setattr(f"workbench.engines.{module}.this_machine", lambda: machine)
        monkeypatch.setattr(memory, "host_memory", lambda: 64 * GIB)

    return pretend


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
    ways, counts = [], []
    for limit in (60, 20, 14, 12, 10, 9):
        found = estimate(three_billion.replace(memory_limit=limit), 8192, 8192)
        assert found.bytes <= limit * GIB
        assert choose_route(found.plan, shared_prefix(4096, [4096] * 8)).peak <= limit * GIB
        modes = found.plan.recomputed(8192)
        ways.append(set(modes))
        counts.append(modes.count("mlp") + 2 * modes.count("all"))
    assert counts[0] == 0 and counts == sorted(set(counts))
    assert ways == [{"none"}, {"none", "mlp"}, *[{"mlp", "all"}] * 3, {"all"}]
    assert set(estimate(three_billion.replace(memory_limit=60, recompute="all"), 8192).plan.recomputed(8192)) == {"all"}


def test_what_cannot_fit_gets_the_leanest_plan(three_billion):
    found = estimate(three_billion.replace(memory_limit=4), 8192)
    assert found.bytes > found.limit
    assert (found.plan.chunk_size, set(found.plan.recomputed(8192))) == (256, {"all"})
    assert estimate(three_billion.replace(memory_limit=4, bits=4), 2048).bytes <= 4 * GIB


@pytest.mark.parametrize("device", ["apple", "cuda"])
def test_a_long_preamble_is_shared_in_ten_gigabytes(three_billion, on, device):
    on(device)
    plan = estimate(three_billion.replace(bits=4, memory_limit=10), 24_096).plan
    route = choose_route(plan, shared_prefix(20_000, [4096] * 8))
    assert route.peak <= 10 * GIB
    assert sum(visit.outline.size for visit in route.visits if visit.backward) == 20_000 + 8 * 4096
    assert set(route.plan.recomputed(route.largest)) <= {"none", "mlp"}  # no branch attends to it a second time


def test_only_an_nvidia_card_offloads(three_billion, on):
    sizes = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "tie_word_embeddings": False}
    seven_billion = with_changes(three_billion, **sizes, num_attention_heads=28, num_key_value_heads=4)
    config = seven_billion.replace(bits=4, memory_limit=10)
    on("cuda")
    found = estimate(config, 32768)
    assert found.bytes <= found.limit and found.plan.offloads_embedding and "offload" in found.plan.recomputed(32768)
    assert not estimate(config, 128).plan.offloads_embedding
    assert estimate(config.replace(offload=False), 32768).bytes > found.limit
    on("apple")
    assert estimate(config, 32768).bytes > found.limit
    assert estimate(config.replace(quantize_embeddings=True), 32768).bytes <= found.limit


def test_keys_that_outweigh_the_layers_inputs_are_not_kept(three_billion, on):
    """Every head has its own. The prefix is then computed again, so that the step fits as its longest example does."""
    on("apple")
    config = with_changes(three_billion, num_key_value_heads=16).replace(bits=4, memory_limit=10)
    plan = estimate(config, 20_000).plan

    def packs(shared):
        rows = [np.r_[np.zeros(shared), np.full(20_000 - shared, row)] for row in range(1, 9)]
        return plan_packs(plan, [Example((TokenSequence(row, np.ones(len(row))),)) for row in rows], whole=False)

    assert len(packs(500)) == 1
    assert len(packs(16_000)) > 1
    assert all(choose_route(plan, Tree.of(pack)).peak <= plan.limit for pack in packs(16_000))
