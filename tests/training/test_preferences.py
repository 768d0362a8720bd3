import json
import threading

import numpy as np
import pytest

from tests.training.helpers import curve, random_examples
from workbench import InputError, Run, Trainer, evaluate, resume, train
from workbench.cli import main
from workbench.engines import load_engine
from workbench.engines.adapter import read_adapter
from workbench.engines.protocol import Sampling
from workbench.errors import OutOfMemory
from workbench.training.generation import generate
from workbench.training.objectives.grpo import group_advantages

FAULT_IN_STEP_2 = """
import os

def spin():
    while True:
        pass

def judge(completion_ids, trainer_state):
    return FAULT if trainer_state.global_step else [ids[0] for ids in completion_ids]
"""


@pytest.fixture
def grpo(config):
    return config.replace(objective="grpo", reward="regex:e", generations=4, max_new_tokens=3, batch_size=2)


def test_dpo_learns_a_preference(config, engine_name):
    run = train(config, objective="dpo", data="short-answers", engine=engine_name, lr=2e-3)
    assert run.metrics()[0]["start_val_loss"] == pytest.approx(np.log(2), abs=1e-6)
    assert curve(run, "val_accuracy")[-1] == 1
    assert curve(run, "margin")[-1] > 1


def test_dpo_after_sft_takes_that_adapter_as_its_reference(config, engine_name):
    config = config.replace(engine=engine_name, steps=2, val_examples=0)
    sft = train(config)
    run = train(config, objective="dpo", data="short-answers", start_from=sft.name, lr=0, steps=1)
    assert curve(resume(run, steps=2)) == pytest.approx([np.log(2)] * 2, abs=1e-5)  # step 2 meets new pairs
    weights, started = (read_adapter(each.result()).weights for each in (run, sft))
    assert all(np.array_equal(weights[name], started[name]) for name in started)


def test_dpo_computes_each_prompt_and_each_reference_once(config):
    config, pairs, asked = config.replace(objective="dpo", epochs=3), random_examples(6, sequences=2), []
    trainer = Trainer(config, load_engine(config), pairs)
    score = trainer.engine.score
    trainer.engine.score = lambda pack, reference: asked.extend(pack.examples) or score(pack, reference)
    trainer.fit()
    assert sorted(pair.row for pair in asked) == list(range(6))
    prompt = int((~pairs[0].sequences[0].trained).sum())
    assert trainer.train_step(pairs[:1])["computed_tokens"] == pairs[0].tokens - prompt - 2


@pytest.mark.parametrize(("rejected", "message"), [("Yes", "the same"), (" ", "empty")])
def test_a_useless_pair_is_reported(config, tmp_path, rejected, message):
    pairs = [{"prompt": "Well?", "chosen": "Yes", "rejected": answer} for answer in ("No", rejected)]
    with pytest.raises(InputError, match=f"line 2.*{message}"):
        train(config.replace(data=()), objective="dpo", examples=pairs)


def test_kto_separates_held_out_good_replies_from_bad_ones(config):
    run = train(config, objective="kto", data="thumbs", lr=2e-3, batch_size=6, eval_every=0)
    assert run.metrics()[0]["start_val_loss"] == pytest.approx(0.5, abs=1e-4)
    assert curve(run, "val_accuracy")[-1] == 1 and curve(run, "val_margin")[-1] > 1
    assert len(evaluate(run, data="thumbs", generate=False).pairs) == 20  # the good ones


def test_sft_trains_only_the_good_ones_of_labelled_replies(config, caplog):
    trainer = Trainer.load(config.replace(data="thumbs", val_fraction=0))
    assert len(trainer.train) == 20 and "labelled bad" in caplog.text


def test_grpo_raises_a_reward_on_held_out_prompts(grpo, engine_name):
    run = train(grpo, engine=engine_name, reward="length:40", generations=16, temperature=0.3, steps=12, eval_every=0)
    rewards = curve(run, "reward")
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.03
    assert -curve(run, "val_loss")[-1] == curve(run, "val_reward")[-1] > curve(run, "start_val_reward")[0] + 0.03
    rollouts = run.rollouts()
    assert {rollout["step"] for rollout in rollouts} == {12}
    assert np.mean([rollout["reward"] for rollout in rollouts]) == pytest.approx(rewards[-1])
    assert rollouts[0]["prompt"].startswith("What is")


def test_groups_that_tie_are_counted_and_cost_nothing(grpo, engine_name):
    run = train(grpo, engine=engine_name, reward="regex:never like this", steps=2)
    for record in run.metrics():
        assert [record[name] for name in ("equal_groups", "loss", "grad_norm", "computed_tokens")] == [1, 0, 0, 0]


