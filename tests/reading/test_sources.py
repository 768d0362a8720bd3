import os

import pytest

from tests.reading.helpers import Read, chat, jsonl, write
from workbench.config.source import SourceConfig
from workbench.data import sources
from workbench.data.rows import Row
from workbench.data.sources import library
from workbench.errors import InputError

OPTIONS = SourceConfig()


def texts(found):
    return [content["text"] for content in found.good]


def test_a_folder_with_splits(tmp_path):
    for name in ("train", "valid", "test"):
        write(tmp_path, f"{name}.jsonl", jsonl({"text": name}))
    write(tmp_path, "README.md", "About the data")
    write(tmp_path, ".DS_Store", b"\0")
    assert sources.parts(str(tmp_path), OPTIONS) == ["train", "validation", "test"]
    assert [texts(Read(tmp_path, part)) for part in ("train", "validation", "test")] == [["train"], ["valid"], ["test"]]
    assert "README.md" in Read(tmp_path).notices[0].what
    assert texts(Read(tmp_path, split="valid")) == ["valid"]
    assert sources.parts(str(tmp_path), SourceConfig(split="valid")) == ["train", "test"]
    with pytest.raises(InputError, match="no split 'extra'"):
        Read(tmp_path, split="extra")


def test_a_folder_without_splits_is_read_whole_and_a_broken_file_is_one_problem(tmp_path):
    for name, content in {
        "a/test-plan.md": "plan",
        "b.csv": "text\nrow\n",
        "c.parquet": b"PAR1\x15",
        "d.txt": "end",
    }.items():
        write(tmp_path, name, content)
    found = Read(tmp_path)
    assert [content["text"] for content in found.contents] == ["plan", "row", "end"]
    assert [(problem.kind, problem.where) for problem in found.bad] == [("unreadable file", f"{tmp_path}/c.parquet")]


def test_folders_saved_by_datasets(tmp_path):
    import datasets

    splits = {name: datasets.Dataset.from_list([chat(name, "Hello")]) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "both")
    assert Read(tmp_path / "both").good == [chat("train", "Hello")]
    assert Read(tmp_path / "both", "test").good == Read(tmp_path / "both/test").good == [chat("test", "Hello")]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "no source"),
        ("data/gone.jsonl", "no such file"),
        ("pirate-cat", "Did you mean pirate-chat"),
        ("x" * 9000, "no such"),
    ],
    ids=["blank", "path", "name", "pasted"],
)
def test_a_source_that_is_not_there(source, message):
    with pytest.raises(InputError, match=message):
        Read(source)


def test_an_empty_folder_and_a_pipe_are_refused(tmp_path):
    with pytest.raises(InputError, match="holds no data file"):
        Read(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="pipe"):
        Read(tmp_path / "pipe")


