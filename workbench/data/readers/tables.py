"""CSV, TSV and Excel workbooks, as people and spreadsheets save them."""

import csv
import datetime
import io
import itertools
import re
import statistics
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

from workbench.data import records
from workbench.data.readers.files import check_decoded
from workbench.data.readers.unpacking import UnpackLimit
from workbench.data.records import BadRow, Record, excerpt, notice, record
from workbench.data.rows import Problem
from workbench.errors import InputError

HEADER_WITHIN = 30  # rows
_TITLE_LINES = 5
MAX_WORKBOOK = 2 * 2**30  # bytes, unpacked

IsHeader = Callable[[Sequence[str]], int]  # 0 for names that we don't know, and more for each that we do
_Line = tuple[str, list[str] | BadRow]  # a place and its cells
_DELIMITERS = ",;\t|"
_BLANK = re.compile(r"[\s\x1a]*|```\w*")  # a table copied from a chat has fences around it


def read_delimited(text: IO[str], sample: str, name: str, is_header: IsHeader) -> Iterator[Record | Problem]:
    delimiter = _header_delimiter(sample, is_header) or max(_DELIMITERS, key=lambda mark: _regularity(sample, mark))
    return _with_header(_split(text, delimiter, name), is_header)


def looks_like_table(sample: str, is_header: IsHeader) -> bool:
    """Whether text begins, perhaps after a title, with a header that we know, over rows of its width."""
    for delimiter in _DELIMITERS:
        rows = _first_rows(sample, delimiter)
        for index, header in enumerate(rows[:3]):
            fitting = sum(len(cells) == len(header) for cells in rows[index + 1 :])
            if len(header) > 1 and is_header(header) and 2 * fitting > len(rows) - index - 1:
                return True
    return False


def _header_delimiter(sample: str, is_header: IsHeader) -> str | None:
    """The delimiter under which an early line is the widest header that we know."""
    widths = {
        delimiter: len(cells)
        for delimiter in _DELIMITERS
        for cells in _first_rows(sample, delimiter)
        if is_header(cells)
    }
    if widths and max(widths.values()) == 1:
        return "\0"  # a single column, whose commas are text
    return max(widths, key=widths.__getitem__, default=None)


def read_workbook(
    stream: IO[bytes], limit: UnpackLimit, sheet: str | None, is_header: IsHeader
) -> Iterator[Record | Problem]:
    import openpyxl

    name, members = limit.name, zipfile.ZipFile(stream).infolist()
    if not any(member.filename.startswith("xl/") for member in members):
        raise InputError(name, "is an archive or a document, but no Excel workbook", "Unpack it, or save it as text.")
    size = sum(member.file_size for member in members)
    limit.check(size)
    if size > MAX_WORKBOOK:
        raise InputError(name, f"unpacks to more than the limit of {MAX_WORKBOOK >> 30} GiB", "Save it as CSV.")
    with warnings.catch_warnings(action="ignore"):  # about styles
        book = openpyxl.load_workbook(stream, read_only=True, data_only=True)

    def lines(title: str) -> Iterator[_Line]:
        book[title].reset_dimensions()  # some programs state them wrongly
        unpacked = 0
        for number, values in enumerate(book[title].iter_rows(values_only=True), 1):
            unpacked += sum(len(value) for value in values if isinstance(value, str))  # cells share their strings
            limit.check(unpacked)
            yield f"{name}, sheet {title}, line {number}", [_cell(value) for value in values]

    titles = [page.title for page in book.worksheets]
    if sheet is not None and sheet not in titles:
        raise InputError(name, f"has no sheet {sheet!r}", f"Give --subset with one of: {', '.join(titles)}.")
    starts = {title: _start(lines(title)) for title in titles}
    filled = [title for title in titles if starts[title]]
    known = [
        title for title in filled if any(is_header(cells) for _, cells in starts[title] if isinstance(cells, list))
    ]
    if sheet is None and len(known) > 1:
        raise InputError(name, "has data on several sheets", f"Give --subset with one of: {', '.join(known)}.")
    for chosen in [sheet] if sheet else (known or filled)[:1]:
        if not sheet and (others := [title for title in filled if title != chosen]):
            yield notice(
                "sheet not read",
                name,
                f"sheets not read: {', '.join(others)}",
                "Choose one with --subset.",
                len(others),
                "sheets",
            )
        yield from _with_header(lines(chosen), is_header)


def _cell(value: Any) -> str:
    if isinstance(value, str):  # Excel escapes control characters
        text = re.sub("_x(00[01][0-9A-F]|005F)_", lambda code: chr(int(code[1], 16)), value)
        return text.replace("\r\n", "\n")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, float):
        return f"{value:.15g}"  # the digits that Excel shows
    return "" if value is None else str(value)


def _first_rows(sample: str, delimiter: str) -> list[list[str]]:
    return [cells for _, cells in _start(_split(io.StringIO(sample), delimiter, "")) if isinstance(cells, list)]


def _regularity(sample: str, delimiter: str) -> int:
    widths = Counter(len(cells) for cells in _first_rows(sample, delimiter) if len(cells) > 1)
    return max(widths.values(), default=0)


def _start(lines: Iterable[_Line]) -> list[_Line]:
    return list(itertools.islice((line for line in lines if not _is_blank(line[1])), HEADER_WITHIN))


