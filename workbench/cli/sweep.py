"""`workbench sweep`: search for good settings in short trials."""

import argparse
import dataclasses
import json
import logging
import shlex

from workbench.cli.studies import add_study_arguments, chosen_study
from workbench.cli.tables import print_table
from workbench.errors import Failure, InputError
from workbench.runs import queue
from workbench.runs.queue.device_lock import holding_device
from workbench.runs.studies.sweep import HEADERS, Sweep
from workbench.terminal import printing_aside

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_study_arguments(parser, Sweep)


def run(arguments: argparse.Namespace) -> None:
    if not (sweep := chosen_study(arguments, Sweep, changeable=("trials",))):
        return
    if "trials" in arguments:
        sweep.extend(arguments.trials)
    if sweep.state() == "stopped":
        try:
            with holding_device(), printing_aside():
                sweep.search()
        except KeyboardInterrupt:
            log.info("Stopped. `workbench sweep %s` goes on.", sweep.name)
            raise
        except InputError:
            if not arguments.earlier and len(sweep.trials()) == 1:
                sweep.delete()
            raise
    trials, best, file = sweep.trials(), sweep.best(), sweep.path / "best.json"
    if best:
        sweep.best_config().save(file)
    if arguments.json:
        outcome = {
            "name": sweep.name,
            "state": sweep.state(),
            "trials": [dataclasses.asdict(trial) for trial in trials],
        }
        print(json.dumps(outcome | {"best": best and best.number, "best_config": best and str(file)}))
    else:
        print_table(HEADERS, (trial.cells() for trial in trials))
        if best:
            command = shlex.join(["workbench", "train", "--config", str(file)])
            print(f"\nTrial {best.number} is the best. Its full run: {command}")
    if not best and sweep.state() not in queue.ACTIVE:
        raise Failure(f"No trial of {sweep.name} finished.")
