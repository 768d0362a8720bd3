"""`workbench runs`: the list of runs, the queue, and Trackio."""

import argparse
import dataclasses
import json
import sys
import threading
import webbrowser
from contextlib import suppress

from workbench import units
from workbench.cli.flags import add_settings, given_settings
from workbench.cli.tables import print_table
from workbench.config.train import TrainConfig
from workbench.errors import InputError
from workbench.models import length_limit
from workbench.runs import queue, tracking
from workbench.runs.create import settings_in, settings_of
from workbench.runs.starting_weights import resolve_start
from workbench.runs.store import manage
from workbench.runs.store.folder import Run
from workbench.runs.studies.compare import Comparison
from workbench.runs.studies.sweep import Sweep
from workbench.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print the list as one JSON value.")
    parser.set_defaults(action=_list)
    choices = parser.add_subparsers(metavar="ACTION", help="Without one, the runs are listed.")
    actions = {}
    for action in (_add, _clone, _resume, _diff, _rename, _delete, _dashboard, _sync):
        name = action.__name__.lstrip("_")
        actions[name] = choices.add_parser(name, help=action.__doc__, description=action.__doc__)
        actions[name].set_defaults(action=action)
    for name in ("clone", "resume", "rename"):
        actions[name].add_argument("run", metavar="RUN")
    for name in ("diff", "delete"):
        actions[name].add_argument("runs", metavar="RUN", nargs="+")
    for name in ("add", "clone"):
        actions[name].add_argument("--name", help="The new run's name. Default: from its model and data.")
        actions[name].add_argument("--out", metavar="FOLDER", help="A new or empty folder for it.")
        when = actions[name].add_mutually_exclusive_group()
        when.add_argument("--after", metavar="RUN", help="Wait for this run, and start from its result.")
        when.add_argument("--hold", action="store_true", help="Only make the run, for `workbench resume` to start.")
        add_settings(actions[name], TrainConfig)
    actions["add"].add_argument(
        "--config", metavar="FILE", help="A saved config. Flags take the place of its settings."
    )
    actions["rename"].add_argument("name", metavar="NAME")
    actions["delete"].add_argument("--yes", action="store_true", help="Don't ask.")
    actions["dashboard"].add_argument("--no-browser", action="store_true", help="Only print the address.")
    actions["sync"].add_argument("space", metavar="OWNER/NAME")
    actions["sync"].add_argument("--public", action="store_true", help="Let everyone see a new Space.")


def run(arguments: argparse.Namespace) -> None:
    arguments.action(arguments)


def confirm_deletion(what: str, yes: bool) -> None:
    if yes:
        return
    if not sys.stdin.isatty():
        raise InputError(what, "deleting can't be undone, and there is no terminal to ask on", "Add --yes.")
    print(f"Delete {what} for good? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise InputError(what, "nothing was deleted", "Answer y to delete.")


def _list(arguments: argparse.Namespace) -> None:
    queue.wake()
    summaries = manage.summaries()
    if arguments.json:
        print(json.dumps([dataclasses.asdict(summary) for summary in summaries]))
        return
    if not summaries:
        print("No runs yet. Start one with `workbench train`, or queue one with `workbench runs add`.", file=sys.stderr)
    else:
        print_table(manage.HEADERS, (summary.cells() for summary in summaries))
        print(f"\nOn disk: {units.size(sum(summary.disk for summary in summaries))}")
    for summary in summaries:
        if summary.state in ("failed", "killed", "unreadable"):
            print(printable(f"{summary.name}: {summary.message}"))
    studies: list[Comparison | Sweep] = [*Comparison.all(), *Sweep.all()]
    for study in studies:
        try:
            print(f"The {study.kind} {study.name} is {study.state()}.")
        except InputError as error:  # one damaged study must not hide the others
            print(printable(f"The {study.kind} {study.name} is unreadable. {error}"))


def _add(arguments: argparse.Namespace) -> None:
    """Queue a new run, which trains in the background."""
    _enqueue(settings_in(arguments.config), arguments)


def _clone(arguments: argparse.Namespace) -> None:
    """Queue a new run with the settings of another, and any that are given."""
    _enqueue(settings_of(Run.find(arguments.run)), arguments)


def _enqueue(saved: TrainConfig, arguments: argparse.Namespace) -> None:
    config = saved.replace(**given_settings(arguments, TrainConfig))
    after = Run.find(arguments.after) if arguments.after else None
    if after and not config.model:
        config = config.replace(model=after.config.model)
    elif not config.model:
        config = config.replace(model=resolve_start(config).model)
    length_limit(config)  # refuses a model or a length now, while someone is looking
    if not config.data:
        raise InputError("--data", "no data was given", "Give a file, a folder, a Hub dataset or a sample's name.")
    place = {"name": arguments.name, "out": arguments.out}
    print((Run.create(config, **place) if arguments.hold else queue.submit_new(config, after, **place)).name)


def _resume(arguments: argparse.Namespace) -> None:
    """Queue a run again, to go on from its last checkpoint."""
    queue.submit(Run.find(arguments.run))


def _diff(arguments: argparse.Namespace) -> None:
    """Show the settings in which runs differ."""
    runs = [Run.find(name) for name in arguments.runs]
    print_table(["Setting", *(run.name for run in runs)], manage.differences(runs))


def _rename(arguments: argparse.Namespace) -> None:
    """Give a run another name."""
    manage.rename(Run.find(arguments.run), arguments.name)


def _delete(arguments: argparse.Namespace) -> None:
    """Delete runs, with their checkpoints and results."""
    runs = [Run.find(name) for name in arguments.runs]
    confirm_deletion(", ".join(run.name for run in runs), arguments.yes)
    manage.delete(runs)


def _dashboard(arguments: argparse.Namespace) -> None:
    """Show every run in Trackio's dashboard, until Ctrl-C."""
    address = tracking.dashboard()
    print(address, flush=True)
    if not arguments.no_browser:
        webbrowser.open(address)
    with suppress(KeyboardInterrupt):
        threading.Event().wait()


def _sync(arguments: argparse.Namespace) -> None:
    """Upload every run's metrics and settings to a Trackio Space."""
    print(tracking.sync(arguments.space, arguments.public))
