"""OpenAI's chat completions, which pi and OpenCode speak, and its older completions of plain text."""

import dataclasses
import itertools
import json
import time

from workbench.config.chat import ReplySettings
from workbench.engines.protocol import Prefill
from workbench.inference.conversation import Reply
from workbench.inference.model import Request
from workbench.inference.server.protocol import (
    Answer,
    Delta,
    Exchange,
    Json,
    Parameters,
    Token,
    malformed,
    new_id,
    read_format,
    read_messages,
    read_tool_definitions,
    repaired_arguments,
    thinking_for,
    with_tools,
)

_MOST_RIVALS = 20


class _Choices(Exchange):
    """What both kinds of completion share: one choice in an envelope, and the usage at the end."""

    last_line, names_events = "data: [DONE]\n\n", False
    _id_prefix: str
    _whole_kind: str
    _chunk_kind: str

    def _read_shared(self, given: Parameters, defaults: ReplySettings) -> Request:
        self._id, self._created = new_id(self._id_prefix), int(time.time())
        self._with_usage = given.section("stream_options").get("include_usage", bool, False)
        spellings = {"stop": "stop", "max_tokens": "max_tokens", "max_completion_tokens": "max_tokens"}
        with malformed("logit_bias"):
            bias = {int(token): float(value) for token, value in given.get("logit_bias", dict, {}).items()}
        if not all(-100 <= value <= 100 for value in bias.values()):
            raise given.refusal("logit_bias", "must have values from -100 to 100")
        requirements = read_format(given.get("response_format", dict), "response_format")
        return Request([], None, given.settings(defaults, spellings), requirements, logit_bias=bias)

    def _whole(self, choice: Json, reply: Reply) -> Json:
        return self._envelope(self._whole_kind, [{"index": 0, **choice}]) | {"usage": _usage(reply)}

    def _chunk(self, choice: Json) -> Json:
        return self._envelope(self._chunk_kind, [{"index": 0, "finish_reason": None, **choice}])

    def _usage_chunks(self, reply: Reply) -> list[Json]:
        return [self._envelope(self._chunk_kind, []) | {"usage": _usage(reply)}] if self._with_usage else []

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {"id": self._id, "object": kind, "created": self._created, "model": self.model, "choices": choices}


class ChatCompletion(_Choices):
    path = "/v1/chat/completions"
    _id_prefix, _whole_kind, _chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def read(self, given: Parameters, defaults: ReplySettings) -> Request:
        for name, *supported in [("modalities", ["text"]), ("verbosity", "medium")]:
            given.only(name, *supported)
        for name in ("audio", "web_search_options"):
            given.only(name)
        variables = dict(given.get("chat_template_kwargs", dict, {}))
        switch = variables.pop("enable_thinking", given.get("enable_thinking", bool))
        # Agents spell the switch as the provider that they take this server for does.
        reasoning, kind = given.section("reasoning"), given.section("thinking").get("type", str)
        if switch is None:
            switch = {"enabled": True, "disabled": False}.get(kind, reasoning.get("enabled", bool))
        thinking = thinking_for(given.get("reasoning_effort", str) or reasoning.get("effort", str))
        rivals = read_rivals(given, "top_logprobs")
        with malformed("messages"):
            messages = [self._repaired(message) for message in given.get("messages", list, [])]
        request = dataclasses.replace(
            self._read_shared(given, defaults),
            messages=read_messages(messages, "messages"),
            thinking=thinking if switch is None else "on" if switch else "off",
            variables=variables,
            top_logprobs=(rivals or 0) if given.get("logprobs", bool) else None,
        )
        tools = read_tool_definitions(given.get("tools", list, []), ("function", "custom", None))
        with malformed("tool_choice"):
            self._free_text = {tool["custom"]["name"] for tool in given.get("tools", list, []) if "custom" in tool}
            choice, names = _tool_choice(given.get("tool_choice", str | dict, "auto"))
        return with_tools(request, tools, choice, names, given.get("parallel_tool_calls", bool, True))

    def whole(self, answer: Answer) -> Json:
        message: Json = {"role": "assistant", "content": answer.content}
        if answer.reasoning:
            message["reasoning_content"] = answer.reasoning
        if answer.calls:
            message |= {"content": answer.content or None, "tool_calls": list(map(self._call, answer.calls))}
        choice = {"message": message, "logprobs": self._logprobs(answer.tokens), "finish_reason": _finish(answer)}
        return self._whole(choice, answer.reply)

    def begin(self, prefill: Prefill) -> list[Json]:
        return [self._chunk({"delta": {"role": "assistant", "content": ""}})]

    def delta(self, delta: Delta) -> list[Json]:
        parts = {"reasoning_content": delta.reasoning, "content": delta.content}
        new = {key: text for key, text in parts.items() if text}
        return [self._chunk({"delta": new, "logprobs": self._logprobs(delta.tokens)})]

    def end(self, answer: Answer) -> list[Json]:
        calls = [self._call(call) | {"index": index} for index, call in enumerate(answer.calls)]
        chunks = [self._chunk({"delta": {"tool_calls": calls}})] if calls else []
        return [
            *chunks,
            self._chunk({"delta": {}, "finish_reason": _finish(answer)}),
            *self._usage_chunks(answer.reply),
        ]

    @staticmethod
    def _repaired(message: Json) -> Json:
        calls = []
        for call in message.get("tool_calls") or ():
            function = call.get("function") or call["custom"]
            arguments = {"input": function["input"]} if "custom" in call else function.get("arguments")
            repaired = {"name": function.get("name") or "unknown", "arguments": repaired_arguments(arguments)}
            calls.append({"id": call.get("id"), "function": repaired})
        return message | {"tool_calls": calls} if calls else message

    def _call(self, call: Json) -> Json:
        if call["name"] in self._free_text:
            custom = {"name": call["name"], "input": str(call["arguments"].get("input", ""))}
            return {"id": new_id("call_"), "type": "custom", "custom": custom}
        function = {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)}
        return {"id": new_id("call_"), "type": "function", "function": function}

    def _logprobs(self, tokens: list[Token]) -> Json | None:
        return None if self.request.top_logprobs is None else {"content": list(map(logprob_entry, tokens))}


