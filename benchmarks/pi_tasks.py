"""Have the real pi do unseen tasks with a run and with its base model: `python -m benchmarks.pi_tasks RUN`.

The tasks are of the kind that the sample `pi-logs` shows. One is solved if, when pi ends, the folder holds the file
with that one line changed, and nothing else. pi runs a model's commands without asking, so start this in a container.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub.constants import HF_HOME

from benchmarks.settings_tasks import UNSEEN, Task, tasks
from workbench import paths
from workbench.subprocesses import kill_tree

_OFFLINE_PI = {"PI_OFFLINE": "1", "PI_SKIP_VERSION_CHECK": "1", "PI_TELEMETRY": "0"}
_PASSED_ON = ("PATH", "PYTHONPATH", "OMP_NUM_THREADS", "HF_HUB_OFFLINE")
_CUT_OFF = "reached its output token limit"  # pi's error when a reply doesn't end
_MODELS = {"tuned": [], "base": ["--base"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the folder of a run on pi-logs")
    parser.add_argument("--tasks", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0, help="of the tasks")
    parser.add_argument("--models", nargs="+", choices=_MODELS, default=list(_MODELS))
    parser.add_argument("--timeout", type=float, default=300, help="seconds for one task")
    arguments = parser.parse_args()
    unseen = list(itertools.islice(tasks(UNSEEN, arguments.seed), arguments.tasks))
    for model in arguments.models:
        serving = [str(arguments.run.resolve()), *_MODELS[model], "--temperature", "0", "--max-tokens", "512"]
        solved = 0
        for task in unseen:
            is_solved, reply = _attempt(task, serving, arguments.timeout)
            solved += is_solved
            print(f"{'solved' if is_solved else 'failed'}  {task.request}  {reply[-100:]!r}", flush=True)
        print(f"{model}: {solved} of {len(unseen)} solved", flush=True)


def _attempt(task: Task, serving: list[str], timeout: float) -> tuple[bool, str]:
    """In a scratch folder, with an empty home. Gives whether the task is solved, and pi's last words."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as home:
        file = Path(scratch, task.path)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(task.before, encoding="utf-8")
        variables = {name: os.environ[name] for name in _PASSED_ON if name in os.environ} | _OFFLINE_PI
        variables |= {"HOME": home, "HF_HOME": HF_HOME, "WORKBENCH_HOME": str(paths.home())}
        words = ["agent", "run", "pi", *serving, "--", "--no-session", "--print", task.request]
        reply = _reply([sys.executable, "-m", "workbench", *words], scratch, variables, timeout)
        files = {path: path.read_bytes() for path in Path(scratch).rglob("*") if path.is_file()}
        return files == {file: task.after.encode()}, reply


def _reply(command: list[str], folder: str, variables: dict[str, str], timeout: float) -> str:
    pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=folder, env=variables, text=True, **pipes) as process:
        try:
            reply, errors = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            kill_tree(process)
            return "(out of time)"
    if process.returncode and _CUT_OFF not in errors:  # a broken set-up must not pass for a model that fails
        raise SystemExit(errors)
    return "(cut off)" if process.returncode else str(reply).strip()


if __name__ == "__main__":
    main()
