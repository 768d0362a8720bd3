import json
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jinja2.sandbox import ImmutableSandboxedEnvironment

from workbench.replies.parsing import parse_reply, settled_part

PROPERTIES = {"path": {"type": "string"}, "line": {"type": "integer"}, "dry": {"type": "boolean"}, "text": {}}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "edit",
            "description": "Edit.",
            "parameters": {"type": "object", "properties": PROPERTIES},
        },
    }
]
ARGUMENTS = {"path": "2024", "line": 7, "dry": True, "text": "a = 1\n  b = 'é'"}


def call(arguments=ARGUMENTS):
    return {"type": "function", "function": {"name": "edit", "arguments": arguments}}


def render(name, messages, **options):
    source = Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja"
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, ensure_ascii=False)
    template = environment.from_string(source.read_text(encoding="utf-8"))
    return template.render(messages=messages, tools=TOOLS, bos_token="", eos_token="</s>", **options)


@pytest.mark.parametrize(
    ("name", "start", "end", "count"),
    [
        ("qwen2_5", "assistant\n", "<|im_end|>", 2),
        ("qwen3", "assistant\n", "<|im_end|>", 2),
        ("qwen3_5_think", "assistant\n", "<|im_end|>", 2),
        ("qwen3_coder", "assistant\n", "<|im_end|>", 2),
        ("nemotron_3_nano", "assistant\n", "<|im_end|>", 2),
        ("glm4moe", "<|assistant|>", "<|observation|>", 2),
        ("llama3_1", "assistant<|end_header_id|>", "<|eot_id|>", 1),
        ("mistral_large_4", "[/INST]", "</s>", 2),
        ("deepseekv3", "Assistant\uff5c>", "<\uff5cend", 2),
        ("deepseekv3_v5", "</think>", "<\uff5cend", 2),
    ],
)
def test_calls_are_read_back_as_real_templates_write_them(name, start, end, count):
    written = call(json.dumps(ARGUMENTS)) if name.startswith("deepseek") else call()
    reply = {"role": "assistant", "content": "", "tool_calls": [written] * count}
    text = render(name, [{"role": "user", "content": "Go."}, reply]).rpartition(start)[2].partition(end)[0]
    assert parse_reply(text, TOOLS) == {"role": "assistant", "content": "", "tool_calls": [call()] * count}


@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        ("<think>\nHm.\n</think>\n\nYes.", "Hm.", "Yes."),
        ("End with\n</think>\nand go.", None, "End with\n</think>\nand go."),
        ("<think>Cut off", "Cut off", ""),
        ("<think>\n\n</think>\n\nYes.", None, "Yes."),
        ("[THINK]Hm.[/THINK]Yes.", "Hm.", "Yes."),
        ("Write <think> and </think>.", None, "Write <think> and </think>."),
    ],
)
def test_reasoning_is_split_off(text, reasoning, content):
    message = parse_reply(text)
    assert (message.get("reasoning_content"), message["content"]) == (reasoning, content)


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>\n{"name": "edit", "arguments": {"line": ',
        '<tool_call>{"name": "edit", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "edit", "arguments": {"line": NaN}}</tool_call>',
        "<tool_call><function=edit><parameter=line>1</function></tool_call>",
        "<tool_call>" + "[" * 100_000,
        "<tool_call>hello</tool_call>",
        '{"name": "Ada", "parameters": {}}',
    ],
    ids=range(7),
)
def test_what_is_no_whole_call_stays_text(text):
    assert parse_reply(text, TOOLS) == {"role": "assistant", "content": text.strip()}


def test_a_broken_call_does_not_hide_the_next():
    message = parse_reply('Look. <tool_call>{oops}</tool_call><tool_call>{"name": "edit"}</tool_call> Done.')
    assert message["content"] == "Look. <tool_call>{oops}</tool_call> Done."
    assert message["tool_calls"] == [call({})]


def test_a_call_within_reasoning_is_not_made():
    assert "tool_calls" not in parse_reply('<think><tool_call>{"name": "edit"}</tool_call></think>No.')


PIECES = [
    "<think>",
    "<tool_call>",
    "</tool_call>",
    '{"name": "edit"}',
    "[TOOL_CALLS]",
    "[ARGS]",
    "{}",
    "<",
    "a",
    " ",
    "\n",
]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.dictionaries(st.text(max_size=4), TEXTS | st.text() | st.integers(), max_size=3))
def test_any_arguments_survive(arguments):
    text = f"<tool_call>\n{json.dumps({'name': 'edit', 'arguments': arguments})}\n</tool_call>"
    assert parse_reply(text)["tool_calls"] == [call(arguments)]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.just("") | TEXTS.map("<think>{}</think>".format), TEXTS)
def test_what_is_settled_is_never_taken_back(reasoning, rest):
    text = reasoning + rest
    whole = parse_reply(text, TOOLS)
    for length in range(len(text) + 1):
        part = settled_part(text[:length], TOOLS)
        assert all(whole.get(key, "").startswith(part[key]) for key in ("content", "reasoning_content"))


def test_plain_text_is_settled_at_once():
    assert settled_part("<think>Hm</think>One moment. <tool_c") == {
        "role": "assistant",
        "content": "One moment.",
        "reasoning_content": "Hm",
    }
