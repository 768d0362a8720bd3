import importlib.util
import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests import THOROUGH
from tests.tiny import make_model
from workbench.machine import this_machine

# The engines' tests also run on a GPU machine that has nothing of the page.
HAS_BROWSER = all(importlib.util.find_spec(name) for name in ("gradio", "playwright"))
pytest_plugins = ["tests.browser", "tests.hub"] if HAS_BROWSER else ["tests.hub"]

# Tiny models gain nothing from threads, and the tests run side by side.
for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ.setdefault(variable, "1")
os.environ["MLX_ENABLE_TF32"] = "0"
if this_machine().device != "cuda":
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("thorough") and not THOROUGH:
            item.add_marker(pytest.mark.skip("slow: set THOROUGH=1"))


@pytest.fixture(autouse=True)
def workbench_home(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("WORKBENCH_HOME", str(home))
    return home


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("tiny-qwen2"))


@pytest.fixture(params=this_machine().engines)
def engine_name(request):
    return request.param


@pytest.fixture(scope="session")
def shared_data():
    """Public datasets, where they lie beside the checkout."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("../shared/data is absent")
    return folder
