"""`workbench train`: train in the foreground."""

import argparse
import json

from workbench import legacy
from workbench.cli.flags import add_settings, given_settings
from workbench.config.train import TrainConfig
from workbench.runs.execution.ranks import is_follower
from workbench.runs.store.folder import Run
from workbench.terminal import ProgressBar, printing_aside


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", metavar="RUN", help="A new or empty folder. Default: one in WORKBENCH_HOME.")
    parser.add_argument("--config", metavar="FILE", help="A saved config. Flags take the place of its settings.")
    parser.add_argument("--dry-run", action="store_true", help="Only measure the heaviest step's memory and time.")
    parser.add_argument("--json", action="store_true", help="Print the outcome as one JSON value.")
    add_settings(parser, TrainConfig)


def run(arguments: argparse.Namespace) -> int:
    from workbench.models.support import outlook
    from workbench.runs.create import new_run, settings_in
    from workbench.runs.preflight.dry_run import dry_run
    from workbench.runs.train import train_run

    config = settings_in(arguments.config).replace(**given_settings(arguments, TrainConfig))
    if arguments.dry_run:
        with ProgressBar() as on_progress, printing_aside():
            measured = dry_run(config, on_progress)
        found = outlook(config)
        model = {"path": found.path, "exports": found.exports}
        print(json.dumps(measured.to_dict() | model) if arguments.json else f"{measured}\n{found}")
        return 0 if measured.fits else 1
    with new_run(config, arguments.out) as created:
        with printing_aside():
            train_run(created)
        print_outcome(created, arguments.json)
    return 0


def print_outcome(run: Run, as_json: bool) -> None:
    """The folder of the result, for a script to go on with."""
    if is_follower(run.config):
        return
    result = str(run.result()) if run.checkpoints() else None
    if as_json:
        status = run.status()
        shown = {name: getattr(status, name) for name in ("state", "message", "step", "steps", "best_step", "metrics")}
        print(json.dumps({"name": run.name, "run": str(run.path), "result": result, **legacy.both_keys(shown)}))
    else:
        print(result or run.path)
