"""What a script may hand to `train`, and what is refused."""

import numpy as np
import pytest

from tests.tiny import VOCABULARY
from tests.training.helpers import curve, random_examples
from workbench import Example, InputError, Objective, TokenSequence, Trainer, train

ROWS = [{"question": f"After {n}?", "answer": str(n + 1)} for n in range(4)]
CHATS = [{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}]


@pytest.fixture
def config(config):
    return config.replace(data=(), steps=1, val_fraction=0)


@pytest.mark.parametrize(
    ("tokens", "trained", "message"),
    [
        ([20, -100, 22, 2], [0, 0, 1, 1], "-100 is not a token id"),
        (np.array([20, -1, 22, 2], np.int32), [0, 0, 1, 1], "-1 is not a token id"),
        ([20, 2**32 + 5, 22, 2], [0, 0, 1, 1], "is not a token id"),
        ([20, 21.5, 22, 2], [0, 0, 1, 1], "21.5 is not a token id"),
        (["a", "b"], [0, 1], "not a list of numbers"),
        ([20, 21, 22, 2], [-100, -100, 22, 2], "0 or 1, not -100"),
        ([20, 21, 22, 2], [0, 1], "as many marks"),
    ],
)
def test_tokens_and_marks_are_checked(tokens, trained, message):
    with pytest.raises(InputError, match=message):
        TokenSequence(tokens, trained)


def test_a_token_past_the_vocabulary_is_refused(config, engine_name, chats, tmp_path):
    past = Example((TokenSequence([20, VOCABULARY, 2], [0, 1, 1]),))
    for parts in ({"examples": [past]}, {"examples": random_examples(2), "validation": [past]}):
        with pytest.raises(InputError, match=f"token id {VOCABULARY}"):
            train(config, out=tmp_path / "run", engine=engine_name, **parts)
    assert not (tmp_path / "run").exists()
    trainer = Trainer.load(config.replace(data=chats, engine=engine_name))
    with pytest.raises(InputError, match=f"token id {VOCABULARY}"):
        trainer.train_step([past])
    with pytest.raises(InputError, match=f"token id {VOCABULARY}"):
        Trainer(config, trainer.engine, [past])


def test_a_generator_a_data_frame_and_a_dataset_train_as_their_list_does(config):
    import datasets
    import pandas as pd

    expected = curve(train(config, examples=ROWS))
    for examples in (iter(ROWS), pd.DataFrame(ROWS), datasets.Dataset.from_list(ROWS)):
        assert curve(train(config, examples=examples)) == expected
    # Through Arrow, a table's lists become NumPy arrays, and its missing cells NaN or None.
    mixed = datasets.Dataset.from_list([CHATS[0] | {"system": None}, CHATS[0] | {"system": "Be brief."}])
    expected = curve(train(config, examples=[*CHATS, CHATS[0] | {"system": "Be brief."}]))
    assert curve(train(config, examples=mixed)) == curve(train(config, examples=mixed.to_pandas())) == expected
    assert curve(train(config, examples=iter(random_examples(3)))) == curve(train(config, examples=random_examples(3)))


def test_a_lone_callback_and_a_configs_path(config, tmp_path):
    config.save(file := tmp_path / "saved.json")
    steps = []
    run = train(file, examples=ROWS, steps=2, callbacks=lambda trainer, metrics: steps.append(metrics["step"]))
    assert (steps, run.config.rank) == ([1, 2], config.rank)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"examples": "rows.jsonl"}, "Pass that as `data`"),
        ({"examples": {"train": ROWS}}, "give one split"),
        ({"examples": [TokenSequence([20, 2], [0, 1])]}, "Wrap each"),
        ({"examples": ROWS, "callbacks": [3]}, "can't be called"),
        ({"examples": ROWS, "objective": Objective}, "an instance"),
    ],
)
def test_other_mistakes_get_one_message(config, tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        train(config, out=tmp_path / "run", **arguments)
    assert not (tmp_path / "run").exists()


def test_a_reward_that_raises_says_resume_only_of_a_run_that_is_there(config, tmp_path):
    (file := tmp_path / "reward.py").write_text(
        "from pathlib import Path\n"
        "def score(completions, **row):\n"
        f"    assert not Path({str(tmp_path / 'broken')!r}).exists()\n"
        "    return [len(str(completion)) for completion in completions]\n"
    )
    config = config.replace(objective="grpo", reward=f"{file}:score", generations=2, max_new_tokens=2, steps=2)
    with pytest.raises(InputError, match="Then resume later"):
        train(config, out=tmp_path / "later", examples=ROWS, callbacks=lambda *_: (tmp_path / "broken").touch())
    with pytest.raises(InputError) as refusal:
        train(config, out=tmp_path / "first", examples=ROWS)
    assert "resum" not in refusal.value.fix and not (tmp_path / "first").exists()
