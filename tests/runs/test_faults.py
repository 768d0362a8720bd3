"""Whatever happens to a run's process, the run ends as an unbroken one does."""

import functools
import itertools
import pkgutil
import random
import resource
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from gradio_client import Client

from tests import THOROUGH
from tests.runs.helpers import free_port, start_command, wait_for_end, wait_until
from tests.training.helpers import assert_same_run
from workbench.cli import main
from workbench.runs import queue
from workbench.runs.execution.in_process import train_in_process
from workbench.runs.store.folder import Run
from workbench.storage import PARTIAL
from workbench.subprocesses import kill_tree

KILLS = {"sft": 50, "dpo": 15, "grpo": 15} if THOROUGH else {"sft": 6, "dpo": 3, "grpo": 3}
OBJECTIVES = {
    "sft": {"dropout": 0.1},
    "dpo": {"objective": "dpo", "data": "short-answers", "val_examples": 2},
    "grpo": {"objective": "grpo", "reward": "length:20", "max_new_tokens": 4, "generations": 3, "updates": 2}
    | {"beta": 0.05, "val_examples": 1},
}


def unbroken(config):
    train_in_process(run := Run.create(config.replace(save_every=0)))
    return run


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_kills_at_random_moments(config, engine_name, objective):
    config = config.replace(engine=engine_name, steps=10**6, batch_size=1, eval_every=10, save_every=1)
    config, kills = config.replace(**OBJECTIVES[objective]), KILLS[objective]
    config = config.replace(schedule="constant", warmup_steps=2, lr=1e-3)  # so that its length can be chosen later
    run, moments, mid_save = Run.create(config), random.Random(0), 0

    def is_saving():
        return any(run.checkpoint_folder.glob(f"{PARTIAL}*"))

    def freeze_while_saving(process):
        frozen = psutil.Process(process.pid)
        while True:
            frozen.suspend()
            wait_until(lambda: frozen.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE))
            if is_saving():
                return
            frozen.resume()
            wait_until(is_saving)

    for kind in itertools.islice(itertools.cycle(["step", "save", "start", "step", "save"]), kills):
        before = run.status().updated
        saved = run.checkpoints()[-1].step if run.checkpoints() else 0
        process = start_command("resume", run.path)
        if kind == "start":
            time.sleep(moments.uniform(0, 0.4))
        else:
            wait_until(lambda: (status := run.status()).updated > before and status.phase == "train")  # noqa: B023
            wait_until(lambda: not process.is_alive() or kind == "step" or is_saving())  # noqa: B023
            time.sleep(moments.uniform(0, 0.2 if kind == "step" else 0.005))
        if kind == "save":
            freeze_while_saving(process)
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        if is_saving():
            mid_save += 1
        assert run.status().state in ("new", "killed")
        assert (run.checkpoints()[-1].step if run.checkpoints() else 0) >= saved
        assert all(checkpoint.state() for checkpoint in run.checkpoints())

    assert mid_save >= kills // 3
    steps = len(run.metrics()) + 10
    assert main(["resume", run.name, "--steps", str(steps)]) == 0
    assert_same_run(run, unbroken(config.replace(steps=steps)))
    assert not list(run.path.rglob(f"{PARTIAL}*"))


def limit_file_size():
    """Writing then fails as on a full disk, part of the way through a checkpoint."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))


def test_a_full_disk(config):
    run = Run.create(config.replace(save_every=2))
    train_in_process(run, [lambda trainer, metrics: metrics["step"] == 2 and trainer.stop("Enough.")])
    process = start_command("resume", run.path, before=limit_file_size)
    process.join()
    assert process.exitcode == 1
    assert run.status().state == "failed" and "the disk is full" in run.status().message
    assert [checkpoint.step for checkpoint in run.checkpoints()] == [2]
    assert main(["resume", run.name]) == 0
    assert_same_run(run, unbroken(config))


def ask_for_too_much(engine_name):
    """Make an allocation fail, once, after the third step's gradients have been gathered."""
    engine = pkgutil.resolve_name(f"workbench.engines.{engine_name}.engine:{engine_name.capitalize()}Engine")
    backward, asked = engine._backward, []

    def greedy(self, *arguments):
        result = backward(self, *arguments)
        if self.steps == 2 and not asked:
            asked.append(True)
            if engine_name == "torch":
                sys.modules["torch"].empty(2**58, device=self.device)
            elif self.device == "cpu":  # where MLX's own allocator reports no failure, but crashes
                np.empty(2**56)
            else:
                mx = sys.modules["mlx.core"]
                mx.eval(mx.contiguous(mx.broadcast_to(mx.array(1.0), (2**28, 2**28))))
        return result

    engine._backward = greedy


def test_running_out_of_memory(config, engine_name):
    run = Run.create(config := config.replace(engine=engine_name))
    process = start_command("resume", run.path, before=functools.partial(ask_for_too_much, engine_name))
    process.join()
    assert process.exitcode == 0
    assert "Out of memory; trying again with" in run.log_tail()
    assert_same_run(run, unbroken(config))


@pytest.mark.thorough
def test_the_app_is_killed_and_started_again(config):
    def start_app():
        port = free_port()
        app = subprocess.Popen([sys.executable, "-m", "workbench", "ui", "--no-browser", "--port", str(port)])

        def listens():
            assert app.poll() is None
            with socket.socket() as caller:
                return caller.connect_ex(("127.0.0.1", port)) == 0

        wait_until(listens)
        options = {"verbose": False, "analytics_enabled": False, "httpx_kwargs": {"timeout": 240}}
        return app, Client(f"http://127.0.0.1:{port}", **options)

    endless, waiting = Run.create(config.replace(steps=10**6), name="endless"), Run.create(config, name="waiting")
    app, client = start_app()
    try:
        client.predict(["endless", "waiting"], api_name="/resume_runs")
        wait_until(endless.metrics)
    finally:
        kill_tree(app)
    reached = len(endless.metrics())
    wait_until(lambda: len(endless.metrics()) > reached + 2)
    assert (endless.status().state, queue.position(waiting)) == ("running", 1)

    app, client = start_app()
    try:
        client.predict(["endless"], api_name="/stop_runs")
    finally:
        kill_tree(app)
    assert wait_for_end(endless).state == "stopped"
    assert endless.checkpoints()[-1].step == len(endless.metrics())
    assert wait_for_end(waiting).state == "finished"
    assert_same_run(waiting, unbroken(config))
