"""Messages and their parts, in any common spelling → canonical messages."""

import re
from dataclasses import dataclass, field
from typing import Any

from workbench.data.records import BadRow, Notes, excerpt
from workbench.data.schemas import images, tools
from workbench.data.schemas.cells import as_flag, as_list, as_text
from workbench.data.schemas.keys import ID_KEYS, LOSS_FLAGS, PARENT_KEYS, Keys, normalize
from workbench.data.schemas.registry import standardize

Message = dict[str, Any]

_ROLES = {
    normalize(alias): role
    for role, aliases in {
        "system": "system developer",
        "user": "user human prompter",
        "assistant": "assistant gpt chatgpt model bot ai",
        "call": "function_call tool_call",
        "tool": "tool function observation ipython function_response tool_response tool_result",
    }.items()
    for alias in aliases.split()
}
ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
_TEXT_PARTS = ("text", "inputtext", "outputtext", "summarytext", "reasoningtext", "refusal")
_THOUGHT_BEFORE_CALL = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)


def is_message(value: Any) -> bool:
    keys = {normalize(key) for key in value} if isinstance(value, dict) else set()
    if keys == {"role"} and normalize(str(*value.values())) in _ROLES:  # it has lost its content
        return True
    return not keys.isdisjoint(ROLE_KEYS) and not keys.isdisjoint((*_CONTENT_KEYS, "toolcalls", "functioncall"))


def conversation(value: Any, notes: Notes | None = None) -> list[Message]:
    """Canonical messages from a list of messages, or from a cell that holds one. Raises `BadRow`."""
    notes = notes or Notes()
    messages: list[Message] = []
    for number, given in enumerate(_last_branch(_transposed(as_list(value)), notes), 1):
        try:
            for message in standardize("message", given, notes):
                _add_message(messages, message, notes)
        except BadRow as bad:
            raise BadRow(bad.kind, f"in message {number}, {bad.what}", bad.fix) from None
    return messages


def text_of(content: str | list[Message]) -> str:
    """A canonical message's content without its images."""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def untrained(messages: list[Message]) -> list[Message]:
    """The messages with every reply as context."""
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]


def _transposed(given: list[Any]) -> list[Any]:
    """Older versions of `datasets` turn a list of objects into an object of lists."""
    columns = list(given[0].values()) if len(given) == 1 and isinstance(given[0], dict) else []
    if len(columns) > 1 and all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return [dict(zip(given[0], values, strict=True)) for values in zip(*columns, strict=True)]
    return given


def _last_branch(given: list[Any], notes: Notes) -> list[Any]:
    """Where messages name their parents, the conversation is the path to the last one."""
    if not given or not isinstance(given[-1], dict) or not Keys(given[-1], notes).take(*PARENT_KEYS):
        return given
    by_id = {as_text(Keys(item, notes).take(*ID_KEYS)): item for item in given[:-1] if isinstance(item, dict)}
    path = [given[-1]]
    while parent := by_id.pop(as_text(Keys(path[-1], notes).take(*PARENT_KEYS)), None):
        path.append(parent)
    if len(path) == 1 < len(given):
        raise BadRow("bad message", "the last message names a parent that is not in the row", "Repair its parent's id.")
    if len(path) < len(given):
        what = "messages that were edited or written again are left out"
        notes.add("other branches", what, "The branch of the last message is read.")
    return path[::-1]


def _add_message(messages: list[Message], given: Any, notes: Notes) -> None:
    keys = Keys(given if isinstance(given, dict) else {}, notes)
    named_role, content = keys.take(*ROLE_KEYS), keys.take(*_CONTENT_KEYS)
    if named_role is None:
        raise BadRow("bad message", f"there is no role: {excerpt(given)}", 'Write it as {"role": …, "content": …}.')
    role = _ROLES.get(normalize(str(named_role)))
    if role is None:
        what = f"the role {excerpt(named_role)} is unknown"
        raise BadRow("unknown role", what, "Use system, user, assistant or tool.")
    keys.take(*PARENT_KEYS)
    flags = _loss_flags(keys)
    if role == "call":
        _add_call(messages, content, flags, notes)
    else:
        parts = _Parts(role, notes, flags=flags).read(content)
        calls = tools.calls(keys.take("toolcalls", "functioncall"))
        if role == "assistant":
            parts.calls = calls or parts.calls  # where parts hold calls too, they are the same ones
            _add_reply(messages, parts, keys, notes)
        elif calls or parts.calls or any(parts.thoughts):
            raise BadRow("bad message", f"the {role} has tool calls or reasoning", "Only the assistant can have them.")
        elif content is None and role != "tool":
            raise BadRow("bad message", f"the {role}'s message has no content", 'Give it a "content".')
        else:
            messages += parts.messages()
            if True in parts.flags:
                notes.add("loss on a prompt", f"a {role} message is marked to be trained", "Only replies are trained.")
        if role == "tool":
            links = {"tool_call_id": keys.take("toolcallid", "callid"), "name": keys.take("name")}
            messages[-1] |= {key: str(value) for key, value in links.items() if value}
    keys.report_unused()


