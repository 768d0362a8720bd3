"""The subprocess's side of `UserCode`: it imports a user's files, and calls their rewards and environments as TRL does.

Each public function here is called through `UserCode.call`, which supplies `on_progress`.
"""

import asyncio
import functools
import importlib.util
import inspect
import io
import os
import signal
import sys
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from workbench.data import images
from workbench.errors import Failure

Send = Callable[[Any], None]
Content = str | list[dict[str, Any]]  # of a message: text, or parts of text and images

_MOST_PRINTED = 20_000  # characters that one call adds to the log
_KILL_AFTER_SECONDS = 5  # past its time limit, for a tool that the alarm did not end

# What lasts from one call to the next.
_pools: dict[str | None, list[Any]] = defaultdict(list)  # each environment's instances: made once, and reset often
_episodes: list[Any] = []  # the instance of each of the current rollouts


class Fault(Failure):
    """The user's code failed. The message says how, to follow its name: "raised KeyError: 'answer'"."""

    fix = "Repair it."


class Running(NamedTuple):
    """A piece of the user's code that is about to start."""

    what: str
    seconds: float  # after which its process is ended
    episode: int | None = None


class ToolResult(NamedTuple):
    """What the model is shown after a call."""

    content: Content
    failed: bool = False  # it raised, hung, or returned too much


def load(spec: str, seconds: float, on_progress: Send) -> bool:
    """Import the file of a `FILE.py:NAME`. Returns whether it has something of that name to call."""
    with _guarded(Running(f"the import of {spec}", seconds), on_progress):
        found = _find(spec)
        return callable(found) or isinstance(found, dict)


def call_reward(
    spec: str, columns: dict[str, Any], episodes: list[int] | None, seconds: float, on_progress: Send
) -> tuple[list[float | None], dict[str, float]]:
    """A reward function's values, and what it gave to `log_metric`."""
    logged: dict[str, float] = {}
    with _guarded(Running(f"the reward {spec.rpartition(':')[2]}", seconds), on_progress):
        function = _find(spec)
        offered = columns | {
            "log_metric": lambda name, value: logged.update({name: float(value)}),
            "log_extra": lambda column, values: None,
        }
        if episodes is not None:
            offered["environments"] = [_episodes[index] for index in episodes]
        taken = inspect.signature(function).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values()):
            offered = {name: value for name, value in offered.items() if name in taken}
        return [_number(value) for value in _awaited(function(**offered))], logged


def describe_environments(spec: str, seconds: float, on_progress: Send) -> dict[str | None, tuple[list[Any], bool]]:
    """For each environment, its tools' definitions and whether it has `get_reward`. A lone one is named None."""
    described = {}
    with _guarded(Running("the environment's start", seconds), on_progress):
        from transformers.utils import get_json_schema

        for name, factory in _factories(spec).items():
            instance = factory()
            if not callable(getattr(instance, "reset", None)):
                raise Fault("has no `reset` method")
            described[name] = list(map(get_json_schema, _tools(instance).values())), hasattr(instance, "get_reward")
    return described


def reset(spec: str, rows: list[dict[str, Any]], seconds: float, on_progress: Send) -> list[Content]:
    """Start an episode for each row. Returns what each adds to its prompt."""
    factories, used, observations = _factories(spec), Counter[str | None](), []
    _episodes.clear()
    for index, row in enumerate(rows):
        with _guarded(Running("the environment's `reset`", seconds, index), on_progress):
            columns = dict(row)
            name = None if None in factories else columns.pop("environment")
            if used[name] == len(_pools[name]):
                _pools[name].append(factories[name]())
            _episodes.append(_pools[name][used[name]])
            used[name] += 1
            observation = _awaited(_episodes[index].reset(**columns))
            observations.append("" if observation is None else _content(observation))
    return observations


def get_rewards(episodes: list[int], seconds: float, on_progress: Send) -> list[float | None]:
    """What each episode's environment makes of its state."""
    rewards = []
    for index in episodes:
        with _guarded(Running("the environment's `get_reward`", seconds, index), on_progress):
            get_reward = getattr(_episodes[index], "get_reward", lambda: None)
            rewards.append(_number(_awaited(get_reward())))
    return rewards


def call_tools(
    calls: list[tuple[int, str, dict[str, Any]]], seconds: float, most_characters: int, on_progress: Send
) -> list[ToolResult]:
    """The result of each (episode, tool, arguments). Plain tools run in turn, and then all `async` ones together."""
    results: list[Any] = []
    with _printing(on_progress):
        for episode, name, arguments in calls:
            on_progress(Running(f"the tool {name}", seconds + _KILL_AFTER_SECONDS, episode))
            results.append(_call_tool(_tools(_episodes[episode]), name, arguments, seconds))
        if pending := {index: result for index, result in enumerate(results) if inspect.iscoroutine(result)}:
            on_progress(Running("an async tool", seconds + _KILL_AFTER_SECONDS))
            for index, result in zip(pending, _awaited(_gather(list(pending.values()), seconds)), strict=True):
                results[index] = result
    return [_bounded(result, most_characters) for result in results]


