"""Workers that the user's own launcher starts, as on several hosts. Each has its own home folder."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests import THOROUGH
from tests.runs.helpers import exit_status, flags, free_port, start_command
from tests.training.helpers import assert_same_run, curve
from workbench import Run, train
from workbench.machine import this_machine

pytestmark = pytest.mark.skipif(this_machine().device == "cuda", reason="each worker would need a GPU of its own")


def launch(tmp_path, engine, *commands):
    """Run a command for each rank, with what the engine's launcher puts into the environment."""
    ports = [free_port() for _ in commands]
    (tmp_path / "hosts.json").write_text(json.dumps([[f"127.0.0.1:{port}"] for port in ports]))
    processes = []
    for rank, words in enumerate(commands):
        given = {"MLX_RANK": str(rank), "MLX_HOSTFILE": str(tmp_path / "hosts.json")}
        if engine == "torch":
            given = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(ports[0])}
            given["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        given["WORKBENCH_HOME"] = str(tmp_path / f"home-{rank}")
        processes.append(start_command(*words, environment=given, output=tmp_path / f"printed-{rank}"))
    return [exit_status(process) for process in processes]


def test_hosts_train_and_resume_one_run_but_only_from_the_same_checkpoint(config, engine_name, tmp_path):
    config, out = config.replace(engine=engine_name, schedule="constant", lr=1e-3), tmp_path / "run"
    begin = ["train", *flags(config.replace(steps=3)), "--schedule", "constant", "--workers", "2", "--out", out]
    assert launch(tmp_path, engine_name, begin, begin) == [0, 0]
    assert not (tmp_path / "home-1" / "runs").exists()

    stale = shutil.copytree(out, tmp_path / "stale", ignore=shutil.ignore_patterns("checkpoints"))
    go_on = ["resume", "--steps", "6"]
    assert launch(tmp_path, engine_name, [*go_on, out], [*go_on, stale]) == [2, 2]
    assert "their checkpoints differ" in (tmp_path / "printed-0").read_text()
    assert launch(tmp_path, engine_name, [*go_on, out], [*go_on, out]) == [0, 0]
    assert_same_run(Run.find(out), train(config), tolerance=1e-4)


@pytest.mark.parametrize(("words", "what"), [(["--lr", "0.5"], "settings"), (["--val-fraction", "0.5"], "data")])
def test_hosts_that_disagree_are_refused(config, tmp_path, words, what):
    begin = ["train", *flags(config), "--workers", "2"]
    assert launch(tmp_path, config.engine, begin, [*begin, *words]) == [2, 2]
    assert f"--workers: their {what}" in (tmp_path / "printed-0").read_text()


def test_a_launcher_without_workers_is_refused(config, tmp_path):
    assert launch(tmp_path, "torch", *[["train", *flags(config)]] * 2) == [2, 2]
    assert "a launcher started several processes" in (tmp_path / "printed-0").read_text()


def test_workers_share_dpos_references_even_when_one_has_no_pair(config, tmp_path):
    config = config.replace(objective="dpo", data="short-answers", val_fraction=0.9, batch_size=3, val_examples=3)
    config = config.replace(steps=4, lr=1e-3)
    shared, alone = Run.create(config.replace(workers=2)), train(config)
    assert launch(tmp_path, config.engine, *[["resume", shared.path]] * 2) == [0, 0]
    for name in ("loss", "val_loss", "margin", "grad_norm", "trained_tokens"):
        assert curve(shared, name) == pytest.approx(curve(alone, name), rel=1e-4, abs=1e-5)


def test_workers_share_grpos_replies(config, tmp_path):
    # So cold that the replies don't depend on who draws them; the reward tells them apart by their place.
    (tmp_path / "mine.py").write_text("def place(completion_ids): return list(range(len(completion_ids)))")
    config = config.replace(objective="grpo", reward=[f"{tmp_path}/mine.py:place", "length:9"], temperature=1e-6)
    config = config.replace(generations=2, max_new_tokens=4, batch_size=3, steps=1)
    shared, alone = Run.create(config.replace(workers=2)), train(config)
    assert launch(tmp_path, config.engine, *[["resume", shared.path]] * 2) == [0, 0]
    assert shared.rollouts() == alone.rollouts() and len({rollout["reply"] for rollout in alone.rollouts()}) > 1


@pytest.fixture
def namespaces():
    """Two network namespaces, joined by a cable and by nothing else. Their addresses by name."""
    if not (THOROUGH and shutil.which("ip") and os.geteuid() == 0):
        pytest.skip("needs THOROUGH=1, root and iproute2")

    def ip(words):
        subprocess.run(["ip", *words.split()], check=True)

    hosts = {f"workbench-{os.getpid()}-{number}": f"192.0.2.{number}" for number in (1, 2)}
    with ExitStack() as stack:
        for name in hosts:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip("-n {} link add cable type veth peer name cable netns {}".format(*hosts))
        for name, address in hosts.items():
            for words in (f"address add {address}/24 dev cable", "link set cable up", "link set lo up"):
                ip(f"-n {name} {words}")
        yield hosts


def test_across_two_network_namespaces(config, engine_name, namespaces, tmp_path):
    config, addresses = config.replace(engine=engine_name, lr=1e-3), list(namespaces.values())
    (tmp_path / "hosts.json").write_text(json.dumps([[f"{address}:29500"] for address in addresses]))
    job, processes = ["-m", "workbench", "train", *flags(config), "--workers", "2", "--out", tmp_path / "run"], []
    for rank, name in enumerate(namespaces):
        # mlx.launch would log in to each host with ssh, only to set these two.
        given, launcher = {"MLX_RANK": str(rank), "MLX_HOSTFILE": str(tmp_path / "hosts.json")}, ""
        if engine_name == "torch":
            given = {"GLOO_SOCKET_IFNAME": "cable"}
            launcher = f"-m torch.distributed.run --nnodes 2 --node-rank {rank} --master-addr {addresses[0]}"
        given["WORKBENCH_HOME"] = str(tmp_path / name)
        command = ["ip", "netns", "exec", name, sys.executable, *launcher.split(), *job]
        processes.append(subprocess.Popen(command, env=os.environ | given))
    assert [process.wait() for process in processes] == [0, 0]
    run, alone = Run.find(tmp_path / "run"), train(config)
    assert_same_run(run, alone, tolerance=1e-4)
    assert sum(curve(run, "computed_tokens")) > sum(curve(alone, "computed_tokens"))
