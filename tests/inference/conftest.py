from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.taught import sighted, taught  # noqa: F401
from workbench.config.chat import LoadSettings, ReplySettings, ServeSettings
from workbench.inference.server import Server
from workbench.inference.source import find_source


@pytest.fixture
def start(taught):  # noqa: F811
    """Serves the run from a thread that loads it too. Returns a client and the model."""
    running = []

    def start(engine="auto", key=None, run=taught, **settings):
        server, owner = Server("127.0.0.1", 0, key, ReplySettings(), ServeSettings(**settings)), ThreadPoolExecutor(1)
        model = owner.submit(server.load, find_source(run), LoadSettings(engine=engine)).result()
        running.append((server, owner.submit(server.serve, model, "taught")))
        return openai.OpenAI(base_url=server.address, api_key=key or "none", max_retries=0, timeout=120), model

    yield start
    for server, serving in running:
        server.stop()
        serving.result()
        server.close()
