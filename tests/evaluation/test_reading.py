"""Evaluation and prediction read a file as training does."""

from pathlib import Path

import pytest
from tokenizers import Tokenizer

from tests.taught import exchange, write_rows
from tests.tiny import make_model
from workbench.cli import main
from workbench.engines import load_for_inference


def run(command, model, data):
    more = ["--against", model] if command == "eval" else ["--out", data.with_name("out.jsonl")]
    return main([command, str(model), "--data", str(data), "--max-tokens", "2", *map(str, more)])


@pytest.mark.parametrize("command", ["eval", "predict"])
def test_a_rows_template_variables_reach_its_prompt(tmp_path, monkeypatch, command):
    model = Path(make_model(tmp_path / "model"))
    template = model / "chat_template.jinja"
    template.write_text("Mood: {{ mood | default('none') }}\n" + template.read_text())
    rows = [exchange("A", "a") | {"chat_template_kwargs": {"mood": "glad"}}, exchange("B", "b")]
    prompts, tokenizer = set(), Tokenizer.from_file(str(model / "tokenizer.json"))

    def load(*arguments):
        engine = load_for_inference(*arguments)
        sample = engine.sample

        def noting(sequences, *more):
            prompts.update(map(tokenizer.decode, (list(sequence.tokens) for sequence in sequences)))
            return sample(sequences, *more)

        engine.sample = noting
        return engine

    monkeypatch.setattr("workbench.inference.model.load_for_inference", load)
    assert run(command, model, write_rows(tmp_path / "a.jsonl", rows)) == 0
    assert {(text[:10], "user\nA" in text) for text in prompts} == {
        ("Mood: glad", True),
        ("Mood: none", False),
    }


@pytest.mark.parametrize("command", ["eval", "predict"])
def test_a_guessed_encoding_is_shown_with_its_flag(tiny_model, tmp_path, caplog, capsys, command):
    (tmp_path / "a.csv").write_bytes("question,answer\nOù?,Près\n".encode("cp1252"))
    assert run(command, tiny_model, tmp_path / "a.csv") == 0
    shown = caplog.text + capsys.readouterr().err
    assert "read as cp1252, as in 'Où'. If that looks wrong, give --encoding." in " ".join(shown.split())
