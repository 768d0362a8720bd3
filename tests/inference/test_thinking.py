"""Under a template that ends each prompt in <think>, all that reads replies sees the tag, and --thinking removes it."""

import json

import pytest

from tests.taught import exchange, write_rows
from tests.tiny import make_model
from workbench import Chat, evaluate, train
from workbench.cli import main

REWARD = """
import json, pathlib

def seen(completions, **others):
    pathlib.Path(__file__).with_suffix(".json").write_text(json.dumps(completions))
    return [float(index) for index, _ in enumerate(completions)]
"""


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("thinker"), template="qwen3_5_think")


@pytest.mark.parametrize("thinking", ["auto", "off"])
def test_rewards_chat_and_evaluation_read_a_reply_alike(thinker, tmp_path, thinking):
    (tmp_path / "reward.py").write_text(REWARD)
    data = write_rows(tmp_path / "rows.jsonl", [exchange("1+1?", "2"), exchange("2+2?", "4")])
    settings = {"objective": "grpo", "reward": f"{tmp_path}/reward.py:seen", "generations": 2, "max_new_tokens": 4}
    run = train(model=thinker, data=data, steps=1, batch_size=1, val_fraction=0, thinking=thinking, **settings)
    thinks = thinking == "auto"

    # Four tokens of reasoning were cut off, and are no answer.
    for (reply,) in json.loads((tmp_path / "reward.json").read_text()):
        assert (reply["content"].startswith("<think>") or "reasoning_content" in reply) == thinks
    chat = Chat(run, max_tokens=4)
    assert chat.ask("1+1?").startswith("<think>") == thinks == (not chat.messages[-1]["content"])
    assert Chat(run, max_tokens=4, thinking="on").ask("1+1?").startswith("<think>")
    for switch, expected in (("auto", thinks), ("off", False)):
        result = evaluate(run, data=str(data), max_tokens=4, thinking=switch)
        assert ("<think>" in repr(result)) == expected


def test_thinking_off_trains_no_reasoning_and_says_so(thinker, tmp_path, capsys):
    data = str(write_rows(tmp_path / "rows.jsonl", [exchange("3+4?", "<think>Add them.</think>7")]))
    found = {}
    for thinking in ("auto", "off"):
        assert main(["data", "inspect", data, "--model", str(thinker), "--thinking", thinking, "--json"]) == 0
        found[thinking] = json.loads(capsys.readouterr().out)
    assert found["auto"]["trained_tokens"] > found["off"]["trained_tokens"] == 2
    assert "--thinking is off" in json.dumps(found["off"]["problems"])
