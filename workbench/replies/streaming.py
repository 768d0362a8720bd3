"""Text from tokens as they come."""

from collections.abc import Callable, Iterable, Sequence

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class GrowingText:
    """Shows only what no later token can change: not half a character, and not the start of a stop text."""

    def __init__(self, decode: Callable[[Iterable[int]], str], stops: Sequence[str] = ()) -> None:
        self._decode, self._stops = decode, [_StopMatcher(stop) for stop in stops if stop]
        self._text = ""
        # How a token reads depends on the one before it, which may hold its leading space or bytes.
        self._context: list[int] = []
        self._waiting: list[int] = []
        self.stop: str | None = None  # the stop text that ended it

    def add(self, token: int) -> None:
        self._waiting.append(token)
        new = self._new_text()
        if not new or new.endswith(_INCOMPLETE):
            return
        self._context, self._waiting = self._waiting, []
        found = [(end - len(stop.text), stop.text) for stop in self._stops if (end := stop.feed(new))]
        if found:
            start, self.stop = min(found)
            self._text = (self._text + new)[: len(self._text) + start]
        else:
            self._text += new

    def so_far(self) -> str:
        held_back = 0 if self.stop else max((stop.matched for stop in self._stops), default=0)
        return self._text[: len(self._text) - held_back]

    def whole(self) -> str:
        """The text once no token follows."""
        return self._text + self._new_text()

    def _new_text(self) -> str:
        return self._decode(self._context + self._waiting)[len(self._decode(self._context)) :]


class _StopMatcher:
    """Knuth, Morris and Pratt's search, so that the time is linear in the reply however long the stop text is."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.matched = 0  # how much of the stop text the reply ends with
        # borders[n] is the longest proper prefix of text[:n] that is also its suffix. It grows with `matched`.
        self._borders = [0, 0]

    def feed(self, piece: str) -> int | None:
        """Where in this next piece of the reply the stop text ends, if it does."""
        for end, character in enumerate(piece, 1):
            self.matched = self._step(self.matched, character)
            if self.matched == len(self.text):
                return end
            if self.matched == len(self._borders):
                self._borders.append(self._step(self._borders[-1], self.text[self.matched - 1]))
        return None

    def _step(self, matched: int, character: str) -> int:
        while matched and self.text[matched] != character:
            matched = self._borders[matched]
        return matched + 1 if self.text[matched] == character else 0
