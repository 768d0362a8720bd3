"""`workbench data`: convert, inspect and show data, and keep sets by name."""

import argparse
import json
import logging
import sys
from collections.abc import Callable

from workbench import legacy
from workbench.cli import data_generate, data_review, data_text
from workbench.cli.flags import add_settings, given_settings
from workbench.config.data import DataConfig
from workbench.config.settings import describe
from workbench.config.source import SourceConfig
from workbench.data import images
from workbench.data.inspection import report as inspection
from workbench.data.inspection import row_view
from workbench.data.quality import cleaning
from workbench.data.rows import Problem
from workbench.data.sources import library
from workbench.errors import InputError
from workbench.machine import default_model
from workbench.terminal import ProgressBar, printable

log = logging.getLogger(__name__)

_READING = {*describe(SourceConfig), "dedupe", "redact", "skip_bad_rows"}
_RENDERING = describe(DataConfig).keys() - {"data"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)

    def add(
        name: str, action: Callable[..., None], summary: str, settings: set[str] | None = None
    ) -> argparse.ArgumentParser:
        command = actions.add_parser(name, help=summary, description=summary[0].upper() + summary[1:] + ".")
        command.set_defaults(act=action)
        if settings:
            command.add_argument("data", nargs="+", metavar="SOURCE", help=describe(DataConfig)["data"].help)
            add_settings(command, DataConfig, settings)
        return command

    add("convert", _convert, "print canonical JSON Lines", _READING)
    inspect = add("inspect", _inspect, "count rows and tokens, and find problems", _RENDERING)
    inspect.add_argument("--batch-size", type=int, default=8, metavar="N", help="For what packing saves. Default: 8.")
    show = add("show", _show, "show one row as the model gets it", _RENDERING)
    show.add_argument("--row", type=int, default=0, metavar="N", help="Counted from 0. Default: 0.")
    keep = add("import", _import, "keep the canonical rows under a name", _READING | {"data_weights"})
    keep.add_argument("--name", help="Default: from the source's name.")
    keep.add_argument("--replace", action="store_true", help="Replace a set of that name.")
    data_generate.add_arguments(add("generate", data_generate.run, "have a teacher write a dataset"))
    data_review.add_arguments(add("review", data_review.run, "search, score, edit and drop a dataset's rows"))
    sets = add("list", _list, "list the imported sets and the samples")
    add("remove", lambda arguments: library.remove(arguments.name), "remove an imported set").add_argument("name")
    for command in (inspect, show, sets):
        command.add_argument("--json", action="store_true", help="Print one JSON value.")


def run(arguments: argparse.Namespace) -> None:
    arguments.act(arguments)


def _config(arguments: argparse.Namespace) -> DataConfig:
    return DataConfig.from_dict(given_settings(arguments, DataConfig))


def _config_with_model(arguments: argparse.Namespace) -> DataConfig:
    config = _config(arguments)
    if not config.model:
        config = config.replace(model=default_model())
        log.info("No --model was given; using %s.", config.model)
    return config


def _convert(arguments: argparse.Namespace) -> None:
    with ProgressBar() as on_progress:
        for row in cleaning.clean_rows(_config(arguments), "train", _warn, on_progress):
            line = json.dumps(images.written(row.marked_content), ensure_ascii=False)
            sys.stdout.buffer.write(line.encode(errors="backslashreplace") + b"\n")
    sys.stdout.buffer.flush()


def _inspect(arguments: argparse.Namespace) -> None:
    if arguments.batch_size < 1:
        raise InputError("--batch-size", f"{arguments.batch_size} is not allowed", "Give 1 or more.")
    with ProgressBar() as on_progress:
        report = inspection.inspect(_config_with_model(arguments), arguments.batch_size, on_progress)
    print(json.dumps(legacy.both_keys(report)) if arguments.json else data_text.report(report))


def _show(arguments: argparse.Namespace) -> None:
    with ProgressBar() as on_progress:
        shown = row_view.show(_config_with_model(arguments), arguments.row, on_progress)
    for problem in shown["problems"]:
        _warn(Problem(**problem))
    sequences = [{key: sequence[key] for key in ("tokens", "trained")} for sequence in shown["sequences"]]
    print(json.dumps({"sequences": sequences}) if arguments.json else data_text.row(shown))


def _import(arguments: argparse.Namespace) -> None:
    with ProgressBar() as on_progress:
        name, problems = cleaning.keep(_config(arguments), arguments.name, arguments.replace, on_progress)
    for problem in problems:
        _warn(problem)
    print(name)


def _list(arguments: argparse.Namespace) -> None:
    sets = library.all_sets()
    if arguments.json:
        print(json.dumps([vars(dataset) for dataset in sets], default=str))
    else:
        print(data_text.columns([(dataset.name, dataset.origin) for dataset in sets]))


def _warn(problem: Problem) -> None:
    log.warning(printable(f"{'Skipped ' if problem.bad else ''}{problem.where}: {problem.what.rstrip('.')}."))
