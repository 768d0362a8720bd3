"""One browser tab's conversation. A thread writes the replies into it while the page shows them."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Self

from workbench.config.chat import LoadSettings, ReplySettings
from workbench.data.images.files import thumbnail
from workbench.data.records import BadRow
from workbench.errors import InputError
from workbench.inference.conversation import Reply, before_last_reply, save_correction, user_message, with_system
from workbench.inference.host import chat_host
from workbench.inference.ratings import save_rating
from workbench.progress import Progress
from workbench.replies.parsing import Message, Tools, parse_reply
from workbench.subprocesses import Subprocess, SubprocessStopped

_THUMBNAIL_SIDE = 256


@dataclass(frozen=True)
class Setup:
    source: str
    loading: LoadSettings
    settings: ReplySettings
    system: str
    tools: Tools
    compare: bool  # the base model answers too


@dataclass
class Answer:
    """What one model wrote."""

    by: str
    reply: Reply = field(default_factory=Reply)
    rated: bool = False  # it has had a thumb, and a second one would repeat or contradict that row


@dataclass(frozen=True)
class Attachment:
    """An image for a message."""

    file: str
    thumbnail: str  # a data URL

    @classmethod
    def read(cls, file: str) -> Self:
        try:
            return cls(file, thumbnail(file, _THUMBNAIL_SIDE)[0])
        except BadRow as bad:
            raise InputError("Images", bad.what, bad.fix) from None


@dataclass
class Turn:
    message: Message
    answer: Answer | None = None  # the message as the model wrote it
    base: Answer | None = None  # what the base model wrote in its place; the conversation doesn't go on from this
    images: Sequence[Attachment] = ()

    @classmethod
    def asking(cls, text: str, images: Sequence[Attachment] = ()) -> Self:
        if not text.strip() and not images:
            raise InputError("Message", "is empty", "Type something to ask.")
        return cls(user_message(text, [image.file for image in images]), images=images)


@dataclass(eq=False)
class Dialogue:
    turns: list[Turn] = field(default_factory=list)
    loading: Progress | None = None
    busy: bool = False
    _stopping: bool = False

    @property
    def messages(self) -> list[Message]:
        return [turn.message for turn in self.turns]

    def without_last_reply(self) -> list[Turn]:
        return self.turns[: len(before_last_reply(self.messages))]

    def answer(self, asked: list[Turn], setup: Setup) -> None:
        """Go on from `asked`. If no reply comes of it, the conversation is as it was before."""
        before, self.turns, self._stopping = self.turns, asked, False
        turn = Turn({"role": "assistant", "content": ""})
        try:
            with chat_host.subprocess(self, self._show_waiting) as subprocess:
                self._write(subprocess, turn, setup)
        except SubprocessStopped:
            if not self._stopping:
                raise
        finally:
            self.loading = None
            if turn.answer and turn.answer.reply.tokens:
                turn.message = parse_reply(turn.answer.reply.text, setup.tools)
            else:
                self.turns = before

    def stop(self) -> None:
        self._stopping = True
        if self.loading:  # a download can't be asked to stop
            chat_host.cancel(self)

    def correct(self, text: str, dataset: str, system: str, tools: Tools) -> None:
        """Save a better last reply to a dataset, and go on from it."""
        message = save_correction(dataset, with_system(system, self.messages), tools, text)
        self.turns = [*self.without_last_reply(), Turn(message, Answer("Your correction", Reply(text, "stop")))]

    @property
    def last_answer(self) -> Answer | None:
        return next((turn.answer for turn in reversed(self.turns) if turn.answer), None)

    def rate(self, good: bool, dataset: str, system: str, tools: Tools) -> None:
        """Save the last reply to a dataset, with a thumb up or down."""
        answer = self.last_answer
        if not answer or answer.rated:
            raise InputError("Chat", "there is no reply that is still to be rated", "Send a message, or press Retry.")
        save_rating(dataset, with_system(system, self.messages), tools, answer.reply, good)
        answer.rated = True

    def _write(self, subprocess: Subprocess, turn: Turn, setup: Setup) -> None:
        name, base_name = subprocess.call(
            "workbench.inference.hosted:load", setup.source, setup.loading, on_progress=self._show_loading
        )
        asked = (setup.source, setup.loading, with_system(setup.system, self.messages), setup.tools, setup.settings)
        turn.answer, turn.base = Answer(name), Answer(base_name) if setup.compare and base_name else None
        self.turns, self.loading = [*self.turns, turn], None
        for answer in (turn.answer, turn.base):
            if answer and not self._stopping:
                with closing(
                    subprocess.stream("workbench.inference.hosted:reply", *asked, answer is turn.base)
                ) as replies:
                    for answer.reply in replies:
                        if self._stopping:
                            break

    def _show_waiting(self, ahead: int) -> None:
        if self._stopping:
            raise SubprocessStopped
        waiting = "Waiting for 1 other conversation" if ahead == 1 else f"Waiting for {ahead} other conversations"
        self.loading = Progress(waiting if ahead else "Getting the model ready")

    def _show_loading(self, progress: Progress) -> None:
        self.loading = progress
