import argparse
import logging
import time

from workbench.runs import queue
from workbench.runs.store.folder import Run

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="A run's folder or name.")
    parser.add_argument("--no-wait", action="store_true", help="Return at once, while the run is still saving.")


def run(arguments: argparse.Namespace) -> None:
    chosen = Run.find(arguments.run)
    queue.stop(chosen)
    if chosen.status().state == "running":
        log.info("%s saves and stops after its current step.", chosen.name)
        if arguments.no_wait:
            return
    while chosen.is_locked():
        time.sleep(0.1)
    status = chosen.status()
    print(f"{chosen.name} is {status.state} at step {status.step}.")
