import json
import math
import re
from pathlib import Path

import pytest

import workbench
from tests.training.helpers import assert_same_run, curve, random_examples
from workbench import InputError, Objective, Run, Term, resume, train
from workbench.cli import main
from workbench.runs.store.folder import all_runs

EVERY_STEP = {
    "step",
    "loss",
    "lr",
    "grad_norm",
    "tokens",
    "computed_tokens",
    "trained_tokens",
    "seconds",
    "peak_memory",
}


def test_training_fills_the_run_folder(tiny_model, chats, tmp_path, engine_name, capsys):
    out = tmp_path / "run"
    flags = f"--engine {engine_name} --steps 7 --eval-every 3 --batch-size 4 --lr 1e-2 --val-fraction 0.25"
    flags += " --sample-prompt Hello --max-new-tokens 4 --keep-last 1"
    assert main(["train", "--model", str(tiny_model), "--data", str(chats), "--out", str(out), *flags.split()]) == 0
    printed = capsys.readouterr()
    assert printed.out == f"{out / 'adapter'}\n"
    assert re.search(r"Step 7/7: 00:00 left, loss [\d.]+, val_loss [\d.]+", (out / "train.log").read_text())

    metrics = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert [record["step"] for record in metrics] == list(range(1, 8))
    assert all(record.keys() >= EVERY_STEP for record in metrics)
    assert [record["step"] for record in metrics if "val_loss" in record] == [3, 6, 7]
    assert metrics[-1]["val_loss"] < metrics[0]["start_val_loss"] - 1

    saved = json.loads((out / "config.json").read_text())
    assert (saved["format_version"], saved["engine"], saved["alpha"], saved["max_length"]) == (1, engine_name, 32, 8192)
    assert saved["dtype"] != "auto"
    run = Run.find("run")
    assert (run.status().state, run.status().step, run.status().figures["loss"]) == ("finished", 7, metrics[-1]["loss"])
    assert [(sample["step"], sample["prompt"]) for sample in run.samples()] == [
        (3, "Hello"),
        (6, "Hello"),
        (7, "Hello"),
    ]
    assert "good" in run.samples()[-1]["reply"]
    assert {"adapter_config.json", "adapter_model.safetensors", "tokenizer.json"} <= {
        p.name for p in run.result().iterdir()
    }
    assert not (run.result() / "state.safetensors").exists()


def test_a_saved_config_gives_the_same_run(config, capsys):
    first = train(config)
    assert main(["train", "--config", str(first.path / "config.json"), "--json"]) == 0
    outcome = json.loads(capsys.readouterr().out)
    assert outcome["state"] == "finished"
    assert_same_run(Run.find(outcome["name"]), first)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data missing.jsonl", "missing.jsonl"),
        ("--data empty.jsonl", "empty.jsonl"),
        ("--data broken.jsonl", "line 2"),
        ("--data chats.jsonl --max-length 8", "no row has a token to train"),
        ("--data chats.jsonl --model ./nowhere", "nowhere"),
        ("--data chats.jsonl --lr fast", "--lr"),
        ("--data chats.jsonl --targets nothing", "--targets"),
        ("--data chats.jsonl --objective dpo", "--objective sft"),
        ("--data chats.jsonl --objective grpo", "needs a reward"),
        ("--data chats.jsonl --objective grpo --reward json --max-new-tokens 9000", "--max-new-tokens"),
        ("--data chats.jsonl --patience 1 --val-fraction 0", "--patience"),
        ("--data chats.jsonl --curriculum-length 16", "no plain text"),
        ("--data lighthouse-log --curriculum-length 9000", "no room to grow"),
        ("--data chats.jsonl --max-length 9000", "Add --rope-scaling yarn"),
        ("--data chats.jsonl --start-from nothing", "is not a run"),
        ("--config missing.json", "missing.json"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(tiny_model, chats, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(chats.parent)
    Path("empty.jsonl").touch()
    Path("broken.jsonl").write_text(chats.read_text().replace("\n", "\n{oops\n", 1))
    assert main(["train", "--model", str(tiny_model), "--out", "deep/run", *flags.split()]) == 2
    printed = capsys.readouterr()
    assert not printed.out and printed.err.count("Error:") == 1 and message in printed.err
    assert not Path("deep").exists() and not all_runs()


def test_settings_without_effect_are_named(config):
    assert "no effect" not in train(config, steps=1).log_tail()
    run = train(config, steps=1, method="full", beta=0.2, generations=4)
    assert "no effect: --beta, --generations, --rank." in run.log_tail()


def test_nothing_is_overwritten(config, tmp_path):
    taken, empty = Run.create(config, tmp_path / "taken").path, tmp_path / "empty"
    empty.mkdir()
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    for out, message in ((taken, "holds another run"), (tmp_path, "not empty"), (config.data[0], "can't be written")):
        with pytest.raises(InputError, match=message):
            train(config, out=out, rank=2)
    with pytest.raises(InputError):
        train(config, out=empty, data="missing.jsonl")
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_a_run_starts_from_another_and_outlives_it(config):
    first = train(config)
    second = train(config, model="", start_from=first.name, rank=64, steps=2)
    assert second.metrics()[0]["start_val_loss"] == pytest.approx(curve(first, "val_loss")[-1], rel=1e-5)
    assert (second.config.rank, second.config.start_from) == (4, str(first.result()))
    first.delete()
    assert curve(resume(second, steps=3), "step") == [1, 2, 3]


def test_a_script_trains_on_its_own_rows_and_chats(tiny_model):
    rows = [{"question": f"Number {n}?", "answer": "good"} for n in range(8)]
    seen = []
    run = train(model=tiny_model, examples=rows, steps=25, lr=2e-2, callbacks=[lambda _, metrics: seen.append(metrics)])
    assert seen == run.metrics()
    assert workbench.Chat(run, temperature=0, max_tokens=8).ask("Number 3?") == "good"


class Focal(Objective):
    """Weighs each token by how unlikely it still is."""

    figures = ("confidence",)  # the name that `metric_names` was released under

    def term(self, example, logprobs, batch):
        chance, share = math.e ** logprobs[0], 1 / batch.trained_tokens
        weights = share * (1 - chance - chance * logprobs[0])
        return Term(-share * (1 - chance) @ logprobs[0], [weights], {"confidence": share * chance.sum()})


def test_a_script_brings_its_own_tokens_and_objective(config):
    given = {"examples": random_examples(4), "objective": Focal()}
    run = train(config.replace(data=()), **given)
    assert curve(run, "confidence")[-1] > 2 * curve(run, "confidence")[0]
    with pytest.raises(InputError, match="objective Focal"):
        resume(run, examples=given["examples"], steps=7)
    assert len(resume(run, **given, steps=7).metrics()) == 7


def test_every_public_name_is_there():
    assert all(getattr(workbench, name).__name__ == name for name in workbench.__all__)


def test_the_documented_script_runs(tiny_model, capsys):
    page = (Path(__file__).parents[2] / "docs" / "python-api.md").read_text()
    script = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    names = {}
    exec(script.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny_model)).replace("epochs=2", "steps=2"), names)
    assert len(curve(names["run"], "confidence")) == 4
    assert "{'val_loss': " in capsys.readouterr().out
