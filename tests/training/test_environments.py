"""Rollouts over several turns. A real engine decodes, but each token is chosen from a script."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from tests.tiny import make_tokenizer
from tests.training.helpers import curve, gradients_of_step, relative_error
from workbench import Example, InputError, TrainConfig, Trainer, check_gradient, resume, train
from workbench.data.render import Renderer
from workbench.data.rows import Row
from workbench.engines import load_engine
from workbench.paths import ASSETS
from workbench.training.environments.workspace import Workspace
from workbench.training.loop import make_objective

ENVIRONMENT = '''
import asyncio, os, sys, time

class Tally:
    def reset(self, start=0, **columns):
        self.count = start
        return f" Start at {start}."

    def get_reward(self):
        return self.count

    def add(self, n: int) -> int:
        """Add.

        Args:
            n: A number.
        """
        self.count += n
        return self.count

    async def wait(self, seconds: float) -> str:
        """Wait.

        Args:
            seconds: How long.
        """
        await asyncio.sleep(seconds)
        return "Waited."

    def fail(self, how: str) -> str:
        """Fail.

        Args:
            how: In which way.
        """
        if how == "flood":
            print("y" * 3_000_000)
            return "x" * 3_000_000
        {"raise": lambda: 1 / 0, "exit": sys.exit, "hang": lambda: time.sleep(60), "crash": lambda: os._exit(0)}[how]()

def turns(completions, environments, **columns):
    assert all(isinstance(environment, Tally) for environment in environments)
    return [sum(message["role"] == "assistant" for message in completion) for completion in completions]
'''


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.fixture(scope="module")
def tally(tiny_model, tmp_path_factory):
    """One objective for all tests, as starting an environment takes seconds."""
    folder = tmp_path_factory.mktemp("tally")
    (folder / "tally.py").write_text(ENVIRONMENT)
    settings = {"environment": f"{folder}/tally.py:Tally", "reward": f"{folder}/tally.py:turns", "reward_weight": 0}
    settings |= {"max_turns": 3, "max_new_tokens": 80, "generations": 2, "tool_timeout": 0.3, "max_tool_output": 100}
    config = TrainConfig(model=tiny_model, objective="grpo", dtype="float32", updates=2, rank=4, **settings)
    renderer, content = Renderer.load(tiny_model), {"prompt": [{"role": "user", "content": "Count."}], "start": 10}
    prompt = Example((renderer.prompt_sequence(content["prompt"]),))
    data = SimpleNamespace(train=[prompt], validation=[], renderer=renderer, row=lambda _: Row(content, "line 1"))
    return SimpleNamespace(config=config, data=data, objective=make_objective(config, data), engine=load_engine(config))


def follow(engine, renderer, scripts, monkeypatch):
    """Make each rollout write its script's replies, as texts or as tokens. Returns what the engine saw in each turn."""
    turns, sample = [], type(engine).sample

    def scripted(prompts, sampling, reference):
        replies = [script[len(turns)] for script in scripts if len(script) > len(turns)]
        replies = [renderer.encoder.tokens(reply).tolist() if isinstance(reply, str) else reply for reply in replies]
        replies = [[*reply, renderer.stop_tokens[0]] for reply in replies]
        turns.append(turn := SimpleNamespace(prompts=prompts, replies=replies, prefills=[]))
        choosers = [lambda logits, tokens=tokens: next(tokens) for tokens in map(iter, replies)]
        return sample(engine, prompts, sampling, reference, choosers, turn.prefills.append)

    monkeypatch.setattr(engine, "sample", scripted)
    return turns


def play(tally, scripts, monkeypatch):
    turns = follow(tally.engine, tally.data.renderer, scripts, monkeypatch)
    return tally.objective.rollouts.run(tally.engine, tally.data.train, len(scripts), 1.0, 1), turns


def results(trajectory):
    return [entry["text"] for entry in trajectory.transcript if entry["role"] == "tool"]


