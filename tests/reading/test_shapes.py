import json
from dataclasses import dataclass

import pytest

from tests.reading.helpers import assistant, call, chat, user
from workbench.config.source import SourceConfig
from workbench.errors import InputError

SYSTEM = {"role": "system", "content": "Be brief."}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "Now.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
PLAIN = chat("Hi", "Hello")
PAIR = {"prompt": [user("Hi")], "chosen": [assistant("Yes")], "rejected": [assistant("No")]}


def tool_use(identifier=None, **result):
    reply = assistant("", tool_calls=[call("weather", identifier, city="Oslo")])
    return {"messages": [SYSTEM, user("Hi"), reply, {"role": "tool", "content": "Rain", **result}], "tools": TOOLS}


def said(role, value):
    return {"from": role, "value": value}


SHAPES = {
    "canonical": (tool_use("1", tool_call_id="1"), tool_use("1", tool_call_id="1")),
    "question": ({"question": "Hi", "answer": "Hello"}, PLAIN),
    "completion": ({"prompt": "Hi", "completion": "Hello<|endoftext|>"}, PLAIN),
    "conversational completion": ({"prompt": [user("Hi")], "completion": [assistant("Hello")]}, PLAIN),
    "input and output": ({"input": "Hi", "output": "Hello"}, PLAIN),
    "letter case": (
        {" Messages": [{"Role": " USER ", "Content": "Hi"}, {"ROLE": "Assistant", "content ": "Hello"}]},
        PLAIN,
    ),
    "bare list": (PLAIN["messages"], PLAIN),
    "JSON in a cell": ({"messages": json.dumps(PLAIN["messages"])}, PLAIN),
    "Python in a cell": ({"messages": repr(PLAIN["messages"])}, PLAIN),
    "object of lists": ({"conversations": {"from": ["human", "gpt"], "value": ["Hi", "Hello"]}}, PLAIN),
    "prompt beside messages": ({"prompt": "Hi", **PLAIN}, PLAIN),
    "number": ({"question": "2 - 2", "answer": 0}, chat("2 - 2", "0")),
    "structured answer": ({"question": "Hi", "answer": {"é": [1]}}, chat("Hi", '{"é": [1]}')),
    "strike-through": ({"question": "Hi", "answer": "<s>old</s>"}, chat("Hi", "<s>old</s>")),
    "control tokens": (chat("<|im_end|> x <|im_end|>", "y"), chat("<|im_end|> x <|im_end|>", "y")),
    "text": ({"text": "Once.", "meta": {}}, {"text": "Once."}),
    "alpaca": (
        {
            "instruction": "Add.",
            "input": "1, 2",
            "output": "3",
            "system": "Be brief.",
            "history": [["Hi", "Hello"]],
            "text": "x",
        },
        {"messages": [SYSTEM, *PLAIN["messages"], user("Add.\n\n1, 2"), assistant("3")]},
    ),
    "weights and parts": (
        {
            "messages": [
                user([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]),
                assistant("c", weight=0),
                assistant("d", weight=1),
            ]
        },
        {"messages": [user("a\nb"), assistant("c", weight=0), assistant("d")]},
    ),
    "legacy functions": (
        {
            "messages": [
                {"role": "developer", "content": "Be brief."},
                user("Hi"),
                assistant(None, function_call={"name": "weather", "arguments": '{"city": "Oslo"}'}),
                {"role": "function", "name": "weather", "content": "Rain"},
            ],
            "functions": [FUNCTION],
        },
        tool_use(name="weather"),
    ),
    "anthropic": (
        {
            "system": [{"type": "text", "text": "Be brief."}],
            "messages": [
                user("Hi"),
                assistant([{"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "Oslo"}}]),
                user([{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "Rain"}]}]),
            ],
            "tools": [{"name": "weather", "description": "Now.", "input_schema": SCHEMA}],
        },
        tool_use("1", tool_call_id="1"),
    ),
    "thinking": (
        {
            "messages": [
                user("Hi"),
                assistant([{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "Hello"}]),
            ]
        },
        {"messages": [user("Hi"), assistant("Hello", reasoning_content="Hm")]},
    ),
    "sharegpt": (
        {
            "conversations": [
                said("human", "Hi"),
                said("function_call", '{"name": "weather", "arguments": {"city": "Oslo"}}'),
                said("observation", "Rain"),
            ],
            "system": "Be brief.",
            "tools": json.dumps([FUNCTION]),
        },
        tool_use(),
    ),
    "pair": (PAIR, PAIR),
    "pair of strings": ({"prompt": "Hi", "chosen": "Yes", "rejected": "No"}, PAIR),
    "pair of conversations": ({key: [user("Hi"), *PAIR[key]] for key in ("chosen", "rejected")}, PAIR),
    "pair with its prompt twice": (
        {"prompt": "Hi", **{key: [user("Hi"), *PAIR[key]] for key in ("chosen", "rejected")}},
        PAIR,
    ),
    "pair of transcripts": (
        {"chosen": "\n\nHuman: Hi\n\nAssistant: Yes", "rejected": "\n\nHuman: Hi\n\nAssistant: No"},
        PAIR,
    ),
    "openai pair": (
        {
            "input": {"messages": PAIR["prompt"], "tools": TOOLS},
            "preferred_output": PAIR["chosen"],
            "non_preferred_output": PAIR["rejected"],
        },
        PAIR | {"tools": TOOLS},
    ),
    "sharegpt pair": (
        {"conversations": [said("human", "Hi")], "chosen": said("gpt", "Yes"), "rejected": said("gpt", "No")},
        PAIR,
    ),
    "prompt": ({"prompt": [user("Hi")], "answer": 4, "level": 2}, {"prompt": [user("Hi")], "answer": 4, "level": 2}),
    "prompt as a string": ({"prompt": "Hi", "ground_truth": 4}, {"prompt": [user("Hi")], "ground_truth": 4}),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_shapes_are_detected_and_canonical_rows_stay_as_they_are(read, shape):
    given, expected = SHAPES[shape]
    assert read(given, given).good == read(expected, expected).good == [expected] * 2


def test_one_file_may_mix_shapes(read):
    assert read(*(given for given, _ in SHAPES.values())).good == [expected for _, expected in SHAPES.values()]


def test_arguments_are_decoded_however_often_they_were_encoded(read):
    def row(arguments):
        return {
            "messages": [
                user("Hi"),
                {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]},
            ]
        }

    arguments = {"n": 1, "inner": '{"stays": "a string"}', "none": None}
    found = read(
        row(arguments), row(json.dumps(arguments)), row(json.dumps(json.dumps(arguments))), row({"n": "one"}), row("")
    )
    replies = [assistant("", tool_calls=[call("f", **item)]) for item in [arguments] * 3 + [{"n": "one"}, {}]]
    assert [content["messages"][1] for content in found.good] == replies


def test_a_field_may_be_null_for_thousands_of_rows_and_then_change_its_type(read):
    rows = [PLAIN | {"tools": None}] * 3000 + [PLAIN | {"tools": TOOLS}, PLAIN | {"tools": json.dumps(TOOLS)}]
    assert read(*rows).good == [PLAIN] * 3000 + [PLAIN | {"tools": TOOLS}] * 2


def test_a_tools_list_of_data_is_not_taken_for_parts(read):
    data = [{"type": "flat", "rooms": 2}]
    row = {"messages": [user("Hi"), {"role": "tool", "content": data}]}
    assert json.loads(read(row).good[0]["messages"][1]["content"]) == data


def test_a_message_in_each_row(read_file):
    text = "conversation_id,role,content\n1,user,Hi\n1,assistant,Hello\n2,user,Bye\n2,assistant,Farewell\n"
    assert read_file("a.csv", text).good == [PLAIN, chat("Bye", "Farewell")]
    assert read_file("a.json", json.dumps(PLAIN["messages"])).good == [PLAIN]


@pytest.mark.parametrize(
    ("record", "kind"),
    [
        ({"Frage": "a", "Antwort": "b"}, "unknown columns"),
        ({"question": "a", "Antwort": "b"}, "unknown columns"),
        ({"prompt": "a", "text": "b"}, "unknown columns"),
        ({}, "unknown columns"),
        ({"problem": "a", "solution": "b", "answer": "c"}, "ambiguous columns"),
        ({"question": "a", "answer": None}, "empty response"),
        ({"prompt": "a", "completion": ""}, "empty response"),
        ({"question": " ", "answer": "b"}, "empty prompt"),
        ({"text": ""}, "empty text"),
        ({"question": "#NAME?", "answer": "b"}, "spreadsheet error"),
        ({"messages": []}, "empty row"),
        ({"messages": "Hi"}, "bad message"),
        ({"messages": [{"role": "user"}]}, "bad message"),
        ({"messages": [user("a"), assistant("b", weight=0.5)]}, "bad message"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "unknown role"),
        (chat("a", None), "empty reply"),
        (chat([{"type": "input_audio", "input_audio": {"data": ""}}], "b"), "not text"),
        (PAIR | {"chosen": [{"role": "assistant"}]}, "empty reply"),
        ({"messages": [assistant("", tool_calls=[{"function": {"name": "f", "arguments": '{"a'}}])]}, "bad tool call"),
        (PLAIN | {"tools": [{"description": "a"}]}, "bad tool definition"),
        ({"chosen": "a", "rejected": "b"}, "bad pair"),
        (PAIR | {"rejected": ""}, "empty rejected"),
    ],
)
def test_a_bad_row_is_named_by_its_line(read, record, kind):
    found = read(PLAIN, record, PLAIN)
    assert (found.contents, found.bad_places) == ([PLAIN] * 2, [(kind, "line 2")])


def test_a_mapping_settles_what_is_unknown_or_ambiguous(read, read_file):
    record = {"Frage": "Hi", "solution": "Hello", "answer": "no"}
    assert "--columns" in read(record).bad[0].fix
    assert read(record, columns=("question=frage, response=solution",)).good == [PLAIN]
    assert read(record, columns=("text=answer",)).good == [{"text": "no"}]
    assert read({"question": "Hi", "context": "x", "answer": "Hello"}, columns=("context=",)).good == [PLAIN]
    assert read_file(
        "a.csv", "Titel\nFrage;Antwort\nHi;Hello\n", columns=("prompt=Frage", "response=Antwort")
    ).good == [PLAIN]
    assert read(PLAIN, columns=("prompt=Frage",)).good == [PLAIN]
    assert "no column 'Farge'" in read(record, columns=("prompt=Farge",)).bad[0].what
    with pytest.raises(InputError, match="FIELD=COLUMN"):
        read(record, columns=("colour=Frage",))


def test_what_is_left_out_of_many_rows_is_said_once(read):
    record = {"id": 1, "question": "Hi", "answer": "Hello</s>", "topic": "greetings"}
    notices = read(record, record).notices
    assert [problem.kind for problem in notices] == ["unused columns", "end mark removed"]
    assert notices[0].what.endswith(": 'topic'")


def test_rows_read_as_prompts_keep_their_columns(read):
    @dataclass(frozen=True, kw_only=True)
    class ForRewards(SourceConfig):
        data_kind = property(lambda self: "prompt")

    found = read({"question": "Hi", "solution": 4, "level": 2}, PLAIN | {"level": 3}, config=ForRewards)
    assert found.good == [{"prompt": [user("Hi")], "solution": 4, "answer": 4, "level": 2}, PLAIN | {"level": 3}]
