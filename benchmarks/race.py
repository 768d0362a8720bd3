"""Running contenders, each in its own process, and what all benchmarks of training share."""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from benchmarks import shapes, workloads
from benchmarks.case import Case
from workbench.machine import GIB, this_machine

ROOT = Path(__file__).parents[1]
PEERS = {"torch": "trl", "mlx": "mlx_lm"}
Result = dict[str, Any]


@dataclass(frozen=True)
class Entry:
    case: Case
    contender: str
    settings: dict[str, Any]
    label: str = ""
    may_drop_out: bool = False  # once it is clearly slower than the fastest entry of this case and contender
    checkout: Path = ROOT  # the version of this project that runs it
    profiled: bool = False


def parser(description: str | None, memory_only: bool = False) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("only", nargs="*", help="run only the rows whose names hold one of these, such as torch/")
    add_folders(made)
    if memory_only:
        made.add_argument("--together", type=int, default=1, help="how many memory rows may run at once")
    return made


def add_folders(made: argparse.ArgumentParser) -> None:
    made.add_argument("--data", type=Path, default=ROOT / "benchmarks" / "data", help="the folder of public data files")
    made.add_argument("--workloads", type=Path, default=ROOT / "benchmarks" / "results" / "workloads")
    made.add_argument("--out", type=Path, default=ROOT / "benchmarks" / "results")


def is_chosen(case: Case, arguments: argparse.Namespace) -> bool:
    named = not arguments.only or any(word in str(case) for word in arguments.only)
    return named and case.engine in this_machine().engines


def race(entries: Sequence[Entry], arguments: argparse.Namespace, together: int = 1) -> Iterator[tuple[Entry, Result]]:
    """One entry at a time, or `together` where only memory is measured."""
    arguments.out.mkdir(parents=True, exist_ok=True)
    for case in dict.fromkeys(entry.case for entry in entries):
        workloads.tokenize(case.workload, arguments.data, arguments.workloads)
        shapes.first_adapter(case.model)
    # Beside a GPU, idle cores import the next entries' libraries. On a CPU that would disturb the timing.
    ahead = together + (5 if this_machine().device == "cuda" else 0)
    waiting, started, running = deque(entries), deque[_Process](), deque[_Process]()
    fastest: dict[tuple[Case, str], list[float]] = {}
    with (arguments.out / "contenders.log").open("a") as log:
        while waiting or started or running:
            while waiting and len(started) + len(running) < ahead:
                started.append(_Process(waiting.popleft(), log))
            while started and len(running) < together:
                entry = started[0].entry
                to_beat = fastest.get((entry.case, entry.contender), []) if entry.may_drop_out else []
                running.append(started.popleft().go(arguments.workloads, to_beat))
            entry, result = running[0].entry, running.popleft().result()
            key, timed = (entry.case, entry.contender), slice(entry.case.warm_up, None)
            finished = len(result["seconds"]) == entry.case.warm_up + entry.case.timed
            if finished and (key not in fastest or sum(result["seconds"][timed]) < sum(fastest[key][timed])):
                fastest[key] = result["seconds"]
            yield entry, {"contender": entry.contender, "label": entry.label, "settings": entry.settings} | result


def describe(entry: Entry, result: Result, folder: Path) -> str:
    """One line on a result of SFT. The speed is that of the timed steps, or of the last one before it dropped out."""
    version = "" if entry.checkout == ROOT else f" at {entry.checkout}"
    name = f"{entry.case} × {entry.case.batch_size}  {entry.contender}{version} {entry.settings}"
    if "error" in result:
        return f"{name}: {result['error']}"
    taken = len(result["seconds"])
    counted = slice(min(entry.case.warm_up, taken - 1), taken)
    steps, seconds = entry.case.steps(folder)[counted], sum(result["seconds"][counted])
    tokens = sum(example.tokens for step in steps for example in step)
    return (
        f"{name}: {tokens / seconds:,.0f} tokens/s, {seconds / len(steps):.3f} s a step, "
        f"{result['peak_memory'] / GIB:.2f} GiB, losses {[round(loss or 0, 3) for loss in result['losses']]}"
    )


def save(path: Path, rows: object) -> None:
    versions = {}
    for name in (
        "torch",
        "transformers",
        "trl",
        "peft",
        "liger-kernel",
        "bitsandbytes",
        "fla-core",
        "unsloth",
        "mlx",
        "mlx-lm",
    ):
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    content = {"machine": dataclasses.asdict(this_machine()), "versions": versions, "rows": rows}
    path.write_text(json.dumps(content, indent=1))


class _Process:
    def __init__(self, entry: Entry, log: Any) -> None:
        self.entry = entry
        command = [sys.executable, "-m", "benchmarks.contenders", entry.contender, entry.case.engine]
        environment = dict(os.environ)
        if entry.contender == "unsloth" and "UNSLOTH_PYTHONPATH" in environment:  # it needs older libraries
            environment["PYTHONPATH"] = environment["UNSLOTH_PYTHONPATH"]
        self._child: Any = subprocess.Popen(
            command,
            cwd=entry.checkout,
            env=environment,
            text=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
        )

    def go(self, workloads: Path, to_beat: list[float]) -> "_Process":
        order = {
            "case": dataclasses.asdict(self.entry.case),
            "settings": self.entry.settings,
            "to_beat": to_beat,
            "workloads": str(workloads.absolute()),
            "profiled": self.entry.profiled,
        }
        if self._child.stdout.readline():
            print(json.dumps(order), file=self._child.stdin, flush=True)
        return self

    def result(self) -> Result:
        answer = self._child.stdout.readline()
        status = self._child.wait()
        return json.loads(answer) if answer else {"seconds": [], "error": f"the process ended with status {status}"}
