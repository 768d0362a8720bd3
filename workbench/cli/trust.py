"""`workbench trust`"""

import argparse

from workbench.errors import InputError
from workbench.models import model_code


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help="A Hub id or a folder. Without one, the trusted models are listed.")
    parser.add_argument("--withdraw", action="store_true", help="Take the consent back.")


def run(arguments: argparse.Namespace) -> None:
    if arguments.model is None and arguments.withdraw:
        raise InputError("--withdraw", "no model was given", "`workbench trust` lists those that are trusted.")
    if arguments.model is None:
        for model in model_code.trusted_models():
            print(model)
    elif arguments.withdraw:
        model_code.distrust(arguments.model)
    else:
        print(
            "These files may now run, for as long as they don't change:", *model_code.trust(arguments.model), sep="\n"
        )
