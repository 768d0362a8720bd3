"""Every stock template's replies are read back as they were trained, and its grammar admits exactly such replies."""

import functools
import json

import jsonschema
import numpy as np
import pytest

from tests.rendering.helpers import STOCK, encode, renderer_for, reply, spans, user
from tests.tiny import make_tokenizer
from workbench.config.chat import ReplySettings
from workbench.data.render import Refusal, Renderer
from workbench.inference.constraints import Constraints, Requirements
from workbench.inference.sampling import Sampler
from workbench.replies.call_formats import make_call
from workbench.replies.parsing import opened_reasoning, parse_reply, settled_part

TEXT = {"type": "string", "description": "Text"}
CHANGE = {"type": "object", "properties": {"old": TEXT}, "required": ["old"], "additionalProperties": False}
EDIT = {
    "type": "object",
    "properties": {
        "dry": {"type": "boolean", "description": "Only try"},
        "path": TEXT,
        "line": {"type": "integer", "description": "Where"},
        "mode": TEXT | {"enum": ["fast", "safe"]},
        "changes": {"type": "array", "description": "What", "items": CHANGE},
    },
    "required": ["path", "line"],
    "additionalProperties": False,
}
SCHEMAS = {"edit": EDIT, "edit_all": {"type": "object", "properties": {}, "additionalProperties": False}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Edits", "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
ARGUMENTS = {"path": "2024", "dry": True, "line": 7, "mode": "safe", "changes": [{"old": "a = 1"}]}
AWKWARD = {"path": 'L\'Orient "é" (a, b=1)\n  \\n {c}', "line": -1}
UNESCAPED = ("lfm2_2_5", "lfm2_2_5_v2", "lfm2_2_5_vl_v2")
# These write nested values as Python does, where the grammar asks for JSON. The parser reads both.
PYTHON_VALUES = (*UNESCAPED, "qwen3_coder_v2")

stock = functools.lru_cache(1)(renderer_for)
every_template = pytest.mark.parametrize("name", STOCK, scope="module")
# One for each way of writing calls or of opening the reasoning.
SYNTAXES = "qwen2_5 qwen3 qwen3_5_think glm4_7 glm4moe gemma4 gptoss inkling lfm2_2_5_v3 llama3_1 mistral_large_4"
SYNTAXES += " muse_glimmer olmo3_instruct deepseekv4_1_flash nemotron_3_nano laguna cohere2"


def calling(renderer, *arguments, **more):
    calls = [make_call("edit" if given else "edit_all", given) for given in arguments]
    return reply("", tool_calls=calls if renderer.writes_parallel_calls else calls[:1], **more)


def trained(renderer, message):
    """The prompt and the tokens of a reply."""
    (sequence,) = encode(renderer, [user("Go."), message], TOOLS)
    ((start, end),) = spans(sequence)
    return sequence.truncated(start), sequence.tokens[start:end].tolist()


def admits(renderer, requirements, message):
    prompt, tokens = trained(renderer, message)
    constraint = Constraints(renderer).for_reply(requirements, TOOLS, renderer.replies.opening(prompt))
    for token in tokens:
        constraint.mask(scores := np.zeros(renderer.tokenizer.get_vocab_size()))
        if scores[token]:
            return False
        constraint.accept(token)
    return True


@every_template
def test_calls_and_reasoning_are_read_back(name):
    renderer = stock(name)
    assert renderer.replies.reads_calls
    messages = [calling(renderer, ARGUMENTS, {}), reply("Say </think> and go.", reasoning_content="Hm.")]
    for message in messages + ([] if name in UNESCAPED else [calling(renderer, AWKWARD)]):
        text = renderer.decode_reply(*trained(renderer, message))
        assert parse_reply(text, TOOLS) == message
        for length in range(0, len(text), 3):
            part = settled_part(text[:length], TOOLS)
            assert all(message.get(key, "").startswith(part[key]) for key in ("content", "reasoning_content"))


@every_template
def test_the_grammar_admits_the_calls_that_training_teaches(name):
    renderer = stock(name)
    arguments = {key: value for key, value in ARGUMENTS.items() if key != "changes" or name not in PYTHON_VALUES}
    assert admits(renderer, Requirements("required"), calling(renderer, arguments, {}))


@pytest.mark.parametrize("name", SYNTAXES.split())
def test_the_grammar_refuses_what_breaks_the_schema(name):
    renderer, auto = renderer_for(name), Requirements("auto")
    assert admits(renderer, auto, calling(renderer, AWKWARD, reasoning_content="Hm."))
    assert admits(renderer, auto, reply("Done."))
    for wrong in ({"path": "a"}, ARGUMENTS | {"line": "x"}, ARGUMENTS | {"mode": "x"}, ARGUMENTS | {"other": 1}):
        assert not admits(renderer, auto, calling(renderer, wrong))
    assert not admits(renderer, Requirements("required"), reply("Done."))
    assert not admits(renderer, Requirements("required", ("edit_all",)), calling(renderer, ARGUMENTS))

    as_json = Requirements(json_schema=CHANGE)
    assert admits(renderer, as_json, reply('{"old": "a"}'))
    assert admits(renderer, as_json, reply('{\n  "old": "a"\n}'))
    assert not admits(renderer, as_json, reply('{"new": "a"}'))


@pytest.mark.parametrize("name", SYNTAXES.split())
def test_random_logits_still_give_valid_calls(name):
    renderer, random = renderer_for(name), np.random.default_rng(0)
    prompt, constraints = renderer.prompt_sequence([user("Go.")], TOOLS), Constraints(renderer)
    syntax = renderer.replies.call_syntax
    string_end = renderer.encoder.tokens(syntax.quote or syntax.value_end.strip()).tolist()
    schema = EDIT | {"properties": EDIT["properties"] | {"changes": {"type": "array", "items": {"type": "boolean"}}}}
    tools = [{"type": "function", "function": {"name": "edit", "parameters": schema}}]
    for seed in range(3):
        requirements = Requirements("required", parallel_calls=False)
        constraint = constraints.for_reply(requirements, tools, renderer.replies.opening(prompt))
        sampler, tokens = Sampler(ReplySettings(temperature=1), prompt.tokens, seed, constraint), []
        while not tokens or tokens[-1] not in renderer.stop_tokens:
            logits = random.normal(size=renderer.tokenizer.get_vocab_size())
            logits[list(renderer.tokenizer.get_added_tokens_decoder())] += 2
            if (place := len(tokens) % 50) < len(string_end):  # by chance alone, no string would end
                logits[string_end[place]] += 30
            tokens.append(sampler(logits))
        text = renderer.decode_reply(prompt, tokens)
        assert "tool_calls" in parse_reply(text, tools), text
        (call,) = parse_reply(text, tools)["tool_calls"]
        jsonschema.validate(call["function"]["arguments"], schema)


def test_a_template_that_does_not_escape_is_read_leniently_and_reported():
    renderer = renderer_for("lfm2_2_5")
    message = calling(renderer, {"path": "L'Orient", "line": 1})
    assert "doesn't escape" in renderer.lay_out([user("Go."), message], TOOLS)[1].pop()
    assert parse_reply(renderer.decode_reply(*trained(renderer, message)), TOOLS) == message
    with pytest.raises(Refusal, match="read back changed"):
        renderer.lay_out([user("Go."), calling(renderer, {"path": "C:\\new"})], TOOLS)


ODD_CALLS = STOCK["qwen2_5"].replace("<tool_call>", "<invoke>").replace("</tool_call>", "</invoke>")
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": {"open": "<invoke>", "close": "</invoke>", "repeats": True, "content": "json"}
        | {"transform": {"type": "function", "function": "{content}"}},
        "content": {"content": "text"},
    },
}


