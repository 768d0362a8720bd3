"""Small model-written files in the structure of public datasets, each with the rows that its author meant."""

import json
from pathlib import Path

import pytest

from tests.reading.helpers import Read, assistant, call, chat, user

CASES = Path(__file__).parent / "cases" / "data"
ASKED = user("When is high tide in Brest?")
CALL = call("tide", port="Brest")
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TIDE = {"name": "tide", "description": "Next high tide at a port.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": TIDE}]
FRUIT = chat("Name a fruit.", "Pear.")
RETRY = {"messages": [user("2 + 2?"), assistant("5", weight=0), user("Try again."), assistant("4")]}
PAIR = {"prompt": [user("Hi")], "chosen": [assistant("Yes")], "rejected": [assistant("No")]}


def system(text):
    return {"role": "system", "content": text}


def tide(result="14:10", before=(), identifier=None, reply=None, **links):
    asking = assistant("", tool_calls=[call("tide", identifier, port="Brest")]) | (reply or {})
    answer = {"role": "tool", "content": result, **links}
    return {"messages": [*before, ASKED, asking, answer, assistant("At 14:10.")], "tools": TOOLS}


def labelled(question, answer, label):
    return {"prompt": [user(question)], "completion": [assistant(answer)], "label": label}


def kinds(found):
    return [notice.kind for notice in found.notices]


ROWS = {
    "kto_label.jsonl": [
        labelled("What is 2 + 2?", "4", True),
        labelled("What is 3 + 3?", "Go away.", False),
        labelled("What is 4 + 4?", "Nine.", False),
    ],
    "loss_weight.jsonl": [RETRY, RETRY, {"messages": [user("2 + 2?"), assistant("Five. No, four.", weight=0)]}],
    "trl_prompt_history.jsonl": [RETRY],
    "swift_call_loss.jsonl": [tide(reply={"content": "Let me look.", "weight": 0})] * 2,
    "hermes_tags.jsonl": [tide(name="tide")],
    "gemini_tools.jsonl": [tide('{"at": "14:10"}', name="tide")],
    "glaive_chat_string.jsonl": [tide('{"at": "14:10"}', [system("You may call")])],
    "responses_items.jsonl": [tide(identifier="c1", tool_call_id="c1")],
    "responses_output.jsonl": [
        {"messages": [system("Be brief."), ASKED, assistant("At 14:10.", reasoning_content="I know this.")]},
        {"messages": [ASKED, assistant("", tool_calls=[call("tide", "c1", port="Brest")])], "tools": TOOLS},
    ],
    "squad_nested.json": [chat("What colour is the boat?\n\nThe boat is green.", "green")],
    "oasst_tree.jsonl": [FRUIT],
    "chatgpt_export.json": [FRUIT],
    "claude_ai_export.json": [FRUIT],
    "numpy_pair_cells.csv": [{"prompt": [user("2 + 2?")], "chosen": [assistant("4")], "rejected": [assistant("5")]}],
    "text_label.csv": [chat("The parcel never came.", "delivery"), chat("I was charged twice.", "billing")],
    "trl_template_kwargs.jsonl": [chat("2 + 2?", "4") | {"chat_template_kwargs": {"reasoning_effort": "high"}}],
    "prompt_ideal.csv": [chat(f"What is {n}+{n}?", f"It is {2 * n}.") for n in range(1, 13)],
}


@pytest.mark.parametrize("name", ROWS)
def test_a_case_gives_its_rows_and_those_read_the_same_again(read, name):
    assert Read(CASES / name).good == ROWS[name]
    assert read(*ROWS[name]).good == ROWS[name]


@pytest.mark.parametrize(("name", "count"), [("loss_weight.jsonl", 1), ("swift_call_loss.jsonl", 2)])
def test_flags_that_differ_within_a_reply_are_reported(name, count):
    assert [(notice.kind, notice.count) for notice in Read(CASES / name).notices] == [("partly trained reply", count)]


def test_xlam_gets_calls_and_a_json_schema():
    (row,) = Read(CASES / "xlam.jsonl").good
    assert row["messages"] == [ASKED, assistant("", tool_calls=[CALL])]
    port = {"type": "string", "description": "The port."}
    assert row["tools"][0]["function"]["parameters"] == SCHEMA | {"properties": {"port": port}}


