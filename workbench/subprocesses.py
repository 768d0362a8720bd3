"""Calls into a child process, which keeps models and tokenizers out of the page's process.

    with Subprocess() as worker:
        result = worker.call("workbench.data.inspection.report:inspect", config, on_progress=show)
        for piece in worker.stream("workbench.inference.session:reply", messages): ...

The child lives until `close`, so what a function caches there (a loaded model) serves later calls.
"""

import inspect
import os
import pkgutil
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from multiprocessing.connection import Connection, wait
from typing import Any, Self

import psutil

from workbench.errors import Failure, InputError
from workbench.progress import OnProgress


class SubprocessStopped(Failure):
    """The child ended during a call: it was cancelled, or the system killed it."""


class Subprocess:
    """One child process, started at the first call and again after its death. Calls take turns."""

    def __init__(self, reopens: bool = True) -> None:
        """Unless it `reopens`, `close` also cancels every later call."""
        self._reopens, self._ended = reopens, False
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._turn = threading.Lock()

    def call(self, function: str, *args: Any, on_progress: OnProgress | None = None, **kwargs: Any) -> Any:
        """Run `module:function`. With `on_progress`, the function gets an argument of that name that reaches it."""
        result = None
        for kind, value in self._exchange(function, args, kwargs, on_progress is not None):
            if kind == "return":
                result = value
            elif on_progress:
                on_progress(value)
        return result

    def stream(self, function: str, *args: Any, **kwargs: Any) -> Generator[Any, None, None]:
        """Run a generator function. Closing the stream early closes it in the child too."""
        with closing(self._exchange(function, args, kwargs, False)) as messages:
            yield from (value for kind, value in messages if kind == "yield")

    def close(self) -> None:
        """End the child and what it started, which frees their memory. From another thread, this cancels a call."""
        self._ended = not self._reopens
        child, self._child = self._child, None
        if child:
            with suppress(psutil.Error):
                for descendant in psutil.Process(child[0].pid).children(recursive=True):
                    descendant.kill()
            child[0].kill()
            child[0].wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _exchange(
        self, function: str, args: tuple[Any, ...], kwargs: dict[str, Any], with_progress: bool
    ) -> Generator[tuple[str, Any], None, None]:
        with self._turn:
            child = self._child
            if not child or child[0].poll() is not None:
                child = self._child = _start()
            if self._ended:  # asked only now, as `close` may have come during the start
                self.close()
                raise SubprocessStopped("The job was cancelled.")
            process, connection = child
            kind = "yield"
            try:
                connection.send((function, args, kwargs, with_progress))
                while kind not in ("return", "raise"):
                    kind, value = connection.recv()
                    if kind == "raise":
                        raise value
                    yield kind, value
            except (EOFError, OSError):
                kind = "raise"
                if self._child is None or self._child[0] is not process:
                    raise SubprocessStopped("The job was cancelled.") from None
                raise SubprocessStopped(
                    f"The worker ended with status {process.wait()}, most likely for lack of memory. "
                    "Close other programs or choose a smaller model, then try again."
                ) from None
            finally:
                with suppress(EOFError, OSError):
                    if kind not in ("return", "raise"):
                        connection.send(None)
                    while kind not in ("return", "raise"):
                        kind, _ = connection.recv()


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
        result = pkgutil.resolve_name(function)(*args, **kwargs)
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


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
