"""From canonical rows to the sequences of their examples."""

import itertools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from workbench.config.data import DataConfig, DataKind
from workbench.data.examples import TokenSequence
from workbench.data.images.parts import is_labelled_reply, message_lists, messages_of
from workbench.data.logs.to_rows import GROUP_PREFIX
from workbench.data.quality.cleaning import opening_reply
from workbench.data.records import BadRow
from workbench.data.render import Marked, Message, Refusal, Renderer
from workbench.data.render.adapt import separate_reasoning
from workbench.data.render.layout import is_trained
from workbench.data.rows import Problem, Row
from workbench.data.schemas.columns import TEMPLATE_KWARGS
from workbench.data.schemas.images import PLACEHOLDER
from workbench.data.schemas.messages import untrained
from workbench.data.tokenization.windows import Windows, documents, last_reply_only
from workbench.errors import InputError

_MOST_VARIANTS = 64
_LONGER = "Raise --max-length."
_OTHER_TEMPLATE = "Change the row, or try --tool-format tags or another --chat-template."
# For each kind of row: its name in messages, and the usual objective for it.
_KINDS = {
    "supervised": ("a conversation or a text", "sft"),
    "preference": ("a preference pair", "dpo"),
    "unpaired": ("a reply that is labelled good or bad", "kto"),
    "prompt": ("a prompt alone", "grpo"),
}
# The answers that follow a row's prompt. Each becomes one sequence.
_ANSWERS = {"preference": ("chosen", "rejected"), "unpaired": ("completion",)}


@dataclass
class Tokenized:
    """A row with its examples, each a list of sequences."""

    row: Row  # as it is trained
    examples: list[list[TokenSequence]] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)

    def note(self, kind: str, what: str, fix: str, bad: bool = False, unit: str = "rows") -> None:
        self.problems.append(Problem(kind, self.row.where, what, fix, bad, unit=unit))


def kind_of(content: dict[str, Any]) -> DataKind:
    """The kind of a canonical row, by its keys."""
    if "chosen" in content:
        return "preference"
    if is_labelled_reply(content):
        return "unpaired"
    return "prompt" if "prompt" in content else "supervised"


def check_kind(content: dict[str, Any], wanted: DataKind) -> None:
    """Raise `BadRow` unless the row can be trained as that kind.

    All but plain text also gives a prompt, and a labelled reply also gives a conversation.
    """
    found = kind_of(content)
    if found == wanted or (found, wanted) == ("unpaired", "supervised"):
        return
    if wanted == "prompt" and ("messages" in content or "prompt" in content):
        return
    (given, objective), needed = _KINDS[found], _KINDS[wanted][0]
    what = f"it is {given}, where {needed} is needed"
    raise BadRow("another kind of row", what, f"Train such rows with --objective {objective}.")


