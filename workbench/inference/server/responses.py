"""OpenAI's Responses API, which Codex speaks. Nothing is stored, so each request brings the whole conversation."""

import itertools
import json
import time

from workbench.config.chat import ReplySettings
from workbench.engines.protocol import Prefill
from workbench.inference.model import Request
from workbench.inference.server.chat_completions import logprob_entry, read_rivals
from workbench.inference.server.protocol import (
    Answer,
    ApiError,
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
    warn_once,
    with_tools,
)

_AGENT_MAX_TOKENS = 8192  # Codex names no limit, and a file doesn't fit in chat's default
_CALLS = ("function_call", "custom_tool_call")
_READ_ITEMS = ("message", "reasoning", *_CALLS, "function_call_output", "custom_tool_call_output")
_ECHOED = ("instructions", "metadata", "temperature", "top_p", "max_output_tokens", "text")


class Response(Exchange):
    path = "/v1/responses"

    def read(self, given: Parameters, defaults: ReplySettings) -> Request:
        for name in ("previous_response_id", "conversation", "prompt"):
            if given.get(name):
                raise given.refusal(name, "is not supported: nothing is stored, so send the whole conversation")
        for name, supported in [("background", False), ("truncation", "disabled"), ("context_management", [])]:
            given.only(name, supported)
        given.get("max_tool_calls")  # counts hosted tools, of which there are none
        if defaults.max_tokens == ReplySettings().max_tokens:
            defaults = defaults.replace(max_tokens=_AGENT_MAX_TOKENS)
        text, rivals = given.section("text"), read_rivals(given, "top_logprobs")
        if text.get("verbosity", str, "medium") != "medium":
            warn_once("Requests set text.verbosity, for which a chat template has no setting.")
        if "message.output_text.logprobs" in given.get("include", list, []):
            rivals = rivals or 0
        with malformed("tools"):
            flat_tools = self._flatten_tools(given.get("tools", list, []))
        with malformed("input"):
            items = self._items(given.get("instructions", str), given.get("input", str | list, []))
        request = Request(
            read_messages(items, "input"),
            settings=given.settings(defaults, {"max_output_tokens": "max_tokens"}),
            requirements=read_format(text.get("format", dict), "text.format"),
            thinking=thinking_for(given.section("reasoning").get("effort", str)),
            top_logprobs=rivals,
        )
        choice, parallel = given.get("tool_choice", str | dict, "auto"), given.get("parallel_tool_calls", bool, True)
        self._envelope = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "tools": given.get("tools", list, []),
            "tool_choice": choice,
            "parallel_tool_calls": parallel,
            **{name: given.get(name) for name in _ECHOED},
        }
        self._numbers, self._output = itertools.count(), list[Json]()
        self._open: Json | None = None  # the item whose text is being streamed
        self._pieces, self._tokens = list[str](), list[Token]()
        with malformed("tool_choice"):
            mode, names = self._tool_choice(choice)
        tools = read_tool_definitions(flat_tools, ("function", "custom"))
        return with_tools(request, tools, mode, names, parallel)

    def whole(self, answer: Answer) -> Json:
        self.delta(Delta(answer.reasoning, answer.content, answer.tokens))
        return self.end(answer)[-1]["response"]

    def begin(self, prefill: Prefill) -> list[Json]:
        return [self._event("created", response=self._response("in_progress")), *self.keep_alive()]

    def keep_alive(self) -> list[Json]:
        # Codex counts only events as signs of life. This one is sent again and again, so it leaves the tools out.
        return [self._event("in_progress", response=self._response("in_progress") | {"tools": []})]

    def delta(self, delta: Delta) -> list[Json]:
        events = []
        self._tokens += delta.tokens
        for kind, text in (("reasoning", delta.reasoning), ("message", delta.content)):
            if not text:
                continue
            if not self._open or self._open["type"] != kind:
                events += [*self._close_item(), *self._open_item(kind)]
            self._pieces.append(text)
            if kind == "reasoning":
                events.append(self._event("reasoning_text.delta", **self._place(), delta=text))
            else:
                logprobs = list(map(logprob_entry, delta.tokens))
                events.append(self._event("output_text.delta", **self._place(), delta=text, logprobs=logprobs))
        return events

    def end(self, answer: Answer) -> list[Json]:
        reply = answer.reply
        status = "completed" if reply.finish == "stop" else "incomplete"
        events = self._close_item(status)
        for call in answer.calls:
            events += self._call_events(call)
        response = self._response(status)
        response["usage"] = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.tokens,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": reply.prompt_tokens + reply.tokens,
        }
        if status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        return [*events, self._event(status, response=response)]

    def failure(self, error: ApiError) -> list[Json]:
        cause = {"code": error.code or "server_error", "message": error.message}
        return [self._event("failed", response=self._response("failed") | {"error": cause})]

    def refuses_in_stream(self, error: ApiError) -> bool:
        """Codex compacts its conversation only after such an event."""
        return error.code == "context_length_exceeded"

    # Reading.

    def _flatten_tools(self, given: list[Json]) -> list[Json]:
        """The model knows a namespace's tools by their own names, as in Codex's logs, unless two have the same."""
        self._tools: dict[str, Json] = {}  # by the model's name for it: a tool's `type`, `name` and `namespace`
        flat = []
        for entry in given:
            namespace = entry["name"] if entry["type"] == "namespace" else None
            for tool in entry["tools"] if namespace else [entry]:
                if tool["type"] in ("function", "custom"):
                    name = f"{namespace}__{tool['name']}" if tool["name"] in self._tools else tool["name"]
                    self._tools[name] = {"type": tool["type"], "name": tool["name"], "namespace": namespace}
                    tool = tool | {"name": name}
                flat.append(tool)
        return flat

    def _model_name(self, item: Json) -> str:
        """Of the tool that a call or a `tool_choice` names."""
        wanted = item.get("namespace"), item.get("name")
        known = (name for name, tool in self._tools.items() if (tool["namespace"], tool["name"]) == wanted)
        return next(known, str(item.get("name") or "unknown"))

    def _items(self, instructions: str | None, given: str | list[Json]) -> list[Json]:
        items: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
        listed: list[Json] = [{"role": "user", "content": given}] if isinstance(given, str) else given
        for item in listed:
            kind = item.get("type", "message")
            if kind == "item_reference":
                raise ApiError(400, "Nothing is stored, so send the item itself in place of a reference.", "input")
            if kind not in _READ_ITEMS:
                warn_once(f"Conversations have items of type {kind!r}, which the model is not shown.")
                continue
            if kind in _CALLS:
                item = item | {"name": self._model_name(item)}
            if kind == "function_call":
                item["arguments"] = repaired_arguments(item.get("arguments"))
            items.append(item)
        return items

    def _tool_choice(self, given: str | Json) -> tuple[str, list[str] | None]:
        if isinstance(given, str):
            return given, None
        if given["type"] == "allowed_tools":
            return given["mode"], list(map(self._model_name, given["tools"]))
        return "required", [self._model_name(given)]

    # Writing.

    def _open_item(self, kind: str) -> list[Json]:
        self._pieces = []
        if kind == "reasoning":
            self._open = {"type": kind, "id": new_id("rs_"), "summary": [], "content": []}
        else:
            self._open = {"type": kind, "id": new_id("msg_"), "role": "assistant", "content": []}
        item = self._open | {"status": "in_progress"}
        added = self._event("output_item.added", output_index=len(self._output), item=item)
        return [added, self._event("content_part.added", **self._place(), part=self._part())]

    def _close_item(self, status: str = "completed") -> list[Json]:
        if not self._open:
            return []
        part, place = self._part(), self._place()
        done = {key: part[key] for key in ("text", "logprobs") if key in part}
        events = [
            self._event(f"{part['type']}.done", **place, **done),
            self._event("content_part.done", **place, part=part),
        ]
        item, self._open = self._open | {"content": [part], "status": status}, None
        return [*events, self._finish_item(item)]

    def _part(self) -> Json:
        assert self._open
        text = "".join(self._pieces)
        if self._open["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        logprobs = list(map(logprob_entry, self._tokens)) if text else []
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def _call_events(self, call: Json) -> list[Json]:
        tool = self._tools.get(call["name"], {"type": "function", "name": call["name"], "namespace": None})
        if tool["type"] == "custom":
            kind, key, text = "custom_tool_call", "input", str(call["arguments"].get("input", ""))
        else:
            kind, key, text = "function_call", "arguments", json.dumps(call["arguments"], ensure_ascii=False)
        item = {"type": kind, "id": new_id("fc_"), "call_id": new_id("call_"), "name": tool["name"]}
        if tool["namespace"]:
            item["namespace"] = tool["namespace"]
        index = len(self._output)
        return [
            self._event("output_item.added", output_index=index, item=item | {key: "", "status": "in_progress"}),
            self._event(f"{kind}_{key}.delta", item_id=item["id"], output_index=index, delta=text),
            self._event(f"{kind}_{key}.done", item_id=item["id"], output_index=index, name=tool["name"], **{key: text}),
            self._finish_item(item | {key: text, "status": "completed"}),
        ]

    def _finish_item(self, item: Json) -> Json:
        self._output.append(item)
        return self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _place(self) -> Json:
        assert self._open
        return {"item_id": self._open["id"], "output_index": len(self._output), "content_index": 0}

    def _response(self, status: str) -> Json:
        return self._envelope | {"status": status, "output": list(self._output), "error": None}

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
