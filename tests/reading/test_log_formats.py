"""Newer and further agents' logs: the model-written cases, and the other things that each format's source allows."""

import json
import shutil
from pathlib import Path

import pytest

from tests.reading.agent_logs import claude, codex, codex_says, pi, text, use, used
from tests.reading.helpers import Read, jsonl, write
from tests.reading.test_logs import told
from workbench.data.readers.unpacking import zstd
from workbench.errors import InputError

CASES = Path(__file__).parent / "cases" / "logs"
RENAMED = ["user: Rename the helper.", "assistant: Renamed it."]
COUNTED = ["user: Count the files.", "assistant: Seven."]
REVERTED = ["user: Q1", "assistant: A1", "user: Q2 again", "assistant: A2"]
PI_HEADER = {"type": "session", "version": 3, "id": "s", "cwd": "/p"}
ROWS = {
    "aider.md": RENAMED,
    "claude_bash_tail.jsonl": RENAMED,
    "claude_warmup": RENAMED,
    "cursor.jsonl": COUNTED,
    "gemini_cli.json": COUNTED,
    "opencode_export.json": COUNTED,
    "codex_revert": REVERTED,
    "codex_revert/rollout-2026-12-01T00-01-00-T_R.jsonl": REVERTED,
    "droid.jsonl": [COUNTED[0], "assistant:  [Execute]", "tool: 7", COUNTED[1]],
    "mini_swe_full.traj.json": ["system: Use bash.", COUNTED[0], "assistant: Counting. [bash]", "tool: 7", COUNTED[1]],
    "atif_copied.json": [
        *(COUNTED[0], "context: Counting. [bash]", "tool: 7"),
        *("user: Sum up your work.", "assistant: I found seven files."),
    ],
    "codex_new_items.jsonl": [
        *("user: When is high tide in Brest?", "assistant:  [tide]", "tool: 14:10"),
        "assistant: At 14:10. My helper is checking Cork.",
        *("user: Cork is at 15:25.", "assistant: Cork follows at 15:25."),
    ],
    "claude_prompt_snapshot.jsonl": ["system: CC SYSTEM PROMPT", "user: hi", "assistant: hello"],
    "pi_sections.jsonl": [
        *("system: PI SYSTEM PROMPT", "user: hi", "assistant:  [read]", "tool: ok", "assistant: done"),
        *('system: Updated system prompt section "skills":\n\nS', "user: next", "assistant: fine"),
    ],
}


def described(row):
    return {tool["function"]["name"]: tool["function"].get("description") for tool in row["tools"]}


def counts(found):
    return {notice.kind: (notice.count, notice.unit) for notice in found.notices}


@pytest.mark.parametrize("name", ROWS)
def test_a_case_gives_its_one_row(name):
    found = Read(CASES / name, subagents=True)
    assert (told(found), found.bad) == ([ROWS[name]], [])


@pytest.mark.parametrize(
    ("name", "tools"),
    [
        ("pi_sections.jsonl", {"read": "REAL DESCRIPTION"}),
        ("claude_prompt_snapshot.jsonl", {"Read": "REAL DESCRIPTION"}),
        ("codex_new_items.jsonl", {"tide": "Next high tide at a port."}),
    ],
)
def test_logged_tools_are_used(name, tools):
    assert described(Read(CASES / name).good[0]) == tools


def test_helpers_get_one_notice():
    assert counts(Read(CASES / "claude_warmup", subagents=True, captures="none")) == {"helpers left out": (3, "logs")}


def test_claude_codes_tools_may_be_logged_after_its_last_reply(read):
    def attachment(uuid, parent, more=None, **attached):
        return {"type": "attachment", "uuid": uuid, "parentUuid": parent, "attachment": attached, **(more or {})}

    schema = {"name": "Bash", "description": "Runs.", "input_schema": {"type": "object"}}
    found = read(
        claude("1", None, "user", "task"),
        attachment("2", "1", {"rendered": [{"content": "<system-reminder>Today</system-reminder>"}]}, type="date"),
        attachment("3", "2", type="prompt_snapshot", systemPrompt=["a", "__SYSTEM_PROMPT_DYNAMIC_BOUNDARY__", "b"]),
        claude("4", "3", "assistant", [text("done")]),
        attachment("5", "4", type="prompt_snapshot", cliPrefix="You", tools=[{"name": "Bash", "schema": schema}]),
    )
    asked = "user: task\n<system-reminder>Today</system-reminder>"
    assert told(found) == [["system: You\na\n\nb", asked, "assistant: done"]]
    assert found.good[0]["tools"][0]["function"] == {
        "name": "Bash",
        "description": "Runs.",
        "parameters": {"type": "object"},
    }


