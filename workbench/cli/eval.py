"""`workbench eval`"""

import argparse
import json
import logging

from workbench.cli.flags import add_settings, given_settings
from workbench.config.evaluation import EvalConfig
from workbench.errors import InputError
from workbench.evaluation import report, stored
from workbench.evaluation.evaluate import evaluate_in_turn
from workbench.runs.store.folder import Run
from workbench.terminal import ProgressBar, printable

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="RUN", help="A run, RUN@STEP, an adapter's folder or a model.")
    parser.add_argument("--json", action="store_true", help="Print the metrics as JSON.")
    parser.add_argument(
        "--show", type=int, default=0, metavar="N", help="Print the N most improved and worsened cases."
    )
    parser.add_argument("--last", action="store_true", help="Measure nothing, and print the run's last evaluation.")
    add_settings(parser, EvalConfig)


def run(arguments: argparse.Namespace) -> None:
    settings = given_settings(arguments, EvalConfig)
    if arguments.show < 0:
        raise InputError("--show", f"{arguments.show} is not allowed", "Give 0 or more.")
    if not arguments.last:
        with ProgressBar() as on_progress:
            evaluation = evaluate_in_turn(arguments.source, on_progress=on_progress, **settings)
    elif settings:
        raise InputError("--last", "measures nothing, so it takes no settings", "Drop it, or drop them.")
    elif earlier := stored.stored(Run.find(arguments.source)):
        evaluation = stored.read(earlier[0])
    else:
        raise InputError(arguments.source, "has not been evaluated", "Drop --last.")
    print(json.dumps(evaluation.summary()) if arguments.json else printable(report.plain(evaluation, arguments.show)))
    for warning in evaluation.warnings:
        log.warning("Warning: %s", printable(warning))
