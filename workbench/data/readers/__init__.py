"""File → records. The content decides the format where it can, and the name where it can't."""

import codecs
import re
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO

from workbench.config.source import SourceConfig
from workbench.data import documents
from workbench.data.readers import arrow, files, json_text, tables, unpacking
from workbench.data.records import BadRow, Record, notice
from workbench.data.rows import Problem
from workbench.errors import InputError

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson", ".jsonlines", ".traj")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_MARKUP = (".md", ".markdown", ".rst")
TEXT_SUFFIXES = (".txt", ".text", *_MARKUP)
SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, *TEXT_SUFFIXES, ".xlsx", ".xlsm", ".parquet", ".arrow")

TEXT_PIECE = 2**21  # characters; a longer text becomes several rows, so that memory stays bounded
_FORMATS = "Give JSON Lines, JSON, CSV, TSV, xlsx, Parquet, text, PDF, DOCX or HTML."
_NOT_READ = {
    b"version https://git-lfs": ("is a Git LFS pointer, not the data", "Run `git lfs pull` in its repository."),
    b"/annex/objects/": ("is a git-annex pointer, not the data", "Run `git annex get` in its repository."),
    b"\xd0\xcf\x11\xe0": ("is an old or password-protected Office file", "Save it as plain xlsx, CSV or DOCX."),
    b"SQLite format 3": (
        "is an SQLite database",
        "Export its table as CSV. For OpenCode, run `opencode export`; for Cursor, give its agent-transcripts folder.",
    ),
}


def read_records(
    file: files.DataFile, options: SourceConfig, is_header: tables.IsHeader, report: Callable[[int], None]
) -> Iterator[Record | Problem]:
    """`report` is told now and then how many of the file's bytes have been read."""
    due = 0.0
    with _reading(file.name):
        raw = file.open()
    with raw:
        for record in _guarded(raw, file, options, is_header):
            if time.monotonic() > due and not raw.closed:
                report(raw.tell())
                due = time.monotonic() + 0.2
            yield record


def _guarded(
    raw: IO[bytes], file: files.DataFile, options: SourceConfig, is_header: tables.IsHeader
) -> Iterator[Record | Problem]:
    with _reading(file.name):
        yield from _read(unpacking.unpacked(raw, file.size, file.limit), file.limit, options, is_header)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except MemoryError:
        raise InputError(name, "unpacks to more than fits in memory", "Save it in smaller pieces.") from None
    except Exception as error:  # each codec and format library has its own kinds, and openpyxl any kind
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(name, f"can't be read ({cause})", "Check that it is whole, or save it again.") from error


def _read(
    stream: IO[bytes], limit: unpacking.UnpackLimit, options: SourceConfig, is_header: tables.IsHeader
) -> Iterator[Record | Problem]:
    name = limit.name
    start, suffix = files.peek(stream, files.SAMPLE), files.suffix_of(name)
    if not start:
        return
    if refusal := next((refusal for magic, refusal in _NOT_READ.items() if start.startswith(magic)), None):
        raise InputError(name, *refusal)
    if unpacking.is_compressed(start):
        raise InputError(name, "is compressed twice", "Unpack it once.")
    name_classes = options.data_kind != "prompt"  # a reward function gets its columns as they are
    if start.startswith(b"PAR1\x15"):
        yield from arrow.read_parquet(stream, limit, name_classes)
    elif start.startswith((b"ARROW1\0", b"\xff\xff\xff\xff")):
        yield from arrow.read_arrow(stream, limit, name_classes, has_footer=start.startswith(b"ARROW1"))
    elif start.startswith(b"%PDF-") or (suffix == ".pdf" and b"%PDF-" in start[:1024]):
        stream.seek(start.index(b"%PDF-"))  # viewers pass over what a mailer or a server has put before it
        yield from documents.read_pdf(stream, name)
    elif start.startswith(b"PK\x03\x04") and documents.is_docx(stream):
        limit.check(sum(member.file_size for member in zipfile.ZipFile(stream).infolist()))
        yield from documents.read_docx(stream, name)
    elif start.startswith(b"PK\x03\x04"):
        yield from tables.read_workbook(stream, limit, options.subset, is_header)
    else:
        is_html = suffix in documents.HTML_SUFFIXES
        encoding = codecs.lookup(options.encoding).name if options.encoding else files.detect_encoding(start, is_html)
        sample = re.sub("\r\n?", "\n", start.decode(encoding, "replace")).lstrip("\ufeff")
        if sample.startswith("{\\rtf") or len(re.findall("[\0-\6]", sample[:1000].rstrip("\0"))) > 2:
            raise InputError(name, "is in no format that can be read", _FORMATS)
        if not options.encoding and not encoding.startswith("utf"):
            example = re.search(r"\w{0,20}[^\0-\x7f]+\w{0,20}", sample)
            what = f"is not UTF-8, and is read as {encoding}, as in {example[0][:40] if example else ''!r}"
            yield notice("guessed encoding", name, what, "If that looks wrong, give --encoding.", unit="files")
        text = files.as_text(stream, encoding)
        if is_html:
            yield from _read_html(text.read(), name)
        elif suffix in JSON_SUFFIXES or (suffix not in _MARKUP and json_text.looks_like_json(sample)):
            yield from json_text.read_json(text, sample, name)
        # Excel saves "Unicode text" as a .txt file with tabs.
        elif suffix in TABLE_SUFFIXES or (suffix not in _MARKUP and tables.looks_like_table(sample, is_header)):
            yield from tables.read_delimited(text, sample, name, is_header)
        elif suffix in TEXT_SUFFIXES or not suffix:
            yield from _read_text(text, name)
        elif suffix in documents.SUFFIXES:
            raise InputError(name, f"is named {suffix}, but holds something else", "Download or save it again.")
        else:
            raise InputError(name, f"{suffix} is not a known format", f"{_FORMATS} For plain text, name it .txt.")


def _read_html(html: str, name: str) -> Iterator[Record | Problem]:
    try:
        files.check_decoded(html)
    except BadRow as bad:
        yield bad.at(name)
    else:
        yield from documents.read_html(html, name)


def _read_text(text: IO[str], name: str) -> Iterator[Record | Problem]:
    line, piece = 1, text.read(TEXT_PIECE)
    while piece:
        following = text.read(TEXT_PIECE // 2) if len(piece) >= TEXT_PIECE else ""
        end = len(piece)
        if following:  # cut after a paragraph, or failing that a line or a word
            ends = (piece.rfind(gap, end // 2) + len(gap) for gap in ("\n\n", "\n", " "))
            end = next((found for found in ends if found > end // 2), end)
        where = f"{name}, line {line}"
        try:
            files.check_decoded(piece[:end])
            if piece[:end].strip():
                yield Record({"text": piece[:end]}, where)
        except BadRow as bad:
            yield bad.at(where)
        line += piece.count("\n", 0, end)
        piece = piece[end:] + following
        piece += text.read(max(0, TEXT_PIECE - len(piece)))
