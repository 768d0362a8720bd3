"""What `workbench compare` and `workbench sweep` share."""

import argparse
from typing import Any, TypeVar

from workbench.cli.flags import add_settings, given_settings
from workbench.cli.runs import confirm_deletion
from workbench.config.settings import describe, flag
from workbench.config.train import TrainConfig
from workbench.errors import InputError
from workbench.runs.create import settings_in
from workbench.runs.starting_weights import resolve_start
from workbench.runs.studies.study import Study

Kind = TypeVar("Kind", bound=Study[Any])


def add_study_arguments(parser: argparse.ArgumentParser, kind: type[Study[Any]]) -> None:
    parser.add_argument("earlier", metavar="NAME", nargs="?", help=f"An earlier {kind.kind}, to finish and to show.")
    parser.add_argument("--name", help=f"A name for a new {kind.kind}.")
    parser.add_argument("--config", metavar="FILE", help="A saved config. Flags take the place of its settings.")
    parser.add_argument("--json", action="store_true", help="Print the outcome as one JSON value.")
    parser.add_argument("--stop", action="store_true", help="Stop NAME, which is running in the background.")
    parser.add_argument("--delete", action="store_true", help="Delete NAME with its runs.")
    parser.add_argument("--yes", action="store_true", help="Don't ask before deleting.")
    add_settings(parser, kind.plan_type)
    add_settings(parser, TrainConfig, only=describe(TrainConfig).keys() - describe(kind.plan_type).keys())


def chosen_study(arguments: argparse.Namespace, kind: type[Kind], changeable: tuple[str, ...] = ()) -> Kind | None:
    """A new or an earlier one, or None if it was only to be stopped or deleted."""
    planned = given_settings(arguments, kind.plan_type)
    given = {name: value for name, value in given_settings(arguments, TrainConfig).items() if name not in planned}
    if not arguments.earlier:
        if arguments.stop or arguments.delete:
            raise InputError("NAME", f"no {kind.kind} was named", "Give one that `workbench runs` lists.")
        base = settings_in(arguments.config)
        return kind.create(resolve_start(base.replace(**given)), kind.plan_type.from_dict(planned), arguments.name)
    for name in [*given, *planned, *(name for name in ("name", "config") if getattr(arguments, name))]:
        if name not in changeable:
            raise InputError(flag(name), f"can't change in an earlier {kind.kind}", "Make a new one.")
    study = kind.find(arguments.earlier)
    if arguments.stop:
        study.stop()
    elif arguments.delete:
        confirm_deletion(study.name, arguments.yes)
        study.delete()
    else:
        return study
    return None
