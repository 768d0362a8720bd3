"""Calls into a child process, which keeps models and tokenizers out of the page's process.

    with Subprocess() as child:
        report = child.call(inspect, config, on_progress=show)
        for piece in child.stream(reply, messages): ...

A function is passed as itself, or as "MODULE:FUNCTION" where the caller should not import its module.
The child lives until `close`, so what a function caches there (a loaded model) serves later calls.
"""

import inspect
import os
import pkgutil
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from multiprocessing.connection import Connection, wait
from typing import Any, Self

import psutil

from workbench.errors import Failure, InputError, as_disk_error
from workbench.progress import OnProgress

Function = Callable[..., Any] | str


def kill_tree(process: subprocess.Popen[Any]) -> None:
    """Kill a process and all that it started, and wait for its end."""
    descendants = []
    if process.poll() is None:  # or else its id may be another's by now
        with suppress(psutil.Error):
            descendants = psutil.Process(process.pid).children(recursive=True)
    for member in [process, *descendants]:
        with suppress(psutil.Error):
            member.kill()
    process.wait()


class SubprocessStopped(Failure):
    """The child ended during a call: it was cancelled, or the system killed it."""


class Subprocess:
    """One child process, started at the first call and again after its death. Calls take turns."""

    def __init__(self, reopens: bool = True) -> None:
        """Unless it `reopens`, `close` also cancels every later call."""
        self._reopens, self._ended = reopens, False
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._turn = threading.Lock()

    def call(self, function: Function, *args: Any, on_progress: OnProgress | None = None, **kwargs: Any) -> Any:
        """The function's result. With `on_progress`, the function gets an argument of that name that reaches it.

        If the call is interrupted, as by Ctrl-C or an exception from `on_progress`, the child is ended.
        """
        result = None
        with closing(self._exchange((function, args, kwargs, on_progress is not None), streaming=False)) as messages:
            for kind, value in messages:
                if kind == "return":
                    result = value
                elif on_progress:
                    on_progress(value)
        return result

    def stream(self, function: Function, *args: Any, **kwargs: Any) -> Generator[Any, None, None]:
        """Run a generator function. Closing the stream early closes it in the child too."""
        with closing(self._exchange((function, args, kwargs, False), streaming=True)) as messages:
            yield from (value for kind, value in messages if kind == "yield")

    @property
    def is_running(self) -> bool:
        """Whether the child has been started and has not ended."""
        child = self._child
        return child is not None and child[0].poll() is None

    def close(self) -> None:
        """End the child and what it started, which frees their memory. From another thread, this cancels a call."""
        self._ended = not self._reopens
        child, self._child = self._child, None
        if child:
            kill_tree(child[0])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _exchange(self, request: tuple[Any, ...], streaming: bool) -> Generator[tuple[str, Any], None, None]:
        """Yields the child's messages: "progress" and "yield", until a "return". A "raise" is raised."""
        with self._turn:
            child = self._child
            if not child or child[0].poll() is not None:
                child = self._child = _start()
            if self._ended:  # asked only now, as `close` may have come during the start
                self.close()
                raise SubprocessStopped("The job was cancelled.")
            process, connection = child
            answered = False
            try:
                connection.send(request)
                while not answered:
                    kind, value = connection.recv()
                    answered = kind in ("return", "raise")
                    if kind == "raise":
                        break
                    yield kind, value
            except (EOFError, OSError):
                answered = True
                if self._child is None or self._child[0] is not process:
                    raise SubprocessStopped("The job was cancelled.") from None
                raise SubprocessStopped(f"The job's process {describe_exit(process.wait())}") from None
            finally:
                if not answered and streaming:
                    _end_stream(connection)
                elif not answered:
                    self.close()
            if kind == "raise":
                raise value


def describe_exit(status: int) -> str:
    """How a process ended, as the rest of a sentence. It guesses no cause."""
    if status == -signal.SIGKILL:
        return "was killed. The system does that for lack of memory: if it was short, close other programs."
    if status < 0:
        return f"was ended by a signal ({signal.strsignal(-status)})."
    return f"ended with status {status}."


def _end_stream(connection: Connection) -> None:
    with suppress(EOFError, OSError):
        connection.send(None)
        while connection.recv()[0] not in ("return", "raise"):
            pass


def child_environment() -> dict[str, str]:
    """For `python -m`, which then finds what this process finds, and no module that lies in the working directory."""
    return os.environ | {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(entry or "." for entry in sys.path)}


def _start() -> tuple[subprocess.Popen[bytes], Connection]:
    # Not multiprocessing's spawn: that would import the page's main module again in the child.
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-m", "workbench.subprocesses", str(theirs.fileno())]
        process = subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=subprocess.PIPE, env=child_environment())
    return process, Connection(ours.detach())


def _answer(connection: Connection, request: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    function, args, kwargs, with_progress = request
    if with_progress:
        kwargs["on_progress"] = lambda progress: connection.send(("progress", progress))
    try:
        result = (pkgutil.resolve_name(function) if isinstance(function, str) else function)(*args, **kwargs)
        if inspect.isgenerator(result):
            with closing(result):
                for item in result:
                    yield "yield", item
                    if connection.poll():
                        break
            result = None
        yield "return", result
    except (InputError, Failure) as error:
        yield "raise", error
    except Exception as error:
        if disk_error := as_disk_error(error, getattr(error, "filename", None) or "A file"):
            yield "raise", disk_error
            return
        traceback.print_exc()
        # Unpickling a framework's own exception would import that framework in the page.
        yield "raise", Failure(f"{type(error).__name__}: {error}")


def _serve(connection: Connection) -> None:
    def exit_with_parent() -> None:
        wait([sys.stdin.fileno()])
        os._exit(0)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            if request := connection.recv():  # None asks a stream to stop
                for message in _answer(connection, request):
                    connection.send(message)
    os._exit(0)  # without waiting for a library's threads, while the parent waits for this process


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
