"""A run's base weights can't change under it unseen."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.training.helpers import assert_same_run, curve
from workbench import Chat, InputError, evaluate, resume, train
from workbench.cli import main
from workbench.models import model_folder
from workbench.models.base_weights import FILE, fingerprint


@pytest.fixture
def config(config, tmp_path):
    """With a base of its own, which a test may change."""
    base = shutil.copytree(config.model, tmp_path / "base")
    short = {"steps": 2, "eval_every": 1, "batch_size": 2, "val_examples": 2}
    return config.replace(model=base, schedule="constant", warmup_steps=0, **short)


def retrain(model):
    weights = load_file(file := Path(model) / "model.safetensors")
    save_file({name: array * np.float32(1.01) for name, array in weights.items()}, file, {"format": "pt"})


def tuned_loss(run, **settings):
    return evaluate(run, generate=False, limit=2, engine=run.config.engine, **settings).summary()["tuned"]["loss"]


def test_the_fingerprint_follows_the_weights_and_not_their_files(tmp_path):
    weights = {name: np.random.default_rng(0).random((600, 600), np.float32) for name in ("a", "b")}
    for folder in ("whole", "sharded", "changed"):
        (tmp_path / folder).mkdir()
    save_file(weights, tmp_path / "whole/model.safetensors", {"format": "pt"})
    for name, array in weights.items():
        save_file({name: array}, tmp_path / f"sharded/model-{name}.safetensors")
    save_file(weights | {"b": np.nextafter(weights["b"], 2)}, tmp_path / "changed/model.safetensors")
    assert fingerprint(tmp_path / "whole") == fingerprint(tmp_path / "sharded") != fingerprint(tmp_path / "changed")


def test_swapped_weights_are_refused_by_resume_chat_evaluation_and_export(config, capsys, caplog):
    run = train(config)
    retrain(config.model)
    for command in (["resume", "--steps", "3"], ["chat", "--prompt", "Hi"], ["eval"], ["export"]):
        assert main([command[0], run.name, *command[1:]]) == 2
        assert "its weights are not those that the run was trained on" in capsys.readouterr().err
    with pytest.raises(InputError, match="are not those"):
        train(config, start_from=run.path)
    assert (run.status().state, len(run.metrics())) == ("finished", 2)
    Chat(run, base_model=config.model, engine=config.engine)
    assert "its replies will differ" in caplog.text


def test_a_whole_model_chats_without_its_base_but_is_not_compared_with_another(config):
    run = train(config, method="full", lr=1e-4)
    retrain(config.model)
    Chat(run, max_tokens=1, engine=config.engine).ask("Hi")
    with pytest.raises(InputError, match="are not those"):
        tuned_loss(run)


def test_a_moved_base_is_given_again(config, tiny_model, tmp_path, capsys):
    run, unbroken = train(config), train(config, steps=3)
    loss, moved = tuned_loss(run), Path(config.model).rename(tmp_path / "moved")
    assert main(["chat", run.name, "--prompt", "Hi"]) == 2
    assert "are no longer there" in capsys.readouterr().err
    assert tuned_loss(run, base_model=moved) == loss
    assert main(["export", run.name, "--base-model", str(moved), "--out", str(tmp_path / "export")]) == 0
    assert json.loads((tmp_path / "export/adapter_config.json").read_text())["base_model_name_or_path"] == str(moved)

    retrain(other := shutil.copytree(tiny_model, tmp_path / "other"))
    with pytest.raises(InputError, match="does not hold the weights"):
        resume(run, model=other)
    assert main(["resume", run.name, "--model", str(moved)]) == 0
    assert tuned_loss(run) == loss
    assert_same_run(resume(run, steps=3), unbroken)


@pytest.mark.parametrize("given", ["start_from", "model"])
def test_a_child_keeps_its_base_when_the_parent_goes_on(config, given):
    parent = train(config, method="full", lr=1e-3, keep_last=1)
    child, unbroken = (train(config, steps=steps, **{given: parent.result()}) for steps in (2, 3))
    loss, before = tuned_loss(child), fingerprint(parent.result())
    resume(parent, steps=4)
    assert fingerprint(parent.result()) != before
    assert tuned_loss(child) == loss
    assert_same_run(resume(child, steps=3), unbroken)


def test_a_whole_child_keeps_its_reference_when_the_parent_goes_on(config):
    parent = train(config, method="full", lr=1e-3)
    config = config.replace(method="full", lr=1e-4, start_from=parent.name, objective="dpo", data="short-answers")
    child, unbroken = train(config), train(config, steps=3)
    resume(parent, steps=4)
    assert curve(resume(child, steps=3)) == pytest.approx(curve(unbroken), rel=1e-6)


def test_a_child_of_the_first_release_keeps_its_base_too(config):
    parent = train(config, method="full", lr=1e-3)
    child = train(config, start_from=parent.name)
    loss, kept = tuned_loss(child), child.config.model
    # As that release left it: it names the parent's result, and has neither fingerprints nor checksums.
    for file in list(child.path.rglob("*.json")):
        file.write_text(file.read_text().replace(kept, str(parent.result())))
        if file.name in (FILE, "checksums.json"):
            file.unlink()
    child.update_config(start_from=parent.name)
    shutil.rmtree(parent.path / "versions")
    resume(parent, steps=4)
    assert tuned_loss(child) == loss


def test_a_model_from_the_hub_stays_at_its_revision(config, hub, empty_hub_cache, tmp_path):
    hub.add_model("ada/tiny", Path(config.model))
    revision, unbroken = hub.repos["ada/tiny"].commit, train(config, steps=3)
    run = train(config, model="ada/tiny")
    loss = tuned_loss(run)
    retrain(config.model)
    hub.add_model("ada/tiny", Path(config.model))
    shutil.rmtree(empty_hub_cache)
    assert model_folder("ada/tiny").name != revision  # as after any other program's download

    assert tuned_loss(run) == loss
    assert_same_run(resume(run, steps=3), unbroken)
    assert run.config.model == "ada/tiny"
    assert main(["export", run.name, "--out", str(tmp_path / "export")]) == 0
    exported = json.loads((tmp_path / "export/adapter_config.json").read_text())
    assert (exported["base_model_name_or_path"], exported["revision"]) == ("ada/tiny", revision)
