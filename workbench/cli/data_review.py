"""`workbench data review`"""

import argparse
import json
import logging
import sys
from pathlib import Path

from workbench.cli.flags import add_settings, given_settings
from workbench.cli.tables import print_table
from workbench.config.chat import LoadSettings
from workbench.config.review import RowFilter
from workbench.config.source import SourceConfig
from workbench.config.teacher import TeacherSettings
from workbench.errors import InputError
from workbench.review import entries
from workbench.review.table import Review, open_review
from workbench.terminal import ProgressBar, printable
from workbench.units import counted

log = logging.getLogger(__name__)
_PAGE, _CELL = 20, 48  # rows, characters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="An imported or generated dataset, or a sample.")
    parser.add_argument("--page", type=int, default=1, metavar="N", help=f"Which {_PAGE} of the rows are listed.")
    parser.add_argument("--json", action="store_true", help="Print one JSON value.")
    doing = parser.add_argument_group("In place of listing rows")
    action = doing.add_mutually_exclusive_group()
    action.add_argument("--show", type=int, metavar="ROW", help="Print a row as JSON, ready to edit.")
    action.add_argument("--edit", type=int, metavar="ROW", help="Change a row, with --prompt, --reply or --from.")
    action.add_argument("--drop", type=int, nargs="+", metavar="ROW", help="Drop these rows.")
    action.add_argument("--drop-listed", action="store_true", help="Drop all rows that meet the filter.")
    action.add_argument("--undo", action="store_true", help="Take back the last edit or drop.")
    action.add_argument("--save", nargs="?", const="", metavar="NAME", help="Keep the changes as a new version.")
    action.add_argument("--loss", metavar="RUN", help="Score the listed rows by the loss of a run or a model.")
    action.add_argument("--judge", metavar="MODEL_or_URL", help="Have the listed rows rated from 1 to 5.")
    doing.add_argument("--prompt", metavar="TEXT", help="The new last user message, or the new plain text.")
    doing.add_argument("--reply", metavar="TEXT", help="The new last reply or label.")
    doing.add_argument("--from", dest="file", metavar="FILE", help="The whole new row as JSON; - is standard input.")
    add_settings(parser, RowFilter)
    add_settings(parser, TeacherSettings)
    add_settings(parser, LoadSettings, only=["engine"])
    add_settings(parser, SourceConfig)


def run(arguments: argparse.Namespace) -> None:
    wanted = RowFilter.from_dict(given_settings(arguments, RowFilter))
    has_new_text = any(given is not None for given in (arguments.prompt, arguments.reply, arguments.file))
    if has_new_text != (arguments.edit is not None):
        raise InputError("--edit", "goes together with --prompt, --reply or --from", "Give both.")
    with ProgressBar() as on_progress:
        open_review(arguments.name, SourceConfig.from_dict(given_settings(arguments, SourceConfig)), on_progress)
    if arguments.loss or arguments.judge:
        log.info("%s", printable(_score(arguments, wanted)))
        wanted = wanted.replace(sort="loss" if arguments.loss else "score")
    with Review(arguments.name) as review:
        if arguments.show is not None:
            print(printable(entries.as_json(review.row(arguments.show))))
            log.info("%s", printable(review.reason(arguments.show) or review.row(arguments.show).where))
        elif arguments.save is not None:
            log.info("The changes: %s.", entries.pending_in_words(review.pending()))
            saved = review.save(arguments.save)
            print(json.dumps({"name": saved}) if arguments.json else saved)
        elif _change(review, arguments, wanted):
            pending = review.pending()
            words = f"Not yet saved: {entries.pending_in_words(pending)}. --save makes a new version."
            print(json.dumps(pending) if arguments.json else words)
        else:
            _list(review, arguments, wanted)


def _score(arguments: argparse.Namespace, wanted: RowFilter) -> str:
    from workbench.review import scoring

    engine = getattr(arguments, "engine", "auto")
    with ProgressBar() as on_progress:
        if arguments.loss:
            return scoring.score_by_loss(arguments.name, wanted, arguments.loss, engine, on_progress)
        log.info("%s", scoring.estimate_rating(arguments.name, wanted, arguments.judge))
        settings = TeacherSettings.from_dict(given_settings(arguments, TeacherSettings))
        return scoring.rate_by_judge(arguments.name, wanted, arguments.judge, settings, engine, None, on_progress)


def _change(review: Review, arguments: argparse.Namespace, wanted: RowFilter) -> bool:
    """Whether a change was asked for."""
    if arguments.edit is not None:
        row = review.row(arguments.edit)
        if arguments.file:
            row = entries.from_json(_read(arguments.file), row)
        review.edit(arguments.edit, entries.with_texts(row, arguments.prompt, arguments.reply))
    elif arguments.drop or arguments.drop_listed:
        review.drop(arguments.drop or review.numbers(wanted))
    elif arguments.undo:
        review.undo()
    else:
        return False
    return True


def _list(review: Review, arguments: argparse.Namespace, wanted: RowFilter) -> None:
    if arguments.page < 1:
        raise InputError("--page", f"{arguments.page} is not allowed", "Give 1 or more.")
    numbers = review.numbers(wanted)
    listed = list(map(review.entry, numbers[(arguments.page - 1) * _PAGE :][:_PAGE]))
    if arguments.json:
        print(json.dumps({"total": len(numbers), "rows": list(map(vars, listed)), "pending": review.pending()}))
        return
    print_table(entries.HEADERS, (entry.cells(_CELL) for entry in listed))
    log.info(
        "%d of %s. Not yet saved: %s.",
        len(listed),
        counted(len(numbers), "row"),
        entries.pending_in_words(review.pending()),
    )


def _read(file: str) -> str:
    try:
        return sys.stdin.read() if file == "-" else Path(file).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(file, f"can't be read ({error})", "Give a UTF-8 file with one JSON object.") from None