def _add_reply(messages: list[Message], parts: "_Parts", keys: Keys, notes: Notes) -> None:
    if reasoning := keys.take("reasoningcontent", "reasoning", "thinking"):
        parts.thoughts = [as_text(reasoning)]
    if keys.take("finishreason", "stopreason") in ("length", "max_tokens"):
        notes.add("reply cut off", "a reply was cut off while it was written", "It is kept as context, untrained.")
        parts.flags = [False]
    previous = messages[-1] if messages else {}
    if previous.keys() == {"role", "content", "reasoning_content"} and not previous["content"]:
        parts.thoughts.insert(0, messages.pop()["reasoning_content"])  # reasoning that stood in a message of its own
    *results, reply = parts.messages()
    messages += [*results, reply]
    if not _is_trained(parts.flags, notes):
        reply["weight"] = 0
    elif not (reply["content"].strip() or "tool_calls" in reply or "reasoning_content" in reply):
        raise BadRow("empty reply", "the assistant's reply is empty", "Fill it in, or remove it.")


def _add_call(messages: list[Message], content: Any, flags: list[bool], notes: Notes) -> None:
    """A call with a role of its own belongs to the reply before it."""
    thought = None
    if isinstance(content, str) and (found := _THOUGHT_BEFORE_CALL.fullmatch(content)):
        thought, content = found.groups()
    if isinstance(content, str):
        content = content.strip().removeprefix("<tool_call>").removesuffix("</tool_call>")
    if messages and messages[-1]["role"] == "assistant":
        flags = [*(flags or [True]), "weight" not in messages[-1]]
    else:
        messages.append({"role": "assistant", "content": ""})
    reply = messages[-1]
    if thought and thought.strip():
        reply["reasoning_content"] = _joined([reply.get("reasoning_content", ""), thought.strip()])
    reply.setdefault("tool_calls", []).extend(tools.calls(content or "?"))
    if not _is_trained(flags, notes):
        reply["weight"] = 0


def _loss_flags(keys: Keys) -> list[bool]:
    """What a message or a part says about being trained. Axolotl can say it for each span of the text."""
    given = [keys.take(*LOSS_FLAGS)]
    for span in as_list(keys.take("traindetail", "trainingdetail")):
        given.append(span.get("train") if isinstance(span, dict) else span)
    flags = []
    for value in (value for value in given if value not in (None, "")):
        if (flag := as_flag(value)) is None:
            raise BadRow("bad message", f"the weight is {excerpt(value)}", "Give 0 (context only) or 1 (trained).")
        flags.append(flag)
    if (masked := as_flag(keys.take("masked"))) is not None:  # torchtune
        flags.append(not masked)
    return flags


def _is_trained(flags: list[bool], notes: Notes) -> bool:
    if len(set(flags)) > 1:
        what = "the loss flags differ within one reply, so none of it is trained"
        notes.add("partly trained reply", what, "A reply is trained whole or not at all. Give it one flag.")
    return all(flags)


def from_parts(role: str, content: Any, stand_in: str | None = None) -> list[Message]:
    """The message that a content makes, after the tool results among its parts.

    With a `stand_in` such as "[{}]", an image or any other part that is not text becomes that text.
    """
    return _Parts(role, Notes(), stand_in).read(content).messages()


