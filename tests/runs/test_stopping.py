"""A run can be stopped in each of its phases, and two commands never drive one run."""

import threading
import time

import pytest

from tests.runs.helpers import exit_status, flags, start_command, wait_for_end, wait_until
from workbench import Objective, Run, train
from workbench.cli import main
from workbench.runs import queue
from workbench.runs.queue.device_lock import device_is_held, holding_device


def test_a_first_download_shows_in_the_status_and_stops(config, hub, empty_hub_cache, tiny_model):
    hub.add_model("ada/tiny", tiny_model)
    hub.cut("model.safetensors", 300_000, "stall")
    run = queue.submit_new(config.replace(model="ada/tiny", steps=1))
    wait_until(lambda: hub.sent["model.safetensors"])
    wait_until(lambda: (status := run.status()).phase == "download" and 0.3 < (status.fraction or 0) < 1)
    assert run.status().message.startswith("Downloading ada/tiny (")
    assert main(["stop", run.name]) == 0
    assert run.status().state == "stopped"
    wait_until(lambda: not device_is_held())

    queue.submit(run)
    assert wait_for_end(run).state == "finished"


@pytest.mark.parametrize(
    "phase",
    [
        "workbench.training.data.prepare",
        "workbench.training.loop.load_engine",
        "workbench.training.loop.Trainer.validate",
        "workbench.training.loop.Trainer._update",
    ],
)
def test_a_stop_interrupts_whatever_comes_before_the_first_step(config, tmp_path, monkeypatch, phase):
    def hang(*arguments, **keywords):
        queue.stop(Run.find("run"))
        threading.Event().wait(60)
        pytest.fail("it was not interrupted")

    monkeypatch.setattr(phase, hang)
    status = train(config, out=tmp_path / "run").status()
    assert (status.state, status.message) == ("stopped", "Stopped. No step is saved.")


def test_a_stop_in_a_later_step_reaches_the_trainer_and_loses_nothing(config, tmp_path):
    trainers = []

    class Waiting(Objective):
        def term(self, example, logprobs, batch):
            return config.objective_class().term(example, logprobs, batch)

        def prepare(self, batch, step):
            if step == 2:
                queue.stop(Run.find("run"))
                wait_until(lambda: trainers[0].stop_reason)
                time.sleep(0.1)  # in which a signal would arrive
            return batch

    run = train(
        config, out=tmp_path / "run", objective=Waiting(), callbacks=lambda trainer, _: trainers.append(trainer)
    )
    assert (run.status().state, run.checkpoint("last").step) == ("stopped", 2)


def test_a_run_that_waits_for_the_device_can_be_stopped(config, tmp_path):
    with holding_device():
        process = start_command("train", *flags(config), "--out", tmp_path / "run")
        run = Run(tmp_path / "run")
        wait_until(lambda: run.status().state == "queued")
        assert main(["stop", "run"]) == 0
        assert exit_status(process) == 0
    assert run.status().state == "stopped" and not run.metrics()


def test_of_two_resumes_at_once_one_is_refused(config, capsys):
    run = train(config, steps=1)
    with holding_device():
        first = start_command("resume", run.name, "--steps", 3)
        wait_until(lambda: run.config.steps == 3)
        assert main(["resume", run.name, "--steps", "2"]) == main(["runs", "resume", run.name]) == 2
        assert capsys.readouterr().err.count("is in use by another process") == 2
    assert exit_status(first) == 0
    assert (run.config.steps, len(run.metrics())) == (3, 3)
