"""From an agent's logs to training and evaluation: captures, unwanted calls, the budget, and the checks of calls."""

import json

import pytest

from tests.reading.agent_logs import CODEX, CODEX_START, codex_says
from tests.taught import write_rows
from workbench import evaluate, train
from workbench.config.data import DataConfig
from workbench.config.source import SourceConfig
from workbench.data.logs.captures import Capture, capture_file, read_capture, write_capture
from workbench.data.logs.usual_folders import usual_folders
from workbench.data.prepare import prepare
from workbench.data.rows import Row
from workbench.data.sources import read_rows
from workbench.errors import InputError
from workbench.evaluation.cases import Case
from workbench.evaluation.tool_calls import call_checks, right_arguments
from workbench.replies.call_formats import make_call
from workbench.replies.parsing import tagged_text

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("read", "edit")]
CAPTURE = Capture("pi", ["Work in /scratch/empty. " * 9], TOOLS, "/scratch/empty", "1")


def pi_log(path, *steps):
    """Each step is a tool, its arguments and its result."""
    messages = [{"role": "user", "content": f"Mend {path.stem}."}]
    for number, (name, arguments, result) in enumerate(steps):
        call = {"type": "toolCall", "id": f"c{number}", "name": name, "arguments": arguments}
        messages.append({"role": "assistant", "content": [call], "stopReason": "toolUse"})
        messages.append({"role": "toolResult", "toolCallId": f"c{number}", "toolName": name, "content": result})
    lines = [
        {"type": "message", "id": f"m{n}", "parentId": f"m{n - 1}" if n else None, "message": message}
        for n, message in enumerate(messages)
    ]
    header = {"type": "session", "version": 3, "id": path.stem, "timestamp": "2026-01-01T00:00:00Z", "cwd": "/shop"}
    return str(write_rows(path, [header, *lines]))


def first_row(log, **options):
    return next(row for row in read_rows(log, SourceConfig(**options)) if isinstance(row, Row)).content


def test_a_log_gets_its_own_agents_capture_and_unwanted_calls_are_not_trained(tmp_path):
    steps = [("read", {"path": "a"}, "x"), ("read", {"file": "a"}, "?"), ("edit", {"path": "a"}, "Operation aborted")]
    log = pi_log(tmp_path / "log.jsonl", *steps)
    write_capture(Capture("Codex", ["Other."], [], "/other", "1"), capture_file("Codex"))
    assert first_row(log)["messages"][0]["role"] == "user"
    write_capture(CAPTURE, capture_file("pi"))
    assert (first_row(log)["messages"][0]["content"], first_row(log)["tools"]) == ("Work in /shop. " * 9, TOOLS)
    assert first_row(log, captures="none")["messages"][0]["role"] == "user"
    for options, weights in (({}, [1, 0, 0]), ({"failed_calls": "train"}, [1, 1, 1])):
        replies = [message for message in first_row(log, **options)["messages"] if message["role"] == "assistant"]
        assert [reply.get("weight", 1) for reply in replies] == weights


def test_codexs_logged_instructions_give_way_to_the_captured_ones(tmp_path):
    events = [*CODEX_START[:2], codex_says("developer", "Ask first."), *CODEX[2:]]
    log = str(write_rows(tmp_path / "log.jsonl", events))
    assert first_row(log)["messages"][0]["content"] == "rules"
    write_capture(Capture("Codex", ["As sent.", "Never ask."], TOOLS, "/scratch", "1"), capture_file("Codex"))
    assert [message["content"] for message in first_row(log)["messages"][:2]] == ["As sent.", "Ask first."]


def test_a_run_keeps_its_capture_and_is_evaluated_by_tool(tiny_model, tmp_path):
    log = pi_log(tmp_path / "log.jsonl", ("read", {"path": "a"}, "x"), ("edit", {"path": "a"}, "ok"))
    write_capture(CAPTURE, capture_file("pi"))
    with pytest.raises(InputError, match=r"Give \d+ or more, or add --shorten-preamble") as refusal:
        prepare(DataConfig(model=str(tiny_model), data=log, max_length=200))
    run = train(model=tiny_model, data=log, steps=1, max_length=int(refusal.value.fix.split()[1]))
    assert read_capture(run.path / "captures" / "pi.json") == CAPTURE

    write_capture(Capture("pi", ["Newer."], [], "/other", "2"), capture_file("pi"))
    result = evaluate(run, data=log, max_tokens=2)
    assert {pair.question for pair in result.pairs} == {"Mend log."}
    by_tool = json.loads(json.dumps(result.summary()))["by_tool"]
    assert by_tool["edit"]["valid_call"] == by_tool["read"]["argument path"] == {"base": 0, "tuned": 0, "count": 1}


def test_the_budget_takes_calls_that_worked_and_rare_tools_first(tiny_model, tmp_path):
    steps = [("read", "Error: no such file"), ("read", "fine"), ("read", "good"), ("edit", "done")]
    for number, (name, result) in enumerate(steps):
        pi_log(tmp_path / f"{number}.jsonl", (name, {"path": "a"}, result))
    config = DataConfig(model=str(tiny_model), data=str(tmp_path), val_fraction=0)
    sizes = prepare(config).train.column("tokens")
    for budget, rows in ((sizes[3] + 9, [3]), (sizes[1:].sum() + 9, [1, 2, 3])):
        data = prepare(config.replace(token_budget=int(budget)))
        assert data.train.column("row").tolist() == rows and f"keeps {len(rows)} of 4" in data.notices[-1]
    with pytest.raises(InputError, match="less than the smallest example"):
        prepare(config.replace(token_budget=5))


def test_checks_of_an_edit():
    def edit(old, path="a.py"):
        return make_call("edit", {"path": path, "edits": [{"oldText": old, "newText": "y"}]})

    reading = make_call("read", {"path": "a.py"})
    messages = [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": "", "tool_calls": [reading]},
        {"role": "tool", "content": "  1\tx = 1\n  2\tz = 2"},
        {"role": "assistant", "content": "", "tool_calls": [edit("x = 1")]},
    ]
    case = Case(0, Row({"messages": messages, "tools": TOOLS}, "here"), 3)
    for reply, failed in [
        (tagged_text("", "", [edit("x = 1\nz = 2")]), set()),
        (tagged_text("", "", [edit("x = 3")]), {"edit_applies"}),
        (tagged_text("", "", [edit("x = 1", "b.py")]), {"edit_applies"}),
        (tagged_text("", "", [edit("x = 1", 7)]), {"valid_call"}),
        (tagged_text("", "", [reading]), {"edit_applies", "no_loop"}),
        ('<tool_call>{"name": ' + "again " * 99, {"call_parses", "valid_call", "edit_applies", "no_loop"}),
    ]:
        assert {name for name, passed in call_checks(case, reply).items() if not passed} == failed
    assert right_arguments(case, tagged_text("", "", [edit("z")])) == {"path": True, "edits": False}


def test_the_usual_log_folders_are_listed_by_project(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for variable in ("CLAUDE_CONFIG_DIR", "PI_CODING_AGENT_DIR", "CODEX_HOME"):
        monkeypatch.delenv(variable, raising=False)
    assert usual_folders() == {}
    (project := tmp_path / ".pi/agent/sessions/--srv-shop--").mkdir(parents=True)
    assert usual_folders() == {"pi: all projects": project.parent, "pi: srv-shop": project}
