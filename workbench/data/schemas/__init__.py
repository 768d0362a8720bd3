"""Record → canonical row, whatever shape the record has."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from workbench.config.source import SourceConfig
from workbench.data.records import BadRow, Record, excerpt, notice
from workbench.data.rows import Problem, Row
from workbench.data.schemas import columns, images, layouts, tools
from workbench.data.schemas.columns import GROUP, simple
from workbench.data.schemas.messages import Message, as_text, conversation, is_message

_END_MARKS = ("<|endoftext|>", "<|im_end|>", "<|eot_id|>", "<|end_of_text|>", "<end_of_turn>", "<|end|>", "</s>")
_SPREADSHEET_ERRORS = ("#NAME?", "#VALUE!", "#REF!", "#DIV/0!", "#N/A", "#NUM!", "#ERROR!")


def to_rows(
    records: Iterable[Record | Problem], name: str, options: SourceConfig, locate: Callable[[str], str]
) -> Iterator[Row | Problem]:
    """The rows of one file. What holds for many of them is said once. `locate` finds an image's file."""
    chosen = columns.parse_mapping(options.columns)
    said: set[str] = set()
    records = layouts.unwrapped(records, chosen)
    for record in records if chosen else layouts.gathered(records):
        if isinstance(record, Problem):
            yield record
            continue
        try:
            value = _as_object(record.value)
            rest, mapping, cell = images.set_apart(value, chosen)
            content, unused = _shape(rest, mapping, prompts=options.data_kind == "prompt")
            images.attach(content, cell, locate)
        except BadRow as bad:
            yield bad.at(record.where)
            continue
        if unused := [one for one in unused if one not in said and not re.search(r"(\b|_)(id|index)\b", one.lower())]:
            said.update(unused)
            what = f"columns not used: {', '.join(map(excerpt, unused[:20]))}"
            yield notice("unused columns", name, what, "If one of them should be, name it with --columns.")
        if (mark := _strip_end_marks(content)) and mark not in said:
            said.add(mark)
            what = f"the literal {mark} is removed from the end of this reply, and of any later one"
            yield notice("end mark removed", record.where, what, "The model's own end-of-turn token takes its place.")
        yield Row(content, record.where, as_text(value.get(GROUP)) or None)


def _as_object(value: Any) -> dict[str, Any]:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return {"messages": value}
    if not isinstance(value, dict):
        raise BadRow("not an object", f"the row is not a JSON object: {excerpt(value)}", 'Write it as {"text": …}.')
    inner = tools.decoded(value.get("input")) if "preferred_output" in value else None
    if isinstance(inner, dict):  # OpenAI's preference pairs
        return inner | {key: one for key, one in value.items() if key != "input"}
    return value


def _shape(value: dict[str, Any], chosen: columns.Chosen, prompts: bool) -> tuple[dict[str, Any], list[str]]:
    """The canonical row, and the columns that it leaves out."""
    if "messages" in value and not any(simple(column) in map(simple, value) for _, column in chosen):
        chosen = ()  # the mapping is meant for another source
    # A canonical row of prompts may well have a column called `answer`.
    asks_only = prompts or (isinstance(value.get("prompt"), list) and "completion" not in value and not chosen)
    try:  # in a table of rows of several shapes, each row leaves the others' columns empty
        filled = tuple(name for name, one in value.items() if one not in (None, "", []))
        layout = columns.assign(filled, chosen, not asks_only)
        if layout.keys().isdisjoint(("response", "messages", "chosen")):
            layout = columns.assign(tuple(value), chosen, not asks_only)
    except BadRow:
        layout = columns.assign(tuple(value), chosen, not asks_only)
    fields = {field: value[name] for field, name in layout.items()}
    others = {name: one for name, one in value.items() if name not in layout.values() and name != GROUP}
    content: dict[str, Any]
    if "text" in fields:
        content = {"text": _filled(fields, "text")}
    elif "chosen" in fields:
        content = _preference(fields)
    elif "messages" in fields:
        content = {"messages": _with_system(fields, conversation(fields["messages"]))}
        if not content["messages"]:
            raise BadRow("empty row", "the conversation has no messages", "Fill it in, or remove the row.")
    elif "response" in fields:
        content = {"messages": _asking(fields) + _answer(fields, "response")}
        if fields.get("reasoning"):
            content["messages"][-1]["reasoning_content"] = as_text(fields["reasoning"])
    else:
        content = {"prompt": _asking(fields)}
        if prompts and content["prompt"] == [{"role": "user", "content": value.get("prompt")}]:
            content["prompt_is_text"] = True  # TRL's reward functions then expect text, not messages
        if prompts and (answer := columns.answer_column(tuple(others), chosen)):
            others.setdefault("answer", others[answer])
    if defined := tools.definitions(fields.get("tools")):
        content["tools"] = defined
    if prompts or ("prompt" in content and "chosen" not in content):
        return content | {name: one for name, one in others.items() if name not in columns.RESERVED}, []
    return content, [name for name, one in others.items() if one not in (None, "", [])]


