"""`workbench compare`: the same steps on several engines, models, bits and lengths."""

import argparse
import json
import logging
import time

from workbench.cli.flags import add_settings, given_settings
from workbench.cli.studies import add_study_arguments, chosen_study
from workbench.export.hub.comparison import push_comparison
from workbench.export.hub.upload import Destination
from workbench.runs import queue
from workbench.runs.studies.compare import Comparison
from workbench.runs.studies.compare_report import make_report

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_study_arguments(parser, Comparison)
    add_settings(parser, Destination)


def run(arguments: argparse.Namespace) -> int:
    hub = given_settings(arguments, Destination)
    destination = Destination.from_dict(hub) if hub else None
    if not (comparison := chosen_study(arguments, Comparison)):
        return 0
    try:
        comparison.submit()
        _follow(comparison)
    except KeyboardInterrupt:
        comparison.stop()
        log.info("Stopped. `workbench compare %s` goes on.", comparison.name)
        raise
    report = make_report(comparison)
    report.write(comparison.path)
    print(json.dumps(report.to_dict()) if arguments.json else report.markdown())
    log.info("The report and its charts are in %s", comparison.path)
    if destination:
        log.info("Pushed to %s", push_comparison(comparison, destination))
    return 0 if all(cell.outcome in ("finished", "does not fit") for cell in report.cells) else 1


def _follow(comparison: Comparison) -> None:
    for run in comparison.runs():
        last_line = ""
        while (status := run.status()).state in queue.ACTIVE:
            line = f"step {status.step} of {status.steps}" if status.phase == "train" else status.message
            if line and line != last_line:
                log.info("%s: %s", run.name, last_line := line)
            queue.wake()
            time.sleep(0.5)
        if status.cause == "input" and not run.metrics():
            log.warning("%s: %s", run.name, status.message)
