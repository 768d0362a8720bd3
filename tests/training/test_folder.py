import json
import subprocess
import sys

import pytest

from workbench import InputError, Run, TrainConfig
from workbench.runs.store.folder import all_runs
from workbench.runs.store.journal import Journal

CONFIG = TrainConfig(model="owner/Some-Model", data="pirate-chat")


def test_runs_are_found_by_name_or_folder(tmp_path):
    first, second = Run.create(CONFIG), Run.create(CONFIG)
    outside, namesake = Run.create(CONFIG, tmp_path / "a" / "mine"), Run.create(CONFIG, tmp_path / "b" / "mine")
    assert (first.name, second.name) == ("some-model-pirate-chat", "some-model-pirate-chat-2")
    assert {run.name: run.path for run in all_runs()} == {r.name: r.path for r in (first, second, outside, namesake)}
    assert Run.find("mine").path == outside.path
    assert Run.find(namesake.path).name == "mine-2"
    outside.delete()
    assert not outside.path.exists()
    with pytest.raises(InputError, match="is not a run"):
        Run.find("mine")


@pytest.mark.parametrize("name", ["../up", "a/b", ".hidden", "", "x" * 300, "taken"])
def test_bad_names_are_refused(name):
    Run.create(CONFIG, name="taken")
    with pytest.raises(InputError):
        Run.create(CONFIG, name=name)
    assert len(all_runs()) == 1


def test_paths_hold_in_another_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("rows.jsonl", "mine.py", "schema.json"):
        (tmp_path / name).touch()
    rewards = ["mine.py:score", "json:schema.json", "regex:mine.py"]
    config = Run.create(CONFIG.replace(data="rows.jsonl", objective="grpo", reward=rewards)).config
    assert (config.model, config.data) == (CONFIG.model, (f"{tmp_path}/rows.jsonl",))
    assert config.reward == (f"{tmp_path}/mine.py:score", f"json:{tmp_path}/schema.json", "regex:mine.py")


def test_one_process_writes_a_run_and_its_death_shows():
    run = Run.create(CONFIG)
    script = f"""
from workbench import Run
run = Run.find({run.name!r})
with run.lock():
    run.update_status(state="running")
    print(flush=True)
    input()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        assert run.status().state == "running"
        with pytest.raises(InputError, match="in use"), run.lock():
            pass
        writer.kill()
    assert run.status().state == "killed"


def test_a_reader_follows_appends_torn_lines_and_rewinds(tmp_path):
    writer, reader = Journal(tmp_path / "j"), Journal(tmp_path / "j")
    assert reader.read() == []
    for step in (1, 2, 3):
        writer.append({"step": step, "try": 1})
    with writer.path.open("a") as file:
        file.write('{"step": 4, "tr')
    assert [record["step"] for record in reader.read()] == [1, 2, 3]
    writer.rewind(1)
    for step in (2, 3, 4):
        writer.append({"step": step, "try": 2})
    assert [record["try"] for record in reader.read()] == [1, 2, 2, 2]
    assert reader.read() == [json.loads(line) for line in writer.path.read_text().splitlines()]


def test_the_log_shows_a_redrawn_line_once():
    run = Run.create(CONFIG)
    run.log_path.write_bytes(b"old\nfirst\n 10%\r 90%\nlast \xff\n")
    assert run.log_tail(3) == "first\n 90%\nlast \ufffd"
