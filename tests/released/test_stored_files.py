"""What the first release stored opens whole, resumes to that release's losses, and exports."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.released.surface import json_output
from workbench import Chat, Run, TrainConfig, resume
from workbench.cli import main
from workbench.machine import this_machine

LOSSES = json.loads(Path(__file__).with_name("losses.json").read_text())


def find(name):
    run = Run.find(name)
    if run.config.engine not in this_machine().engines:
        pytest.skip(f"{run.config.engine} is not installed")
    return run


def assert_released_losses(run):
    for metric, expected in LOSSES[run.name].items():
        values = [record[metric] for record in run.metrics() if metric in record]
        if (run.name, metric) == ("granite-mlx", "grad_norm"):
            # Its gate and up adapters are now one, in which the blocks that were zero have a gradient too.
            assert values[2] > expected[2]
            values, expected = values[:2], expected[:2]
        assert values == pytest.approx(expected, rel=2e-3, abs=2e-5), metric


@pytest.mark.parametrize("name", LOSSES)
def test_a_run_exports_and_resumes_to_the_released_losses(released, name):
    run = find(name)
    assert (run.status().state, run.status().step) == (("finished", 4) if name == "finished" else ("stopped", 2))
    assert isinstance(Chat(run, max_tokens=2, engine=run.config.engine).ask("What is 3?"), str)

    if name != "granite-mlx":  # whose adapter has mlx-lm's names and shapes, and a test below
        exported = Path(json_output(["export", name, "--no-verify"])["folder"])
        (weights,), (stored,) = (folder.glob("*.safetensors") for folder in (exported, run.result()))
        assert sum_of_squares(weights) == pytest.approx(sum_of_squares(stored))

    resume(run, **{"steps": 6} if name == "finished" else {})
    assert run.status().state == "finished"
    assert_released_losses(run)


def sum_of_squares(file):
    return sum(np.square(array, dtype=np.float64).sum() for array in load_file(file).values())


@pytest.mark.parametrize("format", ["peft", "mlx"])
def test_granite_exports_what_it_has_learnt(released, format):
    assert json_output(["export", find("granite-mlx").name, "--format", format])["verified"]


def test_the_list_shows_every_run(released):
    listed = {run["name"]: run for run in json_output(["runs"])}
    assert listed.keys() == LOSSES.keys()
    assert listed["finished"]["loss"] == LOSSES["finished"]["loss"][3]
    assert Run.find("sft-mlx").samples()[0]["prompt"] == "What is 3?"
    assert Run.find("grpo-mlx").rollouts()[0].keys() >= {"prompt", "reply", "reward", "advantage"}


def test_a_config_keeps_every_setting(released):
    stored = json.loads((released / "config.json").read_text())
    config = TrainConfig.load(released / "config.json")
    del stored["format_version"]
    assert {name: json.loads(json.dumps(getattr(config, name))) for name in stored} == stored


def test_a_dataset_keeps_its_rows(released, capfd):
    assert "kept" in [dataset["name"] for dataset in json_output(["data", "list"])]
    assert main(["data", "convert", "kept"]) == 0
    rows = (released / "data/chats.jsonl").read_text().splitlines()
    assert list(map(json.loads, capfd.readouterr().out.splitlines())) == list(map(json.loads, rows))


def test_an_evaluation_opens(released):
    (file,) = (released / "home/runs/finished/evaluations").iterdir()
    stored, shown = json.loads(file.read_text())["figures"], json_output(["eval", "finished", "--last"])
    assert shown["tuned"] == {name: metric["tuned"] for name, metric in stored.items()}
    # A card quotes an evaluation only while the weights have the fingerprint that it holds.
    card = json_output(["push", "finished", "--preview", "--no-verify"])["card"]
    assert "Token accuracy" in card


def test_a_sweep_opens_and_goes_on(released):
    before = json_output(["sweep", "search"])["trials"]
    after = json_output(["sweep", "search", "--trials", 3])["trials"]
    assert after[:2] == before
    assert [trial["outcome"] for trial in after] == ["finished"] * 3


def test_a_comparison_opens(released):
    assert [cell["outcome"] for cell in json_output(["compare", "grid"])["cells"]] == ["finished"]


def test_an_export_opens(released):
    assert "adapter_model.safetensors" in json_output(["push", released / "export", "--preview"])["files"]
    replies = [
        Chat(source, max_tokens=4, temperature=0).ask("What is 3?") for source in (released / "export", "finished")
    ]
    assert replies[0] == replies[1]


def read_differently(released):
    """Stands for a better reader, which makes other rows of the same logs."""
    log = released / "data/logs/claude.jsonl"
    log.write_text(log.read_text().replace("done again", "done once more"))


def test_a_run_resumes_from_its_old_cache_and_then_keeps_that_data(released):
    read_differently(released)
    run = resume(find("logs-torch"), steps=4, callbacks=lambda trainer, _: trainer.stop("Enough."))
    shutil.rmtree(released / "home/cache")
    assert_released_losses(resume(run))


def test_without_its_old_cache_a_run_resumes_with_a_notice(released, caplog):
    read_differently(released)
    shutil.rmtree(released / "home/cache")
    assert resume(find("logs-torch")).status().state == "finished"
    assert "now reads differently" in caplog.text
