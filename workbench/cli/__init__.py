"""The command line. Each command is a module here with `add_arguments(parser)` and `run(arguments)`."""

import argparse
import importlib
import logging
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from workbench import __version__, legacy
from workbench.cli.parser import Parser
from workbench.errors import Failure, InputError, as_disk_error

COMMANDS = {
    "ui": "open the app",
    "data": "convert, inspect, show and import data",
    "train": "train a model",
    "resume": "go on from a run's last checkpoint",
    "reward": "try GRPO's rewards on sample replies",
    "runs": "list and manage runs and the queue",
    "stop": "stop a run and save it",
    "compare": "compare engines, models, bits and lengths on the same steps",
    "sweep": "search for good settings",
    "chat": "talk to a run or a model",
    "eval": "measure a run against its base model",
    "predict": "answer each row of a file",
    "export": "write a verified export",
    "push": "upload to the Hugging Face Hub",
    "serve": "serve a run with OpenAI's and Anthropic's APIs",
    "agent": "use a run in a coding agent, or capture the agent's prompt",
    "trust": "allow a model's own Python code to run",
    "space": "write or push the demo as a Hugging Face Space",
    "doctor": "check each engine's fast path on this machine",
}


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser = Parser(prog="workbench", description="From your own data to a tuned language model.")
    parser.add_argument("--version", action="version", version=f"workbench {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name in words[:1]:  # importing every command would slow each one down
            _module(name).add_arguments(command)
    words, foreign = legacy.current_flags(words), []
    if "--" in words and words[0] in COMMANDS and getattr(_module(words[0]), "TAKES_FOREIGN_ARGUMENTS", False):
        words, foreign = words[: words.index("--")], words[words.index("--") + 1 :]
    return parser.parse_args(words, argparse.Namespace(foreign=foreign))


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    logging.basicConfig(format="%(message)s")
    logging.getLogger("workbench").setLevel(logging.INFO)
    try:
        arguments = parse(words)
        return _module(words[0]).run(arguments) or 0
    except (InputError, Failure) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    except OSError as error:
        if not (disk_error := as_disk_error(error, error.filename or "A file")):
            raise
        print(f"Error: {disk_error}", file=sys.stderr)
        return 1


def _module(command: str) -> ModuleType:
    return importlib.import_module(f"workbench.cli.{command}")
