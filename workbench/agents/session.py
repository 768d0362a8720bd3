"""An agent on a model, from the server's start to the agent's end."""

import logging
import secrets
import signal
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from workbench import paths
from workbench.agents.connections import Agent, Endpoint
from workbench.config.chat import LoadSettings, ReplySettings, ServeSettings
from workbench.errors import InputError
from workbench.inference.server import BASE, TUNED, Server
from workbench.inference.source import Source
from workbench.terminal import ProgressBar

log = logging.getLogger(__name__)


def run_agent(
    agent: Agent,
    source: Source,
    arguments: Sequence[str],
    settings: tuple[LoadSettings, ReplySettings, ServeSettings],
    base: bool = False,
) -> int:
    """Serve the model on a free port, under a key that only this agent has. Returns the agent's exit status."""
    agent.program()  # a missing one is reported before a model is loaded
    loading, defaults, serving = settings
    key = secrets.token_urlsafe(24)
    with closing(Server("127.0.0.1", 0, key, defaults, serving)) as server:
        with ProgressBar() as on_progress:
            model = server.load(source, loading, on_progress)
        if base and not model.base_name:
            raise InputError("--base", f"{model.name} is not a run or adapter, so it has no base model", "Drop it.")
        endpoint = Endpoint(server.address, BASE if base else TUNED, model.context, model.renderer.takes_images)
        log_file = paths.home() / "agent-server.log"
        log.warning("%s", agent.approvals)
        log.info("Starting %s on %s, with a context of %d tokens.", agent.title, model.name, model.context)
        log.info("The server writes its log to %s.", log_file)
        with (
            _logging_to(log_file),
            _leaving_interrupts_to_the_agent(),
            subprocess.Popen(agent.command(endpoint, arguments), env=agent.environment(endpoint, key)) as process,
        ):

            def stop_with_the_agent() -> None:
                process.wait()
                server.stop()

            threading.Thread(target=stop_with_the_agent, daemon=True).start()
            try:
                server.serve(model, TUNED)
            finally:
                process.terminate()
    return process.returncode if process.returncode >= 0 else 128 - process.returncode


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    """The agent has the terminal, and a line of ours would tear its screen."""
    path.parent.mkdir(parents=True, exist_ok=True)
    root, file = logging.getLogger(), logging.FileHandler(path, "w", encoding="utf-8")
    handlers, root.handlers = root.handlers, [file]
    try:
        yield
    finally:
        root.handlers = handlers
        file.close()


@contextmanager
def _leaving_interrupts_to_the_agent() -> Iterator[None]:
    """Ctrl-C reaches both programs, and to an agent it may only mean "stop this reply"."""
    before = signal.signal(signal.SIGINT, lambda *_: None)  # not SIG_IGN, which the agent would inherit
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
