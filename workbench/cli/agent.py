"""`workbench agent run`, `config` and `capture`"""

import argparse
import json
import logging
import shlex

from workbench.agents.capture import capture
from workbench.agents.connections import AGENTS, Endpoint
from workbench.agents.session import run_agent
from workbench.cli.flags import add_settings, given_settings
from workbench.config.chat import LoadSettings, ReplySettings, ServeSettings
from workbench.data.logs.captures import capture_file, write_capture
from workbench.errors import InputError
from workbench.inference.model import load_renderer, model_context
from workbench.inference.server import TUNED
from workbench.inference.source import find_source

log = logging.getLogger(__name__)

TAKES_FOREIGN_ARGUMENTS = True  # after `--`, for the agent
_USUAL_CONTEXT = 32768


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)

    def action(name: str, summary: str, with_run: bool = True) -> argparse.ArgumentParser:
        command = actions.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        command.add_argument("agent", metavar="AGENT", choices=AGENTS, help=f"One of {', '.join(AGENTS)}.")
        if with_run:
            command.add_argument("source", metavar="RUN", help="A run, RUN@STEP, an adapter's folder or a model.")
        return command

    running = action("run", "start the server, and the agent on it")
    running.epilog = "What follows -- goes to the agent. Its own settings and approvals stay as they are."
    running.add_argument("--base", action="store_true", help="Let the model answer as it was before tuning.")
    for group in (ServeSettings, ReplySettings, LoadSettings):
        add_settings(running, group)

    config = action("config", "print the lines that start the server and the agent")
    config.add_argument("--port", type=int, default=8000, help="The server's. Default: 8000.")
    about = f"Default: the model's limit, at most {_USUAL_CONTEXT}."
    config.add_argument("--context-length", type=int, metavar="N", help=about)
    config.add_argument("--json", action="store_true", help="Print them as JSON.")

    capturing = action("capture", "keep the installed agent's system prompt and tools, for training", with_run=False)
    capturing.epilog = "What follows -- goes to the agent, for example the tools that you usually allow."
    capturing.add_argument("--json", action="store_true", help="Print the result as JSON.")


def run(arguments: argparse.Namespace) -> int | None:
    return {"run": _run, "config": _config, "capture": _capture}[arguments.action](arguments)


def _run(arguments: argparse.Namespace) -> int:
    settings = (
        LoadSettings(**given_settings(arguments, LoadSettings)),
        ReplySettings(**given_settings(arguments, ReplySettings)),
        ServeSettings(**given_settings(arguments, ServeSettings)),
    )
    return run_agent(
        AGENTS[arguments.agent], find_source(arguments.source), arguments.foreign, settings, arguments.base
    )


def _config(arguments: argparse.Namespace) -> None:
    agent, source = AGENTS[arguments.agent], find_source(arguments.source)
    if not 0 < arguments.port < 2**16:
        raise InputError("--port", f"{arguments.port} is not a port", "Give a number from 1 to 65535.")
    context = ServeSettings(context_length=arguments.context_length).context_length
    context = context or min(_USUAL_CONTEXT, model_context(source, LoadSettings()))
    takes_images = load_renderer(source, LoadSettings()).takes_images
    endpoint = Endpoint(f"http://127.0.0.1:{arguments.port}/v1", TUNED, context, takes_images)
    serve = ["workbench", "serve", arguments.source, "--port", str(arguments.port), "--context-length", str(context)]
    log.warning("%s", agent.approvals)
    if arguments.json:
        words, variables = agent.connect(endpoint)
        described = {"serve": serve, "command": [agent.name, *words, *arguments.foreign], "environment": variables}
        print(json.dumps(described | {"key_variable": agent.key_variable}))
    else:
        print(f"# In one terminal:\n{shlex.join(serve)}\n\n# In another, in your project:")
        print(" ".join([agent.shell_line(endpoint), *map(shlex.quote, arguments.foreign)]))


def _capture(arguments: argparse.Namespace) -> None:
    agent = AGENTS[arguments.agent]
    found, replaced = capture(agent, arguments.foreign)
    write_capture(found, path := capture_file(found.agent))
    names, size = [tool["function"]["name"] for tool in found.tools], sum(map(len, found.system))
    if replaced:
        log.warning("Replaced with placeholders: %s.", ", ".join(f"{kind} ({n})" for kind, n in replaced.items()))
    if arguments.json:
        about = {"agent": agent.name, "version": found.version, "file": str(path), "system_characters": size}
        print(json.dumps(about | {"tools": names, "replaced": replaced}))
    else:
        print(f"Kept {agent.title}'s system prompt of {size:,} characters and its tools ({', '.join(names)}) in {path}")
