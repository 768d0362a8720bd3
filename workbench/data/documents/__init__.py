"""PDF, DOCX and HTML → records of Markdown, to train on. Markdown → passages, for a teacher to ask about.

Both are cut at headings and paragraphs, and each piece knows its file and page.
"""

import io
import re
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO

from workbench.data.documents import markup, pdf
from workbench.data.documents.blocks import Block
from workbench.data.records import Record, notice
from workbench.data.rows import Problem
from workbench.errors import InputError

HTML_SUFFIXES = (".html", ".htm", ".xhtml")
SUFFIXES = (".pdf", ".docx", *HTML_SUFFIXES)  # those that are documents and nothing else
PASSAGE_LENGTH = 1200  # characters
_SECTION_LENGTH = 100_000

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?=[^a-z\s])|(?<=[。！？])|\n(?=\s*(?:[-*+|]|\d+\.)\s)|\n\n")  # noqa: RUF001
_OCR = "Run it through text recognition first, for example with OCRmyPDF."


@dataclass(frozen=True)
class Passage:
    text: str
    headings: tuple[str, ...]  # those that it stands under, from the highest down
    file: str
    page: int | None

    @property
    def where(self) -> str:
        if self.page:
            return f"{self.file}, page {self.page}"
        return f"{self.file}, under {self.headings[-1]!r}" if self.headings else self.file


def is_docx(stream: IO[bytes]) -> bool:
    """For a zip archive, which a workbook is too."""
    with zipfile.ZipFile(stream) as archive:
        return any(name.startswith("word/document") for name in archive.namelist())  # or document2.xml


def read_pdf(stream: IO[bytes], name: str) -> Iterator[Record | Problem]:
    from pdfminer.pdfdocument import PDFPasswordIncorrect

    try:
        blocks, scanned = pdf.read_pdf(io.BytesIO(stream.read()))
    except PDFPasswordIncorrect:
        raise InputError(name, "is protected by a password", "Save a copy without one.") from None
    if scanned and not blocks:
        raise InputError(name, "is a scan: its pages are images, with no text", _OCR)
    if scanned:
        yield notice("scanned pages", name, f"these pages are images with no text: {str(scanned)[1:-1]}", _OCR)
    yield from _sections(blocks, name)


def read_docx(stream: IO[bytes], name: str) -> Iterator[Record | Problem]:
    blocks, has_equations = markup.read_docx(stream)
    if has_equations:
        yield notice("equations", name, "its equations are left out", "Write those that matter as text.", unit="files")
    yield from _sections(blocks, name)


def read_html(text: str, name: str) -> Iterator[Record]:
    return _sections(markup.read_html(text), name)


def cut_markdown(text: str, file: str, page: int | None = None) -> Iterator[Passage]:
    """Passages that are short enough for a small teacher."""
    return passages((block._replace(page=page) for block in markup.read_markdown(text)), file, PASSAGE_LENGTH)


def _sections(blocks: Iterable[Block], file: str) -> Iterator[Record]:
    """A row of plain text for each section on each page: Markdown, under the headings that it belongs to."""
    for passage in passages(blocks, file, _SECTION_LENGTH):
        headings = [f"{'#' * level} {heading}" for level, heading in enumerate(passage.headings[:6], 1)]
        yield Record(
            {"text": "\n\n".join([*headings, passage.text]), "metadata": {"page": passage.page}}, passage.where
        )


def passages(blocks: Iterable[Block], file: str, length: int) -> Iterator[Passage]:
    """A passage ends at a heading, at a new page, and before the paragraph that would take it past `length`."""
    headings: list[Block] = []
    pending: list[Block] = []

    def finished() -> Passage:
        text = "\n\n".join(block.text for block in pending)
        return Passage(text, tuple(heading.text for heading in headings), file, pending[0].page)

    for block in (part for whole in blocks for part in _parts(whole, length)):
        used = sum(len(earlier.text) + 2 for earlier in pending)
        if pending and (block.level or block.page != pending[0].page or used + len(block.text) > length):
            yield finished()
            pending = []
        if block.level:
            headings = [*(heading for heading in headings if heading.level < block.level), block]
        elif block.text:
            pending.append(block)
    if pending:
        yield finished()


def sentences(text: str) -> list[str]:
    """The items of a list and the lines of a table count as sentences too."""
    return [sentence.strip() for sentence in _SENTENCE_END.split(text) if sentence.strip()]


def _parts(block: Block, length: int) -> Iterator[Block]:
    """A paragraph that is too long is cut between sentences."""
    text = block.text
    while not block.level and len(text) > length:
        ends = [found.end() for found in _SENTENCE_END.finditer(text, 0, length)]
        end = max(ends, default=0) or text.rfind(" ", 0, length) + 1 or length
        yield block._replace(text=text[:end].rstrip())
        text = text[end:]
    yield block._replace(text=text)