def test_xlam_parameters_may_be_optional_nested_or_called_type(read):
    given = {"type": {"type": "List[int]"}, "n": {"type": "float, optional"}, "on": {"type": "bool", "default": True}}
    (row,) = read(chat("a", "b") | {"tools": [{"name": "f", "parameters": given}]}).good
    assert row["tools"][0]["function"]["parameters"] == {
        "type": "object",
        "properties": {
            "type": {"type": "array", "items": {"type": "integer"}},
            "n": {"type": "number"},
            "on": {"type": "boolean", "default": True},
        },
        "required": ["type"],
    }


def test_a_squad_question_without_an_answer_is_a_bad_row():
    found = Read(CASES / "squad_flat.json")
    assert found.contents == ROWS["squad_nested.json"]
    assert [problem.kind for problem in found.bad] == ["empty response"]


def test_nested_columns_have_dotted_names(read):
    found = Read(CASES / "translation.jsonl", columns=("prompt=translation.en", "response=translation.fr"))
    assert found.good == [chat("Good morning.", "Bonjour."), chat("Thank you.", "Merci.")]
    found = read({"q": "Hi", "choices": [{"text": "Yes", "note": "x"}]}, columns=("response=choices.0.text",))
    assert found.good == [chat("Hi", "Yes")]
    assert "choices.0.note" in found.notices[0].what


