"""What is known of a model before its download: its size, its speed, its exports, or why it is refused."""

import dataclasses
import json
import shutil

import pytest
from safetensors.numpy import load_file

from tests.families.layouts import as_mlx_community, as_published, with_config
from tests.taught import exchange, write_rows
from workbench.cli import main
from workbench.config.engine import EngineConfig
from workbench.engines import load_engine
from workbench.engines.planning import estimate
from workbench.errors import InputError
from workbench.machine import GIB, Machine, this_machine
from workbench.models import stored, support
from workbench.models.architecture import Architecture
from workbench.models.suggested import suggestions
from workbench.models.support import engine_for, outlook

needs_both = pytest.mark.skipif(len(this_machine().engines) < 2, reason="needs both engines")
MAC = Machine("apple", "M2", 16 * GIB * 2 // 3, ("mlx",), True)


@pytest.fixture
def on_the_hub(hub, empty_hub_cache):
    stored.hub_tensors.cache_clear()
    yield hub
    stored.hub_tensors.cache_clear()


def downloaded_weights(cache):
    return list(cache.rglob("*.safetensors"))


def test_headers_are_read_from_the_hub_without_the_weights(on_the_hub, empty_hub_cache, family_model):
    on_the_hub.add_model("ada/coder", family_model("starcoder2"))
    assert stored.stored_tensors("ada/coder") == stored.stored_tensors(str(family_model("starcoder2")))
    assert not downloaded_weights(empty_hub_cache)


@pytest.mark.parametrize("family", ["gpt2", "starcoder2", "mamba"])
def test_a_model_without_a_family_is_counted_from_its_headers(engine_name, family_model, family):
    config = EngineConfig(model=family_model(family), engine=engine_name, rank=4)
    adapter = load_engine(config.replace(packing="off")).gradients()
    assert estimate(config, 64).trainable_parameters == sum(array.size for array in adapter.values())
    weights = load_file(family_model(family) / "model.safetensors")
    matrices = sum(array.size for name, array in weights.items() if name.endswith(".weight") and array.ndim == 2)
    assert estimate(config.replace(method="full"), 64).trainable_parameters == matrices


@needs_both
@pytest.mark.parametrize("family", ["gemma4", "qwen3_5_moe"])
def test_a_quantized_checkpoint_is_counted_as_it_lies_in_memory(family, tmp_path):
    """With its quantized embeddings, Gemma 4's second embedding, and without a tower that MLX never loads."""
    from mlx.utils import tree_flatten

    model = as_mlx_community(as_published(tmp_path / "original", family), tmp_path / "model", tower=True)
    engine = load_engine(EngineConfig(model=model, dtype="float32", packing="off"))
    held = sum(array.nbytes for name, array in tree_flatten(engine.model.parameters()) if ".lora_" not in name)
    assert Architecture.of(str(model)).stored_bytes(4) == held
    plan = estimate(EngineConfig(model=model, dtype="float32"), 64).plan
    by_config = dataclasses.replace(plan, architecture=Architecture.from_config(plan.architecture.family.config))
    assert held < plan.peak(64) < by_config.peak(64)  # which takes the embeddings for 16 or 32 bits


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "is not a causal language model, but a BertFor"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "is not a causal language model"),
        ({"model_type": "unheard_of"}, "knows no (causal )?language model of the type 'unheard_of'"),
        ({"quantization_config": {"quant_method": "hqq"}}, "is quantized with hqq"),
    ],
)
def test_a_model_that_cannot_train_is_refused_before_its_download(
    engine_name, on_the_hub, empty_hub_cache, tiny_model, changes, message, tmp_path, capfd
):
    on_the_hub.add_model("ada/odd", with_config(shutil.copytree(tiny_model, tmp_path / "model"), **changes))
    data = write_rows(tmp_path / "rows.jsonl", [exchange("Hello", "Hi")] * 2)
    assert main(["train", "--model", "ada/odd", "--data", str(data), "--engine", engine_name]) == 2
    with pytest.raises(InputError, match=message):
        load_engine(EngineConfig(model="ada/odd", engine=engine_name))
    assert "Traceback" not in capfd.readouterr().err and not downloaded_weights(empty_hub_cache)


