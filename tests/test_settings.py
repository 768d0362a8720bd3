import json
from dataclasses import dataclass

import pytest

from workbench.config.cache_key import reading_key, tokenizing_key
from workbench.config.data import DataConfig
from workbench.config.engine import EngineConfig
from workbench.config.settings import setting
from workbench.config.train import TrainConfig
from workbench.errors import InputError
from workbench.storage import new_folder, read_versioned, write_versioned


def test_typed_text_becomes_checked_values():
    config = EngineConfig(rank="8", alpha="1e1", bits="4", layers="", targets="q_proj", compile="false")
    assert (config.rank, config.alpha, config.bits, config.layers) == (8, 10.0, 4, None)
    assert (config.targets, config.compile) == (("q_proj",), False)
    assert EngineConfig.from_dict(json.loads(json.dumps(config.to_dict()))) == config


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rank": "2.5"}, "--rank: '2.5' is not allowed. Give a whole number."),
        ({"rank": True}, "Give a whole number."),
        ({"rank": 0}, "Give 1 or more."),
        ({"alpha": "nan"}, "Give a number."),
        ({"alpha": 0}, "Give more than 0."),
        ({"dropout": 1}, "Give 0.9 or less."),
        ({"bits": 3}, "Give one of 4, 8."),
        ({"ranks": 4}, "Did you mean 'rank'?"),
    ],
)
def test_bad_values_name_the_flag_and_the_fix(settings, message):
    with pytest.raises(InputError) as caught:
        EngineConfig.from_dict(settings)
    assert str(caught.value).endswith(message)


def test_a_newer_format_is_refused(tmp_path):
    write_versioned(tmp_path / "file.json", {"a": 1}, 2)
    assert read_versioned(tmp_path / "file.json", 2) == {"a": 1}
    with pytest.raises(InputError, match="Upgrade"):
        read_versioned(tmp_path / "file.json", 1)


def test_a_failed_folder_leaves_the_old_one_and_no_litter(tmp_path):
    with new_folder(tmp_path / "result") as scratch:
        (scratch / "file").write_text("old")
    with pytest.raises(OSError), new_folder(tmp_path / "result", replace=True) as scratch:
        (scratch / "file").write_text("new")
        raise OSError("disk full")
    assert [path.name for path in tmp_path.iterdir()] == ["result"]
    assert (tmp_path / "result" / "file").read_text() == "old"


def test_the_first_caches_keep_their_names():
    config = DataConfig(subset="en", log_model="opus", replies="last", redact=True, seed=3, val_fraction=0.5)
    config = config.replace(failed_calls="train")  # as the first runs stored it
    logs = [(), ("opus",), None, None, "context", "train", False, None]
    assert reading_key(config) == [*logs, "en", None, (), None, False]
    assert tokenizing_key(config) == ["last", "keep", "off", True]


def test_a_later_setting_changes_the_cache_unless_it_is_at_its_default_or_says_otherwise(monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class Later(DataConfig):
        shout: bool = setting(False, "Train on capitals.")
        verbose: bool = setting(False, "Say more.", cache_key=False)

    before = tokenizing_key(DataConfig())
    monkeypatch.setattr("workbench.config.cache_key.DataConfig", Later)
    assert tokenizing_key(Later(verbose=True)) == before
    assert tokenizing_key(Later(shout=True)) == [*before, {"shout": True}]


def test_only_what_names_an_existing_file_becomes_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.jsonl", "mine.py", "en"):
        (tmp_path / name).touch()
    given = {"data": ["a.jsonl", "owner/name"], "reward": ["mine.py:f", "regex:en"], "subset": "en"}
    config = TrainConfig(objective="grpo", **given).with_absolute_paths()
    assert config.data == (f"{tmp_path}/a.jsonl", "owner/name")
    assert (config.reward, config.subset) == ((f"{tmp_path}/mine.py:f", "regex:en"), "en")
