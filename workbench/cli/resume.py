"""`workbench resume`: go on from a run's last checkpoint, or extend a finished run."""

import argparse

from workbench.cli.flags import add_settings, given_settings
from workbench.cli.train import print_outcome
from workbench.config.train import TrainConfig
from workbench.runs.create import CHANGEABLE, changed_for_resume
from workbench.runs.store.folder import Run
from workbench.terminal import printing_aside


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="A run's folder or name. Settings that aren't given stay its own.")
    parser.add_argument("--json", action="store_true", help="Print the outcome as one JSON value.")
    add_settings(parser, TrainConfig, only=CHANGEABLE)


def run(arguments: argparse.Namespace) -> None:
    from workbench.runs.train import train_run

    found = Run.find(arguments.run)
    with changed_for_resume(found, given_settings(arguments, TrainConfig)) as changed:
        with printing_aside():
            train_run(changed)
        print_outcome(changed, arguments.json)