def _is_blank(cells: list[str] | BadRow) -> bool:
    return isinstance(cells, list) and _BLANK.fullmatch("".join(cells)) is not None


def _split(text: IO[str], delimiter: str, name: str) -> Iterator[_Line]:
    held: list[str] = []  # the lines of the row at hand

    def lines() -> Iterator[str]:
        while line := text.readline(records.MAX_ROW + 1):
            if len(line) > records.MAX_ROW:
                large = records.too_large()
                raise InputError(f"{name}, line {reader.line_num + 1}", large.what, large.fix)
            held.append(line)
            yield line

    csv.field_size_limit(records.MAX_ROW)
    reader = csv.reader(lines(), delimiter=delimiter, strict=True)
    while True:
        held.clear()
        where = f"{name}, line {reader.line_num + 1}"
        try:
            cells = next(reader)
            if any(cell.startswith(' "') for cell in cells):
                cells = _respaced(held, delimiter) or cells
            check_decoded("".join(held))
            yield where, cells
        except StopIteration:
            return
        except BadRow as bad:
            yield where, bad
        except csv.Error as error:
            if len(held) == 1 and delimiter in "\t\0" and "end of data" not in str(error):
                yield where, held[0].rstrip("\n").split(delimiter)  # such files are often written without quoting
            else:
                what = f"a quoted cell is not closed properly; this affects all up to line {reader.line_num}"
                yield where, BadRow("broken quotes", what, 'Close the quote, and write quotes inside a cell as "".')


def _respaced(lines: list[str], delimiter: str) -> list[str] | None:
    """The cells of a row typed as `a, "b, c"`."""
    try:
        return next(csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True))
    except csv.Error:
        return None


def _with_header(lines: Iterator[_Line], is_header: IsHeader) -> Iterator[Record | Problem]:
    head = list(itertools.islice(lines, HEADER_WITHIN))
    lines = itertools.chain(head, lines)
    start = _start(lines)
    rows = {index: cells for index, (_, cells) in enumerate(start) if isinstance(cells, list)}
    before_gaps = {line[0] for line, following in itertools.pairwise(head) if _is_blank(following[1])}
    at = _find_header(rows, {index for index in rows if start[index][0] in before_gaps}, is_header)
    for where, cells in start[:at]:
        if isinstance(cells, BadRow):
            yield cells.at(where)
        elif not re.fullmatch("sep=.?", "".join(cells)):
            yield notice(
                "title", where, f"{excerpt(' '.join(cells))} stands above the header", "It is not read.", unit="lines"
            )
    if at is None:
        return
    spaced = len(rows[at]) > 1 and all(cell.startswith(" ") for cell in rows[at][1:])  # typed as `a, b`
    header = _unique([" ".join(cell.split()) for cell in rows[at]])  # a line break in a name only wraps it
    for where, cells in itertools.chain(start[at + 1 :], lines):
        if isinstance(cells, BadRow):
            yield cells.at(where)
        elif cells == rows[at]:
            yield notice(
                "repeated header", where, "the header stands here again", "It is not read as a row.", unit="lines"
            )
        elif not _is_blank(cells[len(header) :]):
            what = f"the row has {len(cells)} cells, but the header has {len(header)}"
            yield Problem("too many cells", where, what, "Put cells that hold the delimiter in double quotes.")
        elif not _is_blank(cells):
            cells = [cells[0], *(cell.removeprefix(" ") for cell in cells[1:])] if spaced else cells
            yield record(dict(itertools.zip_longest(header, cells[: len(header)], fillvalue="")), where)


def _find_header(rows: dict[int, list[str]], before_gaps: set[int], is_header: IsHeader) -> int | None:
    """The row with the most names that we know. Failing that, the first that is as wide as the rows below it."""
    widths = {index: sum(bool(cell.strip()) for cell in cells) for index, cells in rows.items()}
    widest = max(widths.values(), default=0)
    # A title such as "Questions" is narrower than the header below it.
    known = [index for index, cells in rows.items() if is_header(cells) and (widths[index] > 1 or widest == 1)]
    if known:
        early = [index for index in known if index < known[0] + _TITLE_LINES]
        return max(early, key=lambda index: is_header(rows[index]))
    usual = statistics.mode(reversed(widths.values())) if widths else 0
    # pandas leaves the cell above its index empty, so a header's width is counted up to its last name.
    wide = [index for index, cells in rows.items() if widths[index] > 1 and any(map(str.strip, cells[usual - 1 :]))]
    first = next(iter(wide or rows), None)
    # A title as wide as the table is told by its date or number, and by the empty line after it.
    gaps = [index for index in wide[:_TITLE_LINES] if index in before_gaps]
    if len(gaps) == 1 and gaps[0] + 1 in wide:
        has_digits = [any(map(str.isdigit, "".join(rows[index]))) for index in wide if index <= gaps[0] + 1]
        if any(has_digits[:-1]) and not has_digits[-1]:
            return gaps[0] + 1
    return first


def _unique(names: list[str]) -> list[str]:
    """Names for nameless and repeated columns. A repeat gains a space, and so stays a rival of the first."""
    while names and not names[-1]:
        names.pop()
    seen: Counter[str] = Counter()
    unique = []
    for number, name in enumerate(names, 1):
        unique.append(name + " " * seen[name] if name else f"column {number}")
        seen[name] += 1
    return unique
