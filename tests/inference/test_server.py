import functools
import json
import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import openai
import pytest

from tests.taught import GREETING, IMAGE_QUESTION, IMAGES, TOOLS
from workbench.cli import main
from workbench.config.chat import ReplySettings
from workbench.data.images import data_url
from workbench.errors import OutOfMemory
from workbench.inference.server import Server


def ask(client, text="Hello", model="taught", **options):
    return client.chat.completions.create(model=model, messages=[{"role": "user", "content": text}], **options)


def test_replies_whole_streamed_and_at_the_same_time(start, engine_name):
    client, model = start(engine_name)
    assert [one.id for one in client.models.list()] == ["taught", "base"]
    assert client.models.retrieve("taught").object == "model"

    whole = ask(client)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (GREETING, "stop")
    prompt, reply = (
        model.renderer.prompt([{"role": "user", "content": "Hello"}]),
        model.renderer.tokenizer.encode(GREETING),
    )
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(prompt), len(reply) + 1)

    *chunks, last = ask(client, stream=True, stream_options={"include_usage": True})
    assert len(chunks) > 3 and chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == GREETING
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert (last.usage.prompt_tokens, last.usage.total_tokens) == (len(prompt), whole.usage.total_tokens)
    assert [usage.prompt_tokens_details.cached_tokens for usage in (whole.usage, last.usage)] == [0, len(prompt) - 1]

    with ThreadPoolExecutor(6) as clients:
        replies = list(clients.map(lambda name: ask(client, model=name, max_tokens=30), ["taught", "base"] * 3))
    assert [one.choices[0].message.content == GREETING for one in replies] == [True, False] * 3


def test_an_agent_calls_a_tool_and_goes_on(start, engine_name):
    client, _ = start(engine_name)
    messages = [{"role": "user", "content": [{"type": "text", "text": "Weather?"}]}]
    whole = client.chat.completions.create(model="taught", messages=messages, tools=TOOLS).choices[0]
    with client.chat.completions.stream(model="taught", messages=messages, tools=TOOLS) as stream:
        streamed = stream.get_final_completion().choices[0]
    for choice in (whole, streamed):
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
        assert json.loads(call.function.arguments) == {"city": "Oslo"} and not choice.message.content

    messages += [whole.message, {"role": "tool", "tool_call_id": whole.message.tool_calls[0].id, "content": "rain"}]
    reply = client.chat.completions.create(model="taught", messages=messages, tools=TOOLS)
    assert reply.choices[0].message.content == "It rains."


