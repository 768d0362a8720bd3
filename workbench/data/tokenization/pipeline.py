"""Read sources and tokenize their rows into a cache, in one pass."""

import errno
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

from filelock import FileLock

from workbench.config.cache_key import tokenizing_key
from workbench.config.data import DataConfig, DataKind
from workbench.config.settings import describe, setting
from workbench.data import cache, sources
from workbench.data.quality import duplicates, secrets
from workbench.data.render import Renderer
from workbench.data.rows import Problem, Row
from workbench.data.tokenization.row_tokenizer import RowTokenizer, Tokenized, kind_of
from workbench.errors import Failure, InputError
from workbench.progress import OnProgress, Progress, ignore

Part = tuple[str, str]  # a source, and "train", "validation" or "test"
_BATCH = 64


def check(problems: Iterable[Problem], config: DataConfig) -> None:
    """Stop at the first bad row, unless bad rows are skipped."""
    for problem in problems:
        if problem.bad and not config.skip_bad_rows:
            raise InputError(problem.where, problem.what, f"{problem.fix} To leave bad rows out, add --skip-bad-rows.")


def read(config: DataConfig, part: Part, on_progress: OnProgress = ignore) -> Iterator[Row | Problem]:
    """A part's rows, redacted if so chosen, and the problems that don't stop the reading."""
    for item in sources.read_rows(part[0], config, part[1], on_progress):
        if isinstance(item, Problem):
            check([item], config)
        elif config.redact:
            item = replace(item, content=secrets.redact(item.content), metadata=secrets.redact(item.metadata))
        yield item


def duplicate_problem(config: DataConfig, row: Row, found: duplicates.Duplicate | None) -> Problem | None:
    """The report for a row that repeats an earlier one, if such rows are left out."""
    if not found or config.dedupe == "off" or (config.dedupe == "exact" and not found.exact):
        return None
    what = f"it {'repeats' if found.exact else 'nearly repeats'} row {found.of}, and is left out"
    return Problem("duplicate left out", row.where, what, "Keep it with --dedupe off.", bad=False)


@dataclass(frozen=True, kw_only=True)
class _OfKind(DataConfig):
    """With the kind settled, data that was only looked at has the same cache as the run that trains on it."""

    kind: DataKind = setting("supervised", "What the rows are to become.")

    @property
    def data_kind(self) -> str:
        return self.kind


class Pipeline:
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
        finder = duplicates.Finder()
        groups: dict[str, int] = {}
        facts = Counter(reasoning_rows=0, tool_rows=0)
        for number, part in enumerate(self._parts):
            for item in self._tokenized(part, on_progress):
                if isinstance(item, Problem):
                    writer.add_problem(item)
                    continue
                row, result = item
                found = finder.add(row.content)
                if problem := duplicate_problem(self._config, row, found):
                    result = Tokenized(result.row, problems=[problem])
                check(result.problems, self._config)
                writer.add_row(result, number, groups.setdefault(row.group, writer.rows) if row.group else -1, found)
                replied = "completion" if self.row_tokenizer.kind == "unpaired" else "chosen"
                messages = [*result.row.content.get("messages", ()), *result.row.content.get(replied, ())]
                facts["reasoning_rows"] += any(message.get("reasoning_content") for message in messages)
                facts["tool_rows"] += "tools" in row.content or any("tool_calls" in message for message in messages)
        writer.finish(kind=self.row_tokenizer.kind, **facts)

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
