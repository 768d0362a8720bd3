"""What an objective says about itself, and the check of its derivative."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import workbench
from tests.training.helpers import curve, random_examples
from workbench import Batch, InputError, Objective, Term, TrainConfig, Trainer, check_gradient, resume, train
from workbench.engines import load_engine
from workbench.training.objectives.dpo import Dpo
from workbench.training.objectives.sft import Sft


class Focal(Objective):
    def term(self, example, logprobs, batch):
        loss = -sum((1 - np.exp(values)) @ values for values in logprobs)
        return Term(loss, [1 - np.exp(values) * (1 + values) for values in logprobs])


@pytest.mark.parametrize(
    "objective", [Sft(), Focal(), Dpo(TrainConfig(objective="dpo", beta=0.3, label_smoothing=0.2, sft_weight=0.5))]
)
def test_right_derivatives_pass(objective):
    assert check_gradient(objective) < 1e-3


@pytest.mark.parametrize(
    ("change", "linear", "message"),
    [
        (lambda weights: [-weight for weight in weights], False, "its weight for trained token"),
        (lambda weights: [1.05 * weight for weight in weights], False, "but its loss gives"),
        (lambda weights: [np.nan * weight for weight in weights], False, "is nan"),
        (lambda weights: weights[:1], False, "shape"),
        (lambda weights: weights, True, "marked as linear"),
    ],
)
def test_wrong_derivatives_are_named(change, linear, message):
    class Wrong(Focal):
        def term(self, example, logprobs, batch):
            right = super().term(example, logprobs, batch)
            return Term(right.loss, change(right.weights))

    Wrong.linear = linear
    with pytest.raises(InputError, match=f"Wrong: .*{message}"):
        check_gradient(Wrong())


def test_an_objective_with_two_updates_still_sees_the_whole_epoch(config):
    class Twice(Sft):
        updates = 2

        def prepare(self, batch: Batch, step):
            seen.extend(example.row for example in batch.examples)
            return batch

    config, seen = config.replace(epochs=1, val_examples=0), []
    trainer = Trainer(config, load_engine(config), random_examples(12), objective=Twice())
    trainer.fit()
    assert (trainer.step, sorted(seen)) == (6, list(range(12)))

    examples = random_examples(4)
    run = train(config.replace(data=()), examples=examples, objective=Twice())
    assert curve(resume(run, examples=examples, objective=Twice()), "step") == [1, 2]


def test_settings_of_other_objectives_and_methods_are_reported():
    assert TrainConfig(beta=0.5, clip=0.1, max_new_tokens=9).unused() == ["--beta", "--clip"]
    assert TrainConfig(objective="dpo", beta=0.5, clip=0.1, method="full", rank=2).unused() == ["--clip", "--rank"]


def test_the_documented_objective_takes_one_file_and_one_line(tmp_path, tiny_model, chats):
    package = shutil.copytree(Path(workbench.__file__).parent, tmp_path / "workbench")
    page = (Path(__file__).parents[2] / "docs" / "extending.md").read_text(encoding="utf-8")
    (code,) = [block.partition("```")[0] for block in page.split("```python\n") if "name, title, learns_from" in block]
    (package / "training" / "objectives" / "focal.py").write_text(code)
    registry = package / "training" / "objectives" / "__init__.py"
    registry.write_text(registry.read_text().replace('"sft.Sft",', '"sft.Sft", "focal.Focal",'))

    flags = f"train --model {tiny_model} --data {chats} --objective focal --gamma 1.5 --steps 1 --out {tmp_path}/run"
    check = "from workbench import *; check_gradient(TrainConfig(objective='focal').objective_class(TrainConfig()))"
    script = f"{check}; from workbench.cli import main; raise SystemExit(main({flags.split()}))"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert 0 < float((tmp_path / "run" / "metrics.jsonl").read_text().partition('"confidence": ')[2].split(",")[0]) < 1
