import json

import numpy as np
import pytest

from workbench import InputError, TrainConfig
from workbench.cli import main
from workbench.data.rows import Row
from workbench.training.reward_preview import try_rewards
from workbench.training.rewards import Reply, Rewards

PROMPT = [{"role": "user", "content": "Well?"}]
CALL = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}]}


def scores(specs, texts, **columns):
    rewards = Rewards(TrainConfig(objective="grpo", reward=specs))
    row = Row({"prompt": PROMPT, **columns}, "rows.jsonl, line 7")
    return rewards.score([Reply(row, text, [1]) for text in texts])


@pytest.mark.parametrize(
    ("spec", "answer", "right", "wrong"),
    [
        ("exact_match", "Oslo", "<think>Bergen?</think> Oslo", "In Oslo"),
        ("final_number", "So #### 1200", "3 times 400 is 1,200.", "1200 or 7"),
        ("regex:^<think>.+</think>", None, "<think>a\nb</think>c", "c"),
        ("json", None, '{"a": 1}', "{a: 1}"),
        ("json:schema.json", None, '{"a": 1}', '{"b": 1}'),
        (
            "tool_call",
            [CALL],
            '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>',
            '<tool_call>{"name": "add", "arguments": {"a": 2}}</tool_call>',
        ),
    ],
)
def test_built_in_rewards(tmp_path, monkeypatch, spec, answer, right, wrong):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "schema.json").write_text('{"required": ["a"]}')
    assert scores(spec, [right, wrong], answer=answer).tolist() == [[1], [0]]


def test_length_peaks_at_its_target():
    assert scores("length:4", ["", "four", "twice it", "three times."]).ravel() == pytest.approx(
        [1 / 2, 1, 1 / 2, 1 / 3]
    )


def test_functions_written_for_trl_work_unchanged(tmp_path):
    (tmp_path / "neighbour_of_rewards.py").write_text("BONUS = 10")
    (tmp_path / "mine.py").write_text(
        """
from trl.rewards import think_format_reward
from neighbour_of_rewards import BONUS

async def by_level(prompts, completions, level, trainer_state, log_metric, **others):
    log_metric("seen", len(prompts))
    return [BONUS + one if reply[0]["content"] != "no" else None for reply, one in zip(completions, level)]
"""
    )
    specs = [f"{tmp_path}/mine.py:{name}" for name in ("think_format_reward", "by_level")]
    np.testing.assert_equal(scores(specs, ["<think>so</think>yes", "no"], level=3), [[1, 13], [0, np.nan]])


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("exact", "is not a reward"),
        ("length:0", "is not a reward"),
        ("regex:(", "not a regular expression"),
        ("json:missing.json", "can't be read"),
        ("json:bad.json", "not a JSON schema"),
        ("missing.py:f", "not a Python file"),
        ("broken.py:f", "SyntaxError"),
        ("mine.py:missing", "no function 'missing'"),
        ("mine.py:short", "line 7: the reward short returned 0 values for 1"),
        ("mine.py:wordy", "line 7: the reward wordy raised ValueError"),
        ("exact_match", "line 7: has no answer"),
    ],
)
def test_bad_rewards_are_explained(tmp_path, monkeypatch, spec, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.json").write_text('{"type": 5}')
    (tmp_path / "broken.py").write_text("def f(:")
    (tmp_path / "mine.py").write_text("def short(**_): return []\ndef wordy(**_): return ['good']")
    with pytest.raises(InputError, match=message):
        scores(spec, ["text"])


def test_rewards_are_tried_before_training(tiny_model, capsys):
    flags = "--data find-the-number --reward exact_match --reward final_number --reward-weight 1 --reward-weight 0.5"
    command = ["reward", "--model", str(tiny_model), "--json", *flags.split()]
    assert main(command) == 0
    trial = json.loads(capsys.readouterr().out)
    assert [tried["reward"] for tried in trial["replies"]] == [1.5]
    assert main([*command, "--reply", f"It is {trial['reference']}.", "--reply", "No idea."]) == 0
    assert [tried["reward"] for tried in json.loads(capsys.readouterr().out)["replies"]] == [0.5, 0]
    assert main([*command, "--row", "9999"]) == 2


def test_a_rows_own_tool_call_earns_the_reward(tiny_model):
    trial = try_rewards(TrainConfig(model=tiny_model, data="tool-calls", objective="grpo", reward="tool_call"))
    assert trial.replies[0]["reward"] == 1


def test_a_prompt_given_as_text_reaches_a_function_as_text(tiny_model, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "Name a colour.", "letter": "e"}')
    (tmp_path / "mine.py").write_text(
        "def count(prompts, completions, letter, **others):\n"
        "    return [(p + c).count(one) for p, c, one in zip(prompts, completions, letter)]"
    )
    config = TrainConfig(model=tiny_model, data=tmp_path / "rows.jsonl", objective="grpo")
    assert try_rewards(config.replace(reward=f"{tmp_path}/mine.py:count"), ["green"]).replies[0]["reward"] == 3
