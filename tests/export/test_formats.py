"""Each export is verified by its real consumer as it is written. These tests demand far more than that check does."""

import json
import shutil
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.tiny import make_model, make_tokenizer
from workbench.cli import main
from workbench.errors import Failure, InputError
from workbench.export.formats import merged
from workbench.export.record import ExportConfig
from workbench.export.tuned import rounded
from workbench.export.verification import verify
from workbench.export.writing import export
from workbench.machine import this_machine
from workbench.runs.store.folder import Run

needs_mlx = pytest.mark.skipif("mlx" not in this_machine().engines, reason="MLX is not installed")
MLX = pytest.param("mlx", marks=needs_mlx)


def assert_exact(result):
    for check in result.checks:
        if "not installed" not in check.note:
            assert check.verified and check.error < 1e-4 and check.kept == pytest.approx(1, abs=1e-4), str(check)
    assert result.verified


def copy_of(run, folder):
    return Run(shutil.copytree(run.path, folder))


@pytest.mark.parametrize("format", ["peft", MLX, "merged"])
@pytest.mark.parametrize("method", ["lora", "dora"])
def test_an_adapter_of_either_engine_is_the_same_in_every_format(trained, engine_name, method, format):
    assert_exact(export(trained(engine=engine_name, method=method), ExportConfig(format=format)))


@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_moe", "gemma3", "phi3", "deepseek_v3"])
def test_families_merge_for_both_libraries(trained, family):
    assert_exact(export(trained(family), ExportConfig(format="merged")))


@pytest.mark.parametrize("family", ["gpt2", "qwen3_5", "mistral"])
def test_a_model_that_mlx_lm_refuses_or_misreads_says_so(trained, family):
    by_transformers, by_mlx = export(trained(family), ExportConfig(format="merged")).checks
    assert by_transformers.verified and by_transformers.error < 1e-4
    assert not by_mlx.verified and by_mlx.note


def test_a_bitsandbytes_checkpoint_merges_into_a_plain_model(trained, tiny_model, tmp_path):
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    AutoModelForCausalLM.from_pretrained(tiny_model, quantization_config=nf4).save_pretrained(tmp_path)
    result = export(trained(model=make_tokenizer(tmp_path), engine="torch"), ExportConfig(format="merged"))
    assert result.verified and result.checks[0].error < 0.02
    assert load_file(result.folder / "model.safetensors").keys() == load_file(tiny_model / "model.safetensors").keys()


@pytest.mark.parametrize(
    "settings",
    [
        {"objective": "dpo", "data": "short-answers"},
        {"objective": "kto", "data": "thumbs", "steps": 2},
        {"objective": "grpo", "reward": "length:5", "generations": 2, "max_new_tokens": 6, "steps": 2},
        {"method": "full", "from_scratch": True, "data": "lighthouse-log", "template": None, "max_length": 64},
    ],
)
def test_other_kinds_of_run(trained, settings):
    assert_exact(export(trained(**settings)))


def test_an_export_of_a_newer_release_is_not_replaced(trained):
    config = ExportConfig(format="peft", verify=False)
    record = export(trained(), config).folder / "export.json"
    record.write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="Upgrade"):
        export(trained(), config)
    assert "99" in record.read_text()


def test_a_full_run_exports_whole_and_has_no_adapter(trained, engine_name):
    run = trained(engine=engine_name, method="full", lr=2e-3)
    result = export(run)
    assert result.format == "merged"
    assert_exact(result)
    with pytest.raises(InputError, match="leaves no adapter"):
        export(run, ExportConfig(format="peft"))


@pytest.mark.parametrize(
    ("scaling", "format"),
    [("yarn", "peft"), ("yarn", "merged"), ("linear", "merged"), pytest.param("ntk", "mlx", marks=needs_mlx)],
)
def test_rope_scaling_is_carried(trained, scaling, format):
    result = export(trained(rope_scaling=scaling, rope_factor=4), ExportConfig(format=format))
    assert_exact(result)
    assert bool(result.notices) == (format != "merged")


