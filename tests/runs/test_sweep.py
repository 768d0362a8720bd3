import json

import pytest

from tests.runs.helpers import flags, start_command, wait_until
from workbench.cli import main
from workbench.config.train import TrainConfig
from workbench.runs.store.folder import all_runs
from workbench.runs.studies.sweep import Search, Sweep

SEARCH = ["--vary", "lr=1e-6..3e-2", "--vary", "rank=2,4", "--trials", "7", "--trial-steps", "8"]


def test_a_sweep_prunes_finds_the_best_and_survives_a_kill(config, capsys):
    assert main(["sweep", *flags(config), *SEARCH, "--name", "whole", "--json"]) == 0
    whole = json.loads(capsys.readouterr().out)
    finished = [trial for trial in whole["trials"] if trial["outcome"] == "finished"]
    pruned = [trial for trial in whole["trials"] if trial["outcome"] == "pruned"]
    assert len(finished) + len(pruned) == 7 and pruned
    steps = {run.name: len(run.metrics()) for run in all_runs()}
    assert all(steps[f"whole-{trial['number']}"] < 8 for trial in pruned)
    best = min(finished, key=lambda trial: trial["val_loss"])
    assert whole["best"] == best["number"]
    assert TrainConfig.load(whole["best_config"]) == config.replace(**best["settings"])

    process = start_command("sweep", *flags(config), *SEARCH, "--name", "broken")
    wait_until(lambda: any(run.name == "broken-4" and run.checkpoints() for run in all_runs()))
    process.kill()
    process.join()
    assert Sweep.find("broken").state() == "stopped"
    assert main(["sweep", "broken", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["trials"] == whole["trials"]

    assert main(["sweep", "whole", "--trials", "8"]) == 0
    assert len(Sweep.find("whole").trials()) == 8 and "workbench train --config" in capsys.readouterr().out


def test_a_trial_that_diverges_fails_alone(config):
    sweep = Sweep.create(config, Search(vary="lr=1e-3,1e30", trials=4, trial_steps=4))
    sweep.search()
    assert {(trial.settings["lr"], trial.outcome) for trial in sweep.trials()} == {(1e-3, "finished"), (1e30, "failed")}
    assert sweep.best_config().lr == 1e-3


def test_a_sweep_in_the_queue_can_be_stopped(config, forked_queue):
    sweep = Sweep.create(config, Search(trial_steps=10**6))
    sweep.submit()
    wait_until(lambda: any(run.metrics() for run in sweep.runs()))
    assert sweep.state() == "running"
    assert main(["sweep", sweep.name, "--stop"]) == 0
    wait_until(lambda: sweep.state() == "stopped")
    assert [trial.outcome for trial in sweep.trials()] == ["unfinished"] and sweep.runs()[0].checkpoints()


@pytest.mark.parametrize(
    "words",
    [
        *(["--vary", text] for text in ("seed=1,2", "lr", "lr=1e-3..1e-5", "rank=0,4", "rank=1..2..3", "bits=4..8")),
        ["--data", "/no/such/file.jsonl"],
        ["--val-examples", "0"],
        ["--vary", "generations=2,4"],
        ["--vary", "beta=0.1,0.2", "--objective", "dpo"],
    ],
)
def test_bad_input_leaves_nothing(config, words):
    assert main(["sweep", *flags(config), *words]) == 2
    assert Sweep.all() == all_runs() == []
