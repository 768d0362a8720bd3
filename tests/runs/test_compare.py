import json

import pytest

from tests.runs.helpers import flags
from workbench.cli import main
from workbench.machine import this_machine
from workbench.runs.execution.in_process import train_in_process
from workbench.runs.store.folder import all_runs
from workbench.runs.studies.compare import Comparison, Grid
from workbench.runs.studies.compare_report import make_report


def test_a_comparison_of_engines_and_bits_is_reported_and_pushed(config, hub, tmp_path, forked_queue, capsys):
    engines = this_machine().engines
    more = [word for engine in engines[1:] for word in ("--engine", engine)]
    assert main(["compare", *flags(config), *more, "--name", "both", "--json", "--repo", "ada/both"]) == 0
    report = json.loads(capsys.readouterr().out)
    cells = {cell["label"]: cell for cell in report["cells"]}
    assert list(cells) == [f"{engine}{bits}" for engine in engines for bits in ("", "-4bit")]
    assert len(forked_queue) == len(cells)
    assert report["same_steps"] and len({cell["steps_digest"] for cell in cells.values()}) == 1
    assert [(entry["cell"], entry["against"]) for entry in report["quantization"]] == [
        (f"{e}-4bit", e) for e in engines
    ]
    assert all(abs(entry["val_loss"]) > 1e-4 for entry in report["quantization"])
    assert [(entry["cell"], entry["against"]) for entry in report["framework"]] == [
        (e, engines[0]) for e in engines[1:]
    ]
    assert all(abs(entry["val_loss"]) < 1e-3 for entry in report["framework"])

    comparison = Comparison.find("both")
    timed = comparison.runs()[0].metrics()[2:]
    speed = sum(line["tokens"] for line in timed) / sum(line["seconds"] for line in timed)
    assert cells[engines[0]]["tokens_per_second"] == pytest.approx(speed)
    assert (comparison.path / "charts.png").read_bytes().startswith(b"\x89PNG")
    assert "## Cost of quantization" in (comparison.path / "report.md").read_text()

    repo = hub.repos["ada/both"]
    of_cell = ("config.json", "metrics.jsonl", "train.log", "adapter/adapter_model.safetensors")
    assert {"README.md", "report.json", "charts.png", *(f"{c}/{name}" for c in cells for name in of_cell)} <= set(
        repo.files
    )
    assert repo.private and not any(str(tmp_path.parent).encode() in content for content in repo.files.values())

    assert main(["compare", "both", "--delete", "--yes"]) == 0
    assert all_runs() == Comparison.all() == []


def test_a_cell_that_does_not_fit_is_a_result(config):
    grid = Grid(engine=config.engine, bits="none", max_length=(64, 96, 128, 256))
    comparison = Comparison.create(config.replace(memory_limit=0.001), grid)
    over, out_of_memory, killed, deleted = comparison.runs()
    train_in_process(over)
    out_of_memory.update_status(state="failed", cause="memory")
    killed.update_status(state="running")
    deleted.delete()
    report = make_report(comparison)
    assert [cell.outcome for cell in report.cells] == ["does not fit", "does not fit", "killed", "deleted"]
    assert report.cells[0].val_loss and comparison.state() == "finished"
    assert "does not fit: out of memory" in report.markdown() and report.charts()


def test_cells_that_saw_other_data_are_called_out(config, tmp_path):
    data = tmp_path / "rows.jsonl"
    grid = Grid(engine=config.engine, untimed_steps=0)
    comparison = Comparison.create(config.replace(data=data, steps=1, val_fraction=0.3), grid)
    for run, word in zip(comparison.runs(), ("one", "another"), strict=True):
        data.write_text("".join(json.dumps({"text": f"{word} {number}"}) + "\n" for number in range(9)))
        train_in_process(run)
    assert not make_report(comparison).same_steps and "did NOT" in make_report(comparison).markdown()


@pytest.mark.parametrize(
    "words",
    [
        ["--bits", "3"],
        ["--max-length", "999999"],
        ["--model", "/no/such/model"],
        ["--untimed-steps", "6"],
        ["--val-fraction", "0"],
        ["--method", "full", "--bits", "4"],
        ["--repo", "not a name"],
        ["--name", "../up"],
        ["absent"],
    ],
)
def test_bad_input_makes_nothing(config, workbench_home, words):
    assert main(["compare", *flags(config), *words]) == 2
    assert list(workbench_home.iterdir()) == []
