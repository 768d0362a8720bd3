"""How a request's parameters change the reply, or are refused."""

import json
import logging

import jsonschema
import numpy as np
import openai
import pytest

from tests.inference.clients import AS_ANTHROPIC, AS_RESPONSES, LAMP, SWITCH, chat, for_anthropic, user, watch_prompts
from tests.taught import GREETING, TOOLS
from tests.tiny import make_model
from workbench.config.chat import LoadSettings, ReplySettings
from workbench.inference.constraints import Requirements
from workbench.inference.model import Model, Request
from workbench.inference.sampling import Sampler
from workbench.inference.server.chat_completions import ChatCompletion, TextCompletion
from workbench.inference.server.messages import Messages
from workbench.inference.server.protocol import ApiError
from workbench.inference.server.responses import Response
from workbench.inference.source import find_source


def test_tool_choice_and_formats_bind_a_model_that_knows_neither(start, engine_name):
    client, _ = start(engine_name)
    forced = {"type": "function", "function": {"name": "lamp"}}
    for options in ({"tools": [LAMP], "tool_choice": "required"}, {"tools": [*TOOLS, LAMP], "tool_choice": forced}):
        choice = chat(client, parallel_tool_calls=False, temperature=1, seed=0, **options).choices[0]
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "lamp")
        jsonschema.validate(json.loads(call.function.arguments), SWITCH)

    as_json = {"type": "json_schema", "name": "switch", "schema": SWITCH}
    in_messages = {"model": "taught", "max_tokens": 300, "messages": [user("Hello")]}
    for text in (
        chat(client, response_format={"type": "json_schema", "json_schema": as_json}).choices[0].message.content,
        client.responses.create(model="taught", input="Hello", text={"format": as_json}).output_text,
        for_anthropic(client).messages.create(**in_messages, output_config={"format": as_json}).content[0].text,
    ):
        jsonschema.validate(json.loads(text), SWITCH)
    assert chat(client, "Some JSON", response_format={"type": "json_object"}).choices[0].message.content == '{"a": 1}'


def test_a_call_that_the_model_begins_is_held_to_the_schema(start):
    """The model has learnt to call `weather` with a city, and the tool of that name now takes other arguments."""
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SWITCH}}]
    for constrain in (True, False):
        client, model = start(constrain=constrain)
        taught_prompt = model.renderer.prompt_sequence([user("Weather?")], TOOLS)
        model.prompt = lambda request: taught_prompt  # noqa: B023
        (call,) = chat(client, tools=tools, parallel_tool_calls=False).choices[0].message.tool_calls
        assert jsonschema.Draft7Validator(SWITCH).is_valid(json.loads(call.function.arguments)) == constrain


def test_a_batch_of_constrained_replies_equals_the_lone_ones(taught, engine_name):
    model = Model(find_source("taught"), LoadSettings(engine=engine_name))
    requests = [
        Request([user("Hello")], settings=ReplySettings(stop="dich")),
        Request([user("Hello")], None, ReplySettings(temperature=2, seed=3), Requirements(json_schema=SWITCH)),
        Request([user("3+4?")], settings=ReplySettings(max_tokens=3)),
        Request([user("Weather?")], TOOLS, requirements=Requirements("auto")),
    ]
    batch = dict(model.reply_batch(requests))
    lone = [list(model.stream(request))[-1] for request in requests]
    assert [(batch[row].text, batch[row].finish) for row in range(4)] == [(last.text, last.finish) for last in lone]
    jsonschema.validate(json.loads(batch[1].text), SWITCH)


