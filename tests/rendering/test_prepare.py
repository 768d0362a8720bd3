import re
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.rendering.helpers import (
    STOCK,
    TOOLS,
    call,
    chat,
    questions,
    reply,
    result,
    trained_texts,
    unlike,
    user,
    write_rows,
)
from workbench import train
from workbench.config.data import DataConfig
from workbench.config.train import TrainConfig
from workbench.data import cache, split
from workbench.data.prepare import prepare
from workbench.data.render import Renderer
from workbench.data.tokenization.row_tokenizer import RowTokenizer
from workbench.errors import InputError

THOUGHTFUL = chat(user("A"), reply("B", reasoning_content="HMM"), user("C"), reply("<think>HMM</think>D"))


def texts(made):
    return trained_texts(made.renderer, [sequence for example in made.train for sequence in example.sequences])


def rows_of(examples):
    return examples.column("row").tolist()


def pair(chosen, rejected):
    return {
        "prompt": [user("A"), reply("earlier"), user("B")],
        "chosen": [reply(chosen)],
        "rejected": [reply(rejected)],
    }


def test_all_replies_or_the_last_with_or_without_reasoning(prepared):
    assert [text.count("HMM") for text in texts(prepared([THOUGHTFUL]))] == [1, 1]
    assert texts(prepared([THOUGHTFUL], reasoning="drop")) == ["B<|im_end|>", "D<|im_end|>"]
    assert texts(prepared([THOUGHTFUL], reasoning="drop", replies="last")) == ["D<|im_end|>"]


def test_a_model_tuned_on_reasoning_is_prompted_for_it_afterwards(prepared, tmp_path):
    (tmp_path / "t.jinja").write_text(STOCK["qwen3_5_nothink"])
    for rows, ending in (([THOUGHTFUL], "<think>\n"), (questions(1), "</think>\n\n")):
        made = prepared(rows, chat_template=tmp_path / "t.jinja")
        made.renderer.save(tmp_path / "saved")
        first = made.train[0].sequences[0]
        prompt = Renderer.load(tmp_path / "saved").prompt(rows[0]["messages"][:1])
        assert prompt == first.tokens[: first.trained.argmax()].tolist() and made.renderer.decode(prompt).endswith(
            ending
        )


def test_the_split_is_seeded_and_holds_every_row_once(prepared):
    first, same, other = (prepared(questions(40), val_fraction=0.25, seed=seed) for seed in (1, 1, 2))
    assert len(first.validation) == 10 and sorted(rows_of(first.train) + rows_of(first.validation)) == list(range(40))
    assert first.fingerprint == same.fingerprint != other.fingerprint
    assert len(prepared(questions(40), val_fraction=None).validation) == 2
    assert not prepared(questions(40)).validation and not prepared(questions(3), val_fraction=None).validation


@pytest.mark.parametrize("seed", range(3))
def test_duplicates_and_the_windows_of_a_log_never_straddle_the_split(prepared, seed):
    near = [chat(user(row["messages"][0]["content"].upper()), row["messages"][1]) for row in questions(5, 5)]
    logs = [chat(*(one for row in questions(6, start) for one in row["messages"])) for start in (100, 200, 300)]
    made = prepared(questions(10) + logs, questions(5) + near, val_fraction=0.5, seed=seed, max_length=500)
    train, validation = ({row % 13 for row in rows_of(part)} for part in (made.train, made.validation))
    assert len(made.train) + len(made.validation) > 26 and train and validation and not train & validation


def test_one_log_is_never_split_but_one_book_is(prepared):
    made = prepared(
        [chat(*(one for row in questions(30) for one in row["messages"]))], val_fraction=0.2, max_length=500
    )
    assert not made.validation and "Nothing is held out" in made.notices[0]
    assert prepared([{"text": " ".join(map(unlike, range(50)))}], val_fraction=0.2, max_length=100).validation