@pytest.mark.parametrize(
    "options", [{"encoding": "rot13"}, {"log_since": "1/2/26"}, {"log_since": "2026-02-01", "log_until": "2026-01-01"}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(InputError, match="--" + next(iter(options)).replace("_", "-")):
        SourceConfig(**options)


def test_the_fingerprint_follows_the_file_and_the_options(tmp_path):
    source = str(write(tmp_path, "a.csv", "Frage,Antwort\na,b\n"))
    first = sources.fingerprint(source, OPTIONS)
    assert (
        sources.fingerprint(source, OPTIONS)
        == first
        != sources.fingerprint(source, SourceConfig(columns=("text=Frage",)))
    )
    assert sources.column_names(source, OPTIONS) == ["Frage", "Antwort"]
    write(tmp_path, "a.csv", "Frage,Antwort\na,bc\n")
    assert sources.fingerprint(source, OPTIONS) != first


def test_every_sample_reads_cleanly():
    samples = [dataset.name for dataset in library.all_sets()]
    assert "pirate-chat" in samples
    expected = {"workspace-tasks": ["columns for rewards"], "pi-logs": ["no capture of pi"] * 72}
    for name in samples:
        assert Read(name).good and [notice.kind for notice in Read(name).notices] == expected.get(name, [])


def test_imported_sets_outlive_their_files_and_are_never_overwritten(tmp_path):
    files = [write(tmp_path, f"{folder}/data.jsonl", jsonl({"text": folder})) for folder in "ab"]
    library.add_files("my data", files)
    files[0].unlink()
    with pytest.raises(InputError, match="exists"):
        library.add_text("my data", "other")
    with pytest.raises(InputError, match="can't be copied"):
        library.add_files("my data", files, replace=True)
    assert sorted(texts(Read("my data"))) == ["a", "b"]
    assert [dataset.name for dataset in library.all_sets() if not dataset.sample] == ["my data"]
    library.remove("my data")
    assert library.find("my data") is None


@pytest.mark.parametrize("text", ['{"question": "Hi", "answer": "Hello"}', "Question\tAnswer\nHi\tHello"])
def test_pasted_text(text):
    assert Read(library.add_text(library.free_name("pasted"), text).name).good == [chat("Hi", "Hello")]
    assert library.free_name("pasted") == "pasted-2"


def test_stored_rows_keep_their_parts_and_groups_and_can_grow():
    library.add_rows(
        "kept", {"train": [Row(chat("a", "b"), "", "log-1")], "validation": [Row({"text": "c"}, "")]}, "a test"
    )
    library.append_row("kept", chat("d", "e"))
    assert [(row.content, row.group) for row in Read("kept").rows] == [
        (chat("d", "e"), None),
        (chat("a", "b"), "log-1"),
    ]
    assert texts(Read("kept", "validation")) == ["c"]
    for text in "fg":
        library.append_row("new", {"text": text})
    assert texts(Read("new")) == ["f", "g"]


@pytest.mark.parametrize("name", ["", "..", "../runs", "a/b", ".hidden", "x" * 81, "a\n", "pirate-chat"])
def test_a_sets_name_cannot_leave_the_library_or_shadow_a_sample(name, workbench_home):
    for change in (lambda: library.append_row(name, {"text": "a"}), lambda: library.remove(name)):
        with pytest.raises(InputError):
            change()
    assert list(workbench_home.iterdir()) == []
    assert library.add_text(library.free_name(name), "a").path.parent == workbench_home / "datasets"


PUBLIC = {  # rows, and where it is stated, tool calls and results
    "gsm8k_train.jsonl": (1500,), "gsm8k_test.jsonl": (300,), "openai_tools_stock.jsonl": (86,),
    "openai_tools_retail.jsonl": (55, 223, 168), "preference_openai.jsonl": (284,), "glaive_toolcall_en.json": (300,),
    "reasoning_tool_parts.jsonl": (50,), "alpaca_self_instruct.json": (427,), "prompt_completion.jsonl": (200,),
    "sharegpt_dummy.json": (500,), "qa_covid_faq.csv": (213,), "wikisql": (1000,), "text_shakespeare.txt": (1,),
    "traces/claude_code.jsonl": (1, 17, 17), "traces/codex.jsonl": (1, 18, 18), "traces/pi.jsonl": (1, 391, 373),
    "traces/pi_tree.jsonl": (1, 2, 2), "traces/openhands.json": (1, 4, 4), "traces/swe_agent.traj": (1, 11, 11),
    "traces": (6,),
}  # fmt: skip


@pytest.mark.parametrize("name", PUBLIC)
def test_public_data_imports_without_options(shared_data, name, read):
    contents = Read(shared_data / name).good
    messages = [message for content in contents for message in content.get("messages", ())]
    calls = sum(len(message.get("tool_calls", ())) for message in messages)
    counts = (len(contents), calls, sum(message["role"] == "tool" for message in messages))
    assert counts[: len(PUBLIC[name])] == PUBLIC[name]
    assert read(*contents).good == contents


@pytest.mark.parametrize(("about", "fault"), [('{"format_version": 99}', "Upgrade"), ("{", "not valid JSON")])
def test_an_unreadable_set_hides_no_other_and_can_be_removed(about, fault):
    library.add_text("good", "a")
    (library.add_text("bad", "b").path / ".set.json").write_text(about)
    origins = {dataset.name: dataset.origin for dataset in library.all_sets()}
    assert origins["good"] == "pasted text" and fault in origins["bad"]
    with pytest.raises(InputError, match=fault):
        library.find("bad")
    library.remove("bad")
    assert library.find("bad") is None
