import json
import math
import shutil
from pathlib import Path

import pytest

from tests.taught import GREETING, ROWS, exchange, write_image_rows, write_rows
from tests.tiny import image_bytes, make_model
from workbench.api import resume, train
from workbench.cli import main
from workbench.errors import InputError
from workbench.evaluation import report, stored
from workbench.evaluation.evaluate import evaluate

SUMS = [exchange(f"What is {n} + {n * n}?", f"That makes {n + n * n}.") for n in range(20)]


def test_the_command_measures_both_models(taught, tmp_path, capsys, engine_name):
    data = write_rows(tmp_path / "test.jsonl", [*ROWS, exchange("9+9?", "It is 18")])
    capsys.readouterr()
    assert main(["eval", "taught", "--data", str(data), "--json", "--engine", engine_name, "--max-tokens", "90"]) == 0
    result = json.loads(capsys.readouterr().out)
    base, tuned = result["base"], result["tuned"]

    assert (base["exact_match"], tuned["exact_match"]) == (0, pytest.approx(6 / 7))
    assert tuned["final_number"] == 0.5
    assert [(base[name], tuned[name]) for name in ("valid_json", "tool_name", "tool_arguments")] == [(0, 1)] * 3
    assert tuned["perplexity"] == pytest.approx(math.exp(tuned["loss"]))
    assert base["token_accuracy"] < 0.1 < 0.9 < tuned["token_accuracy"] < 1
    assert result["difference"]["loss"]["interval"][1] < 0
    assert any("5 of the 6 rows are in the training data" in warning for warning in result["warnings"])
    assert any("forgetting" in warning for warning in result["warnings"])

    assert main(["eval", "taught", "--last", "--show", "7"]) == 0
    shown = capsys.readouterr().out
    assert "Improved: " in shown and "line 2 (in the training data)" in shown and GREETING in shown


@pytest.mark.parametrize("objective", ["sft", "grpo"])
def test_it_defaults_to_the_validation_data(tiny_model, objective):
    settings = {"reward": "final_number", "max_new_tokens": 4, "generations": 2} if objective == "grpo" else {}
    run = train(
        model=tiny_model,
        examples=SUMS,
        objective=objective,
        val_fraction=0.3,
        steps=2,
        lr=0.01,
        dtype="float32",
        **settings,
    )
    evaluation = evaluate(run, max_tokens=4, dtype="float32")
    assert evaluation.metrics["final_number"].count == 6
    assert not any(pair.seen for pair in evaluation.pairs)
    if objective == "sft":
        loss, first, last = evaluation.metrics["loss"], run.metrics()[0], run.metrics()[-1]
        assert (loss.base, loss.tuned) == pytest.approx((first["start_val_loss"], last["val_loss"]), rel=1e-4)


def test_the_card_gets_only_an_evaluation_of_the_present_weights(tiny_model, tmp_path):
    run = train(model=tiny_model, examples=SUMS, val_fraction=0.3, steps=2, save_every=1, lr=0.01)
    assert stored.latest(run) is None
    data = write_rows(tmp_path / "held [out].jsonl", SUMS[:3])
    result = evaluate(run, data=data, generate=False)
    evaluate(f"{run.name}@1", generate=False)
    evaluate(run, against=f"{run.name}@1", generate=False)
    assert json.dumps(stored.latest(run).to_dict()) == json.dumps(result.to_dict())
    card = report.markdown(stored.latest(run))
    assert "held \\[out\\].jsonl" in card and "| Loss |" in card and str(tmp_path.parent) not in card

    resume(run, steps=3)
    assert stored.latest(run) is None


def test_any_two_models_are_compared_on_the_same_cases(taught, tmp_path):
    data = write_rows(tmp_path / "test.jsonl", ROWS)
    same = evaluate("taught@last", against="taught", data=data, generate=False)
    assert {measurement.difference for measurement in same.metrics.values()} == {0}
    assert not same.most_improved() and not same.most_worsened()

    early = evaluate("taught@5", against="taught", data=data, max_tokens=20)
    assert (early.tuned, early.base, len(early.most_worsened())) == ("taught@5", "taught", 6)
    assert early.most_worsened()[0].gain == min(pair.gain for pair in early.pairs)

    other = evaluate("taught", against=make_model(tmp_path / "other", "llama", "qwen3"), data=data, generate=False)
    assert (other.base, len(other.pairs)) == ("other", 6)


def test_text_preferences_and_a_test_part(taught, tmp_path):
    (tmp_path / "set").mkdir()
    write_rows(tmp_path / "set" / "train.jsonl", ROWS)
    write_rows(tmp_path / "set" / "test.jsonl", [{"text": f"The weather in city {n} is good."} for n in range(8)])
    text = evaluate(taught, data=tmp_path / "set", limit=5)
    assert (text.data, text.metrics["exact_match"].count, text.pairs[0].reference) == (
        "set (test)",
        5,
        " city 2 is good.",
    )
    assert any("sample of 5" in warning for warning in text.warnings)

    pairs = write_rows(tmp_path / "pairs.jsonl", [{"prompt": "Hello", "chosen": GREETING, "rejected": "Go away."}])
    metrics = evaluate(taught, data=pairs, max_tokens=30).metrics
    assert metrics["preferred"].tuned == metrics["exact_match"].tuned == 1


def test_images_are_seen_and_tell_rows_apart(sighted, tmp_path, engine_name):
    data = write_image_rows(tmp_path)
    (tmp_path / "nothing.png").write_bytes((tmp_path / "good.png").read_bytes())
    (tmp_path / "city.png").write_bytes(image_bytes(9))
    good, swapped, new = evaluate(sighted, data=data, max_tokens=6, engine=engine_name).pairs
    assert (good.tuned.checks["exact_match"], swapped.tuned.checks["exact_match"]) == (True, False)
    assert swapped.tuned.reply == good.tuned.reply and good.tuned.loss < swapped.tuned.loss
    assert good.seen and not new.seen
    assert (good.question, [Path(one).name for one in good.images]) == ("What is it?", ["good.png"])


def test_pieces_held_out_of_one_long_text_are_not_called_seen(tiny_model):
    run = train(model=tiny_model, data="lighthouse-log", max_length=128, val_fraction=0.2, steps=1, dtype="float32")
    evaluation = evaluate(run, generate=False, dtype="float32")
    assert not any(pair.seen for pair in evaluation.pairs)
    assert evaluation.metrics["loss"].tuned == pytest.approx(run.metrics()[-1]["val_loss"], rel=0.01)


def test_bad_input_and_missing_training_data(taught, tmp_path):
    with pytest.raises(InputError, match="no validation data"):
        evaluate(taught)
    with pytest.raises(InputError, match="--against"):
        evaluate(taught.config.model, data="pirate-chat")
    with pytest.raises(InputError, match="no answer"):
        evaluate(taught, data=write_rows(tmp_path / "prompts.jsonl", [{"prompt": ROWS[1]["messages"][:1]}]))
    broken = write_rows(tmp_path / "broken.jsonl", [ROWS[1], {"messages": [{"role": "nobody", "content": "x"}]}])
    with pytest.raises(InputError, match="line 2"):
        evaluate(taught, data=broken)
    assert not stored.stored(taught)

    shutil.rmtree(taught.path / "prepared")
    taught.update_config(data=tmp_path / "gone.jsonl")
    evaluation = evaluate(taught, data=broken, skip_bad_rows=True, generate=False)
    assert any("can't be read" in warning for warning in evaluation.warnings)
    assert any("1 bad row" in warning for warning in evaluation.warnings)