@dataclass(frozen=True)
class RowTokenizer:
    """Renders rows as one kind, and fits them into `limit` tokens."""

    renderer: Renderer
    config: DataConfig
    kind: DataKind
    limit: int
    _variants: dict[str, Renderer] = field(default_factory=dict, compare=False, repr=False)

    def tokenize(self, rows: Sequence[Row]) -> list[Tokenized]:
        """Many rows at once, so that the tokenizer can use every core."""
        results = []
        for variables, run in itertools.groupby(rows, lambda row: row.content.get(TEMPLATE_KWARGS)):
            alike = [Tokenized(row) for row in run]
            results += alike
            try:
                renderer = self._renderer_with(variables) if variables else self.renderer
            except InputError as error:
                for result in alike:
                    _refuse(result, Refusal(error.what))
                continue
            replace(self, renderer=renderer)._tokenize(alike)
        return results

    def _renderer_with(self, variables: dict[str, Any]) -> Renderer:
        """For rows with `chat_template_kwargs`. Making one probes the template, so the latest are kept."""
        key = json.dumps(variables, sort_keys=True)
        if key not in self._variants:
            if len(self._variants) >= _MOST_VARIANTS:
                self._variants.clear()
            self._variants[key] = self.renderer.variant(self.renderer.thinking_mode, variables)
        return self._variants[key]

    def _tokenize(self, results: list[Tokenized]) -> None:
        texts: list[list[Marked]] = []
        for result in results:
            try:
                texts.append(self._lay_out(result))
            except (Refusal, BadRow) as error:
                texts.append([])
                _refuse(result, error)
        encoded = iter(self.renderer.encoder.encode([text for row_texts in texts for text in row_texts]))
        for result, row_texts in zip(results, texts, strict=True):
            try:
                if row_texts:
                    self._fit(result, [next(encoded) for _ in row_texts])
            except (Refusal, BadRow) as error:
                _refuse(result, error)

    def _lay_out(self, result: Tokenized) -> list[Marked]:
        """The row's texts; or none, if it is dealt with here."""
        content = dict(self._as_trained(result.row.content))
        result.row = replace(result.row, content=content)
        tools = content.get("tools")
        asked = (message["content"] for message in messages_of(content) if message["role"] == "user")
        if self.renderer.takes_images and any(PLACEHOLDER in text for text in asked):
            result.note("placeholder as text", f"it has {PLACEHOLDER} but no image for it", 'List one in "images".')
        if self.kind == "prompt":
            return [self.renderer.lay_out_prompt(content["prompt"], tools)]
        if self.kind in _ANSWERS:
            return [self._lay_out_answer(result, side) for side in _ANSWERS[self.kind]]
        if is_labelled_reply(content):
            what = "its reply is labelled bad, so it is left out"
            result.note("bad reply left out", what, "To learn from bad replies too, use --objective kto.")
            return []
        if "messages" not in content:
            result.examples = [[piece] for piece in documents(self.renderer, content["text"], self.limit)]
            if not result.examples:
                result.note("nothing to train", "the text is empty; the row is left out", "Remove the row.")
            return []
        messages = content["messages"]
        if opening := opening_reply(result.row):
            result.problems.append(opening)
        if messages and is_trained(messages[0]):
            messages = content["messages"] = [messages[0] | {"weight": 0}, *messages[1:]]
        if not any(map(is_trained, messages)):
            result.note("nothing to train", "it has no reply to train; the row is left out", "Add a reply.")
            return []
        # A long log would cost a rendering of the whole for each reply, only to show that it doesn't fit.
        if _has_turns(messages) and len(repr(messages)) > 16 * self.limit:
            self._cut_into_windows(result)
            return []
        texts, changes = self.renderer.lay_out(messages, tools)
        _note_changes(result, changes)
        return texts

    def _as_trained(self, content: dict[str, Any]) -> dict[str, Any]:
        if self.config.reasoning == "drop":
            content = content | {key: list(map(_without_reasoning, content[key])) for key in message_lists(content)}
        if self.kind == "prompt" and ("messages" in content or "chosen" in content):
            return _as_prompt(content)
        check_kind(content, self.kind)
        if self.kind == "supervised" and is_labelled_reply(content) and content["label"]:
            others = {key: value for key, value in content.items() if key not in ("prompt", "completion", "label")}
            content = others | {"messages": untrained(content["prompt"]) + content["completion"]}
        if self.config.replies == "last" and "messages" in content:
            return content | {"messages": last_reply_only(content["messages"])}
        return content

    def _lay_out_answer(self, result: Tokenized, side: str) -> Marked:
        content = result.row.content
        replies = [message for message in content[side] if is_trained(message)]
        if not any(str(reply.get("content") or "").strip() or reply.get("tool_calls") for reply in replies):
            what = "its completion is empty" if side == "completion" else f"its {side} answer is empty"
            raise BadRow("empty answer", what, "Write the answer, or remove the row.")
        texts, changes = self.renderer.lay_out(untrained(content["prompt"]) + content[side], content.get("tools"))
        if len(texts) > 1:
            raise Refusal("it rewrites earlier turns, so an answer of several replies is not one sequence")
        if side != "rejected":
            _note_changes(result, changes)
        return texts[0]

    def _fit(self, result: Tokenized, sequences: list[TokenSequence]) -> None:
        sequences = list(map(self.renderer.images.fill, sequences, self._conversations(result.row.content)))
        if self.kind == "preference" and _same(*sequences):
            raise BadRow("equal answers", "its chosen and rejected answers are the same", "Remove the pair.")
        if max(map(len, sequences)) <= self.limit:
            result.examples.append(sequences)
        elif self.kind == "supervised" and _has_turns(result.row.content["messages"]):
            self._cut_into_windows(result)
        else:
            self._truncate(result, sequences)

    def _conversations(self, content: dict[str, Any]) -> Iterable[list[Message]]:
        """The messages that each of a row's sequences in turn was made from."""
        if self.kind in _ANSWERS:
            return [content["prompt"] + content[side] for side in _ANSWERS[self.kind]]
        return itertools.repeat(content["prompt" if self.kind == "prompt" else "messages"])

    def _cut_into_windows(self, result: Tokenized) -> None:
        windows = Windows(
            self.renderer,
            result.row.content["messages"],
            result.row.content.get("tools"),
            self.limit,
            self.config.shorten_preamble,
        )
        for sequences in windows:
            self._truncate(result, sequences)
        _note_changes(result, windows.changes)
        if windows.cuts.total() > 1:
            cuts = ", ".join(f"{what}: {count}" for what, count in windows.cuts.items() if count)
            result.note("cut into windows", f"it is longer than {self.limit} tokens ({cuts})", _LONGER)

    def _truncate(self, result: Tokenized, sequences: list[TokenSequence]) -> None:
        cut = [sequence.truncated(self.limit) for sequence in sequences]
        lost = sum(int(whole.trained[len(kept) :].sum()) for whole, kept in zip(sequences, cut, strict=True))
        if not all(kept.trained.any() for kept in cut) or (self.kind == "preference" and _same(*cut)):
            what = f"its prompt leaves no room for a reply within {self.limit} tokens, so it is left out"
            with_image = any(sequence.images for sequence in sequences)
            fix = "Lower --image-size, or raise --max-length." if with_image else _LONGER
            result.note("prompt too long", what, fix, unit="examples")
        elif lost and self.kind == "supervised" and _is_agents_work(result.row):
            what = f"a reply is {lost} tokens too long, and is not trained, since half a call or edit is a wrong one"
            result.note("reply too long", what, _LONGER, unit="replies")
        else:
            result.examples.append(cut)
            if lost:
                what = f"a reply loses its last {lost} tokens, and so its end token"
                result.note("reply cut short", what, _LONGER, unit="replies")


