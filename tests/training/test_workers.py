import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.training.helpers import random_examples
from workbench import Example, TokenSequence, TrainConfig, Trainer
from workbench.data.packing import make_packs
from workbench.training.batch import Batch


def parts(examples, workers):
    engine = {"config": TrainConfig(), "pack_tokens": 10**6, "workers": workers}
    engine["make_packs"] = lambda examples, whole: make_packs(examples, 10**6)
    return [Batch(SimpleNamespace(**engine, worker=worker), examples).packs for worker in range(workers)]


@settings(max_examples=25)
@given(st.integers(1, 12), st.integers(1, 5), st.integers(0, 9))
def test_each_example_goes_to_one_worker(count, workers, seed):
    shared_out = parts(random_examples(count, seed, sequences=2), workers)
    assert sorted(e.row for packs in shared_out for pack in packs for e in pack.examples) == list(range(count))


def test_workers_are_balanced_by_computed_tokens_not_by_examples():
    def example(tokens):
        return Example((TokenSequence(tokens, [1] * len(tokens)),))

    alike = [example([1] * 300 + [token] * 10) for token in range(2, 12)]  # 3,100 tokens, of which 390 are computed
    unlike = [example([token] * 200) for token in (20, 21)]
    assert [len(packs[0].tokens) for packs in parts(alike + unlike, 2)] == [390, 398]


@pytest.mark.parametrize("objective", ["kto", "distill"])
def test_two_ranks_report_the_step_of_one(config, objective):
    """The ranks are threads, which sum through a barrier. Replies are so cold that it doesn't matter who samples."""
    changes = {"data": "thumbs"} if objective == "kto" else {"teacher": config.model, "teacher_bits": 4}
    config = config.replace(objective=objective, engine="torch", temperature=1e-6, max_new_tokens=3, **changes)
    trainers = [Trainer.load(config) for _ in range(2)]
    one = Trainer.load(config)
    one.objective.preview([])
    one.train_step(one.examples(1))
    alone, state, barrier, summands = one.validate(), one.state(), threading.Barrier(2, timeout=60), {}

    def validate(rank):
        def sum_over_workers(values):
            summands[rank] = values
            barrier.wait()
            total = summands[0] + summands[1]
            barrier.wait()
            return total

        vars(trainers[rank].engine).update(worker=rank, workers=2, sum_over_workers=sum_over_workers)
        trainers[rank].load_state(*state)
        return trainers[rank].validate()

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(validate, range(2))) == [pytest.approx(alone, abs=1e-4)] * 2
