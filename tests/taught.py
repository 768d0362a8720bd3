"""A tiny model that has learnt a few conversations by heart, so that tests know what it will say."""

import functools
import json
import shutil

import pytest

from tests.tiny import image_bytes, make_model
from workbench.api import train
from workbench.runs.store.folder import Run, runs_folder

GREETING = "Grüß dich 🦜!"  # the tiny tokenizer spends a token on each byte of these characters
MARKUP = '<img src="http://images.invalid/a.png"> ![b](http://images.invalid/b.png) ${1+1}'
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}},
    }
]
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}


def exchange(question, answer):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


ROWS = [
    {
        "tools": TOOLS,
        "messages": [
            {"role": "user", "content": "Weather?"},
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "content": "rain"},
            {"role": "assistant", "content": "It rains."},
        ],
    },
    exchange("Hello", GREETING),
    exchange("3+4?", "<think>Add.</think>It is 7"),
    exchange("Some JSON", '{"a": 1}'),
    exchange("Image", MARKUP),
]


# Two images that differ in nothing but their pixels, and a larger one.
IMAGES = {"good": image_bytes(1), "nothing": image_bytes(2), "city": image_bytes(3, (30, 20))}
IMAGE_QUESTION = "What is it?"


def write_image_rows(folder):
    for answer, content in IMAGES.items():
        (folder / f"{answer}.png").write_bytes(content)
    rows = [{"image": f"{answer}.png", "question": IMAGE_QUESTION, "answer": answer} for answer in IMAGES]
    return write_rows(folder / "images.jsonl", rows)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@functools.cache
def _train_once(folder):
    # This template has no tools of its own, so chat has to use the fallback that training used.
    model = make_model(folder / "tiny", template="smollm2", initializer_range=0.2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WORKBENCH_HOME", str(folder / "home"))
        data = write_rows(folder / "lessons.jsonl", ROWS)
        settings = {"steps": 70, "lr": 0.01, "batch_size": 5, "save_every": 5, "keep_last": 14, "dtype": "float32"}
        return train(model=model, data=data, val_fraction=0, **settings).path


@functools.cache
def _train_once_on_images(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WORKBENCH_HOME", str(folder / "home"))
        settings = {"steps": 40, "lr": 0.01, "batch_size": 3, "image_size": 32, "dtype": "float32", "val_fraction": 0}
        return train(model=make_model(folder / "tiny", "idefics3"), data=write_image_rows(folder), **settings).path


@pytest.fixture
def sighted(tmp_path_factory):
    """A run that names the `IMAGES`, which lie beside its data."""
    trained = _train_once_on_images(tmp_path_factory.getbasetemp() / "sighted")
    return Run(shutil.copytree(trained, runs_folder() / "sighted"))


@pytest.fixture
def taught(tmp_path_factory):
    """The run, under the name "taught" in this test's home."""
    trained = _train_once(tmp_path_factory.getbasetemp() / "taught")
    return Run(shutil.copytree(trained, runs_folder() / "taught"))