@dataclass
class _Parts:
    """A message's content, sorted by kind."""

    role: str
    notes: Notes
    stand_in: str | None = None
    flags: list[bool] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)  # since the last image
    illustrated: list[Message] = field(default_factory=list)  # the parts up to the last image
    thoughts: list[str] = field(default_factory=list)
    calls: list[tools.Call] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)

    def read(self, content: Any) -> "_Parts":
        if not _has_parts(self.role, content):
            self.texts.append(as_text(content))
            if self.role == "assistant" and isinstance(content, dict):
                note_structured(self.notes)
            return self
        for given in content:
            for part in standardize("part", given, self.notes):
                if isinstance(part, dict):
                    self._add(part)
                else:
                    self.texts.append(as_text(part))
        return self

    def messages(self) -> list[Message]:
        content = self.illustrated + self._text_part() if self.illustrated else _joined(self.texts)
        message: Message = {"role": self.role, "content": content}
        if any(self.thoughts):
            message["reasoning_content"] = _joined(self.thoughts)
        if self.calls:
            message["tool_calls"] = self.calls
        if self.results and not (content or self.calls or self.role == "assistant"):
            return self.results
        return [*self.results, message]

    def _add(self, part: dict[str, Any]) -> None:
        keys = Keys(part, self.notes)
        kind = normalize(str(keys.take("type") or ("image" if part.get("image") else "text")))
        if self.stand_in is None:
            self.flags += _loss_flags(keys)
        if kind in _TEXT_PARTS and not part.keys().isdisjoint(_CONTENT_KEYS):
            self.texts.append(as_text(keys.take(*_CONTENT_KEYS)))
            if self.stand_in is None:
                keys.report_unused()
        elif kind in ("thinking", "reasoning", "redactedthinking"):
            self.thoughts.append(as_text(keys.take("thinking", "reasoning", *_CONTENT_KEYS)))
        elif kind in ("tooluse", "toolcall", "functioncall"):
            self.calls += tools.calls(part.get("value") or part)
        elif kind == "toolresult":
            result = _Parts("tool", self.notes, self.stand_in).read(keys.take(*_CONTENT_KEYS)).messages()[-1]
            links = {"tool_call_id": keys.take("tooluseid", "toolcallid"), "name": keys.take("name")}
            self.results.append(result | {key: str(value) for key, value in links.items() if value})
        elif self.stand_in is not None:
            self.texts.append(self.stand_in.format("image" if "image" in kind else kind))
        elif kind in ("image", "imageurl", "inputimage"):
            if self.role not in ("user", "tool"):
                raise BadRow("bad message", f"the {self.role} has an image", "Move it to a user's message.")
            self.illustrated += [*self._text_part(), images.part_for(images.reference(part))]
            self.texts = []
        elif kind in _TEXT_PARTS:
            raise BadRow("bad message", f"a part has no text: {excerpt(part)}", 'Give it a "text".')
        else:
            what = f"a part of type {excerpt(part.get('type'))} can't be trained"
            raise BadRow("not text", what, "Keep only text, images, reasoning, tool calls and results.")

    def _text_part(self) -> list[Message]:
        return [{"type": "text", "text": text}] if (text := _joined(self.texts)) else []


def note_structured(notes: Notes, what: str = "reply") -> None:
    fix = "If the model should write JSON, that is right. Else pick the part with a dotted name in --columns."
    notes.add(f"{what} written as JSON", f"an object or list is the {what}, and is written as JSON text", fix)


def _has_parts(role: str, content: Any) -> bool:
    """A tool may return a list that is data, even one whose objects have a `type`."""
    if not isinstance(content, list):
        return False
    if role != "tool":
        return True
    kinds = ("text", "input_text", "output_text", "image", "image_url", "input_image", "tool_result", "tool_reference")
    untyped = ({"text"}, {"functionResponse"}, {"function_response"})  # Gemini's and Bedrock's
    return bool(content) and all(
        isinstance(part, dict) and (part.get("type") in kinds or part.keys() in untyped) for part in content
    )


def _joined(texts: list[str]) -> str:
    """Parts with a line break between them, unless they bring their own white space."""
    pieces: list[str] = []
    for text in filter(None, texts):
        if pieces and not (pieces[-1][-1].isspace() or text[0].isspace()):
            pieces.append("\n")
        pieces.append(text)
    return "".join(pieces)
