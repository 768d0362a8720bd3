"""`workbench serve`"""

import argparse
import os
from contextlib import closing, suppress

from workbench.cli.flags import add_settings, given_settings
from workbench.config.chat import LoadSettings, ReplySettings, ServeSettings
from workbench.inference.server import Server
from workbench.inference.source import find_source
from workbench.terminal import ProgressBar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With WORKBENCH_API_KEY set, requests need that key. The sampling flags are a request's defaults."
    parser.add_argument("source", metavar="RUN", help="A run, RUN@STEP, an adapter's folder or a model.")
    parser.add_argument("--host", default="127.0.0.1", help="Any address beyond loopback needs a key.")
    parser.add_argument("--port", type=int, default=8000, help="Default: 8000. With 0, any free one.")
    parser.add_argument("--name", help="What requests call the model. Default: the run's name.")
    for group in (ServeSettings, ReplySettings, LoadSettings):
        add_settings(parser, group)


def run(arguments: argparse.Namespace) -> None:
    defaults = ReplySettings(**given_settings(arguments, ReplySettings))
    serving = ServeSettings(**given_settings(arguments, ServeSettings))
    loading, source = LoadSettings(**given_settings(arguments, LoadSettings)), find_source(arguments.source)
    key = os.environ.get("WORKBENCH_API_KEY")
    with closing(Server(arguments.host, arguments.port, key, defaults, serving)) as server:
        with ProgressBar() as on_progress:
            model = server.load(source, loading, on_progress)
        name = arguments.name or model.name
        print(f"Serving the model {name!r} at {server.address}  Ctrl-C ends it.", flush=True)
        with suppress(KeyboardInterrupt):
            server.serve(model, name)
