import json
import os
import resource
import shutil
import signal

import numpy as np
import pytest

from tests.training.helpers import Crash, assert_same_run, crash_at, curve
from workbench import Failure, InputError, Run, resume, train
from workbench.cli import main
from workbench.engines.adapter import read_adapter

KINDS = {
    "sft": {"dropout": 0.1},
    "dpo": {"objective": "dpo", "data": "short-answers", "val_fraction": 0.8, "val_examples": 3},
    "grpo": {"objective": "grpo", "reward": "length:20", "max_new_tokens": 6, "generations": 3, "updates": 2}
    | {"beta": 0.05, "batch_size": 2},
    "kto": {"objective": "kto", "data": "thumbs", "val_examples": 4},
    "distill": {"objective": "distill", "teacher_bits": 4, "max_new_tokens": 4, "batch_size": 2},
}


def crashed(config, out, step, **changes):
    with pytest.raises(Crash):
        train(config, out=out, callbacks=[crash_at(step)], **changes)
    return Run.find(out)


def saved_steps(run):
    return [checkpoint.step for checkpoint in run.checkpoints()]


@pytest.mark.parametrize("kind", KINDS)
def test_a_resumed_run_is_the_unbroken_run(config, tmp_path, engine_name, kind):
    teacher = {"teacher": config.model} if kind == "distill" else {}
    config = config.replace(engine=engine_name, **KINDS[kind], **teacher)
    run = crashed(config, tmp_path / "run", 3)
    assert (saved_steps(run), curve(run, "step"), run.status().state) == ([2], [1, 2, 3], "failed")
    assert run.result() == run.checkpoints()[0].path
    (run.checkpoint_folder / ".partial-1234").mkdir()
    assert main(["resume", "run"]) == 0
    assert_same_run(run, train(config))
    assert not list(run.path.rglob(".partial*"))


def test_full_fine_tuning_resumes_with_its_first_reference_and_no_second_copy(config, tmp_path, engine_name):
    def one_model(trainer, metrics):
        assert "_reference_model" not in vars(trainer.engine)

    config = config.replace(**KINDS["dpo"]).replace(engine=engine_name, method="full", lr=1e-4, schedule="constant")
    config = config.replace(batch_size=2, steps=4)
    run = resume(train(config, steps=2), steps=4, callbacks=[one_model])
    assert curve(run) == pytest.approx(curve(train(config)), rel=1e-6)
    assert run.result() == run.path / "model"


def test_the_other_engine_goes_on(config, tmp_path):
    pytest.importorskip("mlx.core")
    run = resume(crashed(config, tmp_path / "run", 3, engine="torch"), engine="mlx")
    assert run.config.engine == "mlx"
    assert_same_run(run, train(config, engine="torch"), tolerance=2e-3)


def test_a_quantized_run_stays_on_its_engine(config):
    pytest.importorskip("mlx.core")
    run = train(config, engine="mlx", bits=8, steps=1)
    with pytest.raises(InputError, match="Resume it on mlx"):
        resume(run, engine="torch", steps=2)


def test_a_finished_run_is_extended(config):
    config = config.replace(schedule="constant")
    run = train(config, steps=4)
    assert main(["resume", run.name]) == 0
    assert len(run.metrics()) == 4
    assert main(["resume", run.name, "--steps", "6"]) == 0
    assert_same_run(run, train(config))


def test_a_refused_resume_changes_nothing(config, chats):
    run = train(config, steps=2)
    kept = [path for path in run.path.rglob("*") if path.is_file() and path.name not in ("status.json", "train.log")]
    before = [path.read_bytes() for path in kept]
    for changes, message in (({"steps": 1}, "already taken 2"), ({"rank": 8}, "can't change")):
        with pytest.raises(InputError, match=message):
            resume(run, **changes)
    chats.write_text(chats.read_text().replace("What is 3", "What is 4"))
    with pytest.raises(InputError, match="has changed"):
        resume(run, steps=4, data=chats)
    assert [path.read_bytes() for path in kept] == before
    assert run.status().state == "finished"


def test_a_result_without_checkpoints_is_not_overwritten(config):
    run = train(config, steps=1)
    shutil.rmtree(run.checkpoint_folder)
    with pytest.raises(InputError, match="no checkpoint"):
        resume(run, steps=2)
    assert (run.status().state, len(run.metrics())) == ("finished", 1)


