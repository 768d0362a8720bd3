"""The server's bounds on context, memory and wasted work."""

import platform
import threading

import anthropic
import httpx
import openai
import psutil
import pytest

from tests.inference.clients import chat, for_anthropic, user
from workbench.engines.protocol import Prefill
from workbench.inference import server
from workbench.replies.streaming import GrowingText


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