def test_advantages_leave_out_replies_without_a_reward():
    rewards = np.array([[1, 3, np.nan], [0.1, 0.1, 0.1], [np.nan] * 3, [5, np.nan, np.nan]])
    assert group_advantages(rewards) == pytest.approx(np.array([[-0.7071, 0.7071, 0], *[[0] * 3] * 3]), abs=1e-3)
    assert not group_advantages(rewards)[1:].any()


@pytest.mark.parametrize(
    ("fault", "message"),
    [("1 / 0", "raised ZeroDivisionError"), ("nan", "returned NaN"), ("exit(0)", r"called sys.exit\(0\)")],
)
def test_a_faulty_reward_is_named_with_its_row_and_the_run_is_saved(grpo, chats, tmp_path, fault, message):
    grpo = grpo.replace(val_fraction=0, eval_every=0, steps=4)
    row = Trainer.load(grpo).examples(3)[1].row
    asked = json.loads(chats.read_text().splitlines()[row])["messages"][0]["content"]
    code = "from math import nan\nfrom sys import exit\ndef judge(prompts, completion_ids):\n"
    code += f"    return [FAULT if p[0]['content'] == {asked!r} else c[0] for p, c in zip(prompts, completion_ids)]"
    (tmp_path / "mine.py").write_text(code.replace("FAULT", fault))
    with pytest.raises(InputError, match=f"line {row + 1}: the reward judge {message}"):
        train(grpo, out=tmp_path / "run", reward=f"{tmp_path}/mine.py:judge")
    run = Run.find("run")
    assert (run.status().state, run.checkpoint("last").step) == ("failed", 2)
    (tmp_path / "mine.py").write_text(code.replace("FAULT", "0.00"))
    assert curve(resume(run), "step") == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("fault", "message"), [("os._exit(0)", "ended its process"), ("spin()", "did not finish within 2 s")]
)
def test_a_reward_that_crashes_or_hangs_is_named_and_the_run_is_saved(grpo, tmp_path, fault, message):
    (tmp_path / "mine.py").write_text(FAULT_IN_STEP_2.replace("FAULT", fault))
    with pytest.raises(InputError, match=f"the reward judge {message}"):
        train(grpo, out=tmp_path / "run", reward=f"{tmp_path}/mine.py:judge", reward_timeout=2)
    assert Run.find("run").checkpoint("last").step == 1


def test_a_stop_ends_the_wait_for_a_reward_that_hangs(grpo, tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.training.user_code._STOP_SECONDS", 0.2)
    (tmp_path / "mine.py").write_text(FAULT_IN_STEP_2.replace("FAULT", "spin()"))
    trainer = Trainer.load(grpo.replace(reward=f"{tmp_path}/mine.py:judge"))
    trainer.fit([lambda trainer, metrics: threading.Timer(0.5, trainer.stop, ["Asked."]).start()])
    assert trainer.step == 1 and trainer.stop_reason.endswith("for the reward judge.")


def test_every_row_is_checked_for_its_answer_before_the_model_is_loaded(grpo):
    rows = [{"prompt": f"What is {n}?", "answer": str(n)} for n in range(20)] + [{"prompt": "And this?"}]
    with pytest.raises(InputError, match="line 21: has no answer"):
        train(grpo.replace(data=()), examples=rows, reward="final_number", steps=1, val_examples=0)


def test_what_a_reward_prints_goes_to_the_log_and_not_into_the_result(grpo, tmp_path, capsys):
    (tmp_path / "mine.py").write_text("def loud(completions): return [print('Scoring') or 0 for _ in completions]")
    grpo.replace(reward=f"{tmp_path}/mine.py:loud", steps=1).save(tmp_path / "saved.json")
    assert main(["train", "--config", str(tmp_path / "saved.json"), "--json"]) == 0
    assert "Scoring" in Run.find(json.loads(capsys.readouterr().out)["run"]).log_tail()


def test_replies_that_do_not_fit_are_drawn_in_parts(config):
    engine = load_engine(config)
    sample = engine.sample

    def two_at_most(prompts, *settings):
        if len(prompts) > 2:
            raise OutOfMemory("no room")
        return sample(prompts, *settings)

    engine.sample = two_at_most
    replies = generate(engine, [[5, 6, 7]] * 8, Sampling(max_tokens=5, temperature=1))
    assert len({tuple(reply) for reply in replies}) == 8