def test_rollouts_advance_together_each_in_its_own_environment(tally, monkeypatch):
    scripts = [[call("add", n=1), call("add", n=2), "Done."], [call("add", n=5)] * 3, ["No."]]
    trajectories, turns = play(tally, scripts, monkeypatch)
    assert [len(turn.prompts) for turn in turns] == [3, 2, 2]
    assert list(map(results, trajectories)) == [["11", "13"], ["15", "20", "25"], []]
    assert [trajectory.scores.tolist() for trajectory in trajectories] == [[3, 13], [3, 25], [1, 10]]
    assert [len(trajectory.sequences) for trajectory in trajectories] == [1, 1, 1]
    assert "Count. Start at 10." in (first := tally.data.renderer.decode(turns[0].prompts[0].tokens))
    assert '"name": "add"' in first and "get_reward" not in first
    metrics = tally.objective.rollouts.metrics(trajectories)
    assert [metrics[name] for name in ("reward", "turns", "tool_calls")] == pytest.approx([16, 7 / 3, 5 / 3])


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])
def test_the_very_tokens_that_were_sampled_are_trained_after_their_very_prompts(tally, tmp_path, monkeypatch, template):
    make_tokenizer(tmp_path, template)
    monkeypatch.setattr(tally.data, "renderer", renderer := Renderer.load(tmp_path))
    letter_by_letter = [token for letter in "the function" for token in renderer.encoder.tokens(letter).tolist()]
    oddly_spelt = '<tool_call>{"arguments":{"n":1},"name":"add"}</tool_call>'
    scripts = [
        [
            f"<think>\nHm.\n</think>\n\n{call('add', n=1)}",
            "<tool_call>{</tool_call>",
            "Done.",
        ],  # Qwen3 drops that "Hm."
        [oddly_spelt, letter_by_letter + renderer.encoder.tokens("\n" + call("add", n=2)).tolist(), "Done."],
    ]
    trajectories, turns = play(tally, scripts, monkeypatch)
    for place, trajectory in enumerate(trajectories):
        trained = [
            (sequence.tokens[:index].tolist(), sequence.tokens[index])
            for sequence in trajectory.sequences
            for index in np.flatnonzero(sequence.trained)
        ]
        sampled = [
            (turn.prompts[place].tokens.tolist() + turn.replies[place][:index], token)
            for turn in turns
            for index, token in enumerate(turn.replies[place])
        ]
        assert trained == sampled
    if template == "qwen3":
        assert ["Hm." in renderer.decode(turn.prompts[0].tokens) for turn in turns] == [False, True, False]
    assert len(trajectories[1].sequences) == 3


def test_what_goes_wrong_in_a_call_is_shown_to_the_model_and_counted(tally, monkeypatch, capsys):
    shown = {
        call("fail", how="raise"): "Error: ZeroDivisionError",
        call("fail", how="exit"): "Error: SystemExit",
        call("fail", how="hang"): "did not finish within 0.3 s",
        call("wait", seconds=60): "did not finish within 0.3 s",
        call("fail", how="flood"): "[Cut: 2,999,900 more characters]",
        call("add", m=1): "unexpected keyword argument 'm'",
        call("reset"): "there is no tool 'reset'",
        call("fail", how="\ud800"): "Error: KeyError",
        '<tool_call>{"name": "add"</tool_call>': "malformed",
        call("wait", seconds=0): "Waited.",
    }
    trajectories, turns = play(tally, [[reply, "Done."] for reply in shown], monkeypatch)
    for prompt, wanted in zip(turns[1].prompts, shown.values(), strict=True):
        assert wanted in tally.data.renderer.decode(prompt.tokens[len(turns[0].prompts[0]) :])
    assert [trajectory.tool_errors for trajectory in trajectories] == [1] * 9 + [0]
    assert 1000 < len(capsys.readouterr().out) < 30_000


def test_a_tool_that_ends_its_process_costs_one_step_its_rewards(tally, monkeypatch, caplog):
    trajectories, _ = play(tally, [[call("fail", how="crash")], [call("add", n=1)]], monkeypatch)
    assert np.isnan(tally.objective.rollouts.total_rewards(trajectories)).all()
    assert "line 1: the tool fail ended its process" in caplog.text and trajectories[0].tool_errors == 1
    assert play(tally, [[call("add", n=1), "Done."]], monkeypatch)[0][0].scores.tolist() == [2, 11]


