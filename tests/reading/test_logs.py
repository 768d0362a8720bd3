import json

import pytest

from tests.reading import agent_logs as logs
from tests.reading.agent_logs import claude, codex, codex_says, text
from tests.reading.helpers import Read, call, jsonl, write
from workbench.config.source import SourceConfig
from workbench.data import sources
from workbench.errors import InputError


def told(found):
    """Each row as a list of `role: text [calls]`. A reply that is not trained has the role `context`."""

    def line(message):
        calls = "".join(f" [{tool['function']['name']}]" for tool in message.get("tool_calls", ()))
        return f"{'context' if 'weight' in message else message['role']}: {message['content']}{calls}"

    return [[line(message) for message in row.content["messages"]] for row in found.rows]


def test_claude_code_follows_the_real_branch_and_restarts_at_a_compaction(read):
    found = read(*logs.CLAUDE)
    assert told(found) == [
        ["user: task", "assistant: looking [Bash] [Bash]", "tool: files\n[image]", "tool: no pwd", "assistant: done"],
        ["user: summary\nmore", "assistant: done again"],
    ]
    assert found.good[0]["messages"][1]["reasoning_content"] == "hm"
    assert found.rows[0].group == found.rows[1].group is not None
    assert [problem.what for problem in found.notices] == [
        "it lacks the system prompt or the tools that Claude Code sends, so training won't show them",
        "replies on abandoned branches, left out: 1",
        "a sub-agent's conversation is left out",
    ]


def test_a_sub_agent_is_a_row_of_its_own_in_its_parents_group(read):
    found = read(*logs.CLAUDE, subagents=True)
    assert told(found)[2:] == [["user: subtask", "assistant: subanswer"]]
    assert len({row.group for row in found.rows}) == 1


def test_claude_code_keeps_the_meta_lines_that_a_reply_answers(read):
    found = read(
        claude("1", None, "user", "<command-name>/review</command-name>"),
        claude("2", "1", "user", [text("Review the diff")], isMeta=True),
        claude("3", "2", "assistant", [text("Half a sen")]),
        claude("4", "3", "user", [text("[Request interrupted by user]")]),
        claude("5", "4", "user", "A reminder", isMeta=True),
        claude("6", "5", "assistant", [text("ok")]),
    )
    assert told(found) == [
        [
            "user: <command-name>/review</command-name>\nReview the diff",
            "context: Half a sen",
            "user: [Request interrupted by user]",
            "assistant: ok",
        ]
    ]


def test_lines_that_a_compaction_preserves_are_context_after_it(read):
    kept = {"preservedSegment": {"headUuid": "a5", "tailUuid": "a5", "anchorUuid": "sum"}}
    events = [event | {"compactMetadata": kept} if event.get("uuid") == "b" else event for event in logs.CLAUDE]
    assert told(read(*events))[1] == ["user: summary", "context: done", "user: more", "assistant: done again"]


def test_codex_says_each_thing_once_and_replays_rollbacks_and_compactions(read):
    found = read(*logs.CODEX)
    assert told(found) == [
        [
            "system: rules",
            "user: <environment_context>",
            "user: task",
            "assistant:  [shell] [apply_patch]",
            "tool: Exit code: 2\nOutput:\nno",
            "tool: Exit code: 0\nOutput:\nExit code: 1",
            "assistant: done",
        ],
        [
            "system: rules",
            "user: <environment_context>",
            "user: task",
            "user: summary",
            "user: more",
            "assistant: done again",
        ],
    ]
    reply = found.good[0]["messages"][3]
    assert reply["tool_calls"] == [call("shell", "c1", cmd="ls"), call("apply_patch", "c2", input="*** Begin")]
    assert reply["reasoning_content"] == "hm"
    assert told(read(*logs.CODEX, failed_calls="drop"))[0][3] == "assistant:  [apply_patch]"