def test_a_pi_edit_begins_a_context_if_a_reply_saw_the_original(read):
    calling = [{"type": "toolCall", "id": "c", "name": "read", "arguments": {}}]
    found = read(
        PI_HEADER,
        pi("0", None, "system", "", sections={"a": "rules"}, toolsAdded=[{"name": "read", "description": "Reads."}]),
        pi("1", "0", "user", "task"),
        pi("2", "1", "assistant", calling),
        pi("3", "2", "toolResult", "long", toolCallId="c"),
        pi("4", "3", "assistant", [text("seen")]),
        {"type": "context_edit", "id": "5", "parentId": "4", "targetId": "3", "replacement": {"content": "short"}},
        pi("6", "5", "user", "more"),
        pi("7", "6", "assistant", [text("done")]),
        {"type": "compaction", "id": "8", "parentId": "7", "summary": "so far", "firstKeptEntryId": "7"},
        pi("9", "8", "user", "again"),
        pi("10", "9", "assistant", [text("last")]),
    )
    first, edited, compacted = told(found)
    assert first == ["system: rules", "user: task", "assistant:  [read]", "tool: long", "assistant: seen"]
    assert edited[2:] == ["context:  [read]", "tool: short", "context: seen", "user: more", "assistant: done"]
    assert [compacted[0], *compacted[2:]] == ["system: rules", "context: done", "user: again", "assistant: last"]
    assert [described(row) for row in found.good] == [{"read": "Reads."}] * 3