@needs_mlx
def test_an_mlx_adapter_has_its_own_layout_and_reaches_past_16_layers(trained, tmp_path):
    model = make_model(tmp_path / "deep", num_hidden_layers=18)
    run = trained(model=model, steps=2, alpha=12, layers=17, targets=("k_proj", "up_proj"))
    result = export(run, ExportConfig(format="mlx"))
    assert_exact(result)
    config = json.loads((result.folder / "adapter_config.json").read_text())
    assert (config["num_layers"], config["lora_parameters"]["scale"]) == (17, 3)
    weights = load_file(result.folder / "adapters.safetensors")
    assert weights["model.layers.1.mlp.up_proj.lora_a"].shape == (64, 4)
    assert weights["model.layers.1.mlp.up_proj.lora_b"].shape == (4, 128)


@pytest.mark.parametrize("format", ["peft", "mlx", "merged", "gguf"])
def test_an_adapter_that_does_not_fit_the_model_is_an_error(trained, tmp_path, format):
    run = copy_of(trained(), tmp_path / "run")
    file = run.result() / "adapter_model.safetensors"
    save_file({name.replace("self_attn", "attention"): array for name, array in load_file(file).items()}, file)
    (file.parent / "checksums.json").unlink()  # or the change would count as damage, and a checkpoint would stand in
    with pytest.raises(InputError, match="does not fit"):
        export(run, ExportConfig(format=format, verify=False), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantized_run_merges_onto_the_weights_it_was_trained_against(trained, engine_name, bits):
    result = export(trained(engine=engine_name, bits=bits), ExportConfig(format="merged"))
    # bitsandbytes' 8-bit layers round their inputs as well, which no weight can hold.
    assert all(
        check.verified and check.error < (0.05 if bits == 8 else 1e-3) for check in result.checks if check.tokens
    )
    assert result.verified


@pytest.mark.parametrize("stacked", [False, True])
def test_quantized_experts_are_merged_as_they_were_trained_against(trained, engine_name, stacked, tmp_path):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(make_model(tmp_path / "usual", "qwen3_moe"))
    model.save_pretrained(base := make_tokenizer(tmp_path / "base"), save_original_format=not stacked)
    assert stacked == any(name.endswith("gate_up_proj") for name in load_file(base / "model.safetensors"))
    result = export(trained(model=base, engine=engine_name, bits=4), ExportConfig(format="merged"))
    assert result.verified and all(check.error < 1e-3 for check in result.checks if check.tokens)


@pytest.mark.parametrize("format", ["peft", MLX])
def test_the_adapter_of_a_quantized_run_is_measured_on_the_unquantized_base(trained, engine_name, format):
    result = export(trained(engine=engine_name, bits=4), ExportConfig(format=format))
    assert result.verified and result.checks[0].error > 0.01 and "trained on 4-bit weights" in result.verdict


@needs_mlx
def test_requantizing_is_measured_and_fails_when_it_rounds_the_fine_tune_away(trained, tmp_path):
    quantized = export(trained(), ExportConfig(format="merged", precision="mlx-4bit"), tmp_path / "4bit")
    assert [check.consumer for check in quantized.checks] == ["mlx-lm"] and 0.5 < quantized.checks[0].kept < 1.2
    assert load_file(tmp_path / "4bit/model.safetensors")["model.layers.0.mlp.up_proj.weight"].dtype == np.uint32

    slight = trained(model=quantized.folder, engine="mlx", lr=1e-3, data="pirate-chat")
    assert_exact(export(slight, ExportConfig(format="merged")))
    with pytest.raises(Failure, match="the fine-tune is lost"):
        export(slight, ExportConfig(format="merged", precision="mlx-4bit"), tmp_path / "again")
    assert [path.name for path in tmp_path.iterdir()] == ["4bit"]


def test_a_bf16_model_stays_bf16_and_keeps_a_slight_fine_tune(trained):
    result = export(trained(stored="bfloat16", lr=1e-4), ExportConfig(format="merged"))
    assert {array.dtype.name for array in load_file(result.folder / "model.safetensors").values()} == {"bfloat16"}
    assert json.loads((result.folder / "config.json").read_text())["dtype"] == "bfloat16"
    assert result.verified and result.checks[0].kept == pytest.approx(1, abs=0.2)


def test_rounding_to_bf16_keeps_small_changes_on_average_and_exact_values_exactly():
    exact = np.random.default_rng(0).normal(size=(300, 300)).astype(ml_dtypes.bfloat16).astype(np.float32)
    assert (rounded(exact, "bf16") == exact).all()
    changed = rounded(exact * np.float32(1.0005), "bf16").astype(np.float32)
    assert np.mean(changed / exact - 1) == pytest.approx(0.0005, rel=0.05)
    with pytest.raises(InputError, match="too large for f16"):
        rounded(exact * 1e5, "f16")


def test_a_model_is_merged_in_little_more_memory_than_one_shard(trained, tmp_path, monkeypatch):
    model = make_model(tmp_path / "wide", num_hidden_layers=12, hidden_size=128, intermediate_size=512)
    run = trained(model=model, steps=2, rank=1)
    monkeypatch.setattr(merged, "SHARD_BYTES", 2**20)
    write_shards, peaks = merged._write_shards, []

    def measured(*arguments):
        tracemalloc.start()
        write_shards(*arguments)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()

    monkeypatch.setattr(merged, "_write_shards", measured)
    result = export(run, ExportConfig(format="merged"))
    assert_exact(result)
    assert len(list(result.folder.glob("model-*.safetensors"))) > 10 and 2**19 < peaks[0] < 2 * 2**20


def test_the_command_exports_a_checkpoint_and_overwrites_nothing(trained, tmp_path, capsys):
    run, out = trained(save_every=2), tmp_path / "deep" / "out"
    command = ["export", str(run.path), "--format", "peft", "--checkpoint", "2", "--out", str(out)]
    assert main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["verified"]
    weights = "adapter_model.safetensors"
    assert (
        (out / weights).read_bytes() == (run.result(2) / weights).read_bytes() != (run.result() / weights).read_bytes()
    )
    assert "state.safetensors" not in {path.name for path in out.iterdir()}

    for words, message in [
        (command, "is not empty"),
        (["export", str(run.path), "--precision", "q8_0"], "peft is not written in q8_0"),
        (["export", str(run.path), "--checkpoint", "3"], "has no checkpoint"),
        (["export", str(run.path), "--out", str(out / weights / "below")], "can't be written"),
        (["export", "nowhere"], "is not a run"),
    ]:
        assert main(words) == 2
        assert message in capsys.readouterr().err


def test_without_its_consumer_an_export_is_not_verified(trained, monkeypatch, tmp_path, capsys):
    run = trained()
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["export", str(run.path), "--format", "gguf"]) == 0
    assert "llama.cpp: not verified (llama-server is not installed)" in capsys.readouterr().out
    assert main(["export", str(run.path), "--format", "gguf", "--precision", "q4_k_m"]) == 2
    assert "needs the program llama-quantize" in capsys.readouterr().err


def test_a_run_whose_data_is_gone_is_verified_on_its_own_replies(trained, tmp_path, caplog):
    run = copy_of(trained(), tmp_path / "run")
    shutil.rmtree(run.path / "prepared")
    run.update_config(data=[str(tmp_path / "gone.jsonl")])
    assert_exact(export(run))
    assert "Verifying on general questions" in caplog.text


@pytest.mark.parametrize(
    ("kept", "noise", "outcome"),
    [(1, 0.01, True), (0.7, 0.1, True), (0.1, 0.01, "lost"), (2, 0.01, "away"), (1, 2, "away"), (0.5, 0.2, False)],
)
def test_the_verdict(kept, noise, outcome):
    random = np.random.default_rng(0)
    base, change = -random.exponential(2, 200), random.normal(0.5, 0.5, 200)
    scores = ("consumer", base + kept * change + random.normal(0, noise, 200), base + change, base, verify.FINE)
    if isinstance(outcome, str):
        with pytest.raises(Failure, match=outcome):
            verify.judge(*scores)
    else:
        check = verify.judge(*scores)
        assert check.verified == outcome and check.kept == (pytest.approx(kept, abs=0.03) if outcome else None)
