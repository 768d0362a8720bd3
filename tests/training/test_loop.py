import gc
import tracemalloc

import numpy as np
import pytest

from tests.training.helpers import curve, gradients_of_step, random_examples, relative_error
from workbench import Example, TokenSequence, Trainer, train
from workbench.engines import load_engine
from workbench.errors import OutOfMemory


def trainer_for(config, examples=(), **changes):
    config = config.replace(**changes)
    return Trainer(config, load_engine(config), examples or random_examples(6))


def test_a_step_is_a_mean_over_its_tokens_however_it_is_cut(config, engine_name):
    examples = random_examples(6)
    one_by_one = trainer_for(config, engine=engine_name, packing="off", lr=0)
    alone = [gradients_of_step(one_by_one, lambda e=e: one_by_one.train_step([e])) for e in examples]
    shares = np.array([example.trained_tokens for example in examples]) / sum(e.trained_tokens for e in examples)
    loss = shares @ [metrics["loss"] for _, metrics in alone]
    wanted = {
        name: sum(s * gradients[name] for s, (gradients, _) in zip(shares, alone, strict=True)) for name in alone[0][0]
    }
    assert abs(loss - np.mean([metrics["loss"] for _, metrics in alone])) > 1e-3

    computed = []
    for changes in ({}, {"pack_tokens": 100}, {"packing": "flat"}):
        trainer = trainer_for(config, engine=engine_name, **changes)
        gradients, metrics = gradients_of_step(trainer, lambda trainer=trainer: trainer.train_step(examples))
        assert metrics["loss"] == pytest.approx(loss, rel=1e-5)
        assert relative_error(gradients, wanted) < 1e-4
        computed.append(metrics["computed_tokens"])
    tokens = sum(example.tokens for example in examples)
    assert metrics["tokens"] == tokens
    assert tokens - 6 - 5 * 30 == computed[0] == computed[1] < computed[2] == tokens - 6


@pytest.mark.parametrize("pack_tokens", [16, 110], ids=["pairs are parted", "pairs stay whole"])
def test_preferences_and_their_validation_in_pieces(config, engine_name, pack_tokens):
    pairs = random_examples(4, sequences=2)

    def second_step(**changes):
        changed = config.replace(engine=engine_name, objective="dpo", lr=1e-3, **changes)
        trainer = Trainer(changed, load_engine(changed), pairs, validation=pairs)
        trainer.train_step(pairs)  # so that the model differs from its reference
        gradients, metrics = gradients_of_step(trainer, lambda: trainer.train_step(pairs))
        metrics |= trainer.validate()
        return gradients, [metrics[name] for name in ("loss", "margin", "val_loss", "computed_tokens")]

    (gradients, metrics), (wanted, expected) = second_step(pack_tokens=pack_tokens), second_step()
    assert metrics == pytest.approx(expected, rel=1e-3)
    assert relative_error(gradients, wanted) < 1e-3


def test_a_last_short_step_counts_and_untrained_examples_do_no_harm(config):
    examples = [*random_examples(4), Example((TokenSequence([5, 6, 7], [0, 0, 0]),))]
    trainer, seen = trainer_for(config, examples, epochs=1, batch_size=2), []
    trainer.fit([lambda trainer, metrics: seen.append(metrics)])
    assert len(seen) == 3
    assert sum(metrics["trained_tokens"] for metrics in seen) == sum(e.trained_tokens for e in examples)
    assert trainer.train_step(examples[-1:])["loss"] == 0


def test_both_engines_give_one_curve(config):
    pytest.importorskip("mlx.core")
    on_torch, on_mlx = (train(config, engine=engine) for engine in ("torch", "mlx"))
    for name in ("loss", "val_loss"):
        assert curve(on_mlx, name) == pytest.approx(curve(on_torch, name), rel=1e-3)


def test_running_out_of_memory_changes_no_result(config, engine_name, caplog):
    examples = random_examples(12)
    roomy, tight = (trainer_for(config, engine=engine_name, pack_tokens=1024) for _ in range(2))
    real, calls = tight.engine.forward_backward, []

    def fails_twice(pack, weights):
        calls.append(real(pack, weights))  # the gradient of the failed attempt must not count
        if len(calls) <= 2:
            raise OutOfMemory("no room")
        return calls[-1]

    tight.engine.forward_backward = fails_twice
    wanted, expected = gradients_of_step(roomy, lambda: roomy.train_step(examples))
    gradients, metrics = gradients_of_step(tight, lambda: tight.train_step(examples))
    assert relative_error(gradients, wanted) < 1e-5
    assert (metrics["step"], metrics["loss"]) == (1, pytest.approx(expected["loss"]))
    assert caplog.text.count("Out of memory; trying again") == 2


def test_with_nothing_left_to_try_the_fix_is_named(config):
    def never_fits(pack, weights):
        raise OutOfMemory("no room")

    trainer = trainer_for(config)
    trainer.engine.forward_backward = never_fits
    with pytest.raises(OutOfMemory, match=r"leanest.*--max-length"):
        trainer.fit()


def test_the_loop_keeps_nothing_of_earlier_steps(config):
    held = {}

    def measure(trainer, metrics):
        if metrics["step"] in (20, 60):
            gc.collect()
            arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
            held[metrics["step"]] = len(tracemalloc.take_snapshot().filter_traces([arrays]).traces)

    trainer = trainer_for(config, random_examples(40), steps=60, batch_size=1)
    tracemalloc.start()
    try:
        trainer.fit([measure])
    finally:
        tracemalloc.stop()
    assert held[60] - held[20] < 30  # one array kept for each step would be 40


def test_the_curriculum_shortens_sequences_but_drops_no_token(config):
    config = config.replace(data="lighthouse-log", max_length=128, steps=4, val_fraction=0)
    plain, growing = Trainer.load(config), Trainer.load(config.replace(curriculum_length=16, curriculum_steps=3))
    longest = [max(len(sequence) for e in growing.examples(step) for sequence in e.sequences) for step in (1, 2, 3, 4)]
    assert longest[:3] == [16, 32, 64] and longest[3] > 100
    first, second = (trainer.train_step(trainer.examples(1)) for trainer in (plain, growing))
    assert first["trained_tokens"] == second["trained_tokens"]
    assert first["loss"] != second["loss"]
