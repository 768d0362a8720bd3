"""What agents ask of the server, through OpenAI's and Anthropic's own clients."""

import json

import anthropic
import httpx
import jsonschema
import openai
import pytest

from tests.inference import agent_requests
from tests.inference.clients import AS_ANTHROPIC, AS_RESPONSES, LAMP, SWITCH, for_anthropic, user, watch_prompts
from tests.taught import GREETING, IMAGES, TOOLS, write_rows
from tests.tiny import make_model
from workbench.config.data import DataConfig
from workbench.data.images import data_url
from workbench.data.prepare import prepare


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
