"""A quick guess at how long a run's sequences are, without a tokenizer."""

import functools
import itertools
import json
import math
import statistics
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from workbench.config.settings import describe
from workbench.config.source import SourceConfig
from workbench.config.train import TrainConfig
from workbench.data import sources
from workbench.data.images.parts import image_parts, messages_of
from workbench.data.images.processor import Processor
from workbench.data.rows import Row
from workbench.data.sources import library
from workbench.errors import InputError
from workbench.models import model_folder

_BYTES_IN_A_TOKEN = 3  # on the low side, to rather guess too many tokens
_TEMPLATE_TOKENS = 64
_MOST_ROWS, _MOST_TOKENS, _MOST_IMAGES = 2000, 500_000, 50  # that are read


class Lengths(NamedTuple):
    longest: int
    mean: float


def guess_lengths(config: TrainConfig, limit: int) -> Lengths:
    """From the first rows of each source. Where those can't be had at once, every sequence counts as `limit` long."""
    options = SourceConfig.from_dict({name: getattr(config, name) for name in describe(SourceConfig)})
    options = options.replace(fetch_images=False)
    lengths: list[int] = []
    with suppress(InputError, OSError):  # preparing the data reports what is wrong with it
        if all(Path(source).expanduser().exists() or library.find(source) for source in config.data):
            samples = [_sample(source, options, sources.fingerprint(source, options)) for source in config.data]
            reply = config.workload.new_tokens + config.workload.tool_tokens
            processor = Processor.load(model_folder(config.model, weights=False), config.image_size)
            image = processor.most_tokens if processor else 0
            lengths = [min(limit, text + count * image + reply) for sample in samples for text, count in sample]
    return Lengths(max(lengths), statistics.fmean(lengths)) if lengths else Lengths(limit, limit)


@functools.lru_cache(maxsize=16)
def _sample(source: str, options: SourceConfig, fingerprint: str) -> list[tuple[int, int]]:
    """For each row, the tokens of its text and the number of its images."""
    lengths: list[int] = []
    counts: list[int] = []
    for row in itertools.islice(sources.read_rows(source, options), _MOST_ROWS):
        if isinstance(row, Row):
            size = len(json.dumps(row.content, ensure_ascii=False, default=str).encode(errors="replace"))
            lengths.append(math.ceil(size / _BYTES_IN_A_TOKEN) + _TEMPLATE_TOKENS)
            counts.append(len(image_parts(messages_of(row.content))))
            if len(lengths) == _MOST_ROWS or sum(lengths) > _MOST_TOKENS or sum(counts) > _MOST_IMAGES:
                lengths, counts = [*lengths, 2 * max(lengths)], [*counts, max(counts)]  # for the rows that weren't read
                break
    return list(zip(lengths, counts, strict=True))
