"""The Runs tab's work on the server, with 500 runs and one of 100,000 steps: `python -m benchmarks.runs_tab`."""

import json
import os
import tempfile
import time
from collections.abc import Callable

import numpy as np

from tabs.runs.tab import curves, table
from workbench.config.train import TrainConfig
from workbench.runs.store import manage
from workbench.runs.store.folder import Run

RUNS, STEPS = 500, 100_000


def main() -> None:
    with tempfile.TemporaryDirectory() as home:
        os.environ["WORKBENCH_HOME"] = home
        runs = [_made_up_run(number) for number in range(RUNS)]
        longest = runs[0]
        longest.metrics_journal.path.write_text("".join(json.dumps(_step(n + 1)) + "\n" for n in range(STEPS)))
        for moment in ("first", "later"):
            _timed(f"Table of {RUNS} runs, {moment}", lambda: table(manage.summaries(), [], []))
        _timed(f"Curves of {STEPS:,} steps, first", lambda: curves([longest]))
        _timed("The same, unchanged", lambda: curves([longest]))
        longest.metrics_journal.append(_step(STEPS + 1))
        _timed("The same, after a new step", lambda: curves([longest]))


def _made_up_run(number: int) -> Run:
    """With as many files as a real one that keeps three checkpoints."""
    run = Run.create(TrainConfig(model="owner/model", data=("chats.jsonl",)), name=f"run-{number}")
    for folder in (run.result_folder, *(run.checkpoint_folder / f"step-{step}" for step in range(3))):
        folder.mkdir(parents=True)
        for file in range(10):
            (folder / str(file)).touch()
    run.update_status(state="finished", step=STEPS, steps=STEPS, figures=_step(STEPS))
    return run


def _step(step: int) -> dict[str, float]:
    names = ("loss", "lr", "grad_norm", "tokens", "computed_tokens", "trained_tokens", "seconds", "peak_memory")
    return {"step": step} | dict(zip(names, (1 + np.random.random(len(names))).tolist(), strict=True))


def _timed(task: str, work: Callable[[], str]) -> None:
    start = time.process_time()
    html = work()
    print(f"{task}: {1000 * (time.process_time() - start):.0f} ms of CPU, {len(html) / 1024:.0f} KiB of HTML")


if __name__ == "__main__":
    main()
