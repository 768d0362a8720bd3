"""An Ollama Modelfile. Ollama reads Go templates, not Jinja, so the template of training is translated.

The translation knows no model family: it renders conversations made of markers, and keeps the text between them.
"""

import json
import re
from contextlib import suppress
from pathlib import Path

from workbench.data.render import Message, Refusal, Renderer, Tools
from workbench.export.formats.gguf.vocabulary import added_start, must_not_think
from workbench.export.record import GGUF_FILE

# Go writes JSON without spaces, and with <, > and & escaped. This writes it as Jinja's `tojson` did in training.
_JSON = r"""{{- define "json" }}{{ $text := json . }}{{ $quoted := false }}{{ $skip := "" }}
{{- range $at := len $text }}{{ $rest := slice $text $at }}{{ $byte := slice $rest 0 1 }}
{{- if $skip }}{{ $skip = slice $skip 1 }}
{{- else if eq $byte `\` }}{{ $escape := printf "%.6s" $rest }}{{ $skip = "uXXXX" }}
{{- if eq $escape `\u003c` }}<{{ else if eq $escape `\u003e` }}>{{ else if eq $escape `\u0026` }}&
{{- else }}{{ slice $rest 0 2 }}{{ $skip = "X" }}{{ end }}
{{- else }}{{ $byte }}
{{- if eq $byte `"` }}{{ $quoted = not $quoted }}{{ else if and (not $quoted) (eq $byte "," ":") }} {{ end }}
{{- end }}{{ end }}{{ end }}
{{- define "tool" }}{"type": "function", "function": {"name": {{ template "json" .Name }}
{{- with .Description }}, "description": {{ template "json" . }}{{ end }}
{{- with .Parameters }}, "parameters": {"type": "object", "properties": {{ template "json" .Properties }}
{{- with .Required }}, "required": {{ template "json" . }}{{ end }}
{{- with .Defs }}, "$defs": {{ template "json" . }}{{ end }}}{{ end }}}}{{ end }}"""
_MARKER = re.compile(r"(§\w+§)")
_TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "d", "parameters": {"type": "object", "properties": {}}},
    }
    for name in ("first", "second")
]
_ARGUMENTS = {"key": "value"}
_BUILT_IN = ("gemma4",)  # Ollama writes the chats of these architectures itself, whatever the Modelfile's template


class _Untranslatable(Exception):
    pass


def write_modelfile(renderer: Renderer, folder: Path, context: int, architecture: str | None = None) -> list[str]:
    """Returns notices of where Ollama's chats differ from those of training."""
    lines = [f"FROM ./{GGUF_FILE}", f"PARAMETER num_ctx {context}", "PARAMETER repeat_penalty 1"]
    lines += [f'PARAMETER stop "{renderer.decode([token])}"' for token in renderer.stop_tokens]
    own = "Ollama writes this model's chats with a template of its own."
    template, notices = ([], [own]) if architecture in _BUILT_IN else _translated(renderer)
    if thinks_unasked(renderer, architecture):
        notices.append('It asks for thinking, which training did not: give --think=false, or "think": false.')
    (folder / "Modelfile").write_text("\n".join(lines + template) + "\n", encoding="utf-8")
    return notices


def prompt_text(renderer: Renderer, messages: list[Message], tools: Tools = None) -> str:
    """What Ollama's template must make of a conversation."""
    return "".join(text for text, _ in renderer.lay_out_prompt(messages, tools)).removeprefix(added_start(renderer))


def thinks_unasked(renderer: Renderer, architecture: str | None) -> bool:
    """Whether Ollama by default asks for thinking, where training did not."""
    return architecture in _BUILT_IN and must_not_think(renderer)


def _translated(renderer: Renderer) -> tuple[list[str], list[str]]:
    """The Modelfile's lines, and a notice for what they lack."""
    notice = "The template's way to write {} can't be translated for Ollama. Use llama.cpp for those."
    try:
        template = _go_template(renderer)
    except _Untranslatable:
        return [], [notice.format("conversations")]
    return [f'TEMPLATE """{template}"""'], [] if ".ToolCalls" in template else [notice.format("tool calls")]


def _go_template(renderer: Renderer) -> str:
    """An opening, then the messages. Between two messages stands the joint for their roles."""
    probe = _Probe(renderer)
    user, reply = _say("user"), _say("assistant")
    _, to_reply, to_user, to_generate = probe.between([user, reply, user], "user", "assistant", "user")
    joints = {"user assistant": to_reply, "assistant user": to_user, "user generate": to_generate}
    opening, definitions, calls = probe.opening(None), "", ""
    with suppress(_Untranslatable):
        tool_opening, (calls, tool_joints) = probe.opening(_TOOLS), probe.calls(to_reply)
        opening = "{{- if .Tools }}" + tool_opening + "\n{{- else }}" + opening + "\n{{- end }}"
        definitions, joints = _JSON, joints | tool_joints
    cases = "\n{{- else ".join(f'if eq . "{roles}" }}}}{_text(text)}' for roles, text in joints.items())
    parts = [
        definitions,
        '{{- define "joint" }}\n{{- ' + cases + "\n{{- end }}{{ end }}",
        opening,
        '{{- $before := "user" }}{{ $asked := 0 }}',
        '{{- range $index, $_ := .Messages }}{{ if eq .Role "user" }}{{ $asked = $index }}{{ end }}{{ end }}',
        '{{- range $index, $_ := .Messages }}{{ if ne .Role "system" }}',
        '{{- template "joint" print $before " " .Role }}{{ $before = .Role }}',
        probe.reasoning(to_reply),
        "{{- .Content }}",
        calls,
        '{{- end }}{{ end }}{{ template "joint" print $before " generate" }}',
    ]
    return "\n".join(part for part in parts if part)


