"""The server that the page starts and stops. It lives in a subprocess, which ends with the page's."""

import os
import threading
from concurrent.futures import Future
from dataclasses import dataclass

from workbench.config.chat import LoadSettings, ReplySettings, ServeSettings
from workbench.errors import Failure, InputError
from workbench.inference.host import chat_host
from workbench.progress import OnProgress, ignore
from workbench.runs.queue import device_wanted
from workbench.subprocesses import Subprocess


@dataclass(frozen=True)
class Serving:
    """A server that is running."""

    name: str
    address: str
    context: int
    takes_images: bool


class BackgroundServer:
    def __init__(self) -> None:
        self._subprocess, self._starting = Subprocess(), threading.Lock()
        self._serving: Serving | None = None

    @property
    def serving(self) -> Serving | None:
        """None also once the system has ended the subprocess."""
        return self._serving if self._subprocess.is_running else None

    def start(
        self,
        source: str,
        port: int,
        settings: tuple[LoadSettings, ReplySettings, ServeSettings],
        on_progress: OnProgress = ignore,
    ) -> None:
        """Returns once it answers."""
        if self.serving or not self._starting.acquire(blocking=False):
            raise InputError("Server", "one is running already", "Stop it first.")
        try:
            if device_wanted():
                raise Failure("Another job needs the device. Start the server when that has ended.")
            chat_host.unload()  # so that two models are never held at once
            self._serving = self._subprocess.call(_start_serving, source, port, *settings, on_progress=on_progress)
        except BaseException:
            self.stop()
            raise
        finally:
            self._starting.release()

    def stop(self) -> None:
        """This also cancels a start."""
        self._serving = None
        self._subprocess.close()


def _start_serving(
    source: str,
    port: int,
    loading: LoadSettings,
    defaults: ReplySettings,
    serving: ServeSettings,
    on_progress: OnProgress,
) -> Serving:
    """In the subprocess. The thread that loads the model goes on to serve it."""
    from workbench.inference.server import Server
    from workbench.inference.source import find_source

    server, started = (
        Server("127.0.0.1", port, os.environ.get("WORKBENCH_API_KEY"), defaults, serving),
        Future[Serving](),
    )

    def load_and_serve() -> None:
        try:
            model = server.load(find_source(source), loading, on_progress)
            started.set_result(Serving(model.name, server.address, model.context, model.renderer.takes_images))
        except Exception as error:
            started.set_exception(error)
        else:
            server.serve(model, model.name)

    threading.Thread(target=load_and_serve, daemon=True).start()
    return started.result()


# One for all browser tabs.
page_server = BackgroundServer()
