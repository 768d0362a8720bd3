"""The system prompts and tools that `workbench agent capture` has kept, one file for each agent."""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench import paths, storage
from workbench.errors import InputError

FORMAT_VERSION = 1
# Agents as their logs name them, and as `workbench agent capture` does.
CAPTURABLE = {"pi": "pi", "Codex": "codex", "Claude Code": "claude", "OpenCode": "opencode"}


@dataclass(frozen=True)
class Capture:
    """What an agent sends before every conversation."""

    agent: str  # as `Log.agent` names it
    system: list[str]  # its system messages
    tools: list[dict[str, Any]]
    folder: str  # the empty one that it was started in, which its prompt may name
    version: str  # the agent's


def capture_file(agent: str) -> Path:
    return paths.home() / "captures" / f"{re.sub(r'[^a-z0-9]+', '-', agent.lower())}.json"


def write_capture(capture: Capture, path: Path) -> None:
    with storage.writing_to(path):
        storage.write_versioned(path, dataclasses.asdict(capture), FORMAT_VERSION)


def read_capture(path: Path) -> Capture:
    try:
        return Capture(**storage.read_versioned(path, FORMAT_VERSION))
    except TypeError:
        raise InputError(path, "is not a capture", "Make it again with `workbench agent capture`.") from None


def read_captures(folder: str | None) -> dict[str, Capture]:
    """By agent, as `--captures` names them: a folder, "none", or by default those that are kept."""
    if folder == "none":
        return {}
    root = Path(folder).expanduser() if folder else capture_file("any").parent
    if folder and not root.is_dir():
        raise InputError("--captures", f"{folder} is not a folder", "Give a folder of captures, or none.")
    return {capture.agent: capture for capture in map(read_capture, sorted(root.glob("*.json")))}


def use_notice(agent: str) -> str:
    """The kind of the notice that says that logs got this agent's capture."""
    return f"captured preamble of {agent}"
