"""Text from tokens as they come."""

from collections.abc import Callable, Iterable, Sequence

from workbench.replies.parsing import without_begun

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class GrowingText:
    """Shows only what no later token can change: not half a character, and not the start of a stop text."""

    def __init__(self, decode: Callable[[Iterable[int]], str], stops: Sequence[str] = ()) -> None:
        self._decode, self._stops = decode, [stop for stop in stops if stop]
        self._text = ""
        # How a token reads depends on the one before it, which may hold its leading space or bytes.
        self._context: list[int] = []
        self._waiting: list[int] = []
        self.stopped = False

    def add(self, token: int) -> None:
        self._waiting.append(token)
        if (new := self._new()) and not new.endswith(_INCOMPLETE):
            self._text += new
            self._context, self._waiting = self._waiting, []
            if places := [self._text.index(stop) for stop in self._stops if stop in self._text]:
                self._text, self.stopped = self._text[: min(places)], True

    def so_far(self) -> str:
        return without_begun(self._text, self._stops)

    def whole(self) -> str:
        """The text once no token follows."""
        return self._text + self._new()

    def _new(self) -> str:
        return self._decode(self._context + self._waiting)[len(self._decode(self._context)) :]
