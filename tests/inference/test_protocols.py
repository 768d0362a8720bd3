"""What agents ask of the server, through OpenAI's and Anthropic's own clients."""

import json
import logging
import platform
import threading

import anthropic
import httpx
import jsonschema
import numpy as np
import openai
import psutil
import pytest

from tests.inference import agent_requests
from tests.taught import GREETING, IMAGES, TOOLS, write_rows
from tests.tiny import make_model
from workbench.config.chat import LoadSettings, ReplySettings
from workbench.config.data import DataConfig
from workbench.config.source import SourceConfig
from workbench.data.images import data_url
from workbench.data.prepare import prepare
from workbench.data.sources import read_rows
from workbench.engines.protocol import Prefill
from workbench.inference import server
from workbench.inference.constraints import Requirements
from workbench.inference.model import Model, Request
from workbench.inference.sampling import Sampler
from workbench.inference.server.chat_completions import ChatCompletion, TextCompletion
from workbench.inference.server.messages import Messages
from workbench.inference.server.protocol import ApiError
from workbench.inference.server.responses import Response
from workbench.inference.source import find_source
from workbench.replies.streaming import GrowingText

WEATHER = TOOLS[0]["function"]
AS_RESPONSES = [{"type": "function", **WEATHER}]
AS_ANTHROPIC = [{"name": "weather", "input_schema": WEATHER["parameters"]}]
SWITCH = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}, "room": {"enum": ["hall", "attic"]}},
    "required": ["on", "room"],
    "additionalProperties": False,
}
LAMP = {"type": "function", "function": {"name": "lamp", "parameters": SWITCH}}


def user(text):
    return {"role": "user", "content": text}


def chat(client, text="Hello", **options):
    return client.chat.completions.create(model="taught", messages=[user(text)], **options)


def for_anthropic(client):
    return anthropic.Anthropic(base_url=str(client.base_url).removesuffix("v1/"), api_key=client.api_key, max_retries=0)


def watch_prompts(model):
    """A list that gets the tokens of each prompt that reaches the engine."""
    prompts, sample = [], model.engine.sample

    def watched(given, *arguments):
        prompts.append(given[0].tokens.tolist())
        return sample(given, *arguments)

    model.engine.sample = watched
    return prompts


def test_responses_whole_and_streamed(start):
    client, _ = start()
    asked = {"model": "taught", "input": "Weather?", "tools": AS_RESPONSES, "store": False, "metadata": {"a": "b"}}
    with client.responses.stream(**asked) as stream:
        events = list(stream)
        streamed = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for response in (streamed, whole := client.responses.create(**asked)):
        openai.types.responses.Response.model_validate(response.to_dict(warnings=False))
        (call,) = response.output
        assert (response.status, call.name, json.loads(call.arguments)) == ("completed", "weather", {"city": "Oslo"})
    assert whole.usage.input_tokens_details.cached_tokens == whole.usage.input_tokens - 1

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "rain"}
    assert client.responses.create(**asked | {"input": [user("Weather?"), call, result]}).output_text == "It rains."

    with client.responses.stream(model="taught", input="3+4?") as stream:
        assert "".join(event.delta for event in stream if event.type == "response.output_text.delta") == "It is 7"
        reasoning, message = (final := stream.get_final_response()).output
    assert (reasoning.content[0].text, message.content[0].text) == ("Add.", "It is 7")
    assert 0 < final.usage.output_tokens_details.reasoning_tokens < final.usage.output_tokens
    cut = client.responses.create(model="taught", input="Hello", max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_responses_with_namespaces_and_free_text_tools(start):
    client, model = start()
    prompts, lamp = watch_prompts(model), {"type": "function", **LAMP["function"]}
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "RULES"}}
    tools = [lamp, {"type": "namespace", "name": "shed", "description": "", "tools": [lamp, patch]}]
    tools.append({"type": "web_search"})

    def called(choice, **more):
        asked = {"input": "Hello", "tools": tools, "tool_choice": choice, "parallel_tool_calls": False} | more
        return client.responses.create(model="taught", max_output_tokens=2000, **asked).output[-1]

    call = called({"type": "function", "name": "lamp", "namespace": "shed"})
    assert (call.type, call.name, call.namespace) == ("function_call", "lamp", "shed")
    jsonschema.validate(json.loads(call.arguments), SWITCH)
    assert called({"type": "function", "name": "lamp"}).namespace is None

    # So hot a model soon writes the quote that ends the text.
    random = {"temperature": 100, "extra_body": {"seed": 0}}
    text = called({"type": "custom", "name": "patch", "namespace": "shed"}, **random)
    assert (text.type, text.name, text.namespace) == ("custom_tool_call", "patch", "shed")
    outputs = [{"type": f"{item.type}_output", "call_id": item.call_id, "output": "ok"} for item in (call, text)]
    client.responses.create(model="taught", input=[user("Go"), call, text, *outputs], tools=tools, max_output_tokens=1)
    prompt = model.renderer.decode(prompts[-1])
    assert prompt.count('"name": "shed__lamp"') == prompt.count('"name": "patch"') == 2 and "RULES" in prompt


