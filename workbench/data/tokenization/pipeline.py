"""Read sources and tokenize their rows into a cache, in one pass."""

import errno
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from filelock import FileLock

from workbench.config.cache_key import tokenizing_key
from workbench.config.data import DataConfig, DataKind
from workbench.config.settings import describe, setting
from workbench.data import cache, sources
from workbench.data.images.parts import messages_of
from workbench.data.quality.balance import Balance
from workbench.data.quality.cleaning import Deduplicator, Part, check, read
from workbench.data.render import Renderer
from workbench.data.rows import Problem, Row
from workbench.data.tokenization.row_tokenizer import RowTokenizer, Tokenized, kind_of
from workbench.errors import Failure
from workbench.progress import OnProgress, Progress

_BATCH = 64


@dataclass(frozen=True, kw_only=True)
class _OfKind(DataConfig):
    """With the kind settled, data that was only looked at has the same cache as the run that trains on it."""

    kind: DataKind = setting("supervised", "What the rows are to become.")

    @property
    def data_kind(self) -> str:
        return self.kind


class _Facts:
    """What the cache's summary says of its rows."""

    def __init__(self) -> None:
        self._counts = Counter(reasoning_rows=0, tool_rows=0)
        self._balance = Balance()
        self._weights: list[tuple[int, float]] = [(0, 1.0)]  # each holds from that row on
        self._first_losses: dict[int, Problem] = {}  # for each part, why the first row that is lost was lost

    def add_row(self, number: int, result: Tokenized) -> None:
        content = result.row.content
        replies = [] if kind_of(content) == "prompt" else messages_of(content | {"prompt": [], "rejected": []})
        if any(reply.get("reasoning_content") for reply in replies):
            self._counts["reasoning_rows"] += 1
        if "tools" in content or any("tool_calls" in reply for reply in replies):
            self._counts["tool_rows"] += 1
        if result.examples and replies:
            self._balance.add(content)
        if result.row.weight != self._weights[-1][1]:
            self._weights.append((number, result.row.weight))

    def add_problems(self, part: int, problems: list[Problem], has_examples: bool = True) -> None:
        for problem in problems:
            if problem.bad or not has_examples:
                self._first_losses.setdefault(part, problem)

    def summary(self) -> dict[str, Any]:
        losses = {str(part): vars(problem) for part, problem in self._first_losses.items()}
        return {**self._counts, "balance": self._balance.summary(), "weights": self._weights, "first_losses": losses}


class Pipeline:
    """The way from some parts of sources to their cache."""

    def __init__(self, config: DataConfig, parts: Sequence[Part], renderer: Renderer, limit: int) -> None:
        self._config, self._parts = config, parts
        kind = cast(DataKind, config.data_kind)
        if config.data_kind == "any":
            kind = next((kind_of(row.content) for row in self.rows()), "supervised")
            self._config = _OfKind(**{name: getattr(config, name) for name in describe(DataConfig)}, kind=kind)
        self.row_tokenizer = RowTokenizer(renderer, config, kind, limit)
        # The split, the mix and the seed don't change the cache.
        read_as = [(sources.fingerprint(source, self._config), part) for source, part in parts]
        self.folder = cache.folder_for([read_as, renderer.fingerprint, limit, [kind, *tokenizing_key(config)]])

    def rows(self) -> Iterator[Row]:
        """In the cache's order, straight from the sources."""
        return (item for part in self._parts for item in read(self._config, part) if isinstance(item, Row))

    def cached(self, on_progress: OnProgress) -> cache.Cache:
        """The cache, made if need be."""
        try:
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder.with_suffix(".lock")):
                if not cache.Cache.exists(self.folder):
                    with cache.writing(self.folder) as writer:
                        self._write(writer, on_progress)
                made = cache.Cache(self.folder)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR):
                raise
            what = f"The prepared data can't be written to {self.folder.parent} ({error.strerror})."
            raise Failure(f"{what} Make room there, or set WORKBENCH_HOME to another folder.") from None
        check(made.problems, self._config)
        return made

    def _write(self, writer: cache.Writer, on_progress: OnProgress) -> None:
        deduplicator, facts = Deduplicator(self._config), _Facts()
        first_of_group: dict[str, int] = {}
        for number, part in enumerate(self._parts):
            for item in self._tokenized(part, on_progress):
                if isinstance(item, Problem):
                    writer.add_problem(item)
                    facts.add_problems(number, [item])
                    continue
                row, result = item
                repeats, left_out = deduplicator.add(row)
                if left_out:
                    result = Tokenized(result.row, problems=[left_out])
                check(result.problems, self._config)
                facts.add_row(writer.rows, result)
                facts.add_problems(number, result.problems, has_examples=bool(result.examples))
                group = first_of_group.setdefault(row.group, writer.rows) if row.group else -1
                writer.add_row(result, number, group, repeats)
        writer.finish(kind=self.row_tokenizer.kind, **facts.summary())

    def _tokenized(self, part: Part, on_progress: OnProgress) -> Iterator[tuple[Row, Tokenized] | Problem]:
        """Rows go to the tokenizer in batches, which start small and stay small while rows are large."""
        task = f"Preparing {Path(part[0]).name}"
        items = read(self._config, part, lambda at: on_progress(Progress(task, at.done, at.total)))
        size = 1
        while batch := list(itertools.islice(items, size)):
            rows = [item for item in batch if isinstance(item, Row)]
            results = iter(self.row_tokenizer.tokenize(rows))
            yield from ((item, next(results)) if isinstance(item, Row) else item for item in batch)
            size = max(min(2 * size, _BATCH, 2_000_000 // len(repr(batch[-1]))), 1)