@pytest.mark.parametrize("described", [False, True])
def test_unknown_calls_are_read_by_the_models_description_or_replaced(tmp_path, described):
    folder = make_tokenizer(tmp_path / "model")
    (folder / "chat_template.jinja").write_text(ODD_CALLS)
    if described:
        config = json.loads((folder / "tokenizer_config.json").read_text())
        (folder / "tokenizer_config.json").write_text(json.dumps(config | {"response_template": RESPONSE_TEMPLATE}))
    first = Renderer.load(folder)
    first.save(tmp_path / "saved")
    assert any("can't be read back" in notice for notice in first.notices) != described
    for renderer in (first, Renderer.load(tmp_path / "saved")):
        prompt, tokens = trained(renderer, message := calling(renderer, AWKWARD))
        assert ("<invoke>" in renderer.decode(tokens)) == described
        assert parse_reply(renderer.decode_reply(prompt, tokens), TOOLS) == message
        assert admits(renderer, Requirements("auto"), message)


@every_template
def test_thinking_off_leaves_no_reasoning_open_and_trains_none(name):
    renderer = renderer_for(name, thinking_mode="off")
    prompt, tokens = trained(renderer, reply("Yes.", reasoning_content="Hm."))
    assert prompt.tokens.tolist() == renderer.prompt([user("Go.")], TOOLS)
    assert not opened_reasoning(renderer.decode(prompt.tokens))
    assert parse_reply(renderer.decode_reply(prompt, tokens)) == reply("Yes.")


@pytest.mark.parametrize(
    ("name", "mode", "ending"),
    [
        ("qwen3_5_think", "auto", "<think>\n"),
        ("qwen3_5_think", "off", "<think>\n\n</think>\n\n"),
        ("qwen3_5_nothink", "auto", "</think>\n\n"),
        ("qwen3_5_nothink", "on", "<think>\n"),
        ("qwen3_thinking_2507", "off", "<think>\n\n</think>\n\n"),  # it has no switch
    ],
)
def test_thinking_reaches_the_template_and_is_saved_with_it(tmp_path, name, mode, ending):
    Renderer.load(make_tokenizer(tmp_path / "model", name), thinking=mode).save(tmp_path / "saved")
    saved = Renderer.load(tmp_path / "saved")
    for renderer in (saved, renderer_for((tmp_path / "saved" / "chat_template.jinja").read_text())):
        assert renderer.decode(renderer.prompt([user("Go.")])).endswith(ending)
    thinking = Renderer.load(tmp_path / "saved", thinking="on")
    assert thinking.decode(thinking.prompt([user("Go.")])).endswith("<think>\n")
