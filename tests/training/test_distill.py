import numpy as np
import pytest

from tests.tiny import make_model, make_tokenizer
from tests.training.helpers import curve
from workbench import Batch, InputError, Trainer, check_gradient, train
from workbench.data.packing import make_pack
from workbench.engines import load_for_inference
from workbench.runs.preflight.fit_check import advise
from workbench.training.objectives.distill import mean_and_error, token_changes


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("teacher"), "llama", hidden_size=128, initializer_range=0.2)


@pytest.fixture
def distill(config, teacher):
    return config.replace(objective="distill", teacher=teacher, max_new_tokens=4)


def test_the_divergence_is_that_of_the_sampled_tokens_under_both_models(distill, teacher, engine_name):
    trainer = Trainer.load(distill.replace(engine=engine_name))
    sampled = trainer.objective.prepare(Batch(trainer.engine, trainer.examples(1)), 1).examples
    models = [load_for_inference(folder, engine_name, "float32") for folder in (distill.model, teacher)]
    student, wanted = (
        np.concatenate([model.score(make_pack([example])).logprobs for example in sampled]) for model in models
    )
    assert check_gradient(trainer.objective, trainer.examples(1), trainer.engine) < 1e-6
    metrics = trainer.train_step(trainer.examples(1))
    assert metrics["divergence"] == pytest.approx(np.mean(student - wanted), rel=1e-4)
    assert metrics["trained_tokens"] == len(student) and metrics["grad_norm"] > 0


def test_a_student_comes_closer_to_its_teacher(config):
    config = config.replace(eval_every=0, batch_size=8)
    teacher = train(config, method="full", lr=3e-3, steps=4, val_examples=0).result()
    run = train(config, objective="distill", teacher=teacher, max_new_tokens=4, steps=12)
    assert curve(run, "val_divergence")[-1] < 0.7 * curve(run, "start_val_divergence")[0]
    assert run.rollouts()[0]["reward"] is None
    change, error = (curve(run, name)[-1] for name in ("val_divergence_change", "val_divergence_change_error"))
    assert 0 < 2 * error < -change


def test_the_change_estimates_the_exact_one_and_the_error_is_its_spread():
    random = np.random.default_rng(0)
    teacher, gap = random.normal(size=(2, 500, 6))  # 500 prompts, and a vocabulary of 6
    teacher, before, now = (
        logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        for logits in (teacher, teacher + gap, teacher + 0.7 * gap)
    )
    exact = (np.exp(now) * (now - teacher) - np.exp(before) * (before - teacher)).sum(axis=1).mean()

    def measure():
        prompts, tokens = random.integers(500, size=60), random.integers(1, 40, 60)
        counts = random.multinomial(tokens, np.exp(before[prompts]))
        return mean_and_error((counts * token_changes(before, now, teacher)[prompts]).sum(axis=1), tokens)

    changes, errors = np.array([measure() for _ in range(1000)]).T
    assert changes.mean() == pytest.approx(exact, rel=0.02)
    assert errors.mean() == pytest.approx(changes.std(), rel=0.1)


def test_a_teacher_with_another_tokenizer_is_refused(distill, tmp_path):
    make_tokenizer(other := make_model(tmp_path / "other"), special=("<extra>",))
    with pytest.raises(InputError, match=r"--teacher: .* has another tokenizer .*workbench data generate"):
        train(distill, teacher=other)


def test_the_fit_check_and_the_plan_count_the_teacher(distill):
    alone = distill.replace(objective="grpo", generations=2, batch_size=distill.batch_size // 2)
    taught = advise(distill, 64).memory
    assert taught > advise(alone, 64).memory + 4 * 512 * 128  # at least the teacher's embedding
    assert Trainer.load(distill.replace(memory_limit=2)).engine.plan.limit < 2 * 2**30 - 4 * 512 * 128