class TextCompletion(_Choices):
    path = "/v1/completions"
    _id_prefix, _whole_kind, _chunk_kind = "cmpl-", "text_completion", "text_completion"

    def read(self, given: Parameters, defaults: ReplySettings) -> Request:
        prompt, rivals = given.get("prompt", str | list, ""), read_rivals(given, "logprobs")
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            if len(prompt) > 1:
                raise given.refusal("prompt", "must be one text or one list of tokens", "unsupported_value")
            prompt = prompt[0]
        self._echo, self._offset = "", 0
        if given.get("echo", bool):
            if rivals is not None or not isinstance(prompt, str):
                raise given.refusal("echo", "is supported only for a text, without logprobs", "unsupported_value")
            self._echo = prompt
        return dataclasses.replace(self._read_shared(given, defaults), text=prompt, top_logprobs=rivals)

    def whole(self, answer: Answer) -> Json:
        choice = {"text": self._echo + answer.content, "logprobs": self._logprobs(answer.tokens)}
        return self._whole(choice | {"finish_reason": answer.reply.finish}, answer.reply)

    def begin(self, prefill: Prefill) -> list[Json]:
        return [self._chunk({"text": self._echo})] if self._echo else []

    def delta(self, delta: Delta) -> list[Json]:
        return [self._chunk({"text": delta.content, "logprobs": self._logprobs(delta.tokens)})]

    def end(self, answer: Answer) -> list[Json]:
        return [self._chunk({"text": "", "finish_reason": answer.reply.finish}), *self._usage_chunks(answer.reply)]

    def _logprobs(self, tokens: list[Token]) -> Json | None:
        if self.request.top_logprobs is None:
            return None
        *offsets, self._offset = itertools.accumulate((len(token.text) for token in tokens), initial=self._offset)
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [{rival.text: rival.logprob for rival in reversed(token.rivals)} for token in tokens],
            "text_offset": offsets,
        }


def read_rivals(given: Parameters, name: str) -> int | None:
    """How many of the likeliest tokens are wanted beside each one."""
    count = given.get(name, int)
    if count is not None and not 0 <= count <= _MOST_RIVALS:
        raise given.refusal(name, f"must be from 0 to {_MOST_RIVALS}")
    return None if count is None else int(count)


def logprob_entry(token: Token) -> Json:
    """As chat completions and responses list a token."""

    def described(candidate: Token) -> Json:
        return {"token": candidate.text, "logprob": candidate.logprob, "bytes": list(candidate.piece)}

    return described(token) | {"top_logprobs": list(map(described, token.rivals))}


def _tool_choice(given: str | Json) -> tuple[str, list[str] | None]:
    if isinstance(given, str):
        return given, None
    if given["type"] == "allowed_tools":
        allowed = given["allowed_tools"]
        return allowed["mode"], [str(tool[tool["type"]]["name"]) for tool in allowed["tools"]]
    return "required", [str(given[given["type"]]["name"])]


def _finish(answer: Answer) -> str | None:
    return "tool_calls" if answer.calls and answer.reply.finish == "stop" else answer.reply.finish


def _usage(reply: Reply) -> Json:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.tokens,
        "total_tokens": reply.prompt_tokens + reply.tokens,
        "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
    }
