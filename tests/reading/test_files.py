import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from tests.reading.helpers import Read, assistant, call, chat, jsonl, user, write
from workbench.config.source import SourceConfig
from workbench.data import readers, records, sources
from workbench.data.readers import json_text, unpacking
from workbench.errors import InputError

PAIRS = [("Où est le café?", 'Là, "derrière";\nà gauche.'), ("2 + 2", "4"), ("What’s NA?", "None")]
RECORDS = [{"question": question, "answer": answer} for question, answer in PAIRS]
EXPECTED = [chat(*pair) for pair in PAIRS]
LINES = jsonl(*RECORDS)


def table(delimiter=",", header=("question", "answer")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *PAIRS])
    return text.getvalue()


def workbook(**sheets):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(content)
    return content.getvalue()


def parquet(rows):
    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), content)
    return content.getvalue()


SAME_ROWS = {
    "clean.jsonl": LINES,
    "mark.jsonl": LINES.encode("utf-8-sig"),
    "joined.jsonl": b"".join(json.dumps(record).encode("utf-8-sig") for record in RECORDS),
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "cr.jsonl": LINES.replace("\n", "\r"),
    "blank-lines.jsonl": "\n \n" + LINES.replace("\n", "\n\n"),
    "no-last-break.jsonl": LINES.rstrip(),
    "commas.jsonl": LINES.replace("}\n", "},\n"),
    "utf-16.jsonl": LINES.encode("utf-16"),
    "utf-16-no-mark.jsonl": LINES.encode("utf-16-be"),
    "utf-32.jsonl": LINES.encode("utf-32"),
    "array.jsonl": json.dumps(RECORDS),
    "indented-array.json": json.dumps(RECORDS, indent=2),
    "indented-objects.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}, indent=1),
    "by-column.json": json.dumps({key: [record[key] for record in RECORDS] for key in RECORDS[0]}),
    "pandas.json": json.dumps({key: {row: record[key] for row, record in enumerate(RECORDS)} for key in RECORDS[0]}),
    "fenced.jsonl": f"```jsonl\n{LINES}```\n",
    "fenced-array.txt": f"```json\n{json.dumps(RECORDS)}\n```",
    "commented.json": f"// checked\n{json.dumps(RECORDS, indent=2)}",
    "fenced.csv": f"```csv\n{table()}```\n",
    "lines.json": LINES,
    "lines.txt": LINES,
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "secretly-packed.jsonl": gzip.compress(LINES.encode()),
    "packed.csv.bz2": bz2.compress(table().encode()),
    "packed.jsonl.zst": unpacking.zstd.compress(LINES.encode()),
    "packed.json.xz": lzma.compress(json.dumps(RECORDS).encode()),
    "clean.csv": table(),
    "semicolons.CSV": table(";"),
    "tabs.csv": table("\t"),
    "clean.tsv": table("\t"),
    "excel.csv": ("sep=;\n" + table(";")).replace("\n", "\r\n").encode("utf-8-sig"),
    "excel-ansi.csv": table().replace("\n", "\r\n").encode("cp1252"),
    "excel-unicode.txt": table("\t").replace("\n", "\r\n").encode("utf-16"),
    "title.csv": "Questions\nExported on Monday, by Ada\n,\n" + table() + ",\n\n",
    "wide-title.csv": "Questions,2026-03-01\n" + table(),
    "loud-header.csv": table(header=(" Question", "ANSWER ")),
    "book.xlsx": workbook(FAQ=[["Our FAQ"], [], [None, "Question", "Answer"], *([None, *pair] for pair in PAIRS)]),
    "rows.parquet": parquet(RECORDS),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_a_file_gives_the_same_rows_however_it_was_saved(read_file, name):
    assert read_file(name, SAME_ROWS[name]).good == EXPECTED


def test_a_guessed_encoding_is_announced_and_can_be_overruled(read_file):
    assert "Où" in read_file("faq.csv", table().encode("cp1252")).notices[0].what
    assert read_file("faq.csv", table().encode("mac_roman"), encoding="mac_roman").good == EXPECTED
    pair = ("日本の首都はどこですか。教えてください。", "日本の首都は東京です。とても大きな都市です。")
    assert read_file("faq.csv", ("question,answer\n" + "{},{}\n".format(*pair) * 9).encode("cp932")).good[0] == chat(
        *pair
    )


def test_bytes_that_are_no_text_cost_only_their_row(read_file):
    found = read_file("data.jsonl", LINES.encode() + b'{"text": "\xff"}\n' + LINES.encode())
    assert (found.contents, found.bad_places) == (EXPECTED * 2, [("wrong encoding", "line 4")])


def test_broken_lines_are_named_and_the_rest_is_usable(read_file):
    first, second, third = LINES.splitlines()
    found = read_file("data.jsonl", "\n".join(['{"question": "a', first, "", "{oops}", second, "7", third, first[:20]]))
    assert found.contents == EXPECTED
    assert found.bad_places == [
        ("broken JSON", "line 1"),
        ("broken JSON", "line 4"),
        ("not an object", "line 6"),
        ("cut off", "line 8"),
    ]


def test_an_array_is_read_on_after_a_broken_element(read_file):
    text = json.dumps(RECORDS, indent=2)
    found = read_file("data.json", text.replace('"4"', "four"))
    assert (found.contents, found.bad_places) == (EXPECTED[::2], [("broken JSON", "line 6")])
    assert "line 8" in found.bad[0].what
    for cut in (2, 12):
        assert [problem.kind for problem in read_file("data.json", text[:-cut]).bad] == ["cut off"]
    assert "nothing after it" in read_file("data.json", json.dumps(RECORDS).replace('"4"', "four")).bad[0].what


def test_bad_table_rows_are_named_by_their_first_line(read_file):
    found = read_file("faq.csv", table() + 'a,b,c\nonly a question\nquestion,answer\nx,y\n"open,z\nlost,too\n')
    assert found.contents == [*EXPECTED, chat("x", "y")]
    assert found.bad_places == [
        ("too many cells", "line 6"),
        ("empty response", "line 7"),
        ("broken quotes", "line 10"),
    ]
    assert "line 11" in found.bad[-1].what
    assert [problem.kind for problem in found.notices] == ["repeated header"]


def test_tables_typed_by_hand(read_file):
    assert read_file("a.csv", 'question, answer\nHi, "1, 2"\nSum, 3\n').good == [chat("Hi", "1, 2"), chat("Sum", "3")]
    assert read_file("a.csv", "question,answer\na\0b,c\n").good == [chat("a\0b", "c")]
    assert read_file("a.tsv", 'question\tanswer\nWho?\t"Me," he said.\n').good == [chat("Who?", '"Me," he said.')]
    assert read_file("a.csv", "text\nOne, two\n").good == [{"text": "One, two"}]
    assert read_file("a.csv", "question,answer,answer\na,b,c\n").bad[0].kind == "ambiguous columns"


def test_a_workbook_with_several_sheets(read_file):
    header = ["question", "answer"]
    content = workbook(Notes=[["Read me"]], A=[header, ["Sum?", 0.1 + 0.2]], B=[header, ["Year?", 2024]])
    with pytest.raises(InputError, match="--subset with one of: A, B"):
        read_file("book.xlsx", content)
    assert read_file("book.xlsx", content, subset="A").good == [chat("Sum?", "0.3")]
    assert read_file("book.xlsx", content, subset="B").good == [chat("Year?", "2024")]


def test_arrow_adds_no_null_keys(read_file):
    def row(name, **arguments):
        tool = {"name": name, "parameters": {"properties": {key: {"type": "string"} for key in arguments}}}
        messages = [user("Go"), assistant("", tool_calls=[call(name, **arguments)])]
        return {"messages": messages, "tools": [{"type": "function", "function": tool}]}

    rows = [row("weather", city="Oslo"), row("price", symbol="X")]
    assert read_file("rows.parquet", parquet(rows)).good == read_file("rows.jsonl", jsonl(*rows)).good == rows
    pairs = [{"prompt": "a", "completion": "b"}, {"prompt": "c", "completion": None}]
    assert read_file("pairs.parquet", parquet(pairs)).bad_places == [("empty response", "record 2")]


def test_a_text_is_one_row_until_it_is_very_long(read_file, monkeypatch):
    text = "# Question, answer\n\n" + "".join(f"Paragraph {number}.\nIts second line.\n\n" for number in range(40))
    assert read_file("notes.md", text).good == [{"text": text}]
    monkeypatch.setattr(readers, "TEXT_PIECE", 200)
    pieces = [row["text"] for row in read_file("notes.md", text).good]
    assert "".join(pieces) == text
    assert all(len(piece) <= 200 and piece.endswith("\n\n") for piece in pieces)


@pytest.mark.parametrize(
    "text", ["Question, or no question, that is it.\n", "[1] A note.\n", "Q|A sessions\nare fun\n"]
)
def test_prose_is_not_taken_for_a_table_or_json(read_file, text):
    assert read_file("notes.txt", text).good == [{"text": text}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", "is empty"),
        ("a.txt", " \n", "is empty"),
        ("a.xlsx", "", "is empty"),
        ("a.json", "[]", "is empty"),
        ("a.csv", "question,answer\n", "is empty"),
        ("a.jsonl", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "no format"),
        ("a.rtf", "{\\rtf1", "no format"),
        ("a.xls", b"\xd0\xcf\x11\xe0", "Office"),
        ("a.jsonl.gz", "version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "LFS pointer.*git lfs pull"),
        ("a.jsonl.gz", gzip.compress(gzip.compress(LINES.encode())), "compressed twice"),
        ("a.yaml", "- text: x", "not a known format"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-12], "can't be read"),
        ("a.parquet", parquet(RECORDS)[:-20], "can't be read"),
        ("a.xlsx", SAME_ROWS["book.xlsx"][:-200], "can't be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_a_file_that_cannot_be_read_is_one_message(read_file, name, content, message):
    with pytest.raises(InputError, match=message) as raised:
        read_file(name, content)
    assert raised.value.where.endswith(name)


def test_rows_past_the_limits_are_refused_and_the_rest_is_read(read_file, monkeypatch):
    monkeypatch.setattr(records, "MAX_ROW", 300_000)
    deep = ['{"text": ' + "[" * depth + "]" * depth + "}\n" for depth in (101, 100_000)]
    found = read_file("a.jsonl", jsonl({"text": "x" * 700_000}) + "".join(deep) + f'{{"a": {"9" * 9000}}}\n' + LINES)
    assert found.contents == EXPECTED
    assert [problem.kind for problem in found.bad] == [
        "row too large",
        "nested too deeply",
        "nested too deeply",
        "broken JSON",
    ]
    found = read_file("a.json", json.dumps([{"text": "x" * 700_000}, *RECORDS], indent=1))
    assert (found.contents, found.bad_places) == (EXPECTED, [("row too large", "line 2")])


def test_decompression_bombs_are_refused(read_file, monkeypatch):
    monkeypatch.setattr(unpacking, "ANY_RATIO_UP_TO", 2**20)
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as book:
        book.writestr("xl/sharedStrings.xml", " " * 2**22)
    for name, content in {"a.jsonl.gz": gzip.compress(b" " * 2**23), "a.xlsx": archive.getvalue()}.items():
        with pytest.raises(InputError, match="unpacks to more than"):
            read_file(name, content)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_the_first_rows_come_before_the_file_is_read(tmp_path, name):
    text = {"a.jsonl": LINES * 30_000, "a.json": json.dumps(RECORDS * 30_000), "a.csv": table() + "q,a\n" * 10**6}
    reports = []
    rows = sources.read_rows(str(write(tmp_path, name, text[name])), SourceConfig(), on_progress=reports.append)
    assert next(rows).content == EXPECTED[0]
    assert 0 < reports[-1].done < reports[-1].total / 4


def test_half_an_emoji_and_nan_do_not_reach_the_tokenizer(tmp_path):
    path = write(tmp_path, "a.jsonl", '{"instruction": "cut \\ud83d", "input": NaN, "output": "\\ud83d\\ude00"}\n')
    assert Read(path).good == [chat("cut \ufffd", "😀")]


@pytest.mark.parametrize("times", [1, 9])
@pytest.mark.parametrize(
    ("encoding", "answer"),
    [
        *(("cp1252", answer) for answer in ("Près", "£5", "It’s “fine” – €5…", "Übermäßig groß", "20°C", "Não é ação")),
        ("cp1251", "Вокзал находится рядом с парком"),  # noqa: RUF001
        ("gb18030", "中国的首都是北京。北京是一个很大的城市。"),
        ("cp949", "한국의 수도는 서울입니다. 아주 큰 도시입니다."),
        ("utf-16-le", "Près"),
    ],
)
def test_short_files_in_older_encodings(read_file, encoding, answer, times):
    content = ("question,answer\n" + f"What?,{answer}\n" * times).encode(encoding)
    assert read_file("a.csv", content).good == [chat("What?", answer)] * times


@pytest.mark.parametrize(
    ("encoding", "answer"),
    [
        *(("cp1251", answer) for answer in ("Вокзал находится рядом с парком", "Дякую, що звернулися до нас")),  # noqa: RUF001
        *(("cp1252", answer) for answer in ("Près", "£5", "Où est la gare ? À côté de l'hôtel, déjà fermé.")),
        ("cp1253", "Ο σταθμός είναι κοντά στο πάρκο"),  # noqa: RUF001
        ("gb18030", "中国的首都是北京。北京是一个很大的城市。"),
    ],
)
def test_older_encodings_in_a_file_that_is_mostly_ascii(read_file, encoding, answer):
    pairs = [(f"Where does the visitor find stop {n}", answer if n % 7 == 3 else "Next to the park") for n in range(80)]
    content = "question\tanswer\n" + "".join(f"{question}\t{reply}\n" for question, reply in pairs)
    assert read_file("a.tsv", content.encode(encoding)).good == [chat(*pair) for pair in pairs]


def test_a_bomb_is_counted_through_every_layer(read_file, monkeypatch):
    monkeypatch.setattr(json_text, "read_json", lambda *_: pytest.fail("the bomb was parsed"))
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as packed:  # each layer alone stays under the ratio
        packed.writestr("a.jsonl.gz", gzip.compress(b"\n" * 2**26, compresslevel=1))
    value = pyarrow.DictionaryArray.from_arrays([0] * 6000, ["x" * 2**20])  # 6 GiB in all
    bombs = {"a.zip": archive.getvalue(), "a.jsonl.zst": unpacking.zstd.compress(b"\n" * 2**26)}
    for name, column in {"flat": value, "nested": pyarrow.ListArray.from_arrays([0, 6000], value)}.items():
        content = io.BytesIO()
        pyarrow.parquet.write_table(pyarrow.table({"text": column}), content, compression="zstd", store_schema=False)
        bombs[f"{name}.parquet"] = content.getvalue()
    for name, content in bombs.items():
        with pytest.raises(InputError, match="unpacks to more than the limit"):
            read_file(name, content)


def test_a_class_that_is_stored_as_a_number_gets_its_name(read_file):
    about = {"info": {"features": {"label": {"_type": "ClassLabel", "names": ["billing", "delivery"]}}}}
    content, rows = io.BytesIO(), [{"text": "Late.", "label": 1}, {"text": "Hm.", "label": -1}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows, metadata={"huggingface": json.dumps(about)}), content)
    found = read_file("a.parquet", content.getvalue())
    assert (found.contents, found.bad_places) == ([chat("Late.", "delivery")], [("empty response", "record 2")])


@pytest.mark.parametrize(
    ("name", "header"),
    [("wrapped.xlsx", ["Customer question", "Agent reply"]), ("titled.xlsx", ["No", "Frage", "Antwort"])],
)
def test_unknown_headers_are_found_and_can_be_picked(name, header):
    path = str(Path(__file__).parent / "cases" / "data" / name)
    assert sources.column_names(path, SourceConfig()) == header
    found = Read(path, columns=(f"prompt={header[-2]}", f"response={header[-1]}"))
    assert (len(found.good), found.good[0]) == (12, chat("Wie geht Sache 7919?", "So geht es: 104729"))


@pytest.mark.parametrize(
    "start", ["Export,2026-03-01\n\nFrage,Antwort\n", "Frage,Antwort\n\n", "Alle Fragen\nFrage,Antwort\n"]
)
def test_a_title_as_wide_as_the_table_is_not_its_header(tmp_path, start):
    path = write(tmp_path, "a.csv", start + "Wo?,Hier\nWann?,Heute\n")
    assert sources.column_names(str(path), SourceConfig()) == ["Frage", "Antwort"]