def _call_tool(tools: dict[str, Any], name: str, arguments: dict[str, Any], seconds: float) -> Any:
    """A `ToolResult`, or the coroutine of an `async` tool."""
    if name not in tools:
        return _error(f"there is no tool {name!r}. The tools are {', '.join(tools)}.")
    try:
        with _alarm(seconds):
            result = tools[name](**arguments)
            return result if inspect.iscoroutine(result) else ToolResult(_content(result))
    except _TimeIsUp:
        return _error(f"the tool did not finish within {seconds:g} s.")
    except BaseException as error:
        return _error(_described(error))


async def _gather(coroutines: list[Any], seconds: float) -> list[ToolResult]:
    async def finish(coroutine: Any) -> ToolResult:
        try:
            async with asyncio.timeout(seconds) as limit:
                return ToolResult(_content(await coroutine))
        except BaseException as error:
            return _error(f"the tool did not finish within {seconds:g} s." if limit.expired() else _described(error))

    return await asyncio.gather(*map(finish, coroutines))


def _error(text: str) -> ToolResult:
    return ToolResult(f"Error: {text}", failed=True)


def _bounded(result: ToolResult, most: int) -> ToolResult:
    parts = [{"type": "text", "text": result.content}] if isinstance(result.content, str) else result.content
    text = "".join(part.get("text", "") for part in parts)
    if len(text) <= most:
        return result
    return ToolResult(f"{text[:most]}\n[Cut: {len(text) - most:,} more characters]", failed=True)


def _content(value: Any) -> Content:
    """A list of content parts stays one, with each PIL image embedded. All else becomes text."""
    if not (value and isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value)):
        return str(value).encode(errors="replace").decode()
    parts = []
    for part in value:
        if hasattr(part.get("image"), "save"):
            part["image"].save(png := io.BytesIO(), "PNG")
            part = part | {"image": images.data_url(png.getvalue())}
        parts.append(part)
    return parts


def _tools(instance: Any) -> dict[str, Any]:
    # Listed on the class, since listing an instance would evaluate its properties.
    names = [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction) if not name.startswith("_")]
    return {name: getattr(instance, name) for name in names if name not in ("reset", "get_reward")}


def _factories(spec: str) -> dict[str | None, Callable[[], Any]]:
    found = _find(spec)
    return found if isinstance(found, dict) else {None: found}


def _find(spec: str) -> Any:
    file, _, name = spec.rpartition(":")
    return getattr(_import(Path(file).absolute()), name, None)


@functools.cache
def _import(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(f"user_code_{uuid.uuid4().hex}", path)
    assert spec and spec.loader
    sys.path.append(str(path.parent))  # it may import its neighbours, as a script may
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _number(value: Any) -> float | None:
    return None if value is None else float(value)


def _awaited(result: Any) -> Any:
    return _event_loop().run_until_complete(result) if inspect.iscoroutine(result) else result


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since a client that the user's code keeps is bound to its loop."""
    return asyncio.new_event_loop()


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".encode(errors="replace").decode()


@contextmanager
def _guarded(running: Running, send: Send) -> Iterator[None]:
    send(running)
    with _printing(send):
        try:
            yield
        except Fault:
            raise
        except SystemExit as error:
            raise Fault(f"called sys.exit({error.code!r})") from None
        except BaseException as error:
            raise Fault(f"raised {_described(error)[:1000]}") from None


class _TimeIsUp(BaseException):
    """Not an `Exception`, which the tool itself might catch."""


@contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    def ring(number: int, frame: object) -> None:
        raise _TimeIsUp

    signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


class _Printed(io.TextIOBase):
    """Stands for standard output and standard error, and keeps the start of what is written to them."""

    encoding = "utf-8"

    def __init__(self) -> None:
        self._kept, self._count = "", 0

    def write(self, text: str) -> int:
        self._kept += text[: _MOST_PRINTED - len(self._kept)]
        self._count += len(text)
        return len(text)

    def fileno(self) -> int:
        return 2

    def take(self) -> str:
        left_out = self._count - len(self._kept)
        text, self._kept, self._count = self._kept, "", 0
        return f"{text}\n[{left_out:,} more printed characters are left out]\n" if left_out else text


@functools.cache
def _take_over_process() -> _Printed:
    # Ctrl-C reaches the whole process group, and the run still needs its rewards to end its step and save.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: None)
    os.dup2(2, 1)  # the run's standard output is for its result
    sys.stdout = sys.stderr = printed = _Printed()
    return printed


@contextmanager
def _printing(send: Send) -> Iterator[None]:
    printed = _take_over_process()
    try:
        yield
    finally:
        if text := printed.take():
            send(text.encode(errors="replace").decode())
