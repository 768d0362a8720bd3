"""Whatever a file holds, reading gives canonical rows, problems or one message."""

import copy
import csv
import io
import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.reading import agent_logs
from tests.reading.helpers import Read, chat, jsonl, write
from tests.reading.test_files import SAME_ROWS
from tests.reading.test_shapes import SHAPES
from workbench.data.quality import duplicates, secrets
from workbench.data.readers import json_text
from workbench.errors import InputError

WORDS = st.sampled_from(
    [
        "role",
        "content",
        "type",
        "text",
        "user",
        "assistant",
        "tool",
        "tool_use",
        "tool_result",
        "name",
        "id",
        "u1",
        "1",
        "c",
        "{",
        "[",
        "[]",
        "{}",
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)
CELLS = st.text("ab é,;\t|\"'\n\\{[\u2028😀", min_size=1, max_size=12).filter(str.strip)
PAIRS = st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def check(path, **options):
    try:
        found = Read(path, **options)
    except InputError as error:
        assert (
            error.__cause__ is None
            or path.suffix in (".gz", ".bz2", ".xz", ".xlsx", ".parquet")
            or "packed" in path.name
            or path.read_bytes().startswith((b"PK", b"PAR1", b"ARROW1", b"\xff" * 4))
        )
        return None
    for content in found.contents:
        json.dumps(content, ensure_ascii=False, allow_nan=False).encode()
        for message in (item for key in ("messages", "prompt", "chosen", "rejected") for item in content.get(key, ())):
            assert message["role"] in ("system", "user", "assistant", "tool")
            assert isinstance(message["content"], str)
            assert all(isinstance(call["function"]["arguments"], dict) for call in message.get("tool_calls", ()))
        duplicates.Finder().add(secrets.redact(content))
    return found


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def mutated(data, records):
    records = copy.deepcopy(records)
    for _ in range(data.draw(st.integers(1, 3))):
        found = list(places(records)) or [([None], 0)]
        holder, key = found[data.draw(st.integers(0, len(found) - 1))]
        if data.draw(st.integers(0, 3)):
            holder[key] = data.draw(VALUES)
        else:
            del holder[key]
    return records


@given(st.data())
def test_no_damaged_row_goes_unreported(scratch, data):
    records = [mutated(data, {"row": SHAPES[data.draw(st.sampled_from(list(SHAPES)))][0]}).get("row") for _ in range(4)]
    found = check(write(scratch, "rows.jsonl", jsonl(chat("a", "b"), *records)))
    assert len(found.rows) + len(found.bad) == 5


@pytest.mark.parametrize("agent", agent_logs.ALL)
@given(st.data())
def test_damaged_logs(scratch, agent, data):
    path = write(scratch, "log.jsonl", jsonl(*mutated(data, agent_logs.ALL[agent])))
    check(path, subagents=True, failed_calls=data.draw(st.sampled_from(["train", "drop"])))


@given(st.sampled_from(list(SAME_ROWS)), st.integers(0, 5000), st.integers(0, 20), st.binary(max_size=4))
def test_damaged_bytes(scratch, name, position, length, noise):
    content = SAME_ROWS[name] if isinstance(SAME_ROWS[name], bytes) else SAME_ROWS[name].encode()
    position %= len(content)
    check(write(scratch, name, content[:position] + noise + content[position + length :]))


@given(
    PAIRS,
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-16"]),
)
def test_any_table_comes_back_as_it_was_written(scratch, pairs, delimiter, quoting, encoding):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([("question", "answer"), *pairs])
    assert Read(write(scratch, "a.csv", text.getvalue().encode(encoding))).good == [chat(*pair) for pair in pairs]


@given(PAIRS, st.sampled_from([None, 0, 2]), st.booleans(), st.integers(1, 40))
def test_an_array_is_the_same_wherever_its_chunks_end(scratch, pairs, indent, escaped, chunk):
    records = [{"question": question, "answer": answer, "id": [None, False, -1.5e-7]} for question, answer in pairs]
    with mock.patch.object(json_text, "_CHUNK", chunk):
        found = Read(write(scratch, "a.json", json.dumps(records, indent=indent, ensure_ascii=escaped)))
    assert found.good == [chat(*pair) for pair in pairs]
