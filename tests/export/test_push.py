import json
import re
import shutil

import pytest
import yaml

from tests.export.conftest import REPLY, chat
from tests.export.test_formats import MLX, needs_mlx
from tests.hub import TOKEN
from workbench.cli import main
from workbench.export.record import ExportConfig
from workbench.export.writing import export

SECRET = "ghp_" + "a1B2c3D4e5F6" * 3


def front_matter(card):
    return yaml.safe_load(card.split("---\n")[1])


@pytest.mark.parametrize("format", ["peft", MLX, "merged", "gguf"])
def test_a_run_is_pushed_privately_with_a_card_and_no_local_path(trained, hub, tmp_path_factory, capsys, format):
    run = trained()
    assert main(["push", str(run.path), "--repo", "ada/tuned", "--format", format, "--no-verify"]) == 0
    assert capsys.readouterr().out == f"{hub.url}/ada/tuned\n"
    repo = hub.repos["ada/tuned"]
    assert repo.private and {"README.md", "loss.png"} < set(repo.files)
    for name, content in repo.files.items():
        assert str(tmp_path_factory.getbasetemp()).encode() not in content and TOKEN.encode() not in content, name
    assert "base_model" not in front_matter(repo.files["README.md"].decode())  # the Hub refuses what is not an id


def test_the_card_tells_of_the_licence_datasettings_and_checks(trained, hub, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "base <b>")
    (model / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    run = trained(model=model)
    assert main(["eval", str(run.path), "--data", run.config.data[0], "--max-tokens", "2"]) == 0
    assert main(["push", str(run.path), "--repo", "lab/tuned", "--public"]) == 0
    repo = hub.repos["lab/tuned"]
    card = repo.files["README.md"].decode()
    assert not repo.private and front_matter(card)["license"] == "apache-2.0"
    assert repo.files["adapter_model.safetensors"] == (run.result() / "adapter_model.safetensors").read_bytes()
    for text in (r"| base \<b\> |", "| data | rows.jsonl |", "| lr | 0.01 |", "(loss.png)", "## Evaluation"):
        assert text in card
    assert "PEFT: verified, 100% of the fine-tune kept" in card and 'tuned = "lab/tuned"' in card


@pytest.mark.parametrize(
    "choices",
    [
        {"format": "peft"},
        {"format": "merged"},
        pytest.param({"format": "mlx"}, marks=needs_mlx),
        pytest.param({"format": "merged", "precision": "mlx-8bit"}, marks=needs_mlx),
    ],
)
def test_the_snippet_runs_on_what_was_uploaded(trained, hub, tmp_path, monkeypatch, capsys, choices):
    run = trained(rank=16, steps=40, lr=2e-2, rope_scaling="linear", rope_factor=8)
    folder = export(run, ExportConfig(**choices)).folder
    assert main(["push", str(folder), "--repo", "ada/tuned"]) == 0
    # The libraries take a folder of that name before they ask the Hub.
    card = (hub.repos["ada/tuned"].write_to(tmp_path / "ada/tuned") / "README.md").read_text()
    shutil.copytree(run.config.model, tmp_path / run.config.model.rpartition("/")[2])
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], {})
    assert capsys.readouterr().out.strip().removesuffix("<|im_end|>") == REPLY


def test_a_card_is_previewed_edited_and_scanned(trained, hub, tmp_path, capsys):
    folder, card = str(export(trained(), ExportConfig(verify=False)).folder), tmp_path / "card.md"
    assert main(["push", folder, "--preview", "--json"]) == 0
    seen = json.loads(capsys.readouterr().out)
    assert seen["files"]["adapter_model.safetensors"] > 0 and not seen["findings"] and not hub.requests
    card.write_text(f"{seen['card']}\nMy key is {SECRET}")
    assert main(["push", folder, "--repo", "ada/tuned", "--card", str(card)]) == 2
    assert "README.md, line" in capsys.readouterr().err and not hub.repos
    card.write_text("Mine.")
    assert main(["push", folder, "--repo", "ada/tuned", "--card", str(card)]) == 0
    assert hub.repos["ada/tuned"].files["README.md"] == b"Mine."


def test_a_dataset_is_pushed_as_canonical_rows(hub, tmp_path, capsys):
    rows = [{"question": "Key?", "answer": SECRET}, *[{"question": "Hi", "answer": REPLY}] * 2]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    command = ["push", "--data", str(tmp_path / "rows.jsonl"), "--repo", "ada/rows", "--dedupe", "exact"]
    assert main(command) == 2
    assert "train.jsonl, line 1" in capsys.readouterr().err
    assert main([*command, "--redact"]) == 0
    files = hub.repos["datasets/ada/rows"].files
    first, second = map(json.loads, files["train.jsonl"].splitlines())
    assert SECRET not in json.dumps(first) and second == {"messages": chat("Hi")}
    card = files["README.md"].decode()
    assert front_matter(card)["configs"][0]["data_files"] == [{"split": "train", "path": "train.jsonl"}]
    assert "| train rows | 2 |" in card and str(tmp_path) not in card


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--repo", "ada/x"], "either RUN or --data"),
        (["nowhere"], "not a repository name"),
        (["nowhere", "--repo", "ada/x"], "is not a run"),
        (["--data", "pirate-chat", "--repo", "ada/x", "--format", "gguf"], "applies only to a run"),
        (["nowhere", "--repo", "ada/x", "--redact"], "applies only to a dataset"),
        (["nowhere", "--repo", "ada/x", "--card", "missing.md"], "can't be read"),
    ],
)
def test_bad_input(hub, capsys, words, message):
    assert main(["push", *words]) == 2
    assert message in capsys.readouterr().err and not hub.repos