class _Probe:
    def __init__(self, renderer: Renderer) -> None:
        self.renderer = renderer

    def between(self, messages: list[Message], *markers: str, tools: Tools = None) -> list[str]:
        """The text before, between and after the markers, which must come in this order."""
        try:
            text = prompt_text(self.renderer, messages, tools)
        except Refusal:
            raise _Untranslatable from None
        for marker, value in [("tool", _TOOLS[0]), ("tool", _TOOLS[1]), ("arguments", _ARGUMENTS)]:
            text = re.sub(r"\s*".join(map(re.escape, json.dumps(value).replace(" ", ""))), f"§{marker}§", text)
        pieces = _MARKER.split(text)
        if pieces[1::2] != [f"§{marker}§" for marker in markers]:
            raise _Untranslatable
        return pieces[::2]

    def opening(self, tools: Tools) -> str:
        """All before the first user's words: with the system prompt that was given, or else the template's own."""
        variants = []
        for system in (["system"], []):
            markers = [*system, *["tool"] * len(tools or []), "user", "assistant", "user"]
            messages = [_say(role) for role in markers if role != "tool"]
            *pieces, last = self.between(messages, *markers, tools=tools)[:-3]
            go = _text(pieces.pop(0)) + "{{ .System }}" if system else ""
            if tools:
                go += _text(pieces[0]) + "{{ range $index, $_ := .Tools }}{{ if $index }}" + _text(pieces[1])
                go += '{{ end }}{{ template "tool" .Function }}{{ end }}'
            variants.append(go + _text(last))
        return "\n{{- if .System }}" + variants[0] + "\n{{- else }}" + variants[1] + "\n{{- end }}"

    def calls(self, to_reply: str) -> tuple[str, dict[str, str]]:
        """The part that writes a message's tool calls, and the joints around calls and results."""
        user, result, call = _say("user"), _say("tool", "result"), ["name", "arguments"]
        _, to_call, middle, to_result, to_generate = self.between([user, _call(), result], "user", *call, "result")
        if not to_call.startswith(to_reply):
            raise _Untranslatable
        head = to_call.removeprefix(to_reply)
        joints = {"call tool": to_result, "tool generate": to_generate}
        for role, rest in (("assistant", ["assistant", "user"]), ("user", ["user"])):
            messages = [user, _call(), result, *map(_say, rest)]
            joints[f"tool {role}"] = self.between(messages, "user", *call, "result", *rest)[4]
        joints["call user"] = self.between([user, _call(), user], "user", *call, "user")[3]
        lead = separator = ""
        with suppress(_Untranslatable):  # some templates drop the words before a call
            spoken = [user, _call(content="§assistant§"), result]
            lead = self.between(spoken, "user", "assistant", *call, "result")[2].removesuffix(head)
        with suppress(_Untranslatable):  # some take only one call at a time
            pieces = self.between([user, _call(2), result, result], "user", *call, *call, "result", "result")
            separator, joints["tool tool"] = pieces[3].removesuffix(head), pieces[6]
        # Ollama finds calls in a reply by the first plain text under `if .ToolCalls`.
        go = "{{- $calls := .ToolCalls }}{{ if and $calls .Content }}" + _text(lead) + "{{ end }}\n"
        go += "{{- if .ToolCalls }}{{ range $index, $_ := .ToolCalls }}" + head + "{{ .Function.Name }}" + _text(middle)
        go += '{{ template "json" .Function.Arguments }}\n{{- if gt (len (slice $calls $index)) 1 }}' + _text(separator)
        return go + '{{ end }}{{ end }}{{ $before = "call" }}{{ end }}', joints

    def reasoning(self, to_reply: str) -> str:
        """Reasoning since the last question, where the template keeps it. Ollama learns the tags from this too."""
        messages = [_say("user"), _say("assistant") | {"reasoning_content": "§thought§"}, _say("tool", "result")]
        try:
            _, before, after, *_ = self.between(messages, "user", "thought", "assistant", "result")
        except _Untranslatable:
            return ""
        tagged = before.removeprefix(to_reply) + "{{ .Thinking }}" + after
        return "{{- if and .Thinking (gt $index $asked) }}" + tagged + "{{ end }}"


def _say(role: str, marker: str | None = None) -> Message:
    return {"role": role, "content": f"§{marker or role}§"}


def _call(count: int = 1, content: str = "") -> Message:
    call = {"type": "function", "function": {"name": "§name§", "arguments": _ARGUMENTS}}
    return {"role": "assistant", "content": content, "tool_calls": [call] * count}


def _text(text: str) -> str:
    """As a Go string, which may hold what would end the template or the Modelfile's quotes."""
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}"
