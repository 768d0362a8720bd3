"""Import a contender, say so, wait for the case on standard input, and answer with what was measured."""

import importlib
import json
import os
import sys
import time
import traceback
from pathlib import Path

import psutil

from benchmarks.case import Case, Clock
from workbench.machine import process_peak_memory


def main(name: str, engine: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # the libraries print to standard output
    contender = importlib.import_module(f"benchmarks.contenders.{name}")
    contender.import_libraries(engine)
    imports = time.time() - psutil.Process().create_time()
    print("ready", file=answers)

    order = json.loads(sys.stdin.readline())
    began, case = time.perf_counter(), Case(**order["case"])
    clock = Clock(case, order["to_beat"], order.get("profiled", False))
    try:
        peak = contender.run(case, case.steps(Path(order["workloads"])), order["settings"], clock)
        result = {"peak_memory": peak or process_peak_memory(), "first_step_after": imports + clock.started - began}
    except Exception as error:  # a setting that doesn't fit is a result too
        traceback.print_exc()
        result = {"error": f"{type(error).__name__}: {error}"[:200]}
    print(json.dumps({"seconds": clock.seconds, "losses": clock.losses, **clock.notes, **result}), file=answers)
    os._exit(0)  # tearing the libraries down only takes time


main(*sys.argv[1:])