CALL_JSON = json.dumps(CALL["function"])
HH = "\n\nHuman: Hi\n\nAssistant:"
THOUGHT = {"reasoning_content": "Hm"}
SPELLINGS = {
    "ms-swift's pair": (chat("Hi", "Yes") | {"rejected_response": "No"}, PAIR),
    "ms-swift's whole pair": (chat("Hi", "Yes") | {"rejected_messages": chat("Hi", "No")["messages"]}, PAIR),
    "response and rejected": ({"query": "Hi", "response": "Yes", "rejected_response": "No"}, PAIR),
    "chosen_messages": ({f"{side}_messages": [user("Hi"), *PAIR[side]] for side in ("chosen", "rejected")}, PAIR),
    "HH prompt": ({"prompt": HH, "chosen": " Yes", "rejected": " No"}, PAIR),
    "Bedrock's pair": (
        {
            "messages": [
                user([{"text": "Hi"}]),
                {
                    "role": "assistant",
                    "candidates": [
                        {"content": [{"text": "No"}], "preferenceLabel": "non-preferred"},
                        {"content": [{"text": "Yes"}], "preferenceLabel": "preferred"},
                    ],
                },
            ]
        },
        PAIR,
    ),
    "Gemini's pair": (
        {
            "contents": [{"role": "user", "parts": [{"text": "Hi"}]}],
            "completions": [
                {"score": score, "completion": {"role": "model", "parts": [{"text": text}]}}
                for score, text in ((1, "Yes"), (0, "No"))
            ],
        },
        PAIR,
    ),
    "kto_tag": ({"instruction": "Hi", "output": "No", "kto_tag": "False"}, labelled("Hi", "No", False)),
    "a label of 1": ({"prompt": "Hi", "completion": "Yes", "label": 1}, labelled("Hi", "Yes", True)),
    "category": ({"text": "Hi", "category": "greeting"}, chat("Hi", "greeting")),
    "a named label": ({"sentence": "Hi", "label": 3, "label_text": "greeting"}, chat("Hi", "greeting")),
    "a label after a question": ({"messages": [user("Hi")], "label": "greeting"}, chat("Hi", "greeting")),
    "a category beside an answer": ({"instruction": "Hi", "response": "Yes", "category": "x"}, chat("Hi", "Yes")),
    "a flag on a part": (
        {"messages": [user("Hi"), assistant([{"type": "text", "text": "No", "train": False}])]},
        {"messages": [user("Hi"), assistant("No", weight=0)]},
    ),
    "a reply that was cut off": (
        {"messages": [user("Hi"), assistant("Ye", finish_reason="length")]},
        {"messages": [user("Hi"), assistant("Ye", weight=0)]},
    ),
    "parents inside a row": (
        {
            "messages": [
                user("Hi") | {"id": "1"},
                assistant("No", id="2", parent_id="1"),
                assistant("Yes", id="3", parent_id="1"),
            ]
        },
        chat("Hi", "Yes"),
    ),
    "NumPy's nested arrays": (
        {"question": "Hi", "context": "", "answers": "{'text': array(['Yes' 'Aye'], dtype=object), 'n': array([1 2])}"},
        chat("Hi", "Yes"),
    ),
    "Bedrock": (
        {
            "schemaVersion": "bedrock-conversation-2024",
            "toolConfig": {
                "tools": [
                    {"toolSpec": {"name": "tide", "description": TIDE["description"], "inputSchema": {"json": SCHEMA}}}
                ]
            },
            "messages": [
                user([{"text": ASKED["content"]}]),
                assistant(
                    [
                        {"reasoningContent": {"reasoningText": {"text": "Hm"}}},
                        {"toolUse": {"toolUseId": "c1", "name": "tide", "input": {"port": "Brest"}}},
                    ]
                ),
                user([{"toolResult": {"toolUseId": "c1", "content": [{"text": "14:10"}]}}]),
                assistant([{"text": "At 14:10."}]),
            ],
        },
        tide(identifier="c1", reply=THOUGHT, tool_call_id="c1"),
    ),
    "GLM-4": (
        {
            "messages": [
                system("") | {"tools": TOOLS},
                ASKED,
                assistant(CALL_JSON),
                {"role": "observation", "content": "14:10"},
                assistant("At 14:10."),
            ]
        },
        tide(),
    ),
    "ChatGLM3": (
        {
            "tools": [TIDE],
            "conversations": [
                ASKED,
                {"role": "tool", "name": "tide", "parameters": {"port": "Brest"}, "observation": "14:10"},
                assistant("At 14:10."),
            ],
        },
        tide(name="tide"),
    ),
    "GLM's XML": (
        tide()
        | {
            "messages": [
                ASKED,
                assistant("<tool_call>tide\n<arg_key>port</arg_key>\n<arg_value>Brest</arg_value>\n</tool_call>"),
                user("<tool_response>\n14:10\n</tool_response>"),
                assistant("At 14:10."),
            ]
        },
        tide(),
    ),
    "reasoning in a call's text": (
        {
            "conversations": [
                {"from": "human", "value": ASKED["content"]},
                {"from": "function_call", "value": f"<think>\nHm\n</think>\n\n{CALL_JSON}"},
                {"from": "observation", "value": "14:10"},
                {"from": "gpt", "value": "At 14:10."},
            ],
            "tools": [TIDE],
        },
        tide(reply=THOUGHT),
    ),
    "a reasoning item before a call": (
        {
            "input": [
                ASKED,
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
                {"type": "function_call", "call_id": "c1", "name": "tide", "arguments": '{"port": "Brest"}'},
                {"type": "function_call_output", "call_id": "c1", "output": "14:10"},
            ],
            "output": [{"type": "message", "role": "assistant", "content": "At 14:10."}],
            "tools": [{"type": "namespace", "name": "harbour", "tools": [TIDE]}],
        },
        tide(identifier="c1", reply=THOUGHT | {"weight": 0}, tool_call_id="c1"),
    ),
    "a persona before Qwen's tools": (
        tide(
            before=[
                system(f"Be a pirate.\n\n# Tools\n\nYou may call these.\n<tools>\n{json.dumps(TOOLS[0])}\n</tools>")
            ]
        )
        | {"tools": None},
        tide(before=[system("Be a pirate.")]),
    ),
    "prose about tags": ((prose := chat("How?", f"Write <tool_call>{CALL_JSON}</tool_call> and stop.")), prose),
    "a JSON answer": ((answer := chat("Hi", '{"name": "Ada", "input": 1}') | {"tools": TOOLS}), answer),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_other_spellings_of_each_kind(read, name):
    given, expected = SPELLINGS[name]
    assert read(given, given).good == [expected] * 2


def test_flat_oasst_messages_become_a_row_for_each_tree(read):
    def node(identifier, parent, role, text, **more):
        return {"message_id": identifier, "parent_id": parent, "role": role, "text": text, "lang": "en", **more}

    found = read(
        node("a", None, "prompter", "Name a fruit."),
        node("x", None, "prompter", "Hi"),
        node("b", "a", "assistant", "Spam.", rank=0, deleted=True),
        node("c", "a", "assistant", "Plum.", rank=2),
        node("d", "a", "assistant", "Pear.", rank=1),
        node("e", "d", "prompter", "Nobody answers this."),
        node("y", "x", "assistant", "Yes"),
        node("z", "lost", "assistant", "No"),
    )
    assert found.contents == [FRUIT, chat("Hi", "Yes")]
    assert found.bad_places == [("missing parent", "line 8")]


def test_a_reply_in_claudes_export_is_split_at_its_tool_results(read):
    blocks = [
        {"type": "tool_use", "name": "tide", "input": {"port": "Brest"}},
        {"type": "tool_result", "name": "tide", "content": [{"type": "text", "text": "14:10"}]},
        {"type": "text", "text": "At 14:10."},
    ]
    talk = [{"sender": "human", "text": ASKED["content"]}, {"sender": "assistant", "content": blocks}]
    found = read({"chat_messages": []}, {"chat_messages": talk})
    assert found.good == [{"messages": tide(name="tide")["messages"]}]
    assert kinds(found) == ["conversation left out"]


@pytest.mark.parametrize(
    ("record", "key"),
    [
        (chat("a", "b") | {"label": "maths"}, "label"),
        (chat("a", "b") | {"videos": ["a.mp4"]}, "videos"),
        (chat("a", "b") | {"loss_mask": [0, 1]}, "loss_mask"),
        (chat("a", "b") | {"rejected_1": "c"}, "rejected_1"),
        ({"question": "a", "answer": "b", "parent_id": 4}, "parent_id"),
        ({"messages": [user("a") | {"audio": "a.wav"}, assistant("b")]}, "audio"),
    ],
)
def test_a_key_that_changes_what_is_learnt_stops_with_its_name_and_the_fix(read, record, key):
    (problem,) = read(record).bad
    assert repr(key) in problem.what
    assert f"--columns ignore={key}" in problem.fix
    assert read(record, columns=(f"ignore={key}",)).good == [chat("a", "b")]


def test_unknown_text_beside_a_lone_prompt_stops_unless_it_is_meant_for_rewards(read):
    record = {"prompt": "Hi", "best": "Yes"}
    assert "--columns response=best" in read(record).bad[0].fix
    assert read(record, columns=("prompt=prompt",)).good == [{"prompt": [user("Hi")], "best": "Yes"}]
    assert kinds(read({"prompt": "Hi", "length": 5})) == ["columns for rewards"]


def test_an_option_gives_the_text_alone():
    found = Read(CASES / "text_label.csv", columns=("text=text",))
    assert found.good == [{"text": "The parcel never came."}, {"text": "I was charged twice."}]


def test_what_is_dropped_or_becomes_text_is_reported(read):
    assert kinds(read({"question": "Hi", "answer": {"a": 1}})) == ["reply written as JSON"]
    assert kinds(read({"question": "Hi", "answer": '{"a": 1}'})) == []
    found = read({"messages": [user([{"type": "text", "text": "a", "mood": "x"}]), assistant("b", id=1, tone="y")]})
    assert [notice.what for notice in found.notices] == ["message keys not used: 'mood', 'tone'"]


def test_a_printed_list_with_its_middle_left_out_is_not_trained_as_text(read):
    cell = "[{'role': 'user', 'content': 'a'}\n ...\n {'role': 'assistant', 'content': 'b'}]"
    assert read({"prompt": "a", "chosen": cell, "rejected": "c"}).bad_places == [("bad message", "line 1")]


def test_a_table_may_mix_texts_with_conversations(read):
    found = read({"messages": None, "text": "Once."}, chat("a", "b") | {"text": None})
    assert found.good == [{"text": "Once."}, chat("a", "b")]
