"""How each agent is pointed at a server, for one start and without touching its settings.

Only the model and its provider are set. Approvals and sandboxes stay as the user has them.
"""

import json
import os
import re
import shlex
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from workbench.errors import InputError

_KEY = "WORKBENCH_AGENT_KEY"
# Credentials for model providers, and switches that would send an agent's requests to one.
_WITHHELD = re.compile(
    r"\w*(API_?KEY|AUTH_TOKEN|OAUTH_TOKEN)|AWS_BEARER_TOKEN\w*|HF_TOKEN|HUGGING_FACE_HUB_TOKEN|WORKBENCH_\w*KEY"
    r"|ANTHROPIC_CUSTOM_HEADERS|CLAUDE_CODE_USE_(BEDROCK|VERTEX|FOUNDRY)"
)


@dataclass(frozen=True)
class Endpoint:
    """A server of ours, as an agent needs to know it."""

    address: str  # ends in /v1
    model: str
    context: int
    takes_images: bool = False

    @property
    def max_tokens(self) -> int:
        """Of a reply. Agents keep this much of the context free."""
        return min(8192, self.context // 4)


class Connection(NamedTuple):
    arguments: list[str]  # before the user's own
    variables: dict[str, str]  # of the environment


@dataclass(frozen=True)
class Agent:
    name: str  # of its program, and on our command line
    title: str  # as its logs name it
    package: str  # on npm
    connect: Callable[[Endpoint], Connection]
    ask_once: tuple[str, ...]  # with a message after them, these send it and keep no session
    approvals: str  # what it does without asking
    key_variable: str = _KEY

    def command(self, endpoint: Endpoint, arguments: Sequence[str] = ()) -> list[str]:
        return [self.program(), *self.connect(endpoint).arguments, *arguments]

    def program(self) -> str:
        if not (found := shutil.which(self.name)):
            raise InputError(self.name, "is not installed", f"Install it with `npm install -g {self.package}`.")
        return found

    def environment(self, endpoint: Endpoint, key: str) -> dict[str, str]:
        """This process's, without any provider's key."""
        kept = {name: value for name, value in os.environ.items() if not _WITHHELD.fullmatch(name)}
        for name in ("NO_PROXY", "no_proxy"):  # a proxy would see the conversation, and can't reach this machine
            kept[name] = ",".join(filter(None, [kept.get(name) or kept.get(name.swapcase()), "127.0.0.1"]))
        return kept | self.connect(endpoint).variables | {self.key_variable: key}

    def shell_line(self, endpoint: Endpoint) -> str:
        """What starts the agent on a server that is running."""
        arguments, variables = self.connect(endpoint)
        words = [f'{self.key_variable}="${{WORKBENCH_API_KEY:-none}}"']
        words += [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
        return " \\\n  ".join([*words, shlex.join([self.name, *arguments])])


def _connect_pi(endpoint: Endpoint) -> Connection:
    described = {
        "URL": endpoint.address,
        "MODEL": endpoint.model,
        "CONTEXT": endpoint.context,
        "MAX_TOKENS": endpoint.max_tokens,
        "INPUT": "text,image" if endpoint.takes_images else "text",
    }
    extension = Path(__file__).with_name("pi_provider.js")
    arguments = ["--extension", str(extension), "--model", f"workbench/{endpoint.model}"]
    return Connection(arguments, {f"WORKBENCH_AGENT_{name}": str(value) for name, value in described.items()})


def _connect_codex(endpoint: Endpoint) -> Connection:
    settings = {
        "model": endpoint.model,
        "model_provider": "workbench",
        "model_context_window": endpoint.context,
        "model_providers.workbench.name": "Workbench",
        "model_providers.workbench.base_url": endpoint.address,
        "model_providers.workbench.wire_api": "responses",
        "model_providers.workbench.env_key": _KEY,
        "web_search": "disabled",  # OpenAI's servers do the searching
    }
    # JSON's strings and numbers are TOML too.
    return Connection([word for name, value in settings.items() for word in ("-c", f"{name}={json.dumps(value)}")], {})


def _connect_claude(endpoint: Endpoint) -> Connection:
    tiers = [f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("OPUS", "SONNET", "HAIKU")]
    variables = dict.fromkeys(["ANTHROPIC_MODEL", *tiers, "CLAUDE_CODE_SUBAGENT_MODEL"], endpoint.model) | {
        "ANTHROPIC_BASE_URL": endpoint.address.removesuffix("/v1"),
        "ANTHROPIC_API_KEY": "",  # any other value would be sent in place of our key
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(endpoint.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(endpoint.max_tokens),
        "CLAUDE_CODE_DISABLE_EXPERIMENTAL_BETAS": "1",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    # An `env` in the user's settings would win over the environment, but not over this.
    return Connection(["--settings", json.dumps({"env": variables})], variables)


def _connect_opencode(endpoint: Endpoint) -> Connection:
    limit = {"context": endpoint.context, "output": endpoint.max_tokens}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "Workbench",
        "options": {"baseURL": endpoint.address, "apiKey": f"{{env:{_KEY}}}"},
        "models": {endpoint.model: {"tool_call": True, "attachment": endpoint.takes_images, "limit": limit}},
    }
    config = dict.fromkeys(("model", "small_model"), f"workbench/{endpoint.model}")
    return Connection([], {"OPENCODE_CONFIG_CONTENT": json.dumps(config | {"provider": {"workbench": provider}})})


AGENTS = {
    agent.name: agent
    for agent in (
        Agent(
            "pi",
            "pi",
            "@earendil-works/pi-coding-agent",
            _connect_pi,
            ("--no-session", "--print"),
            "pi runs the model's commands and edits without asking, with all your rights. Work in a copy.",
        ),
        Agent(
            "codex",
            "Codex",
            "@openai/codex",
            _connect_codex,
            ("exec", "--ephemeral", "--skip-git-repo-check"),
            "Codex runs the model's commands without asking, as far as your sandbox and approval settings allow.",
        ),
        Agent(
            "claude",
            "Claude Code",
            "@anthropic-ai/claude-code",
            _connect_claude,
            ("--no-session-persistence", "--print"),
            "Claude Code runs without asking whatever your permission mode and rules allow, now for this model too.",
            key_variable="ANTHROPIC_AUTH_TOKEN",
        ),
        Agent(
            "opencode",
            "OpenCode",
            "opencode-ai",
            _connect_opencode,
            ("run",),
            "OpenCode runs the model's commands and edits without asking, unless your settings say otherwise.",
        ),
    )
}
