"""`--workers` on one machine, through the engines' own launchers."""

import signal
from contextlib import suppress

import psutil
import pytest

from tests.processes import is_alive
from tests.runs.helpers import exit_status, flags, start_command, wait_until
from tests.training.helpers import curve
from workbench.cli import main
from workbench.machine import this_machine
from workbench.runs.execution.in_process import train_in_process
from workbench.runs.store.folder import Run

pytestmark = pytest.mark.skipif(this_machine().device == "cuda", reason="each worker would need a GPU of its own")


def workers_of(watcher):
    """By rank."""
    ranks = {}
    for process in psutil.Process(watcher.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # a launcher's short-lived helper
            environment = process.environ()
            if rank := environment.get("RANK") or environment.get("MLX_RANK"):
                ranks[int(rank)] = process
    return ranks


def are_gone(workers):
    return not any(map(is_alive, workers.values()))


def test_two_workers_give_one_workers_curve_though_one_of_them_dies(config, engine_name, tmp_path):
    config = config.replace(engine=engine_name, steps=10**6, batch_size=5, schedule="constant", warmup_steps=2, lr=1e-3)
    run = Run.create(config.replace(workers=2, save_every=3))
    watcher = start_command("resume", run.name, output=tmp_path / "printed")
    wait_until(lambda: len(run.metrics()) > 6)
    workers = workers_of(watcher)
    workers[1].kill()
    assert exit_status(watcher) == 1
    printed = (tmp_path / "printed").read_text()
    assert "A worker died" in printed.splitlines()[-1] and "Step 1/" in printed
    assert run.status().state == "killed" and are_gone(workers)

    steps = run.checkpoints()[-1].step + 3
    assert main(["resume", run.name, "--steps", str(steps), "--workers", "1"]) == 0
    train_in_process(alone := Run.create(config.replace(steps=steps)))
    assert curve(run, "step") == list(range(1, steps + 1))
    for name in ("loss", "val_loss", "grad_norm"):
        assert curve(run, name) == pytest.approx(curve(alone, name), abs=1e-4)
    # Each worker computes the shared prefix for itself, which shows that the steps were shared out.
    assert sum(curve(run, "computed_tokens")) > sum(curve(alone, "computed_tokens"))


@pytest.mark.thorough
def test_ctrl_c_saves_and_ends_every_worker(config):
    run = Run.create(config.replace(steps=10**6, save_every=0, eval_every=0, workers=2))
    watcher = start_command("resume", run.name)
    wait_until(run.metrics)
    workers = workers_of(watcher)
    psutil.Process(watcher.pid).send_signal(signal.SIGINT)
    assert exit_status(watcher) == 130 and are_gone(workers)
    assert run.status().state == "stopped"
    assert run.checkpoints()[-1].step == len(run.metrics())


@pytest.mark.thorough
def test_bad_input_is_told_once_and_leaves_no_run(config, tmp_path, capsys):
    (tmp_path / "broken.jsonl").write_text('{"text": "fine"}\n{"text": \n{"text": "fine too"}\n')
    words = flags(config.replace(data=tmp_path / "broken.jsonl"))
    assert main(["train", *words, "--workers", "2", "--out", str(tmp_path / "run")]) == 2
    printed = capsys.readouterr().err
    assert printed.count("line 2") == 1 and "Traceback" not in printed
    assert not (tmp_path / "run").exists()
