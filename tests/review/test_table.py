import json

import pytest

from tests.taught import GREETING, ROWS, exchange, write_rows
from tests.tiny import image_bytes
from workbench.cli import main
from workbench.data.sources import library

TICKETS = [("It crashes.", "bug"), ("Add a DARK theme", "feature"), ("It hangs", "feature"), ("It crashes.", "bug")]


@pytest.fixture
def review(tmp_path, capsys):
    library.add_files("mine", [write_rows(tmp_path / "train.jsonl", [exchange(*ticket) for ticket in TICKETS])])

    def review(*words, name="mine", status=0):
        capsys.readouterr()
        assert main(["data", "review", name, "--json", *map(str, words)]) == status
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out)

    return review


def numbers(listed):
    return [row["number"] for row in listed["rows"]]


def texts(listed):
    return [(row["prompt"], row["reply"]) for row in listed["rows"]]


def test_filters(review, tmp_path):
    assert numbers(review("--search", "dark THEME")) == [1] and numbers(review("--search", "%")) == []
    assert numbers(review("--label", "feature", "--longest", 20)) == [2]
    assert numbers(review("--finding", "duplicate")) == [3]
    assert numbers(review("--sort", "length", "--shortest", 16)) == [1, 2]
    library.add_files("tools", [write_rows(tmp_path / "t.jsonl", [*ROWS, exchange("Mail me@corp.io", "No")])])
    assert numbers(review("--tool", "weather", name="tools")) == [0]
    assert numbers(review("--finding", "secret", name="tools")) == [5]


def test_changes_can_be_undone_and_make_a_new_version(review):
    before = (library.find("mine").path / "train.jsonl").read_bytes()
    review("--edit", 2, "--reply", "bug")
    assert review("--label", "bug", "--drop-listed")["dropped"] == 3
    assert numbers(review()) == [1] and numbers(review("--finding", "dropped")) == [0, 2, 3]
    assert review("--undo") == {"edited": 1, "dropped": 0, "bad row": 0}
    review("--drop", 3)
    library.append_row("mine", exchange("New", "bug"))  # which comes first, so every row gets another number
    assert review("--save") == {"name": "mine-v2"}
    assert texts(review(name="mine-v2")) == [("New", "bug"), *TICKETS[:2], ("It hangs", "bug")]
    assert texts(review())[1:] == TICKETS and (library.find("mine").path / "train.jsonl").read_bytes() == before
    review("--drop", 0, name="mine-v2")
    assert review("--save", name="mine-v2") == {"name": "mine-v3"}


def test_bad_edits_change_nothing(review, tmp_path):
    (tmp_path / "other.png").write_bytes(image_bytes(1))
    for text, message in [
        ("{", "not valid JSON"),
        ('{"messages": [{"role": "nobody", "content": "x"}]}', "nobody"),
        (json.dumps({"question": "a", "answer": "b", "image": str(tmp_path / "other.png")}), "has no image"),
    ]:
        (tmp_path / "row.json").write_text(text)
        assert message in review("--edit", 0, "--from", tmp_path / "row.json", status=2)
    assert "would be empty" in review("--edit", 0, "--reply", " ", status=2)
    assert "has no row 9" in review("--drop", 0, 9, status=2)
    assert "no change" in review("--undo", status=2) and "no change" in review("--save", status=2)
    assert "not a kept dataset" in review(name="nothing", status=2)


def test_parts_images_and_bad_rows(review, tmp_path):
    review("--edit", 0, "--reply", "Pink Pigs", name="team-badges")
    saved = library.find(review("--save", name="team-badges")["name"]).path
    first = json.loads((saved / "train.jsonl").read_text().splitlines()[0])
    assert first["messages"][-1]["content"] == "Pink Pigs" and (saved / first["images"][0]).is_file()
    assert (saved / "test.jsonl").is_file()

    (tmp_path / "broken.jsonl").write_text('{"text": "a"}\n{broken\n{"text": "b"}\n')
    library.add_files("broken", [tmp_path / "broken.jsonl"])
    assert review("--edit", 0, "--prompt", "c", name="broken")["bad row"] == 1
    assert texts(review(name=review("--save", name="broken")["name"])) == [("c", ""), ("b", "")]


def test_the_models_loss_brings_a_wrong_row_to_the_top(review, taught, tmp_path, engine_name):
    pair = {"prompt": "Hello", "chosen": GREETING, "rejected": "Go"}
    library.add_files("lessons", [write_rows(tmp_path / "l.jsonl", [*ROWS, exchange("3+4?", "Hello"), pair])])
    listed = review("--loss", "taught", "--engine", engine_name, name="lessons")
    losses = {row["number"]: row["loss"] for row in listed["rows"]}
    assert numbers(listed)[0] == 5 and losses[6] == pytest.approx(losses[1], abs=0.02)
    review("--edit", 5, "--reply", "It is 7", name="lessons")
    kept = review("--sort", "loss", name=review("--save", name="lessons")["name"])["rows"]
    assert [row["number"] for row in kept if row["loss"] is None] == [5]


def test_a_judge_rates_the_listed_rows(review, stand_in):
    stand_in.reply = lambda prompt: {"reason": "So.", "score": 1 if "hangs" in prompt else 5}
    assert numbers(review("--judge", stand_in.address, "--label", "feature")) == [2, 1]
    assert len(stand_in.requests) == 2 and numbers(review("--most-score", 2)) == [2]
