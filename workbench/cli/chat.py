"""`workbench chat`"""

import argparse
import json
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

from workbench import legacy
from workbench.cli.flags import add_settings, given_settings
from workbench.config.chat import LoadSettings, ReplySettings
from workbench.data.images.pixels import BadImage, open_image, read_image
from workbench.errors import Failure, InputError
from workbench.inference.conversation import Reply, read_tools, save_correction
from workbench.inference.opening import Opening, opening_of
from workbench.inference.ratings import DEFAULT_DATASET, save_rating
from workbench.inference.session import Chat
from workbench.replies.parsing import Tools
from workbench.terminal import ProgressBar, printable

log = logging.getLogger(__name__)

_HELP = """Ctrl-C stops a reply, and Ctrl-D leaves. A line that ends in \\ goes on.
/image FILE  add an image to the next message
/retry         write the last reply again
/correct SET   type a better last reply, and save it to a dataset
/good SET      save the last reply to a dataset as a good one, for KTO
/bad SET       save it as a bad one
/clear         start again"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="RUN_or_MODEL", help="A run, RUN@STEP, an adapter's folder or a model.")
    parser.add_argument("--prompt", metavar="TEXT", help="Print only the reply to this. With -, it is read from stdin.")
    parser.add_argument(
        "--image", metavar="FILE", action="append", default=[], help="For the first message. May be repeated."
    )
    parser.add_argument("--system", metavar="TEXT", help="A system prompt.")
    parser.add_argument("--tools", metavar="FILE", type=Path, help="A JSON file with a list of tool definitions.")
    parser.add_argument("--like-data", action="store_true", help="Use the system prompt and tools of the run's data.")
    parser.add_argument("--base", action="store_true", help="Let the model answer as it was before tuning.")
    add_settings(parser, ReplySettings)
    add_settings(parser, LoadSettings)


def run(arguments: argparse.Namespace) -> None:
    prompt = sys.stdin.read() if arguments.prompt == "-" else arguments.prompt
    if prompt is not None and not prompt.strip():
        raise InputError("--prompt", "is empty", "Give a message, or drop it to chat.")
    images = list(map(_read_image, arguments.image))
    opening = opening_of(arguments.source) if arguments.like_data else Opening()
    with ProgressBar() as on_progress:
        chat = Chat(
            arguments.source,
            system=opening.system if arguments.system is None else arguments.system,
            tools=_read_tools(arguments.tools) if arguments.tools else opening.tools,
            base=arguments.base,
            on_progress=on_progress,
            **given_settings(arguments, ReplySettings),
            **given_settings(arguments, LoadSettings),
        )
    if prompt is None:
        _converse(chat, images)
    else:
        _print_reply(chat, prompt, images)


def _converse(chat: Chat, images: list[bytes]) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` a history and editing)
    log.info(_HELP)
    with suppress(EOFError):
        while True:
            call = next(iter(chat.calls), None)
            asking = f"Result of {call['name']}({json.dumps(call['arguments'])})" if call else "You"
            line = "\n".join(_typed_lines(printable(asking)))
            try:
                _act(chat, line, images)
            except (InputError, Failure) as error:
                log.error("%s", error)
            except KeyboardInterrupt:
                log.info("Stopped.")


def _act(chat: Chat, line: str, images: list[bytes]) -> None:
    """`images` are those that wait for the next message."""
    command, _, argument = line.strip().partition(" ")
    if legacy.CHAT_COMMANDS.get(command, command) == "/image":
        images.append(_read_image(argument.strip().strip("'\"")))
    elif command == "/retry":
        chat.undo()
        _print_reply(chat)
    elif command == "/clear":
        images.clear()
        chat.messages = [message for message in chat.messages if message["role"] == "system"]
    elif command == "/correct":
        name = argument.strip() or "corrections"
        better = "\n".join(_typed_lines("Better reply"))
        corrected = save_correction(name, chat.messages, chat.tools, better)
        chat.undo()
        chat.messages.append(corrected)
        chat.last_reply = Reply(better, "stop")
        log.info("Saved. Train on it with --data %r.", name)
    elif command in ("/good", "/bad"):
        name = argument.strip() or DEFAULT_DATASET
        save_rating(name, chat.messages, chat.tools, chat.last_reply, good=command == "/good")
        log.info("Saved. Train on it with --objective kto --data %r.", name)
    elif command == "/help":
        log.info(_HELP)
    elif chat.calls:
        chat.add_result(line)
        if not chat.calls:
            _print_reply(chat)
    elif command:
        sent, images[:] = list(images), []
        _print_reply(chat, line, sent)


def _print_reply(chat: Chat, text: str | None = None, images: Sequence[bytes] = ()) -> None:
    try:
        with closing(chat.stream(text, images=images)) as pieces:
            for piece in pieces:
                print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    finally:
        print(flush=True)
    if chat.last_reply.finish == "length":
        log.warning("The reply was cut off after %d tokens (see --max-tokens).", chat.last_reply.tokens)


def _typed_lines(asking: str) -> Iterator[str]:
    shown = sys.stdin.isatty() and sys.stdout.isatty()
    line = input(f"\n{asking}> " if shown else "")
    while line.endswith("\\"):
        yield line[:-1]
        line = input()
    yield line


def _read_image(name: str) -> bytes:
    try:
        content = read_image(os.path.expanduser(name))  # noqa: PTH111  (never raises)
        open_image(content)
    except BadImage as bad:
        raise InputError(name or "Image", bad.what, bad.fix) from None
    return content


def _read_tools(path: Path) -> Tools:
    try:
        return read_tools(path.expanduser().read_text(encoding="utf-8-sig", errors="replace"), path)
    except OSError as error:
        raise InputError(path, f"can't be read ({error.strerror})", "Check the path.") from None
