"""A record with standard columns → a canonical row: a conversation, a text, a pair, a labelled reply or a prompt."""

import itertools
import re
from dataclasses import dataclass
from typing import Any

from workbench.data.images.parts import is_labelled_reply
from workbench.data.records import BadRow, Notes, excerpt
from workbench.data.schemas import columns, tools
from workbench.data.schemas.cells import as_flag, as_list, as_text, decoded, is_empty
from workbench.data.schemas.keys import listed, normalize, report_unused
from workbench.data.schemas.messages import Message, conversation, is_message, note_structured, untrained

Content = dict[str, Any]

_SPREADSHEET_ERRORS = ("#NAME?", "#VALUE!", "#REF!", "#DIV/0!", "#N/A", "#NUM!", "#ERROR!")
_PRINTED_MESSAGES = re.compile(
    r"""\s*\[\s*\{\s*['"](role|from|content)['"]:.*['"](user|assistant|gpt)['"]""", re.DOTALL
)
_FOR_REWARDS = re.compile(
    "answer|solution|groundtruth|reward.*|tests?|testcases|verif.*|datasource|environment|chattemplatekwargs"
    "|(task|problem|uu)?id|index|idx"
)


def build_row(record: dict[str, Any], chosen: columns.Chosen, for_rewards: bool, notes: Notes) -> Content:
    """The canonical row. If it is read `for_rewards`, it keeps its other columns for the reward functions."""
    layout = _layout(record, chosen, for_rewards)
    if for_rewards:
        layout = {field: name for field, name in layout.items() if field != "label"}
    fields = _Fields({field: record[name] for field, name in layout.items()}, notes)
    others = {name: cell for name, cell in record.items() if name not in layout.values()}
    if "text" in layout:
        content: Content = {"text": fields.filled_text("text")}
    elif "rejected" in layout:
        content = fields.preference_pair()
    elif "messages" in layout or "response" in layout:
        content = fields.labelled(fields.messages(), layout.get("label", ""))
        if columns.is_class_column(layout.get("response", "")) and "response" not in dict(chosen):
            others.pop("label", None)  # the number of the class that `label_text` names
            _note_classifier(layout["prompt"], layout["response"], notes)
    else:
        content = {"prompt": fields.prompt()}
        if for_rewards:
            content |= _reward_columns(record, content["prompt"], others, chosen)
        else:
            _check_lone_prompt(record[layout["prompt"]], others, "prompt" in dict(chosen), notes)
    if definitions := tools.definitions(fields.cells.get("tools")):
        content["tools"] = definitions
    if "text" not in content and (variables := _template_variables(others.pop(columns.TEMPLATE_KWARGS, None))):
        content[columns.TEMPLATE_KWARGS] = variables
    if for_rewards or layout.keys().isdisjoint(("text", "rejected", "messages", "response")):
        if is_labelled_reply(others):  # its messages are not canonical, and are the `answer` already
            del others["completion"]
        return content | {name: cell for name, cell in others.items() if name not in columns.RESERVED}
    turned_off = {normalize(field) for field, column in chosen if not column}
    unused = {name: cell for name, cell in others.items() if normalize(name) not in turned_off}
    report_unused(unused, "columns", notes, strict="text" not in dict(chosen))
    return content


def _layout(record: dict[str, Any], chosen: columns.Chosen, for_rewards: bool) -> dict[str, str]:
    # A canonical row of prompts may well have a column called `answer`.
    lone_prompt = isinstance(record.get("prompt"), list) and not chosen
    with_response = not (for_rewards or (lone_prompt and record.keys().isdisjoint(("completion", "response"))))
    try:  # in a table of rows of several shapes, each row leaves the others' columns empty
        filled = tuple(name for name, cell in record.items() if cell not in (None, "", []))
        layout = columns.assign(filled, chosen, with_response)
        beside_other_shapes = "text" in layout and not any(map(columns.is_class_column, record))
        if beside_other_shapes or not layout.keys().isdisjoint(("response", "messages", "chosen")):
            return layout
    except BadRow:
        pass
    return columns.assign(tuple(record), chosen, with_response)


def _note_classifier(text: str, label: str, notes: Notes) -> None:
    """A `label` is there to be learnt, but a `category` may only describe the texts of a corpus."""
    if not normalize(label).startswith("label"):
        what = f"it is read as a classifier's rows: {text!r} is asked, and {label!r} is the answer"
        notes.add("text and label", what, f"To train on the text alone, give --columns text={text}.")


