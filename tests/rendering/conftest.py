import itertools

import pytest

from tests.rendering.helpers import write_rows
from tests.tiny import SEEING, make_model, make_tokenizer
from workbench.config.data import DataConfig
from workbench.data.prepare import prepare


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Data needs no weights."""
    folder = make_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    (folder / "config.json").write_text('{"model_type": "llama", "max_position_embeddings": 8192, "eos_token_id": 2}')
    return str(folder)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Those that take images, by family."""
    return {family: str(make_model(tmp_path_factory.mktemp(family), family)) for family in SEEING}


@pytest.fixture
def prepared(model, tmp_path):
    """`prepared(rows, more_rows, **settings)`: each list of rows is one source. Nothing is held out unless asked."""
    names = (tmp_path / f"rows{number}.jsonl" for number in itertools.count())

    def make(*sets, group=DataConfig, **settings):
        data = [write_rows(next(names), rows) for rows in sets]
        return prepare(group(**{"model": model, "data": data, "val_fraction": 0} | settings))

    return make
