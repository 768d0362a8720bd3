"""What a Mac does to a run: Finder's files, the system ending GPU work, and a Python that can't install MLX."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runs.helpers import start_process
from workbench.cli import main
from workbench.errors import Failure
from workbench.evaluation.stored import stored
from workbench.export.writing import export
from workbench.inference.source import Source
from workbench.runs import queue
from workbench.runs.execution.in_process import train_in_process
from workbench.runs.store.folder import Run, all_runs
from workbench.runs.store.prepared_data import changed_sources

ROOT = Path(__file__).parents[2]
APPLE_DOUBLE = b"\x00\x05\x16\x07\x00\x02\x00\x00Mac OS X        \xff"
# As the reports of other users of MLX quote it.
INTERRUPTION = (
    "[METAL] Command buffer execution failed: Impacting Interactivity "
    "(0000000e:kIOGPUCommandBufferCallbackErrorImpactingInteractivity)"
)


def litter(folder):
    """As a copy to an exFAT drive and a look in Finder leave a folder."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in [path for path in folder.rglob("*") if not path.name.startswith(".")]:
        path.with_name(f"._{path.name}").write_bytes(APPLE_DOUBLE)
    for inner in [folder, *filter(Path.is_dir, folder.rglob("*"))]:
        (inner / ".DS_Store").write_bytes(b"\x00\x00\x00\x01Bud1")
    return folder


@pytest.mark.parametrize("method", ["lora", "full"])
def test_finder_files_are_not_content(config, method, workbench_home, tmp_path):
    model = Path(shutil.copytree(config.model, tmp_path / "model"))
    run = Run.create(config.replace(model=model, method=method, steps=1), out=litter(tmp_path / "run"))
    train_in_process(run)
    fingerprint = Source(str(run.result_folder), "tuned").fingerprint()
    for folder in (model, run.path, workbench_home):
        litter(folder)
    for folder in (queue.queue_folder(), run.path / "evaluations"):
        (litter(folder) / "._gone.json").write_bytes(APPLE_DOUBLE)
    assert queue.tickets() == [] and stored(run) == [] and len(all_runs()) == 1
    assert Source(str(run.result_folder), "tuned").fingerprint() == fingerprint
    assert main(["resume", str(run.path), "--steps", "2"]) == 0
    litter(run.path)
    exported = export(run, out=litter(tmp_path / "export"))
    assert (exported.folder / "README.md").is_file() and not list(exported.folder.glob("._*"))


def test_a_look_in_finder_does_not_change_a_runs_data(config, tmp_path):
    (folder := tmp_path / "data" / "train").mkdir(parents=True)
    shutil.copy(ROOT / "assets" / "samples" / "pirate-chat.jsonl", folder)
    train_in_process(run := Run.create(config.replace(data=(str(folder.parent),), steps=1)))
    litter(folder.parent)
    assert changed_sources(run) == []
    (folder / "pirate-chat.jsonl").write_text("")
    assert changed_sources(run) == [str(folder.parent)]


def interrupted_at_step_3(trainer, metrics):
    if metrics["step"] == 3:
        raise RuntimeError(INTERRUPTION)


def aborted_at_step_3(path):
    def abort(trainer, metrics):
        if metrics["step"] == 3:
            words = f"libc++abi: terminating due to uncaught exception of type std::runtime_error: {INTERRUPTION}\n"
            os.write(2, words.encode())
            os._exit(134)

    train_in_process(Run(path), [abort])


@pytest.mark.parametrize("arrives_as", ["an exception", "an abort"])
def test_gpu_work_that_macos_ends_is_explained_and_resumes(config, arrives_as):
    run = Run.create(config.replace(save_every=2, steps=4))
    if arrives_as == "an exception":
        with pytest.raises(Failure, match="let the display sleep"):
            train_in_process(run, [interrupted_at_step_3])
    else:
        start_process(aborted_at_step_3, run.path, output=run.log_path).join()
    status = run.status()
    assert status.state in ("failed", "killed") and "macOS ended" in status.message and "resume" in status.message
    assert main(["resume", run.name]) == 0
    assert [record["step"] for record in run.metrics()] == [1, 2, 3, 4]


@pytest.mark.parametrize(("given", "expected"), [({}, "1"), ({"AGX_RELAX_CDM_CTXSTORE_TIMEOUT": "0"}, "0")])
def test_the_gpu_timeout_is_relaxed_before_mlx_starts(given, expected):
    script = "import os, sys, workbench.engines.mlx\n"
    script += "print(os.environ['AGX_RELAX_CDM_CTXSTORE_TIMEOUT'], 'mlx' in sys.modules)"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AGX_")} | given
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=ROOT, text=True)
    assert printed.split() == [expected, "False"]


@pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")
@pytest.mark.parametrize(
    ("version", "machine", "words"),
    [("13.6.1", "arm64", "macOS 14 or newer"), ("26.1", "x86_64", "an arm64 Python"), ("14.0", "arm64", None)],
)
def test_make_says_what_a_mac_needs_before_pip_runs(version, machine, words, tmp_path):
    scripts = {
        "uname": "echo Darwin",
        "sw_vers": f"echo {version}",
        "python": f'case "$*" in *platform.machine*) echo {machine};; *venv*) mkdir .venv;; esac',
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    command = ["make", "-f", ROOT / "Makefile", "PYTHON=python", ".venv/bin/pip"]
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert (tmp_path / ".venv").exists() == (result.returncode == 0) == (words is None)
    assert (words or "") in result.stderr