@given(st.data())
def test_linked_rows_are_one_family_and_others_are_not(data):
    size = data.draw(st.integers(1, 25))
    links = [np.array([data.draw(st.integers(-1, row) | st.just(-1)) for row in range(size)]) for _ in range(2)]
    reach = np.eye(size, dtype=bool)
    for link in links:
        reach[np.flatnonzero(link >= 0), link[link >= 0]] = True
    reach = np.linalg.matrix_power(reach | reach.T, size)
    labels = split.families(*links)
    assert ((labels[:, None] == labels) == reach).all()
    assert not split.held_out(labels, 0.9, 0).all()


def test_a_folders_own_parts_and_given_validation_data_are_used(model, tmp_path):
    (tmp_path / "set").mkdir()
    for name, rows in {"train": questions(12), "valid": questions(3, 11), "test": questions(2, 50)}.items():
        write_rows(tmp_path / "set" / f"{name}.jsonl", rows)
    config = DataConfig(model=model, data=tmp_path / "set")
    made = prepare(config)
    assert (len(made.train), len(made.validation)) == (12, 3) and made.notices[0].startswith("1 validation")
    assert len(prepare(config, part="test").train) == 2
    assert len(prepare(config.replace(val_data=tmp_path / "set" / "test.jsonl")).validation) == 2


def test_weights_repeat_and_sample_sets(prepared):
    counts = np.bincount(rows_of(prepared(questions(4), questions(10, 4), data_weights=[2.5, 0.5]).train), minlength=14)
    assert sorted(counts[:4]) == [2, 2, 3, 3] and sorted(counts[4:]) == [0] * 5 + [1] * 5
    with pytest.raises(InputError, match="one weight for each"):
        prepared(questions(1), data_weights=[1, 2])


def test_duplicates_are_left_out_on_request_and_reported(prepared, caplog):
    rows = [*questions(2), *questions(1), chat(user(unlike(1).upper()), reply(unlike(-2)))]
    assert [rows_of(prepared(rows, dedupe=mode).train) for mode in ("off", "exact", "near")] == [
        [0, 1, 2, 3],
        [0, 1, 3],
        [0, 1],
    ]
    assert re.search(r"line 3: it repeats \S+, line 1,", caplog.text)


def test_redaction_reaches_the_tokens_and_the_cache(prepared):
    made = prepared([chat(user("Who?"), reply("Write to ada@lovelace.org"))], redact=True)
    assert "lovelace" not in texts(made)[0]
    assert not any(b"lovelace" in file.read_bytes() for file in made.cache.folder.iterdir())


def test_a_bad_row_stops_it_unless_skipped_even_once_cached(model, tmp_path, caplog):
    path = tmp_path / "rows.jsonl"
    write_rows(path, questions(3))
    path.write_text(path.read_text().replace("\n", "\n{broken\n", 1))
    config = DataConfig(model=model, data=path)
    for _ in ("fresh", "cached"):
        with pytest.raises(InputError, match=r"line 2.*--skip-bad-rows"):
            prepare(config)
        assert len(prepare(config.replace(skip_bad_rows=True)).train) == 3
    assert "line 2" in caplog.text


def test_a_row_that_the_template_refuses_is_a_bad_row(prepared, tmp_path):
    (tmp_path / "t.jinja").write_text(STOCK["llama3_1"])
    rows = [chat(user("A"), call("Oslo", "Lima"), tools=TOOLS)]
    with pytest.raises(InputError, match=r"line 1.*several tool calls.*--tool-format tags"):
        prepared(rows, chat_template=tmp_path / "t.jinja")
    assert "Lima" in texts(prepared(rows, chat_template=tmp_path / "t.jinja", tool_format="tags"))[0]


def test_rows_without_a_trained_token_are_counted_and_all_of_them_is_an_error(prepared, caplog):
    long = chat(user("word " * 300), reply("B"))
    made = prepared([long, chat(user("A"), reply("B")), chat(user("A"), reply("B", weight=0))], max_length=100)
    assert rows_of(made.train) == [1] and "line 1: its prompt leaves no room" in caplog.text
    assert "line 3" in caplog.text
    with pytest.raises(InputError, match=r"no row has a token to train.*--max-length"):
        prepared([long], max_length=100)


