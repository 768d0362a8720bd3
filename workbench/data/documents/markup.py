"""Markdown, and the formats that become Markdown first: DOCX → HTML → Markdown → blocks."""

import re
import warnings
from collections.abc import Iterator
from typing import IO

from workbench.data.documents.blocks import Block

# Not `head` itself: where its end tag is left out, the parser may put the content in it.
_NOT_CONTENT = "title, script, noscript, style, template, nav, img, svg"


def read_docx(stream: IO[bytes]) -> tuple[Iterator[Block], bool]:
    """The blocks, and whether it has equations, which mammoth leaves out."""
    import mammoth

    converted = mammoth.convert_to_html(stream, convert_image=lambda image: [])
    return read_html(converted.value), any("oMath" in said.message for said in converted.messages)


def read_html(html: str) -> Iterator[Block]:
    from bs4 import BeautifulSoup, UnusualUsageWarning
    from markdownify import MarkdownConverter

    class Converter(MarkdownConverter):
        def escape(self, text: str, parent_tags: object) -> str:
            """Only what would pass for a heading, such as "# of items"."""
            return re.sub(r"(?m)^(?=#+ )", r"\\", text)

    with warnings.catch_warnings(action="ignore", category=UnusualUsageWarning):  # as for XHTML
        page = BeautifulSoup(html, "lxml")  # Python's own parser doesn't know that end tags may be left out
    for element in page.select(_NOT_CONTENT):
        element.decompose()
    converter = Converter(
        heading_style="atx", strip=["a"], table_infer_header=True, sup_symbol="<sup>", sub_symbol="<sub>"
    )
    return read_markdown(converter.convert_soup(page))


def read_markdown(text: str) -> Iterator[Block]:
    from markdown_it import MarkdownIt

    lines, tokens = text.split("\n"), MarkdownIt("commonmark").enable("table").parse(text)
    for index, token in enumerate(tokens):
        if token.type == "heading_open" and token.level == 0:
            yield Block(tokens[index + 1].content, level=int(token.tag.removeprefix("h")))
        elif token.level == 0 and token.map and token.type != "hr":
            start, end = token.map
            yield Block("\n".join(lines[start:end]).strip())
