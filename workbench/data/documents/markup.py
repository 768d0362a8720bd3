"""Markdown, and the formats that become Markdown first: DOCX → HTML → Markdown → blocks."""

from collections.abc import Iterator
from typing import IO

from workbench.data.documents.blocks import Block

_NOT_CONTENT = ("head", "script", "style", "template", "nav", "img", "svg")


def read_docx(stream: IO[bytes]) -> Iterator[Block]:
    import mammoth

    return read_html(mammoth.convert_to_html(stream, convert_image=lambda image: []).value)


def read_html(html: str | bytes) -> Iterator[Block]:
    from bs4 import BeautifulSoup
    from markdownify import MarkdownConverter

    page = BeautifulSoup(html, "html.parser")
    for element in page.find_all(_NOT_CONTENT):
        element.decompose()
    converter = MarkdownConverter(
        heading_style="atx", strip=["a"], table_infer_header=True, escape_asterisks=False, escape_underscores=False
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