def test_the_cache_serves_a_later_run_until_something_changes(model, tmp_path, monkeypatch):
    path = tmp_path / "rows.jsonl"
    config = DataConfig(model=model, data=write_rows(path, questions(20)))
    first = prepare(config)
    with monkeypatch.context() as patch:
        patch.delattr(RowTokenizer, "tokenize")
        assert prepare(TrainConfig(model=model, data=path, seed=5, val_fraction=0.5)).cache.folder == first.cache.folder
    assert prepare(config.replace(chat_template="plain")).fingerprint != first.fingerprint

    (first.cache.folder / "tokens.bin").unlink()
    assert prepare(config).fingerprint == first.fingerprint
    write_rows(path, questions(21))
    assert len(prepare(config).cache.rows) == 21


def test_a_look_at_a_relative_path_prepares_the_cache_of_its_run(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows").mkdir()
    (tmp_path / "rows/train.jsonl").write_text('{"question": "Why?", "answer": "Because."}\n')
    for source in ("rows/train.jsonl", "./rows/"):
        looked_at = prepare(DataConfig(model=model, data=source)).cache.folder
        assert prepare(TrainConfig(model=model, data=source).with_absolute_paths()).cache.folder == looked_at


def test_old_caches_make_room_while_a_run_that_uses_one_goes_on(prepared, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 1)
    old, new = prepared(questions(2)), prepared(questions(3))
    assert not old.cache.folder.exists() and new.cache.folder.exists()
    assert old.row(old.train[1]).content == questions(2)[1]


def test_a_pair_is_two_sequences_with_only_its_answers_trained(prepared):
    made = prepared([pair("good", "bad")])
    assert made.kind == "preference" and len(made.train[0].sequences) == 2
    assert texts(made) == ["good<|im_end|>", "bad<|im_end|>"]


@pytest.mark.parametrize(("row", "cause"), [(pair("same", "same"), "are the same"), (pair("good", " "), "empty")])
def test_a_pair_with_equal_or_empty_answers_is_reported(prepared, row, cause):
    with pytest.raises(InputError, match=f"line 2.*{cause}"):
        prepared([pair("good", "bad"), row])


def test_rows_of_another_kind_name_the_objective_that_takes_them(prepared):
    with pytest.raises(InputError, match="--objective dpo"):
        prepared([pair("good", "bad")], group=TrainConfig)


def test_prompts_end_where_the_reply_starts_and_keep_the_answer(prepared):
    rows = [{"question": "2+2?", "answer": "4", "level": 1}, chat(user("A"), call("Oslo"), result("cold"), tools=TOOLS)]
    made = prepared(rows[:1], rows[1:], group=TrainConfig, objective="grpo", reward="exact_match")
    plain, calling = (made.row(example).content for example in made.train)
    assert made.train[0].sequences[0].tokens.tolist() == made.renderer.prompt([user("2+2?")])
    assert not made.train[0].trained_tokens and (plain["answer"], plain["level"]) == ("4", 1)
    assert calling["prompt"] == [user("A")] and calling["answer"][0]["tool_calls"]


@pytest.mark.thorough
def test_every_public_file_trains(shared_data, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(STOCK["smollm2"])
    sources = [path for path in shared_data.iterdir() if path.name not in ("README.md", "licences", "traces")]
    for source in [*sources, *(shared_data / "traces").iterdir()]:
        objective = "dpo" if "preference" in source.name else "sft"
        run = train(
            model=folder, data=source, objective=objective, steps=1, batch_size=1, val_fraction=0, max_length=2048
        )
        assert 0 < run.metrics()[-1]["loss"] < 10, source
        made = prepare(run.config).cache
        left_out = len(made.rows) - len(set(made.examples["row"]))
        assert left_out <= made.summary["problem_counts"].get("prompt too long", 0), source
