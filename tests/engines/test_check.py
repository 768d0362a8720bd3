"""The check at load, and the doctor."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.engines.reference import assert_matches_library
from workbench.cli import main
from workbench.config.engine import EngineConfig
from workbench.data.packing import Pack
from workbench.engines import check, doctor, load_engine, load_for_inference
from workbench.engines.base import BaseEngine


@pytest.fixture
def leaking_fast_path(monkeypatch):
    """The tiny tree comes with wrong positions, as a chip with a faulty kernel would compute them."""
    tree = check.tiny_tree

    def faulty(*arguments):
        pack = tree(*arguments)
        return Pack(**vars(pack) | {"positions": pack.positions * 3})

    monkeypatch.setattr(check, "tiny_tree", faulty)


def test_a_fast_path_that_differs_is_not_used(engine_name, tiny_model, leaking_fast_path, caplog, tmp_path):
    engine = load_engine(EngineConfig(model=tiny_model, engine=engine_name, dtype="float32"))
    assert engine.config.packing == "off"
    assert "differ from the library's" in caplog.text
    assert_matches_library(engine, tmp_path)


def test_the_doctor_passes_a_sound_machine(engine_name, capsys):
    assert main(["doctor", "--engine", engine_name, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert all(case["passed"] and case["engine"] == engine_name for case in report["checks"])
    names = " ".join(case["name"] for case in report["checks"])
    assert all(word in names for word in ("1,100 keys", "head size 128", "4 bits", "linear attention"))
    assert {"system", "python", engine_name} <= report["environment"].keys()


def test_the_doctor_fails_a_faulty_one(engine_name, leaking_fast_path, monkeypatch, capsys):
    monkeypatch.setattr(doctor, "_CASES", doctor._CASES[:1])
    assert main(["doctor", "--engine", engine_name]) == 1
    report = capsys.readouterr().out
    assert "FAILED" in report and "differ from the library's" in report and "python: 3." in report
    assert str(Path.home()) not in report


def spoil_backward(monkeypatch, fast_path, spoil):
    """`spoil(weights)` gives the weights that this path's backward pass gets, so its forward pass stays right."""
    sound = BaseEngine._forward_backward

    def spoilt(self, pack, weights, fast):
        return sound(self, pack, spoil(weights) if fast == fast_path else weights, fast)

    monkeypatch.setattr(BaseEngine, "_forward_backward", spoilt)


def no_kernel(weights):
    raise RuntimeError("no such kernel")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda weights: weights * (np.arange(len(weights)) % 2), "gradients differ"),
        (lambda weights: weights * np.nan, "gradients differ"),
        (no_kernel, "RuntimeError: no such kernel"),
    ],
)
def test_a_fault_in_the_backward_pass_alone_is_found(engine_name, tiny_model, spoil, words, monkeypatch, caplog):
    spoil_backward(monkeypatch, True, spoil)
    engine = load_engine(EngineConfig(model=tiny_model, engine=engine_name, dtype="float32"))
    assert engine.config.packing == "off" and words in caplog.text
    assert not any(gradient.any() for gradient in engine.gradients().values())
    assert load_for_inference(tiny_model, engine_name).config.packing == "tree"


def test_a_library_that_cannot_go_backward_is_not_fallen_back_to(engine_name, tiny_model, monkeypatch, caplog):
    spoil_backward(monkeypatch, False, no_kernel)
    assert load_engine(EngineConfig(model=tiny_model, engine=engine_name)).config.packing == "tree"
    assert "can't be checked" in caplog.text


@pytest.mark.parametrize(
    "settings", [{"dropout": 0.5}, {"method": "dora", "dropout": 0.5}, {"method": "full"}], ids=str
)
def test_the_check_passes_and_leaves_no_gradient(engine_name, tiny_model, settings):
    engine = load_engine(EngineConfig(model=tiny_model, engine=engine_name, **settings))
    assert engine.config.packing == "tree" and engine.check_fault is None
    assert not any(gradient.any() for gradient in engine.gradients().values())


def test_the_tree_reaches_the_kernels_for_few_and_for_many_queries():
    pack = check.tiny_tree(512)
    branches = np.diff(pack.bounds)[pack.parents >= 0]
    assert branches.min() < 9 and branches.max() > 40
