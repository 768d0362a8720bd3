import argparse
import html
import json
import re
import shlex
from dataclasses import dataclass

import gradio as gr
import pytest
from huggingface_hub import HfApi, ModelInfo

from tabs.components import pickers, presets, views
from tabs.components.forms import Form
from tabs.train import checks as train_checks
from workbench.cli import train
from workbench.cli.flags import given_settings
from workbench.config.command import as_command
from workbench.config.presets import PRESETS, apply_preset, preset_of
from workbench.config.settings import setting
from workbench.config.train import TrainConfig
from workbench.errors import InputError

UNUSUAL = TrainConfig(
    model="my models/it's here",
    data=("a b.jsonl", "$(date).csv"),
    data_weights=(2, 0.5),
    objective="grpo",
    reward=(r"regex:\d+; *", "json"),
    sample_prompt=("-1 + 2?",),
    bits=4,
    lr=3e-5,
    compile=False,
    redact=True,
    val_fraction=0,
)


def test_the_command_gives_the_same_settings():
    parser = argparse.ArgumentParser()
    train.add_arguments(parser)
    program, command, *words = shlex.split(as_command("train", UNUSUAL))
    assert (program, command) == ("workbench", "train")
    assert TrainConfig(**given_settings(parser.parse_args(words), TrainConfig)) == UNUSUAL
    assert "--rank" not in words


def test_a_new_setting_gets_a_field_and_every_value_survives_the_form():
    @dataclass(frozen=True, kw_only=True)
    class Extended(TrainConfig):
        title = "New"
        novelty: int = setting(3, "Its line of help.")

    with gr.Blocks():
        form = Form(Extended)
        assert "New" in form.add_rest()
    assert form.fields["novelty"].info == "Its line of help."
    config = Extended(**UNUSUAL.to_dict(), novelty=0)
    assert Extended(**form.read(form.fill(config.to_dict()))) == config


def completed(values):
    """No preset can know the teacher that distillation needs."""
    return TrainConfig(**values | {"teacher": "t"})


@pytest.mark.parametrize("before", PRESETS)
def test_a_preset_replaces_the_last_one_and_keeps_the_users_own_settings(before):
    for name, preset in PRESETS.items():
        config = completed(apply_preset(name, completed({"seed": 7, **PRESETS[before]}).to_dict()))
        assert config == completed({"seed": 7, **preset})
        assert preset_of(config.to_dict()) == name
    assert preset_of({"steps": 1234}) is None


def test_a_learning_rate_stays_with_its_objective_and_is_questioned_under_another_method():
    quick = presets.for_objective({"model": "m"}, "sft") | {"steps": "50", "rank": "4"}
    assert presets.for_objective(quick, "sft") == quick
    assert TrainConfig(**presets.for_objective(quick, "dpo")) == TrainConfig(model="m", objective="dpo", rank=4)
    assert not any(train_checks.rate_warning(completed(preset)) for preset in PRESETS.values())
    assert "times the default" in train_checks.rate_warning(TrainConfig(**quick, method="full"))


def test_a_preset_whose_length_was_changed_leaves_nothing_behind():
    quick, standard, thorough, _, preferences, *_ = PRESETS
    assert apply_preset(preferences, PRESETS[quick] | {"steps": 50}) == {"objective": "dpo"}
    assert apply_preset(standard, PRESETS[quick] | {"steps": 50}) == {}
    assert apply_preset(standard, PRESETS[thorough] | {"epochs": 2}) == {}
    assert apply_preset(standard, {"lr": 1e-3, "rank": 32}) == {"lr": 1e-3, "rank": 32}
    assert apply_preset(preferences, {"lr": 1e-3}) == {"objective": "dpo"}
    assert [presets.rate_for(objective, "5e-4") for objective in ("sft", "dpo")] == ["5e-4", ""]
    assert presets.rate_for("dpo", "1e-6") == "1e-6"


def test_a_long_curve_is_thinned_but_keeps_its_spike_and_its_ends():
    points = [(step, 99.0 if step == 54321 else 1.0) for step in range(100_000)] + [(100_000, float("nan"))]
    chart = json.loads(html.unescape(re.search('data-chart="(.*)"', views.chart("Loss", {"a": points}))[1]))
    [(_, drawn)] = chart["curves"]
    assert len(drawn) < 1100 and [54321, 99] in drawn
    assert (drawn[0][0], drawn[-1][0]) == (0, 99_999)


def test_an_edited_entry_of_the_model_list_loses_its_aside():
    with gr.Blocks():
        form = Form(TrainConfig)
        form.fields["model"] = pickers.model_picker()
    entry, model = pickers.model_choices()[0]
    assert entry != model
    assert form.read([entry.replace("135M", "360M")]) == {"model": model.replace("135M", "360M")}


def test_the_hub_search_offers_only_language_models(monkeypatch):
    def list_models(api, search, **options):
        tasks = {"a/embedder": "sentence-similarity", "a/writer": "text-generation", "a/seer": "image-text-to-text"}
        return [ModelInfo(id=name, pipeline_tag=task) for name, task in tasks.items() if search in name]

    monkeypatch.setattr(HfApi, "list_models", list_models)
    assert pickers.find_models(" a/ ") == ["a/writer", "a/seer"]
    with pytest.raises(InputError, match="no language model"):
        pickers.find_models("embedder")