def _reward_columns(record: dict[str, Any], prompt: list[Message], others: Content, chosen: columns.Chosen) -> Content:
    added: Content = {}
    if prompt == [{"role": "user", "content": record.get("prompt")}]:
        added["prompt_is_text"] = True  # TRL's reward functions then expect text, not messages
    answer = columns.answer_column(tuple(others), chosen)
    if answer and as_flag(others.get("label")) is not False:
        others.setdefault("answer", others[answer])
    return added


def _check_lone_prompt(prompt: Any, others: Content, named: bool, notes: Notes) -> None:
    """Text beside a prompt is likely its answer, under a name that we don't know."""
    unknown = [name for name, cell in others.items() if not (is_empty(cell) or _FOR_REWARDS.fullmatch(normalize(name)))]
    texts = [name for name in unknown if isinstance(others[name], str)]
    fix = f"If one is the answer, give --columns response={(texts or unknown or [''])[0]}."
    if texts and isinstance(prompt, str) and not named:
        what = f"the prompt has no known answer, but stands beside {listed(texts)}"
        raise BadRow("unknown columns", what, f"{fix} For reward functions, give --columns prompt=prompt.")
    if unknown:
        notes.add("columns for rewards", f"the prompts have no answer, and keep {listed(unknown)} for rewards", fix)


def _template_variables(cell: Any) -> dict[str, Any]:
    variables = decoded(cell) or {}
    if not isinstance(variables, dict) or not all(name.isidentifier() and name.isascii() for name in variables):
        what = f"{columns.TEMPLATE_KWARGS} is not an object of variables: {excerpt(cell)}"
        raise BadRow("bad template variables", what, 'Write it as {"enable_thinking": false}.')
    return variables


