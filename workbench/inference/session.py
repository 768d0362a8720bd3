"""A conversation with a model in this process."""

from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from workbench import legacy
from workbench.config.chat import LoadSettings, ReplySettings
from workbench.config.settings import describe
from workbench.errors import InputError
from workbench.inference.conversation import (
    Reply,
    before_last_reply,
    open_calls,
    read_tools,
    result_message,
    user_message,
    with_system,
)
from workbench.inference.model import Model
from workbench.inference.source import find_source
from workbench.progress import OnProgress, ignore
from workbench.replies.parsing import Message, Tools, parse_reply
from workbench.runs.store.folder import Run


class Chat:
    """
    chat = Chat(run, temperature=0.7)
    print(chat.ask("What is 17 + 25?"))

    `source` is a run, "RUN@STEP", an adapter's folder or a model. `settings` are those of `ReplySettings` and
    `LoadSettings`. With `base`, the model that the source was tuned from answers.
    """

    def __init__(
        self,
        source: str | Path | Run,
        *,
        system: str | None = None,
        tools: Tools = None,
        base: bool = False,
        on_progress: OnProgress = ignore,
        **settings: Any,
    ) -> None:
        loading = {name: settings.pop(name) for name in describe(LoadSettings) if name in settings}
        self.settings = ReplySettings.from_dict(settings)
        self.tools, self.base = read_tools(tools), base
        self.messages: list[Message] = with_system(system, [])
        self.last_reply = Reply()
        self.model = Model(find_source(source), LoadSettings(**loading), on_progress)
        if base and not self.model.base_name:
            raise InputError(
                "--base", f"{self.model.name} is not a run or adapter, so it has no base model", "Drop it."
            )

    @legacy.old_arguments
    def ask(self, text: str | None = None, *, images: Sequence[str | Path | bytes] = ()) -> str:
        """The reply to a message, with its tags. Without a message, the reply to `messages` as they stand.

        Each image is a file's path or its content.
        """
        return "".join(self.stream(text, images=images))

    @legacy.old_arguments
    def stream(
        self, text: str | None = None, *, images: Sequence[str | Path | bytes] = ()
    ) -> Generator[str, None, None]:
        """As `ask`, piece by piece. A reply that is broken off stays in `messages` as far as it came."""
        asked = self.messages if text is None and not images else [*self.messages, user_message(text or "", images)]
        shown = Reply()
        try:
            with closing(self.model.reply(asked, self.tools, self.settings, self.base)) as replies:
                for reply in replies:
                    piece, shown = reply.text[len(shown.text) :], reply
                    if piece:
                        yield piece
        finally:
            if shown.tokens:
                self.messages, self.last_reply = [*asked, parse_reply(shown.text, self.tools)], shown

    @property
    def calls(self) -> list[Message]:
        """The tool calls that wait for a result, each with `name` and `arguments`."""
        return open_calls(self.messages)

    def add_result(self, result: str) -> None:
        """Answer the first of `calls`. Once none is left, `ask()` lets the model go on."""
        self.messages.append(result_message(self.messages, result))

    def undo(self) -> None:
        """Take the last reply back, so that `ask()` tries again."""
        self.messages = before_last_reply(self.messages)
