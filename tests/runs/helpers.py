import multiprocessing
import os
import socket
import time

import pytest

from workbench.cli import main
from workbench.machine import this_machine

QUICKEST_ENGINE = this_machine().engines[0]  # MLX where it is installed, which starts sooner
_HEAVY_IMPORTS = {
    "torch": ["workbench.engines.torch.engine", "transformers.models.qwen2.modeling_qwen2"],
    "mlx": ["workbench.engines.mlx.engine", "mlx_lm.models.qwen2"],
}


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        if time.monotonic() > deadline:
            pytest.fail("waited in vain")
        time.sleep(0.005)
    return found


def wait_for_end(run):
    wait_until(lambda: run.status().state not in ("queued", "running") and not run.is_locked())
    return run.status()


def flags(config):
    """The flags that the tests' configs differ from the defaults in."""
    names = ("model", "engine", "dtype", "rank", "lr", "batch_size", "steps", "eval_every", "val_fraction")
    pairs = [(name, getattr(config, name)) for name in names] + [("data", config.data[0])]
    return [word for name, value in pairs for word in (f"--{name.replace('_', '-')}", str(value))]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_command(*words, **options):
    return start_process(main, [str(word) for word in words], **options)


def start_process(function, *arguments, before=None, environment=(), output=None):
    """A process of its own, which first calls `before`, and exits with what the function returns.

    On a CPU it is forked from a process that has imported the frameworks. A GPU's driver doesn't survive a fork.
    """
    context = multiprocessing.get_context("forkserver")
    if this_machine().device == "cpu":
        heavy = [name for engine in this_machine().engines for name in _HEAVY_IMPORTS[engine]]
        context.set_forkserver_preload([*heavy, "workbench.runs.train", "workbench.runs.studies.sweep", __name__])
    process = context.Process(target=_call, args=(function, arguments, os.environ | dict(environment), before, output))
    process.start()
    return process


def exit_status(process):
    process.join()
    return process.exitcode


def _call(function, arguments, environment, before, output):
    os.environ.update(environment)
    for stream in (1, 2) if output else ():
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream)
    if before:
        before()
    raise SystemExit(function(*arguments))