def test_a_rollout_ends_where_its_next_turn_would_not_fit(tally, monkeypatch):
    _, turns = play(tally, [["No."]], monkeypatch)
    monkeypatch.setattr(tally.engine, "config", tally.engine.config.replace(max_length=len(turns[0].prompts[0]) + 90))
    (trajectory,), _ = play(tally, [[call("add", n=1)]], monkeypatch)
    assert trajectory.truncated and trajectory.scores.tolist() == [1, 11]
    monkeypatch.setattr(tally.engine, "config", tally.engine.config.replace(max_length=100))
    with pytest.raises(InputError, match=r"line 1: with the environment's tools .* Raise --max-length"):
        play(tally, [["No."]], monkeypatch)


def test_turns_keep_their_caches_and_the_tree_gives_the_plain_gradient(tally, engine_name, monkeypatch):
    scripts = [[call("add", n=1), call("add", n=2), "Done."], ['<tool_call>{"name":"wait"}</tool_call>', "No."]]
    found = {}
    for packing in ("off", "tree"):
        config = tally.config.replace(engine=engine_name, packing=packing)
        trainer = Trainer(config, load_engine(config), tally.data.train, data=tally.data, objective=tally.objective)
        turns = follow(trainer.engine, tally.data.renderer, scripts, monkeypatch)
        found[packing] = gradients_of_step(trainer, lambda trainer=trainer: trainer.train_step(tally.data.train))
    assert relative_error(found["tree"][0], found["off"][0]) < 1e-4
    assert found["tree"][1]["loss"] == pytest.approx(found["off"][1]["loss"]) != 0
    assert turns[2].prefills[0].cached == len(turns[1].prompts[0]) + len(turns[1].replies[0]) - 1

    follow(trainer.engine, tally.data.renderer, scripts, monkeypatch)
    assert check_gradient(tally.objective, tally.data.train, trainer.engine) < 1e-3


@pytest.mark.thorough
def test_an_environment_that_makes_its_own_tasks_needs_no_data_and_resumes(tally):
    config = tally.config.replace(max_new_tokens=3, batch_size=2, steps=4, val_examples=2, schedule="constant")
    config = config.replace(objective="distill", teacher=config.model, teacher_bits=4, updates=1, lr=1e-2)
    run = resume(train(config, steps=2), steps=4)
    assert run.rollouts()[0]["prompt"] == " Start at 0." and curve(run, "turns") == [1] * 4
    assert curve(run) == pytest.approx(curve(train(config)))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("shell", "is not an environment"),
        ("missing.py:Tally", "is not a Python file"),
        ("mine.py:Missing", "has no class 'Missing'"),
        ("leaving.py:Tally", r"called sys.exit\(3\)"),
    ],
)
def test_bad_environments_are_explained(tally, tmp_path, monkeypatch, spec, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").touch()
    (tmp_path / "leaving.py").write_text("raise SystemExit(3)")
    with pytest.raises(InputError, match=message):
        make_objective(tally.config.replace(environment=spec), tally.data)


def test_the_shipped_tasks_are_unsolved_and_the_demonstrations_use_the_shipped_tools():
    from transformers.utils import get_json_schema

    tasks, demos = (
        [json.loads(line) for line in (ASSETS / "samples" / f"workspace-{name}.jsonl").read_text().splitlines()]
        for name in ("tasks", "demos")
    )
    workspace = Workspace()
    assert demos[0]["tools"] == [get_json_schema(tool) for tool in (workspace.edit, workspace.read, workspace.search)]
    assert not {task["prompt"][0]["content"] for task in tasks} & {demo["messages"][0]["content"] for demo in demos}
    for task in tasks:
        workspace.reset(**task)
        assert workspace.get_reward() == 0
        ((path, text),) = task["expected"].items() - task["files"].items()
        assert f"{path}: " in workspace.search(workspace.read(path).splitlines()[0])
        workspace.edit(path, workspace.read(path), text)
        assert workspace.get_reward() == 1
