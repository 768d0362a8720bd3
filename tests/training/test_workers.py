from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.training.helpers import random_examples
from workbench import Example, TokenSequence, TrainConfig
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
