"""What a model acts in: a class with `reset`, tools and perhaps `get_reward`, as TRL's `environment_factory` takes it.

The shipped ones are the other files in this folder. They run as a user's do, through `UserCode`.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench.config.common import CommonConfig
from workbench.config.settings import setting
from workbench.data.rows import Row
from workbench.errors import InputError
from workbench.training.user_code import Lost, UserCode, child
from workbench.training.user_code.child import Content, Fault, ToolResult

log = logging.getLogger(__name__)

SHIPPED = {"workspace": "workspace.py:Workspace"}
_CHOICES = f"Give {', '.join(SHIPPED)} or FILE.py:CLASS."


def environment_file(spec: str) -> str | None:
    """The user's Python file that an `--environment` runs."""
    return spec.rpartition(":")[0] or None


@dataclass(frozen=True, kw_only=True)
class EnvironmentConfig(CommonConfig):
    """The tools that the model may call in a rollout, and their limits."""

    title = "Environment"

    environment: str | None = setting(
        None, "Tools for the model to use over several turns: workspace or FILE.py:CLASS.", path=environment_file
    )
    max_turns: int = setting(8, "Most replies of the model in one rollout.", least=1, most=1000)
    tool_timeout: float = setting(
        30.0, "Seconds after which a tool call becomes an error for the model.", above=0, most=1e6, resume=True
    )
    max_tool_output: int = setting(4000, "Most characters of a tool's result that the model sees.", least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.environment and not (self.environment in SHIPPED or environment_file(self.environment)):
            raise InputError("--environment", f"{self.environment!r} is not an environment", _CHOICES)


class Environment:
    """Holds an episode for each rollout of a step. An episode is known by its place among the rows given to `reset`."""

    def __init__(self, config: EnvironmentConfig, code: UserCode, seconds: float) -> None:
        """All of the class's code but its tools may take `seconds` for a call."""
        assert config.environment
        self._config, self._code, self._seconds = config, code, seconds
        shipped = SHIPPED.get(config.environment)
        self._spec = str(Path(__file__).parent / shipped) if shipped else config.environment
        self.name = self._spec.rpartition(":")[2]
        self._rows: Sequence[Row] = ()
        code.load(self._spec, "class", seconds, _CHOICES)
        self._described = self._call(child.describe_environments, self._spec)
        code.restart()  # describing tools imports transformers, and with it hundreds of megabytes
        self.has_reward = any(has_reward for _, has_reward in self._described.values())

    def tools(self, row: Row) -> list[dict[str, Any]]:
        """The definitions of the tools for a row. Of several environments, its `environment` column chooses one."""
        name = None if None in self._described else str(row.content.get("environment"))
        if name not in self._described:
            fix = f"Give one of {', '.join(self._described)} in the column `environment`."
            raise InputError(row.where, f"names none of the environments in {self.name}", fix)
        return self._described[name][0]

    def reset(self, rows: Sequence[Row], columns: list[dict[str, Any]]) -> list[Content]:
        """Start an episode from each row's columns. Returns what each adds to its prompt."""
        self._rows = rows
        return self._call(child.reset, self._spec, columns)

    def call_tools(self, calls: list[tuple[int, str, dict[str, Any]]]) -> list[ToolResult] | None:
        """The result of each (episode, tool, arguments), or None if a tool took all the episodes down with it."""
        try:
            return self._code.call(child.call_tools, calls, self._config.tool_timeout, self._config.max_tool_output)
        except Lost as lost:
            log.warning("%s", self._explained(lost, "This step's rollouts end here, without a reward."))
            return None

    def rewards(self, episodes: list[int]) -> list[float | None]:
        """What `get_reward` gives for each of these episodes."""
        return self._call(child.get_rewards, episodes)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return self._code.call(function, *arguments, self._seconds)
        except Fault as fault:
            raise self._explained(fault) from None

    def _explained(self, fault: Fault, fix: str = "") -> InputError:
        running, fix = self._code.running, fix or fault.fix
        if not running or running.episode is None:
            return InputError(self._config.environment, f"{self.name} {fault}", fix)
        return InputError(self._rows[running.episode].where, f"{running.what} {fault}", fix)
