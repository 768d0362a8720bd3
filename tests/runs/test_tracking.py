import json
import urllib.request

import pytest

from tests.runs.helpers import flags
from workbench.cli import main
from workbench.runs import tracking
from workbench.runs.execution.in_process import train_in_process
from workbench.runs.store.folder import Run
from workbench.subprocesses import Subprocess


def ask(address, name, **question):
    url, body = f"{address.partition('?')[0]}api/{name}", json.dumps(question).encode()
    with urllib.request.urlopen(urllib.request.Request(url, body, {"Content-Type": "application/json"})) as answer:
        return json.load(answer)["data"]


def test_the_dashboard_has_every_metric_of_every_step_once(config, workbench_home, monkeypatch):
    monkeypatch.setenv("GRADIO_SERVER_NAME", "127.0.0.2")
    run = Run.create(config, name="tracked")
    train_in_process(run, [lambda trainer, metrics: metrics["step"] == 4 and trainer.stop("Enough.")])
    with Subprocess() as worker:
        worker.call("workbench.runs.tracking:dashboard")
        train_in_process(run)
        address = worker.call("workbench.runs.tracking:dashboard")
        logged = ask(address, "get_logs", project=tracking.PROJECT, run="tracked")
        (settings,) = ask(address, "get_run_configs", project=tracking.PROJECT).values()
    assert address.startswith("http://127.0.0.1:") and (workbench_home / "trackio").is_dir()
    assert [{name: line[name] for name in line if name != "timestamp"} for line in logged] == run.metrics()
    assert settings["rank"] == 4 and "/" not in settings["model"]


def test_training_logs_by_itself_and_a_deleted_run_is_forgotten(config):
    assert main(["runs", "add", *flags(config), "--name", "logs-itself", "--hold"]) == 0
    assert main(["resume", "logs-itself"]) == 0
    storage = tracking._trackio().SQLiteStorage
    assert storage.get_log_count(tracking.PROJECT, "logs-itself") == 6
    assert main(["runs", "delete", "logs-itself", "--yes"]) == 0
    assert "logs-itself" not in storage.get_runs(tracking.PROJECT)


def test_a_failing_tracker_never_stops_a_run(config, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tracking, "_EVERY", 0.001)
    monkeypatch.setattr(tracking._trackio().SQLiteStorage, "bulk_log", lambda *given, **named: 1 / 0)
    assert main(["train", *flags(config), "--out", str(tmp_path / "run")]) == 0
    assert len(Run.find(tmp_path / "run").metrics()) == 6
    assert caplog.text.count("Trackio failed") == 1


@pytest.mark.parametrize("public", [False, True])
def test_a_space_is_private_unless_told(config, hub, monkeypatch, capsys, public):
    """Trackio's own upload needs the real Hub, so only what it is asked to do is checked."""
    asked = []
    monkeypatch.setattr(tracking._trackio(), "sync", lambda _, space, **options: asked.append(options) or space)
    assert main(["runs", "sync", "ada/curves"]) == 2
    train_in_process(Run.create(config))
    assert main(["runs", "sync", "no name"]) == 2 and asked == []
    assert main(["runs", "sync", "ada/curves", *(["--public"] if public else [])]) == 0
    assert asked[0]["private"] is not public and capsys.readouterr().out.endswith("/spaces/ada/curves\n")
