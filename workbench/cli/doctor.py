import argparse
import dataclasses
import json
import sys

from workbench.engines.doctor import environment, examine
from workbench.machine import choose_engine, this_machine
from workbench.units import size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--engine", choices=["mlx", "torch"], help="Check only this one.")
    parser.add_argument("--json", action="store_true", help="Print one JSON value.")


def run(arguments: argparse.Namespace) -> int:
    machine = this_machine()
    engines = (
        machine.engines if machine.engines and not arguments.engine else [choose_engine(arguments.engine or "auto")]
    )
    checks = (check for engine in engines for check in examine(engine))
    found = environment()
    if arguments.json:
        results = list(checks)
        report = {"machine": dataclasses.asdict(machine), "checks": list(map(dataclasses.asdict, results))}
        print(json.dumps(report | {"environment": found}))
    else:
        print(f"{machine.name}, {size(machine.memory)}")
        print(*(f"{name}: {value}" for name, value in found.items()), "", sep="\n")
        results = []
        for check in checks:  # line by line, so that a crash shows which case it came in
            print(f"{'ok    ' if check.passed else 'FAILED'} {check.engine}, {check.name}: {check.finding}", flush=True)
            results.append(check)
        print(f"\n{sum(check.passed for check in results)} of {len(results)} checks passed.")
    if all(check.passed for check in results):
        return 0
    print("The report names no user or folder, so it can go into a bug report as it is.", file=sys.stderr)
    return 1
