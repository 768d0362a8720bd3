import io
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from tests.reading.helpers import write
from workbench.config.source import SourceConfig
from workbench.data import documents
from workbench.data.rows import Row
from workbench.data.sources import read_rows
from workbench.data.sources.passages import read_passages
from workbench.errors import InputError

HTML = """<html><head><title>x</title><style>p {}</style></head><body><nav>Home</nav><script>var a;</script>
<h1>Kettle</h1><h2>Use</h2><p>Fill <a href="http://a.invalid">it</a>.</p><p>Près de £5.</p>
<h2>Care</h2><p>Rinse it.</p>"""
MARKDOWN = "Kettle\n======\n## Use\nFill it.\n\nPrès de £5.\n## Care\nRinse it.\n"
PARAGRAPHS = [("Heading1", "Kettle"), ("Heading2", "Use"), ("", "Fill it."), ("", "Près de £5.")]
PARAGRAPHS += [("Heading2", "Care"), ("", "Rinse it.")]
RELATIONS = """<Relationships xmlns="http://schemas.openxmlformats.org/package/2006/relationships"><Relationship Id="a"
Type="http://schemas.openxmlformats.org/officeDocument/2006/relationships/officeDocument" Target="{}"/>
</Relationships>"""
FIRST_PAGE = [(0.85, 20, "Kettle"), (0.8, 15, "Use"), (0.7, 10, "Fill it."), (0.6, 10, "Près de £5.")]
SECOND_PAGE = [(0.8, 15, "Care"), (0.7, 10, "Rinse it.")]


def pdf(*pages):
    """A page is its lines as (height, size, text), or None for a scanned one."""
    with PdfPages(file := io.BytesIO()) as document:
        for number, lines in enumerate(pages, 1):
            figure = Figure(figsize=(8, 11))
            for height, size, text in [*lines, (0.02, 10, f"Page {number}")] if lines else ():
                figure.text(0.1, height, text, fontsize=size)
            if lines is None:
                figure.figimage(np.eye(50))
            document.savefig(figure)
    return file.getvalue()


def docx(paragraphs, part="word/document.xml"):
    body = "".join(
        f'<w:p><w:pPr><w:pStyle w:val="{style}"/></w:pPr><w:r><w:t>{text}</w:t></w:r></w:p>'
        for style, text in paragraphs
    )
    space = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("_rels/.rels", RELATIONS.format(part))
        archive.writestr(part, f'<w:document xmlns:w="{space}"><w:body>{body}</w:body></w:document>')
    return file.getvalue()


def passages(path):
    return list(read_passages(str(path), SourceConfig()))


def rows(path):
    return [item for item in read_rows(str(path), SourceConfig()) if isinstance(item, Row)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.md", lambda: MARKDOWN),
        ("a.html", lambda: HTML),
        ("a.htm", lambda: HTML.encode("utf-16")),
        ("open.html", lambda: HTML.replace("</head>", "").replace("</p>", "")),
        ("a.xhtml", lambda: f"<?xml version='1.0'?>{HTML}".replace("Rinse", "<![if !supportLists]>Rinse<![endif]>")),
        ("online.docx", lambda: docx(PARAGRAPHS, "word/document2.xml")),
        ("mailed.pdf", lambda: b"\r\n" + pdf(FIRST_PAGE, SECOND_PAGE)),
        ("a.docx", lambda: docx(PARAGRAPHS)),
        ("a.pdf", lambda: pdf(FIRST_PAGE, SECOND_PAGE)),
    ],
)
def test_every_kind_gives_the_same_passages(tmp_path, name, content):
    found = passages(write(tmp_path, name, content()))
    assert [(passage.headings, passage.text) for passage in found] == [
        (("Kettle", "Use"), "Fill it.\n\nPrès de £5."),
        (("Kettle", "Care"), "Rinse it."),
    ]
    assert [passage.page for passage in found] == ([1, 2] if name.endswith("pdf") else [None, None])
    assert found[0].file.endswith(name)


def test_a_document_trains_as_text_and_other_sources_read_as_before(tmp_path):
    write(tmp_path, "folder/a.pdf", pdf(FIRST_PAGE, SECOND_PAGE))
    last = rows(tmp_path / "folder")[-1]
    assert last.content == {"text": "# Kettle\n\n## Care\n\nRinse it."} and last.where.endswith("a.pdf, page 2")
    write(tmp_path, "folder/b.md", MARKDOWN)
    assert [row.content for row in rows(tmp_path / "folder")] == [{"text": MARKDOWN}]
    assert len(passages(tmp_path / "folder")) == 4


@pytest.mark.parametrize(
    ("name", "content", "text"),
    [
        ("a.html", lambda: '<meta charset="windows-1250">Zażółć jaźń'.encode("cp1250"), "Zażółć jaźń"),
        ("a.html", lambda: '<meta charset="iso-8859-1">5 € – Près'.encode("cp1252"), "5 € – Près"),
        ("a.html", lambda: "<table><tr><td>a<td>b<tr><td>1<td>2</table>", "| a | b |\n| --- | --- |\n| 1 | 2 |"),
        ("a.html", lambda: "<head><title>x</title><main>Text", "Text"),
        ("a.html", lambda: "10<sup>3</sup> a_b*", "10<sup>3</sup> a_b*"),
        ("a.docx", lambda: docx([("", "# of items: 3")]), "\\# of items: 3"),
        ("a.pdf", lambda: pdf([(0.8, 10, "A \ufb02at \ufb01lter.")]), "A flat filter.\n\nPage 1"),
    ],
)
def test_the_text_says_what_the_document_shows(tmp_path, name, content, text):
    assert [row.content["text"] for row in rows(write(tmp_path, name, content()))] == [text]


def test_what_is_lost_is_named(tmp_path):
    equation = '</w:t></w:r><oMath xmlns="http://schemas.openxmlformats.org/officeDocument/2006/math"/><w:r><w:t>'
    assert passages(write(tmp_path, "a.docx", docx([("", f"It is {equation}.")])))[0].kind == "equations"
    assert passages(write(tmp_path, "a.html", "Près d'été".encode() + b"\xff"))[0].kind == "wrong encoding"


def test_a_scan_is_named(tmp_path):
    with pytest.raises(InputError, match="is a scan"):
        rows(write(tmp_path, "scan.pdf", pdf(None)))
    assert passages(write(tmp_path, "part.pdf", pdf(FIRST_PAGE, None)))[0].what.endswith("no text: 2")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cut.pdf", lambda: pdf(FIRST_PAGE)[:300], "can't be read"),
        ("cut.docx", lambda: docx(PARAGRAPHS)[:100], "can't be read"),
        ("login.pdf", lambda: HTML, "is named .pdf, but"),
        ("empty.html", lambda: "<script>a</script>", "is empty"),
    ],
)
def test_a_bad_document_is_one_message(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        rows(write(tmp_path, name, content()))


@given(st.lists(st.lists(st.sampled_from(["Word", "end.", "文。", "x" * 70]), min_size=1, max_size=60), max_size=8))
def test_cutting_keeps_all_text_within_the_length(paragraphs):
    text = "\n\n".join(" ".join(words) for words in paragraphs)
    cut = [passage.text for passage in documents.cut_markdown(text, "a")]
    assert "".join("".join(cut).split()) == "".join(text.split())
    assert all(len(piece) <= documents.PASSAGE_LENGTH for piece in cut)
