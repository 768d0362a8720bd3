"""`workbench predict`"""

import argparse
import json
import logging

from workbench.cli.flags import add_settings, given_settings
from workbench.config.evaluation import PredictConfig
from workbench.terminal import ProgressBar
from workbench.units import counted

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="RUN", help="A run, RUN@STEP, an adapter's folder or a model.")
    parser.add_argument("--out", metavar="FILE", required=True, help="Its suffix, .jsonl or .csv, chooses the format.")
    parser.add_argument("--json", action="store_true", help="Print the outcome as one JSON value.")
    add_settings(parser, PredictConfig)


def run(arguments: argparse.Namespace) -> None:
    from workbench.evaluation.predict import NOTE, predict

    config = PredictConfig.from_dict(given_settings(arguments, PredictConfig))
    with ProgressBar() as on_progress:
        predicted = predict(arguments.source, config, arguments.out, on_progress)
    for notice in predicted.notices:
        log.warning("%s", notice)
    for note, count in predicted.notes.items():
        log.warning("%s with a %s: %s.", counted(count, "row"), NOTE, note)
    outcome = {"file": str(predicted.path), "rows": predicted.rows, "notes": predicted.notes}
    print(json.dumps(outcome) if arguments.json else predicted.path)