@pytest.mark.parametrize(
    "changes",
    [
        {"hidden_size": 65},
        {"hidden_act": 7, "rope_parameters": {"rope_type": "odd"}},
        {"layer_types": ["full_attention"]},
        {"num_attention_heads": "four"},
        {"text_config": 3},
        {"quantization_config": "yes"},
    ],
    ids=str,
)
def test_no_load_of_an_odd_config_ends_in_a_traceback(engine_name, tiny_model, changes, tmp_path):
    model = with_config(shutil.copytree(tiny_model, tmp_path / "model"), **changes)
    with pytest.raises(InputError):
        load_engine(EngineConfig(model=model, engine=engine_name))


@pytest.mark.parametrize("method", ["mxfp4", "awq", "gptq"])
def test_a_machine_with_mlx_alone_gives_it_what_it_reads(method, monkeypatch):
    monkeypatch.setattr(support, "this_machine", lambda: MAC)
    monkeypatch.setattr("workbench.machine.this_machine", lambda: MAC)

    def family(method):
        return Architecture.from_config({"model_type": "llama", "quantization_config": {"quant_method": method}}).family

    assert engine_for("model", family(method), "auto") == "mlx"
    with pytest.raises(InputError, match="only the engine torch reads"):
        engine_for("model", family("bitsandbytes"), "auto")


@needs_both
def test_the_outlook_names_the_path_and_the_exports(family_model, tmp_path):
    def found(model, **settings):
        result = outlook(EngineConfig(model=model, **settings))
        return result.path, " ".join(result.exports)

    assert found(family_model("granite4")) == ("tuned", "peft mlx merged gguf")
    assert found(family_model("granite4"), method="full", packing="off") == ("plain", "merged gguf")
    assert found(as_mlx_community(family_model("granite4"), tmp_path / "copy")) == ("tuned", "mlx merged gguf")
    assert found(family_model("starcoder2")) == ("general", "peft mlx merged")
    assert found(family_model("mamba"))[0] == "plain"
    with pytest.raises(InputError, match="Use --engine mlx"):
        found(tmp_path / "copy", engine="torch")


@needs_both
def test_nobody_downloads_16_bits_to_train_in_4(on_the_hub, tiny_model):
    on_the_hub.add_model("Qwen/Qwen3-1.7B", tiny_model)
    config = EngineConfig(model="Qwen/Qwen3-1.7B", engine="mlx", bits=4)
    assert outlook(config).ready_copy == "mlx-community/Qwen3-1.7B-4bit"
    assert outlook(config.replace(engine="torch")).ready_copy is None
    on_a_mac = suggestions(MAC)
    assert {"Qwen/Qwen3.5-2B", "mlx-community/Qwen3.5-4B-4bit"} <= on_a_mac.keys()
    assert not {"Qwen/Qwen3.5-4B", "mlx-community/Qwen3-14B-4bit"} & on_a_mac.keys()
    on_a_card = suggestions(Machine("cuda", "card", 12 * GIB, ("torch",), True))
    assert on_a_card["Qwen/Qwen3.5-4B"] == ["images", "fits in 4 bits"] and "mlx" not in "".join(on_a_card)


@pytest.mark.parametrize(("family", "saves"), [("starcoder2", True), ("mamba", False)])
def test_inspect_promises_no_saving_that_the_model_will_not_have(family_model, family, saves, tmp_path, capfd):
    data = write_rows(tmp_path / "rows.jsonl", [exchange(f"What is {number}?", "Good") for number in range(8)])
    assert main(["data", "inspect", str(data), "--model", str(family_model(family)), "--json"]) == 0
    report = json.loads(capfd.readouterr().out)
    assert (report["packing"]["saving"] > 0.2) if saves else (report["packing"]["saving"] == 0)
    assert any("save nothing" in notice for notice in report["notices"]) != saves
