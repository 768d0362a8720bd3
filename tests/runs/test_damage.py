"""Whatever stored file is damaged, and however, a command gives the right result or one clear message."""

import json
import os
import random
import resource
import shutil
import tempfile
from pathlib import Path

import pytest

from tests import THOROUGH
from tests.runs.helpers import exit_status, flags, start_command
from tests.training.helpers import assert_same_run, curve
from workbench import Chat, Run, resume, train
from workbench.cli import main
from workbench.data.prepare import prepare
from workbench.errors import Damaged
from workbench.runs import queue

DAMAGES = ("cut", "zeroed", "emptied", "deleted")
CACHE_FILES = "tokens.bin bounds.bin examples.bin rows.bin rows.jsonl summary.json picture_files.json checksums.json"
RESULT_FILES = (
    "adapter_model.safetensors adapter_config.json tuning.json tokenizer.json rendering.json chat_template.jinja "
    "base_weights.json checksums.json"
)
# For each kind of file under WORKBENCH_HOME, the commands that read it. After "!", they must succeed all the same.
READERS = {
    "runs/run/config.json": "resume runs",
    "runs/run/status.json": "!runs !chat !resume",
    "runs/run/metrics.jsonl": "!runs !export !resume",
    "runs/run/samples.jsonl": "!resume",
    "runs/run/evaluations/*.json": "eval !export",
    "runs/run/start/adapter_model.safetensors": "!resume",
    **{f"runs/run/adapter/{name}": "!chat !export" for name in RESULT_FILES.split()},
    **{
        f"runs/run/checkpoints/step-000002/{name}": "!chat !resume"
        for name in (*RESULT_FILES.split(), "state.safetensors", "checkpoint.json")
    },
    **{f"runs/run/prepared/{name}": "!resume" for name in (*CACHE_FILES.split(), "split.safetensors")},
    **{f"cache/data/*/{name}": "!inspect" for name in (*CACHE_FILES.split(), "secrets.json")},
    "cache/tokenizers/*/tokenizer.json": "!inspect",
    "cache/tokenizers/*/rendering.json": "!inspect",
    "datasets/kept/.set.json": "convert",
    "datasets/kept/train.jsonl": "convert",
    "exports/run-peft/adapter_model.safetensors": "push",
    "exports/run-peft/export.json": "push",
    "sweeps/search/sweep.json": "sweep !runs",
    "sweeps/search/base.json": "sweep !runs",
    "sweeps/search/optuna.log": "sweep !runs",
}