def test_a_codex_fork_inherits_its_history_untrained_from_a_compressed_file(tmp_path):
    def numbered(start, *events):
        return jsonl(*(event | {"ordinal": start + number} for number, event in enumerate(events)))

    said = [codex_says(role, words) for role, words in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    parent = numbered(0, codex("session_meta", id="P", history_mode="paginated"), *said)
    header = codex(
        "session_meta", id="F", forked_from_id="P", history_base={"thread_id": "P", "end_ordinal_exclusive": 3}
    )
    write(tmp_path, "2026/01/01/rollout-1-P.jsonl.zst", zstd.compress(parent.encode()))
    fork = write(tmp_path, "2026/01/02/rollout-2-F.jsonl", numbered(3, header, said[0], codex_says("assistant", "e")))
    found = Read(tmp_path)
    assert told(found) == [
        ["user: a", "assistant: b", "user: c", "assistant: d"],
        ["user: a", "context: b", "user: a", "assistant: e"],
    ]
    assert found.rows[0].group == found.rows[1].group
    assert told(Read(fork)) == [["user: a", "assistant: b", "user: a", "assistant: e"]]
    shutil.rmtree(tmp_path / "2026/01/01")
    with pytest.raises(InputError, match="its history is in the rollout P, which is missing"):
        Read(fork)


def test_droid_may_repeat_ids_and_hides_lines_from_its_model(read):
    def line(identifier, role, content, **more):
        return {"type": "message", "id": identifier, "message": {"role": role, "content": content, **more}}

    found = read(
        {"type": "session_start", "id": "s", "title": "t"},
        line("1", "user", [text("hook")], visibility="user_only"),
        line("1", "user", [text("task")]),
        line("2", "assistant", use("c", command="ls")),
        line("3", "user", used("c", "one")),
        line("3", "user", used("c", "one")),
        line("2", "assistant", use("c", command="pwd")),
        line("4", "user", used("c", "two")),
        {"type": "compaction_state", "summaryText": "so far", "anchorMessage": {"id": "3"}},
        line("5", "assistant", [text("done")]),
    )
    assert told(found) == [
        ["user: task", "assistant:  [Bash]", "tool: one", "assistant:  [Bash]", "tool: two"],
        ["user: so far", "context:  [Bash]", "tool: two", "assistant: done"],
    ]


def test_gemini_clis_lines_write_messages_again_and_rewind(read):
    response = [{"functionResponse": {"id": "c", "name": "ls", "response": {"output": "files"}}}]
    reply = {"id": "2", "type": "gemini", "content": "", "thoughts": [{"subject": "Plan", "description": "List."}]}
    found = read(
        {"sessionId": "s", "projectHash": "p"},
        {"id": "0", "type": "user", "content": "/help"},
        {"id": "1", "type": "user", "content": [{"text": "task"}]},
        reply,
        reply | {"toolCalls": [{"id": "c", "name": "ls", "args": {}, "result": response, "status": "success"}]},
        {"id": "3", "type": "user", "content": response},
        {"id": "4", "type": "gemini", "content": "wrong"},
        {"$rewindTo": "4"},
        {"$set": {"lastUpdated": "now"}},
        {"id": "5", "type": "info", "content": "Update available"},
        {"id": "6", "type": "gemini", "content": "done"},
    )
    assert told(found) == [["user: task", "assistant:  [ls]", "tool: files", "assistant: done"]]
    assert found.good[0]["messages"][1]["reasoning_content"] == "**Plan**\nList."
    assert counts(found) == {"replies that were rewound, left out": (1, "replies")}


def test_opencode_has_a_reply_for_each_step_and_restarts_at_a_summary(read):
    def message(identifier, role, *parts, **info):
        return {"info": {"id": identifier, "role": role, **info}, "parts": parts}

    step = {"type": "step-start"}
    tool = {"type": "tool", "tool": "bash", "callID": "c", "state": {"status": "error", "input": {}, "error": "no"}}
    messages = [
        message("1", "user", text("task"), text("hidden") | {"ignored": True}),
        message("2", "assistant", step, {"type": "reasoning", "text": "hm"}, tool, step, text("failed")),
        message("3", "user", {"type": "compaction"}),
        message("4", "assistant", text("so far"), summary=True),
        message("5", "user", text("more")),
        message("6", "assistant", text("half a"), error={"name": "MessageAbortedError"}),
        message("7", "user", text("go on")),
        message("8", "assistant", text("done")),
        message("9", "user", text("undone")),
    ]
    first, second = told(read({"info": {"id": "s", "revert": {"messageID": "9"}}, "messages": messages}))
    assert first[:4] == ["user: task", "assistant:  [bash]", "tool: no", "assistant: failed"]
    assert second[1:] == ["context: so far", "user: more", "context: half a", "user: go on", "assistant: done"]


def test_aider_tells_its_own_lines_from_a_replys_headings_and_quotes(read_file):
    reply = "#### Plan\n\n> a quote\n\n```\n<<<<<<< SEARCH\n=======\n>>>>>>> REPLACE\n```"
    session = (
        "\n# aider chat started at 2026-06-01 10:00:00\n\n> Main model: x with diff edit format  \n\n"
        f"#### /add a.py  \n> Added a.py  \n\n#### /ask One  \n#### Two  \n\n{reply}\n\n> Tokens: 1k sent  \n"
    )
    found = read_file("history.md", session * 2)
    assert told(found) == [["user: One\nTwo", f"assistant: {reply}"]] * 2


def test_cursor_says_that_results_are_missing(read):
    def line(role, *content):
        return {"role": role, "message": {"content": content}}

    call = {"type": "tool_use", "name": "Shell", "input": {"command": "ls"}}
    found = read(
        line("user", text("task")), line("assistant", text("Look.\n\n[REDACTED]"), call), line("assistant", text("ok"))
    )
    assert told(found) == [["user: task", "assistant: Look. [Shell]", "assistant: ok"]]
    assert counts(found) == {"calls whose result the log lacks": (1, "calls")}


@pytest.mark.parametrize(
    ("name", "event"),
    [
        ("Qwen Code", claude("1", None, "user", "") | {"message": {"role": "user", "parts": [{"text": "task"}]}}),
        ("iFlow", claude("1", None, "user", "task", sessionId="session-1", userType="external")),
        ("Copilot CLI", {"type": "session.start", "data": {}}),
    ],
)
def test_a_known_log_that_is_not_read_is_refused_by_name(read, name, event):
    with pytest.raises(InputError, match=name):
        read(event)


def test_a_log_that_loses_most_of_its_replies_is_reported(read):
    lines = [claude("0", None, "user", "task"), *(claude(str(n), "0", "assistant", "try") for n in range(1, 5))]
    assert "3 of its 4 replies are left out" in [notice.what for notice in read(*lines).notices]


def test_a_call_that_was_cut_off_and_a_reply_without_a_prompt_are_not_trained(read):
    found = read(
        codex("session_meta", id="s"),
        codex_says("assistant", "unasked"),
        codex_says("user", "task"),
        codex(
            "response_item", type="function_call", name="write", arguments=json.dumps({"a": "bcd"})[:-3], call_id="c"
        ),
        codex_says("user", "again"),
        codex_says("assistant", "done"),
    )
    assert told(found) == [["context: unasked", "user: task", "context:  [write]", "user: again", "assistant: done"]]
