"""One row with any settings: `python -m benchmarks.row torch qwen-3b preamble bits=4 memory_limit=10`."""

import argparse
import json
from contextlib import suppress
from pathlib import Path

from benchmarks import profiling, race
from benchmarks.case import Case


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("engine", "model", "workload"):
        parser.add_argument(name)
    parser.add_argument("settings", nargs="*", metavar="NAME=VALUE")
    parser.add_argument("--task", default="sft")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--warm-up", type=int, default=1)
    parser.add_argument("--timed", type=int, default=2)
    parser.add_argument("--rehearsed", action="store_true", help="time the steps of the warm-up again")
    parser.add_argument("--profile", action="store_true", help="list where the timed steps go, on PyTorch")
    parser.add_argument("--contender", default="ours")
    parser.add_argument("--checkout", type=Path, default=race.ROOT, help="another version of this project to run")
    race.add_folders(parser)
    given = parser.parse_intermixed_args()
    sizes = given.warm_up, given.timed, given.batch_size
    case = Case(given.engine, given.model, given.workload, given.task, *sizes, rehearsed=given.rehearsed)
    settings = dict(setting.split("=", 1) for setting in given.settings)
    for name, text in settings.items():
        with suppress(ValueError):
            settings[name] = json.loads(text)
    entry = race.Entry(case, given.contender, settings, checkout=given.checkout, profiled=given.profile)
    for _, result in race.race([entry], given):
        print(race.describe(entry, result, given.workloads))
        if "profile" in result:
            costs = [profiling.Cost(*cost) for cost in result["profile"]]
            print(profiling.table(costs, sum(result["seconds"][case.warm_up :])))


if __name__ == "__main__":
    main()
