import io
import json
import shutil

import pytest

from workbench import resume, train
from workbench.cli import main
from workbench.errors import InputError
from workbench.runs.execution.in_process import train_in_process
from workbench.runs.store import manage
from workbench.runs.store.folder import Run, all_runs
from workbench.runs.store.journal import Journal


def names():
    return {run.name for run in all_runs()}


def test_the_list_has_key_metrics_without_reading_metrics(config, monkeypatch, capsys):
    train_in_process(run := Run.create(config, name="good"))
    last = run.metrics()[-1]
    (Run.create(config, name="damaged").path / "config.json").write_text("{")
    (Run.create(config, name="without-status").path / "status.json").write_text("{")
    monkeypatch.delattr(Journal, "read")
    assert main(["runs", "--json"]) == 0
    listed = {entry["name"]: entry for entry in json.loads(capsys.readouterr().out)}
    assert (listed["damaged"]["state"], listed["without-status"]["state"]) == ("unreadable", "new")
    good = listed["good"]
    assert (good["state"], good["step"], good["loss"]) == ("finished", 6, last["loss"])
    assert good["val_loss"] == last["val_loss"] and good["disk"] > 100_000
    assert main(["runs"]) == 0
    assert f"{last['val_loss']:.4f}" in capsys.readouterr().out


def test_a_clone_differs_only_in_what_was_given(config, capsys):
    Run.create(config, name="first")
    assert main(["runs", "clone", "first", "--rank", "8", "--name", "second", "--hold"]) == 0
    assert main(["runs", "diff", "first", "second"]) == 0
    assert capsys.readouterr().out.split() == ["second", "Setting", "first", "second", "rank", "4", "8"]


def test_a_clones_defaults_follow_its_changes(config):
    train_in_process(first := Run.create(config.replace(lr=None, steps=1, eval_every=2), name="first"))
    assert (first.config.lr, first.config.alpha, first.config.warmup_steps) == (2e-4, 8, 0)
    assert main(["runs", "clone", "first", "--name", "second", "--hold"]) == 0
    assert main(["runs", "add", "--config", str(first.path / "config.json"), "--name", "third", "--hold"]) == 0
    for clone in (Run.find(name).config for name in ("second", "third")):
        assert (clone.lr, clone.alpha, clone.warmup_steps, clone.eval_every) == (None, None, None, 2)


def test_a_model_that_an_adapter_sits_on_stays(config):
    train_in_process(whole := Run.create(config.replace(method="full", steps=1), name="whole"))
    train_in_process(adapter := Run.create(config.replace(start_from="whole", steps=1), name="adapter"))
    assert adapter.config.model.startswith(str(whole.path))
    assert main(["runs", "delete", "whole", "--yes"]) == main(["runs", "rename", "whole", "moved"]) == 2
    assert main(["runs", "delete", "whole", "adapter", "--yes"]) == 0


def test_renaming_keeps_runs_that_start_from_it_and_outside_folders(config, tmp_path):
    first = Run.create(config, name="first")
    second = Run.create(config.replace(start_from=first.path), out=tmp_path / "outside")
    assert main(["runs", "rename", "first", "base"]) == main(["runs", "rename", "outside", "next"]) == 0
    assert names() == {"base", "next"} and Run.find("next").path == second.path
    assert Run.find(second.config.start_from).name == "base"


@pytest.mark.parametrize("name", ["taken", "../elsewhere", "", "<b>"])
def test_a_bad_new_name_changes_nothing(config, name):
    run, _ = (Run.create(config, name=taken) for taken in ("mine", "taken"))
    with pytest.raises(InputError):
        manage.rename(run, name)
    assert names() == {"mine", "taken"}


def test_deleting_asks_first_and_takes_all_or_none(config, monkeypatch):
    _, busy = (Run.create(config, name=name) for name in ("idle", "busy"))
    monkeypatch.setattr("sys.stdin", answers := io.StringIO("n\ny\n"))
    assert main(["runs", "delete", "idle"]) == 2
    monkeypatch.setattr(answers, "isatty", lambda: True)
    assert main(["runs", "delete", "idle"]) == 2
    with busy.lock():
        assert main(["runs", "delete", "idle", "busy", "--yes"]) == 2
    assert names() == {"idle", "busy"}
    assert main(["runs", "delete", "idle"]) == 0
    assert names() == {"busy"}


def test_a_run_inside_another_is_neither_deleted_nor_moved_with_it(config, capsys):
    outer = Run.create(config, name="outer")
    inner = Run.create(config, outer.path / "experiments" / "inner")
    assert main(["runs", "delete", "outer", "--yes"]) == main(["runs", "rename", "outer", "moved"]) == 2
    assert capsys.readouterr().err.count(f"holds another run ({inner.path})") == 2
    assert Run.find("inner").config == inner.config
    assert main(["runs", "delete", "outer", "inner", "--yes"]) == 0


def test_a_run_from_a_scripts_rows_resumes_after_renaming(config):
    rows = [{"question": f"After {n}?", "answer": str(n + 1)} for n in range(8)]
    run = train(config, data=(), val_fraction=None, examples=rows, validation=rows[:2], steps=1)
    renamed = manage.rename(run, "renamed")
    shutil.rmtree(renamed.prepared_folder)  # so that it needs its rows
    assert len(resume(renamed, steps=2).metrics()) == 2