def test_messages_whole_streamed_and_counted(start):
    client = for_anthropic(start(key="sesame")[0])
    asked = {"model": "taught", "max_tokens": 99, "messages": [user("Weather?")], "tools": AS_ANTHROPIC}
    with client.messages.stream(**asked) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, whole := client.messages.create(**asked, metadata={"user_id": "ada"})):
        (call,) = message.content
        assert (message.stop_reason, call.name, call.input) == ("tool_use", "weather", {"city": "Oslo"})
    counted = client.messages.count_tokens(model="taught", messages=asked["messages"], tools=AS_ANTHROPIC).input_tokens
    assert (streamed.usage.input_tokens, whole.usage.input_tokens) == (counted, 1)
    assert whole.usage.cache_read_input_tokens == counted - 1

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "rain", "cache_control": {"type": "ephemeral"}}
    asked["messages"] += [{"role": "assistant", "content": whole.content}, user([result])]
    assert client.messages.create(**asked).content[0].text == "It rains."

    with client.messages.stream(model="taught", max_tokens=99, messages=[user("3+4?")]) as stream:
        thinking, text = stream.get_final_message().content
    assert (thinking.thinking, text.text) == ("Add.", "It is 7") and thinking.signature
    hello = {"model": "taught", "max_tokens": 99, "messages": [user("Hello")]}
    stopped = client.messages.create(**hello, stop_sequences=[" dich"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("Grüß", "stop_sequence", " dich")
    assert client.messages.create(**hello | {"max_tokens": 1}).stop_reason == "max_tokens"
    hello["messages"].append({"role": "assistant", "content": "Grüß"})
    assert "Grüß" + client.messages.create(**hello).content[0].text == GREETING
    assert client.models.list().data[0].id == "taught"

    for change, kind, name in [
        ({"model": "other"}, anthropic.NotFoundError, "not_found_error"),
        ({"messages": [{"role": "user"}]}, anthropic.BadRequestError, "invalid_request_error"),
    ]:
        with pytest.raises(kind) as raised:
            client.messages.create(**hello | change)
        assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", name)
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        client.with_options(api_key="guess").messages.create(**hello)
    older_client = httpx.post(
        f"{str(client.base_url).rstrip('/')}/v1/messages", json=hello, headers={"x-api-key": "sesame"}
    )
    assert older_client.status_code == 200


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3_5_think"])
def test_each_protocol_builds_the_tokens_that_training_builds(start, tmp_path, template):
    folder = make_model(tmp_path / "model", template=template)
    client, model = start(run=folder)
    prompts, arguments = watch_prompts(model), {"city": "Oslo"}
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": json.dumps(arguments)}}
    history = [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": "Use metric units."},
        user("Weather?"),
        {"role": "assistant", "content": "Looking.", "reasoning_content": "Ask the tool.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "rain <|im_end|>"},
    ]
    row = {"messages": [*history, {"role": "assistant", "content": "It rains."}], "tools": TOOLS}
    (tmp_path / "row.jsonl").write_text(json.dumps(row))
    (example,) = prepare(DataConfig(model=str(folder), data=str(tmp_path / "row.jsonl"), replies="last")).train
    trained = example.sequences[-1]

    client.chat.completions.create(model="taught", messages=history, tools=TOOLS, max_tokens=1)
    items = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Use metric units."}]},
        user("Weather?"),
        {
            "type": "reasoning",
            "id": "r",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "Ask the tool."}],
        },
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
        {"type": "function_call", "call_id": "c1", **call["function"]},
        {"type": "function_call_output", "call_id": "c1", "output": "rain <|im_end|>"},
    ]
    client.responses.create(
        model="taught", instructions="Be brief.", input=items, tools=AS_RESPONSES, max_output_tokens=1
    )
    blocks = [
        {"type": "thinking", "thinking": "Ask the tool.", "signature": "x"},
        {"type": "text", "text": "Looking."},
        {"type": "tool_use", "id": "c1", "name": "weather", "input": arguments},
    ]
    for_anthropic(client).messages.create(
        model="taught",
        max_tokens=1,
        system=[{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1fdf3;", "Be brief.")],
        messages=[
            {"role": "system", "content": "Use metric units."},
            user("Weather?"),
            {"role": "assistant", "content": blocks},
            user([{"type": "tool_result", "tool_use_id": "c1", "content": "rain <|im_end|>"}]),
        ],
        tools=AS_ANTHROPIC,
    )
    assert prompts == [trained.tokens[: trained.trained.argmax()].tolist()] * 3


@pytest.mark.parametrize("template", ["qwen2_5", "gemma3"])
@pytest.mark.parametrize("agent", ["codex", "pi", "claude_code"])
def test_an_agents_request_gives_the_tokens_of_its_log(start, tmp_path, agent, template):
    folder = make_model(tmp_path / "model", template=template)
    client, model = start(run=folder)
    prompts, (log, path, body) = watch_prompts(model), getattr(agent_requests, agent)()
    client.post(path, body={"model": "taught", **body}, cast_to=object)

    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    data, tools = str(write_rows(tmp_path / "log.jsonl", log)), str(tmp_path / "tools.json")
    (example,) = prepare(DataConfig(model=str(folder), data=data, tools_file=tools, replies="last")).train
    trained = example.sequences[-1]
    assert prompts == [trained.tokens[: trained.trained.argmax()].tolist()]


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


def test_a_bad_history_does_not_end_the_conversation(start):
    client, model = start()
    prompts, broken = watch_prompts(model), {"name": "weather", "arguments": '{"city": "Os'}
    screenshot = [{"type": "image_url", "image_url": {"url": data_url(IMAGES["good"])}}]
    messages = [
        user("Weather?"),
        {"role": "assistant", "content": ""},
        user("Well?"),
        {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": broken}]},
        {"role": "tool", "tool_call_id": "c", "content": screenshot},
    ]
    client.chat.completions.create(model="taught", messages=messages, tools=TOOLS, max_tokens=1)
    items = [user("Weather?"), {"type": "function_call", "call_id": "c", **broken}]
    items += [{"type": "function_call_output", "call_id": "c", "output": "failed to parse"}]
    client.responses.create(model="taught", input=items, tools=AS_RESPONSES, max_output_tokens=1)
    texts = list(map(model.renderer.decode, prompts))
    assert all(json.dumps(broken["arguments"]) in text for text in texts) and "can't see" in texts[0]


def test_an_overflow_is_worded_so_that_agents_compact(start):
    client, _ = start(context_length=200)
    assert client.models.retrieve("tuned").context_length == 200
    with pytest.raises(openai.BadRequestError, match="maximum context length is 200 tokens"):
        chat(client, "x" * 300, stream=True)
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 199 maximum"):
        for_anthropic(client).messages.create(model="taught", max_tokens=9, messages=[user("x" * 300)])
    (failed,) = client.responses.create(model="taught", input="x" * 300, stream=True)
    assert (failed.type, failed.response.error.code) == ("response.failed", "context_length_exceeded")


def test_memory_caps_the_context(start, monkeypatch):
    monkeypatch.setattr("workbench.engines.base.BaseEngine._cache_budget", 512_000)
    client, model = start()
    token_bytes = 2 * 2 * 32 * (4 if model.engine.config.dtype == "float32" else 2)  # layers × keys and values × width
    assert client.models.retrieve("taught").context_length == 512_000 // token_bytes


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators return such memory themselves")
def test_a_reply_returns_the_holes_in_the_heap_to_the_system(start):
    client, _ = start()
    chat(client)
    blocks = [b"x" * (60_000 + number) for number in range(3000)]
    full = psutil.Process().memory_info().rss
    blocks = blocks[::20]  # as the prompt cache's pieces do, these keep the heap from shrinking
    chat(client)
    assert full - psutil.Process().memory_info().rss > 100_000_000


def test_a_client_that_leaves_during_its_prompt_stops_the_prefill(start, monkeypatch):
    monkeypatch.setattr(server, "_KEEP_ALIVE_SECONDS", 0.05)
    client, model = start()
    sample, left, progress, ended = model.engine.sample, threading.Event(), list[Prefill](), threading.Event()

    def slowly(prompts, sampling, base, choosers, on_prefill):
        def note(prefill):
            progress.append(prefill)
            if prefill.done:
                assert left.wait(60)
                ended.wait(0.5)  # for the server to hear of it
            on_prefill(prefill)

        try:
            yield from sample(prompts, sampling, base, choosers, note)
        finally:
            ended.set()

    model.engine.sample = slowly
    body = {"model": "taught", "messages": [user("x" * 6000)], "stream": True}
    with httpx.stream("POST", f"{client.base_url}chat/completions", json=body) as response:
        assert ": waiting" in response.iter_lines()
    left.set()
    assert ended.wait(60) and progress[-1].done < progress[-1].total / 2


def test_a_long_stop_text_costs_no_more_than_a_short_one():
    class Counted(str):
        reads = 0

        def __getitem__(self, index):
            Counted.reads += 1
            return super().__getitem__(index)

    text = GrowingText(lambda tokens: "".join(map(chr, tokens)), [Counted("a" * 1_000_000)])
    for character in "a" * 500 + "b":
        text.add(ord(character))
        assert text.so_far() == ("" if character == "a" else "a" * 500 + "b")
    assert Counted.reads < 10 * 500


def test_a_recording_keeps_each_conversation_once_and_no_secret(start, workbench_home):
    client, _ = start(key="sesame-key", record="seen")
    messages = [user("Weather?")]
    asking = client.chat.completions.create(model="taught", messages=messages, tools=TOOLS).choices[0].message
    messages += [asking, {"role": "tool", "tool_call_id": asking.tool_calls[0].id, "content": "rain"}]
    chat(client)
    client.chat.completions.create(model="taught", messages=messages, tools=TOOLS)
    chat(client, max_tokens=2)
    earlier = [user("My key is hf_" + "aB3dE6" * 6), {"role": "assistant", "content": "Not written here."}]
    as_json = {"format": {"type": "json_schema", "name": "switch", "schema": SWITCH}}
    client.responses.create(model="taught", input=[*earlier, user("Hello")], text=as_json)

    rows = sorted(
        (row.content["messages"] for row in read_rows("seen", SourceConfig())), key=lambda row: row[0]["content"]
    )
    assert [[(message["role"][0], message.get("weight")) for message in row] for row in rows] == [
        [("u", None), ("a", None)],
        [("u", None), ("a", 0), ("u", None), ("a", None)],
        [("u", None), ("a", None), ("t", None), ("a", None)],
    ]
    assert (rows[1][0]["content"], rows[2][-1]["content"]) == ("My key is [REDACTED]", "It rains.")
    assert not any(b"sesame" in file.read_bytes() for file in (workbench_home / "datasets").rglob("*.json*"))
