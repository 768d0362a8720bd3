"""Environments in the page: who may run one, and how its trajectories are shown."""

import pytest

from tabs.components import run_views
from tabs.server.access import Access
from workbench import InputError, Run, TrainConfig


def test_visitors_get_the_shipped_environment_but_no_python_file():
    config = TrainConfig(model="owner/model", data="workspace-tasks", objective="grpo", environment="workspace")
    visitor = Access(paths=False, code=False)
    visitor.settings(config)
    for check in (visitor.settings, visitor.runnable, Access(code=False).settings):
        with pytest.raises(InputError, match="runs no Python environment"):
            check(config.replace(environment="mine.py:Tools"))
    with pytest.raises(InputError, match="opens no path"):
        visitor.settings(config.replace(objective="distill", teacher="/models/teacher"))


def test_a_trajectory_is_shown_as_text_with_its_turns_and_errors():
    run = Run.create(TrainConfig(model="m", data="d", objective="grpo", environment="workspace"))
    transcript = [
        {"role": "assistant", "text": "<tool_call>read</tool_call>"},
        {"role": "tool", "text": "Error: <img src=x>" + "x" * 5000, "failed": True},
    ]
    run.save_rollouts(
        [{"step": 3, "prompt": "Go.", "reward": 0, "turns": 1, "tool_errors": 1, "transcript": transcript}]
    )
    shown = run_views.replies(run)
    assert "&lt;tool_call&gt;read" in shown and "✗ Error: &lt;img src=x&gt;" in shown and len(shown) < 2000
    assert "<th>Turns</th><th>Tool errors</th>" in shown and "<td>1</td><td>1</td><td>0.000</td>" in shown