def _asking(fields: dict[str, Any]) -> list[Message]:
    messages = []
    for exchange in tools.as_list(fields.get("history")):
        if isinstance(exchange, list) and len(exchange) == 2:
            exchange = [{"role": "user", "content": exchange[0]}, {"role": "assistant", "content": exchange[1]}]
        messages += conversation([exchange] if isinstance(exchange, str) else exchange)
    if asked := _as_messages(fields["prompt"]):
        return _with_system(fields, messages + asked)
    given = [field for field in ("prompt", "context") if field in fields and _text(fields[field]).strip()] or ["prompt"]
    messages.append({"role": "user", "content": "\n\n".join(_filled(fields, field) for field in given)})
    return _with_system(fields, messages)


def _answer(fields: dict[str, Any], field: str) -> list[Message]:
    value = fields[field]
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        return _answer({field: value[0]}, field)
    return _as_messages(value) or [{"role": "assistant", "content": _filled(fields, field)}]


def _preference(fields: dict[str, Any]) -> dict[str, Any]:
    given = "prompt" in fields or "messages" in fields
    chosen, rejected = (
        (not given and _transcript(fields[field])) or _answer(fields, field) for field in ("chosen", "rejected")
    )
    # Whole conversations hold their own prompt: all that they have in common before the last reply.
    pairs = zip(chosen[:-1], rejected[:-1], strict=False)
    shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    while shared and chosen[shared - 1]["role"] == "assistant":
        shared -= 1
    if any(message["role"] == "user" for message in chosen[:shared]) and chosen[0]["role"] != "assistant":
        prompt, chosen, rejected = _with_system(fields, chosen[:shared]), chosen[shared:], rejected[shared:]
    elif "prompt" in fields:
        prompt = _asking(fields)
    else:
        prompt = _with_system(fields, conversation(fields.get("messages")))
    if not prompt or chosen[0]["role"] != "assistant" or rejected[0]["role"] != "assistant":
        raise BadRow("bad pair", "the two answers have no prompt in common", "Give a prompt, and two replies to it.")
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def _transcript(value: Any) -> list[Message]:
    """A conversation written as `Human: … Assistant: …`, as in Anthropic's preference data."""
    if not isinstance(value, str) or not value.lstrip().startswith("Human:"):
        return []
    pieces = re.split(r"\n\n(Human|Assistant): ?", "\n\n" + value.lstrip())[1:]
    return conversation([{"role": role, "content": text} for role, text in zip(pieces[::2], pieces[1::2], strict=True)])


def _as_messages(value: Any) -> list[Message]:
    if isinstance(value, str) and not re.search("role|from", value[:200]):
        return []  # spares parsing every answer that is JSON or code
    given = tools.as_list(value)
    return conversation(given) if given and is_message(given[0]) else []


def _with_system(fields: dict[str, Any], messages: list[Message]) -> list[Message]:
    system = fields.get("system")
    if not system or not messages or (isinstance(system, str) and not system.strip()):
        return messages
    first = conversation(
        [{"role": "system", "content": system.get("parts", system) if isinstance(system, dict) else system}]
    )
    return messages if messages[:1] == first else first + messages


def _text(cell: Any) -> str:
    return "" if cell == [] else as_text(cell)


def _filled(fields: dict[str, Any], field: str) -> str:
    text = _text(fields[field])
    if not text.strip():
        raise BadRow(f"empty {field}", f"the {field} is empty", "Fill it in, or remove the row.")
    if text in _SPREADSHEET_ERRORS:
        what = f"the {field} is a spreadsheet's error, {text}"
        raise BadRow("spreadsheet error", what, "Type the cell again, with ' before a leading = or -.")
    return text


def _strip_end_marks(content: dict[str, Any]) -> str | None:
    """Data made for another model spells out its end token. As text, it would be learned as text."""
    found = None
    for message in (*content.get("messages", ()), *content.get("chosen", ()), *content.get("rejected", ())):
        if message["role"] == "assistant" and (text := message["content"].rstrip()).endswith(_END_MARKS):
            mark = next(mark for mark in _END_MARKS if text.endswith(mark))
            if text.removesuffix(mark).strip() and not (mark == "</s>" and "<s>" in text):  # HTML's strike-through
                message["content"], found = text.removesuffix(mark), mark
    return found
