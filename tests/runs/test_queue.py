import json
import os

import psutil
import pytest

from tests.processes import running
from tests.runs.helpers import flags, start_command, wait_for_end, wait_until
from workbench.cli import main, ui
from workbench.engines.adapter import read_adapter
from workbench.errors import InputError
from workbench.models import model_code
from workbench.runs import queue
from workbench.runs.execution.in_process import train_in_process
from workbench.runs.queue import device_lock
from workbench.runs.queue.device_lock import holding_device, is_held
from workbench.runs.store import manage
from workbench.runs.store.folder import Run


def processes():
    """The queue's processes for this test's home folder: the dispatcher has the shorter command."""
    home = os.environ["WORKBENCH_HOME"]
    of_all_tests = running("workbench.runs.queue.dispatcher")
    return [process for process in of_all_tests if process.info["environ"].get("WORKBENCH_HOME") == home]


def test_a_run_waits_for_another_and_starts_from_its_result(config, capsys):
    with holding_device():
        assert main(["runs", "add", *flags(config), "--name", "sft"]) == 0
        dpo = ["--objective", "dpo", "--data", "short-answers", "--steps", "2", "--lr", "0", "--engine", config.engine]
        assert main(["runs", "add", *dpo, "--after", "sft", "--name", "dpo"]) == 0
        first, second = Run.find("sft"), Run.find("dpo")
        assert capsys.readouterr().out.split() == ["sft", "dpo"]
        assert second.status().message == "Waiting for sft"
        with pytest.raises(InputError, match="is in the queue"):
            queue.submit(first)

        # As after a restart of the machine: only the tickets are left.
        wait_until(lambda: len(processes()) == 2)
        for process in sorted(processes(), key=lambda process: len(process.cmdline())):
            process.kill()
        wait_until(lambda: not is_held(queue.dispatcher_lock()))
        assert not first.metrics() and queue.device_wanted()

    assert main(["runs", "--json"]) == 0
    assert {run["name"]: run["place_in_queue"] for run in json.loads(capsys.readouterr().out)} == {"sft": 1, "dpo": 2}
    assert wait_for_end(second).state == first.status().state == "finished"
    start, result = (read_adapter(run.result()).weights for run in (first, second))
    assert all((start[name] == result[name]).all() for name in start)  # its learning rate was 0
    assert first.log_tail().count("Finished after 6 steps") == 1
    wait_until(lambda: not processes() and not queue.device_wanted())


def test_a_killed_worker_is_shown_as_such_and_the_queue_goes_on(config, forked_queue, capsys):
    killed, dependant, other = (Run.create(config.replace(steps=steps)) for steps in (10**6, 2, 2))
    killed.update_config(save_every=2)
    queue.submit(killed)
    queue.submit(dependant, after=killed)
    queue.submit(other)
    wait_until(killed.checkpoints)
    assert other.status().state == "queued"
    with pytest.raises(InputError, match="in use"):
        manage.delete([killed])
    forked_queue[0].kill()

    assert wait_for_end(other).state == "finished"
    assert dependant.status().state == "stopped" and not dependant.metrics()
    assert f"waited for {killed.name}, which is killed" in dependant.status().message
    assert main(["runs"]) == 0
    assert f"{killed.name}: The process was killed" in capsys.readouterr().out

    saved = killed.checkpoints()[-1].step
    assert main(["runs", "resume", killed.name]) == 0
    wait_until(lambda: killed.checkpoints()[-1].step > saved)
    assert main(["stop", killed.name]) == 0
    steps = len(killed.metrics())
    assert capsys.readouterr().out == f"{killed.name} is stopped at step {steps}.\n"
    assert killed.checkpoints()[-1].step == steps and killed.result_folder.is_dir()


def test_stopping_a_waiting_run_takes_it_off_the_queue(config, forked_queue, capsys):
    run = Run.create(config)
    with holding_device():
        queue.submit(run)
        wait_until(lambda: forked_queue)
        assert main(["stop", run.name]) == 0
    assert (run.status().state, queue.tickets()) == ("stopped", [])
    wait_until(lambda: not is_held(queue.dispatcher_lock()))
    assert not run.metrics()
    assert main(["stop", run.name]) == 2
    assert "is not running" in capsys.readouterr().err


def test_a_stop_just_after_the_ticket_was_taken_holds(config):
    (run := Run.create(config)).update_status(state="queued")
    queue.stop(run)
    train_in_process(run)
    assert run.status().state == "stopped" and not run.metrics()


def test_the_foreground_waits_for_the_device_too(config, tmp_path):
    run = Run.create(config)
    with holding_device():
        process = start_command("resume", run.name, output=(printed := tmp_path / "printed"))
        wait_until(lambda: printed.exists() and "Another job has the device" in printed.read_text())
        assert process.is_alive() and not run.metrics()
    process.join()
    assert run.status().state == "finished"


def test_bad_input_in_the_background_stands_in_the_status_and_the_log(config, forked_queue, tmp_path):
    queue.submit(run := Run.create(config.replace(data=tmp_path / "absent.jsonl")))
    status = wait_for_end(run)
    assert (status.state, status.cause) == ("failed", "input")
    wait_until(lambda: status.message in run.log_tail())


def test_macos_is_kept_awake_while_the_device_is_held(tmp_path, monkeypatch):
    caffeinate, called = tmp_path / "caffeinate", tmp_path / "called"
    caffeinate.write_text(f'#!/bin/sh\necho "$$ $*" > {called}\nexec sleep 600\n')
    caffeinate.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(device_lock, "sys", type("Mac", (), {"platform": "darwin"}))
    with holding_device():
        pid, *options = wait_until(lambda: called.exists() and called.read_text().split())
        assert options == ["-i", "-s", "-w", str(os.getpid())]
    assert not psutil.pid_exists(int(pid))


def test_a_dispatcher_gives_each_job_the_rights_of_whoever_queued_it(
    config, hub, empty_hub_cache, tiny_model, tmp_path, monkeypatch
):
    hub.add_model("ada/private", tiny_model)
    hub.repos["ada/private"].private = True
    (owners_directory := tmp_path / "owner").mkdir()
    (owners_directory / "diary.txt").write_text("Dear diary, " * 50)
    monkeypatch.chdir(owners_directory)

    with holding_device():
        queue.submit_new(config.replace(data="absent.jsonl"))  # the owner's command starts the dispatcher
        wait_until(lambda: is_held(queue.dispatcher_lock()))
        with monkeypatch.context() as shared_app:
            shared_app.setattr(os, "environ", dict(os.environ))
            shared_app.chdir(tmp_path)
            ui._confine(tmp_path, {"code": False, "hub_login": False, "paths": False})
            with_token = queue.submit_new(config.replace(model="ada/private"))
            with_file = queue.submit_new(config.replace(data="diary.txt"))
        owners = queue.submit_new(config.replace(model="ada/private", steps=1))
        tickets = queue.tickets()

    assert "the Hub offers no model of that name" in wait_for_end(with_token).message
    assert "no such file" in wait_for_end(with_file).message
    assert wait_for_end(owners).state == "finished"
    # The other way round, a dispatcher that the shared app started gives the owner's job its rights back.
    visitors_environment = tickets[1].rights.applied_to(os.environ)
    assert model_code.FORBIDDEN in visitors_environment
    assert not tickets[3].rights.applied_to(visitors_environment).keys() & {model_code.FORBIDDEN, "HF_TOKEN_PATH"}
