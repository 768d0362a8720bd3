"""`workbench data generate`"""

import argparse
import json
import logging

from workbench.cli.flags import add_settings, given_settings
from workbench.config.settings import describe
from workbench.config.teacher import GenerateConfig
from workbench.terminal import ProgressBar, printable

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The key for an address goes in WORKBENCH_TEACHER_KEY."
    parser.add_argument("data", nargs="+", metavar="SOURCE", help=describe(GenerateConfig)["data"].help)
    parser.add_argument("--name", help="The new dataset's name. Default: from the source's.")
    parser.add_argument("--replace", action="store_true", help="Replace a dataset of that name.")
    parser.add_argument("--dry-run", action="store_true", help="Only estimate the tokens, and show the first prompts.")
    parser.add_argument("--json", action="store_true", help="Print the outcome as one JSON value.")
    add_settings(parser, GenerateConfig, describe(GenerateConfig).keys() - {"data"})


def run(arguments: argparse.Namespace) -> None:
    from workbench.synthesis.generate import estimate, generate

    config = GenerateConfig.from_dict(given_settings(arguments, GenerateConfig))
    expected = estimate(config)
    if arguments.dry_run:
        text = "\n\n────\n".join([str(expected), *expected.first_prompts])
        print(json.dumps(vars(expected)) if arguments.json else printable(text))
        return
    log.info("%s", expected)
    with ProgressBar() as on_progress:
        generated = generate(config, arguments.name, arguments.replace, on_progress=on_progress)
    log.info("%s", printable(str(generated)))
    print(json.dumps(vars(generated)) if arguments.json else generated.name)
