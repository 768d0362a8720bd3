"""Flags and config files of people who come from other tools."""

import json
import re

import pytest

import workbench
from workbench.cli import COMMANDS, main, parse
from workbench.config.files import read_config
from workbench.config.settings import describe, flag
from workbench.config.train import TrainConfig
from workbench.errors import InputError


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text, name="config.yaml"):
        (tmp_path / name).write_text(text)
        return read_config(name)

    return read


def changed(config):
    return {name: value for name, value in config.to_dict().items() if value != describe(TrainConfig)[name].default}


def named(notices):
    return [re.match(r"\S+ ([\w.]+)", notice)[1] for notice in notices]


def test_our_settings_in_yaml(read):
    config, notices = read(
        "model: m\ndata: [a, b]\nlr: 1e-4\npacking: off\ncompile: false\nlog_since: 2026-01-31\nbits:"
    )
    expected = {"model": "m", "data": ("a", "b"), "lr": 1e-4, "packing": "off", "compile": False}
    assert (changed(config), notices) == (expected | {"log_since": "2026-01-31"}, [])


def test_mlx_lm_counts_micro_batches_and_has_its_own_scale(read):
    config, notices = read("""
        model: m
        train: true
        data: folder
        iters: 100
        batch_size: 2
        grad_accumulation_steps: 5
        steps_per_eval: 20
        num_layers: -1
        learning_rate: 1e-5
        mask_prompt: true
        optimizer: muon
        adapter_path: adapters
        test: false
        lora_parameters: {rank: 4, keys: [self_attn.q_proj], novelty: 1}
    """)
    assert changed(config) == {
        **{"model": "m", "data": ("folder",), "steps": 20, "batch_size": 10, "eval_every": 4, "lr": 1e-5},
        **{"rank": 4, "alpha": 80, "targets": ("q_proj",), "schedule": "constant", "warmup_steps": 0},
    }
    assert named(notices) == ["optimizer", "adapter_path", "lora_parameters.novelty"]


def test_llamafactory_finds_its_datasets_by_name(read, tmp_path):
    (tmp_path / "data").mkdir()
    index = {"mine": {"file_name": "pairs.json", "ranking": True}, "theirs": {"hf_hub_url": "owner/pairs"}}
    (tmp_path / "data" / "dataset_info.json").write_text(json.dumps(index))
    config, notices = read("""
        model_name_or_path: m
        stage: dpo
        finetuning_type: lora
        lora_target: all
        quantization_bit: 4
        pref_beta: 0.2
        dataset: mine, theirs
        template: llama3
        max_samples: 1000
        per_device_train_batch_size: 2
        gradient_accumulation_steps: 8
        num_train_epochs: 3.0
        max_steps: 50
        warmup_ratio: 0.1
        lr_scheduler_type: polynomial
        bf16: true
    """)
    assert changed(config) == {
        **{"model": "m", "data": ("data/pairs.json", "owner/pairs"), "objective": "dpo", "beta": 0.2},
        **{"rank": 8, "bits": 4, "batch_size": 16, "steps": 50, "warmup_steps": 5},
    }
    assert named(notices) == ["lr_scheduler_type", "template", "max_samples"]
    assert read_config("config.yaml", local_files=False).config.data == ("mine", "theirs")


def test_axolotl(read):
    config, notices = read("""
        base_model: m
        adapter: qlora
        load_in_4bit: true
        load_in_8bit: false
        lora_r: 32
        lora_model_dir:
        datasets:
          - {path: owner/chats, type: chat_template, field_messages: turns, split: extra, roles_to_train: [user]}
        micro_batch_size: 2
        num_epochs: 4
        optimizer: adamw_torch
        wandb_project: mine
        special_tokens: {pad_token: <pad>}
    """)
    assert changed(config) == {
        **{"model": "m", "data": ("owner/chats",), "columns": ("messages=turns",), "split": "extra"},
        **{"rank": 32, "bits": 4, "batch_size": 2, "epochs": 4},
    }
    assert named(notices) == ["datasets.0.roles_to_train", "special_tokens.pad_token"]
    assert read('{"base_model": "m"}', "config.json").config.method == "full"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model_name_or_path: m\nstage: ppo", "stage: ppo is not offered here"),
        ("model_name_or_path: m\nstage: dpo\npref_loss: orpo", "pref_loss: orpo is not offered here"),
        ("iters: many", "iters is 'many', which is not a number"),
        ("model: m\nrank: [4", "line 2: is not valid YAML"),
        ("- a\n- b", "holds no settings"),
        ("ranks: 4", "Did you mean 'rank'?"),
        ("format_version: 99", "Upgrade"),
    ],
)
def test_what_would_train_something_else_is_refused(read, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(text)


def test_the_command_takes_such_a_config_and_names_what_it_leaves(tmp_path, caplog):
    (tmp_path / "lora.yaml").write_text("model_name_or_path: m\nneftune_noise_alpha: 5")
    assert main(["train", "--config", str(tmp_path / "lora.yaml")]) == 2  # it names no data
    assert "LlamaFactory's neftune_noise_alpha is not carried over." in caplog.text


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("train --learning-rate 1e-4", "Here it is called --lr. See `workbench train --help`."),
        ("train --iters=5", "Here it is called --steps."),
        ("train --lora_rank 4", "Here it is called --rank."),
        ("runs add --num-layers 4", "Here it is called --layers. See `workbench runs add --help`."),
        ("train --method qlora", "Give --method lora --bits 4."),
        ("train --gradient-accumulation-steps 4", "--batch-size"),
        ("train --grad-checkpoint", "--recompute all"),
        ("data inspect x --max-lenght 9", "Did you mean --max-length? See `workbench data inspect --help`."),
        ("chat run --learning-rate 1", "there is no flag --learning-rate. See `workbench chat --help`."),
        ("stop run other", "workbench stop: 'other' is not expected here."),
    ],
)
def test_an_unknown_flag_points_to_ours(line, hint, capsys):
    assert main(line.split()) == 2
    assert hint in capsys.readouterr().err


def printed_by(words, capsys):
    with pytest.raises(SystemExit) as ended:
        parse(words)
    assert ended.value.code == 0
    return capsys.readouterr().out


def test_version(capsys):
    assert printed_by(["--version"], capsys) == f"workbench {workbench.__version__}\n"


def test_help_shows_every_default(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "2000")
    entries = {entry.split()[0].rstrip(","): entry for entry in printed_by(["train", "--help"], capsys).split("\n  --")}
    assert [name for name in describe(TrainConfig) if "Default" not in entries[flag(name)[2:]]] == ["model"]
    assert "Default: 0.0." in entries["dropout"] and "Default: off." in entries["redact"]
    assert re.search(r"--show N .* Default: 0\.", printed_by(["eval", "--help"], capsys))
    assert all(printed_by([command, "--help"], capsys) for command in COMMANDS)


def test_yaml_in_capitals_or_an_older_encoding(tmp_path):
    path = tmp_path / "settings.yaml"
    path.write_text("model: a\nsteps: NULL\n")
    assert read_config(path).config.steps is None
    path.write_bytes("# Réglages\nmodel: a\n".encode("cp1252"))
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read_config(path)