def _is_agents_work(row: Row) -> bool:
    calls_tools = any("tool_calls" in message for message in row.content["messages"])
    return calls_tools or (row.group or "").startswith(GROUP_PREFIX)


def _has_turns(messages: list[Message]) -> bool:
    """A lone question is never shortened: its answer would be trained on a question that was not asked."""
    return sum(message["role"] in ("assistant", "tool") for message in messages) > 1


def _same(first: TokenSequence, second: TokenSequence) -> bool:
    return first.identities.tobytes() == second.identities.tobytes()


def _without_reasoning(message: Message) -> Message:
    if message["role"] != "assistant":
        return message
    return {key: value for key, value in separate_reasoning(message).items() if key != "reasoning_content"}


def _as_prompt(content: dict[str, Any]) -> dict[str, Any]:
    """The last reply becomes the column `answer`: its text, or the whole message if it calls tools."""
    messages = content["messages"] if "messages" in content else content["prompt"] + content["chosen"]
    columns = {key: value for key, value in content.items() if key != "messages"}
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not replies or messages[-1]["role"] == "user":
        return columns | {"prompt": messages}
    reply = messages[replies[-1]]
    answer = [reply] if reply.get("tool_calls") else reply["content"]
    return {"answer": answer} | columns | {"prompt": messages[: replies[-1]]}


def _note_changes(result: Tokenized, changes: set[str]) -> None:
    noted = {problem.what for problem in result.problems}
    for change in sorted(changes - noted):
        result.note("changed for the template", change, _OTHER_TEMPLATE)


def _refuse(result: Tokenized, error: Refusal | BadRow) -> None:
    result.examples, result.problems = [], []
    if isinstance(error, Refusal):
        result.note("refused by the template", f"the chat template refuses it: {error}", _OTHER_TEMPLATE, bad=True)
    else:
        result.problems.append(error.at(result.row.where))