def with_image(url):
    return [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": IMAGE_QUESTION}]


def test_images_come_as_data_urls_and_in_no_other_way(start, sighted, hub, tmp_path):
    client, _ = start(run=sighted)
    for answer, content in IMAGES.items():
        assert ask(client, with_image(data_url(content))).choices[0].message.content == answer

    file = tmp_path / "good.png"
    file.write_bytes(IMAGES["good"])
    for url in (str(file), file.as_uri(), f"{hub.url}/good.png"):
        with pytest.raises(openai.BadRequestError, match="data URL"):
            ask(client, with_image(url))
    with pytest.raises(openai.BadRequestError, match="data URL"):
        ask(client, [{"type": "image", "image": str(file)}])
    assert not hub.requests
    with pytest.raises(openai.BadRequestError, match="is broken"):
        ask(client, with_image(data_url(IMAGES["good"][:200])))


def test_reasoning_limits_and_stops(start):
    client, _ = start()
    message = ask(client, "3+4?").choices[0].message
    assert (message.reasoning_content, message.content) == ("Add.", "It is 7")
    deltas = [chunk.choices[0].delta for chunk in ask(client, "3+4?", stream=True)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "Add."
    assert "".join(delta.content or "" for delta in deltas) == "It is 7"

    cut = ask(client, "Weather?", tools=TOOLS, max_completion_tokens=6).choices[0]
    assert (cut.finish_reason, cut.message.tool_calls) == ("length", None)
    assert cut.message.content.startswith("<tool_call>")
    assert ask(client, stop=" dich").choices[0].message.content == "Grüß"


def test_errors_have_openais_shapes(start):
    client, _ = start()
    image = with_image(data_url(IMAGES["good"]))
    for options, kind, param, code in [
        ({"model": "other"}, openai.NotFoundError, "model", "model_not_found"),
        ({"temperature": -1}, openai.BadRequestError, "temperature", None),
        ({"max_completion_tokens": 0}, openai.BadRequestError, "max_completion_tokens", None),
        ({"n": 2}, openai.BadRequestError, "n", "unsupported_value"),
        ({"tools": [{"type": "function"}]}, openai.BadRequestError, "tools", None),
        ({"text": image}, openai.BadRequestError, "messages", None),
        ({"text": "x" * 9000, "stream": True}, openai.BadRequestError, "messages", "context_length_exceeded"),
    ]:
        with pytest.raises(kind) as raised:
            ask(client, **options)
        assert (raised.value.type, raised.value.param, raised.value.code) == ("invalid_request_error", param, code)

    with httpx.Client(base_url=str(client.base_url)) as plain:
        for body in (b"{", b"[]", b"\xff", b"[" * 100_000, b'{"model": "taught", "messages": []}'):
            response = plain.post("chat/completions", content=body)
            assert response.status_code == 400 and response.json()["error"]["message"]
        assert "/v1/chat/completions" in plain.post("embeddings").json()["error"]["message"]


def test_a_failure_or_a_client_that_leaves_frees_the_model(start):
    client, model = start()
    sample, closed = model.engine.sample, threading.Event()

    def failing(*arguments):
        yield next(sample(*arguments))
        raise OutOfMemory

    model.engine.sample = failing
    with pytest.raises(openai.InternalServerError, match="Out of memory"):
        ask(client)
    with pytest.raises(openai.APIError, match="Out of memory"):
        list(ask(client, stream=True))

    def endless(*arguments):
        first = next(sample(*arguments))
        try:
            while not closed.wait(0.01):
                yield first
        finally:
            closed.set()

    model.engine.sample = endless
    with ask(client, stream=True) as stream:
        next(stream)
    assert closed.wait(60)
    closed.clear()
    with pytest.raises(openai.APITimeoutError):
        ask(client, timeout=1)
    assert closed.wait(60)

    model.engine.sample = sample
    assert ask(client).choices[0].message.content == GREETING


def test_only_the_key_and_the_own_address_are_admitted(start):
    client, _ = start(key="sesame")
    assert client.models.list().data
    with pytest.raises(openai.AuthenticationError) as raised:
        ask(client.with_options(api_key="guess"))
    assert raised.value.code == "invalid_api_key"
    for headers in ({"Host": "elsewhere.invalid"}, {"Origin": "http://elsewhere.invalid"}, {"Origin": "null"}):
        with pytest.raises(openai.PermissionDeniedError):
            ask(client, extra_headers=headers)


def test_a_bad_address_is_refused_before_the_model_loads(capsys, monkeypatch):
    monkeypatch.delenv("WORKBENCH_API_KEY", raising=False)
    assert main(["serve", "./no-model", "--host", "0.0.0.0"]) == 2
    assert "a key is needed" in capsys.readouterr().err
    with closing(Server("127.0.0.1", 0, None, ReplySettings())) as other:
        assert main(["serve", "./no-model", "--port", re.search(r":(\d+)/", other.address)[1]]) == 2
    assert "can't listen there" in capsys.readouterr().err


def test_the_command_serves_until_interrupted(taught):
    command = [sys.executable, "-m", "workbench", "serve", "taught", "--port", "0", "--name", "mine"]
    environment = os.environ | {"WORKBENCH_API_KEY": "sesame"}
    heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job inherits ignoring it
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment, preexec_fn=heed) as process:
        try:
            address = re.search(r"http://127\.0\.0\.1:\d+/v1", process.stdout.readline())[0]
            client = openai.OpenAI(base_url=address, api_key="sesame")
            assert ask(client, model="mine").choices[0].message.content == GREETING
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0
        finally:
            process.kill()