def test_logprobs_and_plain_completions(start):
    client, model = start()
    entries = chat(client, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == GREETING
    assert all(entry.logprob == entry.top_logprobs[0].logprob > entry.top_logprobs[1].logprob for entry in entries)
    chunks = [chunk.choices[0].logprobs for chunk in chat(client, logprobs=True, stream=True)]
    assert [entry.bytes for chunk in filter(None, chunks) for entry in chunk.content] == [e.bytes for e in entries]

    prompt = model.renderer.prompt([user("Hello")])
    for given in (prompt, model.renderer.decode(prompt)):
        choice = client.completions.create(model="taught", prompt=given, max_tokens=50, logprobs=1).choices[0]
        assert (choice.text, choice.finish_reason) == (GREETING, "stop")
        np.testing.assert_allclose(choice.logprobs.token_logprobs, [entry.logprob for entry in entries], atol=1e-4)
    pieces = client.completions.create(model="taught", prompt=given, max_tokens=50, echo=True, stream=True)
    assert "".join(piece.choices[0].text for piece in pieces) == given + GREETING

    first = model.renderer.tokenizer.encode(GREETING).ids[0]
    assert not chat(client, logit_bias={first: -100}, max_tokens=9).choices[0].message.content.startswith("G")
    assert chat(client, extra_body={"repetition_penalty": 9}, max_tokens=30).choices[0].message.content != GREETING
    assert chat(client, temperature=5, extra_body={"min_p": 1}).choices[0].message.content == GREETING


def test_penalties_follow_their_definitions():
    logits = np.array([2.0, 1.9, -1.0, 0.0], np.float32)

    def written(count, prompt=(3,), **settings):
        sampler = Sampler(ReplySettings(**settings), np.array(prompt), seed=0)
        return [sampler(logits) for _ in range(count)]

    assert written(4, presence_penalty=0.5) == [0, 1, 0, 0]
    assert written(4, frequency_penalty=0.5) == [0, 1, 0, 1]
    assert written(3, prompt=[0], repetition_penalty=1.2) == [1, 0, 0]
    for settings, tokens in [({}, 4), ({"top_k": 3}, 3), ({"min_p": 0.2}, 2), ({"top_p": 0.4}, 1)]:
        drawn = np.bincount(written(2000, temperature=1, **settings), minlength=4)[[0, 1, 3, 2]] / 2000
        weights = np.exp(logits[[0, 1, 3, 2]]) * (np.arange(4) < tokens)
        np.testing.assert_allclose(drawn, weights / weights.sum(), atol=0.03)


def test_nothing_that_would_change_the_reply_is_ignored_unseen(start, caplog):
    client, _ = start()
    unenforceable = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"not": {"type": "string"}}}}
    for body, param in [
        ({"typical_p": 0.5}, "typical_p"),
        ({"guided_regex": "a"}, "guided_regex"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        ({"response_format": unenforceable}, "response_format"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"tools": [7]}, "tools"),
    ]:
        with pytest.raises(openai.BadRequestError) as raised:
            chat(client, extra_body=body)
        assert raised.value.param == param
    with pytest.raises(openai.BadRequestError, match="nothing is stored"):
        client.responses.create(model="taught", input="Hello", previous_response_id="resp_1")
    with caplog.at_level(logging.WARNING):
        assert chat(client, user="ada", store=False, metadata={}, extra_body={"mood": 1}).choices[0].message.content
    assert (
        [message for message in caplog.messages if "ignores" in message and "mood" in message] == caplog.messages != []
    )


_LEAST_BODIES = {
    ChatCompletion: {"messages": [user("Hello")]},
    TextCompletion: {"prompt": "Hello"},
    Response: {"input": "Hello"},
    Messages: {"messages": [user("Hello")]},
}


@pytest.mark.parametrize("protocol", _LEAST_BODIES)
def test_a_known_parameter_changes_the_request_or_is_refused_on_every_route(protocol):
    def read(**more):
        return protocol({"model": "any", **_LEAST_BODIES[protocol], **more}, ReplySettings()).request

    changing = {
        **{"stop": ["x"], "stop_sequences": ["x"], "logit_bias": {"5": 1}, "top_k": 3, "system": "Be brief."},
        **{"max_tokens": 3, "max_completion_tokens": 3, "max_output_tokens": 3, "tools": AS_RESPONSES},
        **{"thinking": {"type": "disabled"}, "reasoning": {"effort": "none"}, "reasoning_effort": "none"},
        **{"chat_template_kwargs": {"day": 1}, "response_format": {"type": "json_object"}, "suffix": "x"},
        **{"add_generation_prompt": False, "truncate_prompt_tokens": 9, "include_stop_str_in_output": True},
        **{"n_predict": 3, "dynatemp_range": 0.5, "top_n_sigma": 1, "lora": [{"id": 0}], "presence_context_size": 9},
    }
    if protocol is Messages:
        changing["tools"] = AS_ANTHROPIC
    for name, value in changing.items():
        try:
            changed = read(**{name: value}) != read()
        except ApiError as error:
            changed = error.param == name
        assert changed, name
    assert read(n_predict=-1, add_generation_prompt=True, dry_base=1.75, n=1, cache_prompt=True) == read()


def test_a_request_can_switch_thinking(start, tmp_path):
    client, model = start(run=make_model(tmp_path, template="qwen3_5_think"))
    prompts = watch_prompts(model)
    chat(client, max_tokens=1)
    chat(client, max_tokens=1, reasoning_effort="none")
    chat(client, max_tokens=1, extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    client.responses.create(model="taught", input="Hello", max_output_tokens=1, reasoning={"effort": "none"})
    asked = {"model": "taught", "max_tokens": 1, "messages": [user("Hello")]}
    for_anthropic(client).messages.create(**asked, thinking={"type": "disabled"})
    assert [model.renderer.decode(prompt).split()[-1] for prompt in prompts] == ["<think>", *["</think>"] * 4]
