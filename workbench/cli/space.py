"""`workbench space`"""

import argparse
import tempfile
from pathlib import Path

from workbench.cli.flags import add_settings, given_settings
from workbench.demo.limits import MODEL
from workbench.demo.space import write_space
from workbench.errors import InputError
from workbench.export.hub.upload import Destination, upload_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="Write the Space's files to a new or empty folder.")
    parser.add_argument("--model", default=MODEL, help=f"The Hub id of the one model that it trains. Default: {MODEL}.")
    add_settings(parser, Destination)


def run(arguments: argparse.Namespace) -> None:
    given = given_settings(arguments, Destination)
    if not (given or arguments.out):
        raise InputError("workbench space", "no place was given", "Give --out FOLDER, --repo OWNER/NAME, or both.")
    destination = Destination.from_dict(given) if given else None
    if destination and Path(arguments.model).exists():
        raise InputError("--model", "a Space can't reach a folder on this machine", "Give a public model's Hub id.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.out.expanduser() if arguments.out else Path(scratch)
        write_space(folder, arguments.model)
        print(upload_folder(folder, destination, "space") if destination else folder)
