import json
import re

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix, f1_score

from tests.taught import GREETING, exchange, write_rows
from workbench import TrainConfig, Trainer
from workbench.api import train
from workbench.cli import main
from workbench.data.quality.balance import Balance
from workbench.data.quality.labels import find_labels
from workbench.evaluation import report, stored
from workbench.evaluation.evaluate import evaluate
from workbench.evaluation.labels import Confusion

LABELS = ["bug", "feature", "question"]


def test_macro_f1_and_the_matrix_are_scikit_learns():
    random = np.random.default_rng(0)
    right, given = random.choice(LABELS, 60), random.choice([*LABELS[:2], "I can't say"], 60)
    confusion = Confusion.of([*LABELS, "unused"], right, [f" {reply.title()}." for reply in given])
    assert confusion.macro_f1 == pytest.approx(f1_score(right, given, labels=LABELS, average="macro"))
    expected = confusion_matrix(right, given, labels=[*LABELS, "unused", "I can't say"])[:-1]
    np.testing.assert_array_equal(confusion.counts, expected)


def test_which_answers_are_labels():
    assert find_labels(["Bug", "feature", "bug.", "feature", "bug"]) == ["Bug", "feature"]
    assert find_labels(["a", "b", "c"]) == find_labels(["a"] * 9) == find_labels(["a\nb", "c"] * 9) == []
    assert find_labels([f"answer {n}" for n in range(60)] * 5) == []  # questions in five wordings


def test_one_answer_to_everything_is_called_that_and_is_never_better(tiny_model, tmp_path, capsys):
    run = train(model=tiny_model, examples=[exchange(f"Text {n}", "bug") for n in range(8)], steps=25, lr=0.01)
    labels = ["bug"] * 12 + ["feature"] * 5 + ["question"] * 3
    (table := tmp_path / "test.csv").write_text(
        "text,label\n" + "".join(f"Text {n},{x}\n" for n, x in enumerate(labels))
    )
    capsys.readouterr()
    assert main(["eval", run.name, "--data", str(table), "--json", "--max-tokens", "8"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["tuned"]["accuracy"], result["majority_baseline"]) == (0.6, 0.6)
    assert result["tuned"]["macro_f1"] == pytest.approx(0.75 / 3)
    assert result["confusion"]["tuned"] == [[12, 0, 0, 0], [5, 0, 0, 0], [3, 0, 0, 0]]
    assert result["one_answer"]["tuned"] == "bug" and result["difference"]["accuracy"]["interval"][0] > 0
    assert any("one answer to everything" in warning for warning in result["warnings"])
    evaluation = stored.read(stored.stored(run)[0])
    assert "better" not in {row[5] for row in report.table(evaluation)[1]}
    assert re.search(r"feature +5 +0 +0 +0", report.plain(evaluation))


@pytest.fixture
def greetings(tmp_path):
    return write_rows(tmp_path / "test.jsonl", [exchange("Hello", f"{GREETING} {n}") for n in range(6)])


def fair_judge(prompt):
    first = re.search(r"<reply A>\n(.*)\n</reply A>", prompt, re.DOTALL)[1]
    return {"reason": "It greets.", "better": "A" if first == GREETING else "B"}


def test_a_judge_sees_both_orders(taught, greetings, stand_in):
    stand_in.reply = fair_judge
    evaluation = evaluate(taught, data=greetings, judge=stand_in.address, max_tokens=30)
    assert len(stand_in.requests) == 12
    rate = evaluation.metrics["win_rate"]
    assert (rate.base, rate.tuned, rate.interval) == (0, 1, (1, 1))
    assert evaluation.summary()["judge"]["votes"] == {"tuned": 6, "tie": 0, "base": 0}
    assert stored.read(stored.stored(taught)[0]) == stored.read(stored.stored(taught)[-1])
    shown = report.plain(stored.read(stored.stored(taught)[0]), 1)
    assert "Model-judged by stand-in" in shown and "It greets." in shown
    assert "model-judged" in report.markdown(evaluation)


def test_a_judge_that_chooses_by_position_gives_ties(taught, greetings, stand_in):
    stand_in.reply = lambda prompt: {"reason": "The first.", "better": "A"}
    evaluation = evaluate(taught, data=greetings, judge=stand_in.address, max_tokens=30)
    assert evaluation.votes()["tie"] == 6 and evaluation.metrics["win_rate"].tuned == 0.5
    assert any("by position" in warning for warning in evaluation.warnings)


def test_a_judge_that_fails_loses_no_measurement(taught, greetings, stand_in):
    stand_in.faults = [(401, "no")] * 12
    assert main(["eval", "taught", "--data", str(greetings), "--judge", stand_in.address, "--max-tokens", "30"]) == 2
    assert "loss" in stored.read(stored.stored(taught)[0]).metrics


def test_a_local_model_judges(taught, greetings):
    evaluation = evaluate(taught, data=greetings, judge="taught", max_tokens=30, limit=1, teacher_max_tokens=600)
    assert evaluation.judge == "taught" and sum(evaluation.votes().values()) == 1


def test_a_small_table_of_labels_gets_more_than_one_pass(tiny_model):
    config = TrainConfig(model=tiny_model, data="support-tickets")
    assert [Trainer.load(chosen).steps for chosen in (config, config.replace(epochs=1))] == [8 * 19, 19]


@pytest.mark.parametrize(
    ("answers", "are_labels"),
    [(["Bug", "bug.", "BUG", "feature"], True), ([f"answer {n}" for n in range(60)] * 5, False), (["a"] * 9, False)],
)
def test_inspection_and_evaluation_agree_on_what_labels_are(answers, are_labels):
    balance = Balance()
    for answer in answers:
        balance.add(exchange("Which?", answer))
    assert bool(balance.labels) == bool(find_labels(answers)) == are_labels