def test_codex_takes_a_replacement_history_as_context_and_can_roll_back_past_it(read):
    history = [codex_says("user", "short")["payload"], codex_says("assistant", "first")["payload"]]
    events = [
        *logs.CODEX_START,
        codex_says("user", "task"),
        codex_says("assistant", "first"),
        codex_says("user", "more"),
    ]
    events += [codex("compacted", message="", replacement_history=history), codex_says("assistant", "second")]
    assert told(read(*events))[1] == ["system: rules", "user: short", "context: first", "assistant: second"]
    assert told(read(*events, codex("event_msg", type="turn_aborted"))) == told(read(*events))[:1]
    events += [
        codex("event_msg", type="thread_rolled_back", num_turns=1),
        codex_says("user", "no"),
        codex_says("assistant", "ok"),
    ]
    assert [row[3:] for row in told(read(*events))] == [["assistant: first", "user: no", "assistant: ok"]]


def test_pi_trains_what_a_compaction_keeps_only_once(read):
    first, second = told(read(*logs.PI))
    assert first == ["user: task", "context:  [read]", "user: other task", "assistant: kept"]
    assert second[0].endswith("<summary>\nso far\n</summary>")
    assert second[1:] == ["user: other task", "context: kept", "user: more", "assistant: done"]


def test_pis_first_format_has_no_ids(read):
    events = [event | {"firstKeptEntryIndex": 3} for event in logs.PI if event["id"] not in ("5", "6")]
    old = [
        {key: item for key, item in event.items() if key not in ("id", "parentId", "firstKeptEntryId")}
        for event in events
    ]
    assert told(read(logs.PI[0], *old[1:])) == told(read(*logs.PI))


def test_openhands_joins_the_actions_of_a_reply_and_forgets_what_was_condensed(read, read_file):
    found = read_file("log.json", json.dumps(logs.OPENHANDS, indent=2))
    assert told(found) == [
        ["system: rules", "user: task", "assistant: looking [bash] [bash]", "tool: one", "tool: two"],
        ["system: rules", "user: task\n\nso far", "assistant: done"],
    ]
    assert found.good[0]["tools"] == [{"type": "function", "function": {"name": "bash"}}]
    assert read({"instance_id": "a", "history": logs.OPENHANDS}).good == found.good


def test_swe_agent_does_not_train_its_demonstration(read_file):
    assert told(read_file("a.traj", json.dumps(logs.SWE_AGENT, indent=2))) == [
        ["system: rules", "user: example", "context: shown", "user: task", "assistant: looking [ls]", "tool: files"]
    ]


def test_atif_keeps_copied_replies_untrained_and_follows_a_context_boundary(read):
    assert told(read(logs.ATIF)) == [
        ["system: rules", "user: task", "context: copied", "assistant: looking [ls]", "tool: files"],
        ["system: rules", "user: so far", "context: by rule", "user: seen", "assistant: done"],
    ]
    assert len({row.group for row in read(logs.ATIF, logs.ATIF).rows}) == 2


def test_aborted_turns_and_failed_calls_can_be_left_out(read):
    assert told(read(*logs.PI, aborted_turns="drop"))[0] == ["user: task", "user: other task", "assistant: kept"]
    assert told(read(*logs.PI, aborted_turns="train"))[0][1] == "assistant:  [read]"
    assert told(read(*logs.CLAUDE, failed_calls="context"))[0][1] == "context: looking [Bash] [Bash]"
    assert told(read(*logs.CLAUDE, failed_calls="drop"))[0][1:-1] == [
        "assistant: looking [Bash]",
        "tool: files\n[image]",
    ]


