"""Anthropic's Messages API, which Claude Code speaks."""

import itertools
import json
import re

from workbench.config.chat import ReplySettings
from workbench.data.schemas.messages import text_of
from workbench.engines.protocol import Prefill
from workbench.inference.model import Request
from workbench.inference.server.protocol import (
    Answer,
    ApiError,
    Delta,
    Exchange,
    Json,
    Parameters,
    malformed,
    new_id,
    read_format,
    read_messages,
    read_tool_definitions,
    repaired_arguments,
    warn_once,
    with_tools,
)

# Claude Code starts its system prompt with this line. It differs in each request, so no prefix would ever be cached.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\s*")
_CHOICES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    405: "invalid_request_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_SIGNATURE = "unsigned"  # clients drop a thinking block that has none


class Messages(Exchange):
    path = "/v1/messages"

    def read(self, given: Parameters, defaults: ReplySettings) -> Request:
        given.only("mcp_servers", [])
        given.only("container")
        if given.get("context_management"):
            warn_once("Requests ask the server to edit their context. It shows the model the whole conversation.")
        self._id, self._blocks, self._open = new_id("msg_"), 0, ""
        with malformed("system"):
            system = _system(given.get("system", str | list, ""))
        with malformed("messages"):
            messages = read_messages([_repaired(message) for message in given.get("messages", list, [])], "messages")
        messages = _results_in_order(messages)
        # A last message of the assistant's is the start of the reply.
        begun = messages.pop() if messages[-1]["role"] == "assistant" and len(messages) > 1 else {"content": ""}
        switch = given.section("thinking").get("type", str)
        output = given.section("output_config")
        request = Request(
            [*system, *messages],
            settings=given.settings(defaults, {"max_tokens": "max_tokens", "stop_sequences": "stop"}),
            requirements=read_format(output.get("format", dict) or given.get("output_format", dict), "output_config"),
            thinking="off" if begun["content"] else {"disabled": "off", "enabled": "on"}.get(switch, "auto"),
            text=text_of(begun["content"]),
        )
        choice = given.section("tool_choice")
        kind = choice.get("type", str, "auto")
        names = [choice.get("name", str)] if kind == "tool" else None
        parallel = not choice.get("disable_parallel_tool_use", bool)
        tools = read_tool_definitions(given.get("tools", list, []), ("custom", None))
        return with_tools(request, tools, _CHOICES.get(kind, kind), names, parallel)

    def whole(self, answer: Answer) -> Json:
        blocks: list[Json] = []
        if answer.reasoning:
            blocks.append({"type": "thinking", "thinking": answer.reasoning, "signature": _SIGNATURE})
        if answer.content:
            blocks.append({"type": "text", "text": answer.content})
        blocks += [_tool_use(call["name"], call["arguments"]) for call in answer.calls]
        reply = answer.reply
        return self._message(blocks, _usage(reply.prompt_tokens, reply.cached_tokens, reply.tokens)) | _ending(answer)

    def begin(self, prefill: Prefill) -> list[Json]:
        return [{"type": "message_start", "message": self._message([], _usage(prefill.total, prefill.cached, 0))}]

    def keep_alive(self) -> list[Json]:
        return [{"type": "ping"}]

    def delta(self, delta: Delta) -> list[Json]:
        events = []
        for kind, text in (("thinking", delta.reasoning), ("text", delta.content)):
            if text and self._open != kind:
                signature = {"signature": ""} if kind == "thinking" else {}
                events += self._start_block({"type": kind, kind: "", **signature})
            if text:
                events.append(self._block_delta({"type": f"{kind}_delta", kind: text}))
        return events

    def end(self, answer: Answer) -> list[Json]:
        events, reply = [], answer.reply
        for call in answer.calls:
            events += self._start_block(_tool_use(call["name"], {}))
            arguments = json.dumps(call["arguments"], ensure_ascii=False)
            events.append(self._block_delta({"type": "input_json_delta", "partial_json": arguments}))
        usage = _usage(reply.prompt_tokens, reply.cached_tokens, reply.tokens)
        ending = {"type": "message_delta", "delta": _ending(answer), "usage": usage}
        return [*events, *self._stop_block(), ending, {"type": "message_stop"}]

    @staticmethod
    def error_body(error: ApiError) -> Json:
        return {
            "type": "error",
            "error": {"type": _ERROR_TYPES.get(error.status, "api_error"), "message": error.message},
        }

    def _message(self, content: list[Json], usage: Json) -> Json:
        about = {"id": self._id, "type": "message", "role": "assistant", "model": self.model}
        return about | {"content": content, "stop_reason": None, "stop_sequence": None, "usage": usage}

    def _start_block(self, block: Json) -> list[Json]:
        events, self._open = self._stop_block(), block["type"]
        return [*events, {"type": "content_block_start", "index": self._blocks, "content_block": block}]

    def _block_delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._blocks, "delta": delta}

    def _stop_block(self) -> list[Json]:
        if not self._open:
            return []
        signature = {"type": "signature_delta", "signature": _SIGNATURE}
        events = [self._block_delta(signature)] if self._open == "thinking" else []
        events.append({"type": "content_block_stop", "index": self._blocks})
        self._blocks, self._open = self._blocks + 1, ""
        return events


def _system(given: str | list[Json]) -> list[Json]:
    texts = [given] if isinstance(given, str) else [block["text"] for block in given]
    parts = [{"type": "text", "text": kept} for text in texts if (kept := _BILLING_LINE.sub("", text))]
    return read_messages([{"role": "system", "content": parts}], "system") if parts else []


def _repaired(message: Json) -> Json:
    if not isinstance(message["content"], list):
        return message
    blocks = [
        block | {"input": repaired_arguments(block.get("input"))} if block.get("type") == "tool_use" else block
        for block in message["content"]
    ]
    return message | {"content": blocks}


def _results_in_order(messages: list[Json]) -> list[Json]:
    """Claude Code's results come as their calls finish. As in its logs, they get the calls' order, by which templates
    that show no ids pair them."""
    ordered: list[Json] = []
    for are_results, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        calls = ordered[-1].get("tool_calls", ()) if are_results and ordered else ()
        places = {call["id"]: place for place, call in enumerate(calls) if "id" in call}
        ordered += sorted(group, key=lambda message: places.get(message.get("tool_call_id"), len(places)))
    return ordered


def _tool_use(name: str, arguments: Json) -> Json:
    return {"type": "tool_use", "id": new_id("toolu_"), "name": name, "input": arguments}


def _ending(answer: Answer) -> Json:
    if answer.reply.finish == "length":
        reason = "max_tokens"
    elif answer.reply.stop_text:
        reason = "stop_sequence"
    else:
        reason = "tool_use" if answer.calls else "end_turn"
    return {"stop_reason": reason, "stop_sequence": answer.reply.stop_text}


def _usage(prompt_tokens: int, cached: int, written: int) -> Json:
    """Here `input_tokens` counts only those that were not cached."""
    return {
        "input_tokens": prompt_tokens - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": written,
    }
