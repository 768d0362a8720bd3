"""The wheel's own files, outside the checkout, each engine with the other hidden."""

import os
import re
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

import httpx
import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from tests.test_layering import imports

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
LIBRARIES = {"mlx": ["mlx", "mlx_lm"], "torch": ["torch", "peft", "bitsandbytes", "accelerate"]}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path_factory.mktemp("dist")), versions=["standard"])
    with zipfile.ZipFile(wheel) as packed:
        packed.extractall(folder)
    return folder


def start(site, hidden, folder, *words):
    """As the installed command would, and with nothing from the checkout."""
    code = f"""
import sys
sys.path.remove({str(ROOT)!r}) if {str(ROOT)!r} in sys.path else None
sys.modules.update(dict.fromkeys({hidden!r}))
from importlib.metadata import entry_points
sys.exit(entry_points(group="console_scripts")["workbench"].load()())"""
    environment = os.environ | {"PYTHONPATH": str(site)}
    command = [sys.executable, "-c", code, *map(str, words)]
    return subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True)


def test_it_holds_the_code_the_assets_and_the_licence(site):
    def files(folder):
        paths = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
        return {path.relative_to(folder) for path in paths if path.name != ".DS_Store"}

    (about,) = site.glob("*.dist-info")
    assert {path.name for path in site.iterdir()} == {"workbench", "tabs", about.name}
    assert files(site / "workbench") == files(ROOT / "workbench") | {"assets" / name for name in files(ROOT / "assets")}
    assert "Apache License" in (about / "licenses" / "LICENSE").read_text()


def test_each_engine_trains_without_the_other(site, engine_name, tiny_model, tmp_path):
    hidden = LIBRARIES["torch" if engine_name == "mlx" else "mlx"]
    words = ["train", "--model", tiny_model, "--data", "pirate-chat", "--steps", 1, "--val-examples", 0, "--out", "run"]
    with start(site, hidden, tmp_path, *words) as training:
        training.communicate()
    assert training.returncode == 0 and (tmp_path / "run/adapter/adapter_model.safetensors").is_file()
    assert f'"engine": "{engine_name}"' in (tmp_path / "run/config.json").read_text()


def test_the_app_starts_without_any_engine(site, tmp_path):
    with start(site, LIBRARIES["mlx"] + LIBRARIES["torch"], tmp_path, "ui", "--no-browser") as app:
        try:
            page = httpx.get(re.search(r"http\S+", app.stdout.readline())[0], timeout=None).text
        finally:
            app.terminate()
    assert "pirate-chat" in page and "workbench-chart" in page


def test_what_is_imported_is_declared_and_what_is_needed_is_pinned():
    extras = PROJECT["optional-dependencies"]
    wanted = [Requirement(line) for line in PROJECT["dependencies"] + [line for one in extras.values() for line in one]]
    declared, sources = {canonicalize_name(one.name) for one in wanted}, metadata.packages_distributions()
    modules = {name[0] for top in ("workbench", "tabs") for _, name in imports(top)} - {"workbench", "tabs"}
    modules -= {"compression"}  # Python 3.14 has it
    for module in modules - sys.stdlib_module_names:
        assert declared & set(map(canonicalize_name, [module, *sources.get(module, ())])), module
    lines = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if line and line[0] != "#"]
    pins = {canonicalize_name(name): version for name, version in (line.split("==") for line in lines)}
    unpinned = PROJECT["name"], "triton"  # PyTorch's CUDA builds each pin their own Triton
    for one in wanted:
        assert one.name in unpinned or pins[canonicalize_name(one.name)] in one.specifier, one


def test_the_pins_install_on_the_oldest_python():
    """Debian 12 has Python 3.11.2, and one pin that needs a later patch release would stop `make run` there."""
    oldest = {"python_full_version": "3.11.0", "python_version": "3.11"}
    needs = {canonicalize_name(one.name): one.metadata.get("Requires-Python", "") for one in metadata.distributions()}
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    for pin in (Requirement(line) for line in lines if line and line[0] != "#"):
        if not pin.marker or pin.marker.evaluate(oldest):
            assert "3.11.0" in SpecifierSet(needs.get(canonicalize_name(pin.name), "")), pin