def test_tool_definitions_are_inferred_or_given(read, tmp_path):
    (inferred,) = read(*logs.CLAUDE).good[1]["tools"]
    parameters = inferred["function"]["parameters"]
    assert {name: item["type"] for name, item in parameters["properties"].items()} == {
        "command": "string",
        "timeout": "integer",
    }
    assert parameters["required"] == []
    given = write(
        tmp_path, "tools.json", json.dumps({"tools": [{"name": "shell", "description": "Runs.", "input_schema": {}}]})
    )
    tools = read(*logs.CODEX, tools_file=given).good[0]["tools"]
    assert [(tool["function"]["name"], tool["function"]["description"]) for tool in tools] == [
        ("shell", "Runs."),
        ("apply_patch", ""),
    ]
    with pytest.raises(InputError, match="holds no tool definitions"):
        read(*logs.CODEX, tools_file=write(tmp_path, "tools.json", "[1]"))


@pytest.fixture
def folder(tmp_path):
    for name in ("claude", "codex", "pi"):
        write(tmp_path, f"logs/{name}/session.jsonl", jsonl(*logs.ALL[name]))
    write(tmp_path, "logs/claude/memory/notes.md", "Not training data")
    write(tmp_path, "logs/codex/history.jsonl", jsonl({"session_id": "s2", "text": "task"}))
    return tmp_path / "logs"


@pytest.mark.parametrize(
    ("options", "agents"),
    [
        ({}, {"claude", "codex", "pi"}),
        ({"log_project": ("SHOP", "game")}, {"claude", "pi"}),
        ({"log_since": "2026-04-01"}, {"codex", "pi"}),
        ({"log_since": "2026-03-02", "log_until": "2026-04-01"}, {"codex"}),
        ({"log_model": "claude"}, {"claude", "pi"}),
    ],
)
def test_logs_are_chosen_by_project_date_and_model(folder, options, agents):
    found = Read(folder, **options)
    assert {row.where.split("/")[-2] for row in found.rows} == agents
    assert len(found.good) == 2 * len(agents)
    assert sum("--log-" in problem.fix for problem in found.notices) == 3 - len(agents)


def test_only_the_chosen_models_replies_are_trained(folder):
    assert told(Read(folder, log_model="haiku")) == [["user: summary\nmore", "assistant: done again"]]
    with pytest.raises(InputError, match=r"every log is left out.*--log-model"):
        Read(folder, log_model="llama")


def test_the_overview_offers_what_there_is_to_choose(folder):
    about = sources.log_overview(str(folder), SourceConfig())[-2]
    assert (about.agent, about.project, about.day, about.models) == ("Codex", "/work/blog", "2026-04-01", ["gpt-5"])


def test_a_resumed_session_does_not_train_its_copied_history_again(tmp_path):
    first = [claude("1", None, "user", "task"), claude("2", "1", "assistant", "one")]
    resumed = [*first, claude("3", "2", "user", "more"), claude("4", "3", "assistant", "two")]
    write(tmp_path, "a.jsonl", jsonl(*first))
    write(tmp_path, "b.jsonl", jsonl(*(event | {"sessionId": "other"} for event in resumed)))
    found = Read(tmp_path)
    assert told(found) == [
        ["user: task", "assistant: one"],
        ["user: task", "context: one", "user: more", "assistant: two"],
    ]
    assert found.rows[0].group == found.rows[1].group


def test_a_broken_line_is_named_and_does_not_cut_off_the_history(read_file):
    lines = jsonl(*logs.CLAUDE).splitlines()
    lines[7] = lines[7][:50]
    found = read_file("log.jsonl", "\n".join([*lines, '{"type": "user", "uuid": "z"}', '{"type": "us']))
    assert found.bad_places == [("broken JSON", "line 8"), ("bad log entry", "line 21"), ("cut off", "line 22")]
    assert told(found)[0][:2] == ["user: task", "assistant:  [Bash] [Bash]"]


@pytest.mark.parametrize("events", [logs.CLAUDE, logs.PI], ids=["claude", "pi"])
def test_a_message_of_an_unknown_type_is_not_passed_over_in_silence(read, events):
    assert read(*events[:4], events[4] | {"type": "Message"}, *events[5:]).bad_places == [("bad log entry", "line 5")]
