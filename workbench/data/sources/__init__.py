"""Source → canonical rows. A source is a file, a folder, an imported set's or a sample's name, or a Hub id."""

import difflib
import functools
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from workbench.config.cache_key import reading_key
from workbench.config.source import SourceConfig
from workbench.data import logs, readers, schemas
from workbench.data.images.finding import locate
from workbench.data.images.parts import image_parts, messages_of
from workbench.data.logs.folder import LogFolder
from workbench.data.logs.log import Format
from workbench.data.logs.to_rows import RowMaker, day_of, models_of
from workbench.data.readers.files import DataFile, suffix_of
from workbench.data.records import Record, excerpt, notice
from workbench.data.rows import Problem, Row
from workbench.data.schemas import columns, layouts
from workbench.data.sources import library
from workbench.data.sources.folders import FILE_SUFFIXES, SPLIT_NAMES, Listing, list_local
from workbench.data.sources.hub import list_hub
from workbench.errors import InputError
from workbench.progress import OnProgress, Progress, ignore

READING_VERSION = 4  # raise it when the same file comes to give other rows, so that caches are rebuilt
_MOST_COLUMNS = 300
_TELLING = 8  # this many records tell a log from other data

Records = Iterator[Record | Problem]


@dataclass(frozen=True)
class LogInfo:
    name: str
    agent: str
    project: str
    day: str
    models: list[str]


def read_rows(
    source: str, options: SourceConfig, part: str = "train", on_progress: OnProgress = ignore
) -> Iterator[Row | Problem]:
    """Stream the rows of one part, with a problem in place of each row that can't be used.

    A source that can't be read at all, or that holds nothing, raises `InputError`.
    """
    options = options.for_source(source)
    listing = _list(source, options)
    files = _files(listing, source, options, part)
    if listing.passed_over:
        names = ", ".join(listing.passed_over[:5]) + (", …" if len(listing.passed_over) > 5 else "")
        yield notice(
            "file not read",
            source,
            f"files that hold no data: {names}",
            "They are not read.",
            len(listing.passed_over),
            "files",
        )
    if options.split not in (None, *SPLIT_NAMES["train"]) and list(listing.splits) == ["train"]:
        yield notice(
            "no splits",
            source,
            f"it has no split {options.split!r}, so all is read",
            "Leave out --split.",
            unit="sources",
        )
    found, left_out, unused_images = False, None, listing.has_images
    for item in _rows(files, options, on_progress):
        if isinstance(item, Row) or item.bad:
            found = True
        elif item.kind in ("log left out", "helpers left out"):
            left_out = item
        if unused_images and isinstance(item, Row):
            unused_images = not image_parts(messages_of(item.content))
        yield item
    if unused_images:
        fix = 'To train on them, give their paths in a column "images" or "file_name".'
        yield notice("images not used", source, "it holds images, but no usable row names one", fix, unit="sources")
    if not found and left_out:
        raise InputError(source, f"every log is left out ({left_out.where}: {left_out.what})", left_out.fix)
    if not found:
        raise InputError(source, "is empty: it holds no rows", "Give a source with at least one row.")


def parts(source: str, options: SourceConfig) -> list[str]:
    """Which of "train", "validation" and "test" the source has."""
    options = options.for_source(source)
    listing = _list(source, options)
    return [part for part in SPLIT_NAMES if part == "train" or _split(listing, options, part)]


def training_files(source: str, options: SourceConfig, with_documents: bool = False) -> list[DataFile]:
    """In a folder, documents are otherwise read only where no data file lies beside them."""
    options = options.for_source(source)
    listing = _list(source, options)
    return _files(listing, source, options, "train") + (listing.documents if with_documents else [])


def fingerprint(source: str, options: SourceConfig) -> str:
    """Changes when the rows would. Reads no data."""
    options = options.for_source(source)
    files = [file for split in _list(source, options).splits.values() for file in split]
    # How a path is spelt changes no row: a file's version holds its real place, and the tools count by their content.
    versions = [(file.name.removeprefix(source.rstrip("/")), file.size, file.version) for file in files]
    settings = reading_key(options.replace(tools_file=None))
    state = [READING_VERSION, options.data_kind, settings, RowMaker(options).given_tools, versions]
    if captures := RowMaker(options).captures:
        state.append(repr(captures))
    if options.columns and options.is_mix:  # the mapping may then be another source's
        state.append("mix")
    return hashlib.sha256(json.dumps(state).encode()).hexdigest()[:32]


def column_names(source: str, options: SourceConfig) -> list[str]:
    """The columns of the first records, for a mapping. A nested one has a dotted name."""
    options = options.for_source(source)
    records = read_records(training_files(source, options)[0], options)
    names: dict[str, None] = {}
    for record in itertools.islice(layouts.unwrapped(records, ()), 100):
        for name, cell in record.value.items() if isinstance(record, Record) and isinstance(record.value, dict) else ():
            nested = columns.dotted(cell, f"{name}.", depth=2) if isinstance(cell, dict) else ()
            names |= dict.fromkeys(" ".join(found.split()) for found in (name, *dict(nested)))
    return list(names)[:_MOST_COLUMNS]


