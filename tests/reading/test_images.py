import base64
import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from tests.reading.helpers import Read, assistant, chat, jsonl, user, write
from tests.reading.test_files import parquet
from tests.tiny import image_bytes
from workbench.config.data import DataConfig
from workbench.data import images
from workbench.data.quality import cleaning, secrets
from workbench.data.quality.duplicates import Finder
from workbench.data.schemas.messages import conversation
from workbench.data.sources import library
from workbench.errors import InputError

A, B = image_bytes(1), image_bytes(2)
URL, BARE = images.data_url(A), base64.b64encode(A).decode()
ASK, REPLY = {"type": "text", "text": "What?"}, assistant("A cat")


def seen(content):
    """A row's messages, each as its texts and its images' bytes."""
    parts = (item["content"] for key in ("messages", "prompt") for item in content.get(key, ()))
    return [
        content
        if isinstance(content, str)
        else [part.get("text") or Path(part["image"]).read_bytes() for part in content]
        for content in parts
    ]


def zipped(files):
    with zipfile.ZipFile(saved := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return saved.getvalue()


def asking(part):
    return {"messages": [user([part, ASK]), REPLY]}


@pytest.fixture(autouse=True)
def beside(tmp_path):
    write(tmp_path, "a.png", A)
    write(tmp_path, "in/b.png", B)


SPELLINGS = {
    "canonical": asking({"type": "image"}) | {"images": ["a.png"]},
    "path in the part": asking({"type": "image", "image": "a.png"}),
    "part without a type": asking({"image": "file://a.png"}),
    "OpenAI": asking({"type": "image_url", "image_url": {"url": URL, "detail": "low"}}),
    "OpenAI's responses": asking({"type": "input_image", "image_url": URL}),
    "Anthropic": asking({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BARE}}),
    "ShareGPT": {
        "conversations": [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "A cat"}],
        "images": ["a.png"],
    },
    "no placeholder": {"question": "What?", "answer": "A cat", " Image": "a.png"},
    "bare base64": {"instruction": "What?", "output": "A cat", "image": BARE},
    "a list in a cell": {"question": "What?", "answer": "A cat", "file_names": "['a.png']"},
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_row_and_so_does_its_canonical_form(read, name):
    (content,) = read(SPELLINGS[name]).good
    assert seen(content) == [[A, "What?"], "A cat"]
    assert read(images.written(content)).good == [content]


def test_several_images_keep_their_places_among_rows_of_text(read):
    messages = [user("This <image> or <image>"), REPLY, user("<image>"), REPLY]
    rows = read({"messages": messages, "images": ["a.png", "in\\b.png", "a.png"]}, chat("Hi", "Ho") | {"images": []})
    assert list(map(seen, rows.good)) == [[["This ", A, " or ", B], "A cat", [A], "A cat"], ["Hi", "Ho"]]


def test_pairs_and_prompts_have_images_too(read):
    pair, prompt = read(
        {"prompt": "What?", "chosen": "A cat", "rejected": "A dog", "image": "a.png"},
        {"prompt": [user([{"type": "image"}, ASK])], "answer": "cat", "images": ["a.png"]},
    ).good
    assert seen(pair) == seen(prompt) == [[A, "What?"]] and prompt["answer"] == "cat"


def test_columns_that_only_sound_like_images_stay_as_they_are(read):
    rows = read(
        {"question": "Is <svg> old?", "answer": "No", "image": "ubuntu:24.04"}, {"text": "x", "file_name": "a.py"}
    )
    assert rows.good == [chat("Is <svg> old?", "No"), {"text": "x"}]
    assert read(SPELLINGS["no placeholder"], columns=["images="]).good == [chat("What?", "A cat")]
    assert seen(read({"q": "What?", "a": "A cat", "Foto": "a.png"}, columns=["image=Foto"]).good[0])[0] == [A, "What?"]


@pytest.mark.parametrize("table", ["metadata.csv", "metadata.jsonl"])
def test_a_folder_and_a_zip_of_captioned_images(tmp_path, table):
    text = "file_name,text\nin/b.png,A cat\n" if "csv" in table else jsonl({"file_name": "in/b.png", "text": "A cat"})
    files = {f"set/{part}/{name}": own for part in ("train", "test") for name, own in ((table, text), ("in/b.png", B))}
    for name, content in files.items():
        write(tmp_path, name, content)
    archive = write(tmp_path, "set.zip", zipped(files | {"__MACOSX/set/._metadata.csv": b"\0\5"}))
    for source in (tmp_path / "set", archive, library.add_files("uploaded", [archive]).name):
        for part in ("train", "test"):
            rows = Read(source, part)
            assert list(map(seen, rows.good)) == [[[B], "A cat"]] and rows.notices == []


def test_images_that_no_row_names_are_reported(tmp_path):
    write(tmp_path, "a.txt", "A cat")
    assert [problem.kind for problem in Read(tmp_path).notices] == ["images not used"]


