"""PDF. It marks neither headings nor paragraphs, so both are read from the layout."""

import itertools
import logging
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from workbench.data.documents.blocks import Block

_HEADING_SIZE = 1.15  # times that of the body text
_LONGEST_HEADING = 150  # characters
_MARGIN = 0.08  # of the page's height, at its top and its bottom
_LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}  # one glyph for "fi"


class _Paragraph(NamedTuple):
    text: str
    size: float  # of its font, in points
    page: int
    in_margin: bool


def read_pdf(stream: IO[bytes]) -> tuple[list[Block], list[int]]:
    """The blocks, and the pages that hold an image but no text."""
    from pdfminer.high_level import extract_pages
    from pdfminer.layout import LAParams, LTFigure

    logging.getLogger("pdfminer").setLevel(logging.ERROR)  # it warns of each oddity in a font
    paragraphs: list[_Paragraph] = []
    scanned = []
    for number, page in enumerate(extract_pages(stream, laparams=LAParams(all_texts=True)), 1):  # type: ignore[arg-type]
        found = list(_paragraphs(page, number, page.height))
        if not found and any(isinstance(element, LTFigure) for element in page):
            scanned.append(number)
        paragraphs += found
    return list(_blocks(_without_running_heads(paragraphs))), scanned


def _paragraphs(container: Any, page: int, height: float) -> Iterator[_Paragraph]:
    from pdfminer.layout import LTFigure, LTTextBox

    for element in container:
        if isinstance(element, LTFigure):
            yield from _paragraphs(element, page, height)
        elif isinstance(element, LTTextBox):
            in_margin = element.y0 > (1 - _MARGIN) * height or element.y1 < _MARGIN * height
            # A heading that stands close to its text is in the same box.
            for size, lines in itertools.groupby((line for line in element if line.get_text().strip()), _font_size):
                text = "".join(line.get_text() for line in lines).translate(_LIGATURES)
                yield _Paragraph(" ".join(re.sub(r"(?<=\w-)\n", "", text).split()), size, page, in_margin)


def _font_size(line: Any) -> float:
    return round(statistics.median(character.size for character in line if hasattr(character, "size")))


def _without_running_heads(paragraphs: list[_Paragraph]) -> list[_Paragraph]:
    """Page numbers, and lines that recur in the margins, are not part of the text."""

    def pattern(paragraph: _Paragraph) -> str:
        return re.sub(r"\d+", "0", paragraph.text)

    recurring = Counter(pattern(paragraph) for paragraph in paragraphs if paragraph.in_margin)
    return [paragraph for paragraph in paragraphs if not paragraph.in_margin or recurring[pattern(paragraph)] < 2]


def _blocks(paragraphs: list[_Paragraph]) -> Iterator[Block]:
    characters: Counter[float] = Counter()
    for paragraph in paragraphs:
        characters[paragraph.size] += len(paragraph.text)
    body_size = max(characters, key=characters.__getitem__, default=0)
    heading_sizes = sorted((size for size in characters if size >= _HEADING_SIZE * body_size), reverse=True)
    previous = None
    for paragraph in paragraphs:
        is_heading = paragraph.size in heading_sizes and len(paragraph.text) <= _LONGEST_HEADING
        block = Block(paragraph.text, heading_sizes.index(paragraph.size) + 1 if is_heading else 0, paragraph.page)
        if previous and _goes_on(previous, block):
            block = previous._replace(text=f"{previous.text} {block.text}")
        elif previous:
            yield previous
        previous = block
    if previous:
        yield previous


def _goes_on(before: Block, after: Block) -> bool:
    """Whether a sentence was parted by the end of a page or a column, or by wide line spacing."""
    if before.level or after.level or before.text.endswith((".", "!", "?", ":", "。")):
        return False
    return after.text[0].islower() or (after.text[0].isdigit() and before.text[-1].islower())
