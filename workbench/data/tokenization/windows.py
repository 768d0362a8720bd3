"""Cut what is longer than the limit: a conversation into windows at its turns, a text into documents."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from workbench.data.examples import TokenSequence
from workbench.data.render import Message, Renderer, Tools
from workbench.data.render.layout import is_trained
from workbench.errors import InputError

_LEAST_KEPT = 80  # characters of a shortened message


@dataclass(frozen=True)
class _Squeeze:
    """How a window makes room. Lengths are in characters, of which a token has about four."""

    result_length: int
    recap: bool = True  # the window starts with the turn before it, untrained
    request_length: int | None = None
    all_tools: bool = True


@dataclass
class Windows:
    """Windows of at most `limit` tokens, unless one reply alone is longer. Each reply is trained in exactly one.

    A turn is a reply with the messages that lead to it and the results of its calls. A window holds the system prompt,
    the task, the latest request, the turn before it as context, and as many turns as fit.
    """

    renderer: Renderer
    messages: list[Message]
    tools: Tools
    limit: int
    shorten_preamble: bool = False  # the system prompt and the tools, which an agent always sends whole
    changes: set[str] = field(default_factory=set)  # what the template needed
    cuts: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self._turns: list[list[int]] = [[]]
        self._requests: list[int | None] = [None]  # for each turn, the last user message before it
        request, replied = None, False
        for index, message in enumerate(self.messages):
            if replied and message["role"] != "tool":
                self._turns.append([])
                self._requests.append(request)
                replied = False
            self._turns[-1].append(index)
            replied |= message["role"] == "assistant"
            request = index if message["role"] == "user" else request
        roles = [message["role"] for message in self.messages]
        task = roles.index("user") if "user" in roles else 0
        opening = next(turn for turn in self._turns if task in turn)
        self._opening = [index for index in range(opening[-1] + 1) if roles[index] in ("system", "user")]
        self._shortened: set[int] = set()

    def __iter__(self) -> Iterator[list[TokenSequence]]:
        wanted = [number for number, turn in enumerate(self._turns) if any(is_trained(self.messages[i]) for i in turn)]
        done, size = 0, 4
        while done < len(wanted):
            first = wanted[done]
            squeeze = self._squeeze_for(first)
            size = self._most_that_fit(wanted, done, squeeze, size)
            while True:
                window, tools = self._window(first, wanted[done + size - 1], squeeze)
                sequences, changes = self._encode(list(window.values()), tools)
                # A branch can be longer than the whole, when the template drops earlier reasoning.
                if size == 1 or max(map(len, sequences)) <= self.limit:
                    break
                size -= 1
            self.changes |= changes
            self._count_cuts(window, squeeze)
            yield sequences
            done += size

    def _squeeze_for(self, turn: int) -> _Squeeze:
        """The mildest one under which the turn fits, or failing that, under which its reply gets half the room."""
        lengths = [max(self.limit // share, _LEAST_KEPT) for share in (1, 4, 16)]
        squeezes = [_Squeeze(length) for length in lengths]
        squeezes += [_Squeeze(lengths[-1], False, length) for length in (None, 2 * self.limit, *lengths)]
        if self.tools and self.shorten_preamble:
            squeezes += [_Squeeze(lengths[-1], False, length, False) for length in (None, *lengths)]
        roomy = []
        for squeeze in squeezes:
            sequence = self._last_reply(turn, turn, squeeze)
            if len(sequence) <= self.limit:
                return squeeze
            if sequence.trained.argmax() <= self.limit // 2:
                roomy.append(squeeze)
        has_preamble = self.tools or self.messages[0]["role"] == "system"
        if has_preamble and not self.shorten_preamble and sequence.trained.argmax() >= self.limit:
            needed = -(-len(self._last_reply(turn, turn, squeezes[0])) // 256) * 256
            what = f"{self.limit} tokens leave no room for a reply after a conversation's system prompt and tools"
            raise InputError("--max-length", what, f"Give {needed} or more, or add --shorten-preamble.")
        return roomy[0] if roomy else squeezes[-1]

    def _most_that_fit(self, turns: list[int], start: int, squeeze: _Squeeze, guess: int) -> int:
        """How many of `turns[start:]` fit into a window, and at least one.

        The search doubles its stride outwards from the guess, and halves the gap only once it has overshot. So it never
        renders much more than a window, however long the log is.
        """
        fits, too_many, stride = 1, len(turns) - start + 1, 1
        size = min(max(guess, 2), too_many - 1)
        while fits + 1 < too_many:
            if len(self._last_reply(turns[start], turns[start + size - 1], squeeze)) <= self.limit:
                fits, size = size, size + stride
            else:
                too_many, size = size, size - stride
            if not fits < size < too_many:
                size = (fits + too_many) // 2
            stride *= 2
        return fits

    def _last_reply(self, first: int, last: int, squeeze: _Squeeze) -> TokenSequence:
        window, tools = self._window(first, last, squeeze)
        return self._encode(last_reply_only(list(window.values())), tools)[0][-1]

    def _encode(self, messages: list[Message], tools: Tools) -> tuple[list[TokenSequence], set[str]]:
        texts, changes = self.renderer.lay_out(messages, tools)
        return [
            self.renderer.images.fill(sequence, messages) for sequence in self.renderer.encoder.encode(texts)
        ], changes

    def _window(self, first: int, last: int, squeeze: _Squeeze) -> tuple[dict[int, Message], Tools]:
        """The messages for turns `first` to `last`, by their place in the conversation."""
        start = max(first - squeeze.recap, 0)
        held = [index for turn in self._turns[start : last + 1] for index in turn]
        request = self._requests[start] if self.messages[held[0]]["role"] != "user" else None
        window: dict[int, Message] = {}
        for index in sorted(
            {*(place for place in self._opening if place < held[0]), *held, *([] if request is None else [request])}
        ):
            message = self.messages[index]
            if message["role"] == "system" and not self.shorten_preamble:
                pass
            elif message["role"] != "assistant":
                message = _shorten(
                    message, squeeze.result_length if message["role"] == "tool" else squeeze.request_length
                )
            elif index < self._turns[first][0]:
                message = message | {"weight": 0}
            window[index] = message
        tools = self.tools
        if tools and not squeeze.all_tools:
            called = {
                call["function"]["name"] for message in window.values() for call in message.get("tool_calls") or []
            }
            tools = [tool for tool in tools if tool.get("function", tool).get("name") in called]
        return window, tools

    def _count_cuts(self, window: dict[int, Message], squeeze: _Squeeze) -> None:
        self.cuts["windows"] += 1
        self.cuts["windows with only the tools they call"] += not squeeze.all_tools
        for index, message in window.items():
            if message.get("content") != self.messages[index].get("content") and index not in self._shortened:
                self._shortened.add(index)
                self.cuts[f"{message['role']} messages shortened in the middle"] += 1


def last_reply_only(messages: list[Message]) -> list[Message]:
    trained = [index for index, message in enumerate(messages) if is_trained(message)]
    earlier = set(trained[:-1])
    return [message | {"weight": 0} if index in earlier else message for index, message in enumerate(messages)]


def documents(renderer: Renderer, text: str, limit: int) -> Iterator[TokenSequence]:
    """Pieces that end at a line break where one is near. Each token is predicted once, and the end token only last."""
    tokens, start_token = renderer.document(text), renderer.document_start
    done = 1
    while done < len(tokens):
        end = min(done + limit - 1, len(tokens))
        if end < len(tokens):
            near = range(end, end - min(limit // 4, 256), -1)
            end = next((place for place in near if "\n" in renderer.decode(tokens[place - 1 : place])), end)
        # A first token is never predicted, so it is the start token, or else the last one of the piece before.
        piece = np.concatenate([start_token if len(start_token) else tokens[done - 1 : done], tokens[done:end]])
        yield TokenSequence(piece, np.ones(len(piece), bool))
        done = end


def _shorten(message: Message, length: int | None) -> Message:
    text = message.get("content")
    if length is None or not isinstance(text, str) or len(text) <= length + _LEAST_KEPT:
        return message
    half = length // 2
    return message | {"content": f"{text[:half]}\n[... {len(text) - 2 * half} characters left out ...]\n{text[-half:]}"}