def test_a_parquet_column_of_images(read_file):
    rows = [{"image": {"bytes": item, "path": "x.png"}, "question": "What?", "answer": "A cat"} for item in (A, B)]
    found = read_file("set.parquet", parquet([*rows, rows[0] | {"image": None}])).good
    assert [seen(content)[0] for content in found] == [[A, "What?"], [B, "What?"], "What?"]


@pytest.mark.parametrize(
    ("record", "kind"),
    [
        (asking({"type": "image", "image": "gone.png"}), "missing image"),
        (asking({"type": "image", "image": "a\0.png"}), "missing image"),
        (asking({"type": "image"}), "images don't match"),
        (chat("<image><image>", "A cat") | {"images": ["a.png"]}, "images don't match"),
        (chat("<image>", "A cat") | {"images": ["a.png", "a.png"]}, "images don't match"),
        (chat("<image>", "A cat") | {"images": []}, "images don't match"),
        (chat("<image>", "A cat") | {"images": [7]}, "bad image"),
        (asking({"type": "image", "image": "data:image/png;base64,A"}), "bad image"),
        ({"messages": [user("Draw"), assistant([{"type": "image", "image": "a.png"}])]}, "bad message"),
    ],
)
def test_a_row_with_a_bad_image_is_named(read, record, kind):
    rows = read(chat("Hi", "Ho"), record)
    assert rows.bad_places == [(kind, "line 2")] and len(rows.rows) == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("set.zip", zipped({"a.png": A}), "no rows about them"), ("set.zip", b"PK\3\4", "can't be read")],
    ids=["no table", "broken"],
)
def test_an_archive_that_cannot_be_used(read_file, name, content, message):
    with pytest.raises(InputError, match=message):
        read_file(name, content)


def test_an_upload_names_no_image_outside_its_own_folder(tmp_path, monkeypatch):
    outside = [str(tmp_path / "a.png"), "../" * 20 + str(tmp_path / "a.png"), "../other/a.png"]
    text = jsonl(*(asking({"type": "image", "image": path}) for path in [*outside, "a.png"]))
    data, archive = (
        write(tmp_path, "in/rows.jsonl", text),
        write(tmp_path, "in/rows.zip", zipped({"r.jsonl": text, "a.png": A})),
    )
    library.add_files("other", [tmp_path / "a.png"])
    assert len(Read(data).rows) == 2, "the owner's own files may"
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(write(tmp_path, "in/a.png", A).parent))
    for source in (library.add_files("mine", [data, tmp_path / "a.png"]).name, archive, data):
        rows = Read(source)
        assert [problem.kind for problem in rows.bad] == ["image outside the folder"] * 3 and len(rows.rows) == 1


def test_messages_from_a_client_keep_only_images_that_they_hold(tmp_path):
    parts = [{"type": "image_url", "image_url": {"url": item}} for item in (URL, str(tmp_path / "a.png"))]
    assert [part.get("image") for part in conversation([user(parts)])[0]["content"]] == [URL, None]


def test_addresses_are_fetched_only_on_request_and_once(read):
    asked = []

    class Images(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200 if self.path == "/a.png" else 404)
            self.end_headers()
            self.wfile.write(A)

    with HTTPServer(("127.0.0.1", 0), Images) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        addresses = (f"http://127.0.0.1:{server.server_port}/{name}.png" for name in ("a", "a", "gone"))
        records = [asking({"type": "image_url", "image_url": {"url": item}}) for item in addresses]
        assert [problem.kind for problem in read(*records).bad] == ["image not fetched"] * 3 and asked == []
        rows = read(*records, fetch_images=True)
        server.shutdown()
    assert [seen(content)[0] for content in rows.contents] == [[A, "What?"]] * 2
    assert "404" in rows.bad[0].what and asked == ["/a.png", "/gone.png"]


def test_a_kept_set_has_its_own_copies(tmp_path):
    source = write(tmp_path, "rows.jsonl", jsonl(SPELLINGS["canonical"]))
    cleaning.keep(DataConfig(data=[str(source)]), "kept")
    library.append_row("kept", asking({"type": "image", "image": B}))
    (tmp_path / "a.png").unlink()
    assert sorted(seen(content)[0][0] for content in Read("kept").good) == sorted([A, B])


def test_rows_are_duplicates_only_with_the_same_image(read, tmp_path):
    write(tmp_path, "copy.png", A)
    finder, rows = Finder(), read(*(asking({"image": name}) for name in ("a.png", "in/b.png", "copy.png"))).good
    assert [found and (found.of, found.exact) for found in map(finder.add, rows)] == [None, None, (0, True)]


def test_redaction_leaves_an_images_path_alone():
    row = {"messages": [user([{"type": "image", "image": "/home/ada/a.png"}, {"type": "text", "text": "/home/ada/x"}])]}
    image, text = secrets.redact(row)["messages"][0]["content"]
    assert (image["image"], text["text"]) == ("/home/ada/a.png", "/home/user/x")
