import json
import shutil
from collections import namedtuple

import pytest

from tests.runs.helpers import flags
from workbench.cli import main
from workbench.config.train import TrainConfig
from workbench.engines.base import BaseEngine
from workbench.errors import OutOfMemory
from workbench.runs.execution.in_process import train_in_process
from workbench.runs.preflight import fit_check
from workbench.runs.preflight.dry_run import dry_run
from workbench.runs.store.folder import Run, all_runs
from workbench.training.loop import Trainer

QWEN_3B = {
    "model_type": "qwen2",
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
}


@pytest.fixture
def large(tmp_path, engine_name):
    """A config with neither weights nor data behind it."""
    (tmp_path / "config.json").write_text(json.dumps(QWEN_3B))
    return TrainConfig(model=tmp_path, engine=engine_name, dtype="bfloat16", max_length=32768)


def free_disk(monkeypatch, free):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(free))


def test_advice_needs_no_weights(large):
    advice = fit_check.advise(large.replace(memory_limit=1000))
    assert advice.trainable_parameters == 29_933_568  # as PEFT counts it
    assert advice.memory > 6e9 and advice.disk_needed > 6e9  # the weights, and their download
    assert advice.remedies == () and "29,933,568 parameters" in str(advice)


@pytest.mark.parametrize(
    ("settings", "first_change"),
    [
        ({"memory_limit": 30, "recompute": "none", "packing": "off"}, {"recompute": "auto"}),
        ({"memory_limit": 5.5, "max_length": 1024}, {"bits": 8}),
        ({"memory_limit": 30, "method": "full"}, {"method": "lora"}),
        ({"memory_limit": 3.2, "max_length": 1024, "bits": 4}, {"quantize_embeddings": True}),
        ({"memory_limit": 4.5}, {"bits": 4}),
    ],
)
def test_each_remedy_makes_it_fit(large, monkeypatch, settings, first_change):
    free_disk(monkeypatch, 10**13)
    config = large.replace(**settings)
    advice = fit_check.advise(config)
    assert not advice.fits and str(advice).startswith("Does not fit")
    assert first_change.items() <= advice.remedies[0].changes.items()
    for remedy in advice.remedies:
        cured = fit_check.advise(config.replace(**remedy.changes))
        assert cured.fits and cured.memory == remedy.memory
        if length := remedy.changes.get("max_length"):
            assert not fit_check.advise(config.replace(**remedy.changes | {"max_length": length + 128})).fits


def test_only_a_kl_term_in_full_fine_tuning_costs_a_second_model(large):
    def extra(config):
        return fit_check.advise(config.replace(beta=0.1)).memory - fit_check.advise(config).memory

    grpo = large.replace(objective="grpo", memory_limit=1000)
    assert extra(grpo) == 0 and 6e9 < extra(grpo.replace(method="full")) < 6.5e9


def test_when_nothing_would_fit_it_says_whether_the_limit_or_the_machine_is_too_small(large):
    small = large.replace(data="pirate-chat", bits=4, memory_limit=0.5)
    assert str(fit_check.advise(small.replace(memory_fraction=0.001))).endswith("Choose a smaller model.")
    advice = fit_check.advise(small)
    assert str(advice).endswith(f"use --memory-limit {advice.enough_limit:g} or more.")
    assert fit_check.advise(small.replace(memory_limit=advice.enough_limit)).fits


def test_short_rows_are_not_reckoned_at_the_length_limit(large):
    short = fit_check.advise(large.replace(data="pirate-chat"))
    assert 70 < short.longest < 300 and short.memory < fit_check.advise(large).memory
    assert fit_check.advise(large.replace(data="someone/on-the-hub")).longest == 32768


def test_the_disk_is_checked_before_training(config, tmp_path, monkeypatch, capsys):
    needed = fit_check.advise(config).disk_needed
    train_in_process(run := Run.create(config))
    assert fit_check.folder_size(run.path) < needed < 3 * fit_check.folder_size(run.path)
    free_disk(monkeypatch, needed // 2)
    assert not fit_check.advise(config).fits
    assert main(["train", *flags(config), "--out", str(tmp_path / "run")]) == 2
    assert "Free some space" in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_a_dry_run_takes_the_step_with_the_longest_row(config, engine_name, tmp_path, monkeypatch, capsys):
    data = tmp_path / "rows.jsonl"
    data.write_text(
        "".join(json.dumps({"text": f"{n} " + "word " * (200 if n == 31 else 5)}) + "\n" for n in range(60))
    )
    taken, train_step = [], Trainer.train_step
    monkeypatch.setattr(Trainer, "train_step", lambda self, rows: taken.append(rows) or train_step(self, rows))
    words = flags(config.replace(engine=engine_name, data=data, val_fraction=0, steps=15))
    assert main(["train", *words, "--dry-run", "--json"]) == 0
    measured = json.loads(capsys.readouterr().out)
    assert [any(example.row == 31 for example in step) for step in taken] == [False, True, False]
    assert measured["steps"] == 15 and measured["peak_memory"] > 0
    assert measured["total_seconds"] > 14 * measured["step_seconds"] > 0
    assert measured["longest"] == max(len(example.sequences[0]) for example in taken[1])
    assert all_runs() == []


def test_a_dry_run_that_does_not_fit_says_so(config, monkeypatch, capsys):
    assert main(["train", *flags(config), "--dry-run", "--memory-limit", "0.001"]) == 1
    assert capsys.readouterr().out.startswith("Does not fit")

    def run_out(*arguments):
        raise OutOfMemory("No room.")

    monkeypatch.setattr(BaseEngine, "forward_backward", run_out)
    assert "ran out of memory" in str(dry_run(config))