def test_data_that_has_moved_is_given_again(config, chats):
    run = train(config, steps=1)
    assert main(["resume", run.name, "--steps", "2", "--data", str(chats.rename(chats.with_stem("moved")))]) == 0
    assert curve(run, "step") == [1, 2]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_stops(config, tmp_path, number):
    def interrupt(trainer, metrics):
        if metrics["step"] == 3:
            os.kill(os.getpid(), number)
            os.kill(os.getpid(), number)

    handler = signal.getsignal(number)
    with pytest.raises(KeyboardInterrupt):
        train(config, out=tmp_path / "run", callbacks=[interrupt])
    run = Run.find("run")
    assert (run.status().state, saved_steps(run), run.result().name) == ("stopped", [2, 3], "adapter")
    assert signal.getsignal(number) is handler


def test_a_stopped_run_goes_on_to_the_same_end(config, tmp_path):
    run = train(config, out=tmp_path / "run", callbacks=[lambda *_: Run.find("run").request_stop()], eval_every=3)
    assert (run.status().state, saved_steps(run)) == ("stopped", [2])
    assert_same_run(resume(run), train(config, eval_every=3))


def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(config, tmp_path, engine_name):
    def poison(trainer, metrics):
        if metrics["step"] == 3:
            state = trainer.engine.state()
            trainer.engine.load_state(state | {name: state[name] * np.nan for name in state if "lora_B" in name})

    with pytest.raises(Failure, match="loss is nan at step 4"):
        train(config, out=tmp_path / "run", engine=engine_name, callbacks=[poison])
    run = Run.find("run")
    assert (run.status().state, saved_steps(run), curve(run, "step")) == ("failed", [2], [1, 2, 3])
    assert all(np.isfinite(array).all() for array in read_adapter(run.result()).weights.values())
    assert "lower --lr" in run.log_tail()


def test_a_save_without_room_harms_no_earlier_checkpoint(config, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def shrink(trainer, metrics):
        if metrics["step"] == 3:
            resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, limits[1]))

    try:
        with pytest.raises(Failure, match="disk is full"):
            train(config, out=tmp_path / "run", keep_last=1, callbacks=[shrink])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    run = Run.find("run")
    assert [path.name for path in run.checkpoint_folder.iterdir()] == ["step-000002"]
    assert_same_run(resume(run), train(config))


def test_early_stopping_keeps_the_best_and_the_last(config, tmp_path):
    unlike = tmp_path / "unlike.jsonl"
    unlike.write_text(json.dumps({"question": "What is 2?", "answer": "good good " + "weather city " * 3}))
    run = train(config, val_data=unlike, val_fraction=None, steps=50, eval_every=1, save_every=1, patience=3)
    losses = curve(run, "val_loss")
    best = int(np.argmin(losses)) + 1
    assert len(losses) == best + 3 < 50
    assert (run.status().state, saved_steps(run)) == ("finished", [best, best + 2, best + 3])
    result, of_best, of_last = (run.result(which) / "adapter_model.safetensors" for which in (None, "best", "last"))
    assert result.read_bytes() == of_best.read_bytes() != of_last.read_bytes()
    assert len(resume(run).metrics()) == best + 3
    with pytest.raises(InputError, match=f"Choose from {best}, "):
        run.result(best + 1)


def test_a_run_keeps_its_data_whatever_becomes_of_the_source_and_the_cache(config, chats, workbench_home, caplog):
    config = config.replace(schedule="constant")
    run, unbroken = train(config, steps=2), train(config)
    chats.write_text(chats.read_text().replace("good", "bad"))
    shutil.rmtree(workbench_home / "cache")
    resume(run, steps=4)
    assert "chats.jsonl has changed since the run began" in caplog.text
    chats.unlink()
    assert_same_run(resume(run, steps=6), unbroken)


def test_changed_data_is_refused_where_the_kept_data_is_lost(config, chats):
    run = train(config, steps=1)
    chats.write_text(chats.read_text().replace("good", "bad"))
    shutil.rmtree(run.prepared_folder)
    with pytest.raises(InputError, match="has changed since the checkpoint"):
        resume(run, steps=2)