def damage(path, how, seed=0):
    content, chance = path.read_bytes(), random.Random(f"{path.name} {seed}")
    start = chance.randrange(len(content) // 2, len(content) * 3 // 4 + 1)
    if how == "deleted":
        path.unlink()
    elif how == "zeroed":
        path.write_bytes(content[:start] + bytes(len(content[start : start + 4096])) + content[start + 4096 :])
    else:
        path.write_bytes(content[: start if how == "cut" else 0])


class Stored:
    """One of each stored thing, and what each command gives while they are sound."""

    def __init__(self, config, home, capfd):
        self.home, self.capfd, self.config = home, capfd, config
        settings = {"schedule": "constant", "warmup_steps": 0, "batch_size": 1, "val_examples": 1, "save_every": 1}
        settings |= {"eval_every": 1, "sample_prompt": "Hello", "max_new_tokens": 2}
        origin = train(config, out=home / "runs/origin", steps=1, **settings)
        train(config, out=home / "runs/run", steps=2, start_from=origin.path, **settings)
        assert main(["data", "import", "short-answers", "--name", "kept"]) == 0
        assert main(["eval", "run", "--limit", "1", "--no-generate", "--engine", config.engine]) == 0
        assert main(["sweep", "--name", "search", *flags(config), "--trials", "1", "--trial-steps", "1"]) == 0
        self.ask("inspect"), self.ask("export")
        self.backup = shutil.copytree(home, home.with_name(f"{home.name}-backup"), symlinks=True)
        self.expected = {command: self.ask(command) for command in ("chat", "eval", "push", "export", "inspect")}
        self.expected |= {command: self.ask(command) for command in ("convert", "sweep", "runs", "resume")}

    def restore(self):
        shutil.rmtree(self.home)
        shutil.copytree(self.backup, self.home, symlinks=True)

    def ask(self, command):
        """What matters of the command's result, or None after a clear refusal."""
        self.capfd.readouterr()
        words = {
            "resume": ["resume", "run", "--steps", "3"],
            "runs": ["runs"],
            "chat": ["chat", "run", "--prompt", "Hello", "--max-tokens", "4", "--engine", self.config.engine],
            "export": ["export", "run", "--no-verify"],
            "eval": ["eval", "run", "--last", "--json"],
            "inspect": ["data", "inspect", "pirate-chat", "--model", self.config.model, "--json"],
            "convert": ["data", "convert", "kept"],
            "push": ["push", str(self.home / "exports/run-peft"), "--preview", "--json"],
            "sweep": ["sweep", "search", "--json"],
        }[command]
        status, printed = main(words), self.capfd.readouterr()
        if status:
            assert printed.err.count("Error: ") == 1 and "Traceback" not in printed.err
            return None
        if command in ("resume", "export"):
            folder = self.home / ("runs/run/adapter" if command == "resume" else "exports/run-peft")
            return [(folder / name).read_bytes() for name in ("adapter_model.safetensors", "chat_template.jinja")]
        if command == "runs":
            return "origin" in printed.out.split()
        return json.loads(printed.out)["files"] if command == "push" else printed.out


def test_each_kind_of_stored_file_damaged_in_turn(config, workbench_home, capfd):
    stored, chance, wrong = Stored(config, workbench_home, capfd), random.Random(0), []
    assert all(stored.expected.values())
    for pattern, commands in READERS.items():
        for how in DAMAGES if THOROUGH else [chance.choice(DAMAGES)]:
            stored.restore()
            paths = list(workbench_home.glob(pattern))
            assert paths, pattern
            for path in paths:
                damage(path, how)
            for word in commands.split():
                command, must_succeed = word.lstrip("!"), word.startswith("!")
                try:
                    result = stored.ask(command)
                except Exception as error:
                    wrong.append(f"{pattern} {how}: {command} raised {error!r}")
                    continue
                if result != stored.expected[command] and (result is not None or must_succeed):
                    wrong.append(f"{pattern} {how}: {command} {'was refused' if result is None else 'was wrong'}")
    assert not wrong, "\n".join(wrong)


def test_a_damaged_cache_is_rebuilt_with_a_notice(config, caplog):
    cache = prepare(config).cache.folder
    os.truncate(cache / "examples.bin", 19 * 7 * 8)  # at the end of an example, where only its size tells
    assert len(prepare(config.replace(val_fraction=0)).train) == 100
    assert "is damaged (examples.bin), so the data is prepared again" in caplog.text


def test_a_damaged_checkpoint_is_passed_over_with_a_notice(config, caplog):
    config = config.replace(schedule="constant", warmup_steps=0, save_every=2)
    run = train(config, steps=4)
    damage(run.checkpoint(4).path / "state.safetensors", "zeroed")
    assert_same_run(resume(run, steps=6), train(config))
    assert "step 4 is damaged (state.safetensors), and is passed over" in caplog.text
    assert (run.checkpoint_folder / "damaged-step-000004").is_dir()

    for checkpoint in run.checkpoints():
        damage(checkpoint.path / "checkpoint.json", "emptied")
    with pytest.raises(Damaged, match="every checkpoint is damaged"):
        resume(run, steps=8)
    assert run.status().state == "finished" and run.result() == run.result_folder


def test_a_blank_line_loses_no_metrics_and_an_edited_template_is_no_damage(config):
    run = train(config, steps=2)
    run.metrics_journal.path.write_text(run.metrics_journal.path.read_text().replace("\n", "\n\n"))
    template = run.result_folder / "chat_template.jinja"
    template.write_text(template.read_text().replace("You are Qwen", "You are Ada"))
    assert "You are Ada" in Chat(run, engine=config.engine).model.renderer.template
    assert curve(resume(Run.find(run.path), steps=3), "step") == [1, 2, 3]


def test_a_damaged_ticket_blocks_no_other(workbench_home, tmp_path):
    for name in ("first", "second"):
        queue.add(tmp_path / name)
    damage(queue.tickets()[0].path, "cut")
    assert [ticket.job.name for ticket in queue.tickets()] == ["second"]


def fill_the_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))  # room for the message, and for no config


def lose_the_right_to_write():
    if os.getuid() == 0:  # root may write anywhere
        os.setuid(65534)


def test_a_full_disk_refuses_train_and_resume_and_blocks_no_retry(config, tmp_path):
    def fails(*words):
        (output := tmp_path / "printed").unlink(missing_ok=True)
        assert exit_status(start_command(*words, before=fill_the_disk, output=output)) in (1, 2)
        assert "Traceback" not in output.read_text()
        return output.read_text()

    command = ["train", *flags(config), "--out", str(tmp_path / "run")]
    assert f"{tmp_path / 'run/config.json'}: can't be written" in fails(*command)
    assert main(command) == 0
    assert "the disk is full" in fails("resume", tmp_path / "run", "--steps", 8)
    assert "the disk is full" in fails("resume", tmp_path / "run")
    run = Run.find("run")
    assert (run.status().state, run.config.steps) == ("finished", 6)


def test_a_run_that_cannot_be_written_gets_one_message(read_only_run):
    folder, output = read_only_run
    assert exit_status(start_command("resume", folder, before=lose_the_right_to_write, output=output)) == 1
    assert output.read_text().startswith(f"Error: {folder}: can't be written (Permission denied).")


@pytest.fixture
def read_only_run(config, monkeypatch, tmp_path):
    """Where any user may read it, and nobody write."""
    with tempfile.TemporaryDirectory() as scratch:
        monkeypatch.setenv("WORKBENCH_HOME", scratch)
        run = Run.create(config, name="run")
        for path in (Path(scratch), *Path(scratch).rglob("*")):
            path.chmod(0o555)
        yield run.path, tmp_path / "printed"
        for path in (Path(scratch), *Path(scratch).rglob("*")):
            path.chmod(0o755)