@dataclass(frozen=True)
class _Fields:
    """A record's cells, by the field that each one fills."""

    cells: dict[str, Any]
    notes: Notes

    def messages(self) -> list[Message]:
        if "messages" in self.cells:
            messages = self._with_system(conversation(self.cells["messages"], self.notes))
            if not messages:
                raise BadRow("empty row", "the conversation has no messages", "Fill it in, or remove the row.")
            return messages
        messages = self.prompt(train_replies=False) + self._answer("response")
        if self.cells.get("reasoning"):
            messages[-1]["reasoning_content"] = as_text(self.cells["reasoning"])
        return messages

    def prompt(self, train_replies: bool = True) -> list[Message]:
        """The history and what is asked. As in TRL, the replies inside a prompt can be kept from training."""
        history = []
        for exchange in as_list(self.cells.get("history")):
            if isinstance(exchange, list) and len(exchange) == 2:
                exchange = [{"role": "user", "content": exchange[0]}, {"role": "assistant", "content": exchange[1]}]
            history += conversation([exchange] if isinstance(exchange, str) else exchange, self.notes)
        if asked := self._as_messages(self.cells["prompt"]) or _transcript(self.cells["prompt"], open_ended=True):
            if not is_empty(self.cells.get("context")):
                self.notes.add("unused columns", "the context is not used beside a list of messages", columns.MAP_THEM)
            return self._with_system(history + (asked if train_replies else untrained(asked)))
        given = [field for field in ("prompt", "context") if _text(self.cells.get(field)).strip()] or ["prompt"]
        question = {"role": "user", "content": "\n\n".join(map(self.filled_text, given))}
        return self._with_system([*history, question])

    def labelled(self, messages: list[Message], column: str) -> Content:
        """A label judges the last reply. Where there is no reply, the label is the reply."""
        if is_empty(cell := self.cells.get("label")):
            return {"messages": messages}
        if messages[-1]["role"] == "user":
            return {"messages": untrained(messages) + self._answer("label")}
        if (label := as_flag(cell)) is None or messages[-1]["role"] != "assistant" or len(messages) == 1:
            what = f"the column {column!r} holds {excerpt(cell)}, where true or false would judge the last reply"
            fix = f"To train without it, give --columns ignore={column}."
            raise BadRow("columns not understood", what, fix)
        prompt = [{key: item for key, item in message.items() if key != "weight"} for message in messages[:-1]]
        return {"prompt": prompt, "completion": messages[-1:], "label": label}

    def preference_pair(self) -> Content:
        prompt: list[Message] = []
        if "chosen" in self.cells or "response" in self.cells:
            chosen = self._side("chosen" if "chosen" in self.cells else "response")
        else:  # as in ms-swift, the conversation ends in the chosen reply
            chosen = conversation(self.cells["messages"], self.notes)
            prompt = self._with_system(chosen[:-1])
        rejected = self._side("rejected")
        shared = _shared_start(chosen, rejected)
        if any(message["role"] == "user" for message in chosen[:shared]) and chosen[0]["role"] != "assistant":
            prompt, chosen, rejected = self._with_system(chosen[:shared]), chosen[shared:], rejected[shared:]
        elif prompt:
            chosen = chosen[-1:]
        elif "prompt" in self.cells:
            prompt = self.prompt()
        else:
            prompt = self._with_system(conversation(self.cells.get("messages"), self.notes))
        if not (prompt and chosen) or chosen[0]["role"] != "assistant" or rejected[0]["role"] != "assistant":
            raise BadRow(
                "bad pair", "the two answers have no prompt in common", "Give a prompt, and two replies to it."
            )
        return {"prompt": prompt, "chosen": chosen, "rejected": rejected}

    def filled_text(self, field: str) -> str:
        cell = self.cells[field]
        text = _text(cell)
        if not text.strip():
            raise BadRow(f"empty {field}", f"the {field} is empty", "Fill it in, or remove the row.")
        if text in _SPREADSHEET_ERRORS:
            what = f"the {field} is a spreadsheet's error, {text}"
            raise BadRow("spreadsheet error", what, "Type the cell again, with ' before a leading = or -.")
        if isinstance(cell, dict | list):
            note_structured(self.notes, field if field in ("prompt", "context", "text") else "reply")
        return text

    def _side(self, field: str) -> list[Message]:
        has_prompt = "prompt" in self.cells or "messages" in self.cells
        return ([] if has_prompt else _transcript(self.cells[field])) or self._answer(field)

    def _answer(self, field: str) -> list[Message]:
        cell = self.cells[field]
        if isinstance(cell, list) and len(cell) == 1 and isinstance(cell[0], str):
            cell = cell[0]
        if isinstance(cell, str) and _transcript(self.cells.get("prompt"), open_ended=True):
            cell = cell.removeprefix(" ")  # the space after "Assistant:"
        text = _Fields({field: cell}, self.notes).filled_text
        return self._as_messages(cell) or [{"role": "assistant", "content": text(field)}]

    def _as_messages(self, cell: Any) -> list[Message]:
        if isinstance(cell, str) and not (cell.lstrip().startswith(("[", "{")) and re.search("role|from", cell)):
            return []  # spares parsing every answer that is JSON or code
        given = as_list(cell)
        if given and is_message(given[0]):
            return conversation(given, self.notes)
        if given == [cell] and isinstance(cell, str) and _PRINTED_MESSAGES.match(cell):
            what = f"a cell starts like a list of messages, but is cut off or broken: {excerpt(cell)}"
            raise BadRow("bad message", what, "Save the table as JSON Lines or Parquet.")
        return []

    def _with_system(self, messages: list[Message]) -> list[Message]:
        system = self.cells.get("system")
        if not system or not messages or (isinstance(system, str) and not system.strip()):
            return messages
        content = system.get("parts", system) if isinstance(system, dict) else system
        first = conversation([{"role": "system", "content": content}], self.notes)
        return messages if messages[:1] == first else first + messages


def _shared_start(chosen: list[Message], rejected: list[Message]) -> int:
    """Whole conversations hold their prompt: all that they have in common before the replies that differ."""
    pairs = zip(chosen[:-1], rejected[:-1], strict=False)
    shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
    while shared and chosen[shared - 1]["role"] == "assistant":
        shared -= 1
    return shared


def _transcript(cell: Any, open_ended: bool = False) -> list[Message]:
    """A conversation written as `Human: … Assistant: …`, as in Anthropic's HH data. A prompt stops at the colon."""
    if not isinstance(cell, str) or not cell.lstrip().startswith("Human:"):
        return []
    if open_ended:
        if not cell.rstrip().endswith("\n\nAssistant:"):
            return []
        cell = cell.rstrip().removesuffix("\n\nAssistant:")
    pieces = re.split(r"\n\n(Human|Assistant): ?", "\n\n" + cell.lstrip())[1:]
    return conversation([{"role": role, "content": text} for role, text in zip(pieces[::2], pieces[1::2], strict=True)])


def _text(cell: Any) -> str:
    return "" if cell == [] else as_text(cell)