def log_overview(source: str, options: SourceConfig) -> list[LogInfo]:
    """The agent logs of a source, before any filter."""
    options = options.for_source(source)
    overview = []
    for file in _files(_list(source, options), source, options, "train"):
        with suppress(InputError):  # reading the rows reports it
            form, records = _recognized(file, read_records(file, options))
            for found in logs.read_logs(records, file.name, form) if form else ():
                if isinstance(found, logs.Found):
                    log = found.log
                    overview.append(LogInfo(found.where, log.agent, log.project, day_of(log), models_of(log)))
    return overview


def _list(source: str, options: SourceConfig) -> Listing:
    if not source.strip():
        raise InputError("data", "no source is given", "Give a file, a folder, a dataset's name or a Hub id.")
    with suppress(OSError, RuntimeError):  # a name too long for a path, or ~nobody
        if (path := Path(source).expanduser()).exists():
            return list_local(path, source)
    if known := library.find(source):
        library.check_files(known)
        return list_local(known.path, source)
    if re.fullmatch(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", source) and suffix_of(source) not in FILE_SUFFIXES:
        return list_hub(source, options.subset)
    close = difflib.get_close_matches(source, [dataset.name for dataset in library.all_sets()], n=1)
    fix = f"Did you mean {close[0]}?" if close else "Check the path. A Hub dataset is given as OWNER/NAME."
    raise InputError(source if len(source) < 500 else excerpt(source), "no such file, folder or dataset", fix)


def _split(listing: Listing, options: SourceConfig, part: str) -> str | None:
    """The split that serves as a part. The one that is trained on never serves as another."""

    def called(names: Iterable[str]) -> str | None:
        return next((name for name in names if name in listing.splits), None)

    if options.split and list(listing.splits) != ["train"]:  # among several sources, it is meant for those with splits
        trained = called(
            [options.split, *next((names for names in SPLIT_NAMES.values() if options.split in names), ())]
        )
    else:
        trained = called(SPLIT_NAMES["train"]) or (next(iter(listing.splits)) if len(listing.splits) == 1 else None)
    if part == "train":
        return trained
    # Beside `train_sft` stands `test_sft`.
    variant = trained.removeprefix("train") if trained and trained.startswith("train_") else ""
    return called(name + variant for name in SPLIT_NAMES[part] if name + variant != trained)


def _files(listing: Listing, source: str, options: SourceConfig, part: str) -> list[DataFile]:
    if (split := _split(listing, options, part)) is None:
        wanted = options.split if part == "train" and options.split else part
        raise InputError(source, f"has no split {wanted!r}", f"Give --split with one of: {', '.join(listing.splits)}.")
    return listing.splits[split]


def _rows(files: list[DataFile], options: SourceConfig, on_progress: OnProgress) -> Iterator[Row | Problem]:
    maker, only_logs = RowMaker(options), _is_log_folder(files, options)
    folder = LogFolder(files, lambda file: read_records(file, options))
    total, done = sum(file.size for file in files), 0

    def report(position: int) -> None:
        on_progress(Progress("Reading", done + position, total))

    for file in files:
        try:
            form, records = _recognized(file, read_records(file, options, report))
            if form:
                session = form.whole_session(file, records, folder)
                for found in logs.read_logs(session, file.name, form) if session else ():
                    yield from [found] if isinstance(found, Problem) else maker.rows(found.log, found.where)
            elif only_logs:
                yield notice(
                    "file not read",
                    file.name,
                    "it lies among agent logs, but is not one",
                    "Give it on its own.",
                    unit="files",
                )
            else:
                empty, find = True, functools.partial(locate, beside=file.beside, fetch=options.fetch_images)
                for item in schemas.to_rows(records, options, find):
                    empty = False
                    yield item
                if empty and len(files) > 1:
                    yield notice(
                        "empty file",
                        file.name,
                        "the file holds no rows",
                        "Check that it was saved whole.",
                        unit="files",
                    )
        except InputError as error:
            if len(files) == 1:
                raise
            yield Problem("unreadable file", error.where, error.what, error.fix, unit="files")
        done += file.size
        report(0)
    yield from maker.last_notices()


def _is_log_folder(files: list[DataFile], options: SourceConfig) -> bool:
    """Agents keep indexes, notes and saved outputs among their logs. Those are no training data."""
    if len(files) < 2:
        return False
    candidates = [file for file in files if file.suffix in readers.JSON_SUFFIXES]
    sample = candidates[:: len(candidates) // 16 + 1]
    found = 0
    for file in sample:
        with suppress(InputError):
            if _recognized(file, read_records(file, options))[0]:
                found += 1
    return 3 * found >= len(sample) > 0


def _recognized(file: DataFile, records: Records) -> tuple[type[Format] | None, Records]:
    first = list(itertools.islice(records, _TELLING))
    return logs.format_of(first, file.name), itertools.chain(first, records)


def read_records(
    file: DataFile, options: SourceConfig, report: Callable[[int], None] = lambda position: None
) -> Records:
    is_header = functools.partial(columns.header_score, chosen=columns.Mapping.parse(options.columns).chosen)
    return readers.read_records(file, options, is_header, report)
