"""One row as the model gets it. Only the rows before it are read, so the first rows of any set show at once."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from tokenizers.decoders import DecodeStream

from workbench import models
from workbench.config.data import DataConfig
from workbench.data import images
from workbench.data.cache import Cache
from workbench.data.examples import ImageInput
from workbench.data.prepare import load_renderer, parts_of
from workbench.data.quality import cleaning
from workbench.data.render import Renderer
from workbench.data.rows import Row
from workbench.data.tokenization import pipeline
from workbench.errors import InputError
from workbench.progress import OnProgress, ignore

_MOST_IMAGES, _THUMBNAIL = 24, 320


def show(config: DataConfig, row: int = 0, on_progress: OnProgress = ignore) -> dict[str, Any]:
    """The row's sequences, each with its `tokens`, which are `trained`, their `texts`, and its `example`."""
    renderer, limit = load_renderer(config, on_progress), models.length_limit(config)
    source = pipeline.Pipeline(config, parts_of(config), renderer, limit)
    found = _find(source, row, config.skip_bad_rows)
    tokenized = source.row_tokenizer.tokenize([found])[0]
    cleaning.check(tokenized.problems, config)
    sequences = [
        {
            "example": number,
            "tokens": sequence.tokens.tolist(),
            "trained": sequence.trained.astype(int).tolist(),
            "texts": list(_texts(renderer, sequence.tokens)),
            "images": [{"start": int(at[0]), "end": int(at[-1]) + 1} for _, at in sequence.placed()],
        }
        for number, example in enumerate(tokenized.examples)
        for sequence in example
    ]
    problems = [vars(problem) for problem in tokenized.problems]
    used = dict.fromkeys(image for example in tokenized.examples for sequence in example for image in sequence.images)
    return {
        "row": row,
        "where": found.where,
        "content": images.written(found.content, os.path.basename),
        "sequences": sequences,
        "images": [_described(image) for image in list(used)[:_MOST_IMAGES]],
        "more_images": max(len(used) - _MOST_IMAGES, 0),
        "problems": problems,
    }


def _described(image: ImageInput) -> dict[str, Any]:
    thumbnail, size = images.thumbnail(image.source, _THUMBNAIL)
    return {"thumbnail": thumbnail, "size": size, "resized": (image.width, image.height), "tokens": image.count}


def _find(source: pipeline.Pipeline, wanted: int, skip_bad_rows: bool) -> Row:
    count = 0
    cache = Cache(source.folder) if Cache.exists(source.folder) else None
    if cache and (skip_bad_rows or not any(problem.bad for problem in cache.problems)):
        count = len(cache.rows)
        if 0 <= wanted < count:
            return cache.row(wanted)
    else:
        for count, row in enumerate(source.rows(), 1):
            if count > wanted >= 0:
                return row
    fix = f"Give 0 to {count - 1}." if count else "Repair the data: none of its rows can be read."
    raise InputError("--row", f"there is no row {wanted}", fix)


def _texts(renderer: Renderer, tokens: np.ndarray) -> Iterator[str]:
    """Each token's text. A character of several tokens is the text of its last one."""
    stream = DecodeStream(skip_special_tokens=False)
    for token in tokens.tolist():
        yield stream.step(renderer.tokenizer, token) or ""
