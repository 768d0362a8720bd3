import numpy as np
import pytest

from workbench import Example, TokenSequence
from workbench.engines.adapter import read_adapter


class Crash(Exception):
    pass


def crash_at(step):
    def callback(trainer, metrics):
        if metrics["step"] == step:
            raise Crash

    return callback


def random_examples(count, seed=0, sequences=1):
    """They share a prompt's start, and differ in how many tokens are trained."""
    random, examples = np.random.default_rng(seed), []
    for row in range(count):
        prompt = [*range(10, 40), *random.integers(3, 500, 4 + row)]
        replies = [random.integers(3, 500, random.integers(2, 20)) for _ in range(sequences)]
        replied = [TokenSequence([*prompt, *reply], [0] * len(prompt) + [1] * len(reply)) for reply in replies]
        examples.append(Example(tuple(replied), row))
    return examples


def curve(run, name="loss"):
    return [record[name] for record in run.metrics() if name in record]


def assert_same_run(run, expected, tolerance=1e-6):
    assert curve(run, "step") == curve(expected, "step")
    for name in ("loss", "val_loss", "val_divergence_change", "lr", "grad_norm", "trained_tokens"):
        assert curve(run, name) == pytest.approx(curve(expected, name), rel=tolerance, abs=tolerance)
    weights, wanted = (read_adapter(each.result()).weights for each in (run, expected))
    assert weights.keys() == wanted.keys()
    assert max(np.abs(weights[name] - wanted[name]).max() for name in wanted) <= tolerance
    assert any(array.any() for name, array in wanted.items() if "lora_B" in name)


def gradients_of_step(trainer, take_step):
    """The gradients that the engine holds when it is asked to update, and what `take_step` returns."""
    seen, step = [], trainer.engine.step

    def watched(lr):
        seen.append(trainer.engine.gradients())
        return step(lr)

    trainer.engine.step = watched
    result = take_step()
    del trainer.engine.step
    return seen[-1], result


def relative_error(arrays, wanted):
    assert arrays.keys() == wanted.keys()
    ours, theirs = (np.concatenate([side[name].ravel() for name in wanted]) for side in (arrays, wanted))
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
