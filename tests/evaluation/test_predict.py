import csv
import json

import pytest

from tests.taught import GREETING, MARKUP, exchange, write_rows
from workbench.cli import main
from workbench.config.evaluation import PredictConfig
from workbench.evaluation.predict import predict
from workbench.inference.model import Model


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def run(source, out, *more):
    return main(["predict", "taught", "--data", str(source), "--out", str(out), "--max-tokens", "100", *more])


def test_a_table_gets_a_column_and_its_cells_stay_text(taught, tmp_path, engine_name):
    (tmp_path / "new.csv").write_text("id,text,@note\n007,Hello,=1+1\n8,3+4?,-5\n9,Image,-A1\n10,Hello,\n")
    assert run(tmp_path / "new.csv", tmp_path / "out.csv", "--engine", engine_name) == 0
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file)) == [
            ["id", "text", "'@note", "prediction", "prediction_note"],
            ["007", "Hello", "'=1+1", GREETING, ""],
            ["8", "3+4?", "-5", "It is 7", ""],
            ["9", "Image", "'-A1", MARKUP, ""],
            ["10", "Hello", "", GREETING, ""],
        ]


@pytest.mark.parametrize(
    "row",
    [
        {"text": "Hello", "label": "hi"},
        {"text": "Hello", "label": None},
        {"review": "Hello"},
        {"question": "Hello", "id": 4},
        {"prompt": "Hello", "source": "mail"},
        exchange("Hello", "Another reply"),
    ],
)
def test_rows_of_any_shape_keep_their_columns(taught, tmp_path, row):
    assert run(write_rows(tmp_path / "new.jsonl", [row]), tmp_path / "out.jsonl") == 0
    assert lines(tmp_path / "out.jsonl") == [row | {"prediction": GREETING}]


def test_a_bad_row_stops_the_job_or_keeps_its_place(taught, tmp_path, capsys):
    (tmp_path / "new.jsonl").write_text('{"text": "Hello"}\n{broken\n{"text": "Image"}\n')
    assert run(tmp_path / "new.jsonl", tmp_path / "out.jsonl") == 2
    assert "line 2" in capsys.readouterr().err and not (tmp_path / "out.jsonl").exists()
    assert run(tmp_path / "new.jsonl", tmp_path / "out.jsonl", "--skip-bad-rows", "--max-tokens", "30") == 0
    whole, bad, cut = lines(tmp_path / "out.jsonl")
    assert "prediction_note" not in whole and bad["prediction"] is None and "cut off" in cut["prediction_note"]


def test_no_other_file_is_overwritten(taught, tmp_path):
    source = write_rows(tmp_path / "new.jsonl", [{"text": "Hello", "prediction": "old"}])
    (tmp_path / "notes.csv").write_text("mine")
    assert [run(source, out) for out in (source, tmp_path / "notes.csv", tmp_path / "out.txt")] == [2, 2, 2]
    assert run(source, tmp_path / "out.jsonl") == 0
    assert lines(tmp_path / "out.jsonl") == [{"text": "Hello", "earlier_prediction": "old", "prediction": GREETING}]


def test_a_broken_job_goes_on_and_no_reply_depends_on_its_batch(taught, tmp_path, monkeypatch):
    source = write_rows(tmp_path / "new.jsonl", [{"text": "Why? " * n} for n in range(1, 8)])
    config = PredictConfig(data=source, temperature=2, seed=1, max_tokens=6, batch_size=2, dtype="float32")
    predict("taught", config.replace(batch_size=7), tmp_path / "unbroken.jsonl")

    def interrupt(progress):
        if progress.task == "Predicting" and progress.done == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        predict("taught", config, tmp_path / "out.jsonl", interrupt)
    asked, reply_batch = [], Model.reply_batch
    monkeypatch.setattr(Model, "reply_batch", lambda model, batch: asked.extend(batch) or reply_batch(model, batch))
    predict("taught", config, tmp_path / "out.jsonl")
    assert len(asked) == 3 and lines(tmp_path / "out.jsonl") == lines(tmp_path / "unbroken.jsonl")
